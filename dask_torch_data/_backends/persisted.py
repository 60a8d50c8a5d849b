"""Chunks that stay in a cluster's memory for as long as they are held."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

import numpy as np

from dask_torch_data._backends.cluster import ClusterBackend
from dask_torch_data._backends.locations import NOWHERE
from dask_torch_data._chunks.meta import ChunkMeta
from dask_torch_data._context import FetchContext
from dask_torch_data._errors import DataUnavailableError
from dask_torch_data._graph.recipe import Recipe
from dask_torch_data._transport.endpoint import Endpoint
from dask_torch_data._transport.session import SchedulerLost, SchedulerSession

_DESCRIBED_AT_ONCE = 256


class PersistedBackend(ClusterBackend):
    def __init__(self, recipe: Recipe, labels: list[str], endpoint: Endpoint) -> None:
        super().__init__(recipe.keys, labels, endpoint)

    def compute(self, recipe: Recipe, report: Callable[[int], None] = lambda done: None) -> None:
        """Bring every chunk into memory. If computing one fails, raise what it raised."""
        self.require(recipe.inputs)
        if recipe.graph:
            link = self.connections.link
            link.call_patiently(
                "compute", session=link.session, holder=self._holder, recipe=recipe.packed()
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

    def describe(self, chunks: Sequence[int]) -> list[ChunkMeta]:
        def describe(lacking: Sequence[int]) -> list[ChunkMeta]:
            starts = range(0, len(lacking), _DESCRIBED_AT_ONCE)
            parts = (lacking[start : start + _DESCRIBED_AT_ONCE] for start in starts)
            return [summary for part in parts for summary in ClusterBackend.describe(self, part)]

        return self._noted(None, [self.keys[chunk] for chunk in chunks], chunks, describe)

    def _hold(self, link: SchedulerSession) -> None:
        link.call("hold", session=link.session, holder=self._holder, keys=self.keys)

    def _reserved(
        self, chunks: np.ndarray, context: FetchContext
    ) -> contextlib.AbstractContextManager[Callable[[], None]]:
        return contextlib.nullcontext(lambda: None)

    def _worth_locating(self) -> np.ndarray:
        return (self.locations.worker_of == NOWHERE).nonzero()[0]
