"""Fetches the rows of an index buffer before they are read, within a budget of bytes."""

from __future__ import annotations

import bisect
import dataclasses
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

import numpy as np

from dask_torch_data._pipeline.cursor import Cursor
from dask_torch_data._pipeline.index_buffer import IndexBuffer, Positions
from dask_torch_data._pipeline.reservation import ChunkReservation, Chunks
from dask_torch_data._pipeline.rng import RowSeeds
from dask_torch_data._threads import DaemonExecutor

_FETCHES = 4  # that share the budget
_GROWTH = 16  # rows to be ahead by for each row read, so that a false start wastes little
# As shares of the rows that this process is expected to read: the most to be ahead by, and the
# most that wrong guesses may waste in all.
_MOST_AHEAD, _MOST_WASTED = 0.33, 0.36


class Reader(Chunks, Protocol):
    """What a prefetcher reads from."""

    has_functions: bool  # whether rows are computed on each read, so that fetching them takes long

    def __len__(self) -> int: ...

    def sizes(self, indices: np.ndarray) -> np.ndarray | float:
        """Return the bytes that each row is expected to take, or one number for all."""

    def fetch_ahead(
        self,
        indices: np.ndarray,
        pool_bytes: int,
        cancelled: threading.Event,
        seeds: np.ndarray | None,
    ) -> Any:
        """Return the rows, with their real size as ``nbytes``, or ``None`` if they did not come."""


@dataclasses.dataclass(slots=True, eq=False)
class PendingFetch:
    """Rows that are on their way, or are waiting to be read."""

    future: Future[Any]
    cancelled: threading.Event
    positions: Positions
    index_bytes: bytes  # the indices as int64, so that checking a batch is one comparison of bytes
    nbytes: float  # as estimated
    used: int = 0  # rows

    def cancel(self) -> None:
        self.cancelled.set()
        self.future.cancel()


class Claim(NamedTuple):
    """Rows of a fetch that now belong to one read."""

    fetch: PendingFetch
    start: int
    stop: int


