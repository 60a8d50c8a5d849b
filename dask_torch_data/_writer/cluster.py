"""Sends a result's rows to the Dask workers, and hands the finished chunks over to Dask."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import os
import pickle
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import psutil
from dask.tokenize import tokenize
from distributed import Client, Future
from distributed.protocol import Serialized
from toolz import groupby

from dask_torch_data import _config
from dask_torch_data._catalog import put_name, refuse_if_taken
from dask_torch_data._cluster.client import reaching, seceded
from dask_torch_data._cluster.connections import ConnectionFailed
from dask_torch_data._cluster.endpoint import ClusterLink, Endpoint
from dask_torch_data._cluster.session import CutOff, SchedulerLost, SchedulerSession
from dask_torch_data._compat import client
from dask_torch_data._compat.graph import Graph, Task, TaskRef
from dask_torch_data._compat.torch import has_store, job_store
from dask_torch_data._errors import DataUnavailableError, NameExistsError
from dask_torch_data._graph.recipe import Recipe
from dask_torch_data._order.ranks import rank_and_size
from dask_torch_data._process import DaemonExecutor, Deadline
from dask_torch_data._shipped.chunks.buffers import BufferPool
from dask_torch_data._shipped.chunks.results import Missing, Needed, index_of, labelled
from dask_torch_data._shipped.chunks.sockets import TICK
from dask_torch_data._shipped.server import worker as worker_service
from dask_torch_data._shipped.server.parts import Piece, take_part
from dask_torch_data._shipped.server.writes import UNAVAILABLE, Failure, Plan, Status
from dask_torch_data._shipping import ByValue, dumps
from dask_torch_data._stores.exchange import Peer, send_and_receive
from dask_torch_data._stores.held import ClusterOnDemandBackend, PersistedBackend, wait_for_copies
from dask_torch_data._writer.destination import Destination
from dask_torch_data._writer.layout import Layout, Whole
from dask_torch_data._writer.values import Block, Values, describe

_ERRORS: dict[str, type[Exception]] = {
    error.__name__: error for error in (ValueError, NameExistsError, DataUnavailableError)
}
_FORGOTTEN = (
    UNAVAILABLE,
    "The write ended without this rank, which had been silent for longer than torch-data.timeout. "
    "If it was only busy, raise that.",
)
_MOST_RELOADS = 3  # of each chunk from disk, before a warning

Requests = Mapping[str, Mapping[str, object]]  # the arguments of a step, for each worker


class Routes(NamedTuple):
    """For each chunk, the workers that have all of its rows so far, and those that soon will."""

    version: int
    holders: Sequence[tuple[str, ...]]
    receivers: Sequence[tuple[str, ...]]

    def workers(self, chunk: int) -> frozenset[str]:
        return frozenset((*self.holders[chunk], *self.receivers[chunk]))


class Membership:
    """Joins a write, and keeps telling the scheduler that this rank is alive.

    Attributes
    ----------
    write : str
        The id of the write, and the name of its chunks.
    routes : Routes
        The latest that the scheduler has told.
    """

    def __init__(
        self, session: SchedulerSession, name: str | None, ranks: int, layout: Layout
    ) -> None:
        self._session, self._id = session, uuid.uuid4().hex
        self._failure: Failure | None = None
        self._left = threading.Event()
        self.timeout = _config.seconds("timeout")
        self.routes = Routes(-1, [], [])
        rank, size = rank_and_size()
        self._who = f"rank {rank}" if size > 1 else "another process"
        plan = Plan(
            meeting=self._id if ranks == 1 else f"{_job_id(name, self.timeout)}/{name or ''}",
            ranks=ranks,
            sizes=layout.axis.sizes.tolist(),
            suffix=layout.suffix(),
            copies=_config.count("copies"),
            install=dumps(worker_service.install),
            timeout=self.timeout,
        )
        subset = None if layout.subset is None else np.packbits(layout.subset).tobytes()
        self.write = self._join(plan=tuple(plan), rank=rank if size > 1 else None, subset=subset)
        threading.Thread(target=self._stay_in_touch, name="torch-data-writer", daemon=True).start()

    def ask(self, method: str, **arguments: object) -> Status:
        """Call a method of the `WriteService`, and raise if the write has failed."""
        status = self._tell(method, **arguments)
        self.check()
        assert status
        return status

    def check(self) -> None:
        if self._failure:
            raise _ERRORS[self._failure[0]](self._failure[1])

    def subsets(self) -> Sequence[bytes] | None:
        """Return the ranks' subsets as bits, unless one of them may have all rows."""
        subsets = self._call("subsets")
        return None if subsets is None or None in subsets else subsets

    def submit(self, recipe: Serialized, pool: str | None) -> None:
        arguments = {"write": self.write, "recipe": recipe, "pool": pool}
        self._session.call_while_alive("write", step="submit", arguments=arguments)

    def end(self) -> None:
        """As the leader, tell the other ranks that the result is whole."""
        self._tell("end", failure=None)

    def leave(self, error: BaseException | None, *, is_everyones: bool) -> None:
        """Leave, and pass an ``error`` on to the other ranks, as it is if it ``is_everyones``."""
        self._left.set()
        failure = None
        if error and is_everyones and type(error) in _ERRORS.values():
            failure = type(error).__name__, str(error)
        elif error:
            cause = f"{self._who} raised {type(error).__name__}: {error!s:.1000}"
            failure = UNAVAILABLE, f"The result was discarded, because {cause}"
        self._failure = self._failure or failure  # which stops the rows that are on their way
        within = min(self.timeout, _config.seconds("connect-timeout"))
        with contextlib.suppress(SchedulerLost):  # it then ends the write when it misses this rank
            if failure:
                self._tell("end", within, failure=failure)
            self._tell("leave", within)

    def _tell(
        self, method: str, within: float | None = None, /, **arguments: object
    ) -> Status | None:
        """Call a method as a member, and note what the answer says."""
        status = self._call(
            method, within, member=self._id, version=self.routes.version, **arguments
        )
        self._failure = self._failure or (status["failure"] if status else _FORGOTTEN)
        if status and status["routes"]:
            self.routes = Routes(status["version"], *status["routes"])
        return status

    def _call(self, method: str, within: float | None = None, /, **arguments: object) -> Any:
        arguments["write"] = self.write
        deadline = Deadline(within or self.timeout)
        while True:
            try:
                return self._session.call(
                    "write", within=deadline.seconds, step=method, arguments=arguments
                )
            except CutOff:  # but the scheduler may be alive, and asking again does no harm
                if self._session.broken or not deadline.pause():
                    raise

    def _join(self, **arguments: object) -> str:
        deadline = Deadline(self.timeout)
        arguments.update(member=self._id, session=self._session.id)
        while deadline.pause(longest=TICK / 2):
            arguments["age"] = process_age()
            if joined := self._session.call("write", step="join", arguments=arguments):
                return joined
        raise DataUnavailableError(
            f"A result is kept on Dask workers, but the cluster at {self._session.address} has had "
            f"none that is running, rather than paused, for {self.timeout:g} s. Start some, or "
            "raise torch-data.timeout."
        )

    def _stay_in_touch(self) -> None:
        while not self._left.wait(min(TICK, self.timeout / 4)) and not self._failure:
            try:
                self._tell("status")
            except SchedulerLost as error:
                self._failure = self._failure or (UNAVAILABLE, str(error))


