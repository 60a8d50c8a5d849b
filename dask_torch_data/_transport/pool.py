"""Opens lines to Dask workers: directly where that works, else through the scheduler."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import functools
import pickle
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from distributed.core import send_recv

from dask_torch_data import _config
from dask_torch_data._chunks.sockets import MessageSocket, OnSilence, detach
from dask_torch_data._errors import DataUnavailableError
from dask_torch_data._server import worker as service
from dask_torch_data._transport.connection import NearWire
from dask_torch_data._transport.session import SchedulerLost, SchedulerSession, install
from dask_torch_data._transport.shared_memory import new_segment

_SOCKET_SCHEMES = ("tcp://", "tls://")
_HEAD_START = 1.0  # seconds for a direct connection before the scheduler is asked to try
_GRACE = 2.0  # and after the scheduler has shown that the worker is alive


@dataclasses.dataclass
class Reachability:
    """What is known about a cluster's workers. It outlives connections, and children inherit it."""

    never_direct: bool = False
    reached: set[str] = dataclasses.field(default_factory=set)
    unreachable: set[str] = dataclasses.field(default_factory=set)
    installed: set[str] = dataclasses.field(default_factory=set)
    any_near: bool = False  # whether a worker can write to this process's memory
    warned: bool = False

    def is_direct(self, worker: str) -> bool:
        if self.never_direct or not worker.startswith(_SOCKET_SCHEMES):
            return False
        return worker not in self.unreachable and bool(self.reached or not self.unreachable)


class ProxyConnection:
    """A line through the scheduler, which is used like a `MessageSocket`."""

    def __init__(self, connections: ConnectionPool, worker: str) -> None:
        self._connections, self._worker = connections, worker
        self._pending: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self._bulk = np.empty(0, np.uint8)
        self.received = 0

    def send(self, message: Any, on_silence: OnSilence | None = None) -> None:
        request = pickle.dumps(message, protocol=5)
        self._pending = self._connections.link.start(self._connections.relay(self._worker, request))

    def receive(self, on_silence: OnSilence) -> Any:
        reply = self._connections.link.wait(self._pending, on_silence)
        self._bulk = reply["bulk"]
        self.received += len(reply["reply"]) + len(self._bulk)
        return pickle.loads(reply["reply"])

    def fill(self, views: Sequence[memoryview], on_silence: OnSilence | None = None) -> None:
        start = 0
        for view in filter(len, views):
            np.asarray(view)[:] = self._bulk[start : (start := start + len(view))]

    def close(self) -> None:
        self._pending.cancel()


Line = MessageSocket | ProxyConnection


