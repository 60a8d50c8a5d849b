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
from typing import Any, Self

import dask
import numpy as np
from dask.array.core import normalize_chunks
from dask.typing import DaskCollection, Key
from dask.utils import M, format_bytes
from distributed import Client
from distributed.system import MEMORY_LIMIT

from dask_torch_data._cluster.client import HOW_TO_CONNECT, require_cluster, wait_until_submitted
from dask_torch_data._cluster.endpoint import Endpoint
from dask_torch_data._compat import graph as graph_compat
from dask_torch_data._compat.graph import Frame
from dask_torch_data._errors import DataUnavailableError, TooLargeError, hiding_secrets
from dask_torch_data._graph.recipe import (
    Recipe,
    is_array,
    is_persisted,
    paired_recipe,
    refuse_if_not_repeatable,
    refuse_if_unpaired,
)
from dask_torch_data._graph.stamps import (
    folders_read,
    named_alike_everywhere,
    reopened,
    stamped,
    state_of_files,
)
from dask_torch_data._graph.stores import with_direct_reads
from dask_torch_data._shipped.chunks.columns import as_declared, unite
from dask_torch_data._shipped.chunks.meta import READABLE, ChunkMeta, describe_chunk, same_schema
from dask_torch_data._sources.chunked import Chunked, Dense
from dask_torch_data._sources.inputs import is_a
from dask_torch_data._sources.precompute import with_common_results, with_neighbours_joined
from dask_torch_data._sources.sparse import Sparse
from dask_torch_data._sources.table import Origin, Table
from dask_torch_data._stores.base import ChunkBackend, OnDemandBackend
from dask_torch_data._stores.held import ClusterOnDemandBackend, PersistedBackend
from dask_torch_data._stores.local import LocalOnDemandBackend, MemoryBackend

_SMALL_CHUNK, _ADVISED_CHUNK = 1 << 20, 1 << 25
_MANY_READS = 8  # of each shard


@dataclasses.dataclass(eq=False)
class Input:
    """Data to open.

    Attributes
    ----------
    data
        A Dask collection, or an array or a table in memory.
    publication_id : str
        Tells publications of one recipe apart.
    is_mapped : bool
        Whether `map_rows` runs on it, so that its chunks should be spread evenly.
    given_lengths : sequence of int
        The lengths of its chunks as they were given, if neighbours have been joined since.
    """

    label: str
    data: Any
    on_demand: bool = False
    publication_id: str = ""
    is_mapped: bool = False
    given_lengths: Sequence[int] = ()


