"""The indices that a sampler is about to hand out, where its loader workers can read them too.

Each process has one shared file for all of its samplers. A running sampler takes a slot in it, and
gives the slot back at the end, so a sampler that is not running holds nothing::

    | number of slots | header 0 | header 1 | ... | slot 0: reader ids, ring | slot 1: ... |

It is for torch's loader, which gives a dataset only one batch's indices at a time. Only the
sampler writes, and readers take no lock: a torn read is one more wrong guess.
"""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from dask_torch_data import _process
from dask_torch_data._process import SharedFile, call_when_idle, cancel_call

Positions = range | np.ndarray  # ascending, and counted from the start of an iteration

MOST_LOOKAHEAD = 1 << 21
_SLACK = 1 << 17  # room for the indices that a loader has drawn and not yet read
_SLOT_BYTES = 1 << 26  # of which only the part that is written takes memory
_MOST_CANDIDATES = 16  # places at which a search compares a read, since an index may repeat

shared_file = SharedFile("indices")


class Limits(NamedTuple):
    """How far ahead one iteration of a sampler may be read."""

    lookahead: int  # how many indices the sampler writes before it hands them out
    read_ahead: int  # bytes of rows
    pool_bytes: int  # bytes of on-demand chunks
    ranks: int  # how many ranks go through the same chunks


class _Header(NamedTuple):
    generation: int = 0  # new for each iteration, and 0 in a free slot
    end: int = 0  # how many indices have been written
    handed_out: int = 0
    is_written: int = 0  # whether no more will be
    readers: int = 0
    lookahead: int = 0
    read_ahead: int = 0
    pool_bytes: int = 0
    ranks: int = 0


_HEADER_BYTES = 8 * len(_Header._fields)


class IndexBuffer:
    """A ring of the indices of one iteration, as any process reads it.

    Attributes
    ----------
    reader_ids : list of int
        The datasets that the indices refer to, as if their rows were laid end to end.
    on_close : callable or None
        Set by whoever reads ahead in the sampler's own process.
    """

    id: Hashable
    on_close: Callable[[], None] | None = None

    def __init__(self, file: int, slot: int, header: _Header, reader_ids: list[int]) -> None:
        self.id = file, header.generation
        self.is_own = file != shared_file.parent
        self.limits = Limits(*header[-len(Limits._fields) :])
        self.reader_ids = reader_ids
        self._file, self._slot, self._generation = file, slot, header.generation
        self._ring = _slot_offset(slot) + 8 * len(reader_ids)
        self._capacity = 2 * header.lookahead + _SLACK

    @property
    def end(self) -> int:
        """The position after the last index that has been written, or 0 once this is closed."""
        return self._header().end

    def is_exhausted_at(self, position: int) -> bool:
        """Tell whether no index is left, or will be written, from ``position`` on."""
        header = self._header()
        return not header.generation or (bool(header.is_written) and position >= header.end)

    def can_wait(self, position: int) -> bool:
        """Tell whether more indices may be written before the one at ``position`` is read."""
        header = self._header()
        return not header.is_written and position >= header.handed_out

    def read(self, positions: Positions) -> np.ndarray:
        """Return the indices at as many of the first ``positions`` as are in the ring."""
        end = self.end
        if not len(positions) or not max(end - self._capacity, 0) <= positions[0] < end:
            return np.empty(0, np.int64)
        first, stop = int(positions[0]), min(int(positions[-1]) + 1, end)
        parts = [_read(self._file, *place) for place in self._places(first, stop - first)]
        indices = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if isinstance(positions, range):
            return indices
        return indices[positions[positions < first + len(indices)] - first]

    def find(self, indices: np.ndarray, likely: Iterable[int]) -> int | None:
        """Return where the buffer holds ``indices``, trying the ``likely`` positions first."""
        for position in itertools.chain(likely, self._positions_of(int(indices[0]))):
            if np.array_equal(self.read(range(position, position + len(indices))), indices):
                return position
        return None

    def release(self) -> None:
        """Say that this process has read every index."""

    def _positions_of(self, index: int) -> Iterable[int]:
        header = self._header()
        start = max(header.handed_out - _SLACK, header.end - self._capacity, 0)
        found = np.flatnonzero(self.read(range(start, header.handed_out)) == index)
        yield from (start + found[:_MOST_CANDIDATES]).tolist()

    def _header(self) -> _Header:
        header = _read_header(self._file, self._slot)
        return header if header.generation == self._generation else _Header()

    def _places(self, position: int, count: int) -> list[tuple[int, int]]:
        """Return the offsets and byte counts of some positions, which may wrap around the ring."""
        start = position % self._capacity
        fits = min(count, self._capacity - start)
        return [(self._ring + 8 * start, 8 * fits)] + [(self._ring, 8 * (count - fits))] * (
            fits < count
        )


