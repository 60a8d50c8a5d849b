"""Dask's published datasets, with the same behaviour before and after they changed in 2026.6.

Publish and unpublish only through this module. Its coroutines run on the client's event loop.
"""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from typing import Any

import distributed
from dask.base import collections_to_expr
from distributed import Client, Future
from distributed.protocol import to_serialize
from packaging.version import Version

from dask_torch_data import _shipping
from dask_torch_data._compat.client import call_scheduler, scheduler_id, time_limit
from dask_torch_data._compat.layers import futures_in
from dask_torch_data._errors import DataUnavailableError
from dask_torch_data._shipped.compat import published

# The scheduler has this process's version, since any other is refused.
_BEFORE_2026_6 = Version(distributed.__version__).release < (2026, 6)

_have_handlers: set[str] = set()  # the ids of schedulers


async def put_all(
    client: Client, values: Mapping[Any, Any], overwrite: bool, publication_id: str = ""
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


async def put(client: Client, name: Any, value: Any, overwrite: bool) -> None:
    await put_all(client, {name: value}, overwrite)


async def delete(client: Client, name: Any) -> None:
    """Unpublish a name, once the scheduler knows which of its keys this client still wants."""
    if _BEFORE_2026_6:
        await flush(client)
    await client.unpublish_dataset(name)


async def get_all(client: Client, names: list[str]) -> dict[str, tuple[Any, str]]:
    """Return the value and the publication id that each name has at one moment, if it exists.

    ``Client.get_dataset`` would take the futures from another client that has the same frame.
    """
    return await call(client, published.GET, names=names)


async def history(client: Client) -> dict[Any, tuple[float | None, int]]:
    """Return when each name was published by us, and the bytes that its old versions still hold."""
    return {name: (when, old) for name, when, old in await call(client, published.HISTORY)}


async def call(client: Client, handler: str, **arguments: Any) -> Any:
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


def optimised(frames: list[Any]) -> list[Any]:
    """Optimise frames together, which keeps their common steps and settles their divisions."""
    if len(frames) < 2:
        return [frame.optimize() for frame in frames]
    from dask.dataframe.dask_expr import new_collection

    return list(map(new_collection, collections_to_expr(frames).optimize().operands))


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