class Opener:
    """Opens inputs as ``sources``. If its ``with`` block raises, it closes their backends."""

    def __init__(self, client: Client | None, is_cached: bool) -> None:
        self.sources: dict[Input, Chunked] = {}
        self._client, self._is_cached = client, is_cached
        self._endpoint = Endpoint.of(client) if client else None
        self._backends = contextlib.ExitStack()
        self._cluster = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if self._endpoint:
            with hiding_secrets():
                self._connections = self._cluster.enter_context(self._endpoint.joined())
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        with self._cluster:
            if error_type:
                self._backends.close()

    def shuffles(self, keys: list[Key]) -> Sequence[str]:
        """Return the names of the shuffles behind some futures. This is a `Lineage`."""
        return self._connections.session.call("shuffles", keys=keys) if self._endpoint else ()

    def open_in_memory(self, wanted: list[Input]) -> None:
        if wanted:
            labels = [one.label for one in wanted]
            backend = MemoryBackend(labels, labels, [one.data for one in wanted])
            ranges = [range(chunk, chunk + 1) for chunk in range(len(wanted))]
            self._make_sources(backend, wanted, ranges, backend.describe(range(len(wanted))))

    def open_collections(self, wanted: list[Input]) -> None:
        if self._client:
            wait_until_submitted([one.data for one in wanted])
        # What is in memory already stays there, whatever persist says.
        on_demand = [one for one in wanted if one.on_demand and not is_persisted(one.data)]
        persisted = [one for one in wanted if one not in on_demand]
        labels = [one.label for one in persisted + on_demand]
        data = named_alike_everywhere([one.data for one in persisted + on_demand])
        kept = paired_recipe(data[: len(persisted)], labels, self.shuffles)
        if self._client and (current := stamped(kept)) is not kept:
            kept = current  # its shuffles run anew, and so differ from those already in memory
            refuse_if_unpaired([kept], labels, self.shuffles)
        if on_demand:
            loaded = _on_demand_recipe(on_demand, data[len(persisted) :])
            refuse_if_not_repeatable(loaded, labels[len(persisted) :])
            refuse_if_unpaired([kept, loaded], labels, self.shuffles)
            if self._client:
                loaded = stamped(loaded)
            elif self._is_cached:  # under the state that its files have now
                loaded = reopened(loaded)
        if self._client:
            metas = [graph_compat.meta_of(one.data) for one in wanted]
            require_cluster(self._client, [metas, kept.graph, on_demand and loaded.graph])
        if persisted:
            self._open_persisted(persisted, kept)
        if on_demand:
            self._open_on_demand(on_demand, loaded)

    def _open_persisted(self, wanted: list[Input], recipe: Recipe) -> None:
        labels = [one.label for one in wanted]
        self._refuse_futures_with_no_cluster(recipe, labels)
        to_compute = [
            one for one, keys in zip(wanted, recipe.outputs, strict=True) if keys[0] in recipe.graph
        ]
        if to_compute:
            whose = "the cluster" if self._endpoint else "this machine"
            refuse_if_too_large(to_compute, self._memory(), whose)
            recipe = _with_publication_keys(recipe, to_compute)
        chunks, chunk_labels = range(len(recipe.keys)), recipe.for_each_chunk(labels)
        backend: ChunkBackend
        if self._endpoint is None:
            values = recipe.compute_here(chunks, threads=True)
            backend = MemoryBackend(recipe.keys, chunk_labels, values)
        else:
            backend = PersistedBackend(recipe.keys, chunk_labels, self._endpoint)
            self._backends.callback(backend.close)
            backend.compute(recipe)
            for one, own in zip(wanted, recipe.ranges, strict=True):
                if one.is_mapped:
                    backend.spread(own)
            backend.cluster.connect().probe(backend.locations.workers)
        self._make_sources(backend, wanted, recipe.ranges, backend.describe(chunks))

    def _open_on_demand(self, wanted: list[Input], recipe: Recipe) -> None:
        recipe = _with_publication_keys(recipe, wanted)
        backend = self._on_demand_backend(wanted, recipe)
        backend.folders = folders_read(recipe)
        if self._is_cached:
            # Equal keys may give other values later, unless files or a publication say otherwise.
            states = [
                state_of_files(recipe.only(keys)) or one.publication_id
                for one, keys in zip(wanted, recipe.outputs, strict=True)
            ]
            backend.version = "".join(states) if all(states) else uuid.uuid4().hex
        metas: list[ChunkMeta] = []
        for one, chunks in zip(wanted, recipe.ranges, strict=True):
            _warn_of_small_chunks(one.data, one.label)
            metas += _describe_on_demand(one.data, backend, chunks)
        self._make_sources(backend, wanted, recipe.ranges, metas)

    def _on_demand_backend(self, wanted: list[Input], whole: Recipe) -> OnDemandBackend:
        labels, endpoint = [one.label for one in wanted], self._endpoint
        self._refuse_futures_with_no_cluster(whole, labels)
        graph, is_remote = with_direct_reads(whole.graph)
        whole, chunk_labels = dataclasses.replace(whole, graph=graph), whole.for_each_chunk(labels)
        with contextlib.ExitStack() as held:
            label = " and ".join(labels)
            recipe = with_common_results(whole, label, self._memory(), endpoint, held)
            if endpoint is None:
                local = LocalOnDemandBackend(recipe, chunk_labels, is_remote)
                self._backends.callback(local.close)
                return local
            common = whole.only([key for key in recipe.inputs if key in whole.graph])
            publications = [one.publication_id for one in wanted]
            backend = ClusterOnDemandBackend(recipe, chunk_labels, endpoint, common, publications)
            self._backends.callback(backend.close)
            backend.open(recipe.inputs)
        return backend

    def _make_sources(
        self,
        backend: ChunkBackend,
        wanted: list[Input],
        ranges: list[range],
        metas: list[ChunkMeta],
    ) -> None:
        backend.expect(metas)
        for one, chunks in zip(wanted, ranges, strict=True):
            own = metas[chunks.start : chunks.stop]
            source = self.sources[one] = _source_of(one.data, one.label, backend, chunks.start, own)
            source.expect_sizes([meta["sizes"] for meta in own])
            source.given_lengths = one.given_lengths
            if isinstance(source, Table):
                source.origin = Origin(one.data, len(own))

    def _memory(self) -> int:
        if self._endpoint is None:
            return MEMORY_LIMIT
        return self._connections.session.call("capacity")["memory"]

    def _refuse_futures_with_no_cluster(self, recipe: Recipe, labels: list[str]) -> None:
        if self._endpoint is None and recipe.inputs:
            raise DataUnavailableError(
                f"{' or '.join(labels)} was persisted on a cluster, but no cluster is known. "
                f"{HOW_TO_CONNECT}"
            )


