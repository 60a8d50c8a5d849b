"""Starts a table's actors, finds them by name and calls them, always under a deadline.

Dask's ``Actor`` handle has no time-out, and by default sends every call through the scheduler. So
this module and `_shipped.server.shards` speak the workers' ``actor_execute`` request themselves.

A table is a published dataset, which keeps its actors alive without any client. Its name there is
a tuple, so it cannot clash with the names of data, and ``list_published`` leaves it out.
"""

from __future__ import annotations

import asyncio
import contextlib
import difflib
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import cycle, islice, pairwise, zip_longest
from typing import Any, NamedTuple

from dask.utils import format_bytes
from distributed import Client, Future
from distributed.protocol import to_serialize

from dask_torch_data import _config, _shipping
from dask_torch_data._arguments import whole_number
from dask_torch_data._cluster.bounded import worker_info
from dask_torch_data._cluster.client import ask, seceded
from dask_torch_data._cluster.endpoint import Endpoint
from dask_torch_data._compat.client import delete, put
from dask_torch_data._errors import DataUnavailableError, NameExistsError, NameNotFoundError
from dask_torch_data._process import Deadline
from dask_torch_data._shipped.server import PROTOCOL
from dask_torch_data._shipped.server.shards import Place, find_shards, new_actor
from dask_torch_data.embedding._layout import PLANES, Settings

_WATCH_SECONDS = 0.5  # how long a call runs before the scheduler is asked whether it can succeed
_RETRY_SECONDS = 0.1
CLEANUP_SECONDS = 2  # how long to wait for a request that only frees space

Request = Mapping[str, object]  # the ``method`` of a `Shard`, and its arguments

_NAMESPACE = f"dask-torch-data-table-{PROTOCOL}"  # which covers the entry and the shards' methods
_USABLE_MEMORY = 0.8  # beyond this share of its limit, Dask pauses a worker by default


class ShardLost(DataUnavailableError):
    """A shard's rows no longer exist."""


class _Failed(NamedTuple):
    """A request that a shard did not answer, perhaps because it is elsewhere now."""

    cause: str = ""
    is_lost: bool = False


