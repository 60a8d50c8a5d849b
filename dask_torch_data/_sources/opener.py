"""Chooses where the chunks of some data are kept, computes them, and makes their sources."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import operator
import uuid
from collections.abc import Sequence
from typing import Any

from dask.utils import format_bytes
from distributed import Client
from distributed.system import MEMORY_LIMIT

from dask_torch_data._cluster import bounded, connect, versions
from dask_torch_data._cluster.endpoint import Endpoint
from dask_torch_data._compat import graph as graph_compat
from dask_torch_data._errors import DataUnavailableError, TooLargeError, hiding_secrets
from dask_torch_data._graph import pairing
from dask_torch_data._graph.common import with_neighbours_joined
from dask_torch_data._graph.recipe import Recipe, is_persisted
from dask_torch_data._graph.stamps import (
    folders_read,
    named_alike_everywhere,
    stamped,
    state_of_files,
)
from dask_torch_data._graph.stores import with_direct_reads
from dask_torch_data._shipped.chunks.meta import ChunkMeta
from dask_torch_data._sources import (
    metadata,
    precompute,
    shards,
)
from dask_torch_data._sources.chunked import Chunked
from dask_torch_data._stores.base import ChunkBackend, OnDemandBackend
from dask_torch_data._stores.cluster_on_demand import ClusterOnDemandBackend
from dask_torch_data._stores.local_on_demand import LocalOnDemandBackend
from dask_torch_data._stores.memory import MemoryBackend
from dask_torch_data._stores.persisted import PersistedBackend


@dataclasses.dataclass(eq=False)
class Input:
    """Data to open. ``publication_id`` tells publications of one recipe apart."""

    label: str
    data: Any
    on_demand: bool = False
    publication_id: str = ""
    is_mapped: bool = False
    given_lengths: Sequence[int] = ()


def refuse_if_too_large(wanted: Sequence[Input], memory: int, whose: str) -> None:
    nbytes = sum(metadata.least_bytes(one.data) for one in wanted)
    if memory and nbytes > memory:
        raise TooLargeError(
            f"Persisted data must fit in memory, but {' with '.join(one.label for one in wanted)} "
            f"takes at least {format_bytes(nbytes)}, and {whose} has {format_bytes(memory)}. Pass "
            "persist=False to read chunks on demand, and shuffle='block' to the sampler. If more "
            "workers are on their way, wait for them first."
        )


class Opener:
    """Makes backends, which ``undo`` closes if anything goes wrong later."""

    def __init__(
        self, client: Client | None, undo: contextlib.ExitStack, is_cached: bool = False
    ) -> None:
        self._is_cached = is_cached
        self.sources: dict[Input, Chunked] = {}
        self._client = client
        self._endpoint = Endpoint.of(client) if client else None
        self._undo = undo

    def open_in_memory(self, wanted: list[Input]) -> None:
        if wanted:
            labels = [one.label for one in wanted]
            backend = MemoryBackend(labels, labels, [one.data for one in wanted])
            self._finish(backend, wanted, [1] * len(wanted), backend.describe(range(len(wanted))))

    def open_collections(self, wanted: list[Input]) -> None:
        with hiding_secrets(), contextlib.ExitStack() as stack:
            if self._endpoint:
                self._session = stack.enter_context(self._endpoint.joined()).session
            stack.enter_context(bounded.computing(self._client))
            if self._client:
                connect.wait_until_submitted([one.data for one in wanted])
            self._open_collections(wanted)

    def _open_collections(self, wanted: list[Input]) -> None:
        # What is in memory already stays there, whatever persist says.
        on_demand = [one for one in wanted if one.on_demand and not is_persisted(one.data)]
        persisted = [one for one in wanted if one not in on_demand]
        labels = [one.label for one in persisted + on_demand]
        data = named_alike_everywhere([one.data for one in persisted + on_demand])
        kept = pairing.paired_recipe(data[: len(persisted)], labels, self._shuffles)
        if self._client and (current := stamped(kept)) is not kept:
            kept = current  # its shuffles run anew, and so differ from those already in memory
            pairing.refuse_if_unpaired([kept], labels, self._shuffles)
        if on_demand:
            loaded = _on_demand_recipe(on_demand, data[len(persisted) :])
            pairing.refuse_if_not_repeatable(loaded, labels[len(persisted) :])
            pairing.refuse_if_unpaired([kept, loaded], labels, self._shuffles)
            loaded = stamped(loaded) if self._client else loaded
        if self._client:
            metas = [graph_compat.meta_of(one.data) for one in wanted]
            versions.require_cluster(self._client, [metas, kept.graph, on_demand and loaded.graph])
        if persisted:
            self._open_persisted(persisted, kept)
        if on_demand:
            self._open_on_demand(on_demand, loaded)

    def _open_persisted(self, wanted: list[Input], recipe: Recipe) -> None:
        labels = [one.label for one in wanted]
        to_compute = [
            one for one, keys in zip(wanted, recipe.outputs, strict=True) if keys[0] in recipe.graph
        ]
        if to_compute:
            recipe = _with_publication_keys(recipe, to_compute)
        chunks, counts = range(len(recipe.keys)), list(map(len, recipe.outputs))
        backend: ChunkBackend
        if self._endpoint is None:
            self._refuse_futures(recipe, labels)
            refuse_if_too_large(to_compute, MEMORY_LIMIT, "this machine")
            values = recipe.compute_here(chunks, threads=True)
            backend = MemoryBackend(recipe.keys, _chunk_labels(recipe, labels), values)
        else:
            memory = self._session.call("capacity")["memory"] if to_compute else 0
            refuse_if_too_large(to_compute, memory, "the cluster")
            backend = PersistedBackend(recipe.keys, _chunk_labels(recipe, labels), self._endpoint)
            self._undo.callback(backend.close)
            backend.compute(recipe)
            for one, own in zip(wanted, _ranges(counts), strict=True):
                if one.is_mapped:
                    backend.spread(own)
            backend.connections.probe(backend.locations.workers)
        self._finish(backend, wanted, counts, backend.describe(chunks))

    def _open_on_demand(self, wanted: list[Input], recipe: Recipe) -> None:
        labels = [one.label for one in wanted]
        recipe = _with_publication_keys(recipe, wanted)
        backend = self._on_demand_backend(recipe, labels, [one.publication_id for one in wanted])
        backend.folders = folders_read(recipe)
        if self._is_cached:
            # Equal keys may give other values later, unless files or a publication say otherwise.
            states = [
                state_of_files(Recipe.of([one.data], on_demand=True)) or one.publication_id
                for one in wanted
            ]
            backend.version = "".join(states) if all(states) else uuid.uuid4().hex
        counts = recipe.counts
        metas: list[ChunkMeta] = []
        for one, chunks in zip(wanted, _ranges(counts), strict=True):
            shards.warn_of_small_chunks(one.data, one.label)
            metas += metadata.describe_on_demand(one.data, backend, chunks)
        self._finish(backend, wanted, counts, metas)

    def _on_demand_backend(
        self, whole: Recipe, labels: list[str], publications: list[str]
    ) -> OnDemandBackend:
        graph, is_remote = with_direct_reads(whole.graph)
        whole = dataclasses.replace(whole, graph=graph)
        endpoint, chunk_labels = self._endpoint, _chunk_labels(whole, labels)
        if endpoint is None:
            self._refuse_futures(whole, labels)
        memory = self._session.call("capacity")["memory"] if endpoint else MEMORY_LIMIT
        with contextlib.ExitStack() as held:
            label = " and ".join(labels)
            recipe = precompute.with_common_results(whole, label, memory, endpoint, held)
            if endpoint is None:
                local = LocalOnDemandBackend(recipe, chunk_labels, is_remote)
                self._undo.callback(local.close)
                return local
            common = whole.only([key for key in recipe.inputs if key in whole.graph])
            backend = ClusterOnDemandBackend(recipe, chunk_labels, endpoint, common, publications)
            self._undo.callback(backend.close)
            backend.require(recipe.inputs)
        backend.connections.probe(backend.measure())
        return backend

    def _finish(
        self, backend: ChunkBackend, wanted: list[Input], counts: list[int], metas: list[ChunkMeta]
    ) -> None:
        backend.expect(metas)
        for one, chunks in zip(wanted, _ranges(counts), strict=True):
            own = metas[chunks.start : chunks.stop]
            self.sources[one] = metadata.build(one.data, one.label, backend, chunks.start, own)
            self.sources[one].given_lengths = one.given_lengths

    def _shuffles(self, keys: list[Any]) -> Sequence[str]:
        return self._session.call("shuffles", keys=keys) if self._endpoint else ()

    @staticmethod
    def _refuse_futures(recipe: Recipe, labels: list[str]) -> None:
        if recipe.inputs:
            raise DataUnavailableError(
                f"{' or '.join(labels)} was persisted on a cluster, but no cluster is known. "
                f"{connect.HOW_TO_CONNECT}"
            )


def _on_demand_recipe(wanted: list[Input], collections: list[Any]) -> Recipe:
    """Where it joins an array's chunks, that array takes the place of the input's data."""
    copied = metadata.narrow_ones_copied(collections)
    recipe = Recipe.of(copied, on_demand=True)
    joined = with_neighbours_joined(copied, recipe)
    for one, before, after in zip(wanted, copied, joined, strict=True):
        if after is not before:
            one.data, one.given_lengths = after, before.chunks[0]
    return recipe if all(map(operator.is_, joined, copied)) else Recipe.of(joined, on_demand=True)


def _with_publication_keys(recipe: Recipe, wanted: list[Input]) -> Recipe:
    publication_id = "".join(one.publication_id for one in wanted)
    return recipe.renewed(publication_id) if publication_id else recipe


def _chunk_labels(recipe: Recipe, labels: list[str]) -> list[str]:
    return list(itertools.chain(*map(itertools.repeat, labels, recipe.counts)))


def _ranges(counts: list[int]) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(counts)])))
