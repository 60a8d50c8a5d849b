"""Memory for the chunks that this process loads, in which any rows of them are one ``take``."""

from __future__ import annotations

import contextlib
import math
import mmap
import weakref
from collections.abc import Sequence

import numpy as np

from dask_torch_data._shipped.chunks.buffers import (
    WORTH_KEEPING,
    Buffer,
    BufferPool,
    ExpiringBufferPool,
)

_KEEP = 16  # idle slots, since chunks leave the pool several at a time
_MOST_SIZES = 8  # of slots


class Slots(BufferPool):
    """Makes arrays with rows of one size as slots of one array, which may take up to ``nbytes``."""

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes
        self._by_size: dict[tuple[int, int], _EqualSlots] = {}
        self._others = ExpiringBufferPool(_KEEP)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        row = math.prod(shape[1:]) * dtype.itemsize
        size = row, row << (shape[0] - 1).bit_length()  # pages that are not written take no memory
        is_new = size not in self._by_size and len(self._by_size) < _MOST_SIZES
        if is_new and len(shape) > 1 and row * shape[0] in WORTH_KEEPING:
            with contextlib.suppress(OSError):  # as under `ulimit -v`
                self._by_size.setdefault(size, _EqualSlots(size[1], self._nbytes // size[1] + 1))
        return self._by_size.get(size, self._others).empty(shape, dtype)

    def clear(self) -> None:
        for pool in (self._others, *self._by_size.copy().values()):
            pool.clear()

    def as_one(self, chunks: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray] | None:
        """Return an array that holds all of these, and the row at which each begins, if any does.

        They are contiguous, with one dtype and one shape of rows. Their slots are used again as
        soon as nothing refers to the chunks themselves.
        """
        first = chunks[0]
        if len(chunks) == 1:
            return first, np.zeros(1, np.intp)
        addresses = np.array(list(map(_address, chunks)))
        for slots in self._by_size.copy().values():
            starts, rest = np.divmod(addresses - _address(slots.bytes), size := first[:1].nbytes)
            rows = len(slots.bytes) // size
            if not rest.any() and starts.min() >= 0 and starts.max() < rows:
                return np.ndarray((rows, *first.shape[1:]), first.dtype, slots.bytes), starts
        return None


class _EqualSlots(ExpiringBufferPool):
    def __init__(self, size: int, count: int) -> None:
        super().__init__(_KEEP)
        self._size, self._unused = size, list(reversed(range(count)))
        self._memory = mmap.mmap(-1, size * count, mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):  # only some Linux kernels have them
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        self.bytes = np.frombuffer(self._memory, np.uint8)

    def _allocate(self, nbytes: int) -> Buffer:
        try:
            start = self._unused.pop() * self._size
        except IndexError:
            return super()._allocate(nbytes)
        buffer = Buffer(memoryview(self._memory)[start : start + self._size])
        weakref.finalize(
            buffer, _free, self._memory, start, self._size, self._unused
        ).atexit = False
        return buffer


def _free(memory: mmap.mmap, start: int, size: int, unused: list[int]) -> None:
    """Give back the pages that lie wholly in one slot."""
    first, last = start + -start % mmap.PAGESIZE, (start + size) // mmap.PAGESIZE * mmap.PAGESIZE
    memory.madvise(mmap.MADV_DONTNEED, first, last - first)
    unused.append(start // size)


def _address(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])
