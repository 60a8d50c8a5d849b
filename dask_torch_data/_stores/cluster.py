"""Chunks on Dask workers: finding them, asking for rows, and trying again when they have moved."""

from __future__ import annotations

import contextlib
import pickle
import random
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import dask
import numpy as np
from distributed import KilledWorker

from dask_torch_data._cluster.client import report_no_workers, seceded
from dask_torch_data._cluster.connections import (
    ConnectionFailed,
    ConnectionPool,
    ProxyConnection,
    RetryableError,
)
from dask_torch_data._cluster.endpoint import Endpoint, Owner
from dask_torch_data._cluster.session import CutOff, SchedulerLost, SchedulerSession
from dask_torch_data._context import FetchContext
from dask_torch_data._errors import DataUnavailableError, without_secrets
from dask_torch_data._process import Deadline
from dask_torch_data._shipped.chunks.meta import ChunkMeta, chunk_id
from dask_torch_data._shipped.chunks.sockets import TICK, OnSilence
from dask_torch_data._shipped.chunks.trouble import passing_cause
from dask_torch_data._stores.base import (
    ChunkBackend,
    ChunkRequest,
    MetaRequest,
    StoreTimedOut,
    WorkerRequest,
    divide,
    needed,
)
from dask_torch_data._stores.exchange import Peer, exchange

NOWHERE = -1

_SUSPECT_SECONDS = 60.0
_chance = random.SystemRandom()  # spreads readers over the copies, and leaves users' seeds alone

T = TypeVar("T")

# A wait asks the scheduler twice a second, so a request must not grow with the data.
_LOCATED_AT_ONCE = 1000
_SUSPICIOUS_SILENCE = 2.0  # seconds after which another worker's copy is preferred


class ChunkLocations:
    """``worker_of[chunk]`` is a position in ``workers``, or `NOWHERE`."""

    def __init__(self, chunks: int) -> None:
        self.worker_of = np.full(chunks, NOWHERE, np.int32)
        self.workers: list[str] = []
        self._numbers: dict[str, int] = {}
        self._suspects: dict[str, float] = {}

    def update(self, chunks: np.ndarray, copies: Sequence[Sequence[str]]) -> np.ndarray:
        """Choose among each chunk's copies, and return a `worker_of` that no thread will change."""
        worker_of = self.worker_of.copy()
        worker_of[chunks] = self.worker_of[chunks] = list(map(self._choose, copies))
        return worker_of

    def forget(self, worker: str) -> None:
        self.worker_of[self.worker_of == self.number(worker)] = NOWHERE

    def suspect(self, worker: str) -> None:
        """Prefer other copies for a while."""
        self._suspects[worker] = time.time() + _SUSPECT_SECONDS

    def has_other(self, worker: str, copies: Sequence[str]) -> bool:
        return any(other != worker and self._trusted(other) for other in copies)

    def _choose(self, copies: Sequence[str]) -> int:
        if len(copies) < 2:
            return self.number(copies[0]) if copies else NOWHERE
        trusted = list(filter(self._trusted, copies))
        if not trusted:
            return self.number(min(copies, key=self._suspects.__getitem__))
        return self.number(_chance.choice(trusted))

    def _trusted(self, worker: str) -> bool:
        return self._suspects.get(worker, 0.0) < time.time()

    def number(self, worker: str) -> int:
        if worker not in self._numbers:
            self.workers.append(worker)  # twice in a race, which does no harm
            self._numbers[worker] = self.workers.index(worker)
        return self._numbers[worker]


class Losses:
    """The workers that one fetch has lost while they may have been running a user's function."""

    def __init__(self, requests: Sequence[ChunkRequest]) -> None:
        self._requests = requests
        self._workers: set[str] = set()
        self._by_chunk: Counter[int] = Counter()

    def add(self, worker: str, has_chunk: np.ndarray) -> bool:
        """Note that a worker did not deliver, and tell whether that is a new loss."""
        requests = [request for request in self._requests if request.runs_user_code]
        if not requests or worker in self._workers:
            return False
        self._workers.add(worker)
        chunks = needed(requests)
        self._by_chunk.update(chunks[has_chunk[chunks]].tolist())
        return True

    def to_blame(self) -> int | None:
        """Return a chunk that has been on more lost workers than Dask allows a task to be."""
        allowed = dask.config.get("distributed.scheduler.allowed-failures")
        return next((chunk for chunk, lost in self._by_chunk.items() if lost > allowed), None)


class DataGone(DataUnavailableError):
    """Data was gone before it could be held. For a name, an overwrite may have just replaced it."""


