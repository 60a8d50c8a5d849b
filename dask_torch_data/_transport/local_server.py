"""A private Unix socket, through which a process answers its loader workers."""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any

from dask_torch_data._chunks.protocol import serve
from dask_torch_data._chunks.sockets import MessageSocket
from dask_torch_data._chunks.take import Result
from dask_torch_data._context import FetchContext
from dask_torch_data._errors import DataUnavailableError


class LocalServer:
    """The parent's end. Only this user can enter the socket's folder."""

    def __init__(self, respond: Callable[[Any], Result]) -> None:
        self._respond = respond
        self._closed = False
        # A socket's path has room for about 100 bytes.
        folder = tempfile.gettempdir() if len(tempfile.gettempdir()) < 60 else "/tmp"
        self.path = os.path.join(tempfile.mkdtemp(prefix="torch-data-", dir=folder), "socket")
        self._listener = socket.create_server(self.path, family=socket.AF_UNIX)
        threading.Thread(target=self._accept, name="torch-data-hatch", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as knock:
            knock.connect(self.path)  # wakes the thread
        shutil.rmtree(os.path.dirname(self.path), ignore_errors=True)

    def _accept(self) -> None:
        with self._listener:
            while True:
                wire = MessageSocket(self._listener.accept()[0], ticking=False)
                if self._closed:
                    return wire.close()
                args = (wire, lambda request, beat: self._respond(request))
                threading.Thread(target=serve, args=args, daemon=True).start()


class LocalClient:
    """A child's end."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._idle: list[MessageSocket] = []

    @contextlib.contextmanager
    def line(self, context: FetchContext) -> Iterator[MessageSocket]:
        try:
            wire = self._idle.pop()
        except IndexError:
            wire = self._connect()
        before = wire.received
        try:
            yield wire
        except BaseException as error:
            wire.close()
            if isinstance(error, OSError):
                raise _parent_is_gone(error) from error
            raise
        context.counters.add(requests=1, bytes_fetched=wire.received - before)
        self._idle.append(wire)

    def tell(self, message: Any) -> None:
        with contextlib.suppress(DataUnavailableError), self.line(FetchContext()) as wire:
            wire.send(message)
            wire.receive(lambda _: None)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _connect(self) -> MessageSocket:
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.connect(self._path)
        except OSError as error:
            sock.close()
            raise _parent_is_gone(error) from error
        return MessageSocket(sock, ticking=True)


def _parent_is_gone(error: OSError) -> DataUnavailableError:
    return DataUnavailableError(
        f"The process that opened this dataset loads its chunks, but it cannot be reached: "
        f"{error}. Keep the dataset open there while its child processes read."
    )
