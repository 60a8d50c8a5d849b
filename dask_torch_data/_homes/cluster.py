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
from dask_torch_data._cluster.connect import seceded
from dask_torch_data._cluster.endpoint import Endpoint
from dask_torch_data._cluster.link import Link, SchedulerLost
from dask_torch_data._cluster.routes import Routes
from dask_torch_data._errand import CalledOff, Errand
from dask_torch_data._errors import DataUnavailableError
from dask_torch_data._homes.exchange import Setback, exchange
from dask_torch_data._homes.gather import Gather, divide, needed
from dask_torch_data._homes.home import Home
from dask_torch_data._homes.placement import NOWHERE, Placement
from dask_torch_data._remote.summary import Summary, identity
from dask_torch_data._remote.wire import TICK

# A wait asks the scheduler twice a second, so a request must not grow with the data.
_LOCATED_AT_ONCE = 1000


class Forgotten(DataUnavailableError):
    """Data was gone before it could be held. For a name, an overwrite may have just replaced it."""


class OnCluster(Home):
    """The read path that persisted and on-demand chunks share."""

    # Each process has its own of these: see `_arrive`.
    _routes: Routes | None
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
        self.placement = Placement(len(keys))
        self._arrive(as_child=False, as_copy=False)

    @property
    def routes(self) -> Routes:
        """The connection, on which this home's hold is in force."""
        if (routes := self._routes) and not routes.link.broken:
            return routes
        if self._closed:
            raise CalledOff
        with self._joining:
            if self._is_copy:
                self.endpoint, self._is_copy = self.endpoint.seen_from_here(), False
        try:
            routes = self.endpoint.join(self._holder)
            with self._joining:
                if routes is not self._routes and not self._is_child:  # whose parent holds them
                    self._hold(routes.link)
                self._routes = routes
        finally:
            if self._closed:  # meanwhile, so there was not yet anything to free
                self.close()
        return routes

    @property
    def is_near(self) -> bool:
        return self.endpoint.atlas.any_near

    def require(self, keys: list[Any]) -> None:
        """Hold tasks that the cluster should have already, or raise `Forgotten`."""
        link = self.routes.link
        if unknown := link.call("hold", session=link.session, holder=self._holder, keys=keys):
            key = keys[unknown[0]]
            label = self.labels[self.keys.index(key) if key in self.keys else 0]
            raise Forgotten(
                f"The data of {label} needs {key!r}, which the "
                f"scheduler at {link.address} does not have. The cluster was restarted, scattered "
                "data died with its worker, or the data is on another cluster. Publish or persist "
                "it again, or pass the client of its cluster."
            )

    def fetch(self, gathers: Sequence[Gather], errand: Errand) -> None:
        chunks = needed(gathers)
        if not len(chunks):
            divide(gathers, self.placement.holder_of)
            return
        try:
            self.routes.link.keep_awake_during(errand.meter)
            with self._reserved(chunks, errand) as renew:
                self._persevere(gathers, chunks, errand, renew)
        except SchedulerLost:
            errand.timed_out = True
            raise

    def locate(
        self,
        chunks: np.ndarray,
        errand: Errand,
        since: float | None = None,
        each_round: Callable[[], None] = lambda: None,
    ) -> tuple[np.ndarray, float | None]:
        """Wait until ``chunks`` are in memory. Return each one's holder, and the last progress."""
        holder_of = np.full(len(self.keys), NOWHERE, np.int32)
        absent, others = chunks, np.setdiff1d(self._worth_locating(), chunks)
        progress = since or time.monotonic()
        reloads, retried = self._reloads, set()
        wait = 0.02  # only briefly, until a Dask task has given up its thread
        with contextlib.ExitStack() as stack:
            while True:
                errand.check()
                awaited, later = absent[:_LOCATED_AT_ONCE], absent[_LOCATED_AT_ONCE:]
                asked, others = np.concatenate([awaited, others]), others[:0]
                keys = [self.keys[chunk] for chunk in asked.tolist()]
                left = max(progress + errand.timeout - time.monotonic(), 2 * TICK)
                reply = self.routes.link.call(
                    "locate", keys=keys, needed=len(awaited), wait=wait, within=left + TICK
                )
                if "failure" in reply:
                    number, cause, pickled = reply["failure"]
                    if cause and self._loads_ahead and keys[number] not in retried:
                        # Its file may have been repaired since that load began.
                        retried.add(keys[number])
                        self.routes.link.call("retry", keys=[keys[number]])
                    elif cause or (reloads := reloads - 1) < 0:
                        raise self._lost(awaited[number], cause, pickled)
                    each_round()
                    continue
                holder_of[asked] = self.placement.update(asked, reply["workers"])[asked]
                missing = len(absent)
                absent = np.concatenate([later, awaited[holder_of[awaited] == NOWHERE]])
                if not len(absent):
                    return holder_of, since and progress
                if reply["advancing"] or len(absent) < missing:
                    progress = time.monotonic()
                elif time.monotonic() - progress > errand.timeout:
                    raise self._stuck(errand, absent[0])
                wait = TICK
                each_round()
                stack.enter_context(seceded())

    def expect(self, summaries: list[Summary]) -> None:
        super().expect(summaries)
        self.fingerprints = [summary["fingerprint"] for summary in summaries]
        self.names = np.array(list(map(identity, self.keys, summaries)), np.int64)

    def close(self) -> None:
        self._closed, self._routes = True, None
        self.endpoint.leave(self._holder)

    def after_fork(self) -> None:
        self._arrive(as_child=True, as_copy=False)

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_is_child": _forking.spawning()}
        for name in ("_holder", "_joining", "_routes"):
            del state[name]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._arrive(as_child=self._is_child, as_copy=not self._is_child)

    @abstractmethod
    def _hold(self, link: Link) -> None:
        """Keep what this home needs alive during a session."""

    @abstractmethod
    def _reserved(
        self, chunks: np.ndarray, errand: Errand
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
        describe: Callable[[Sequence[int]], list[Summary]],
    ) -> list[Summary]:
        """Return the summaries that the chunks' first reader left on the scheduler."""
        link = self.routes.link
        notes = list(link.call("notes", pool=pool, keys=keys, notes=[None] * len(keys)))
        if lacking := [number for number, note in enumerate(notes) if note is None]:
            summaries = describe([chunks[number] for number in lacking])
            for number, summary in zip(lacking, summaries, strict=True):
                notes[number] = pickle.dumps(summary)
            notes = link.call("notes", pool=pool, keys=keys, notes=notes)
        return list(map(pickle.loads, notes))

    def _arrive(self, *, as_child: bool, as_copy: bool) -> None:
        self._is_child, self._is_copy, self._closed = as_child, as_copy, False
        self._holder = f"torch-data-{uuid.uuid4().hex}"
        self._joining = threading.Lock()
        self._routes = None
        _forking.watch(self)

    def _persevere(
        self,
        gathers: Sequence[Gather],
        chunks: np.ndarray,
        errand: Errand,
        renew: Callable[[], None],
    ) -> None:
        since = None  # when there last was progress, once there has been a setback
        while True:
            holder_of = self.placement.holder_of.copy()
            if (holder_of[chunks] == NOWHERE).any():
                holder_of, since = self.locate(chunks, errand, since, renew)
            try:
                return exchange(self, divide(gathers, holder_of), errand)
            except Setback as setback:
                errand.check()
                self.placement.forget(setback.worker)
                if setback.silence:  # a host that has vanished never closes its idle connections
                    self.routes.forget(setback.worker)
                since = since or time.monotonic() - setback.silence
                if (waited := time.monotonic() - since) >= errand.timeout:
                    raise self._gave_up(errand, setback.worker, setback.cause) from None
                errand.meter.add(retries=1)
                time.sleep(min(max(waited - setback.silence, 0) / 4, TICK))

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

    def _gave_up(self, errand: Errand, worker: str, cause: str) -> Exception:
        errand.timed_out = True
        return DataUnavailableError(
            f"No rows of {' or '.join(dict.fromkeys(self.labels))} came from the Dask worker at "
            f"{worker} for {errand.timeout:g} s: {cause}. Restart that worker, so that its chunks "
            "are computed again, or raise torch-data.timeout."
        )

    def _stuck(self, errand: Errand, chunk: int) -> Exception:
        errand.timed_out = True
        return DataUnavailableError(
            f"{self.title(chunk)} is not in memory, and no worker has worked towards it for "
            f"{errand.timeout:g} s. Check that the cluster has running workers with memory to "
            "spare, or raise torch-data.timeout."
        )
