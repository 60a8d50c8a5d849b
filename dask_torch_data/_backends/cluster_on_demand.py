"""On-demand chunks on a cluster, in a pool that every reader of the same recipe shares."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from dask_torch_data import _config
from dask_torch_data._backends.base import OnDemandBackend
from dask_torch_data._backends.cluster import ClusterBackend
from dask_torch_data._backends.locations import NOWHERE
from dask_torch_data._chunks.meta import ChunkMeta
from dask_torch_data._context import FetchContext
from dask_torch_data._errors import DataUnavailableError
from dask_torch_data._graph.recipe import Recipe
from dask_torch_data._transport.endpoint import Endpoint
from dask_torch_data._transport.session import SchedulerSession


class ClusterOnDemandBackend(ClusterBackend, OnDemandBackend):
    _reloads = 20  # a lease lapses when it is not renewed in time, or its connection breaks
    _loads_ahead = True

    def __init__(self, recipe: Recipe, labels: list[str], endpoint: Endpoint) -> None:
        super().__init__(recipe.keys, labels, endpoint)
        self._pool = f"torch-data-pool-{recipe.token()}"
        self._inputs = recipe.inputs
        self._recipe: Any = recipe.packed()  # offered again if the connection breaks

    def measure(self) -> list[str]:
        """Learn the cluster's size, and return its workers."""
        capacity = self.connections.link.call("capacity")
        self.memory, self.threads = capacity["memory"], capacity["threads"]
        return capacity["workers"]

    def reserve(self, holder: str, chunks: Sequence[int], spare: int | None) -> None:
        # Ending a lease never connects, since that may happen in a finalizer.
        if connections := self.connections if chunks else self._connections:
            connections.link.tell("lease", **self._lease(connections.link, holder, chunks, spare))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_recipe": None}

    def _describe_some(self, chunks: Sequence[int]) -> list[ChunkMeta]:
        return self._noted(self._pool, list(chunks), chunks, super()._describe_some)

    def _hold(self, link: SchedulerSession) -> None:
        link.call("hold", session=link.session, holder=self._holder, keys=self._inputs)
        link.call_patiently(
            "offer",
            holder=self._holder,
            pool=self._pool,
            recipe=self._recipe,
            patience=_config.seconds("timeout"),
        )

    @contextlib.contextmanager
    def _reserved(self, chunks: np.ndarray, context: FetchContext) -> Iterator[Callable[[], None]]:
        holder, spare = uuid.uuid4().hex, context.pool_bytes // 2

        def renew() -> None:
            link = self.connections.link
            if not link.call_in_turn("lease", **self._lease(link, holder, chunks.tolist(), spare)):
                raise DataUnavailableError(
                    f"{self.title(chunks[0])} cannot be loaded, because the dataset that was "
                    "first opened has been closed. Keep it open while its copies are read."
                )

        try:
            renew()
            self.locations.worker_of[chunks] = NOWHERE  # they may have been loaded anew
            yield renew
        finally:
            self.reserve(holder, [], spare)

    def _worth_locating(self) -> np.ndarray:
        return np.empty(0, np.intp)

    def _lease(
        self, link: SchedulerSession, holder: str, chunks: Sequence[int], spare: int | None
    ) -> dict[str, Any]:
        holder = f"{link.session}-{holder}"  # so that it ends with the session
        return {"pool": self._pool, "holder": holder, "chunks": self.sizes(chunks), "spare": spare}
