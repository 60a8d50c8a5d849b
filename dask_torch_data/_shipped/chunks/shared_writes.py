"""Writes a reply's bulk bytes straight into the memory of a reader on the same host.

That is one copy instead of a socket's two. The memory is an anonymous file, which is reached
through ``/proc`` and never mapped, so it does not count towards the worker's memory limit.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence

from dask_torch_data._shipped.chunks.handles import Handle, open_handle, transfer
from dask_torch_data._shipped.chunks.sockets import MessageSocket

WORTH_WRITING = 1 << 18  # bytes, from which the copy saved is worth one more round trip

Destination = tuple[Handle | None, int, int]  # a file or else the socket, an offset and a length


def write_to_reader(connection: MessageSocket, bulk: Sequence[memoryview]) -> None:
    """Receive where the bytes belong, and write them there. Those with no file are sent."""
    destinations: list[Destination] = connection.receive()
    rest = []
    try:
        with contextlib.ExitStack() as stack:
            handles = {handle for handle, _, _ in destinations if handle}
            files = {handle: stack.enter_context(open_handle(handle)) for handle in handles}
            cut = _cut(bulk, destinations)
            for (handle, offset, _), views in zip(destinations, cut, strict=True):
                if handle:
                    transfer(os.pwritev, files[handle], views, offset)
                else:
                    rest += views
    except OSError:
        connection.send(False, bulk=bulk)
    else:
        connection.send(True, bulk=rest)


def _cut(bulk: Sequence[memoryview], destinations: list[Destination]) -> Iterator[list[memoryview]]:
    """Yield each destination's bytes."""
    views, left = iter(bulk), memoryview(b"")
    for _, _, length in destinations:
        parts = []
        while length:
            left = left or next(views)
            parts.append(part := left[:length])
            left, length = left[len(part) :], length - len(part)
        yield parts
