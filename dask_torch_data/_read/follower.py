"""Guesses which rows torch's loader will ask for next. All guessing is here.

That loader gives a dataset one batch's indices at a time, and its workers take turns. A follower
looks for those indices in a sampler's index buffer, learns which positions this process reads, and
tells a `ReadAhead`. Every read is compared with what was fetched, so a wrong guess costs only time.

Samplers only write indices, and fetching starts where reads are seen to follow them. So the parent
of loader workers fetches nothing, and neither does a sampler that is merely listed. Indices that
rise in even steps are followed with no sampler.
"""

from __future__ import annotations

import dataclasses
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from torch.utils.data import ConcatDataset, get_worker_info

from dask_torch_data._order.steps import LARGEST_BLOCK, Steps
from dask_torch_data._process import call_when_idle, cancel_call
from dask_torch_data._read.batch import unplanned_key
from dask_torch_data._read.collate import Collated
from dask_torch_data._read.index_buffer import IndexBuffer, Limits, Positions, open_buffers
from dask_torch_data._read.read_ahead import Claim, ReadAhead, limits_of
from dask_torch_data._read.reader import DatasetReader, readers_by_id, warn_if_rereading
from dask_torch_data._read.rows import Rows
from dask_torch_data._read.view import View

# As shares of the rows that this process is expected to read: the most to be ahead by, and the
# most that wrong guesses may waste in all.
_MOST_AHEAD, _MOST_WASTED = 0.33, 0.36
# Ready batches should stay in the processor's cache, and be too few to set off garbage collection.
_READY_BYTES, _READY_BATCHES = 1 << 21, 64
_MOST_MISSES = 4  # batches in a row with no sampler, after which the user is warned
_MOST_OUT_OF_TURN = 16  # and with one, which takes a few batches to follow
_ABANDONED_SECONDS = 4.0  # after which reads that have no sampler are taken to have stopped
_IN_ORDER = "in order"  # the id of a dataset's one buffer for reads that have no sampler

_AT_RANDOM = (
    "This loader reads a DaskDataset in a random order that is not known in advance, so each batch "
    "waits for a fetch of its own. Use DaskDataLoader(dataset, shuffle=True), or pass the loader "
    "sampler=DaskDistributedSampler(dataset), or wrap its sampler as "
    "PrefetchSampler(sampler, dataset)."
)
_OUT_OF_TURN = (
    "This loader's workers get batches of varying size, or not in turn, so none can tell which "
    "rows to read ahead. Use DaskDataLoader, which tells them, or pass num_workers=0."
)

MakeSeveral = Callable[[np.ndarray, Rows], Iterable[Sequence[Collated]] | None]


def follow(view: View, flat: np.ndarray, by_loader: bool) -> Rows | None:
    """Return the rows if they are fetched ahead. A loader is followed even with no sampler."""
    first, index_bytes = view.readers[0], flat.tobytes()
    for follower in first.followers.copy().values():
        offset = follower.offset_of(view)
        if offset is not None and (
            rows := follower.read((flat + offset).tobytes() if offset else index_bytes)
        ):
            first.misses = 0
            return rows
    for follower in first.followers.copy().values():
        if not follower.buffer.end:  # which a loader worker is not told of
            follower.close()
    buffers = open_buffers(first.id, of_parent=get_worker_info() is not None)
    rows, is_known = _seek(view, flat, buffers)
    if by_loader and not is_known:
        if in_order := _InOrder.through(flat, view):
            rows, _ = _seek(view, flat, [in_order])
        _count_misses(first, not (rows or buffers), _MOST_MISSES, _AT_RANDOM)
    elif by_loader and (worker := get_worker_info()) and worker.num_workers > 1:
        _count_misses(first, not rows, _MOST_OUT_OF_TURN, _OUT_OF_TURN)
    return rows


def _count_misses(reader: DatasetReader, is_a_miss: bool, most: int, warning: str) -> None:
    reader.misses = reader.misses + 1 if is_a_miss else 0
    if reader.misses == most:
        reader.warn_once(warning)


def _seek(view: View, flat: np.ndarray, buffers: list[IndexBuffer]) -> tuple[Rows | None, bool]:
    """Also tell whether any buffer has these indices, even if it has not fetched them."""
    is_known = False
    for follower in filter(None, map(Follower.of, buffers)):
        offset = follower.offset_of(view)
        if offset is not None and (position := follower.find(flat + offset)) is not None:
            is_known = True
            if rows := follower.seek(position, flat + offset):
                return rows, True
    return None, is_known


