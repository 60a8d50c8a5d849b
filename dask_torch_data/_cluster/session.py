"""This process's connection to a scheduler, on an event loop of its own.

A ``Client`` would not do: a forked loader worker cannot use one, and the user may close theirs.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import logging
import math
import multiprocessing
import os
import pickle
import socket
import sys
import threading
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from dask.typing import Key
from distributed.comm import Comm

from dask_torch_data import _config, _shipping
from dask_torch_data._cluster import client
from dask_torch_data._errors import DataUnavailableError
from dask_torch_data._process import watch
from dask_torch_data._shipped.chunks.sockets import TICK, OnSilence
from dask_torch_data._shipped.compat.comm import (
    RUN_ON_SCHEDULER,
    VERSIONS,
    may_still_listen,
    open_comm,
    outlast_silence,
    send_recv,
)
from dask_torch_data._shipped.server import scheduler
from dask_torch_data._stats import Recent

logger = logging.getLogger(__name__)

T = TypeVar("T")

FIRST_REPORT, BETWEEN_REPORTS = 4.0, 15.0  # seconds

# A child must not let its parent's sessions be collected, which would disturb their shared sockets.
_inherited: list[SchedulerSession] = []


class SchedulerLost(DataUnavailableError):
    """The scheduler is gone or silent, which no other choice of rows would change."""


class CutOff(SchedulerLost, ConnectionError):
    """The connection broke or cannot be made, but the scheduler may be alive. Ask again."""


class SchedulerSession:
    """Calls the scheduler's `ChunkService` from any thread, within one session."""

    def __init__(self, address: str, connection_args: Mapping[str, object]) -> None:
        self.address = address
        self.id = f"torch-data-{uuid.uuid4().hex}"
        self.broken = False
        self._connection_args = connection_args
        self._comms: set[Comm] = set()
        self._idle: list[Comm] = []
        self._in_order = asyncio.Lock()
        self._closing = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="torch-data-session", daemon=True)
        watch(self)
        self._thread.start()
        try:
            self._wait_at_most(self._attach())
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *, within: float | None = None, **arguments: object) -> Any:
        """Call a method of the service, and wait at most ``within`` seconds, or the time-out."""
        return self._wait_at_most(self._call(method, arguments), within)

    def call_while_alive(self, method: str, **arguments: object) -> Any:
        """Like `call`, but wait for as long as the scheduler answers other calls."""
        return self.wait(self.start(self._call(method, arguments)), lambda _: self.call("capacity"))

    def call_in_order(self, method: str, **arguments: object) -> Any:
        """Like `call`, but after every earlier `tell`, which therefore cannot pile up."""
        return self._wait_at_most(self._call_in_order(method, arguments))

    def tell(self, method: str, **arguments: object) -> Future[Any]:
        """Call a method without waiting. Such calls arrive in order, or not at all."""

        async def tell() -> object:
            try:
                return await self._call_in_order(method, arguments)
            except Exception:
                logger.debug("The scheduler did not take %r", method, exc_info=True)
                return None

        return self.start(tell())

    def workers_with(self, keys: Sequence[Key], within: float) -> list[list[str]]:
        """Return the workers that have each key now."""
        return self.call("locate", keys=keys, needed=0, wait=0, within=within)["workers"]

    def start(self, coroutine: Coroutine[None, None, T]) -> Future[T]:
        try:
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        except RuntimeError:  # the loop has ended
            coroutine.close()
            never: Future[T] = Future()
            never.cancel()
            return never

    def wait(self, future: Future[T], on_silence: OnSilence | None) -> T:
        silence = 0.0
        try:
            while not future.done() and not concurrent.futures.wait([future], TICK).done:
                if on_silence:
                    on_silence(silence := silence + TICK)
            return future.result()
        except concurrent.futures.CancelledError:
            raise self._lost_error("the connection was closed", CutOff) from None
        finally:
            future.cancel()

    async def connect(self, address: str, timeout: float) -> Comm:
        comm = await open_comm(address, timeout, self._connection_args)
        self._comms = {comm, *(other for other in self._comms if not other.closed())}
        return comm

    async def request(self, **message: object) -> Any:
        """Send one message to the scheduler, and return the reply."""
        comm = self._idle.pop() if self._idle else await self._connect_to_scheduler()
        reply = await self._exchange(comm, **message)
        self._idle.append(comm)
        return reply

    def close(self) -> None:
        """End the session, which frees all that it holds. This does not wait for the scheduler."""
        self.broken = True
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._closing.set)
        if threading.current_thread() is not self._thread:
            self._thread.join(1)

    def after_fork(self) -> None:
        _inherited.append(self)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._run_until_closed())

    async def _run_until_closed(self) -> None:
        await self._closing.wait()
        for comm in self._comms:
            with contextlib.suppress(OSError):  # close() also ends the copies in forked children
                await asyncio.wait_for(comm.close(), TICK)
            comm.abort()

    async def _connect_to_scheduler(self) -> Comm:
        try:
            return await self.connect(self.address, _config.seconds("connect-timeout"))
        except OSError as error:
            kind = CutOff if may_still_listen(self.address, error) else SchedulerLost
            raise self._lost_error(str(error), kind) from error

    async def _exchange(self, comm: Comm, **message: object) -> Any:
        try:
            return await send_recv(comm, **message)
        except BaseException as error:
            has_broken = comm.closed()  # or else the scheduler's handler raised this
            comm.abort()
            if not isinstance(error, OSError):
                raise
            while has_broken and self._idle:  # which have probably broken too
                self._idle.pop().abort()
            raise self._lost_error(str(error), CutOff if has_broken else SchedulerLost) from error

    async def _attach(self) -> None:
        who = f"The scheduler at {self.address}"
        await install(self.request, RUN_ON_SCHEDULER, scheduler.install, who)
        comm, timeout = self._idle.pop(), _config.seconds("timeout")
        outlast_silence(comm, timeout)  # as does the scheduler's end, which keeps what is held
        reply = await self._exchange(comm, op=scheduler.ATTACH, session=self.id, timeout=timeout)
        reporting = self._keep_reporting(reply["idle_timeout"])
        self._tasks = [asyncio.create_task(self._watch(comm)), asyncio.create_task(reporting)]

    async def _watch(self, session: Comm) -> None:
        with contextlib.suppress(OSError):
            await session.read()
        self.broken = True

    async def _keep_reporting(self, idle_timeout: float | None) -> None:
        """Tell the scheduler what is being read, for ``dask torch-data top``.

        That also keeps it from its idle time-out. Fetches would not: a slow reader uses rows that
        were read ahead for a long time.
        """
        recent, pause = Recent(self.address), FIRST_REPORT
        while not self.broken:
            await asyncio.sleep(min(pause, (idle_timeout or math.inf) / 8))
            pause = BETWEEN_REPORTS
            if (report := recent.report()) and (idle_timeout or not report["is_loader_worker"]):
                with contextlib.suppress(SchedulerLost):
                    await self._call("report", {"session": self.id, "report": report | _identity()})

    async def _call_in_order(self, method: str, arguments: dict[str, object]) -> Any:
        async with self._in_order:
            return await self._call(method, arguments)

    async def _call(self, method: str, arguments: dict[str, object]) -> Any:
        if method in scheduler.SHARED:
            arguments = {**arguments, "keys": pickle.dumps(arguments["keys"])}
        reply = await self.request(op=scheduler.CALL, method=method, arguments=arguments)
        if reply is None:
            raise self._lost_error("it has been replaced")
        return reply["result"]

    def _wait_at_most(self, coroutine: Coroutine[None, None, T], within: float | None = None) -> T:
        seconds = within or _config.seconds("timeout")

        def give_up(silence: float) -> None:
            if silence >= seconds:
                raise self._lost_error(f"it has not answered for {silence:g} s")

        return self.wait(self.start(coroutine), give_up)

    def _lost_error(self, cause: str, kind: type[SchedulerLost] = SchedulerLost) -> SchedulerLost:
        return kind(
            f"Cannot reach the Dask scheduler at {self.address}: {cause}. Check that it is running "
            "and, with TLS, that this process has the certificates. If the cluster is a new one, "
            "publish the data and open the dataset again."
        )


