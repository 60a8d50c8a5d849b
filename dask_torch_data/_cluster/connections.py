"""The ways to reach a process that has chunks: a Dask worker, or a loader worker's parent.

A process has at most one. It opens when a child is forked or spawned, and closes with the last
backend that it serves.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import functools
import os
import pickle
import shutil
import socket
import tempfile
import threading
import warnings
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

import numpy as np

from dask_torch_data import _config, _process
from dask_torch_data._cluster import shared_memory
from dask_torch_data._cluster.session import SchedulerLost, SchedulerSession, install
from dask_torch_data._cluster.shared_memory import new_segment
from dask_torch_data._errors import DataUnavailableError
from dask_torch_data._process import Deadline, call_when_idle
from dask_torch_data._shipped.chunks.protocol import Heartbeat, serve
from dask_torch_data._shipped.chunks.sockets import (
    TICK,
    WORTH_WRITING,
    Destination,
    MessageSocket,
    OnSilence,
)
from dask_torch_data._shipped.chunks.take import Result
from dask_torch_data._shipped.compat.comm import PROXY, RUN_ON_WORKER, detach, send_recv
from dask_torch_data._shipped.server import worker as service

_SOCKET_SCHEMES = ("tcp://", "tls://")
_DIRECT_ONLY = 1.0  # seconds for a direct connection before the scheduler is asked to try
_GRACE = 2.0  # and after the scheduler has shown that the worker is alive
_FIRST_RETRY, _LAST_RETRY = 2.0, 60.0  # seconds between tries at a worker that was not reached


class RetryableError(Exception):
    """A worker did not deliver, perhaps after ``silence`` seconds. Another one may."""

    def __init__(self, worker: str, cause: str, silence: float = 0.0) -> None:
        self.worker, self.cause, self.silence = worker, cause, silence


class ConnectionFailed(RetryableError):
    def __init__(self, worker: str, error: OSError) -> None:
        super().__init__(worker, f"the connection failed ({error})")


class Connection(Protocol):
    """Carries one message at a time, then its reply, and then the reply's bulk bytes.

    A `MessageSocket` is the plain kind, to a Dask worker or to a parent's `LocalServer`.
    """

    received: int  # bytes so far

    def send(self, message: Any, on_silence: OnSilence | None) -> None: ...

    def receive(self, on_silence: OnSilence | None) -> Any: ...

    def receive_bulk(self, views: Sequence[memoryview], on_silence: OnSilence | None) -> None: ...


class SharedMemoryConnection(MessageSocket):
    """A socket to a worker on this host, which writes bulk bytes straight to their place."""

    def receive_bulk(
        self, views: Sequence[memoryview], on_silence: OnSilence | None = None
    ) -> None:
        if sum(map(len, views)) < WORTH_WRITING:
            return super().receive_bulk(views, on_silence)
        views = list(filter(len, views))
        found = list(shared_memory.locate(views))
        destinations: list[Destination] = [
            (segment.handle if segment else None, offset, len(view))
            for view, (segment, offset) in zip(views, found, strict=True)
        ]
        written_to, request = {segment for segment, _ in found if segment}, object()
        for segment in written_to:
            segment.writers.add(request)
        self.send(destinations, on_silence)
        if self.receive(on_silence):  # or writing failed, and everything comes through the socket
            self.received += sum(length for handle, _, length in destinations if handle)
            views = [view for view, (segment, _) in zip(views, found, strict=True) if not segment]
        for segment in written_to:  # never after an error, since the worker may yet wake up
            segment.writers.remove(request)
        super().receive_bulk(views, on_silence)


class ProxyConnection:
    """Reaches a worker through the scheduler. ``forward`` takes a pickled message there."""

    def __init__(
        self, session: SchedulerSession, forward: Callable[[bytes], Coroutine[Any, Any, Any]]
    ) -> None:
        self._session, self._forward = session, forward
        self._pending: Future[Any] = Future()
        self._bulk = np.empty(0, np.uint8)
        self._silence = 0.0  # since the worker was last heard from
        self.received = 0

    def send(self, message: Any, on_silence: OnSilence | None) -> None:
        self._pending = self._session.start(self._ask(pickle.dumps(message, protocol=5)))

    def receive(self, on_silence: OnSilence | None) -> Any:
        def each_tick(_: float) -> None:
            self._silence += TICK
            if on_silence:
                on_silence(self._silence)

        self._silence = 0.0
        reply = self._session.wait(self._pending, each_tick)
        self._bulk = reply["bulk"]
        self.received += len(reply["reply"]) + len(self._bulk)
        return pickle.loads(reply["reply"])

    def receive_bulk(self, views: Sequence[memoryview], on_silence: OnSilence | None) -> None:
        start = 0
        for view in filter(len, views):
            np.asarray(view)[:] = self._bulk[start : (start := start + len(view))]

    def abort(self) -> None:
        self._pending.cancel()

    async def _ask(self, request: bytes) -> Any:
        while "ask again" in (reply := await self._forward(request)):
            request, self._silence = reply["ask again"], -TICK  # so the next tick is a heartbeat
        return reply


class InProcessConnection:
    """Answers in the calling thread, for chunks that are in this process."""

    def __init__(self, respond: Callable[[Any], Result]) -> None:
        self._respond = respond
        self.received = 0

    def send(self, message: Any, on_silence: OnSilence | None) -> None:
        self._reply, self._bulk = self._respond(message)

    def receive(self, on_silence: OnSilence | None) -> Any:
        return self._reply

    def receive_bulk(self, views: Sequence[memoryview], on_silence: OnSilence | None) -> None:
        self.received += sum(map(len, self._bulk))
        rest, left = iter(self._bulk), memoryview(b"")
        for view in views:  # which are cut at other places than the bulk bytes
            while view:
                left = left or next(rest)
                size = min(len(view), len(left))
                view[:size] = left[:size]
                view, left = view[size:], left[size:]


@dataclasses.dataclass
class Reachability:
    """What is known about a cluster's workers. It outlives connections, and children inherit it."""

    never_direct: bool = False
    reached: set[str] = dataclasses.field(default_factory=set)
    unreachable: set[str] = dataclasses.field(default_factory=set)
    installed: set[str] = dataclasses.field(default_factory=set)
    retries: dict[str, Deadline] = dataclasses.field(default_factory=dict)
    any_on_same_host: bool = False  # whether a worker can write to this process's memory
    warned: bool = False

    def is_direct(self, worker: str) -> bool:
        is_promising = worker not in self.unreachable and bool(self.reached or not self.unreachable)
        return is_promising and self._has_socket(worker)

    def is_due(self, worker: str) -> bool:
        """Tell whether to try now to reach a worker that is read through the scheduler."""
        last = self.retries.setdefault(worker, Deadline(_FIRST_RETRY))
        if is_due := last.expired and self._has_socket(worker):
            self.retries[worker] = Deadline(min(2 * last.seconds, _LAST_RETRY))
        return is_due

    def _has_socket(self, worker: str) -> bool:
        return not self.never_direct and worker.startswith(_SOCKET_SCHEMES)


