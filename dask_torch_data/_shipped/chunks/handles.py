"""Anonymous files in memory, which another process on this host can open through ``/proc``.

They take no room in ``/dev/shm``, and are freed however their processes end. They need Linux.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence

from dask_torch_data._shipped.chunks.system_calls import move

Handle = tuple[str, str]  # a path under /proc, and what that path must be a link to

_CLOEXEC = 1


def memory_file(name: str) -> int:
    """Like ``os.memfd_create``, which conda-forge's builds of Python lack."""
    if not hasattr(os, "O_PATH"):
        raise OSError("this system has no anonymous files")
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOEXEC)) < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return int(descriptor)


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