class Prefetcher:
    """Reads ahead for one iteration of a sampler, in one process.

    A read calls `claim`, or `seek` if that finds nothing. It waits for the fetches that it is
    given, and then calls `advance`. Any thread may do so.

    Samplers only write indices, and fetching starts where reads are seen to follow them. So the
    parent of loader workers fetches nothing, and neither does a sampler that is merely listed.

    Where rows are random, each read brings its seeds. Those of later rows are guessed from them,
    and a claim compares the seeds as it does the indices.
    """

    def __init__(self, buffer: IndexBuffer, reader: Reader, workers: int) -> None:
        self.buffer, self.reader, self.cursor = buffer, reader, Cursor(workers)
        self.stopped = False
        self._reservation = ChunkReservation(buffer, reader, workers) if reader.on_demand else None
        self._executor = DaemonExecutor(_FETCHES, "fetch")
        self._lock = threading.Lock()
        self._pending: deque[PendingFetch] = deque()
        self._claimed: list[PendingFetch] = []  # wholly, and perhaps still on their way
        self._planned = 0  # the position from which the next fetch starts
        self._confirmed = 0  # rows that were guessed right since the last wrong guess
        self._wasted = 0  # rows that were fetched for nothing
        self._underestimate = 1.0  # by which factor the last fetch was larger than expected
        self._ready: list[Iterator[Any]] = []  # for each coming batch, the iterator that gives it
        self._ready_size = self._repeats = 0
        self._seeds: RowSeeds | None = None  # of the buffer's positions

    def take_ready(self, index_bytes: bytes) -> Any:
        """Return the next batch if it is ready and has these indices. This is the quickest read."""
        with self._lock:
            ready, pending = self._ready, self._pending
            if ready and pending and len(index_bytes) == 8 * self._ready_size:
                fetch = pending[0]
                if fetch.index_bytes.startswith(index_bytes, 8 * fetch.used):
                    fetch.used += self._ready_size
                    return next(ready.pop())
        return None

    def make_ready(self, size: int, most: int, make: Callable[..., Iterable[Any]]) -> None:
        """After a read of ``size`` rows, prepare up to ``most`` more for `take_ready`.

        ``make(rows, start, stop, count)`` turns a part of a fetch's rows into ``count`` batches.
        """
        with self._lock:
            if self._ready or not size:  # the read was served by another prefetcher
                return
            # Prepare more each time, so that little is wasted on batches of changing size.
            self._repeats = min(4 * self._repeats + 1, most) if size == self._ready_size else 0
            self._ready, self._ready_size = [], size
            if (pending := self._pending) and (rows := _result_if_done(pending[0])):
                start = pending[0].used
                # The last batch is left for `claim`, so that `advance` follows it.
                if count := min(self._repeats, (len(pending[0].positions) - start - 1) // size):
                    self._ready = [iter(make(rows, start, start + count * size, count))] * count

    def claim(self, index_bytes: bytes, seeds: RowSeeds | None = None) -> list[Claim] | None:
        """Return where the rows are if these are the very next indices, and move past them."""
        with self._lock:
            return self._claim(index_bytes, seeds)

    def seek(self, indices: np.ndarray, seeds: RowSeeds | None = None) -> list[Claim] | None:
        """Look for a read in the buffer, and follow it there if the cursor sees a pattern.

        The result is ``None`` if the read is not there, and empty if it is not followed.
        """
        with self._lock:
            cursor, size = self.cursor, len(indices)
            likely = [expected := self.position, *cursor.likely()]
            if self.stopped or (position := self.buffer.find(indices, likely)) is None:
                return None
            if position == expected and cursor.share == 1:  # the read is longer than was fetched
                cursor.follow(position, size, size)
            elif not cursor.observe(position, size):
                if self._reservation and not cursor.batch and cursor.workers > 1:
                    self._reservation.move(position, 2 * size * cursor.workers)
                return []
            if seeds and not self._has_seeds(seeds, position):
                self._seeds = seeds.shifted(-position)
                self._skip_to(-1)
            self._skip_to(position)
            self._plan(needed=size)
            return self._claim(indices.tobytes(), seeds)

    def advance(self, claims: list[Claim]) -> None:
        """Note that claimed rows have been taken. If that used a fetch up, start more."""
        for fetch, _, stop in claims:
            if stop == len(fetch.positions):
                with self._lock:
                    self._claimed = [other for other in self._claimed if other is not fetch]
                    if rows := _result_if_done(fetch):
                        self._underestimate = max(rows.nbytes / fetch.nbytes, 1)
                    self._plan()

    def warm_up(self, batch: int, rows: int) -> None:
        """Fetch the first ``rows`` before any has been read, as for an epoch that may follow."""
        with self._lock:
            if not self.cursor.batch:
                self.cursor.follow(0, batch, batch)
                self._confirmed = rows // _GROWTH + 1
                self._plan(share_of_budget=0.5)
                self._confirmed = (
                    self.buffer.limits.lookahead
                )  # the reads need not earn trust again

    @property
    def is_nearly_done(self) -> bool:
        """Whether all rows have been asked for, and those left take at most half of the budget."""
        held = sum(fetch.nbytes for fetch in self._pending.copy())
        return self._planned >= self.buffer.end and 2 * held <= self.buffer.limits.read_ahead

    @property
    def is_finished(self) -> bool:
        """Whether this process has read all that it will."""
        return not (self._pending or self._claimed) and self.buffer.is_exhausted_at(self.position)

    @property
    def is_awaited(self) -> bool:
        """Whether a read may be waiting for a fetch."""
        fetches = [*self._pending, *self._claimed]
        return any(fetch.used and not fetch.future.done() for fetch in fetches)

    @property
    def position(self) -> int:
        """The position that is expected to be read next, or -1 if there is no pattern yet."""
        for fetch in self._pending.copy():
            if (used := fetch.used) < len(fetch.positions):
                return int(fetch.positions[used])
        return int(self.cursor.positions(self._planned, 1)[0]) if self.cursor.batch else -1

    def stop(self, keep_claimed: bool = False) -> None:
        """Free the rows and the chunks. This waits for no lock, so a finalizer may call it."""
        self.stopped = True
        fetches = [*self._pending, *self._claimed]
        self._pending, self._claimed, self._ready = deque(), [], []
        for fetch in fetches:
            if not (keep_claimed and fetch.used):
                fetch.cancel()
        if self._reservation:
            self._reservation.close()

    def _has_seeds(self, seeds: RowSeeds, position: int) -> bool:
        """Tell whether the rows from ``position`` on are fetched as a read with ``seeds`` needs."""
        if self._seeds is None:
            return False
        return not seeds.is_binding or self._seeds.shifted(position) == seeds

    def _claim(self, index_bytes: bytes, seeds: RowSeeds | None) -> list[Claim] | None:
        claims, rest, pending = [], memoryview(index_bytes), self._pending
        for fetch in pending:
            part, rest = _split(rest, len(fetch.index_bytes) - 8 * fetch.used)
            if not part or not fetch.index_bytes.startswith(part, 8 * fetch.used):
                return None
            claims.append(Claim(fetch, fetch.used, fetch.used + len(part) // 8))
            if not rest:
                break
        else:
            return None
        if seeds and seeds.is_binding:
            first = int(claims[0].fetch.positions[claims[0].start])
            last = int(claims[-1].fetch.positions[claims[-1].stop - 1])
            if 8 * (last - first + 1) != len(index_bytes) or not self._has_seeds(seeds, first):
                return None
        self._ready = []
        self.cursor.resize(len(index_bytes) // 8)
        for fetch, _, fetch.used in claims:
            if fetch.used == len(fetch.positions):
                self._claimed.append(pending.popleft())
                self._confirmed += fetch.used
        return claims

    def _skip_to(self, position: int) -> None:
        """Drop the rows before ``position``, or all rows if that one was not fetched."""
        pending, self._ready = self._pending, []
        while pending:
            fetch = pending[0]
            row = bisect.bisect_left(fetch.positions, position)
            if fetch.used <= row < len(fetch.positions) and fetch.positions[row] == position:
                self._wasted += row - fetch.used
                fetch.used = row
                return
            self._wasted += len(fetch.positions) - fetch.used
            self._confirmed = 0
            pending.popleft().cancel()
        self._planned = position

    def _rows_ahead(self) -> int:
        """Return how many rows may be fetched and not yet read."""
        cursor = self.cursor
        expected = self.buffer.end * cursor.share
        most = self.buffer.limits.lookahead / 2 * cursor.share
        rows = max(min(_GROWTH * self._confirmed, most, _MOST_AHEAD * expected), 2 * cursor.batch)
        return int(min(rows, _MOST_WASTED * expected - self._wasted) if self._wasted else rows)

    def _plan(self, needed: int = 0, share_of_budget: float = 1) -> None:
        """Start fetches for the next ``needed`` rows, and then as many as the limits allow."""
        cursor, limits = self.cursor, self.buffer.limits
        if self._reservation:
            share_of_budget /= 2  # the reservation hides the slow part, which is loading chunks
            position = min([self.position, *(int(one.positions[0]) for one in self._claimed)])
            self._reservation.move(position, 2 * cursor.stride)
        ahead, budget = self._rows_ahead(), share_of_budget * limits.read_ahead / cursor.workers
        while not self.stopped:
            held = sum(len(fetch.positions) - fetch.used for fetch in self._pending)
            held_bytes = sum(fetch.nbytes for fetch in self._pending) * self._underestimate
            # Fewer fetches of small rows are quicker, since a fetch may visit every chunk. And each
            # fetch of on-demand chunks costs three calls to the scheduler.
            few = self._reservation or ahead * self.reader.row_bytes < budget
            parts = _FETCHES // 2 if few and not self.reader.has_functions else _FETCHES
            batches = ahead // cursor.batch // (parts if self._confirmed else 1)
            # End where a read will end, since a read across two fetches costs a copy.
            count = max(batches, 1) * cursor.batch - held % cursor.batch
            if held >= needed and held + count > ahead:
                break
            room = np.inf if held < max(needed, 2 * cursor.batch) else budget - held_bytes
            if not self._start_fetch(count, budget / parts, room):
                break
        if self.stopped:  # meanwhile, by a finalizer
            self.stop()

    def _start_fetch(self, count: int, most_bytes: float, room: float) -> bool:
        """Start on ``count`` rows, or whole batches fewer, unless they would not fit ``room``."""
        positions, batch = self.cursor.positions(self._planned, count), self.cursor.batch
        indices = self.buffer.read(positions)
        if not len(indices) or not 0 <= indices.min() <= indices.max() < len(self.reader):
            return False
        sizes = self.reader.sizes(indices)
        if isinstance(sizes, np.ndarray):
            fitting = int(sizes.cumsum().searchsorted(most_bytes / self._underestimate, "right"))
        else:
            fitting = int(most_bytes / self._underestimate / sizes)
        surplus_batches = min(-((fitting - count) // batch), (count - 1) // batch)
        count = min(count - max(surplus_batches, 0) * batch, len(indices))
        nbytes = float(sizes[:count].sum() if isinstance(sizes, np.ndarray) else sizes * count)
        if nbytes * self._underestimate > room:
            return False
        indices, positions, cancelled = indices[:count], positions[:count], threading.Event()
        pool_bytes = self.buffer.limits.pool_bytes
        seeds = self._seeds.at(positions) if self._seeds else None
        future = self._executor.submit(
            self.reader.fetch_ahead, indices, pool_bytes, cancelled, seeds
        )
        self._pending.append(PendingFetch(future, cancelled, positions, indices.tobytes(), nbytes))
        self._planned = int(positions[-1]) + 1
        return True


def _split(view: memoryview, length: int) -> tuple[memoryview, memoryview]:
    return view[:length], view[length:]


def _result_if_done(fetch: PendingFetch) -> Any:
    future = fetch.future
    return (
        future.result()
        if future.done() and not (future.cancelled() or future.exception())
        else None
    )
