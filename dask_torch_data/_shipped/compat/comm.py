"""Every use of the comms and handlers of Dask and Dask Gateway that is not a public interface."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import importlib
import socket
import sys
import time
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, TypeVar

from dask.typing import Key
from distributed import Scheduler, Worker, get_worker
from distributed.comm import Comm, connect
from distributed.comm.core import FatalCommClosedError
from distributed.core import Status, send_recv
from distributed.scheduler import Transition
from tornado.tcpclient import TCPClient

from dask_torch_data._shipped.chunks.sockets import TICK

__all__ = ["send_recv"]

T = TypeVar("T")

NO_REPLY = Status.dont_reply  # returned by a handler that has written to its comm itself

# The handlers behind ``Client.run``, ``run_on_scheduler``, ``get_versions`` and ``Actor``.
RUN_ON_WORKER, RUN_ON_SCHEDULER, VERSIONS, PROXY = "run", "run_function", "versions", "proxy"

GATEWAY_SCHEME = "gateway://"

_MOST_MEMORY = 0.5  # of a worker's limit. By default, Dask spills chunks to disk at 0.7


async def open_comm(address: str, timeout: float, connection_args: Mapping[str, object]) -> Comm:
    comm = await connect(address, timeout, **connection_args)
    comm.allow_offload = False  # Dask's thread for large messages does not survive a fork
    return comm


def may_still_listen(address: str, error: OSError) -> bool:
    """Tell whether `open_comm` failed for lack of a network, rather than for a refusal."""
    is_refused = "ConnectionRefusedError" in str(error.__cause__)  # Dask keeps only its text
    return not (is_refused or isinstance(error, FatalCommClosedError) or "inproc://" in address)


def detach(comm: Comm) -> socket.socket:
    """Take the socket of an idle TCP or TLS comm, on its event loop, and close the comm."""
    stream = comm.stream
    sock = stream.socket
    stream.io_loop.remove_handler(sock)
    stream.socket = socket.socket()  # for the comm to close instead
    comm.abort()
    return sock


def outlast_silence(comm: Comm, seconds: float) -> None:
    """Let a comm survive a silent network for ``seconds`` longer than Dask's own do."""
    sock = getattr(getattr(comm, "stream", None), "socket", None)
    if sock and hasattr(socket, "TCP_USER_TIMEOUT"):
        option = socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT
        sock.setsockopt(*option, min(sock.getsockopt(*option) + int(1000 * seconds), 2**31 - 1))


def add_handlers(server: Scheduler | Worker, handlers: dict[str, Callable[..., object]]) -> None:
    """Give a scheduler or a worker these handlers, unless it has them from an earlier reader."""
    server.handlers.update({**handlers, **server.handlers})


def threads_of(worker: Worker) -> int:
    return worker.state.nthreads


def is_short_of_memory(worker: Worker | None = None) -> bool:
    """Whether a worker, by default that of this task, should give back the memory that is idle.

    Dask counts that against the worker's limit, and would spill chunks to make room for it.
    """
    try:
        worker = worker or get_worker()
    except ValueError:
        return False
    limit = worker.memory_manager.memory_limit
    return bool(limit) and worker.monitor.get_process_memory() > _MOST_MEMORY * limit


def is_spilled(worker: Worker, key: Key) -> bool:
    """Whether the worker has this key only on disk."""
    return key in worker.data and key not in getattr(worker.data, "fast", worker.data)


def has_stopped(worker: Worker) -> bool:
    return worker.status in (Status.closed, Status.failed)


def run_on_loop(
    worker: Worker, coroutine: Coroutine[object, object, T], each_tick: Callable[[], object] = tuple
) -> T:
    """Run a coroutine on a worker's event loop, or raise ``ConnectionError`` if that closes."""
    running = asyncio.run_coroutine_threadsafe(coroutine, worker.loop.asyncio_loop)
    with contextlib.suppress(concurrent.futures.CancelledError):
        while not (concurrent.futures.wait([running], TICK).done or has_stopped(worker)):
            each_tick()
        if running.done():
            return running.result()
    raise ConnectionError("the worker has closed")


def actor_on(worker: Worker, key: Key) -> Any:
    return worker.state.actors.get(key)


def register_gateway_scheme() -> None:
    """Teach Dask the scheme, in a process that has a cluster's address only from a pickle."""
    importlib.import_module("dask_gateway.comm")


def revive_gateway_connector() -> None:
    """Look up hosts on the event loop's threads, since the connector's do not survive a fork."""
    if connector := getattr(sys.modules.get("dask_gateway.comm"), "GatewayConnector", None):
        connector.client = TCPClient()


def idle_timeout(scheduler: Scheduler) -> float | None:
    """Return the time-out of the service that Gateway runs in its schedulers, if there is one."""
    return getattr(scheduler.services.get("gateway"), "idle_timeout", None)


def stay_awake(scheduler: Scheduler) -> None:
    """Count as activity. Gateway looks at the time of the last entry in the transition log."""
    if idle_timeout(scheduler):
        entry = Transition("torch-data-read", "released", "released", {}, "read", time.time())
        scheduler.transition_log.append(entry)
