"""Chunks on Dask workers: finding them, asking for rows, and trying again when they have moved."""

from __future__ import annotations

import contextlib
import functools
import pickle
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import dask
import numpy as np
from distributed import KilledWorker

from dask_torch_data._cluster.client import report_no_workers, seceded
from dask_torch_data._cluster.connections import (
    ConnectionFailed,
    ProxyConnection,
    RetryableError,
)
from dask_torch_data._cluster.endpoint import ClusterLink
from dask_torch_data._cluster.session import CutOff, SchedulerLost
from dask_torch_data._context import FetchContext
from dask_torch_data._errors import DataUnavailableError, without_secrets
from dask_torch_data._process import Deadline
from dask_torch_data._shipped.chunks.sockets import TICK, OnSilence
from dask_torch_data._shipped.chunks.trouble import passing_cause
from dask_torch_data._stores.base import (
    ChunkBackend,
    ChunkRequest,
    StoreTimedOut,
    WorkerRequest,
    divide,
    needed,
)
from dask_torch_data._stores.exchange import Peer, exchange

T = TypeVar("T")

NOWHERE = -1

_LOCATED_AT_ONCE = 1000  # a wait asks twice a second, so a request must not grow with the data
_RELOADS = 20  # of on-demand chunks, whose lease ends if it is late or its connection breaks
_SUSPICIOUS_SILENCE = 2.0  # seconds after which another worker's copy is preferred
_SUSPECT_SECONDS = 60.0

_chance = random.SystemRandom()  # spreads readers over the copies, and leaves users' seeds alone


class ChunkLocations:
    """``worker_of[chunk]`` is a position in ``workers``, or `NOWHERE`."""

    def __init__(self, chunks: int) -> None:
        self.worker_of = np.full(chunks, NOWHERE, np.int32)
        self.workers: list[str] = []
        self._numbers: dict[str, int] = {}
        self._suspects: dict[str, float] = {}

    def update(self, chunks: np.ndarray, copies: Sequence[Sequence[str]]) -> list[int]:
        """Choose among each chunk's copies, and return the choices."""
        self.worker_of[chunks] = chosen = list(map(self._choose, copies))
        return chosen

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


