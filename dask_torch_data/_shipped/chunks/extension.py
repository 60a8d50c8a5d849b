"""Turns pandas and Arrow arrays into NumPy arrays, without changing a value."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from dask_torch_data._shipped.chunks import arrow
from dask_torch_data._shipped.chunks.ragged import Ragged

# What Arrow raises for values that it cannot take or give to Python.
ARROW_ERRORS = (NotImplementedError, OverflowError, TypeError, ValueError)


def unwrapped(column: Any) -> Any:
    """Return the NumPy or extension array inside a Series or an Index, with a plain Arrow type."""
    if isinstance(column.dtype, np.dtype):
        return column.to_numpy()
    if (kind := arrow_type(column)) is not None and not arrow.is_plain(kind):
        import pyarrow as pa

        pieces = column.array.__arrow_array__().chunks or [pa.nulls(0, kind)]
        with contextlib.suppress(*ARROW_ERRORS):  # which `as_numpy` will meet again
            return type(column.array)(pa.chunked_array(map(arrow.plain, pieces)))
    return column.array


def arrow_type(values: Any) -> Any:
    """Return the type of a column whose dtype is a ``pandas.ArrowDtype``, or else ``None``."""
    return values.dtype.pyarrow_dtype if type(values.dtype).__name__ == "ArrowDtype" else None


def as_numpy(values: Any) -> np.ndarray:
    """Return ``values`` as an array, masked where a value is missing and NumPy cannot say so."""
    if isinstance(values, np.ndarray | np.generic | Ragged):
        return values if np.ma.isMaskedArray(values) else np.asarray(values)
    import pandas as pd

    dtype = values.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        if not len(dtype.categories):
            return np.full(len(values), None)
        known = as_numpy(unwrapped(dtype.categories)[np.maximum(values.codes, 0)])
        return _masked(known, values.codes < 0)
    if isinstance(dtype, pd.DatetimeTZDtype):
        return values.tz_convert(None).to_numpy()
    if isinstance(dtype, pd.SparseDtype):
        if dtype.subtype.kind not in "biu" or not pd.isna(dtype.fill_value):
            return np.asarray(values)
        dense, missing = np.zeros(len(values), dtype.subtype), np.asarray(values.isna())
        dense[~missing] = values.sp_values  # pandas would make floats of them
        return _masked(dense, missing)
    if isinstance(dtype, pd.ArrowDtype):
        return from_arrow(arrow.plain(values.__arrow_array__().combine_chunks()))
    if dtype.kind in "biuf":
        zero = dtype.numpy_dtype.type(0).item()
        return _masked(values.to_numpy(dtype.numpy_dtype, na_value=zero), values.isna())
    return _masked(values.to_numpy(object), values.isna())


def masks_missing(values: Any) -> bool:
    """Tell whether `as_numpy` masks the missing rows of this column of text, or gives ``None``."""
    return type(values.dtype).__name__ == "StringDtype"


def objects(values: Any) -> np.ndarray:
    """Return a 1-d array that holds each item of ``values`` as it is."""
    return np.fromiter(values, object, len(values))


def _masked(values: np.ndarray, missing: np.ndarray) -> np.ndarray:
    return np.ma.MaskedArray(values, missing) if missing.any() else values


def from_arrow(array: Any) -> np.ndarray:
    """Return a 1-d array for a plain Arrow array."""
    import pyarrow as pa
    import pyarrow.compute

    types, kind = pa.types, array.type
    if types.is_dictionary(kind):
        return from_arrow(array.dictionary_decode())
    if types.is_timestamp(kind) or types.is_duration(kind) or types.is_date(kind):
        return array.to_numpy(zero_copy_only=False)
    if types.is_floating(kind):
        return array.to_numpy(zero_copy_only=False)
    missing = array.is_null().to_numpy(zero_copy_only=False)
    if types.is_integer(kind) or types.is_boolean(kind):
        filled = array.fill_null(False if types.is_boolean(kind) else 0)
        return _masked(filled.to_numpy(zero_copy_only=False), missing)
    if arrow.is_list(kind) and len(array):
        flat = with_fixed_axes(array.flatten())
        if not flat.dtype.hasobject or arrow.is_list(kind.value_type):
            lengths = pa.compute.list_value_length(array).fill_null(0).to_numpy()
            parts = np.split(flat, np.cumsum(lengths)[:-1])
            if np.ma.isMaskedArray(flat):
                parts = [_masked(np.ma.getdata(part), np.ma.getmaskarray(part)) for part in parts]
            lists = objects(parts)
            lists[missing] = None
            return lists
    return objects(array.to_pylist())


def with_fixed_axes(array: Any) -> np.ndarray:
    """Like `from_arrow`, but lists of numbers whose type fixes their size become axes."""
    sizes, leaf = arrow.list_axes(array.type)
    if not sizes or None in sizes or dtype_of(leaf).hasobject:
        return from_arrow(array)
    rows = with_fixed_axes(array.flatten()).reshape(len(array) - array.null_count, *sizes)
    if not array.null_count:
        return rows
    with_gaps = np.ma.masked_all((len(array), *sizes), rows.dtype)
    with_gaps[array.is_valid().to_numpy(zero_copy_only=False)] = rows
    return with_gaps


def dtype_of(kind: Any) -> np.dtype:
    """Return the dtype that `from_arrow` gives for a type."""
    import pyarrow as pa

    return np.dtype(object) if kind.num_fields else from_arrow(pa.nulls(0, kind)).dtype
