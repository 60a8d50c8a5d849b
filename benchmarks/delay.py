"""A TCP proxy that delays both directions of a link, and may limit its bytes a second."""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

_QUEUED_SECONDS = 0.02  # of data in a link's queue, so that a late thread does not leave it idle


class Link:
    """Delays by ``seconds``, and carries ``rate`` bytes a second for all of its connections."""

    def __init__(self, seconds: float, rate: float = 0) -> None:
        self.seconds, self.rate = seconds, rate
        self._lock, self._free_at = threading.Lock(), 0.0

    def carry(self, nbytes: int) -> float:
        """Wait for these bytes' turn, and return when they arrive."""
        if not self.rate:
            return time.monotonic() + self.seconds
        with self._lock:
            begin = max(self._free_at, time.monotonic())
            end = self._free_at = begin + nbytes / self.rate
        time.sleep(max(begin - time.monotonic() - _QUEUED_SECONDS, 0))
        return end + self.seconds


@contextlib.contextmanager
def delayed(port: int, link: Link) -> Iterator[int]:
    """Yield a port on loopback that leads over ``link`` to ``port``."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        _start(_accept, server, port, link)
        try:
            yield server.getsockname()[1]
        finally:
            server.shutdown(socket.SHUT_RDWR)


def _start(target: Callable[..., None], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread


def _accept(server: socket.socket, port: int, link: Link) -> None:
    with contextlib.suppress(OSError):
        while True:
            _start(_join, server.accept()[0], port, link)


def _join(near: socket.socket, port: int, link: Link) -> None:
    with near, contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as far:
        senders = []
        for source, sink in ((near, far), (far, near)):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            line: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
            _start(_receive, source, line, link)
            senders.append(_start(_send, line, sink))
        for sender in senders:
            sender.join()


def _receive(source: socket.socket, line: queue.SimpleQueue, link: Link) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(2**16 if link.rate else 2**21):
            line.put((link.carry(len(data)), data))
    line.put((0, b""))


def _send(line: queue.SimpleQueue, sink: socket.socket) -> None:
    with contextlib.suppress(OSError):
        for due, data in iter(line.get, (0, b"")):
            if (early := due - time.monotonic()) > 0:
                time.sleep(early)
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
