"""The ways to reach a Dask worker: a socket, shared memory, or through the scheduler."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import functools
import pickle
import warnings
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from dask_torch_data import _config
from dask_torch_data._cluster import shared_memory
from dask_torch_data._cluster.session import SchedulerLost, SchedulerSession, install
from dask_torch_data._cluster.shared_memory import new_segment
from dask_torch_data._errors import DataUnavailableError
from dask_torch_data._process import Deadline
from dask_torch_data._shipped.chunks.sockets import (
    TICK,
    WORTH_WRITING,
    Destination,
    MessageSocket,
    OnSilence,
)
from dask_torch_data._shipped.compat.comm import PROXY, RUN_ON_WORKER, detach, send_recv
from dask_torch_data._shipped.server import worker as service
from dask_torch_data._shipped.server.worker import Relayed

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
        self, session: SchedulerSession, forward: Callable[[bytes], Awaitable[Relayed]]
    ) -> None:
        self._session, self._forward = session, forward
        self._pending: Future[Relayed] = Future()
        self._bulk = np.empty(0, np.uint8)
        self._silence = 0.0  # since the worker was last heard from
        self.received = 0

    def send(self, message: object, on_silence: OnSilence | None) -> None:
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

    async def _ask(self, request: bytes) -> Relayed:
        while "ask again" in (reply := await self._forward(request)):
            request, self._silence = reply["ask again"], -TICK  # so the next tick is a heartbeat
        return reply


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


# Carries one message at a time, then its reply, and then the reply's bulk bytes.
Connection = MessageSocket | ProxyConnection


class ConnectionPool:
    """Lends connections to workers, one to each request in flight."""

    def __init__(self, session: SchedulerSession, reachability: Reachability) -> None:
        self.session, self.reachability = session, reachability
        self._idle: dict[str, list[MessageSocket]] = {}
        self._closed = False

    @contextlib.contextmanager
    def borrowed(self, workers: Iterable[str]) -> Iterator[dict[str, Future[Connection]]]:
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

    def wait(self, worker: str, opening: Future[Connection], on_silence: OnSilence) -> Connection:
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

    def _borrow(self, worker: str) -> Future[Connection]:
        ready: Future[Connection] = Future()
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
        known = self.reachability
        if not known.warned and (worker := min(known.unreachable, default="")):
            known.warned = True
            warnings.warn(
                f"The Dask worker at {worker} cannot be reached from here, so rows are read "
                "through the scheduler, which is slower. Open the workers' ports to this machine, "
                "or pass direct_to_workers=False to the Client to accept this.",
                stacklevel=2,
            )

    def _by_proxy(self, worker: str) -> ProxyConnection:
        return ProxyConnection(self.session, functools.partial(self._forward, worker))

    async def _forward(self, worker: str, request: bytes) -> Relayed:
        while True:
            if worker not in self.reachability.installed:
                await self._install(worker)
            if reply := await self._proxy(worker, op=service.FETCH, request=request):
                return reply
            self.reachability.installed.discard(worker)  # a new worker at an old address

    async def _open(self, worker: str) -> Connection:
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

    async def _proxy(self, worker: str, **message: object) -> Any:
        try:
            return await self.session.request(op=PROXY, worker=worker, msg=message)
        except SchedulerLost as error:  # which may be the worker's doing
            raise ConnectionError(error.__cause__ or error) from error
        except Exception as error:
            raise DataUnavailableError(
                f"Rows must come through the scheduler, since the Dask worker at {worker} is not "
                f"read directly, but it refused: {error}. Open the workers' ports to this machine."
            ) from error
