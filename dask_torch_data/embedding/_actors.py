"""Starts a table's actors, finds them by name and calls them, always under a deadline.

Dask's ``Actor`` handle has no time-out, and by default sends every call through the scheduler. So
requests take the same connections as rows do, and `_shipped.server.shards` answers them.

A table is a published dataset, which keeps its actors alive without any client. Its name there is
a tuple, so it cannot clash with the names of data, and ``list_published`` leaves it out.
"""

from __future__ import annotations

import contextlib
import difflib
import threading
import uuid
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import count, cycle, islice, pairwise, zip_longest
from typing import Any

from dask.utils import format_bytes
from distributed import Client, Future

from dask_torch_data import _config, _process, _shipping
from dask_torch_data._arguments import whole_number
from dask_torch_data._cluster.bounded import worker_info
from dask_torch_data._cluster.client import ask, seceded
from dask_torch_data._cluster.connections import ConnectionFailed
from dask_torch_data._cluster.endpoint import ClusterLink, Endpoint
from dask_torch_data._cluster.session import SchedulerLost
from dask_torch_data._compat.client import delete, put
from dask_torch_data._context import FetchContext
from dask_torch_data._errors import (
    DataUnavailableError,
    NameExistsError,
    NameNotFoundError,
    unpickled_error,
)
from dask_torch_data._process import DaemonExecutor, Deadline
from dask_torch_data._shipped.chunks.sockets import TICK, MessageSocket, OnSilence
from dask_torch_data._shipped.server import PROTOCOL
from dask_torch_data._shipped.server.shards import Place, new_actor
from dask_torch_data.embedding._layout import PLANES, Settings

_MOST_THREADS = 1024  # one waits for each request, so that no worker holds up those to others
CLEANUP_SECONDS = 2  # how long to wait for a request that only frees space

Request = Mapping[str, object]  # the ``method`` of a `Shard`, and its arguments

_NAMESPACE = f"dask-torch-data-table-{PROTOCOL}"  # which covers the entry and the shards' methods
_USABLE_MEMORY = 0.8  # beyond this share of its limit, Dask pauses a worker by default


class ShardLost(DataUnavailableError):
    """A shard's rows no longer exist."""


class _Moved(Exception):
    """A shard is now on another worker than the one that was asked."""


