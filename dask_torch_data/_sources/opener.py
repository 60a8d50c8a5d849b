"""Chooses where the chunks of some data are kept, learns what they hold, and makes sources."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import operator
import uuid
import warnings
from collections.abc import Sequence
from typing import Any

import dask
import numpy as np
from dask.array.core import normalize_chunks
from dask.utils import M, format_bytes
from distributed import Client
from distributed.system import MEMORY_LIMIT

from dask_torch_data._cluster import bounded, client
from dask_torch_data._cluster.endpoint import Endpoint
from dask_torch_data._compat import graph as graph_compat
from dask_torch_data._errors import DataUnavailableError, TooLargeError, hiding_secrets
from dask_torch_data._graph import recipe
from dask_torch_data._graph.recipe import Recipe, is_array, is_persisted
from dask_torch_data._graph.stamps import (
    folders_read,
    named_alike_everywhere,
    stamped,
    state_of_files,
)
from dask_torch_data._graph.stores import with_direct_reads
from dask_torch_data._shipped.chunks.columns import as_declared, unite
from dask_torch_data._shipped.chunks.meta import READABLE, ChunkMeta, describe_chunk, same_schema
from dask_torch_data._sources import precompute
from dask_torch_data._sources.chunked import Chunked, Dense
from dask_torch_data._sources.inputs import is_a
from dask_torch_data._sources.precompute import with_neighbours_joined
from dask_torch_data._sources.sparse import Sparse
from dask_torch_data._sources.table import Origin, Table
from dask_torch_data._stores.base import ChunkBackend, OnDemandBackend
from dask_torch_data._stores.held import ClusterOnDemandBackend, PersistedBackend
from dask_torch_data._stores.local import LocalOnDemandBackend, MemoryBackend

_SMALL_CHUNK, _ADVISED_CHUNK = 1 << 20, 1 << 25
_MANY_READS = 8  # of each shard


def declared_shapes(collection: Any) -> list[tuple[int, ...]] | None:
    """Return each chunk's shape, if that is known without computing it."""
    if not is_array(collection):
        lengths = graph_compat.stored_lengths(collection)
        return None if lengths is None else [(length,) for length in lengths]
    if math.isnan(collection.size) or not collection.ndim:
        return None
    lengths, *others = collection.chunks
    tiles = list(itertools.product(*(map(int, sizes) for sizes in others)))
    by_length = {length: [(int(length), *tile) for tile in tiles] for length in set(lengths)}
    return list(itertools.chain.from_iterable(map(by_length.__getitem__, lengths)))


def least_bytes(collection: Any) -> int:
    """Return a size that the collection is known to reach in memory."""
    meta = graph_compat.meta_of(collection)
    if is_array(collection):
        known = isinstance(meta, np.ndarray) and not math.isnan(collection.size)
        return int(collection.nbytes) if known else 0
    width = sum(dtype.itemsize for dtype in _dtypes(collection) if isinstance(dtype, np.dtype))
    return width * sum(graph_compat.stored_lengths(collection) or [0])


def narrow_ones_copied(collections: Sequence[Any]) -> list[Any]:
    """Return equal collections, in which a chunk of labels is no view of a chunk of features.

    The chunks of a small source stay in memory for a whole epoch, and would keep the others there.
    """
    widths = [
        math.prod(one.shape[1:]) if is_array(one) else len(_dtypes(one)) for one in collections
    ]
    pairs = zip(collections, widths, strict=True)
    return [_copied(one) if width < max(widths) else one for one, width in pairs]


def _copied(collection: Any) -> Any:
    for_each_chunk = collection.map_blocks if is_array(collection) else collection.map_partitions
    return for_each_chunk(M.copy, meta=graph_compat.meta_of(collection))