WorkerConnection = MessageSocket | ProxyConnection


class ConnectionPool:
    """Lends connections to workers, one to each request in flight."""

    def __init__(self, session: SchedulerSession, reachability: Reachability) -> None:
        self.session, self.reachability = session, reachability
        self._idle: dict[str, list[MessageSocket]] = {}
        self._closed = False

    @contextlib.contextmanager
    def borrowed(self, workers: Iterable[str]) -> Iterator[dict[str, Future[WorkerConnection]]]:
        """Lend a connection to each worker, which may still be opening.

        After an error they are closed, since they may be in the middle of a reply.
        """
        lent = {worker: self._borrow(worker) for worker in workers}
        is_reusable = False
        try:
            yield lent
            is_reusable = True
        finally:
            for worker, opening in lent.items():
                if opening.cancel() or opening.exception():
                    continue
                if is_reusable and isinstance(connection := opening.result(), MessageSocket):
                    self._give_back(worker, connection)
                else:
                    opening.result().abort()

    def wait(
        self, worker: str, opening: Future[WorkerConnection], on_silence: OnSilence
    ) -> WorkerConnection:
        """Return a borrowed connection once it is open."""
        try:
            connection = self.session.wait(opening, on_silence)
        except OSError as error:
            raise ConnectionFailed(worker, error) from error
        self._warn_if_proxied()
        return connection

    def probe(self, workers: Iterable[str]) -> None:
        """Find the way to each worker now, so that loader workers need not each find it."""
        with self.borrowed(workers) as opening:
            concurrent.futures.wait(opening.values(), _DIRECT_ONLY + 2 * _GRACE)
        self._warn_if_proxied()

    def close_idle(self, worker: str) -> None:
        connections = self._idle.pop(worker, [])
        with contextlib.suppress(IndexError):
            while True:  # one by one, since another thread may be borrowing from this list
                connections.pop().abort()

    def close(self) -> None:
        self._closed = True
        for worker in list(self._idle):
            self.close_idle(worker)
        self.session.close()

    def _borrow(self, worker: str) -> Future[WorkerConnection]:
        ready: Future[WorkerConnection] = Future()
        try:
            ready.set_result(self._idle[worker].pop())
        except (KeyError, IndexError):
            if self.reachability.is_direct(worker):
                self._close_ended()
                return self.session.start(self._open(worker))
            if self.reachability.is_due(worker):
                self.session.start(self._try_again(worker))
            ready.set_result(self._by_proxy(worker))
        return ready

    def _give_back(self, worker: str, connection: MessageSocket) -> None:
        self._idle.setdefault(worker, []).append(connection)
        if self._closed:
            self.close_idle(worker)

    def _close_ended(self) -> None:
        """Close idle connections to workers that have left, which no request may ever find out."""
        for worker, connections in list(self._idle.items()):
            with contextlib.suppress(IndexError):
                if (connection := connections.pop()).is_closed_by_peer():
                    connection.close()
                    self.close_idle(worker)
                else:
                    self._give_back(worker, connection)

    def _warn_if_proxied(self) -> None:
        if not self.reachability.warned and (
            worker := min(self.reachability.unreachable, default="")
        ):
            self.reachability.warned = True
            warnings.warn(
                f"The Dask worker at {worker} cannot be reached from here, so rows are read "
                "through the scheduler, which is slower. Open the workers' ports to this machine, "
                "or pass direct_to_workers=False to the Client to accept this.",
                stacklevel=2,
            )

    def _by_proxy(self, worker: str) -> ProxyConnection:
        return ProxyConnection(self.session, functools.partial(self._forward, worker))

    async def _forward(self, worker: str, request: bytes) -> dict[str, Any]:
        while True:
            if worker not in self.reachability.installed:
                await self._install(worker)
            if reply := await self._proxy(worker, op=service.FETCH, request=request):
                return reply
            self.reachability.installed.discard(worker)  # a new worker at an old address

    async def _open(self, worker: str) -> WorkerConnection:
        if worker in self.reachability.reached:
            return await self._open_socket(worker)
        direct = asyncio.create_task(self._open_socket(worker))
        proxied = asyncio.create_task(self._try_proxy(worker, direct))
        try:
            await asyncio.wait([direct, proxied], return_when=asyncio.FIRST_COMPLETED)
            if direct.done() and isinstance(direct.exception(), DataUnavailableError | None):
                return direct.result()
            await proxied
            if direct.done() and not direct.exception():
                return direct.result()
            self.reachability.unreachable.add(worker)
            return self._by_proxy(worker)
        finally:
            for task in (direct, proxied):
                if not task.cancel() and not task.cancelled():
                    task.exception()  # or asyncio would log that nobody saw it

    async def _try_again(self, worker: str) -> None:
        """Open a connection for later requests, so that none waits for the outcome."""
        with contextlib.suppress(OSError, DataUnavailableError):
            async with asyncio.timeout(_DIRECT_ONLY + _GRACE):
                self._give_back(worker, await self._open_socket(worker))

    async def _try_proxy(self, worker: str, direct: asyncio.Task[MessageSocket]) -> None:
        """Return only if the worker is alive, which tells a firewall from a crash or a freeze."""
        await asyncio.wait([direct], timeout=_DIRECT_ONLY)
        await self._install(worker)
        await asyncio.wait([direct], timeout=_GRACE)

    async def _open_socket(self, worker: str) -> MessageSocket:
        comm = await self.session.connect(worker, _config.seconds("timeout"))
        try:
            sample = new_segment()  # for the worker to try whether it can open our memory
            send = functools.partial(send_recv, comm)
            upgrade = functools.partial(send, op=service.UPGRADE, handle=sample and sample.handle)
            if worker not in self.reachability.installed or not (reply := await upgrade()):
                await self._install(worker, send)
                reply = await upgrade()
            self.reachability.reached.add(worker)
            self.reachability.unreachable.discard(worker)
            self.reachability.any_on_same_host |= reply["same_host"]
            kind = SharedMemoryConnection if reply["same_host"] else MessageSocket
            return kind(detach(comm), ticking=True)
        finally:
            comm.abort()

    async def _install(
        self, worker: str, send: Callable[..., Awaitable[Any]] | None = None
    ) -> None:
        """Install the row service on a worker, by default through the scheduler."""
        send = send or functools.partial(self._proxy, worker)
        await install(send, RUN_ON_WORKER, service.install, f"The Dask worker at {worker}")
        self.reachability.installed.add(worker)

    async def _proxy(self, worker: str, **message: Any) -> Any:
        try:
            return await self.session.request(op=PROXY, worker=worker, msg=message)
        except SchedulerLost as error:
            raise ConnectionError(
                error.__cause__ or error
            ) from error  # this may be the worker's doing
        except Exception as error:
            raise DataUnavailableError(
                f"Rows must come through the scheduler, since the Dask worker at {worker} is not "
                f"read directly, but it refused: {error}. Open the workers' ports to this machine."
            ) from error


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
        _process.on_fork(self._after_fork, before=self.start)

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
