"""Memory for rows: arrays that are used again, anonymous files, and system calls that move bytes.

Anonymous files take no room in ``/dev/shm``, and are freed however their processes end.
They need Linux.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

import numpy as np

from dask_torch_data._process import call_when_idle, memory_file

WORTH_KEEPING = range(1 << 17, (1 << 26) + 1)  # bytes
_MOST_MISSES = 64  # after which a buffer is taken to be of a size that is no longer needed

MOST_VIEWS = 512  # below every platform's IOV_MAX
MOST_BYTES = 1 << 30  # macOS refuses a call for 2 GiB or more, and Linux stops short

Handle = tuple[str, str]  # a path under /proc, and what that path must be a link to


class Buffer:
    """Memory for one array at a time."""

    def __init__(self, memory: mmap.mmap | memoryview) -> None:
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


def move(call: Callable[[list[memoryview], int], int], views: Sequence[memoryview]) -> bool:
    """Read or write all of ``views``, and tell whether the file or socket lasted that long.

    ``call`` gets the next few views and the number of bytes before them. It returns how many bytes
    it has moved, which is 0 at the end.
    """
    left = list(filter(len, views))
    first = done = 0
    while first < len(left):
        if not (moved := call(_limited(left[first : first + MOST_VIEWS]), done)):
            return False
        done += moved
        while moved and moved >= len(left[first]):
            moved -= len(left[first])
            first += 1
        if moved:
            left[first] = left[first][moved:]
    return True


def _limited(views: list[memoryview]) -> list[memoryview]:
    excess = sum(map(len, views)) - MOST_BYTES
    while excess >= len(views[-1]):
        excess -= len(views.pop())
    if excess > 0:
        views[-1] = views[-1][:-excess]
    return views


class MemoryFile:
    """An anonymous file, which is closed with this object. Raises ``OSError`` without Linux."""

    def __init__(self) -> None:
        name = f"torch-data-{uuid.uuid4().hex}"
        self.descriptor = memory_file(name)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.handle: Handle = (
            f"/proc/{os.getpid()}/fd/{self.descriptor}",
            f"/memfd:{name} (deleted)",
        )


@contextlib.contextmanager
def open_handle(handle: Handle) -> Iterator[int]:
    """Yield a descriptor of that file, never of one that took its number or is on another host."""
    path, target = handle
    found = os.open(path, os.O_PATH)  # which has no effect on the file, whatever it is
    try:
        if os.readlink(own := f"/proc/self/fd/{found}") != target:
            raise FileNotFoundError(path)
        descriptor = os.open(own, os.O_RDWR)
    finally:
        os.close(found)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def can_open(handle: Handle) -> bool:
    try:
        with open_handle(handle):
            return True
    except (OSError, AttributeError):  # only Linux has O_PATH
        return False


def transfer(
    call: Callable[..., int], descriptor: int, views: Sequence[memoryview], offset: int
) -> None:
    """Move all of ``views`` with ``os.preadv`` or ``os.pwritev``, or raise ``OSError``."""
    if not move(lambda some, done: call(descriptor, some, offset + done), views):
        raise OSError("shared memory is full")