def describe_on_demand(collection: Any, backend: ChunkBackend, chunks: range) -> list[ChunkMeta]:
    """Describe chunks that are not in memory, loading as few of them as possible.

    They get no fingerprint, since they may differ between epochs, as with random augmentation.
    """

    def describe(numbers: Sequence[int]) -> list[ChunkMeta]:
        return [{**one, "fingerprint": None} for one in backend.describe(numbers)]

    shapes = declared_shapes(collection)
    if shapes is None or len(shapes) != len(chunks):
        return describe(chunks)
    meta = graph_compat.meta_of(collection)
    if isinstance(meta, np.ndarray):
        empty = np.ma.masked_all if np.ma.isMaskedArray(meta) else np.empty
        meta = empty((1,) * collection.ndim, collection.dtype)
    sample = describe_chunk(meta, fingerprinted=False)
    columns = sample["columns"]
    if sample["schema"][0] != "sparse" and all(kind == "values" for kind, _, _ in columns):
        memory = density = float(sum(dtype.itemsize for _, dtype, _ in columns))
    else:
        fullest = max(range(len(shapes)), key=lambda number: math.prod(shapes[number]))
        (sample,) = describe([chunks[fullest]])
        if any(kind not in ("values", "strings") for kind, _, _ in sample["columns"]):
            return describe(chunks)  # only all of them tell whether lists have one length
        elements = max(math.prod(shapes[fullest]), 1)
        density = sample["nbytes"] / elements
        memory = sum(nbytes for _, nbytes in sample["sizes"]) / elements
    kind, _, labels = sample["schema"]
    by_shape: dict[tuple[int, ...], ChunkMeta] = {
        shape: {
            "schema": (kind, shape, labels),
            "columns": sample["columns"],
            "nbytes": round(density * math.prod(shape)),
            "sizes": [(shape[0], memory * math.prod(shape))],
            "fingerprint": None,
        }
        for shape in set(shapes)
    }
    return list(map(by_shape.__getitem__, shapes))


def build(
    data: Any, label: str, backend: ChunkBackend, first: int, metas: list[ChunkMeta]
) -> Chunked:
    """Return the source for ``data``, whose chunks begin at ``first`` in ``backend``."""
    source = _of_its_kind(data, label, backend, first, metas)
    source.expect_sizes([meta["sizes"] for meta in metas])
    if isinstance(source, Table):
        source.origin = Origin(data, len(metas))
    return source


def _of_its_kind(
    data: Any, label: str, backend: ChunkBackend, first: int, metas: list[ChunkMeta]
) -> Chunked:
    sizes = chunk_sizes(data, label, metas)
    distinct = list(dict(zip(map(id, metas), metas, strict=True)).values())
    informative = [one for one in distinct if all(one["schema"][1])] or distinct
    kind, _, labels = informative[0]["schema"]
    if kind not in READABLE:
        raise TypeError(
            f"Chunks must be NumPy arrays, SciPy or pydata sparse matrices, or pandas objects, but "
            f"{label} has a {kind}. Convert its chunks with map_blocks or map_partitions."
        )
    for other in informative:
        other_kind, _, other_labels = other["schema"]
        if not same_schema((other_kind, other_labels), (kind, labels)):
            raise ValueError(
                f"All chunks of a source must be alike, but {label} has a {kind} {labels or ''} "
                f"and a {other_kind} {other_labels or ''}. Give them one type and the same columns."
            )
    by_column = [
        list(parts) for parts in zip(*(one["columns"] for one in informative), strict=True)
    ]
    if kind in ("series", "frame"):
        columns = list(map(unite, by_column))
        if dask.is_dask_collection(data) and len(declared := _dtypes(data)) == len(columns):
            columns = list(map(as_declared, columns, declared))
        return Table(backend, label, first, sizes, columns, labels if kind == "frame" else None)
    if len(sizes) == 1:
        holds, dtype, shape = unite(by_column[0])
    else:
        holds, dtype, _ = unite([(holds, dtype, ()) for holds, dtype, _ in by_column[0]])
        shape = tuple(map(sum, sizes[1:]))
    if kind == "sparse":
        return Sparse(backend, label, first, sizes, dtype)
    if is_array(data) and np.can_cast(dtype, data.dtype, "equiv"):
        dtype = data.dtype  # pickling may have changed the byte order of some chunks
    return Dense(backend, label, first, sizes, (holds, dtype, shape))