class Actors:
    """The shards of one table, as seen from one client."""

    def __init__(self, client: Client, name: str, keys: Sequence[str], workers: Sequence[str]):
        self.client, self.name, self.keys = client, name, keys
        self._places: list[Place] = list(zip(keys, workers, strict=True))  # as last heard
        self._direct: dict[str, bool] = {}  # the route to each worker that last answered

    def to_all(self, **request: object) -> dict[int, Request]:
        return dict.fromkeys(range(len(self.keys)), request)

    def attempt(
        self, requests: Mapping[int, Request], *, repeatable: bool, timeout: float | None = None
    ) -> Mapping[int, object]:
        """Send each shard its request, all at once, and return each one's result or error.

        A request that is not ``repeatable`` is sent again only after its shard has moved.
        """
        if not requests:
            return {}
        timeout = timeout or _config.seconds("timeout")
        gathering = asyncio.run_coroutine_threadsafe(
            self._gather(requests, repeatable, timeout), self.client.loop.asyncio_loop
        )
        try:
            return gathering.result(timeout + 1)
        except TimeoutError:  # the client was closed meanwhile, and its loop with it
            return {shard: self._unanswered(shard, "the client stopped") for shard in requests}
        finally:
            gathering.cancel()

    def call(
        self, requests: Mapping[int, Request], *, repeatable: bool = True
    ) -> Mapping[int, Any]:
        """Like `attempt`, but raise if any shard failed."""
        outcomes = self.attempt(requests, repeatable=repeatable)
        if error := worst_error(outcomes.values()):
            raise error
        return outcomes

    def run_jobs(self, jobs: Sequence[tuple[int, Request]]) -> list[Any]:
        """Run ``(shard, request)`` jobs, one at a time on each shard, and return their results."""
        queues: dict[int, list[int]] = {}
        for position, (shard, _) in enumerate(jobs):
            queues.setdefault(shard, []).append(position)
        results: list[object] = [None] * len(jobs)
        for heads in zip_longest(*queues.values()):
            positions = [position for position in heads if position is not None]
            outcomes = self.call(dict(jobs[position] for position in positions), repeatable=False)
            for position in positions:
                results[position] = outcomes[jobs[position][0]]
        return results

    def free(self) -> None:
        """Empty the shards now. Dask frees them too, but until then they would accept pushes."""
        self.attempt(self.to_all(method="free"), repeatable=True, timeout=CLEANUP_SECONDS)

    def responsive(self) -> int | None:
        """Return a shard whose worker answered its last request, if there is one."""
        return next((i for i, place in enumerate(self._places) if place[1] in self._direct), None)

    def failure_message(self, shard: int, cause: str) -> str:
        return (
            f"Cannot reach shard {shard} of table {self.name!r} on worker {self._places[shard][1]} "
            f"({cause}). If the worker is only slow, raise torch-data.timeout. If it is gone, "
            f"restore the last save with ShardedTable.load(path, {self.name!r}, overwrite=True)."
        )

    async def _gather(
        self, requests: Mapping[int, Request], repeatable: bool, timeout: float
    ) -> Mapping[int, object]:
        def start(shard: int) -> asyncio.Task[object]:
            place = places[shard] = self._places[shard]
            return asyncio.create_task(self._outcome(place, requests[shard], repeatable, timeout))

        def cancel(shard: int) -> None:
            if tasks[shard].cancel():  # not awaited: closing a frozen worker's connection can block
                self._direct.pop(places[shard][1], None)

        places: dict[int, Place] = {}
        tasks = {shard: start(shard) for shard in requests}
        deadline = Deadline(timeout)
        outcomes: dict[int, object] = {}
        try:
            while len(outcomes) < len(tasks) and not deadline.expired:
                waiting = {shard: task for shard, task in tasks.items() if shard not in outcomes}
                await asyncio.wait(waiting.values(), timeout=min(deadline.left, _WATCH_SECONDS))
                ended = {shard: task.result() for shard, task in waiting.items() if task.done()}
                failed = {shard: one for shard, one in ended.items() if isinstance(one, _Failed)}
                outcomes |= {shard: one for shard, one in ended.items() if shard not in failed}
                for shard, place in (await self._find(waiting.keys() - outcomes)).items():
                    if place and place != places[shard]:
                        cancel(shard)
                        self._places[shard] = place
                        tasks[shard] = start(shard)
                    elif place is None or (shard in failed and failed[shard].is_lost):
                        outcomes[shard] = self._lost(shard)
                    elif shard in failed:
                        outcomes[shard] = self._unanswered(shard, failed[shard].cause)
        finally:
            for shard in tasks:
                cancel(shard)
        for shard in tasks.keys() - outcomes.keys():
            outcomes[shard] = self._unanswered(shard, f"no answer within {timeout:g} s")
        return outcomes

    async def _find(self, shards: set[int]) -> dict[int, Place | None]:
        """Return where the scheduler says that ``shards`` are, or nothing if it is silent."""
        if not shards:
            return {}
        if self.client.status == "running":
            asking = find_shards(self.client, [self.keys[shard] for shard in shards])
            with contextlib.suppress(OSError):
                found = await asyncio.wait_for(asking, _WATCH_SECONDS)
                return dict(zip(shards, found, strict=True))
        await asyncio.sleep(_RETRY_SECONDS)
        return {}

    async def _outcome(
        self, place: Place, request: Request, repeatable: bool, timeout: float
    ) -> object:
        worker = place[1]
        while True:
            sent = False
            try:
                if (direct := self._direct.get(worker)) is None:
                    direct = self._direct[worker] = await self._probe(place, timeout)
                sent = True
                reply = await self._send(place, request, direct)
            except Exception as error:
                self._direct.pop(worker, None)
                if not isinstance(error, OSError) or (sent and not repeatable):
                    return _Failed(repr(error), is_lost=isinstance(error, KeyError))
            else:
                if reply["status"] == "OK":
                    return reply["result"]
                if isinstance(reply["exception"], ReferenceError):
                    return _Failed(is_lost=True)
                if not isinstance(reply["exception"], BlockingIOError):  # or it is moving
                    return reply["exception"]
            await asyncio.sleep(_RETRY_SECONDS)

    async def _probe(self, place: Place, timeout: float) -> bool:
        """Tell whether a worker answers directly, or only through the scheduler."""
        within = min(_config.seconds("connect-timeout"), timeout / 2)
        if await self._answers_directly(place, within):
            return True
        await self._send(place, {"method": "ping"}, False)
        return await self._answers_directly(place, _WATCH_SECONDS)  # it may only have been busy

    async def _answers_directly(self, place: Place, within: float) -> bool:
        if self.client.direct_to_workers is not False:
            with contextlib.suppress(OSError):
                await asyncio.wait_for(self._send(place, {"method": "ping"}, True), within)
                return True
        return False

    async def _send(self, place: Place, request: Request, direct: bool) -> dict[str, Any]:
        arguments = {
            name: value if isinstance(value, str) else to_serialize(value)
            for name, value in request.items()
        }
        message = {"actor": place[0], "function": "__call__", "kwargs": arguments}
        if direct:
            return await self.client.rpc(place[1]).actor_execute(**message)
        message["op"] = "actor_execute"
        return await self.client.scheduler.proxy(worker=place[1], msg=message)

    def _unanswered(self, shard: int, cause: str) -> DataUnavailableError:
        return DataUnavailableError(self.failure_message(shard, cause))

    def _lost(self, shard: int) -> ShardLost:
        return ShardLost(
            f"Shard {shard} of table {self.name!r} was lost from worker {self._places[shard][1]}. "
            f"Restore the last save with ShardedTable.load(path, {self.name!r}, overwrite=True)."
        )


