"""Tells what a chunk is, and opens it for taking rows."""

from __future__ import annotations

from typing import Any

import numpy as np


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
    """Return an array as it is, a sparse chunk as canonical CSR, and a table's list of columns.

    Only an array's result refers to the chunk itself, so the others can be kept while it lives.
    """
    kind = schema_of(chunk)[0]
    if kind == "sparse":
        return _canonical_csr(chunk)
    if kind == "series":
        return [unwrapped(chunk)]
    if kind == "frame":
        return [unwrapped(column) for _, column in chunk.items()]
    return chunk


def unwrapped(column: Any) -> Any:
    """Return the NumPy or extension array inside a Series or an Index."""
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def _canonical_csr(chunk: Any) -> Any:
    from scipy.sparse import csr_array

    if not hasattr(chunk, "tocsr"):
        chunk = chunk.asformat("coo")
    csr = csr_array(chunk.tocsr())
    if not csr.has_canonical_format:
        csr = csr.copy()
        csr.sum_duplicates()
    return csr