class ClusterFetch:
    """One fetch from Dask workers, or one wait for chunks, with all of its retries.

    Parameters
    ----------
    lease : callable, optional
        For on-demand chunks. Takes or renews their lease, and returns the loads that this starts.
    """

    def __init__(
        self,
        backend: ChunkBackend,
        link: ClusterLink,
        locations: ChunkLocations,
        context: FetchContext,
        lease: Callable[[], int] | None = None,
    ) -> None:
        self._backend, self._link, self._locations = backend, link, locations
        self._context, self._lease = context, lease

    def run(self, requests: Sequence[ChunkRequest]) -> None:
        """Complete every request, or raise."""
        chunks = needed(requests)
        if not len(chunks):
            divide(requests, self._locations.worker_of)
            return
        try:
            session = self._patiently(self._link.connect).session
            self._context.counters.scheduler = session.address  # a copy may have found another
            if self._lease:
                self._renew_lease()
                self._locations.worker_of[chunks] = NOWHERE  # they may have been loaded anew
            self._fetch_with_retries(requests, chunks)
        except (SchedulerLost, StoreTimedOut):
            self._context.timed_out = True
            raise

    def _fetch_with_retries(self, requests: Sequence[ChunkRequest], chunks: np.ndarray) -> None:
        context, locations = self._context, self._locations
        deadline = None  # until an attempt has failed
        losses, began = Losses(requests), time.monotonic()
        while True:
            worker_of = locations.worker_of.copy()
            if (worker_of[chunks] == NOWHERE).any():
                worker_of = self.locate(chunks, self._renew_lease, deadline)
            stage = "loading" if self._lease and deadline is None else "recovering"
            context.counters.add(**{stage: time.monotonic() - began})
            began = time.monotonic()
            try:
                return self._fetch_once(divide(requests, worker_of))
            except RetryableError as error:
                locations.forget(error.worker)
                if failed := isinstance(error, ConnectionFailed):
                    locations.suspect(error.worker)
                if losses.add(error.worker, worker_of == locations.number(error.worker)):
                    deadline = None  # the time since the last loss went into the function
                    if failed and (chunk := losses.to_blame()) is not None:
                        raise self._crash_error(chunk) from None
                if (failed or error.silence) and (pool := self._link.connections):
                    pool.close_idle(error.worker)  # a host that has vanished never closes them
                if deadline is None:
                    deadline = Deadline(context.timeout)
                    deadline.renew(ago=error.silence)
                if not deadline.pause(context.check, TICK):
                    raise self._timeout_error(error.worker, error.cause) from None
                context.counters.add(retries=1)

    def _fetch_once(self, divided: dict[int, list[WorkerRequest]]) -> None:
        pool, peers = self._patiently(self._link.connect), []
        parts_of = {self._locations.workers[number]: parts for number, parts in divided.items()}
        began = time.monotonic()
        with pool.borrowed(parts_of) as opening:
            for worker, parts in parts_of.items():
                on_silence = self._watch(worker, parts)
                connection = pool.wait(worker, opening[worker], on_silence)
                message = functools.partial(self._message, parts)
                peers.append(Peer(worker, connection, parts, message, on_silence))
            in_functions = exchange(self._backend, peers, self._context)
        is_relayed = any(isinstance(peer.connection, ProxyConnection) for peer in peers)
        rest = {"scheduler" if is_relayed else "fetching": time.monotonic() - began - in_functions}
        self._context.counters.add(map_rows=in_functions, **rest)

    def _message(self, parts: list[WorkerRequest], with_specs: bool) -> object:
        backend, specs = self._backend, {}
        # A worker remembers a chunk with a fingerprint by its id, so it seldom needs the spec.
        if with_specs or backend.fingerprints[parts[0].chunks[0]] is None:
            specs = {
                int(backend.ids[i]): (backend.keys[i], backend.schemas[i], backend.fingerprints[i])
                for part in parts
                for i in part.chunks.tolist()
            }
        operations = [
            request.message(backend.ids[chunks], counts, run, with_specs)
            for request, run, chunks, counts in parts
        ]
        return operations, specs

    def _watch(self, worker: str, parts: list[WorkerRequest]) -> OnSilence:
        """Return a callback that, while a worker is silent, looks for another with its chunks."""
        context, locations, last_heard = self._context, self._locations, 0.0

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
            keys = [self._backend.keys[chunk] for part in parts for chunk in part.chunks.tolist()]
            try:
                session = self._link.session
                copies = session.workers_with(keys, min(silence, context.timeout - silence))
            except SchedulerLost:
                return  # the worker may answer yet
            if any(worker not in workers for workers in copies):
                raise RetryableError(worker, "it has left the cluster", silence)
            suspicious = silence >= min(_SUSPICIOUS_SILENCE, context.timeout / 4)
            if suspicious and all(locations.has_other(worker, others) for others in copies):
                locations.suspect(worker)
                raise RetryableError(worker, "it does not answer", silence)

        return on_silence

    def locate(
        self,
        chunks: np.ndarray,
        each_round: Callable[[], None] = lambda: None,
        deadline: Deadline | None = None,
    ) -> np.ndarray:
        """Wait until ``chunks`` are in memory, and return each one's worker."""
        backend, context, locations = self._backend, self._context, self._locations
        worker_of = np.full(len(backend.keys), NOWHERE, np.int32)
        absent, others = chunks, chunks[:0]
        if not self._lease:  # these are worth asking about while the scheduler is asked anyway
            others = np.setdiff1d((locations.worker_of == NOWHERE).nonzero()[0], chunks)
        deadline = deadline or Deadline(context.timeout)
        # A load that fails again and again is work, but no progress. So it has its own deadline.
        trouble, least_to_do = Deadline(context.timeout), (len(chunks) + 1, 0)
        reloads, retried = _RELOADS if self._lease else 0, set()
        wait = 0.02  # brief at first: a reader in a Dask task must free its thread, below
        with contextlib.ExitStack() as stack:
            while True:
                context.check()
                awaited, later = absent[:_LOCATED_AT_ONCE], absent[_LOCATED_AT_ONCE:]
                asked, others = np.concatenate([awaited, others]), others[:0]
                keys = [backend.keys[chunk] for chunk in asked.tolist()]
                within = max(deadline.left, 2 * TICK) + TICK
                reply = self._call(
                    "locate", keys=keys, needed=len(awaited), wait=wait, within=within
                )
                if "failure" in reply:
                    number, cause, pickled = reply["failure"]
                    raised, keys = _unpickled(pickled), keys[: len(awaited)]
                    if passing_cause(raised or Exception(cause)):
                        to_do = len(absent), self._call("unfinished", keys=keys)
                        if to_do < least_to_do:
                            least_to_do = to_do
                            trouble.renew()
                        if not trouble.pause(context.check):
                            error = backend.trouble_error(awaited[number], cause, context.timeout)
                            raise error from raised
                        self._call("retry", keys=keys)
                        context.counters.add(retries=1)
                        deadline.renew()
                    elif cause and self._lease and keys[number] not in retried:
                        # That load may have begun before this read, and its file been repaired.
                        retried.add(keys[number])
                        self._call("retry", keys=[keys[number]])
                        context.counters.add(chunk_loads=1)
                    elif cause or (reloads := reloads - 1) < 0:
                        raise self._lost_error(awaited[number], cause, raised) from raised
                    each_round()
                    continue
                worker_of[asked] = locations.update(asked, reply["workers"])
                missing = len(absent)
                absent = np.concatenate([later, awaited[worker_of[awaited] == NOWHERE]])
                if not len(absent):
                    return worker_of
                if reply["advancing"] or len(absent) < missing:
                    deadline.renew()
                elif deadline.expired:
                    raise self._stalled_error(absent[0])
                if not reply["has_workers"]:
                    report_no_workers(self._link.endpoint.address)
                wait = TICK
                each_round()
                stack.enter_context(seceded())

    def _renew_lease(self) -> None:
        if self._lease:
            self._context.counters.add(chunk_loads=self._patiently(self._lease))

    def _call(self, method: str, **arguments: Any) -> Any:
        return self._patiently(lambda: self._link.session.call(method, **arguments))

    def _patiently(self, ask: Callable[[], T]) -> T:
        """Return what ``ask`` gets from the scheduler, as soon as that can be reached again."""
        deadline = Deadline(self._context.timeout)
        while True:
            try:
                return ask()
            except CutOff:
                if not deadline.pause(self._context.check):
                    raise
                self._context.counters.add(retries=1)

    def _lost_error(self, chunk: int, cause: str, raised: BaseException | None) -> Exception:
        title = self._backend.title(chunk)
        if not cause:
            return DataUnavailableError(
                f"{title} is lost, and the scheduler has no recipe for it: it was scattered to a "
                "worker that died, the cluster was restarted, or every dataset that held it has "
                "closed. Publish the data again, from files if it must outlive a worker."
            )
        if isinstance(raised, KilledWorker):
            return DataUnavailableError(
                f"{title} cannot be computed: too many workers died while working on it. Give them "
                "more memory or use smaller chunks; if they die for other reasons, raise "
                "distributed.scheduler.allowed-failures. Then publish and open it again."
            )
        return self._backend.failed_error(chunk, cause)

    def _timeout_error(self, worker: str, cause: str) -> Exception:
        self._context.timed_out = True
        return DataUnavailableError(
            f"No rows of {' or '.join(dict.fromkeys(self._backend.labels))} came from the Dask "
            f"worker at {worker} for {self._context.timeout:g} s: {cause}. Restart that worker, so "
            "that its chunks are computed again, or raise torch-data.timeout."
        )

    def _crash_error(self, chunk: int) -> Exception:
        self._context.timed_out = True  # or the read would try again, at the cost of more workers
        return DataUnavailableError(
            f"{self._backend.title(chunk)} cannot be read: too many workers died while the "
            "function of map_rows ran on its rows. Check that the function does not crash or run "
            "out of memory. If they die for other reasons, raise "
            "distributed.scheduler.allowed-failures."
        )

    def _stalled_error(self, chunk: int) -> Exception:
        self._context.timed_out = True
        return DataUnavailableError(
            f"{self._backend.title(chunk)} is not in memory, and no worker has worked towards it "
            f"for {self._context.timeout:g} s. Check that the cluster has running workers with "
            "memory to spare, or raise torch-data.timeout."
        )


def _unpickled(error: bytes | None) -> BaseException | None:
    """Return a task's error, if this process has its class."""
    with contextlib.suppress(Exception):
        return without_secrets(pickle.loads(error or b""))
    return None