def worst_error(outcomes: Iterable[object]) -> Exception | None:
    """Return one of the errors among ``outcomes``: a loss if there is one."""
    errors = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
    return max(errors, key=lambda error: isinstance(error, ShardLost), default=None)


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
    found = ask(client, Client.get_dataset, (_NAMESPACE, name), default=None)
    if found is None:
        return None, []
    keys = tuple(future.key for future in found["actors"])
    entry = Entry(name, Settings(**found["settings"]), keys, tuple(found["workers"]))
    return entry, found["actors"]


def require(client: Client, name: str) -> Entry:
    if entry := find(client, name):
        return entry
    published = ask(client, Client.list_datasets)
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
        ask(client, delete, (_NAMESPACE, entry.name))
        entry.actors(client).free()


@contextlib.contextmanager
def building(client: Client, name: str, shards: int | None, overwrite: bool) -> Iterator[Build]:
    """Start a table's shards. Nobody else sees them, and they vanish, unless it is published."""
    shards = None if shards is None else whole_number("shards", shards, 1)
    if not overwrite and find(client, name):
        raise _taken(name)
    limits = _memory_limits(client)
    workers = list(islice(cycle(limits), shards or len(limits)))
    with _started(client, workers) as futures:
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
            ask(client, put, (_NAMESPACE, name), value, self.overwrite)
        except KeyError:
            raise _taken(name) from None
        if old and self.overwrite:
            old.actors(client).free()
        return Entry(name, settings, tuple(self.actors.keys), workers)


@contextlib.contextmanager
def _started(client: Client, workers: Sequence[str]) -> Iterator[list[Future]]:
    """Start a blank shard on each of ``workers``. They last only if published within the block."""
    token, timeout = uuid.uuid4().hex, _config.seconds("timeout")
    futures = [
        client.submit(
            _shipping.ByValue(new_actor),
            key=f"table-shard-{token}{index:04x}",
            actor=True,
            workers=[worker],
            priority=1_000_000,
        )
        for index, worker in enumerate(workers)
    ]
    try:
        with seceded():
            for worker, future in zip(workers, futures, strict=True):
                try:
                    error = future.exception(timeout)
                except TimeoutError:
                    raise DataUnavailableError(
                        f"Starting a shard needs a free thread for a moment, but {worker} had "
                        f"none for {timeout:g} s. Try again later, or raise torch-data.timeout."
                    ) from None
                if error:
                    raise error
        with Endpoint.of(client).joined() as connections:
            connections.session.call("keep_shards", keys=[future.key for future in futures])
        yield futures
    finally:
        for future in futures:
            future.release()


def _memory_limits(client: Client) -> dict[str, int]:
    """Return each running worker's memory limit, the emptiest worker's first."""
    workers = worker_info(client)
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
