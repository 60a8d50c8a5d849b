"""Chunks that stay in a cluster's memory for as long as they are held."""

from __future__ import annotations

import contextlib
import logging
import pickle
import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from dask_torch_data import _config
from dask_torch_data._cluster.connect import seceded
from dask_torch_data._cluster.session import SchedulerLost, SchedulerSession
from dask_torch_data._context import FetchContext
from dask_torch_data._deadline import Deadline
from dask_torch_data._errors import DataUnavailableError
from dask_torch_data._graph.recipe import Recipe
from dask_torch_data._shipped.chunks.meta import ChunkMeta
from dask_torch_data._shipped.chunks.sockets import TICK
from dask_torch_data._stores.cluster import ClusterBackend
from dask_torch_data._stores.locations import NOWHERE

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
