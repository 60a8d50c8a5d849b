"""Dask's published datasets, with the same behaviour before and after they changed in 2026.6.

Publish and unpublish only through this module. Its coroutines run on the client's event loop.
"""

from __future__ import annotations

import uuid
from typing import Any

import distributed
from distributed import Client, Future
from packaging.version import Version

from dask_torch_data import _shipping
from dask_torch_data._compat.client import call_scheduler, time_limit
from dask_torch_data._compat.scheduler import release_overwritten

# The scheduler has this process's version, since any other is refused.
_BEFORE_2026_6 = Version(distributed.__version__).release < (2026, 6)


async def put(client: Client, name: Any, value: Any, overwrite: bool) -> None:
    """Publish ``value``, and free what it replaces. A name that is taken raises ``KeyError``."""
    try:
        await client.publish_dataset(value, name=name, override=overwrite)
    except TypeError:
        # Older schedulers fail to format the KeyError's message if the name is a tuple.
        if _BEFORE_2026_6 and not overwrite and name in await client.list_datasets():
            raise KeyError(name) from None
        raise
    if overwrite and _BEFORE_2026_6:
        await client.run_on_scheduler(_shipping.ByValue(release_overwritten), name)


async def delete(client: Client, name: Any) -> None:
    """Unpublish a name, once the scheduler knows which of its keys this client still wants."""
    if _BEFORE_2026_6:
        await flush(client)
    await client.unpublish_dataset(name)


def published(client: Client, name: str) -> list[Any]:
    """Return a list of the value published as ``name``, if any, without binding its futures.

    ``Client.get_dataset`` would take them from another client of this process that has the frame.
    """
    if _BEFORE_2026_6:
        entry = call_scheduler(client, "publish_get", name=name)
    else:
        (entry,) = call_scheduler(client, "publish_get", names=[name])
    return [] if entry is None else [entry["data"]]


class _OwnFuture(Future):
    def bind_client(self, client: Client) -> None:
        """Stay with the first client, when another calls ``get_dataset`` for the same frame."""


def claim(client: Client, keys: list[Any]) -> list[Future] | None:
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
