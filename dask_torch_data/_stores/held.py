"""Chunks on a cluster that a reader holds: persisted ones, and a pool of on-demand ones."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import pickle
import uuid
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

import numpy as np
from dask.tokenize import tokenize
from dask.typing import Key

from dask_torch_data import _config
from dask_torch_data._cluster.client import seceded
from dask_torch_data._cluster.endpoint import ClusterLink, Endpoint
from dask_torch_data._cluster.session import CutOff, SchedulerLost, SchedulerSession
from dask_torch_data._context import FetchContext
from dask_torch_data._errors import DataUnavailableError
from dask_torch_data._graph.recipe import Recipe
from dask_torch_data._process import Deadline
from dask_torch_data._shipped.chunks.meta import ChunkMeta, chunk_id
from dask_torch_data._shipped.chunks.sockets import TICK
from dask_torch_data._stats import Counters
from dask_torch_data._stores.base import ChunkBackend, ChunkRequest, OnDemandBackend, needed
from dask_torch_data._stores.cluster import NOWHERE, ChunkLocations, ClusterFetch

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SPREAD_SECONDS = 5.0  # after which reading starts, and follows the chunks that are still moving


class DataGone(DataUnavailableError):
    """Data was gone before it could be held. For a name, an overwrite may have just replaced it."""


class PersistedBackend(ChunkBackend):
    """Chunks that stay in the workers' memory for as long as this is open."""

    cluster: ClusterLink
    _recorded: Sequence[bytes] = ()  # every chunk's pickled metadata, until it has been asked for

    def __init__(self, keys: Sequence[Key], labels: list[str], endpoint: Endpoint) -> None:
        super().__init__(keys, labels)
        self.cluster, self.locations = ClusterLink(endpoint, self._hold), ChunkLocations(len(keys))

    @property
    def place(self) -> tuple[str, str]:
        return self.cluster.endpoint.address, self.cluster.endpoint.identity

    def compute(self, recipe: Recipe, report: Callable[[int], None] = lambda done: None) -> None:
        """Bring every chunk into memory. If computing one fails, raise what it raised."""
        chunks = np.arange(len(self.keys))
        if not recipe.graph and (summary := self.cluster.session.call("summary", keys=self.keys)):
            workers, self._recorded = pickle.loads(zlib.decompress(summary))
            self.locations.update(chunks, workers)
            return
        _require(self, self.cluster, recipe.inputs)
        if recipe.graph:
            session = self.cluster.session
            session.call_while_alive(
                "compute", session=session.id, owner=self.cluster.name, recipe=recipe.packed()
            )
        try:
            self._locate(chunks, lambda: report(int((self.locations.worker_of != NOWHERE).sum())))
        except DataUnavailableError as error:
            cause = error.__cause__
            if cause is None or not recipe.graph or isinstance(error, SchedulerLost):
                raise
            cause.add_note(str(error).partition(" cannot be computed")[0] + " failed.")
            raise cause from None

    def fetch(self, requests: Sequence[ChunkRequest], context: FetchContext) -> None:
        ClusterFetch(self, self.cluster, self.locations, context).run(requests)

    def close(self) -> None:
        self.cluster.close()

    def joined(self, chunks: Sequence[tuple[PersistedBackend, int]]) -> PersistedBackend:
        joined = PersistedBackend([""] * len(chunks), [], self.cluster.endpoint)
        joined.ids[:] = [backend.ids[chunk] for backend, chunk in chunks]
        return joined._described_as(chunks)

    def spread(self, chunks: range) -> None:
        """Have these chunks moved, so that each of the cluster's threads has an equal share."""
        keys = self.keys[chunks.start : chunks.stop]
        self.cluster.session.call_while_alive("spread", keys=keys, wait=_SPREAD_SECONDS)
        self._locate(np.asarray(chunks), lambda: None)

    def expect(self, metas: list[ChunkMeta]) -> None:
        super().expect(metas)
        self.ids = np.array(list(map(chunk_id, self.keys, metas)), np.int64)

    def describe(self, chunks: Sequence[int]) -> list[ChunkMeta]:
        recorded, self._recorded = self._recorded, ()
        if recorded:
            return [pickle.loads(recorded[chunk]) for chunk in chunks]
        keys = [self.keys[chunk] for chunk in chunks]
        return _measured_once(self.cluster.session, None, keys, chunks, self._describe_anew)

    def _describe_anew(self, chunks: Sequence[int]) -> list[ChunkMeta]:
        """Describe chunks as they are now, but with any fingerprint that another version took.

        So a chunk that has changed since then is refused when it is read. All versions keep a
        pickled dict, whose ``"fingerprint"`` is computed in the same way.
        """
        metas = super().describe(chunks)
        keys = [self.keys[chunk] for chunk in chunks]
        recorded = self.cluster.session.call("other_metas", keys=keys)
        for meta, others in zip(metas, recorded, strict=True):
            for other in map(pickle.loads, others):
                if other["fingerprint"] != meta["fingerprint"]:
                    meta["fingerprint"] = other["fingerprint"]
                    break
        return metas

    def _locate(self, chunks: np.ndarray, each_round: Callable[[], None]) -> None:
        ClusterFetch(self, self.cluster, self.locations, FetchContext()).locate(chunks, each_round)

    def _hold(self, session: SchedulerSession) -> None:
        session.call("hold", session=session.id, owner=self.cluster.name, keys=self.keys)


