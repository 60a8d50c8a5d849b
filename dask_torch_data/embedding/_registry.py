"""Creates tables on the cluster, and finds them by name.

A table is a published dataset, which keeps its actors alive without any client. Its name there is
a tuple, so it cannot clash with the names of data, and ``list_published`` leaves it out.
"""

from __future__ import annotations

import contextlib
import difflib
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import cycle, islice, pairwise

from dask.utils import format_bytes
from distributed import Client, Future

from dask_torch_data._arguments import whole_number
from dask_torch_data._compat import publishing
from dask_torch_data._errors import DataUnavailableError, NameExistsError, NameNotFoundError
from dask_torch_data._shipped.server import PROTOCOL
from dask_torch_data.embedding._actors import Actors, ask, started
from dask_torch_data.embedding._layout import PLANES, Settings

_NAMESPACE = f"dask-torch-data-table-{PROTOCOL}"  # which covers the entry and the shards' methods
_USABLE_MEMORY = 0.8  # beyond this share of its limit, Dask pauses a worker by default


@dataclass(frozen=True)
class Entry:
    name: str
    settings: Settings
    keys: tuple[str, ...]
    workers: tuple[str, ...]

    def actors(self, client: Client) -> Actors:
        return Actors(client, self.name, self.keys, self.workers)


def find(client: Client, name: str) -> Entry | None:
    return _find_and_hold(client, name)[0]


def _find_and_hold(client: Client, name: str) -> tuple[Entry | None, list[Future]]:
    """Also return futures that keep the actors: a worker logs an error if asked for a gone one."""
    found = ask(client, client.get_dataset, (_NAMESPACE, name), default=None)
    if found is None:
        return None, []
    keys = tuple(future.key for future in found["actors"])
    entry = Entry(name, Settings(**found["settings"]), keys, tuple(found["workers"]))
    return entry, found["actors"]


def require(client: Client, name: str) -> Entry:
    if entry := find(client, name):
        return entry
    published = ask(client, client.list_datasets)
    names = [key[1] for key in published if isinstance(key, tuple) and key[:1] == (_NAMESPACE,)]
    nearest = difflib.get_close_matches(name, names, n=5, cutoff=0)
    hint = f"The nearest names are {nearest}." if nearest else "The cluster has no tables."
    raise NameNotFoundError(
        f"There is no table named {name!r}. {hint} Make one with ShardedTable.create or load."
    )


def remove(client: Client, entry: Entry) -> None:
    """Forget and empty a table, unless its name has passed to another."""
    current, _hold = _find_and_hold(client, entry.name)
    if current == entry:
        ask(client, publishing.delete, client, (_NAMESPACE, entry.name))
        entry.actors(client).free()


@contextlib.contextmanager
def building(client: Client, name: str, shards: int | None, overwrite: bool) -> Iterator[Build]:
    """Start a table's shards. Nobody else sees them, and they vanish, unless it is published."""
    shards = None if shards is None else whole_number("shards", shards, 1)
    if not overwrite and find(client, name):
        raise _taken(name)
    limits = _memory_limits(client)
    workers = list(islice(cycle(limits), shards or len(limits)))
    with started(client, workers) as futures:
        actors = Actors(client, name, [future.key for future in futures], workers)
        yield Build(actors, workers, futures, limits, overwrite)


@dataclass(frozen=True)
class Build:
    actors: Actors
    workers: list[str]  # where the shards began
    futures: list[Future]
    limits: dict[str, int]
    overwrite: bool

    def allocate(self, settings: Settings, stamp: int) -> None:
        """Give every shard its rows, as zeros, unless that would get a worker killed."""
        workers = self.workers
        for worker, count in Counter(workers).items():
            needed = settings.rows * settings.row_bytes * count // len(workers)
            if (limit := self.limits[worker]) and needed > _USABLE_MEMORY * limit:
                raise ValueError(
                    f"A table must fit in the workers' memory, but {worker} would hold "
                    f"{format_bytes(needed)} of it, and its limit is {format_bytes(limit)}. "
                    "Use more workers and shards, or a smaller table."
                )
        requests = {}
        for shard, (start, stop) in enumerate(pairwise(settings.bounds(len(workers)))):
            shape = PLANES[settings.optimizer], stop - start, settings.dim
            requests[shard] = {
                "method": "allocate",
                "first": start,
                "shape": shape,
                "lr": settings.lr,
                "stamp": 0 if shard else stamp,
            }
        self.actors.call(requests, repeatable=False)

    def publish(self, settings: Settings) -> Entry:
        client, name, workers = self.actors.client, self.actors.name, tuple(self.workers)
        old, _hold = _find_and_hold(client, name)
        value = {"settings": asdict(settings), "workers": workers, "actors": self.futures}
        try:
            ask(client, publishing.put, client, (_NAMESPACE, name), value, self.overwrite)
        except KeyError:
            raise _taken(name) from None
        if old and self.overwrite:
            old.actors(client).free()
        return Entry(name, settings, tuple(self.actors.keys), workers)


def _memory_limits(client: Client) -> dict[str, int]:
    """Return each running worker's memory limit, the emptiest worker's first."""
    workers = ask(client, client.scheduler.identity, n_workers=-1)["workers"]
    running = [address for address in workers if workers[address]["status"] in ("init", "running")]
    if not running:
        raise DataUnavailableError(
            "A table needs running Dask workers, but the cluster has none. "
            "Start some, and wait for them with client.wait_for_workers."
        )
    running.sort(key=lambda address: workers[address]["metrics"].get("memory", 0))
    return {address: workers[address]["memory_limit"] for address in running}


def _taken(name: str) -> NameExistsError:
    return NameExistsError(
        f"A table named {name!r} already exists. Use it with ShardedTable.open({name!r}), "
        "or pass overwrite=True to replace it."
    )
