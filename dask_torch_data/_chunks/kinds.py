"""Tells what a chunk is, and opens it for taking rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from dask_torch_data._chunks.extension import unwrapped
from dask_torch_data._chunks.to_ragged import for_reading


def schema_of(chunk: Any) -> tuple[str, tuple[int, ...], tuple[Any, ...]]:
    """Return a chunk's kind, shape and column labels."""
    library = type(chunk).__module__.partition(".")[0]
    if isinstance(chunk, np.ndarray | np.generic):
        return "array", chunk.shape, ()
    if hasattr(chunk, "tocsr") or library == "sparse":
        if chunk.ndim != 2 or getattr(chunk, "fill_value", 0) != 0:
            return "sparse array that is not 2-d with zeros as its fill", chunk.shape, ()
        return "sparse", chunk.shape, ()
    if library != "cudf" and hasattr(chunk, "to_numpy") and hasattr(chunk, "isna"):
        if chunk.ndim == 1:
            return "series", chunk.shape, ()
        return "frame", chunk.shape[:1], tuple(chunk.columns)
    return f"{library}.{type(chunk).__name__}", tuple(getattr(chunk, "shape", ())), ()


def same_schema(one: tuple[Any, ...], other: tuple[Any, ...]) -> bool:
    return one == other or repr(one) == repr(other)  # a NaN label does not equal itself


def opened(chunk: Any) -> Any:
    """Return a sparse chunk as canonical CSR, an array as its one column, and a table as a list.

    Index a column with an array of rows, and pass the result to `conform`. Unless the result of
    this is the chunk itself it does not refer to the chunk, and so can be kept while that lives.
    """
    kind = schema_of(chunk)[0]
    if kind == "sparse":
        return _canonical_csr(chunk)
    if kind in ("series", "frame"):
        return list(map(for_reading, columns_of(chunk)))
    return for_reading(chunk) if kind == "array" else chunk


def columns_of(chunk: Any) -> list[Any]:
    """Return the NumPy or extension arrays in a table, or else the array itself."""
    if isinstance(chunk, np.ndarray | np.generic):
        return [chunk]
    return [unwrapped(chunk)] if chunk.ndim == 1 else [unwrapped(one) for _, one in chunk.items()]


def _canonical_csr(chunk: Any) -> Any:
    from scipy.sparse import csr_array

    if not hasattr(chunk, "tocsr"):
        chunk = chunk.asformat("coo")
    csr = csr_array(chunk.tocsr())
    if not csr.has_canonical_format:
        csr = csr.copy()
        csr.sum_duplicates()
    return csr
