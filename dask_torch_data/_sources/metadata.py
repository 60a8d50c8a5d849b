"""Learns what a collection's chunks hold, and builds the source that reads them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import dask
import numpy as np
from dask.utils import M

from dask_torch_data._compat import graph as graph_compat
from dask_torch_data._graph.recipe import is_array
from dask_torch_data._shipped.chunks.columns import as_declared, unite
from dask_torch_data._shipped.chunks.kinds import same_schema
from dask_torch_data._shipped.chunks.meta import READABLE, ChunkMeta, describe_chunk
from dask_torch_data._sources.chunked import Chunked
from dask_torch_data._sources.dense import Dense
from dask_torch_data._sources.origin import Origin
from dask_torch_data._sources.sparse import Sparse
from dask_torch_data._sources.table import Table
from dask_torch_data._stores.base import ChunkBackend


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