class Cursor:
    """A pattern of reads: `batch` positions in a row, every `stride` positions from `origin` on.

    A loader with no workers reads every position. Loader workers take turns, and so do the ranks
    under Accelerate. Nobody says which turn is whose, so the cursor learns it from the reads.
    """

    def __init__(self, workers: int, worker: int) -> None:
        self.workers, self._worker = workers, worker
        self.origin = self.batch = self.stride = 0  # until there is a pattern
        self._run: range | None = None  # the latest positions that were read in a row
        self._step = 0  # from the run before that

    def likely(self) -> list[int]:
        """Return the positions at which the next read that was not expected may begin."""
        if (run := self._run) is None:
            return [0]
        return [run.stop, run.start + len(run) * self.workers, run.start + self._step]

    def observe(self, position: int, size: int) -> tuple[int, int] | None:
        """Note a read that was not expected. If it completes a pattern, return batch and stride.

        One stray read is no pattern, so looking at a row in mid-epoch disturbs nothing.
        """
        last, self._run = self._run, range(position, position + size)
        if last is None:
            return (size, size * self.workers) if position == size * self._worker else None
        if last.stop == position:
            self._run = range(last.start, position + size)
            return (size, size) if self.workers == 1 else None
        step, turn = position - last.start, len(last) * self.workers
        regular = step == turn or (step == self._step and step > 0 and step % turn == 0)
        self._step = step
        return (len(last), step) if regular else None

    def positions(self, first: int, count: int) -> Positions:
        """Return ``count`` positions of the pattern, after skipping ``first`` of them."""
        if self.batch == self.stride:
            return range(self.origin + first, self.origin + first + count)
        turns, within = np.divmod(np.arange(first, first + count), self.batch)
        return self.origin + turns * self.stride + within

    def number_of(self, position: int, batch: int, stride: int) -> int:
        """Return how many positions come before this one, or -1 if that is another pattern."""
        if batch == stride and self.batch == self.stride:
            return position - self.origin
        turns, within = divmod(position - self.origin, stride)
        is_same = (batch, stride, within) == (self.batch, self.stride, 0)
        return turns * batch if is_same else -1


@dataclasses.dataclass(slots=True)
class _Held:
    claim: Claim
    index_bytes: bytes  # the indices as int64, so that checking a batch is one comparison of bytes
    used: int = 0  # rows


