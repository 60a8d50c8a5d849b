"""Messages and bulk bytes, over a blocking socket or straight into a reader's memory.

Rows bypass Dask's message format, which costs two copies and a turn of the event loop for every
few hundred kilobytes. Here they go from a worker's memory to their place in the reader's with one
system call on each side, which holds no GIL. The connection itself is still made by Dask.

A worker on the reader's host writes into the reader's memory, which is one copy where a socket has
two. That memory is an anonymous file, which the worker reaches through ``/proc`` and never maps, so
it does not count towards the worker's memory limit.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import socket
import ssl
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from dask_torch_data._shipped.chunks.buffers import (
    ExpiringBufferPool,
    Handle,
    move,
    open_handle,
    transfer,
)

TICK = 0.5  # seconds between the checks that a waiting thread makes

# A message is a head, the size of each large array, a pickle of the rest, and then those arrays.
_HEAD = struct.Struct("!QI")  # the pickle's length, or 0 for a heartbeat, and the number of arrays
_LARGE = 1 << 18  # bytes, from which an array is not copied into the pickle and out again

_buffers = ExpiringBufferPool()

# Called on each TICK of silence with the seconds waited so far, and with 0 on a heartbeat.
# It raises to give up.
OnSilence = Callable[[float], None]

WORTH_WRITING = 1 << 18  # bytes, from which the copy saved is worth one more round trip

Destination = tuple[Handle | None, int, int]  # a file or else the socket, an offset and a length


class MessageSocket:
    """One end of a connection. Unless it is ``ticking``, a call waits until the peer closes."""

    def __init__(self, sock: socket.socket, *, ticking: bool) -> None:
        self._socket = sock
        self._encrypted = isinstance(sock, ssl.SSLSocket)
        self.received = 0
        sock.settimeout(TICK if ticking and self._encrypted else None)
        if ticking and not self._encrypted:
            # Python's own time-out makes a socket non-blocking, which defeats MSG_WAITALL.
            interval = struct.pack("ll", 0, int(TICK * 1e6))
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, interval)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, interval)

    def send(
        self,
        message: object,
        on_silence: OnSilence | None = None,
        *,
        bulk: Sequence[memoryview] = (),
    ) -> None:
        """Send a message, followed by bytes for which the peer will call `receive_bulk`."""
        large: list[memoryview] = []

        def is_small(buffer: pickle.PickleBuffer) -> bool:
            if len(view := buffer.raw()) >= _LARGE:
                large.append(view)
            return len(view) < _LARGE

        body = pickle.dumps(message, protocol=5, buffer_callback=is_small)
        head = _HEAD.pack(len(body), len(large)) + struct.pack(f"!{len(large)}Q", *map(len, large))
        self._move(self._write, [memoryview(head), memoryview(body), *large, *bulk], on_silence)

    def send_heartbeat(self) -> None:
        """Tell the peer that its answer is being worked on."""
        self._move(self._write, [memoryview(bytes(_HEAD.size))], None)

    def receive(self, on_silence: OnSilence | None = None) -> Any:
        head = bytearray(_HEAD.size)
        self._fill([memoryview(head)], on_silence)
        while not any(head):  # a heartbeat
            if on_silence:
                on_silence(0.0)
            self._fill([memoryview(head)], on_silence)
        length, count = _HEAD.unpack(head)
        body = memoryview(bytearray(8 * count + length))
        self._fill([body], on_silence)
        sizes = struct.unpack_from(f"!{count}Q", body)
        large = [_buffers.empty((size,), np.dtype(np.uint8)).data for size in sizes]
        self._fill(large, on_silence)
        return pickle.loads(body[8 * count :], buffers=large)

    def receive_bulk(
        self, views: Sequence[memoryview], on_silence: OnSilence | None = None
    ) -> None:
        self._fill(views, on_silence)

    def is_closed_by_peer(self) -> bool:
        """Tell whether the peer has closed a connection on which nothing is expected."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(0))

    def abort(self) -> None:
        """End the connection, also for forked children that have a copy of it."""
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
        self.close()

    def close(self) -> None:
        """Close this process's descriptor, which leaves a parent's copy working."""
        self._socket.close()

    def _fill(self, views: Sequence[memoryview], on_silence: OnSilence | None) -> None:
        self._move(self._read, views, on_silence)
        self.received += sum(map(len, views))

    def _write(self, views: list[memoryview]) -> int:
        return self._socket.send(views[0]) if self._encrypted else self._socket.sendmsg(views)

    def _read(self, views: list[memoryview]) -> int:
        if self._encrypted:
            return self._socket.recv_into(views[0])
        return self._socket.recvmsg_into(views, 0, socket.MSG_WAITALL)[0]

    @staticmethod
    def _move(
        call: Callable[[list[memoryview]], int],
        views: Sequence[memoryview],
        on_silence: OnSilence | None,
    ) -> None:
        def patiently(some: list[memoryview], done: int) -> int:
            silence = 0.0
            while True:
                try:
                    return call(some)
                except (BlockingIOError, TimeoutError) as error:
                    if on_silence is None or (isinstance(error, TimeoutError) and error.errno):
                        raise
                    on_silence(silence := silence + TICK)

        if not move(patiently, views):
            raise ConnectionError("the connection was closed")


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