class Actors:
    """The shards of one table. A copy or a forked child makes connections of its own."""

    def __init__(self, link: ClusterLink, name: str, keys: Sequence[str], places: Iterable[Place]):
        self.link, self.name, self.keys = link, name, keys
        self.last_to_answer = 0
        self._places = list(places)  # as last heard
        self.after_fork()
        _process.watch(self)
        weakref.finalize(self, link.close)

    @classmethod
    def of(cls, client: Client, name: str, keys: Sequence[str], workers: Sequence[str]) -> Actors:
        return cls(ClusterLink(Endpoint.of(client)), name, keys, zip(keys, workers, strict=True))

    def __reduce__(self) -> tuple[object, ...]:
        return Actors, (self.link, self.name, self.keys, self._places)

    def after_fork(self) -> None:
        self._threads = DaemonExecutor(_MOST_THREADS, "table")
        self._id, self._numbers = uuid.uuid4().hex, count()

    def new_token(self) -> tuple[str, int]:
        """Return what names a push. Each thread is a sender, since it makes one at a time."""
        return f"{self._id}-{threading.get_ident()}", next(self._numbers)

    def to_all(self, **request: object) -> dict[int, Request]:
        return dict.fromkeys(range(len(self.keys)), request)

    def attempt(
        self, requests: Mapping[int, Request], *, repeatable: bool, timeout: float | None = None
    ) -> Mapping[int, object]:
        """Send each shard its request, all at once, and return each one's result or error.

        A request that is not ``repeatable`` is sent again only after its shard has moved.
        """
        if not self.link.connections:  # here, since only a task's own thread finds its worker
            self.link.connect()
        context = FetchContext(cancelled=(cancelled := threading.Event()))
        context.timeout = timeout or context.timeout
        running = {
            shard: self._threads.submit(self._result, shard, request, repeatable, context)
            for shard, request in requests.items()
        }
        try:
            return {shard: one.exception() or one.result() for shard, one in running.items()}
        finally:
            cancelled.set()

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

    def failure_message(self, shard: int, cause: str) -> str:
        return (
            f"Cannot reach shard {shard} of table {self.name!r} on worker {self._places[shard][1]} "
            f"({cause}). If the worker is only slow, raise torch-data.timeout. If it is gone, "
            f"restore the last save with ShardedTable.load(path, {self.name!r}, overwrite=True)."
        )

    def _result(
        self, shard: int, request: Request, repeatable: bool, context: FetchContext
    ) -> object:
        """Follow a shard from worker to worker until it answers, or raise."""
        deadline = Deadline(context.timeout)

        def check(silence: float = 0.0) -> None:
            context.check()
            if deadline.expired:
                raise self._unanswered(shard, f"no answer within {deadline.seconds:g} s")
            with contextlib.suppress(SchedulerLost):  # no error, since workers answer alone
                self._confirm(shard, place, TICK)

        while True:
            context.check()
            place = self._places[shard]
            with contextlib.suppress(_Moved):
                status, value = self._send(place, request, check)
                if status == "ok":
                    self.last_to_answer = shard
                    return value
                if status == "raised":
                    pickled, text = value
                    raise unpickled_error(pickled, OSError(text))
                if status == "absent" or (status == "cut off" and not repeatable):
                    self._confirm(shard, place, deadline.left + TICK)  # it may only have moved
                    raise (
                        self._lost(shard) if status == "absent" else self._unanswered(shard, value)
                    )
                check()
                deadline.pause(context.check, TICK / 4)

    def _send(self, place: Place, request: Request, on_silence: OnSilence) -> tuple[str, Any]:
        """Return the worker's answer, or else ``"not sent"`` or ``"cut off"`` and the cause."""
        (actor, worker), failure = place, "not sent"
        try:
            pool = self.link.connect()
            with pool.borrowed([worker]) as opening:
                connection = pool.wait(worker, opening[worker], on_silence)
                if isinstance(connection, MessageSocket) and connection.is_closed_by_peer():
                    raise ConnectionError("the connection was closed while it was idle")
                failure = "cut off"
                connection.send({"service": "shards", "actor": actor, **request}, on_silence)
                status, value = connection.receive(on_silence)
        except (OSError, ConnectionFailed) as error:
            if self.link.connections:
                self.link.connections.close_idle(worker)
            return failure, repr(error)
        return (failure, "the request has expired") if status == "missing" else (status, value)

    def _confirm(self, shard: int, place: Place, within: float) -> None:
        """Raise unless the scheduler says that a shard is still at ``place``."""
        found = self.link.session.call("find_shard", key=self.keys[shard], within=within)
        if not found:
            raise self._lost(shard)
        if tuple(found) != place:
            self._places[shard] = found[0], found[1]
            raise _Moved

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
        return Actors.of(client, self.name, self.keys, self.workers)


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
        actors = Actors.of(client, name, [future.key for future in futures], workers)
        actors.link.session.call("keep_shards", keys=actors.keys)
        yield Build(client, actors, workers, futures, limits, overwrite)


@dataclass(frozen=True)
class Build:
    client: Client
    actors: Actors
    workers: list[str]  # where the shards began
    futures: list[Future]
    limits: dict[str, int]
    overwrite: bool

    def allocate(self, settings: Settings, stamp: int) -> None:
        """Give every shard its rows, as zeros, unless that would get a worker killed."""
        workers = self.workers
        for worker, shards in Counter(workers).items():
            needed = settings.rows * settings.row_bytes * shards // len(workers)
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
        client, name, workers = self.client, self.actors.name, tuple(self.workers)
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