def _on_demand_recipe(wanted: list[Input], collections: list[DaskCollection]) -> Recipe:
    """Where it joins an array's chunks, that array takes the place of the input's data."""
    copied = _narrow_ones_copied(collections)
    recipe = Recipe.of(copied, on_demand=True)
    joined = with_neighbours_joined(copied, recipe)
    for one, before, after in zip(wanted, copied, joined, strict=True):
        if after is not before:
            one.data, one.given_lengths = after, before.chunks[0]
    return recipe if all(map(operator.is_, joined, copied)) else Recipe.of(joined, on_demand=True)


def _narrow_ones_copied(collections: Sequence[DaskCollection]) -> list[DaskCollection]:
    """Return equal collections, in which a chunk of labels is no view of a chunk of features.

    The chunks of a small source stay in memory for a whole epoch, and would keep the others there.
    """
    widths = [
        math.prod(one.shape[1:]) if is_array(one) else len(_dtypes(one)) for one in collections
    ]
    pairs = zip(collections, widths, strict=True)
    return [_copied(one) if width < max(widths) else one for one, width in pairs]


def _copied(collection: DaskCollection) -> DaskCollection:
    for_each_chunk = collection.map_blocks if is_array(collection) else collection.map_partitions
    return for_each_chunk(M.copy, meta=graph_compat.meta_of(collection))


def _with_publication_keys(recipe: Recipe, wanted: list[Input]) -> Recipe:
    publication_id = "".join(one.publication_id for one in wanted)
    return recipe.renewed(publication_id) if publication_id else recipe


def refuse_if_too_large(wanted: Sequence[Input], memory: int, whose: str) -> None:
    nbytes = sum(_least_bytes(one.data) for one in wanted)
    if memory and nbytes > memory:
        raise TooLargeError(
            f"Persisted data must fit in memory, but {' with '.join(one.label for one in wanted)} "
            f"takes at least {format_bytes(nbytes)}, and {whose} has {format_bytes(memory)}. Pass "
            "persist=False to read chunks on demand, and shuffle='block' to the sampler. If more "
            "workers are on their way, wait for them first."
        )


def _least_bytes(collection: DaskCollection) -> int:
    """Return a size that the collection is known to reach in memory."""
    meta = graph_compat.meta_of(collection)
    if is_array(collection):
        known = isinstance(meta, np.ndarray) and not math.isnan(collection.size)
        return int(collection.nbytes) if known else 0
    width = sum(dtype.itemsize for dtype in _dtypes(collection) if isinstance(dtype, np.dtype))
    return width * sum(graph_compat.stored_lengths(collection) or [0])


def _warn_of_small_chunks(collection: DaskCollection, label: str) -> None:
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
                stacklevel=7,
            )


def declared_shapes(collection: DaskCollection) -> list[tuple[int, ...]] | None:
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


def _describe_on_demand(
    collection: DaskCollection, backend: ChunkBackend, chunks: range
) -> list[ChunkMeta]:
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


def _source_of(
    data: Any, label: str, backend: ChunkBackend, first: int, metas: list[ChunkMeta]
) -> Chunked:
    """Return the source for ``data``, whose chunks begin at ``first`` in ``backend``."""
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
        column = unite(by_column[0])
    else:
        column = unite([(holds, dtype, ()) for holds, dtype, _ in by_column[0]])
        column = column._replace(shape=tuple(map(sum, sizes[1:])))
    if kind == "sparse":
        return Sparse(backend, label, first, sizes, [column])
    if is_array(data) and np.can_cast(column.dtype, data.dtype, "equiv"):
        # Pickling may have changed the byte order of some chunks.
        column = column._replace(dtype=data.dtype)
    return Dense(backend, label, first, sizes, [column])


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


def _dtypes(frame: Frame) -> list[object]:
    return list(frame.dtypes) if frame.ndim == 2 else [frame.dtype]