class ClusterOnDemandBackend(OnDemandBackend):
    """Chunks in a pool on the scheduler, which all readers of their recipe share.

    Parameters
    ----------
    common : Recipe
        Computes those inputs of ``recipe`` that only its readers hold.
    publications : list of str
        What is measured of the chunks is kept for as long as all of these last.
    """

    cluster: ClusterLink

    def __init__(
        self,
        recipe: Recipe,
        labels: list[str],
        endpoint: Endpoint,
        common: Recipe,
        publications: list[str],
    ) -> None:
        super().__init__(recipe.keys, labels)
        self.cluster = ClusterLink(endpoint, self._hold)
        self.pool = f"torch-data-pool-{recipe.token()}"
        self._locations = ChunkLocations(len(self.keys))
        self._publications = publications
        self._inputs = sorted({*recipe.inputs, *common.inputs}, key=repr)
        self._recipe = recipe.packed()  # sent again if the connection breaks
        self._common = common.packed() if common.keys else None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_recipe": None, "_common": None}

    def open(self, inputs: Sequence[Key]) -> None:
        """Hold the recipe's ``inputs``, learn the cluster's size, and reach its workers."""
        _require(self, self.cluster, inputs)
        capacity = self.cluster.session.call("capacity")
        self._note_capacity(capacity["threads"], capacity["memory"])
        self.cluster.connect().probe(capacity["workers"])

    def fetch(self, requests: Sequence[ChunkRequest], context: FetchContext) -> None:
        owner, chunks, spare = uuid.uuid4().hex, needed(requests).tolist(), context.pool_bytes // 2
        lease = functools.partial(self._lease, owner, chunks, spare)
        try:
            ClusterFetch(self, self.cluster, self._locations, context, lease).run(requests)
        finally:
            if chunks:
                self.reserve(owner, [], spare)

    def reserve(
        self, owner: str, chunks: Sequence[int], spare: int | None, counters: Counters | None = None
    ) -> None:
        # Ending a lease never connects, since that may happen in a finalizer.
        with contextlib.suppress(CutOff):  # this is a hint, and a fetch will wait for the scheduler
            if connections := self.cluster.connect() if chunks else self.cluster.connections:
                session = connections.session
                reply = session.tell("lease", **self._terms(session, owner, chunks, spare))
                if counters:
                    reply.add_done_callback(functools.partial(_count_loads, counters))

    def close(self) -> None:
        self.cluster.close()

    def remembered(
        self, what: str, chunks: Sequence[int], measure: Callable[[Sequence[int]], list[T]]
    ) -> list[T]:
        names = [f"{what} {chunk}" for chunk in chunks]
        return _measured_once(self.cluster.session, self.pool, names, chunks, measure)

    def expect(self, metas: list[ChunkMeta]) -> None:
        super().expect(metas)
        # The ids count on from a number that stands for all keys and schemas, which may be many.
        schemas = [schema for schema, _ in itertools.groupby(self.schemas)]
        first = int(tokenize(self.pool, self.nbytes, repr(schemas))[:15], 16)
        self.ids = first + np.arange(len(metas))

    def _hold(self, session: SchedulerSession) -> None:
        owner = self.cluster.name
        if (
            session.call("hold", session=session.id, owner=owner, keys=self._inputs)
            and self._common
        ):
            session.call_while_alive(
                "compute", session=session.id, owner=owner, recipe=self._common
            )
        session.call_while_alive(
            "open_pool",
            owner=owner,
            pool=self.pool,
            recipe=self._recipe,
            publications=self._publications,
            timeout=_config.seconds("timeout"),
        )

    def _lease(self, owner: str, chunks: list[int], spare: int) -> int:
        """Like `reserve`, but return the loads that were started once the scheduler has agreed."""
        session = self.cluster.session
        terms = self._terms(session, owner, chunks, spare)
        started = session.call_in_order("lease", **terms)
        if started is None and session.broken:  # and the pool ended with it
            return self._lease(owner, chunks, spare)
        if started is None and self._recipe and self.cluster.holder != self.cluster.name:
            self._hold(session)  # in a forked child, whose parent has lost its connection
            started = session.call_in_order("lease", **terms)
        if started is None:
            raise DataUnavailableError(
                f"{self.title(chunks[0])} cannot be loaded, because the dataset that was first "
                "opened has been closed. Keep it open while its copies are read."
            )
        return started

    def _terms(
        self, session: SchedulerSession, owner: str, chunks: Sequence[int], spare: int | None
    ) -> dict[str, object]:
        owner = f"{session.id}-{owner}"  # so that it ends with the session
        return {"pool": self.pool, "owner": owner, "chunks": self.sizes(chunks), "spare": spare}


