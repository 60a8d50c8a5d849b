"""Writes a reply's bulk bytes straight into the memory of a reader on the same host.

That is one copy instead of a socket's two. The memory is an anonymous file, which is reached
through ``/proc`` and never mapped, so it does not count towards the worker's memory limit.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence

from dask_torch_data._chunks.sockets import MOST_VIEWS, MessageSocket

WORTH_DEPOSITING = 1 << 18  # bytes, from which the copy saved is worth one more round trip

Door = tuple[str, str]  # a path under /proc, and what it must be a link to
Place = tuple[Door | None, int, int]  # the file or else the socket, an offset and a length


def can_open(door: Door) -> bool:
    try:
        with _opened(door):
            return True
    except OSError:
        return False


def deposit(wire: MessageSocket, bulk: Sequence[memoryview]) -> None:
    """Ask where the bytes belong, and write them there. Whatever has no place is sent."""
    places: list[Place] = wire.receive()
    rest = []
    try:
        with contextlib.ExitStack() as stack:
            doors = {door for door, _, _ in places if door}
            files = {door: stack.enter_context(_opened(door)) for door in doors}
            for (door, offset, _), views in zip(places, _cut(bulk, places), strict=True):
                if door:
                    _write(files[door], views, offset)
                else:
                    rest += views
    except OSError:
        wire.send(False, bulk)
    else:
        wire.send(True, rest)


@contextlib.contextmanager
def _opened(door: Door) -> Iterator[int]:
    """Open the reader's file, and no other that has taken its number or is on another host."""
    path, target = door
    with contextlib.ExitStack() as stack:
        if os.readlink(path) == target:
            stack.callback(os.close, handle := os.open(path, os.O_PATH))
            if os.readlink(own := f"/proc/self/fd/{handle}") == target:
                stack.callback(os.close, file := os.open(own, os.O_WRONLY))
                yield file
                return
    raise FileNotFoundError(path)


def _cut(bulk: Sequence[memoryview], places: list[Place]) -> Iterator[list[memoryview]]:
    """Yield each place's bytes."""
    views, left = iter(bulk), memoryview(b"")
    for _, _, length in places:
        parts = []
        while length:
            left = left or next(views)
            parts.append(part := left[:length])
            left, length = left[len(part) :], length - len(part)
        yield parts


def _write(file: int, views: list[memoryview], offset: int) -> None:
    for first in range(0, len(views), MOST_VIEWS):
        some = views[first : first + MOST_VIEWS]
        if (written := os.pwritev(file, some, offset)) < sum(map(len, some)):
            raise OSError("the host is out of memory")
        offset += written