def _identity() -> dict[str, object]:
    """Say who this is. The ranks of a job have the same rendezvous, where torch is told of one."""
    host, pid = socket.gethostname(), os.getpid()
    if (data := sys.modules.get("torch.utils.data")) and data.get_worker_info():
        parent = multiprocessing.parent_process()  # for which it has opened a dataset of its own
        pid = (parent and parent.pid) or pid
    master, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    master = host if master in ("localhost", "127.0.0.1", "::1") else master
    job = f"{master}:{port}" if master and port else f"{host}/{pid}"
    program = ascii(os.path.basename(sys.argv[0]))[1:-1]
    return {"job": job, "program": program, "host": host, "pid": pid, "process": os.getpid()}


async def install(
    send: Callable[..., Awaitable[Any]], run: str, code: Callable[..., None], who: str
) -> None:
    """Have a scheduler or a worker run ``code``, as ``Client.run`` would, if its versions suit.

    ``send`` sends it one message, and ``run`` is its handler that runs a function.
    """
    try:
        client.require_versions(who, (await send(op=VERSIONS))["packages"])
        reply = await send(op=run, function=_shipping.dumps(code))
    except (OSError, DataUnavailableError):
        raise
    except Exception as error:  # the handler is blocked, or the code cannot be unpickled
        reply = {"status": "error", "exception_text": repr(error)}
    if reply["status"] != "OK":
        raise DataUnavailableError(
            f"{who} could not load the code that serves rows: {reply['exception_text']}. It needs "
            "NumPy installed, and Client.run allowed."
        )