def process_age() -> float:
    """Return the seconds since this process started."""
    started = psutil.Process().create_time()
    if not hasattr(time, "CLOCK_BOOTTIME"):
        return time.time() - started
    # On Linux, that counts from a time of boot which is rounded down to a whole second.
    return time.clock_gettime(time.CLOCK_BOOTTIME) - (started - psutil.boot_time())


def _job_id(name: str | None, timeout: float) -> str:
    """Return a string that the ranks of this job share, and that tells it from other jobs."""
    if not has_store():
        if name is None:
            raise ValueError(
                "Ranks that have no process group find one another by the result's name, but it "
                "has none. Pass a name, or ranks=1 if this rank writes alone."
            )
        return f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
    key = f"dask-torch-data/job/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"

    def first_proposal() -> str:
        return job_store().compare_set(key, "", uuid.uuid4().hex).decode()

    try:  # on a thread, since the process that hosts the store may be frozen
        return DaemonExecutor(1, "job-id").submit(first_proposal).result(timeout)
    except (RuntimeError, TimeoutError) as error:
        raise DataUnavailableError(
            "Ranks find one another through the job's store, but it does not answer, so rank 0 or "
            "torchrun has probably failed. See its log."
        ) from error


class ClusterDestination(Destination):
    """Each chunk of the result is filled on ``torch-data.copies`` workers, by every rank."""

    _member: Membership  # from `join` on

    def __init__(
        self, layout: Layout, fill: Values | None, client: Client, name: str | None, overwrite: bool
    ) -> None:
        super().__init__(layout, fill)
        self._client, self._name, self._overwrite = client, name, overwrite
        self._endpoint, self._owner = Endpoint.of(client), uuid.uuid4().hex
        self._leads = self._has_warned = False
        self._buffers = BufferPool()
        self._futures: list[Future] = []

    def join(self, ranks: int) -> None:
        """Meet the other ranks, without waiting for them."""
        self._connections = self._endpoint.join(self._owner)
        self._member = Membership(self._connections.session, self._name, ranks, self.layout)
        sizes = self.layout.axis.sizes.tolist()
        chunks = f"{sum(sizes):,} rows in {len(sizes):,} chunks ({tokenize(sizes)[:8]})"
        like = chunks + " of a table" * bool(self.layout.table)
        self._member.ask("agree", terms={"like": like, **self._terms(self._overwrite, ranks)})
        self._leads = True  # so that every rank reports what follows in the same words
        if self._name is not None and not self._overwrite:
            refuse_if_taken(self._name, self._client)
        if (table := self.layout.table) and table.backend.cluster:
            self._require_same_cluster(table.backend.cluster)
        self._leads = False

    def begin(self, row: np.ndarray) -> None:
        super().begin(row)
        self._member.ask("agree", terms={"their values": describe(row)}, row=pickle.dumps(row))

    def put(self, block: Block) -> None:
        places, offsets = self.layout.by_chunk(block.numbers)

        def requests(routes: Routes) -> Requests:
            """Gather the rows once for all of their copies, by the workers that they go to."""
            free = self._buffers.empty(block.rows.shape, block.rows.dtype)
            pieces: dict[str, list[Piece]] = {}
            for workers, chunks in groupby(routes.workers, places).items():
                picked = np.concatenate([places[chunk] for chunk in chunks])
                stops = itertools.accumulate(len(places[chunk]) for chunk in chunks)
                rows, free = free[: len(picked)], free[len(picked) :]
                block.rows.take(picked, 0, rows, "clip")
                piece = list(zip(chunks, stops, strict=True)), offsets.take(picked), rows
                for worker in workers:
                    pieces.setdefault(worker, []).append(piece)
            return {worker: {"pieces": own} for worker, own in pieces.items()}

        if max(self._send("put", requests)) > _MOST_RELOADS and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "The result does not fit in the Dask workers' memory, and its chunks are read back "
                "from disk over and over, which is slow. Write the rows in order or with "
                "shuffle='block', or give the workers more memory.",
                stacklevel=1,
            )

    def check(self) -> None:
        self._member.check()

    def finish(self) -> Whole:
        with seceded():
            while not ((status := self._member.ask("finish"))["done"] or status["leads"]):
                pass  # the scheduler has waited a moment before it answered
            self.row = pickle.loads(status["row"]) if status["row"] else self._row_if_none_came()
            if status["done"]:
                return self._claim()
            self._leads = True
            self._compute(self._complete())
            whole = self._claim()
            self._member.ask("examine")
            if self._name is not None:
                put_name(self._name, whole, self._client, self._overwrite)
            self._member.end()
            return whole

    def close(self, error: BaseException | None) -> None:
        try:
            for future in self._futures if error else ():  # or its traceback would hold the rows
                future.release()
            if hasattr(self, "_member"):
                self._member.leave(error, is_everyones=self._leads)
        finally:
            self._buffers.clear()
            self._endpoint.leave(self._owner)

    def _require_same_cluster(self, link: ClusterLink) -> None:
        address = link.session.address  # a dataset that was pickled now holds it
        if link.endpoint.identity != self._endpoint.identity:
            raise ValueError(
                f"A result takes its index from its table, which is on the cluster at {address}, "
                f"but client= is for {self._endpoint.address}. Leave client= out."
            )

    def _subset(self) -> np.ndarray | None:
        if not (subsets := self._member.subsets()):
            return None
        bits = functools.reduce(np.bitwise_or, (np.frombuffer(one, np.uint8) for one in subsets))
        union = np.unpackbits(bits, count=self.layout.axis.length).view(bool)
        return None if union.all() else union

    def _missing(self, needed: Sequence[Needed]) -> Mapping[int, Missing]:
        def requests(routes: Routes) -> Requests:
            own: dict[str, dict[int, Needed]] = {}
            for chunk, holders in enumerate(routes.holders):
                for worker in holders:
                    own.setdefault(worker, {})[chunk] = needed[chunk]
            return {worker: {"needed": chunks} for worker, chunks in own.items()}

        answers = self._send("count", requests)
        return {chunk: Missing(*own) for answer in answers for chunk, own in answer.items()}

    def _compute(self, filler: np.ndarray | None) -> None:
        """Run one task for each chunk, on a worker that has its rows, and wait for its copies."""
        recipe, table = self._recipe(filler), self.layout.table and self.layout.table.backend
        pool = table.pool if isinstance(table, ClusterOnDemandBackend) else None
        self._member.submit(recipe.packed(), pool)
        labels = ["the result"] * len(recipe.keys)
        with contextlib.closing(PersistedBackend(recipe.keys, labels, self._endpoint)) as backend:
            try:
                backend.compute(Recipe({}, {}, recipe.outputs), lambda _: self.check())
                wait_for_copies(self._connections.session, recipe.keys)
            except DataUnavailableError:
                self._member.ask("examine")  # which knows the cause, if a worker was lost
                raise

    def _recipe(self, filler: np.ndarray | None) -> Recipe:
        name, take = self._member.write, ByValue(take_part)
        keys = self.layout.keys(name, self.row)
        row = pickle.dumps(self.row)
        graph: Graph = {key: Task(key, take, name, row, key[1], filler) for key in keys}
        label, read_index, column = ByValue(labelled), ByValue(index_of), self.layout.column
        if (table := self.layout.table and self.layout.table.backend) and table.cluster:
            for key, (chunk, start, stop) in zip(keys, self.layout.spans, strict=True):
                index, partition = (f"{name}-index", chunk), TaskRef(table.keys[chunk])
                graph[index] = Task(index, read_index, partition, table.fingerprints[chunk])
                part = Task(None, operator.getitem, TaskRef(index), slice(start, stop))
                graph[key] = Task(key, label, graph[key], part, column)
        elif self.layout.table:
            for key, own in zip(keys, self.layout.indexes(self.layout.spans), strict=True):
                graph[key] = Task(key, label, graph[key], own, column)
        return Recipe(graph, {}, [keys])

    def _claim(self) -> Whole:
        name = self._member.write
        with reaching(self._client):
            futures = client.claim(self._client, self.layout.keys(name, self.row))
        if futures is None:
            self._member.ask("examine")
            raise DataUnavailableError(
                "The result was lost as soon as it was whole, because the cluster was restarted. "
                "Write it again."
            )
        self._futures = futures
        return self.layout.collection(name, self.row, futures)

    def _send(self, step: str, requests: Callable[[Routes], Requests]) -> list[Any]:
        """Return each worker's answer, from a round during which no chunk changed its workers.

        A request that is repeated does no harm.
        """
        common = {"write": self._member.write, "row": pickle.dumps(self.row), "step": step}
        deadline = Deadline(self._member.timeout)
        while True:
            routes, failed = self._member.routes, None
            messages = {
                worker: {"service": "parts", **common, **own}
                for worker, own in requests(routes).items()
            }
            try:
                replies = self._exchange(messages)
            except ConnectionFailed as error:
                self._connections.close_idle((failed := error).worker)
            if self._member.ask("status")["version"] != routes.version:
                deadline.renew()
            elif failed is None:
                break
            elif not deadline.pause(self.check):
                raise self._worker_error(failed.worker, failed.cause) from failed
        for worker, (status, answer) in zip(messages, replies, strict=True):
            if status != "ok":
                raise self._worker_error(worker, answer)
        return [answer for _, answer in replies]

    def _exchange(self, messages: Requests) -> list[tuple[str, Any]]:
        def peer(worker: str) -> Peer:
            on_silence = functools.partial(self._on_silence, worker)
            connection = self._connections.wait(worker, opening[worker], on_silence)
            return Peer(worker, connection, [], lambda _: messages[worker], on_silence)

        with self._connections.borrowed(messages) as opening:
            return send_and_receive(list(map(peer, messages)), _reply_of)

    def _on_silence(self, worker: str, silence: float) -> None:
        if silence:
            self._member.ask("status")
            routes = self._member.routes
            if not any(worker in workers for workers in (*routes.holders, *routes.receivers)):
                raise ConnectionError("it has left the write")
        if silence >= self._member.timeout:
            raise self._worker_error(worker, f"it has not answered for {silence:g} s")

    @staticmethod
    def _worker_error(worker: str, cause: str) -> DataUnavailableError:
        return DataUnavailableError(
            f"The result was discarded, because the Dask worker at {worker} could not take its "
            f"rows: {cause}. Check that it is not frozen, and has memory to spare."
        )


def _reply_of(peer: Peer) -> tuple[str, Any]:
    status, answer = peer.connection.receive(peer.on_silence)
    if status == "missing":
        raise ConnectionError("the scheduler was too slow to pass on its answer")
    if status == "gone":
        raise ConnectionError(answer)
    return status, answer
