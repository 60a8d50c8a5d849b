"""Large arrays whose memory is used again, since faulting in new pages costs more than a copy."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

_WORTH_KEEPING = range(1 << 17, 1 << 26)


class BufferPool:
    """Makes arrays like ``np.empty``, and takes their memory back when no view of them is left."""

    def __init__(self, keep: int = 4) -> None:
        self._free: deque[np.ndarray] = deque(maxlen=keep)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        nbytes = int(math.prod(shape)) * dtype.itemsize
        if nbytes not in _WORTH_KEEPING or dtype.hasobject:
            return np.empty(shape, dtype)
        return self._borrow(nbytes).view(dtype).reshape(shape)

    def clear(self) -> None:
        """Free the memory that is idle, and that on loan when it comes back."""
        self._free.clear()
        self._free = deque(maxlen=self._free.maxlen)

    def _borrow(self, nbytes: int) -> np.ndarray:
        memory = self._find(nbytes)
        return lend(memory, nbytes, self._free.append, memory)

    def _find(self, nbytes: int) -> np.ndarray:
        for _ in range(len(self._free)):
            try:
                memory = self._free.pop()
            except IndexError:  # another thread took the last one
                break
            if nbytes <= len(memory) <= 2 * nbytes:
                return memory
            self._free.appendleft(memory)
        return np.empty(nbytes + nbytes // 8, np.uint8)


def lend(memory: Any, nbytes: int, take_back: Callable[[Any], None], owner: Any) -> np.ndarray:
    """Return the first bytes of ``memory``. When no view of them is left, take ``owner`` back."""
    # Through a memoryview, so that views keep `loan` alive rather than `memory`.
    loan = np.frombuffer(memoryview(memory), np.uint8, nbytes)
    weakref.finalize(loan, take_back, owner).atexit = False
    return loan


def raw(array: np.ndarray) -> memoryview:
    """Return the bytes of a C-contiguous array, without copying them."""
    return array.reshape(-1).view(np.uint8).data if array.nbytes else memoryview(b"")
