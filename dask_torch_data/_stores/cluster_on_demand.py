"""On-demand chunks on a cluster, in a pool that every reader of the same recipe shares."""

from __future__ import annotations

import contextlib
import functools
import itertools
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
from dask.tokenize import tokenize

from dask_torch_data import _config
from dask_torch_data._cluster.endpoint import Endpoint
from dask_torch_data._cluster.session import CutOff, SchedulerSession
from dask_torch_data._context import FetchContext
from dask_torch_data._errors import DataUnavailableError
from dask_torch_data._graph.recipe import Recipe
from dask_torch_data._shipped.chunks.meta import ChunkMeta
from dask_torch_data._stats import Counters
from dask_torch_data._stores.base import OnDemandBackend
from dask_torch_data._stores.cluster import ClusterBackend
from dask_torch_data._stores.locations import NOWHERE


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
