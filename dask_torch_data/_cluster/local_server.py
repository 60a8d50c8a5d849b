"""A private Unix socket, through which a process answers its loader workers.

A process has at most one. It opens when a child is forked or spawned, and closes with the last
backend that it serves.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import Any, Protocol

from dask_torch_data import _forking
from dask_torch_data._cluster.connection import ConnectionFailed
from dask_torch_data._errors import DataUnavailableError
from dask_torch_data._shipped.chunks.protocol import Heartbeat, serve
from dask_torch_data._shipped.chunks.sockets import MessageSocket
from dask_torch_data._shipped.chunks.take import Result
from dask_torch_data._threads import call_when_idle


class Served(Protocol):
    id: str
    parent: str | None  # in a child, the path of the socket that answers for it

    def respond(self, message: Any, heartbeat: Heartbeat) -> Result: ...


class LocalServer:
    """The parent's end. It passes each message on to the backend whose id comes first in it."""

    _listener: socket.socket | None
    _path: str

    def __init__(self) -> None:
        self._reset()
        _forking.on_fork(self._after_fork, before=self.start)

    def add(self, backend: Served) -> None:
        self._confirmed[backend.id] = backend

    def remove(self, backend: Served) -> None:
        with self._lock:
            self._confirmed.pop(backend.id, None)
            if self._confirmed or not self._listener:
                return
            path, self._path, self._listener = self._path, "", None
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as sock:
            sock.connect(path)  # wakes the thread that accepts, which then ends
        shutil.rmtree(os.path.dirname(path), ignore_errors=True)

    def start(self) -> str:
        """Listen if there is anything to serve, and return the socket's path."""
        with self._lock:
            if self._listener or not self._confirmed:
                return self._path
            # A socket's path has room for about 100 bytes. Only this user can enter the folder.
            folder = tempfile.gettempdir() if len(tempfile.gettempdir()) < 60 else "/tmp"
            path = os.path.join(tempfile.mkdtemp(prefix="torch-data-", dir=folder), "socket")
            listener = socket.create_server(path, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
            self._path, self._listener = path, listener
        _start_thread(self._accept, listener)  # without the lock, which a finalizer there may need
        return path

    def _accept(self, listener: socket.socket) -> None:
        with listener:
            while True:
                connection = MessageSocket(listener.accept()[0], ticking=False)
                if listener is not self._listener:
                    return connection.close()
                _start_thread(serve, connection, self._respond)

    def _respond(self, message: Any, heartbeat: Heartbeat) -> Result:
        if (backend := self._confirmed.get(message[0])) is None:
            raise ConnectionError("the dataset is closed")  # which ends the connection
        return backend.respond(message, heartbeat)

    def _reset(self) -> None:
        self._lock = threading.RLock()  # reentrant, since a finalizer may call `remove`
        self._confirmed: weakref.WeakValueDictionary[str, Served] = weakref.WeakValueDictionary()
        self._listener, self._path = None, ""

    def _after_fork(self) -> None:
        for backend in self._confirmed.values():
            backend.parent = self._path
        if self._listener:
            self._listener.close()  # or it would still take connections when the parent has died
        _close_idle()
        self._reset()


server = LocalServer()

_idle: dict[str, list[MessageSocket]] = {}  # a child's connections, by the path that they lead to


@contextlib.contextmanager
def connection_to(path: str) -> Iterator[MessageSocket]:
    """Lend a child a connection to its parent's server."""
    with contextlib.ExitStack() as on_error:
        try:
            try:
                connection = _idle[path].pop()
                on_error.callback(connection.close)
            except (KeyError, IndexError):
                sock = on_error.enter_context(socket.socket(socket.AF_UNIX))
                connection = MessageSocket(sock, ticking=True)
                sock.connect(path)
            yield connection
        except (OSError, ConnectionFailed) as error:
            raise DataUnavailableError(
                "The process that opened this dataset loads its chunks, but it cannot be reached: "
                f"{error.__cause__ or error}. Keep the dataset open there while its child "
                "processes read."
            ) from error
        on_error.pop_all()
    _idle.setdefault(path, []).append(connection)
    call_when_idle(_close_idle)


def _close_idle() -> None:
    for connections in list(_idle.values()):
        with contextlib.suppress(IndexError):
            while True:  # one by one, since another thread may be borrowing from this list
                connections.pop().close()


def _start_thread(target: Any, *args: Any) -> None:
    threading.Thread(target=target, args=args, name="torch-data-server", daemon=True).start()
