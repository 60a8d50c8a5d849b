"""This process's buffers for rows, which Dask workers on the same host may write into.

All datasets use the same two pools, which free their memory soon after the last read.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import weakref
from collections.abc import Iterable, Iterator

from dask_torch_data import _config, _process
from dask_torch_data._shipped.chunks.buffers import (
    Buffer,
    BufferPool,
    ExpiringBufferPool,
    MemoryFile,
)

_SIZE = 1 << 26  # bytes of a segment, of which only the pages that are written take memory
_WORTH_SHARING = 1 << 20
_MOST_SEGMENTS = 32  # each takes two descriptors, and the user may keep every batch
_KEEP = 16  # idle buffers in a pool

_alive: weakref.WeakValueDictionary[int, Segment] = weakref.WeakValueDictionary()
_forks = 0


class Segment(Buffer):
    """An anonymous file that is mapped here, for arrays of about ``nbytes``.

    Pages that were once written stay in memory, so it is not used for much larger or smaller ones.

    Attributes
    ----------
    handle : Handle
        How a Dask worker finds it.
    writers : set
        The requests that a Dask worker has been told to answer here, and has not answered.
    """

    def __init__(self, nbytes: int) -> None:
        self._file, self._nbytes = MemoryFile(), nbytes
        os.ftruncate(self._file.descriptor, _SIZE)
        super().__init__(mmap.mmap(self._file.descriptor, _SIZE))
        self.address, self.handle = _address(self.memory), self._file.handle
        self.writers: set[object] = set()
        self._forks = _forks
        _alive[self.address] = self

    @property
    def is_reusable(self) -> bool:
        """Not if a worker that was given up on may yet write here, or a forked child still read."""
        return not self.writers and self._forks == _forks

    def fits(self, nbytes: int) -> bool:
        return nbytes >= _WORTH_SHARING and self._nbytes / 3 <= nbytes <= 3 * self._nbytes


class _SharedPool(ExpiringBufferPool):
    def _allocate(self, nbytes: int) -> Buffer:
        if nbytes >= _WORTH_SHARING and len(_alive) < _MOST_SEGMENTS:
            segment = new_segment(nbytes)
            if segment and len(_alive) <= _MOST_SEGMENTS:  # other threads may have made some too
                return segment
        return super()._allocate(nbytes)


private_buffers: BufferPool = ExpiringBufferPool(_KEEP)
shared_buffers: BufferPool = _SharedPool(_KEEP)


def new_segment(nbytes: int = 0) -> Segment | None:
    """Return a segment, unless the configuration or the system forbids it."""
    if _config.flag("shared-memory"):
        with contextlib.suppress(OSError):
            return Segment(nbytes)
    return None


def locate(views: Iterable[memoryview]) -> Iterator[tuple[Segment | None, int]]:
    """Yield the segment that each view is in, if any, and its offset there."""
    segments = [segment for alive in _alive.valuerefs() if (segment := alive())]
    for address in map(_address, views):
        segment = next((one for one in segments if 0 <= address - one.address < _SIZE), None)
        yield segment, address - segment.address if segment else 0


def _address(buffer: memoryview | mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def _count_fork() -> None:
    global _forks
    _forks += 1


# Before and after, since another thread may make a segment between the first call and the fork.
_process.on_fork(_count_fork, before=_count_fork, in_parent=_count_fork)
_process.on_fork(_alive.clear)