class _IndexRequest(MetaRequest):
    operation = "index"


class ClusterBackend(ChunkBackend):
    """The read path that persisted and on-demand chunks share."""

    _reloads = 0  # how often a read asks again for a chunk that the scheduler has forgotten
    _loads_ahead = False  # whether a chunk may have been loaded, and failed, before a read began

    def __init__(self, keys: list[Any], labels: list[str], endpoint: Endpoint) -> None:
        super().__init__(keys, labels)
        self.locations = ChunkLocations(len(keys))
        self._owner = Owner(endpoint)

    @property
    def endpoint(self) -> Endpoint:
        return self._owner.endpoint

    @property
    def connections(self) -> ConnectionPool:
        return self._owner.connect(self._hold)

    @property
    def holder(self) -> str:
        """The name under which the scheduler knows that these chunks are still in use."""
        return self._owner.holder

    @property
    def is_same_host(self) -> bool:
        return self.endpoint.reachability.any_on_same_host

    def require(self, keys: list[Any]) -> None:
        """Hold tasks that the cluster should have already, or raise `DataGone`."""
        session, keys = self.connections.session, sorted(keys, key=repr)  # as all readers do
        if unknown := session.call("hold", session=session.id, owner=self._owner.name, keys=keys):
            key = unknown[0]
            label = self.labels[self.keys.index(key) if key in self.keys else 0]
            raise DataGone(
                f"The data of {label} needs {key!r}, which the "
                f"scheduler at {session.address} does not have. The cluster was restarted, "
                "scattered data died with its worker, or the data is on another cluster. Publish "
                "or persist it again, or pass the client of its cluster."
            )

    def fetch(self, requests: Sequence[ChunkRequest], context: FetchContext) -> None:
        chunks = needed(requests)
        if not len(chunks):
            divide(requests, self.locations.worker_of)
            return
        try:
            session = self._patiently(context, lambda: self.connections).session
            context.counters.scheduler = session.address  # a copy may have found another
            with self._reserved(chunks, context) as renew:
                self._fetch_with_retries(requests, chunks, context, renew)
        except (SchedulerLost, StoreTimedOut):
            context.timed_out = True
            raise

    def _patiently(self, context: FetchContext, ask: Callable[[], T]) -> T:
        """Return what ``ask`` gets from the scheduler, as soon as that can be reached again."""
        deadline = Deadline(context.timeout)
        while True:
            try:
                return ask()
            except CutOff:
                if not deadline.pause(context.check):
                    raise
                context.counters.add(retries=1)

    def _call(self, context: FetchContext, method: str, **arguments: Any) -> Any:
        return self._patiently(context, lambda: self.connections.session.call(method, **arguments))

    def _fetch_with_retries(
        self,
        requests: Sequence[ChunkRequest],
        chunks: np.ndarray,
        context: FetchContext,
        renew: Callable[[], None],
    ) -> None:
        deadline = None  # until an attempt has failed
        losses, began = Losses(requests), time.monotonic()
        while True:
            worker_of = self.locations.worker_of.copy()
            if (worker_of[chunks] == NOWHERE).any():
                worker_of = self.locate(chunks, context, deadline, renew)
            stage = "loading" if self._loads_ahead and deadline is None else "recovering"
            context.counters.add(**{stage: time.monotonic() - began})
            began = time.monotonic()
            try:
                return self._fetch_once(divide(requests, worker_of), context)
            except RetryableError as error:
                self.locations.forget(error.worker)
                if failed := isinstance(error, ConnectionFailed):
                    self.locations.suspect(error.worker)
                if losses.add(error.worker, worker_of == self.locations.number(error.worker)):
                    deadline = None  # the time since the last loss went into the function
                    if failed and (chunk := losses.to_blame()) is not None:
                        raise self._crash_error(context, chunk) from None
                if (failed or error.silence) and (pool := self._owner.connections):
                    pool.close_idle(error.worker)  # a host that has vanished never closes them
                if deadline is None:
                    deadline = Deadline(context.timeout)
                    deadline.renew(ago=error.silence)
                if not deadline.pause(context.check, TICK):
                    raise self._timeout_error(context, error.worker, error.cause) from None
                context.counters.add(retries=1)

    def _fetch_once(self, divided: dict[int, list[WorkerRequest]], context: FetchContext) -> None:
        pool, peers = self._patiently(context, lambda: self.connections), []
        parts_of = {self.locations.workers[number]: parts for number, parts in divided.items()}
        began = time.monotonic()
        with pool.borrowed(parts_of) as opening:
            for worker, parts in parts_of.items():
                on_silence = self._watch(worker, parts, context)
                connection = pool.wait(worker, opening[worker], on_silence)
                peers.append(Peer(worker, connection, parts, on_silence))
            in_functions = exchange(self, peers, context)
        is_relayed = any(isinstance(peer.connection, ProxyConnection) for peer in peers)
        rest = {"scheduler" if is_relayed else "fetching": time.monotonic() - began - in_functions}
        context.counters.add(map_rows=in_functions, **rest)

    def _watch(self, worker: str, parts: list[WorkerRequest], context: FetchContext) -> OnSilence:
        """Return a callback that, while a worker is silent, looks for another with its chunks."""
        last_heard = 0.0

        def on_silence(silence: float) -> None:
            nonlocal last_heard
            context.check()
            if not silence:
                return
            if silence <= TICK:
                last_heard = time.monotonic() - silence
            silence = time.monotonic() - last_heard  # with the time spent on the scheduler
            if silence >= context.timeout:
                raise RetryableError(worker, "it does not answer, and may be frozen", silence)
            keys = [self.keys[chunk] for part in parts for chunk in part.chunks.tolist()]
            try:
                session = self.connections.session
                copies = session.workers_with(keys, min(silence, context.timeout - silence))
            except SchedulerLost:
                return  # the worker may answer yet
            if any(worker not in workers for workers in copies):
                raise RetryableError(worker, "it has left the cluster", silence)
            suspicious = silence >= min(_SUSPICIOUS_SILENCE, context.timeout / 4)
            if suspicious and all(self.locations.has_other(worker, others) for others in copies):
                self.locations.suspect(worker)
                raise RetryableError(worker, "it does not answer", silence)

        return on_silence

    def message(
        self, parts: list[WorkerRequest], context: FetchContext, with_specs: bool = False
    ) -> Any:
        # A worker remembers a chunk with a fingerprint by its id, so it seldom needs the spec.
        specs = {}
        if with_specs or self.fingerprints[parts[0].chunks[0]] is None:
            specs = {
                int(self.ids[i]): (self.keys[i], self.schemas[i], self.fingerprints[i])
                for part in parts
                for i in part.chunks.tolist()
            }
        return super().message(parts, context, with_specs), specs

    def locate(
        self,
        chunks: np.ndarray,
        context: FetchContext,
        deadline: Deadline | None = None,
        each_round: Callable[[], None] = lambda: None,
    ) -> np.ndarray:
        """Wait until ``chunks`` are in memory, and return each one's worker."""
        worker_of = np.full(len(self.keys), NOWHERE, np.int32)
        absent, others = chunks, np.setdiff1d(self._worth_locating(), chunks)
        deadline = deadline or Deadline(context.timeout)
        # A load that fails again and again is work, but no progress. So it has its own deadline.
        trouble, least_to_do = Deadline(context.timeout), (len(chunks) + 1, 0)
        reloads, retried = self._reloads, set()
        wait = 0.02  # brief at first: a reader in a Dask task must free its thread, below
        with contextlib.ExitStack() as stack:
            while True:
                context.check()
                awaited, later = absent[:_LOCATED_AT_ONCE], absent[_LOCATED_AT_ONCE:]
                asked, others = np.concatenate([awaited, others]), others[:0]
                keys = [self.keys[chunk] for chunk in asked.tolist()]
                within = max(deadline.left, 2 * TICK) + TICK
                reply = self._call(
                    context, "locate", keys=keys, needed=len(awaited), wait=wait, within=within
                )
                if "failure" in reply:
                    number, cause, pickled = reply["failure"]
                    raised, keys = _unpickled(pickled), keys[: len(awaited)]
                    if passing_cause(raised or Exception(cause)):
                        to_do = len(absent), self._call(context, "unfinished", keys=keys)
                        if to_do < least_to_do:
                            least_to_do = to_do
                            trouble.renew()
                        if not trouble.pause(context.check):
                            error = self.trouble_error(awaited[number], cause, context.timeout)
                            raise error from raised
                        self._call(context, "retry", keys=keys)
                        context.counters.add(retries=1)
                        deadline.renew()
                    elif cause and self._loads_ahead and keys[number] not in retried:
                        # Its file may have been repaired since that load began.
                        retried.add(keys[number])
                        self._call(context, "retry", keys=[keys[number]])
                        context.counters.add(chunk_loads=1)
                    elif cause or (reloads := reloads - 1) < 0:
                        raise self._lost_error(awaited[number], cause, raised) from raised
                    each_round()
                    continue
                worker_of[asked] = self.locations.update(asked, reply["workers"])[asked]
                missing = len(absent)
                absent = np.concatenate([later, awaited[worker_of[awaited] == NOWHERE]])
                if not len(absent):
                    return worker_of
                if reply["advancing"] or len(absent) < missing:
                    deadline.renew()
                elif deadline.expired:
                    raise self._stalled_error(context, absent[0])
                if not reply["has_workers"]:
                    report_no_workers(self.endpoint.address)
                wait = TICK
                each_round()
                stack.enter_context(seceded())

    def index_of(self, chunk: int) -> Any:
        request = _IndexRequest(np.array([chunk], np.intp))
        self.fetch([request], FetchContext())
        return request.metas[chunk]

    def expect(self, metas: list[ChunkMeta]) -> None:
        super().expect(metas)
        self.fingerprints = [meta["fingerprint"] for meta in metas]
        self.ids = self._ids(metas)

    def _ids(self, metas: list[ChunkMeta]) -> np.ndarray:
        return np.array(list(map(chunk_id, self.keys, metas)), np.int64)

    def close(self) -> None:
        self._owner.close()

    @abstractmethod
    def _hold(self, session: SchedulerSession) -> None:
        """Keep what this backend needs alive during a session."""

    @abstractmethod
    def _reserved(
        self, chunks: np.ndarray, context: FetchContext
    ) -> contextlib.AbstractContextManager[Callable[[], None]]:
        """Make sure that ``chunks`` are wanted in memory, with a function that renews that."""

    @abstractmethod
    def _worth_locating(self) -> np.ndarray:
        """Return chunks to ask about while the scheduler is being asked anyway."""

    def _shared_metas(
        self,
        pool: str | None,
        keys: list[Any],
        chunks: Sequence[int],
        describe: Callable[[Sequence[int]], list[ChunkMeta]],
    ) -> list[ChunkMeta]:
        """Return what the chunks' first reader left on the scheduler, or be that reader."""
        session = self.connections.session
        pickled = list(session.call("metas", pool=pool, keys=keys, metas=[None] * len(keys)))
        if lacking := [number for number, meta in enumerate(pickled) if meta is None]:
            metas = describe([chunks[number] for number in lacking])
            for number, meta in zip(lacking, metas, strict=True):
                pickled[number] = pickle.dumps(meta)
            pickled = session.call("metas", pool=pool, keys=keys, metas=pickled)
        return list(map(pickle.loads, pickled))

    def _lost_error(self, chunk: int, cause: str, raised: BaseException | None) -> Exception:
        if not cause:
            return DataUnavailableError(
                f"{self.title(chunk)} is lost, and the scheduler has no recipe for it: it was "
                "scattered to a worker that died, the cluster was restarted, or every dataset that "
                "held it has closed. Publish the data again, from files if it must outlive a "
                "worker."
            )
        if isinstance(raised, KilledWorker):
            return DataUnavailableError(
                f"{self.title(chunk)} cannot be computed: too many workers died while working on "
                "it. Give them more memory or use smaller chunks; if they die for other reasons, "
                "raise distributed.scheduler.allowed-failures. Then publish and open it again."
            )
        return self.failed_error(chunk, cause)

    def _timeout_error(self, context: FetchContext, worker: str, cause: str) -> Exception:
        context.timed_out = True
        return DataUnavailableError(
            f"No rows of {' or '.join(dict.fromkeys(self.labels))} came from the Dask worker at "
            f"{worker} for {context.timeout:g} s: {cause}. Restart that worker, so that its chunks "
            "are computed again, or raise torch-data.timeout."
        )

    def _crash_error(self, context: FetchContext, chunk: int) -> Exception:
        context.timed_out = True  # or the read would try again, at the cost of more workers
        return DataUnavailableError(
            f"{self.title(chunk)} cannot be read: too many workers died while the function of "
            "map_rows ran on its rows. Check that the function does not crash or run out of "
            "memory. If they die for other reasons, raise distributed.scheduler.allowed-failures."
        )

    def _stalled_error(self, context: FetchContext, chunk: int) -> Exception:
        context.timed_out = True
        return DataUnavailableError(
            f"{self.title(chunk)} is not in memory, and no worker has worked towards it for "
            f"{context.timeout:g} s. Check that the cluster has running workers with memory to "
            "spare, or raise torch-data.timeout."
        )


def _unpickled(error: bytes | None) -> BaseException | None:
    """Return a task's error, if this process has its class."""
    with contextlib.suppress(Exception):
        return without_secrets(pickle.loads(error or b""))
    return None
