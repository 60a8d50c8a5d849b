"""Chunks on a cluster that a reader holds: persisted ones, and a pool of on-demand ones."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import pickle
import uuid
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
from dask.tokenize import tokenize

from dask_torch_data import _config
from dask_torch_data._cluster.client import seceded
from dask_torch_data._cluster.endpoint import Endpoint
from dask_torch_data._cluster.session import CutOff, SchedulerLost, SchedulerSession
from dask_torch_data._context import FetchContext
from dask_torch_data._errors import DataUnavailableError
from dask_torch_data._graph.recipe import Recipe
from dask_torch_data._process import Deadline
from dask_torch_data._shipped.chunks.meta import ChunkMeta
from dask_torch_data._shipped.chunks.sockets import TICK
from dask_torch_data._stats import Counters
from dask_torch_data._stores.base import OnDemandBackend
from dask_torch_data._stores.cluster import NOWHERE, ClusterBackend

logger = logging.getLogger(__name__)

_SPREAD_SECONDS = 5.0  # after which reading starts, and follows the chunks that are still moving


def wait_for_copies(session: SchedulerSession, keys: list[Any]) -> None:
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


class PersistedBackend(ClusterBackend):
    _recorded: Sequence[bytes] = ()  # every chunk's pickled metadata, until it has been asked for

    def compute(self, recipe: Recipe, report: Callable[[int], None] = lambda done: None) -> None:
        """Bring every chunk into memory. If computing one fails, raise what it raised."""
        if not recipe.graph and (
            summary := self.connections.session.call("summary", keys=self.keys)
        ):
            workers, self._recorded = pickle.loads(zlib.decompress(summary))
            self.locations.update(np.arange(len(self.keys)), workers)
            return
        self.require(recipe.inputs)
        if recipe.graph:
            session = self.connections.session
            session.call_while_alive(
                "compute", session=session.id, owner=self._owner.name, recipe=recipe.packed()
            )
        try:
            self.locate(
                np.arange(len(self.keys)),
                FetchContext(),
                each_round=lambda: report(int((self.locations.worker_of != NOWHERE).sum())),
            )
        except DataUnavailableError as error:
            cause = error.__cause__
            if cause is None or not recipe.graph or isinstance(error, SchedulerLost):
                raise
            cause.add_note(str(error).partition(" cannot be computed")[0] + " failed.")
            raise cause from None

    @property
    def place(self) -> Hashable:
        return self.endpoint.address, self.endpoint.identity

    def joined(self, chunks: Sequence[tuple[Any, int]]) -> PersistedBackend:
        joined = PersistedBackend([None] * len(chunks), [], self.endpoint)._described_as(chunks)
        joined.ids[:] = [backend.ids[chunk] for backend, chunk in chunks]
        return joined

    def spread(self, chunks: range) -> None:
        """Have these chunks moved, so that each of the cluster's threads has an equal share."""
        keys = self.keys[chunks.start : chunks.stop]
        self.connections.session.call_while_alive("spread", keys=keys, wait=_SPREAD_SECONDS)
        self.locate(np.asarray(chunks), FetchContext())

    def describe(self, chunks: Sequence[int]) -> list[ChunkMeta]:
        recorded, self._recorded = self._recorded, ()
        if recorded:
            return [pickle.loads(recorded[chunk]) for chunk in chunks]
        keys = [self.keys[chunk] for chunk in chunks]
        return self._shared_metas(None, keys, chunks, self._describe_anew)

    def _describe_anew(self, chunks: Sequence[int]) -> list[ChunkMeta]:
        """Describe chunks as they are now, but with any fingerprint that another version took.

        So a chunk that has changed since then is refused when it is read. All versions keep a
        pickled dict, whose ``"fingerprint"`` is computed in the same way.
        """
        metas = super().describe(chunks)
        keys = [self.keys[chunk] for chunk in chunks]
        recorded = self.connections.session.call("other_metas", keys=keys)
        for meta, others in zip(metas, recorded, strict=True):
            for other in map(pickle.loads, others):
                if other["fingerprint"] != meta["fingerprint"]:
                    meta["fingerprint"] = other["fingerprint"]
                    break
        return metas

    def _hold(self, session: SchedulerSession) -> None:
        session.call("hold", session=session.id, owner=self._owner.name, keys=self.keys)

    def _reserved(
        self, chunks: np.ndarray, context: FetchContext
    ) -> contextlib.AbstractContextManager[Callable[[], None]]:
        return contextlib.nullcontext(lambda: None)

    def _worth_locating(self) -> np.ndarray:
        return (self.locations.worker_of == NOWHERE).nonzero()[0]