def chunk_sizes(data: Any, label: str, metas: list[ChunkMeta]) -> Sequence[Sequence[int]]:
    """Return the chunks' sizes along each axis, checking that they form the declared grid."""
    shapes = [meta["schema"][1] for meta in metas]
    if not dask.is_dask_collection(data):
        return [[length] for length in shapes[0]]
    if not is_array(data):
        return [[shape[0] if shape else 0 for shape in shapes]]
    if shapes == declared_shapes(data):
        return [list(map(int, axis)) for axis in data.chunks]
    sizes = [list(axis) for axis in data.chunks]
    for index, shape in zip(np.ndindex(data.numblocks), shapes, strict=True):
        for axis, position, length in zip(sizes, index, shape, strict=False):
            if math.isnan(axis[position]):
                axis[position] = length
        declared = tuple(axis[position] for axis, position in zip(sizes, index, strict=True))
        if shape != declared:
            raise ValueError(
                f"A chunk must have the shape that its array declares, but chunk {index} of "
                f"{label} has {shape}, not {declared}. Pass the right chunks= where the array is "
                "made, as in map_blocks."
            )
    return [list(map(int, axis)) for axis in sizes]


def _dtypes(frame: Any) -> list[Any]:
    return list(frame.dtypes) if frame.ndim == 2 else [frame.dtype]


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
    nbytes = sum(least_bytes(one.data) for one in wanted)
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
                client.wait_until_submitted([one.data for one in wanted])
            self._open_collections(wanted)

    def _open_collections(self, wanted: list[Input]) -> None:
        # What is in memory already stays there, whatever persist says.
        on_demand = [one for one in wanted if one.on_demand and not is_persisted(one.data)]
        persisted = [one for one in wanted if one not in on_demand]
        labels = [one.label for one in persisted + on_demand]
        data = named_alike_everywhere([one.data for one in persisted + on_demand])
        kept = recipe.paired_recipe(data[: len(persisted)], labels, self._shuffles)
        if self._client and (current := stamped(kept)) is not kept:
            kept = current  # its shuffles run anew, and so differ from those already in memory
            recipe.refuse_if_unpaired([kept], labels, self._shuffles)
        if on_demand:
            loaded = _on_demand_recipe(on_demand, data[len(persisted) :])
            recipe.refuse_if_not_repeatable(loaded, labels[len(persisted) :])
            recipe.refuse_if_unpaired([kept, loaded], labels, self._shuffles)
            loaded = stamped(loaded) if self._client else loaded
        if self._client:
            metas = [graph_compat.meta_of(one.data) for one in wanted]
            client.require_cluster(self._client, [metas, kept.graph, on_demand and loaded.graph])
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
            warn_of_small_chunks(one.data, one.label)
            metas += describe_on_demand(one.data, backend, chunks)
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
            self.sources[one] = build(one.data, one.label, backend, chunks.start, own)
            self.sources[one].given_lengths = one.given_lengths

    def _shuffles(self, keys: list[Any]) -> Sequence[str]:
        return self._session.call("shuffles", keys=keys) if self._endpoint else ()

    @staticmethod
    def _refuse_futures(recipe: Recipe, labels: list[str]) -> None:
        if recipe.inputs:
            raise DataUnavailableError(
                f"{' or '.join(labels)} was persisted on a cluster, but no cluster is known. "
                f"{client.HOW_TO_CONNECT}"
            )


def _on_demand_recipe(wanted: list[Input], collections: list[Any]) -> Recipe:
    """Where it joins an array's chunks, that array takes the place of the input's data."""
    copied = narrow_ones_copied(collections)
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


def warn_of_small_chunks(collection: Any, label: str) -> None:
    layers = getattr(collection.__dask_graph__(), "layers", {}) if is_array(collection) else {}
    for name in (name for name in layers if str(name).startswith("original-")):
        store = layers[name].get(name)  # where from_array keeps what it was given
        if not (is_a(store, "zarr", "Array") and getattr(store, "shards", None) and store.size):
            continue
        chunks = len(layers.get(name.removeprefix("original-"), ()))
        shards = math.prod(-(-a // b) for a, b in zip(store.shape, store.shards, strict=True))
        if chunks >= _MANY_READS * shards and store.nbytes < _SMALL_CHUNK * chunks:
            sizes = normalize_chunks(
                "auto", store.shards, _ADVISED_CHUNK, store.dtype, previous_chunks=store.chunks
            )
            warnings.warn(
                f"{label} is a sharded Zarr store opened in {chunks:,} chunks of "
                f"{format_bytes(store.nbytes // chunks)}, so each shard is opened and its index "
                f"re-read about {chunks // shards:,} times in an epoch. Pass "
                f"chunks={tuple(int(own[0]) for own in sizes)} to from_zarr.",
                stacklevel=8,
            )
