"""Every use of a non-public interface of Dask's client and its published datasets.

Publish and unpublish only through this module. Its coroutines run on the client's event loop.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import threading
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import dask
import distributed
import distributed.client
import distributed.utils
from dask.base import collections_to_expr
from dask.typing import Key
from distributed import Client, Future, Worker, threadpoolexecutor
from distributed.protocol import to_serialize
from distributed.worker import _worker_cvar, thread_state
from packaging.version import Version

from dask_torch_data import _config, _shipping
from dask_torch_data._compat.graph import Frame, futures_in
from dask_torch_data._errors import DataUnavailableError
from dask_torch_data._shipped.compat import published

# The scheduler has this process's version, since any other is refused.
_BEFORE_2026_6 = Version(distributed.__version__).release < (2026, 6)

_have_handlers: set[str] = set()  # the ids of schedulers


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


def call_scheduler(client: Client, handler: str, **arguments: object) -> Any:
    """Call one of the scheduler's handlers."""
    return client.sync(getattr(client.scheduler, handler), **time_limit(), **arguments)


def scatter(client: Client, key: str, value: object) -> Future:
    """Like ``Client.scatter``, whose own time-out covers only the wait for a first worker."""
    timeout = _config.seconds("timeout")
    return client.sync(client.scatter, {key: value}, timeout=timeout, **time_limit())[key]


def start_gathering(
    client: Client, futures: Future | list[Future]
) -> concurrent.futures.Future[object]:
    gathering = client.gather(futures, asynchronous=True)
    return asyncio.run_coroutine_threadsafe(gathering, client.loop.asyncio_loop)


@contextlib.contextmanager
def as_current(client: Client) -> Iterator[None]:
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


@contextlib.contextmanager
def as_workers_client(client: Client) -> Iterator[None]:
    """Have this task, and no other, use ``client``. In a task, Dask ignores the current client."""
    token = _worker_cvar.set(_WorkerWithClient(_worker_cvar.get(), client))
    try:
        yield
    finally:
        _worker_cvar.reset(token)


class _WorkerWithClient:
    def __init__(self, worker: Worker, client: Client) -> None:
        self._worker, self._client = worker, client

    def __getattr__(self, name: str) -> object:
        return getattr(self._worker, name)

    def _get_client(self, timeout: float | None = None) -> Client:
        return self._client


async def put_all(
    client: Client, values: Mapping[Key, object], overwrite: bool, publication_id: str = ""
) -> None:
    """Publish all ``values`` or none, and free what they replace.

    A name that is taken raises ``KeyError``, with the name as its argument.
    """
    entries = [
        [name, to_serialize(value), [future.key for future in futures_in([value])]]
        for name, value in values.items()
    ]
    await flush(client)
    options = {"overwrite": overwrite, "publication_id": publication_id}
    if taken := await call(client, published.PUT, entries=entries, **options):
        raise KeyError(taken[0])


async def put(client: Client, name: Key, value: object, overwrite: bool) -> None:
    await put_all(client, {name: value}, overwrite)


async def delete(client: Client, name: Key) -> None:
    """Unpublish a name, once the scheduler knows which of its keys this client still wants."""
    if _BEFORE_2026_6:
        await flush(client)
    await client.unpublish_dataset(name)


async def get_all(client: Client, names: list[str]) -> dict[str, tuple[Any, str]]:
    """Return the value and the publication id that each name has at one moment, if it exists.

    ``Client.get_dataset`` would take the futures from another client that has the same frame.
    """
    return await call(client, published.GET, names=names)


async def history(client: Client) -> dict[Key, tuple[float | None, int]]:
    """Return when each name was published by us, and the bytes that its old versions still hold."""
    return {name: (when, old) for name, when, old in await call(client, published.HISTORY)}


async def call(client: Client, handler: str, **arguments: object) -> Any:
    """Call one of the handlers of `published`."""
    if (scheduler := scheduler_id(client)) not in _have_handlers:
        try:
            await client.run_on_scheduler(_shipping.ByValue(published.add_name_handlers))
        except ValueError as error:  # the handler is blocked
            raise DataUnavailableError(
                f"The scheduler at {client.scheduler.address} could not load the code that keeps "
                f"names and checks versions: {error!r}. It needs Client.run allowed."
            ) from error
        _have_handlers.add(scheduler)
    return await getattr(client.scheduler, handler)(**arguments)


def optimised(frames: list[Frame]) -> list[Frame]:
    """Optimise frames together, which keeps their common steps and settles their divisions."""
    if len(frames) < 2:
        return [frame.optimize() for frame in frames]
    from dask.dataframe.dask_expr import new_collection

    return list(map(new_collection, collections_to_expr(frames).optimize().operands))


class _OwnFuture(Future):
    def bind_client(self, client: Client) -> None:
        """Stay with the first client, when another calls ``get_dataset`` for the same frame."""


def claim(client: Client, keys: list[Key]) -> list[Future] | None:
    """Return new futures that keep ``keys`` alive, unless the scheduler has let go of one."""
    futures = [_OwnFuture(key, client) for key in keys]
    client._send_to_scheduler({"op": "client-desires-keys", "keys": keys})
    client.sync(flush, client, **time_limit())
    states = call_scheduler(client, "get_task_status", keys=keys)
    return None if {None, "released"} & set(states.values()) else futures


async def flush(client: Client) -> None:
    """Wait until the scheduler has handled the messages that the client sends in batches."""
    unique = uuid.uuid4().hex
    if _BEFORE_2026_6:
        client._send_to_scheduler({"op": "publish_flush_batched_send", "uid": unique})
        await client.scheduler.publish_wait_flush(uid=unique)
    else:
        await client.unpublish_dataset(unique)  # which waits, and ignores an unknown name