class ClusterOnDemandBackend(ClusterBackend, OnDemandBackend):
    _reloads = 20  # a lease expires when it is not renewed in time, or its connection breaks
    _loads_ahead = True

    def __init__(
        self,
        recipe: Recipe,
        labels: list[str],
        endpoint: Endpoint,
        common: Recipe,
        publications: list[str],
    ) -> None:
        """``common`` computes those inputs of ``recipe`` that only its readers hold.

        What is measured of the chunks is kept for as long as all of ``publications`` last.
        """
        super().__init__(recipe.keys, labels, endpoint)
        self.pool = f"torch-data-pool-{recipe.token()}"
        self._publications = publications
        self._inputs = sorted({*recipe.inputs, *common.inputs}, key=repr)
        self._recipe: Any = recipe.packed()  # sent again if the connection breaks
        self._common: Any = common.packed() if common.keys else None

    def measure(self) -> list[str]:
        """Learn the cluster's size, and return its workers."""
        capacity = self.connections.session.call("capacity")
        self.memory, self.threads = capacity["memory"], capacity["threads"]
        return capacity["workers"]

    def reserve(
        self, owner: str, chunks: Sequence[int], spare: int | None, counters: Counters | None = None
    ) -> None:
        # Ending a lease never connects, since that may happen in a finalizer.
        with contextlib.suppress(CutOff):  # this is a hint, and a fetch will wait for the scheduler
            if connections := self.connections if chunks else self._owner.connections:
                session = connections.session
                reply = session.tell("lease", **self._lease(session, owner, chunks, spare))
                if counters:
                    reply.add_done_callback(functools.partial(_count_loads, counters))

    def remembered(
        self, what: str, chunks: Sequence[int], measure: Callable[[Sequence[int]], list[Any]]
    ) -> list[Any]:
        return self._shared_metas(self.pool, [f"{what} {one}" for one in chunks], chunks, measure)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_recipe": None, "_common": None}

    def _ids(self, metas: list[ChunkMeta]) -> np.ndarray:
        """Count on from a number that stands for all keys and schemas, which may be very many."""
        schemas = [schema for schema, _ in itertools.groupby(self.schemas)]
        first = int(tokenize(self.pool, self.nbytes, repr(schemas))[:15], 16)
        return first + np.arange(len(metas))

    def _describe_some(self, chunks: Sequence[int]) -> list[ChunkMeta]:
        return self._shared_metas(self.pool, list(chunks), chunks, super()._describe_some)

    def _hold(self, session: SchedulerSession) -> None:
        owner: dict[str, Any] = {"session": session.id, "owner": self._owner.name}
        if session.call("hold", **owner, keys=self._inputs) and self._common:
            session.call_while_alive("compute", **owner, recipe=self._common)
        session.call_while_alive(
            "open_pool",
            owner=self._owner.name,
            pool=self.pool,
            recipe=self._recipe,
            publications=self._publications,
            timeout=_config.seconds("timeout"),
        )

    @contextlib.contextmanager
    def _reserved(self, chunks: np.ndarray, context: FetchContext) -> Iterator[Callable[[], None]]:
        owner, spare = uuid.uuid4().hex, context.pool_bytes // 2

        def lease() -> int | None:
            session = self.connections.session
            arguments = self._lease(session, owner, chunks.tolist(), spare)
            started = session.call_in_order("lease", **arguments)
            if started is None and session.broken:  # and the pool ended with it
                return lease()
            if started is None and self._recipe and self.holder != self._owner.name:
                self._hold(session)  # in a forked child, whose parent has lost its connection
                return session.call_in_order("lease", **arguments)
            return started

        def renew() -> None:
            if (started := self._patiently(context, lease)) is None:
                raise DataUnavailableError(
                    f"{self.title(chunks[0])} cannot be loaded, because the dataset that was "
                    "first opened has been closed. Keep it open while its copies are read."
                )
            context.counters.add(chunk_loads=started)

        try:
            renew()
            self.locations.worker_of[chunks] = NOWHERE  # they may have been loaded anew
            yield renew
        finally:
            self.reserve(owner, [], spare)

    def _worth_locating(self) -> np.ndarray:
        return np.empty(0, np.intp)

    def _lease(
        self, session: SchedulerSession, owner: str, chunks: Sequence[int], spare: int | None
    ) -> dict[str, Any]:
        owner = f"{session.id}-{owner}"  # so that it ends with the session
        return {"pool": self.pool, "owner": owner, "chunks": self.sizes(chunks), "spare": spare}


def _count_loads(counters: Counters, reply: Future[int | None]) -> None:
    if not reply.cancelled():
        counters.add(chunk_loads=reply.result() or 0)
