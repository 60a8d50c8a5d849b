"""Turns pandas and Arrow arrays into NumPy arrays, without changing a value."""

from __future__ import annotations

from typing import Any

import numpy as np

from dask_torch_data._chunks.ragged import Ragged


def unwrapped(column: Any) -> Any:
    """Return the NumPy or extension array inside a Series or an Index."""
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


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
        return np.asarray(values)
    if isinstance(dtype, pd.ArrowDtype):
        return _from_arrow(values.__arrow_array__().combine_chunks())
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


def _from_arrow(array: Any) -> np.ndarray:
    import pyarrow as pa
    import pyarrow.compute

    types, kind = pa.types, array.type
    if types.is_dictionary(kind):
        return _from_arrow(array.dictionary_decode())
    if types.is_timestamp(kind) or types.is_duration(kind) or types.is_date(kind):
        return array.to_numpy(zero_copy_only=False)
    if types.is_floating(kind):
        return array.to_numpy(zero_copy_only=False)
    missing = array.is_null().to_numpy(zero_copy_only=False)
    if types.is_integer(kind) or types.is_boolean(kind):
        filled = array.fill_null(False if types.is_boolean(kind) else 0)
        return _masked(filled.to_numpy(zero_copy_only=False), missing)
    if is_arrow_list(kind):
        flat = _from_arrow(array.flatten())
        if len(array) and (not flat.dtype.hasobject or is_arrow_list(kind.value_type)):
            lengths = pa.compute.list_value_length(array).fill_null(0).to_numpy()
            lists = objects(np.split(flat, np.cumsum(lengths)[:-1]))
            lists[missing] = None
            return lists
    return objects(array.to_pylist())


def is_arrow_list(kind: Any) -> bool:
    from pyarrow import types

    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
