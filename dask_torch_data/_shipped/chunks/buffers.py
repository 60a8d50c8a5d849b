"""Large arrays whose memory is used again, since faulting in new pages costs more than a copy."""

from __future__ import annotations

import contextlib
import math
import mmap
import weakref
from collections import deque
from contextvars import ContextVar
from typing import Any

import numpy as np

from dask_torch_data._threads import call_when_idle

WORTH_KEEPING = range(1 << 17, (1 << 26) + 1)  # bytes
_MOST_MISSES = 64  # after which a buffer is taken to be of a size that is no longer needed


class Buffer:
    """Memory for one array at a time."""

    def __init__(self, memory: Any) -> None:
        self.memory = memory
        self.misses = 0  # how many requests in a row it did not fit

    @property
    def is_reusable(self) -> bool:
        return True

    def fits(self, nbytes: int) -> bool:
        return nbytes <= len(self.memory) <= 2 * nbytes


class BufferPool:
    """Makes arrays like ``np.empty``, and takes their memory back when no view of them is left."""

    def __init__(self, keep: int = 4) -> None:
        self._free: deque[Buffer] = deque(maxlen=keep)
        self._generation = 0

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        nbytes = int(math.prod(shape)) * dtype.itemsize
        if nbytes not in WORTH_KEEPING or dtype.hasobject:
            return np.empty(shape, dtype)
        if (buffer := self._find(nbytes)) is None:
            self._free_one_just_under(nbytes)
            buffer = self._allocate(nbytes)
        # Through a memoryview, so that views keep `array` alive rather than the memory under it.
        # Not as bytes, since SciPy copies a view that has far fewer elements than its base.
        array = np.frombuffer(memoryview(buffer.memory), dtype, nbytes // dtype.itemsize)
        weakref.finalize(array, self._take_back, buffer, self._generation).atexit = False
        return array.reshape(shape)

    def clear(self) -> None:
        """Free the memory that is idle, and that in use when it comes back."""
        self._generation += 1
        self._free.clear()

    def _allocate(self, nbytes: int) -> Buffer:
        # Not from malloc, which keeps what is freed, separately for each thread that allocated it.
        memory = mmap.mmap(-1, nbytes + nbytes // 8, mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):  # only some Linux kernels have them
            memory.madvise(mmap.MADV_HUGEPAGE)
        return Buffer(memory)

    def _take_back(self, buffer: Buffer, generation: int) -> None:
        if generation == self._generation:
            self._free.append(buffer)

    def _find(self, nbytes: int) -> Buffer | None:
        with contextlib.suppress(IndexError):  # another thread took the last one
            for _ in range(len(self._free)):
                buffer = self._free.pop()
                buffer.misses = 0 if buffer.fits(nbytes) else buffer.misses + 1
                if buffer.is_reusable and not buffer.misses:
                    return buffer
                if buffer.is_reusable and buffer.misses < _MOST_MISSES:
                    self._free.appendleft(buffer)
        return None

    def _free_one_just_under(self, nbytes: int) -> None:
        """Let a new buffer replace it, or growing fetches would leave one of each size behind."""
        for buffer in self._free.copy():
            if nbytes // 2 < len(buffer.memory) < nbytes:
                with contextlib.suppress(ValueError):  # another thread took it
                    self._free.remove(buffer)
                return


class ExpiringBufferPool(BufferPool):
    """Frees its idle memory soon after the last use."""

    def _take_back(self, buffer: Buffer, generation: int) -> None:
        super()._take_back(buffer, generation)
        if generation == self._generation:
            call_when_idle(self._free.clear)


# Where a task puts the chunk that it reads. Chunks leave their pool several at a time.
_for_chunks = ExpiringBufferPool(keep=6)
chunk_buffers: ContextVar[BufferPool] = ContextVar("chunk_buffers", default=_for_chunks)


def raw(array: np.ndarray) -> memoryview:
    """Return the bytes of a C-contiguous array, without copying them."""
    return array.reshape(-1).view(np.uint8).data if array.nbytes else memoryview(b"")
