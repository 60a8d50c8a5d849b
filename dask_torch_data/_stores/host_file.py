"""Files that all of a user's processes on one host share, and the room that the host has for them.

Such a file has no path, so the system frees it when the last process that has it open ends, however
that ends. A process finds it among the open files of the others, in ``/proc``, which the system
shows to no other user. This needs Linux, and raises ``OSError`` elsewhere.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import glob
import mmap
import os
import re
import socket
import struct
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import psutil
from distributed import get_worker

from dask_torch_data import _process
from dask_torch_data._process import Deadline, memory_file
from dask_torch_data._shipped.chunks.buffers import transfer

_PREFIX = "torch-data-cache-"
_NAME = re.compile(rf"{_PREFIX}(\w+)-\w* \(deleted\)$")
_TURN_SECONDS = 5.0  # to wait for another process that is looking for files or making them
_LONGEST_PAUSE = 0.05
_SET_OWN_LOCK = 37  # F_OFD_SETLK, which locks bytes for one opening of a file, not for a process
# For each version of cgroups: where it is, and its names for the limit, the use, and what of that
# the system would free.
_CGROUPS = {
    "": ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": (
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
}

_turns: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class HostFile:
    """A file that is read through `mapped`, and written with `write`.

    Only what was written takes room, and the rest reads as zeros. Writing through the mapping would
    end the process when the disk is full, so that is read-only.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False

    @classmethod
    def new(cls, name: str, folder: str | None) -> HostFile:
        """Make a file in memory, or on the disk of a folder. Do so only during a `turn`."""
        if folder is None:
            file = cls(memory_file(f"{_PREFIX}{name}-"))
        else:
            descriptor, path = tempfile.mkstemp(prefix=f"{_PREFIX}{name}-", dir=folder)
            os.unlink(path)
            file = cls(descriptor)
        os.fchmod(file._descriptor, 0o600)
        return file

    def usage(self) -> tuple[int, int]:
        """Return the file's number on its device, and the bytes that it takes."""
        status = os.fstat(self._descriptor)
        return status.st_ino, status.st_blocks * 512

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, offset)

    def mapped(self, size: int, header: int) -> mmap.mmap:
        """Its first ``header`` bytes take room at once, so that reading them cannot fail."""
        os.ftruncate(self._descriptor, size)
        os.posix_fallocate(self._descriptor, 0, header)
        return mmap.mmap(self._descriptor, size, access=mmap.ACCESS_READ)

    def write(self, offset: int, content: memoryview) -> None:
        transfer(os.pwritev, self._descriptor, [content], offset)

    @contextlib.contextmanager
    def locked(self, deadline: Deadline, check: Callable[[], None]) -> Iterator[None]:
        """Keep out other threads and processes, or raise ``TimeoutError``. Dying unlocks it."""
        with open(f"/proc/self/fd/{self._descriptor}", "rb", 0) as own:  # a lock of its own
            _wait_for(lambda: fcntl.flock(own, fcntl.LOCK_EX | fcntl.LOCK_NB), deadline, check)
            try:
                yield
            finally:
                fcntl.flock(own, fcntl.LOCK_UN)  # a child that was forked meanwhile has it too

    @contextlib.contextmanager
    def claims(self) -> Iterator[Callable[[int], bool]]:
        """Yield a function that claims a number, unless another thread or process has it."""

        def claim(number: int, kind: int = fcntl.F_WRLCK, count: int = 1) -> bool:
            with contextlib.suppress(BlockingIOError, PermissionError):
                span = struct.pack("hhqqi", kind, os.SEEK_SET, number, count, 0)
                return bool(fcntl.fcntl(own, _SET_OWN_LOCK, span))
            return False

        with open(f"/proc/self/fd/{self._descriptor}", "r+b", 0) as own:
            try:
                yield claim
            finally:
                claim(0, fcntl.F_UNLCK, 0)


def find(names: Iterable[str], pid: int | None = None) -> dict[str, HostFile]:
    """Open those of these files that one process has open, or any process."""
    found: dict[str, HostFile] = {}
    wanted = set(names)
    for path in glob.iglob(f"/proc/{pid or '[0-9]*'}/fd/*"):
        with contextlib.suppress(OSError):  # it may have been closed just now
            if (name := _name_at(path)) in wanted and name and name not in found:
                file = HostFile(descriptor := os.open(path, os.O_RDWR | os.O_NONBLOCK))
                is_ours = os.fstat(descriptor).st_uid == os.geteuid()
                if is_ours and _name_at(f"/proc/self/fd/{descriptor}") == name:
                    found[name] = file
    return found


@contextlib.contextmanager
def turn() -> Iterator[None]:
    """Keep this user's other processes from making files, so that none is made twice.

    The lock is the name of a socket that nothing listens on, which is free when its process dies.
    """
    with socket.socket(socket.AF_UNIX) as sock:
        _turns.add(sock)
        name = f"\0{_PREFIX}{os.geteuid()}"
        with contextlib.suppress(TimeoutError):  # at worst, the host then has two copies
            _wait_for(lambda: sock.bind(name), Deadline(_TURN_SECONDS), lambda: None)
        yield


def free_memory() -> int:
    """Return the bytes that this process could still use, on its host and in its cgroups."""
    free = [psutil.virtual_memory().available, *_free_in_cgroups()]
    with contextlib.suppress(ValueError):  # unless this is a Dask worker, which pauses when full
        if limit := get_worker().memory_manager.memory_limit:
            free.append(limit - psutil.Process().memory_info().rss)
    return max(min(free), 0)


def _free_in_cgroups() -> Iterator[int]:
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, own = line.split(":", 2)
        if controller in _CGROUPS:
            root, limit, use, freeable = _CGROUPS[controller]
            for group in (Path(own), *Path(own).parents):
                folder = Path(f"{root}{group}")
                with contextlib.suppress(OSError, ValueError):  # if it has no limit
                    lines = (folder / "memory.stat").read_text().splitlines()
                    most, used = (int((folder / name).read_text()) for name in (limit, use))
                    yield most - used + int(dict(map(str.split, lines))[freeable])


def _name_at(path: str) -> str | None:
    return match[1] if (match := _NAME.search(os.readlink(path))) else None


def _wait_for(lock: Callable[[], None], deadline: Deadline, check: Callable[[], None]) -> None:
    while True:
        try:
            return lock()
        except OSError as error:
            if error.errno not in (errno.EWOULDBLOCK, errno.EADDRINUSE):
                raise
        if not deadline.pause(check, _LONGEST_PAUSE):
            raise TimeoutError("another process has kept the cache locked")


def _end_inherited_turns() -> None:
    for sock in _turns:
        sock.close()


_process.on_fork(_end_inherited_turns)