class IndexWriter(IndexBuffer):
    """The sampler's end of a buffer."""

    _is_finished = False

    def __init__(self, reader_ids: Sequence[int], limits: Limits) -> None:
        self._pid, file = os.getpid(), shared_file.own
        header = _Header(next(_generations), 0, 0, 0, len(reader_ids), *limits)
        with _opening:
            slot = next(slot for slot in itertools.count() if slot not in _writers)
            super().__init__(file, slot, header, list(reader_ids))
            self._written = header
            _writers[slot] = self
            _write(file, _slot_offset(slot), reader_ids)
            _write(file, 0, [max(_writers.copy()) + 1])
        self._update()

    def write(self, indices: np.ndarray, *, is_last: bool = False) -> None:
        end = self._written.end + len(indices)
        indices = indices[-self._capacity :]
        if self._is_open:
            for offset, nbytes in self._places(end - len(indices), len(indices)):
                _write(self._file, offset, indices[: nbytes // 8])
                indices = indices[nbytes // 8 :]
            self._update(end=end, is_written=is_last)

    def hand_out(self, position: int) -> None:
        """Say that the indices before ``position`` may now be read."""
        self._update(handed_out=position)

    def finish(self) -> None:
        """Say that every index has been handed out. The last batches may still have to be read."""
        if self._is_open:
            self._is_finished = True
            call_when_idle(self.close)

    def release(self) -> None:
        if self._is_finished:
            self.close()

    def close(self) -> None:
        """Give the slot back. This waits for no lock, so a finalizer may call it."""
        if not self._is_open:
            return
        cancel_call(self.close)
        self._update(generation=0)
        _writers.pop(self._slot, None)
        on_close, self.on_close = self.on_close, None
        if on_close:
            on_close()
        call_when_idle(_free_the_file)  # not at once, since the next epoch would need new pages

    @property
    def _is_open(self) -> bool:
        # A forked child has a copy of the parent's iterator, and must not end it by dropping that.
        return bool(self._written.generation) and self._pid == os.getpid()

    def _header(self) -> _Header:
        return self._written if self._written.generation else _Header()

    def _update(self, **changes: int) -> None:
        if self._is_open:
            self._written = self._written._replace(**changes)
            _write(self._file, _header_offset(self._slot), self._written)


_generations = itertools.count(1)
_writers: dict[int, IndexWriter] = {}  # by slot
_opening = threading.Lock()


def _free_the_file() -> None:
    with _opening:
        if not _writers:
            os.ftruncate(shared_file.own, 0)


def open_buffers(reader_id: int, *, of_parent: bool) -> list[IndexBuffer]:
    """Return the buffers that refer to a dataset, the newest first."""
    found: list[IndexBuffer] = list(_writers.copy().values())
    if of_parent and (file := shared_file.parent) is not None:
        for slot in range(_read(file, 0, 8).sum()):  # the file may be empty
            header = _read_header(file, slot)
            if header.generation:
                ids = _read(file, _slot_offset(slot), 8 * header.readers).tolist()
                found.append(IndexBuffer(file, slot, header, ids))
    found = [buffer for buffer in found if reader_id in buffer.reader_ids]
    return sorted(found, key=lambda buffer: buffer._generation, reverse=True)


def _header_offset(slot: int) -> int:
    return 8 + slot * _HEADER_BYTES


def _slot_offset(slot: int) -> int:
    return (slot + 1) * _SLOT_BYTES


def _read_header(file: int, slot: int) -> _Header:
    return _Header(*_read(file, _header_offset(slot), _HEADER_BYTES).tolist())


def _read(file: int, offset: int, nbytes: int) -> np.ndarray:
    return np.frombuffer(os.pread(file, nbytes, offset), np.int64)


def _write(file: int, offset: int, values: Sequence[int] | np.ndarray) -> None:
    os.pwrite(file, np.ascontiguousarray(values, np.int64).data, offset)


def _after_fork() -> None:
    global _opening
    _opening = threading.Lock()
    _writers.clear()


_process.on_fork(_after_fork)