class Follower:
    """Reads ahead for one iteration of a sampler, in one process. Any thread may read."""

    def __init__(self, buffer: IndexBuffer, readers: list[DatasetReader]) -> None:
        worker = None if buffer.is_own else get_worker_info()
        self.buffer = buffer
        self._cursor = Cursor(worker.num_workers, worker.id) if worker else Cursor(1, 0)
        self._view = View(ConcatDataset(readers) if readers[1:] else readers[0])  # type: ignore[arg-type]
        self._starts = dict(zip(self._view.readers, self._view.starts, strict=False))
        self._lock = threading.Lock()
        self._ahead: ReadAhead | None = None
        self._held: deque[_Held] = deque()  # taken from that, and not wholly read
        self._read = 0  # how many positions of the pattern
        self._wasted = 0  # rows that were fetched for nothing
        # For each coming batch, the iterator that gives it.
        self._ready: list[Iterator[Sequence[Collated]]] = []
        self._ready_size = self._repeats = self._waiting = 0
        self._last_seen, self._most_rows = -1, 0.0
        self._is_closed = False

    @classmethod
    def of(cls, buffer: IndexBuffer) -> Follower | None:
        """Return this process's follower of ``buffer``, unless one of its datasets is not open."""
        readers = [
            one for id in buffer.reader_ids if (one := readers_by_id.get(id)) and not one.closed
        ]
        if len(readers) < len(buffer.reader_ids) or not buffer.end:
            return None
        if known := readers[0].followers.get(buffer.id):
            if buffer.id != _IN_ORDER or known.buffer == buffer:
                return known
            known.close()
        new = cls(buffer, readers)
        if (known := readers[0].followers.setdefault(buffer.id, new)) is new:
            for reader in readers[1:]:
                if other := reader.followers.get(buffer.id):
                    other.close()
                reader.followers[buffer.id] = new
            buffer.on_close = new.close
            if buffer.id == _IN_ORDER:
                call_when_idle(new._close_if_abandoned, _ABANDONED_SECONDS)
        return known

    def offset_of(self, view: View) -> int | None:
        """Return what to add to the view's flat indices, if this can have its rows."""
        if len(view.readers) == 1:  # torch's ConcatDataset reads from one member at a time
            return self._starts[view.readers[0]]
        return 0 if view.readers == self._view.readers else None

    def read(self, index_bytes: bytes) -> Rows | None:
        """Return the rows if these are the very next indices, and move past them."""
        with self._lock:
            found = self._claim(index_bytes)
        return self._rows(found) if found else None

    def find(self, flat: np.ndarray) -> int | None:
        expected = [int(self._cursor.positions(self._read, 1)[0])] if self._ahead else []
        return self.buffer.find(flat, [*expected, *self._cursor.likely()])

    def seek(self, position: int, flat: np.ndarray) -> Rows | None:
        """Note a read that was not expected, and follow it if the cursor sees a pattern."""
        with self._lock:
            if self._is_closed or not (pattern := self._cursor.observe(position, len(flat))):
                return None
            number = self._cursor.number_of(position, *pattern)
            if self._ahead and self._read < number < self._ahead.fetched:
                self._wasted += number - self._read
                self._move(number - self._read)
            elif self._wasted <= _MOST_WASTED * self.buffer.end * pattern[0] / pattern[1]:
                self._restart(position, *pattern)
            found = self._claim(flat.tobytes())
        return self._rows(found) if found else None

    def take_ready(self, index_bytes: bytes) -> Sequence[Collated] | None:
        """Return the next batch if it is ready and has these indices. This is the quickest read."""
        with self._lock:
            ready, held, size = self._ready, self._held, self._ready_size
            if ready and held and len(index_bytes) == 8 * size:
                first = held[0]
                if first.index_bytes.startswith(index_bytes, 8 * first.used):
                    first.used += size
                    self._read += size
                    return next(ready.pop())
        return None

    def make_ready(self, size: int, make: MakeSeveral) -> None:
        """After a read of ``size`` rows of one dataset, collate more batches for `take_ready`."""
        with self._lock:
            if self._ready or len(self._starts) > 1 or not self._held:
                return
            # Prepare more each time, so that little is wasted on batches of changing size.
            most = min(int(_READY_BYTES / self._view.row_bytes) // size, _READY_BATCHES)
            self._repeats = min(4 * self._repeats + 1, most) if size == self._ready_size else 0
            self._ready_size, first = size, self._held[0]
            # The last batch is left for `read`, which moves on to the next rows.
            count = min(self._repeats, (len(first.index_bytes) // 8 - first.used - 1) // size)
            if count > 0 and (fetch := first.claim.fetch) and fetch.future.done():
                flat = np.frombuffer(first.index_bytes, np.int64, count * size, 8 * first.used)
                rows = first.claim.rows(self._view, part=range(first.used, first.used + len(flat)))
                if rows and (batches := make(flat.reshape(count, size), rows)):
                    self._ready = [iter(batches)] * count

    def close(self) -> None:
        """Free the rows and the chunks. This waits for no lock, so a finalizer may call it."""
        self._is_closed, ahead, self._ahead = True, self._ahead, None
        self._held, self._ready, self.buffer.on_close = deque(), [], None
        if ahead:
            ahead.close()
        cancel_call(self._close_if_abandoned)
        for reader in self._starts:
            if reader.followers.get(self.buffer.id) is self:
                reader.followers.pop(self.buffer.id, None)

    def _restart(self, position: int, batch: int, stride: int) -> None:
        if self._ahead:
            self._wasted += self._ahead.fetched - self._read
            self._ahead.close()
        elif self.buffer.id == _IN_ORDER:
            self._view.begin_epoch()
            warn_if_rereading(self._view.readers)
        elif get_worker_info():
            self._view.begin_epoch()
        cursor, limits = self._cursor, self.buffer.limits
        cursor.origin, cursor.batch, cursor.stride = position, batch, stride
        self._held, self._ready, self._read = deque(), [], 0
        key = unplanned_key(1) if self._view.takes_rng else 0
        if stride > batch * cursor.workers:  # the ranks take turns too
            limits = limits._replace(lookahead=limits.lookahead * batch * cursor.workers // stride)
        self._ahead = ahead = ReadAhead(self._view, self._steps(key), limits, cursor.workers)
        self._most_rows = ahead.most_rows
        if self._is_closed:  # meanwhile, by a finalizer
            self.close()

    def _steps(self, key: int) -> Iterator[Steps | None]:
        cursor, drawn = self._cursor, 0
        while True:
            positions = cursor.positions(
                drawn, max(LARGEST_BLOCK // cursor.batch, 1) * cursor.batch
            )
            flat = self.buffer.read(positions)
            size = min(cursor.batch, len(flat))
            # After a part of a batch, the later ones would each be joined from two fetches.
            is_early = size < cursor.batch and self.buffer.can_wait(int(positions[0]))
            if is_early or not size or not 0 <= flat.min() <= flat.max() < self._view.length:
                yield None
            else:
                flat = flat[: len(flat) // size * size]
                yield Steps.of_size(size, flat, drawn, key)
                drawn += flat.size

    def _claim(self, index_bytes: bytes) -> list[tuple[Claim, range]] | None:
        rest, count = memoryview(index_bytes), len(index_bytes) // 8
        for held in self._coming():
            part = rest[: len(held.index_bytes) - 8 * held.used]
            if not held.index_bytes.startswith(part, 8 * held.used):
                return None
            if not (rest := rest[len(part) :]):
                if self._cursor.batch == self._cursor.stride:
                    self._cursor.batch = self._cursor.stride = count
                self._waiting += 1
                return self._move(count)
        return None

    def _move(self, count: int) -> list[tuple[Claim, range]]:
        """Pass so many rows, and return where they are."""
        found, self._ready, held = [], [], self._held
        for one in self._coming():
            part = range(one.used, min(one.used + count, len(one.index_bytes) // 8))
            found.append((one.claim, part))
            one.used, count = part.stop, count - len(part)
            self._read += len(part)
            if not count:
                break
        while held and 8 * held[0].used == len(held[0].index_bytes):
            held.popleft()
        return found

    def _coming(self) -> Iterator[_Held]:
        yield from tuple(held := self._held)
        while (ahead := self._limited()) and (claim := ahead.take(LARGEST_BLOCK)):
            held.append(_Held(claim, claim.steps.indices.tobytes()))
            yield held[-1]

    def _limited(self) -> ReadAhead | None:
        if ahead := self._ahead:
            expected = self.buffer.end * self._cursor.batch / self._cursor.stride
            allowed = min(_MOST_AHEAD * expected, _MOST_WASTED * expected - self._wasted)
            ahead.most_rows = min(self._most_rows, allowed)
        return ahead

    def _rows(self, found: list[tuple[Claim, range]]) -> Rows | None:
        try:
            parts = [claim.rows(self._view, part=part) for claim, part in found]
        finally:
            with self._lock:
                self._waiting -= 1
                if not self._held and (ahead := self._limited()):
                    ahead.refill()
                    end = int(self._cursor.positions(self._read, 1)[0])
                    if not self._waiting and self.buffer.is_exhausted_at(end):
                        self.close()
                        self.buffer.release()
        rows = list(filter(None, parts))
        return None if len(rows) < len(parts) else rows[0] if len(rows) == 1 else Rows.joined(rows)

    def _close_if_abandoned(self) -> None:
        before, self._last_seen = self._last_seen, self._read
        if self._read == before and not self._waiting:
            self.close()
        elif not self._is_closed:
            call_when_idle(self._close_if_abandoned, _ABANDONED_SECONDS)


@dataclasses.dataclass
class _InOrder(IndexBuffer):
    """The indices of a range. Its step is above 1 under torch's ``DistributedSampler``."""

    rows: range
    reader_ids: list[int]
    limits: Limits = dataclasses.field(compare=False)

    id = _IN_ORDER
    is_own = False  # so each loader worker reads only its own turns

    @classmethod
    def through(cls, flat: np.ndarray, view: View) -> _InOrder | None:
        """Return the range of rows that ``flat`` is a stretch of, if there is one."""
        step = int(flat[1] - flat[0]) if len(flat) > 1 else 1
        if step < 1 or (np.diff(flat) != step).any():
            return None
        rows = range(int(flat[0]) % step, view.length, step)
        return cls(rows, [reader.id for reader in view.readers], limits_of(view, step))

    @property
    def end(self) -> int:
        return len(self.rows)

    def is_exhausted_at(self, position: int) -> bool:
        return position >= len(self.rows)

    def can_wait(self, position: int) -> bool:
        return False

    def read(self, positions: Positions) -> np.ndarray:
        if isinstance(positions, range):
            positions = np.arange(positions.start, min(positions.stop, self.end))
        return self.rows.start + self.rows.step * positions[positions < self.end]

    def _positions_of(self, index: int) -> Iterable[int]:
        return [self.rows.index(index)] if index in self.rows else []