def wait_for_copies(session: SchedulerSession, keys: Sequence[Key]) -> None:
    """Return when those of ``keys`` that the scheduler keeps have all their copies."""
    deadline, fewest = Deadline(_config.seconds("timeout")), None
    with seceded():
        while missing := session.call_while_alive("missing_copies", keys=keys, wait=TICK):
            if fewest is None or missing < fewest:
                fewest = missing
                deadline.renew()
            elif deadline.expired:
                logger.warning(
                    "No Dask worker has taken a second copy of %d chunks for %g s. Until one has, "
                    "they would be lost with their worker. Check that no worker is frozen.",
                    missing,
                    deadline.seconds,
                )
                return


def _require(backend: ChunkBackend, link: ClusterLink, keys: Sequence[Key]) -> None:
    """Hold tasks that the cluster should have already, or raise `DataGone`."""
    session, keys = link.session, sorted(keys, key=repr)  # as all readers do
    if unknown := session.call("hold", session=session.id, owner=link.name, keys=keys):
        key = unknown[0]
        label = backend.labels[backend.keys.index(key) if key in backend.keys else 0]
        raise DataGone(
            f"The data of {label} needs {key!r}, which the scheduler at {session.address} does not "
            "have. The cluster was restarted, scattered data died with its worker, or the data is "
            "on another cluster. Publish or persist it again, or pass the client of its cluster."
        )


def _measured_once(
    session: SchedulerSession,
    pool: str | None,
    keys: Sequence[Key],
    chunks: Sequence[int],
    measure: Callable[[Sequence[int]], list[T]],
) -> list[T]:
    """Return what the chunks' first reader left on the scheduler, or be that reader."""
    pickled = list(session.call("metas", pool=pool, keys=keys, metas=[None] * len(keys)))
    if lacking := [number for number, meta in enumerate(pickled) if meta is None]:
        metas = measure([chunks[number] for number in lacking])
        for number, meta in zip(lacking, metas, strict=True):
            pickled[number] = pickle.dumps(meta)
        pickled = session.call("metas", pool=pool, keys=keys, metas=pickled)
    return list(map(pickle.loads, pickled))


def _count_loads(counters: Counters, reply: Future[int | None]) -> None:
    if not reply.cancelled():
        counters.add(chunk_loads=reply.result() or 0)