class ConnectionPool:
    """Lends lines to workers, one to each request in flight."""

    def __init__(self, link: SchedulerSession, reachability: Reachability) -> None:
        self.link, self.reachability = link, reachability
        self._idle: dict[str, list[MessageSocket]] = {}
        self._closed = False

    def borrow(self, worker: str) -> Line | concurrent.futures.Future[Line]:
        """Return an idle line, or start to open one."""
        try:
            return self._idle[worker].pop()
        except (KeyError, IndexError):
            if self.reachability.is_direct(worker):
                self._sweep()
                return self.link.start(self._open(worker))
            return ProxyConnection(self, worker)

    def give_back(self, worker: str, line: Line) -> None:
        if isinstance(line, MessageSocket):
            self._idle.setdefault(worker, []).append(line)
            if self._closed:
                self.forget(worker)

    def discard(self, line: Line | concurrent.futures.Future[Line]) -> None:
        """Drop a line whose exchange was cut short."""
        if isinstance(line, concurrent.futures.Future):
            if not line.cancel() and not line.exception():
                self.discard(line.result())
            return
        if isinstance(line, MessageSocket):
            line.interrupt()
        line.close()

    def forget(self, worker: str) -> None:
        wires = self._idle.pop(worker, [])
        with contextlib.suppress(IndexError):
            while True:  # one by one, since another thread may be borrowing from this list
                self.discard(wires.pop())

    def probe(self, workers: Iterable[str]) -> None:
        """Find the way to each worker now, so that loader workers need not each find it."""
        lines = {worker: self.borrow(worker) for worker in workers}
        opening = [line for line in lines.values() if isinstance(line, concurrent.futures.Future)]
        concurrent.futures.wait(opening, _HEAD_START + 2 * _GRACE)
        for worker, line in lines.items():
            if not isinstance(line, concurrent.futures.Future):
                self.give_back(worker, line)
            elif not line.cancel() and not line.exception():
                self.give_back(worker, line.result())
        self.warn_of_detours()

    def warn_of_detours(self) -> None:
        if self.reachability.unreachable and not self.reachability.warned:
            self.reachability.warned = True
            warnings.warn(
                f"The Dask worker at {min(self.reachability.unreachable)} cannot be reached from here, so "
                "rows are read through the scheduler, which is slower. Open the workers' ports to "
                "this machine, or pass direct_to_workers=False to the Client to accept this.",
                stacklevel=2,
            )

    async def relay(self, worker: str, request: bytes) -> dict[str, Any]:
        while True:
            if worker not in self.reachability.installed:
                await self._install_by_proxy(worker)
            if reply := await self._proxy(worker, op=service.ASK, request=request):
                return reply
            self.reachability.installed.discard(worker)  # a new worker at an old address

    def close(self) -> None:
        self._closed = True
        for worker in list(self._idle):
            self.forget(worker)
        self.link.close()

    def _sweep(self) -> None:
        """Close the idle lines to workers that have left, which no request may ever find out."""
        for worker, wires in list(self._idle.items()):
            with contextlib.suppress(IndexError):
                if (wire := wires.pop()).ended():
                    wire.close()
                    self.forget(worker)
                else:
                    self.give_back(worker, wire)

    async def _open(self, worker: str) -> Line:
        if worker in self.reachability.reached:
            return await self._upgrade(worker)
        direct = asyncio.create_task(self._upgrade(worker))
        detour = asyncio.create_task(self._try_detour(worker, direct))
        try:
            await asyncio.wait([direct, detour], return_when=asyncio.FIRST_COMPLETED)
            if direct.done() and isinstance(direct.exception(), DataUnavailableError | None):
                return direct.result()
            await detour
            if direct.done() and not direct.exception():
                return direct.result()
            self.reachability.unreachable.add(worker)
            return ProxyConnection(self, worker)
        finally:
            for task in (direct, detour):
                if not task.cancel() and not task.cancelled():
                    task.exception()  # or asyncio would log that nobody saw it

    async def _try_detour(self, worker: str, direct: asyncio.Task[MessageSocket]) -> None:
        """Return only if the worker is alive, which tells a firewall from a crash or a freeze."""
        await asyncio.wait([direct], timeout=_HEAD_START)
        await self._install_by_proxy(worker)
        await asyncio.wait([direct], timeout=_GRACE)

    async def _upgrade(self, worker: str) -> MessageSocket:
        comm = await self.link.connect(worker, _config.seconds("timeout"))
        try:
            sample = new_segment()
            upgrade = functools.partial(
                send_recv, comm, op=service.UPGRADE, door=sample and sample.handle
            )
            if worker not in self.reachability.installed or not (distance := await upgrade()):
                await install(
                    functools.partial(send_recv, comm, op="run"),
                    service.install,
                    f"The Dask worker at {worker}",
                )
                self.reachability.installed.add(worker)
                distance = await upgrade()
            self.reachability.reached.add(worker)
            self.reachability.any_near |= distance == "near"
            return (NearWire if distance == "near" else MessageSocket)(detach(comm), ticking=True)
        finally:
            comm.abort()

    async def _install_by_proxy(self, worker: str) -> None:
        run = functools.partial(self._proxy, worker, op="run")
        await install(run, service.install, f"The Dask worker at {worker}")
        self.reachability.installed.add(worker)

    async def _proxy(self, worker: str, **message: Any) -> Any:
        try:
            return await self.link.request(op="proxy", worker=worker, msg=message)
        except SchedulerLost as error:
            raise ConnectionError(error.__cause__) from error  # this may be the worker's doing
        except Exception as error:
            raise DataUnavailableError(
                f"Rows must come through the scheduler, since the Dask worker at {worker} is not "
                f"read directly, but it refused: {error}. Open the workers' ports to this machine."
            ) from error
