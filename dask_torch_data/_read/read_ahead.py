"""Fetches the rows of planned batches before they are needed, within a budget of bytes."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator

import numpy as np

from dask_torch_data import _config
from dask_torch_data._order.steps import Steps
from dask_torch_data._process import DaemonExecutor
from dask_torch_data._read.index_buffer import MOST_LOOKAHEAD, Limits
from dask_torch_data._read.reader import DatasetReader, Fetch
from dask_torch_data._read.rows import FetchedRows, Rows
from dask_torch_data._read.view import View
from dask_torch_data._sources import blocks
from dask_torch_data._stores.base import OnDemandBackend

_Chunk = tuple[DatasetReader, int]  # and its number in that dataset's pool

_FETCHES = 4  # that share the budget
_FETCH_BYTES = 1 << 27  # at most, since a `RowReader` splits larger ones and copies them together
_GROWTH = 16  # rows to be ahead by for each row taken, so that the first batches come soon
# A fetch's rows all come at its end, and fetches share the link. So a fetch is either quick, or a
# small part of all rows so far, which a trainer that needs most of the link has had time to gain.
_QUICK_SECONDS, _QUICK_BYTES, _PART = 0.1, 1 << 18, 1 / 16
_ALONE_SECONDS = 0.25
_MOST_ROWS = 1 << 18  # to be ahead by; beyond that, larger fetches save little
_LEAST_LOOKAHEAD = 1 << 14
_LARGEST_POOL = 1 << 60  # limits are shared with loader workers as 64-bit integers

_STRETCHES = 8  # in which the reservation moves through one lookahead
_RAMP = 4  # a stretch is at most this part of the rows before it


def limits_of(
    view: View, ranks: int = 1, pool_bytes: int | None = None, loaded_per_row: float | None = None
) -> Limits:
    """Return how far ahead an order of these datasets may be read."""
    read_ahead = _config.nbytes("read-ahead")
    usual_pool = min((reader.pool_bytes for reader in view.readers), default=0)
    pool_bytes = min(pool_bytes or usual_pool, _LARGEST_POOL)
    if view.on_demand:  # enough for half a pool of chunks to be on their way
        widest = max(blocks.pool_bytes_per_row(reader.rows) for reader in view.readers)
        rows = min(max(int(pool_bytes / 2 / (loaded_per_row or widest) / ranks), 2), MOST_LOOKAHEAD)
    else:
        rows = max(2 * min(int(read_ahead / view.row_bytes), _MOST_ROWS), _LEAST_LOOKAHEAD)
    return Limits(min(rows, max(2 * view.length, _LEAST_LOOKAHEAD)), read_ahead, pool_bytes, ranks)


class _Pace:
    """How many ``rows`` a quick fetch has. None has come while that is 0.

    It goes by all rows so far, since one fetch is quick whenever its chunks have been loaded.
    """

    def __init__(self) -> None:
        self.rows = self.last_came = 0.0
        self.is_known = threading.Event()
        self._came, self._first_began, self._shortest = 0, math.inf, math.inf

    def note(self, rows: int, began: float) -> None:
        self.last_came = now = time.monotonic()
        self._came, self._first_began = self._came + rows, min(self._first_began, began)
        self._shortest = min(self._shortest, now - began)  # which no smaller fetch would beat
        rate = self._came / max(now - self._first_began, 1e-6)
        self.rows = rate * max(_QUICK_SECONDS, self._shortest)
        self.is_known.set()


@dataclasses.dataclass(slots=True, eq=False)
class Claim:
    """Planned batches, their flat indices, and where in a fetch their rows begin.

    Batches that the view cannot resolve have no flat indices and no fetch.
    """

    steps: Steps
    flat: np.ndarray | None
    fetch: Fetch[FetchedRows] | None = None
    start: int = 0

    def __getitem__(self, batches: slice) -> Claim:
        steps, first = self.steps[batches], int(self.steps.borders[batches.start or 0])
        flat = None if self.flat is None else self.flat[first : first + len(steps.indices)]
        return Claim(steps, flat, self.fetch, self.start + first)

    def rows(
        self, view: View, stopping: threading.Event | None = None, part: range | None = None
    ) -> Rows | None:
        """Wait for the rows, or a ``part``. ``None`` means that each batch must fetch its own."""
        fetched = view.readers[0].wait(self.fetch.future, stopping) if self.fetch else None
        if fetched is None or any(reader.closed for reader in fetched):
            return None
        part = part or range(self.steps.indices.size)
        return Rows.of(fetched, self.start + part.start, self.start + part.stop, "ahead")


class ReadAhead:
    """Is told its steps, and hands them on in order with their rows under way.

    Only one thread may take from it.

    Parameters
    ----------
    steps : iterator
        May give ``None`` while the next steps are not known yet.
    workers : int
        Between how many loader workers the limits are shared.

    Attributes
    ----------
    most_rows : float
        The most to be ahead by. Two batches are fetched whatever the limits.
    taken, fetched : int
        How many rows have been handed on, and how many have been asked for.
    is_between_fetches : bool
        Whether the last batches that were taken used their fetch up.
    """

    def __init__(
        self, view: View, steps: Iterator[Steps | None], limits: Limits, workers: int = 1
    ) -> None:
        self.view, self._steps, self._limits = view, steps, limits
        self._length = len(view.dataset)
        self.most_rows = limits.lookahead / 2 / workers
        self._budget = limits.read_ahead / workers
        self._chunks = None
        if view.on_demand:
            self._chunks = Reservation(view, limits, workers)
            self._budget /= 2  # the reservation hides the slow part, which is loading chunks
        self.taken = self.fetched = self._drawn = 0
        self._planned: deque[Claim] = deque()  # and not yet fetched
        self._ready: deque[Claim] = deque()  # and not yet taken
        self._fetches: list[Fetch[FetchedRows]] = []  # that are not wholly taken, or not done
        self.is_between_fetches, self._is_closed = True, False
        self._underestimate = 1.0  # by which factor the last fetch was larger than expected
        self._is_in_place = False  # whether it only referred to rows that are on this host
        self._pace, self._least_rows = _Pace(), 0.0
        self._early: deque[Fetch[FetchedRows]] = deque()  # begun before the steps were known
        self._executor = DaemonExecutor(_FETCHES, "fetch")
        for reader in view.readers:
            reader.reading_ahead[self] = limits.pool_bytes

    def take(self, batches: int) -> Claim | None:
        """Return up to so many of the next batches, or ``None`` if no more are known."""
        self.refill()
        if not self._ready:
            return None
        claim = self._ready[0]
        if len(claim.steps) > batches:
            claim, self._ready[0] = claim[:batches], claim[batches:]
        else:
            self._ready.popleft()
            self.is_between_fetches = not self._ready or self._ready[0].fetch is not claim.fetch
        self.taken += claim.steps.indices.size
        return claim

    def refill(self) -> None:
        """If a fetch has been used up, start as many more as the limits allow."""
        if not self.is_between_fetches:
            return
        most = min(max(_GROWTH * self.taken, self._least_rows), self.most_rows)
        held = {claim.fetch for claim in self._ready}
        self._fetches = [one for one in self._fetches if one in held or not one.future.done()]
        if self._chunks and not self._is_closed:
            self._draw(1)
            first = self._fetches[0].first if self._fetches else self.taken
            extra = 2 * self._planned[0].steps.size if self._planned else 0
            reach = extra + min(self._chunks.lookahead, _GROWTH * max(most, extra, 256))
            if not self._pace.rows:  # the first batches have storage to themselves
                most, reach = 0, self.taken - first + 2 * extra
            self._draw(self.taken + reach - self.fetched)
            self._chunks.move(first, reach)
        # Fewer fetches of small rows are quicker, since a fetch may visit every chunk. Each fetch
        # of on-demand chunks costs three calls to the scheduler, and one in place is all overhead.
        few = self._chunks or self._is_in_place or most * self.view.row_bytes < self._budget
        parts = _FETCHES // 2 if few and not self.view.has_functions else _FETCHES
        most_bytes = min(self._budget / parts, _FETCH_BYTES)
        room = self._budget - sum(one.nbytes for one in held if one) * self._underestimate
        while self._draw(1):
            size, ahead = self._planned[0].steps.size, self.fetched - self.taken
            quick = max(self._pace.rows, _QUICK_BYTES / self.view.row_bytes)
            even = min(most // parts, max(quick, _PART * self.fetched))
            rows = max(int(even), size if self.taken or self._chunks else 2 * size)
            is_needed = ahead < 2 * size
            if self._early:
                rows, is_needed = len(self._early[0].indices), True
            running = sum(not one.future.done() for one in self._fetches)
            if not is_needed and (ahead + rows > most or running >= _FETCHES):
                break
            nbytes = self._start(rows, most_bytes, np.inf if is_needed else room)
            if nbytes is None:
                break
            room -= nbytes
        self.is_between_fetches = not self._ready

    def idle_seconds(self) -> float:
        """Return how long ago the rows of the last step came, or 0 if they have not."""
        if self._planned or not all(one.future.done() for one in self._fetches) or self._draw(1):
            return 0
        return time.monotonic() - self._pace.last_came if self._pace.rows else 0

    @property
    def quick_rows(self) -> float:
        """How many rows a quick fetch has, but so few that all fetches cover half of this epoch."""
        return min(self._pace.rows, self.taken / 2 / _FETCHES)

    def start_with(self, quick_rows: float) -> None:
        """Begin with fetches as large as an earlier epoch's, and not with two batches."""
        self._pace.rows, self._least_rows = quick_rows, _FETCHES * quick_rows

    def successor(self, steps: Iterator[Steps]) -> ReadAhead:
        """Once idle, return one that has begun on the next epoch's steps, for `take_over`."""
        chunks, self._chunks = self._chunks, None
        if chunks:
            chunks.close()  # first, since each epoch loads its chunks anew
        limits = self._limits._replace(read_ahead=self._limits.read_ahead // _FETCHES)
        coming = ReadAhead(self.view, steps, limits)
        coming._pace, coming._least_rows = self._pace, _FETCHES * self._pace.rows
        coming.refill()
        coming._steps = iter(())  # which may hold a whole order
        return coming

    def take_over(self, other: ReadAhead) -> None:
        """Use the fetches of a `successor` as far as they are of the same rows, and close it."""
        if (other.view.readers, other.view.starts) == (self.view.readers, self.view.starts):
            self._early, other._fetches = deque(other._fetches), []
            if self._early:
                self._pace, self._least_rows = other._pace, other._least_rows
        try:
            self.refill()
        finally:
            other.close()

    def close(self) -> None:
        """Free the rows and the chunks. This waits for no lock, so a finalizer may call it."""
        self._is_closed, fetches, self._fetches = True, self._fetches, []
        self._ready = deque(Claim(claim.steps, claim.flat) for claim in self._ready.copy())
        for fetch in (*fetches, *self._early):
            fetch.cancel()
        if self._chunks:
            self._chunks.close()
        for reader in self.view.readers:
            reader.reading_ahead.pop(self, None)

    def _draw(self, rows: float) -> bool:
        """Plan so many rows beyond those that are being fetched. Tell whether there are any."""
        while self._drawn - self.fetched < rows and (steps := next(self._steps, None)):
            for claim in self._resolved(steps):
                if self._chunks and claim.flat is not None:
                    self._chunks.add(self._drawn, claim.flat, claim.steps.size)
                self._planned.append(claim)
                self._drawn += claim.steps.indices.size
        return bool(self._planned)

    def _resolved(self, steps: Steps) -> list[Claim]:
        if not steps.are_rows:
            return [Claim(steps, None)]
        with contextlib.suppress(LookupError):  # from a Subset, which will raise it at its batch
            if steps.indices.max() < self._length:
                return [Claim(steps, self.view.flatten(steps.indices))]
        if len(steps) == 1:
            return [Claim(steps.left_to_the_dataset(), None)]
        return [claim for one in steps.each() for claim in self._resolved(one)]

    def _start(self, rows: int, most_bytes: float, room: float) -> float | None:
        """Start on up to ``rows`` in whole batches and return their size, if there is room."""
        self._draw(rows)
        claims, nbytes = self._fitting(rows, most_bytes / self._underestimate)
        if nbytes * self._underestimate > room:
            return None
        fetch = None
        if claims[0].flat is not None and self.view.readers and not self._is_closed:
            flat = np.concatenate([claim.flat for claim in claims])
            if not (fetch := self._early_fetch(flat)):
                steps, stop = [claim.steps for claim in claims], threading.Event()
                future = self._executor.submit(self._fetch, flat, steps, nbytes, stop, self.fetched)
                fetch = Fetch(flat, future, stop, nbytes, self.fetched)
            self._fetches.append(fetch)
        first = self.fetched
        for claim in claims:
            if len((whole := self._planned.popleft()).steps) > len(claim.steps):
                self._planned.appendleft(whole[len(claim.steps) :])
            self._ready.append(Claim(claim.steps, claim.flat, fetch, self.fetched - first))
            self.fetched += claim.steps.indices.size
        return nbytes * self._underestimate

    def _early_fetch(self, flat: np.ndarray) -> Fetch[FetchedRows] | None:
        while self._early:
            fetch = self._early.popleft()
            if np.array_equal(fetch.indices, flat) and not self.view.has_functions:
                return fetch
            fetch.cancel()
        return None

    def _fitting(self, rows: int, room: float) -> tuple[list[Claim], float]:
        """Return the first planned batches within both limits, but at least one, and their size."""
        claims, nbytes = list[Claim](), 0.0
        for claim in self._planned:
            if claim.flat is None:
                return claims or [claim], nbytes
            borders = claim.steps.borders
            if not (count := max(int(borders[1:].searchsorted(rows, "right")), 0 if claims else 1)):
                break
            ends = self.view.sizes(claim.flat[: borders[count]], borders[: count + 1]).cumsum()
            if count := max(int(ends.searchsorted(room - nbytes, "right")), 0 if claims else 1):
                claims.append(claim[:count])
                nbytes, rows = nbytes + ends[count - 1], rows - int(borders[count])
            if count < len(claim.steps):
                break
        return claims, nbytes

    def _fetch(
        self,
        flat: np.ndarray,
        steps: list[Steps],
        nbytes: float,
        cancelled: threading.Event,
        first: int,
    ) -> FetchedRows:
        if first:  # the first fetch has the link to itself, so it comes soon and shows the pace
            self._pace.is_known.wait(_ALONE_SECONDS)
        began = time.monotonic()
        fetched = self.view.fetch(flat, steps, self._limits.pool_bytes, cancelled)
        self._pace.note(len(flat), began)
        real = sum(source.nbytes for _, sources in fetched.values() for source in sources)
        self._underestimate = max(real / max(nbytes, 1), 1)
        self._is_in_place = real < nbytes / 100  # which leaves room for the rows' numbers
        return fetched


class Reservation:
    """Is told the coming rows, and leases their chunks, which starts their loading."""

    def __init__(self, view: View, limits: Limits, workers: int) -> None:
        self._view, self._pool_bytes = view, limits.pool_bytes
        self.lookahead = max(limits.lookahead // workers, 1)
        self._longest = max(self.lookahead // _STRETCHES, 1)
        # Other ranks and loader workers may be a little behind, and need the chunks just passed.
        self._spare = limits.pool_bytes // 2 if limits.ranks > 1 or workers > 1 else 0
        self._owner = uuid.uuid4().hex
        self._coming: deque[tuple[int, np.ndarray]] = deque()  # where each stretch begins
        self._held: deque[tuple[int, list[_Chunk]]] = deque()  # and ends
        self._kept: dict[_Chunk, None] = {}  # to the end, as labels are
        self._small: dict[DatasetReader, list[range]] = {}  # the chunks that are kept so
        self._readers: list[DatasetReader] = []

    def add(self, first: int, flat: np.ndarray, batch: int) -> None:
        """Stretches begin short, so that the first chunks load in the order they are needed."""
        while len(flat):
            rows = min(max(first // _RAMP, batch), self._longest)
            self._coming.append((first, flat[:rows]))
            first, flat = first + min(rows, len(flat)), flat[rows:]

    def move(self, first: int, rows: float) -> None:
        """Reserve what so many rows from the ``first`` on need."""
        chunks = self._held_chunks()
        leased = len(chunks)
        while self._coming and self._coming[0][0] < first + rows:
            start, flat = self._coming.popleft()
            if start + len(flat) > first:
                # Dask runs earlier leases first, but the chunks of one in an order of its own.
                if len(chunks) > leased and start < _RAMP * self._longest:
                    self._lease(list(chunks))
                    leased = len(chunks)
                self._held.append((start + len(flat), own := self._chunks_of(flat)))
                chunks |= dict.fromkeys(own)
        while self._held and self._held[0][0] <= first:
            self._held.popleft()
        if not self._held:
            return self.close()
        self._lease(list(self._held_chunks()))

    def close(self) -> None:
        self._reserve([], None)

    def _held_chunks(self) -> dict[_Chunk, None]:
        return dict.fromkeys(itertools.chain(*(chunks for _, chunks in self._held)))

    def _lease(self, chunks: list[_Chunk]) -> None:
        # A block order never reaches this limit. An exact shuffle would need every chunk.
        ends = np.cumsum([_pool_of(reader).nbytes[number] for reader, number in chunks])
        fitting = chunks[: ends.searchsorted(2 * self._pool_bytes, "right")]
        self._reserve([*fitting, *self._kept], self._spare)

    def _chunks_of(self, flat: np.ndarray) -> list[_Chunk]:
        chunks: list[_Chunk] = []
        for reader, _, own in self._view.by_reader(flat):
            if reader.rows.on_demand:
                if reader not in self._small:
                    small = blocks.small_sources(reader.rows, self._pool_bytes)
                    self._small[reader] = [source.chunks for source in small]
                numbers = reader.rows.chunks(own)
                chunks += zip(itertools.repeat(reader), numbers.tolist())
                for kept in self._small[reader]:
                    among = numbers[slice(*numbers.searchsorted([kept.start, kept.stop]))]
                    self._kept |= dict.fromkeys(zip(itertools.repeat(reader), among.tolist()))
        return chunks

    def _reserve(self, chunks: list[_Chunk], spare: int | None) -> None:
        numbers: dict[DatasetReader, list[int]] = {reader: [] for reader in self._readers}
        for reader, number in chunks:
            numbers.setdefault(reader, []).append(number)
        self._readers = [reader for reader in numbers if numbers[reader]]
        for reader, own in numbers.items():
            owner, own_spare = f"{self._owner}-{reader.id}", spare and spare // len(numbers)
            _pool_of(reader).reserve(owner, own, own_spare, reader.counters)


def _pool_of(reader: DatasetReader) -> OnDemandBackend:
    assert reader.rows.on_demand
    return reader.rows.on_demand
