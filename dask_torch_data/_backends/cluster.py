"""Chunks on Dask workers: finding them, asking for rows, and trying again when they have moved."""

from __future__ import annotations

import contextlib
import pickle
import threading
import time
import uuid
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from distributed import KilledWorker

from dask_torch_data import _forking
from dask_torch_data._backends.base import ChunkBackend
from dask_torch_data._backends.exchange import RetryableError, exchange
from dask_torch_data._backends.locations import NOWHERE, ChunkLocations
from dask_torch_data._backends.request import ChunkRequest, divide, needed
from dask_torch_data._chunks.meta import ChunkMeta, identity
from dask_torch_data._chunks.sockets import TICK
from dask_torch_data._context import Cancelled, FetchContext
from dask_torch_data._errors import DataUnavailableError
from dask_torch_data._transport.connect import seceded
from dask_torch_data._transport.endpoint import Endpoint
from dask_torch_data._transport.pool import ConnectionPool
from dask_torch_data._transport.session import SchedulerLost, SchedulerSession

# A wait asks the scheduler twice a second, so a request must not grow with the data.
_LOCATED_AT_ONCE = 1000


class Forgotten(DataUnavailableError):
    """Data was gone before it could be held. For a name, an overwrite may have just replaced it."""


class ClusterBackend(ChunkBackend):
    """The read path that persisted and on-demand chunks share."""

    # Each process has its own of these: see `_arrive`.
    _connections: ConnectionPool | None
    _joining: threading.Lock
    _holder: str
    _is_child: bool
    _is_copy: bool
    _closed: bool

    _reloads = 0  # how often a read asks again for a chunk that the scheduler has forgotten
    _loads_ahead = False  # whether a chunk may have been loaded, and failed, before a read began

    def __init__(self, keys: list[Any], labels: list[str], endpoint: Endpoint) -> None:
        super().__init__(keys, labels)
        self.endpoint = endpoint
        self.locations = ChunkLocations(len(keys))
        self._arrive(as_child=False, as_copy=False)

    @property
    def connections(self) -> ConnectionPool:
        """The connection, on which this home's hold is in force."""
        if (connections := self._connections) and not connections.link.broken:
            return connections
        if self._closed:
            raise Cancelled
        with self._joining:
            if self._is_copy:
                self.endpoint, self._is_copy = self.endpoint.seen_from_here(), False
        try:
            connections = self.endpoint.join(self._holder)
            with self._joining:
                if (
                    connections is not self._connections and not self._is_child
                ):  # whose parent holds them
                    self._hold(connections.link)
                self._connections = connections
        finally:
            if self._closed:  # meanwhile, so there was not yet anything to free
                self.close()
        return connections

    @property
    def is_same_host(self) -> bool:
        return self.endpoint.reachability.any_near

    def require(self, keys: list[Any]) -> None:
        """Hold tasks that the cluster should have already, or raise `Forgotten`."""
        link = self.connections.link
        if unknown := link.call("hold", session=link.session, holder=self._holder, keys=keys):
            key = keys[unknown[0]]
            label = self.labels[self.keys.index(key) if key in self.keys else 0]
            raise Forgotten(
                f"The data of {label} needs {key!r}, which the "
                f"scheduler at {link.address} does not have. The cluster was restarted, scattered "
                "data died with its worker, or the data is on another cluster. Publish or persist "
                "it again, or pass the client of its cluster."
            )

    def fetch(self, requests: Sequence[ChunkRequest], context: FetchContext) -> None:
        chunks = needed(requests)
        if not len(chunks):
            divide(requests, self.locations.worker_of)
            return
        try:
            self.connections.link.keep_awake_during(context.counters)
            with self._reserved(chunks, context) as renew:
                self._fetch_with_retries(requests, chunks, context, renew)
        except SchedulerLost:
            context.timed_out = True
            raise

    def locate(
        self,
        chunks: np.ndarray,
        context: FetchContext,
        since: float | None = None,
        each_round: Callable[[], None] = lambda: None,
    ) -> tuple[np.ndarray, float | None]:
        """Wait until ``chunks`` are in memory. Return each one's holder, and the last progress."""
        worker_of = np.full(len(self.keys), NOWHERE, np.int32)
        absent, others = chunks, np.setdiff1d(self._worth_locating(), chunks)
        progress = since or time.monotonic()
        reloads, retried = self._reloads, set()
        wait = 0.02  # only briefly, until a Dask task has given up its thread
        with contextlib.ExitStack() as stack:
            while True:
                context.check()
                awaited, later = absent[:_LOCATED_AT_ONCE], absent[_LOCATED_AT_ONCE:]
                asked, others = np.concatenate([awaited, others]), others[:0]
                keys = [self.keys[chunk] for chunk in asked.tolist()]
                left = max(progress + context.timeout - time.monotonic(), 2 * TICK)
                reply = self.connections.link.call(
                    "locate", keys=keys, needed=len(awaited), wait=wait, within=left + TICK
                )
                if "failure" in reply:
                    number, cause, pickled = reply["failure"]
                    if cause and self._loads_ahead and keys[number] not in retried:
                        # Its file may have been repaired since that load began.
                        retried.add(keys[number])
                        self.connections.link.call("retry", keys=[keys[number]])
                    elif cause or (reloads := reloads - 1) < 0:
                        raise self._lost(awaited[number], cause, pickled)
                    each_round()
                    continue
                worker_of[asked] = self.locations.update(asked, reply["workers"])[asked]
                missing = len(absent)
                absent = np.concatenate([later, awaited[worker_of[awaited] == NOWHERE]])
                if not len(absent):
                    return worker_of, since and progress
                if reply["advancing"] or len(absent) < missing:
                    progress = time.monotonic()
                elif time.monotonic() - progress > context.timeout:
                    raise self._stuck(context, absent[0])
                wait = TICK
                each_round()
                stack.enter_context(seceded())

    def expect(self, metas: list[ChunkMeta]) -> None:
        super().expect(metas)
        self.fingerprints = [summary["fingerprint"] for summary in metas]
        self.names = np.array(list(map(identity, self.keys, metas)), np.int64)

    def close(self) -> None:
        self._closed, self._connections = True, None
        self.endpoint.leave(self._holder)

    def after_fork(self) -> None:
        self._arrive(as_child=True, as_copy=False)

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_is_child": _forking.spawning()}
        for name in ("_holder", "_joining", "_connections"):
            del state[name]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._arrive(as_child=self._is_child, as_copy=not self._is_child)

    @abstractmethod
    def _hold(self, link: SchedulerSession) -> None:
        """Keep what this home needs alive during a session."""

    @abstractmethod
    def _reserved(
        self, chunks: np.ndarray, context: FetchContext
    ) -> contextlib.AbstractContextManager[Callable[[], None]]:
        """Make sure that ``chunks`` are wanted in memory, with a function that renews that."""

    @abstractmethod
    def _worth_locating(self) -> np.ndarray:
        """Return chunks to ask about while the scheduler is being asked anyway."""

    def _noted(
        self,
        pool: str | None,
        keys: list[Any],
        chunks: Sequence[int],
        describe: Callable[[Sequence[int]], list[ChunkMeta]],
    ) -> list[ChunkMeta]:
        """Return the summaries that the chunks' first reader left on the scheduler."""
        link = self.connections.link
        notes = list(link.call("notes", pool=pool, keys=keys, notes=[None] * len(keys)))
        if lacking := [number for number, note in enumerate(notes) if note is None]:
            metas = describe([chunks[number] for number in lacking])
            for number, summary in zip(lacking, metas, strict=True):
                notes[number] = pickle.dumps(summary)
            notes = link.call("notes", pool=pool, keys=keys, notes=notes)
        return list(map(pickle.loads, notes))

    def _arrive(self, *, as_child: bool, as_copy: bool) -> None:
        self._is_child, self._is_copy, self._closed = as_child, as_copy, False
        self._holder = f"torch-data-{uuid.uuid4().hex}"
        self._joining = threading.Lock()
        self._connections = None
        _forking.watch(self)

    def _fetch_with_retries(
        self,
        requests: Sequence[ChunkRequest],
        chunks: np.ndarray,
        context: FetchContext,
        renew: Callable[[], None],
    ) -> None:
        since = None  # when there last was progress, once there has been a setback
        while True:
            worker_of = self.locations.worker_of.copy()
            if (worker_of[chunks] == NOWHERE).any():
                worker_of, since = self.locate(chunks, context, since, renew)
            try:
                return exchange(self, divide(requests, worker_of), context)
            except RetryableError as error:
                context.check()
                self.locations.forget(error.worker)
                if error.silence:  # a host that has vanished never closes its idle connections
                    self.connections.forget(error.worker)
                since = since or time.monotonic() - error.silence
                if (waited := time.monotonic() - since) >= context.timeout:
                    raise self._gave_up(context, error.worker, error.cause) from None
                context.counters.add(retries=1)
                time.sleep(min(max(waited - error.silence, 0) / 4, TICK))

    def _lost(self, chunk: int, cause: str, pickled: bytes | None) -> Exception:
        if not cause:
            return DataUnavailableError(
                f"{self.title(chunk)} is lost, and the scheduler has no recipe for it: it was "
                "scattered to a worker that died, the cluster was restarted, or every holder of "
                "it has closed. Publish the data again, from files if it must outlive a worker."
            )
        raised = None
        with contextlib.suppress(Exception):
            raised = pickle.loads(pickled or b"")
        error = self.failed(chunk, cause)
        if isinstance(raised, KilledWorker):
            error = DataUnavailableError(
                f"{self.title(chunk)} cannot be computed: too many workers died while working on "
                "it. Give them more memory or use smaller chunks; if they die for other reasons, "
                "raise distributed.scheduler.allowed-failures. Then publish and open it again."
            )
        error.__cause__ = raised
        return error

    def _gave_up(self, context: FetchContext, worker: str, cause: str) -> Exception:
        context.timed_out = True
        return DataUnavailableError(
            f"No rows of {' or '.join(dict.fromkeys(self.labels))} came from the Dask worker at "
            f"{worker} for {context.timeout:g} s: {cause}. Restart that worker, so that its chunks "
            "are computed again, or raise torch-data.timeout."
        )

    def _stuck(self, context: FetchContext, chunk: int) -> Exception:
        context.timed_out = True
        return DataUnavailableError(
            f"{self.title(chunk)} is not in memory, and no worker has worked towards it for "
            f"{context.timeout:g} s. Check that the cluster has running workers with memory to "
            "spare, or raise torch-data.timeout."
        )
