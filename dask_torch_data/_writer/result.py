"""Makes the Dask collection over a result's chunks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import dask.array as da
import numpy as np

from dask_torch_data._compat import graph as graph_compat
from dask_torch_data._shipped.chunks.labels import labelled, text_type
from dask_torch_data._writer.layout import Layout


def keys_of(name: str, layout: Layout, row: np.ndarray) -> list[Any]:
    trailing = () if layout.table else (0,) * (row.ndim - 1)
    return [(name, chunk, *trailing) for chunk in range(len(layout.axis.sizes))]


def collection(name: str, layout: Layout, row: np.ndarray, chunks: list[Any]) -> Any:
    """Return an array or a frame over ``chunks``, which are futures or the values themselves."""
    graph = dict(zip(keys_of(name, layout, row), chunks, strict=True))
    if not layout.table:
        sizes = tuple(layout.axis.sizes.tolist()), *((size,) for size in row.shape[1:])
        return da.Array(graph, name, sizes, meta=np.empty((0,) * row.ndim, row.dtype))
    meta = meta_for(row, layout)
    divisions = layout.table.origin.divisions if _is_lined_up(layout) else None
    return graph_compat.frame_of(graph, meta, divisions or (None,) * (len(chunks) + 1))


def check(row: np.ndarray, layout: Layout) -> None:
    """Raise now if no collection could be made of such rows."""
    if layout.table:
        meta_for(row, layout)


def suffix(layout: Layout) -> str:
    """Return the end of the chunks' name, by which a published result lines up with its table."""
    origin = layout.table.origin if layout.table else None
    if not (origin and origin.root_name and origin.declared == (None,) * (len(layout.spans) + 1)):
        return ""
    from dask_torch_data._compat.alignment import LIKE  # which imports dask.dataframe

    return LIKE + origin.root_name if _is_lined_up(layout) else ""


def for_the_user(whole: Any, layout: Layout) -> Any:
    """Return a dict for an array of a dict's values, and a frame that lines up with its table."""
    if not layout.table:
        return {key: whole[key] for key in whole.dtype.names} if whole.dtype.names else whole
    origin = layout.table.origin
    if origin.root_name is None or origin.declared is None or not _is_lined_up(layout):
        return whole
    from dask_torch_data._compat.alignment import aligned  # which imports dask.dataframe

    return aligned(whole, origin.root_name, origin.declared)


def local_indexes(layout: Layout) -> Iterator[Any]:
    """Yield the index of each chunk of the result, for a table that is not on a cluster."""
    assert layout.table
    last = index = None
    for chunk, start, stop in layout.spans:
        if chunk != last:
            last, index = chunk, layout.table.backend.index_of(chunk)
        assert index is not None
        yield index[start:stop]


def meta_for(row: np.ndarray, layout: Layout) -> Any:
    """Return an empty frame from which ``to_parquet`` infers the right schema.

    It takes any column of objects for text, so bytes and vectors are declared with their Arrow
    types. The partitions keep objects, since pandas cannot read a file made from Arrow's lists.
    """
    assert layout.table
    meta = labelled(row, layout.table.origin.index, 0, 0, layout.column)
    if row.dtype.names:
        return meta.astype({key: _declared(row[key], meta[key].dtype) for key in row.dtype.names})
    return meta.astype(_declared(row, meta.dtype))


def _declared(values: np.ndarray, dtype: Any) -> Any:
    import pandas as pd
    import pyarrow as pa

    if dtype != np.dtype(object) or values.ndim > 2:
        return dtype
    try:
        item = pa.from_numpy_dtype(np.dtype(text_type(values) or values.dtype))
    except pa.ArrowNotImplementedError:  # as for complex numbers
        return dtype
    return pd.ArrowDtype(pa.list_(item) if values.ndim == 2 else item)


def _is_lined_up(layout: Layout) -> bool:
    divisions = layout.table and layout.table.origin.divisions
    return len(divisions or ()) == len(layout.spans) + 1
