"""A TCP proxy that delays both directions of a link, without limiting what is in flight."""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def delayed(port: int, seconds: float) -> Iterator[int]:
    """Yield a port on loopback that leads to ``port``, ``seconds`` later each way."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        _start(_accept, server, port, seconds)
        try:
            yield server.getsockname()[1]
        finally:
            server.shutdown(socket.SHUT_RDWR)


def _start(target: Callable[..., None], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread


def _accept(server: socket.socket, port: int, seconds: float) -> None:
    with contextlib.suppress(OSError):
        while True:
            _start(_join, server.accept()[0], port, seconds)


def _join(near: socket.socket, port: int, seconds: float) -> None:
    with near, contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as far:
        senders = []
        for source, sink in ((near, far), (far, near)):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            line: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
            _start(_receive, source, line, seconds)
            senders.append(_start(_send, line, sink))
        for sender in senders:
            sender.join()


def _receive(source: socket.socket, line: queue.SimpleQueue, seconds: float) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(2**21):
            line.put((time.monotonic() + seconds, data))
    line.put((0, b""))


def _send(line: queue.SimpleQueue, sink: socket.socket) -> None:
    with contextlib.suppress(OSError):
        for due, data in iter(line.get, (0, b"")):
            if (early := due - time.monotonic()) > 0:
                time.sleep(early)
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
