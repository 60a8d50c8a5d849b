"""Digests of a dataset, by which the ranks tell whether they split the same rows."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
from dask.tokenize import tokenize

from dask_torch_data._context import FetchContext
from dask_torch_data._read.view import View, indices_of, reader_of, walk
from dask_torch_data._shipped import batching
from dask_torch_data._shipped.chunks.meta import describe_chunk
from dask_torch_data._sources.map_rows import Mapped
from dask_torch_data._sources.row_reader import RowReader
from dask_torch_data._sources.source import Source

_SAMPLED, _LARGE_ROW = 64, 1 << 20

_samples: weakref.WeakKeyDictionary[Source, list[Any]] = weakref.WeakKeyDictionary()


def describe(dataset: Any) -> tuple[dict[str, str], str]:
    """Return digests of the data and the choice of rows, and one of the data's chunks."""

    def own_rows(member: Any) -> Any:
        selection = reader.rows.selection if (reader := reader_of(member)) else range(len(member))
        return repr(selection) if isinstance(selection, range) else selection

    def chosen_rows(subset: Any, inner: Any) -> Any:
        return indices_of(subset).astype(np.int64, copy=False) if readers else len(subset), inner

    readers, data, chunks = View(dataset).readers, list[Any](), []
    for reader in readers:
        for source in reader.rows.sources:
            chunks.append(source.backend.digest(source.chunks))
            is_here = source.backend is not reader.rows.on_demand
            values = chunks[-1] if source.name else is_here and _sample(source)
            data.append((list(map(int, source.shape)), values))
    selection: Any = walk(dataset, own_rows, chosen_rows, lambda _, inner: tokenize(inner))
    return {"data": tokenize(data), "selection": tokenize(selection)}, tokenize(chunks)


def _sample(source: Source) -> list[Any]:
    """Return checksums of a few stored rows, which do not depend on how the data is chunked."""
    if source not in _samples:
        stored = source.base if isinstance(source, Mapped) else source
        count = min(_SAMPLED if stored.row_bytes < _LARGE_ROW else 2, stored.shape[0])
        rows = np.linspace(0, stored.shape[0] - 1, count).astype(np.int64)
        (fetched,) = RowReader([stored]).read(rows, FetchContext())
        columns = batching.columns(batching.with_objects(fetched.cut(0, count)))
        _samples[source] = [describe_chunk(column)["fingerprint"] for column in columns]
    return _samples[source]
