"""Every use of a non-public interface of Dask's client, each pinned by a test."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import dask
import distributed.client
import distributed.utils
from distributed import Client, Future, threadpoolexecutor
from distributed.worker import thread_state

from dask_torch_data import _config


def live_clients() -> list[Client]:
    return list(Client._instances)


def scheduler_id(client: Client) -> str:
    """Tell schedulers apart without a request, which a forked child could not make."""
    return client._scheduler_identity["id"]


def belongs_to_worker(client: Client) -> bool:
    return client.id.startswith("Client-worker-")


def time_limit(seconds: float | None = None) -> dict[str, float]:
    """Return the keyword without which a client's method would wait for ever."""
    return {"callback_timeout": seconds or _config.seconds("timeout")}


def call_scheduler(client: Client, handler: str, **arguments: Any) -> Any:
    """Call one of the scheduler's handlers."""
    return client.sync(getattr(client.scheduler, handler), **time_limit(), **arguments)


def scatter(client: Client, key: str, value: Any) -> Future:
    """Like ``Client.scatter``, whose own time-out covers only the wait for a first worker."""
    timeout = _config.seconds("timeout")
    return client.sync(client.scatter, {key: value}, timeout=timeout, **time_limit())[key]


def start_gathering(client: Client, futures: Any) -> concurrent.futures.Future[Any]:
    gathering = client.gather(futures, asynchronous=True)
    return asyncio.run_coroutine_threadsafe(gathering, client.loop.asyncio_loop)


@contextlib.contextmanager
def as_current(client: Any) -> Iterator[None]:
    """Like ``Client.as_current``, which also changes the configuration of every other thread."""
    token = distributed.client._current_client.set(client)
    try:
        yield
    finally:
        distributed.client._current_client.reset(token)


def make_default(client: Client) -> None:
    """Do what ``set_as_default=True`` does. Closing the client undoes it."""
    if not client._set_as_default:
        client._set_config = dask.config.set(scheduler="dask.distributed")
    distributed.client._set_global_client(client)


def revive_offload_thread() -> None:
    """Replace the thread that decodes large messages, which does not survive a fork."""
    distributed.utils._offload_executor = ThreadPoolExecutor(1, "Dask-Offload")


def in_task() -> bool:
    return hasattr(thread_state, "execution_state")


def occupies_task_thread() -> bool:
    """Tell whether this is a Dask task that has not seceded, or has rejoined."""
    if not in_task() or getattr(thread_state, "actor", False):
        return False
    executor = getattr(threadpoolexecutor.thread_state, "executor", None)
    return executor is not None and threading.current_thread() in executor._threads
