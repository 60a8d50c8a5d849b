"""Shared memory for rows that are read ahead, on Linux.

Dask workers on this host write into it, and a loader worker lends it to its parent. It is used
again and again, since new shared pages cost several times as much as a copy.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import os
import uuid
import weakref
from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from dask_torch_data import _config
from dask_torch_data._chunks.buffers import BufferPool, lend

_SIZE = 1 << 26  # bytes, of which only the pages that are written take memory
_WORTH_SHARING = range(1 << 20, _SIZE + 1)
_MOST = 32  # each takes two descriptors, and the user may keep every batch

_alive: weakref.WeakValueDictionary[int, Segment] = weakref.WeakValueDictionary()
_forks = 0


class Segment:
    """An anonymous file that is mapped here.

    Attributes
    ----------
    door : Door
        How a Dask worker finds it.
    writers : set
        The requests that a Dask worker has been told to answer here, and has not answered.
    """

    def __init__(self) -> None:
        name = f"torch-data-{uuid.uuid4().hex}"
        self._file = os.memfd_create(name)
        weakref.finalize(self, os.close, self._file).atexit = False
        os.ftruncate(self._file, _SIZE)
        self.memory = mmap.mmap(self._file, _SIZE)
        self.address = _address(self.memory)
        self.door = f"/proc/{os.getpid()}/fd/{self._file}", f"/memfd:{name} (deleted)"
        self.writers: set[object] = set()
        self._forks = _forks
        _alive[self.address] = self

    @property
    def spoilt(self) -> bool:
        """Whether a worker that was given up on may yet write here, or a fork may still read."""
        return bool(self.writers) or self._forks != _forks

    @property
    def on_loan(self) -> bool:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return True
        fcntl.flock(self._file, fcntl.LOCK_UN)
        return False

    @contextlib.contextmanager
    def lent(self) -> Iterator[int]:
        """Yield a descriptor. The loan lasts while any process has a copy of it, or a mapping."""
        with open(f"/proc/self/fd/{self._file}", "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            yield file.fileno()


def new_segment() -> Segment | None:
    """Return a segment, unless the configuration or the system forbids it."""
    if not (_config.flag("shared-memory") and hasattr(os, "memfd_create")):
        return None
    try:
        return Segment()
    except OSError:
        return None


def locate(views: Iterable[memoryview]) -> Iterator[tuple[Segment | None, int]]:
    """Yield the segment that each view is in, if any, and its offset there."""
    segments = [segment for alive in _alive.valuerefs() if (segment := alive())]
    for address in map(_address, views):
        segment = next((one for one in segments if 0 <= address - one.address < _SIZE), None)
        yield segment, address - segment.address if segment else 0


class SharedBufferPool(BufferPool):
    """Makes large arrays in segments, for as long as there are few enough of those."""

    def __init__(self, keep: int) -> None:
        super().__init__(keep)
        self._idle: deque[Segment] = deque(maxlen=keep)

    def clear(self) -> None:
        super().clear()
        self._idle.clear()
        self._idle = deque(maxlen=self._idle.maxlen)

    def _borrow(self, nbytes: int) -> np.ndarray:
        if nbytes in _WORTH_SHARING and (segment := self._find_segment()):
            return lend(segment.memory, nbytes, self._idle.append, segment)
        return super()._borrow(nbytes)

    def _find_segment(self) -> Segment | None:
        for _ in range(len(self._idle)):
            try:
                segment = self._idle.pop()
            except IndexError:  # another thread took the last one
                break
            if segment.spoilt:
                continue
            if not segment.on_loan:
                return segment
            self._idle.appendleft(segment)
        return new_segment() if len(_alive) < _MOST else None


def _address(buffer: memoryview | mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def _count_fork() -> None:
    global _forks
    _forks += 1


# Before and after, since another thread may make a segment between the first call and the fork.
os.register_at_fork(before=_count_fork, after_in_parent=_count_fork, after_in_child=_count_fork)
os.register_at_fork(after_in_child=_alive.clear)
