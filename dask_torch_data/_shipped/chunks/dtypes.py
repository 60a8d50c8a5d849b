"""Joins and converts dtypes without changing a value."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
from numpy.typing import DTypeLike


def promoted(dtypes: set[np.dtype]) -> np.dtype | None:
    """Return the dtype that NumPy would join these into, unless it changes what they mean.

    It may still round some values, which `exactly_as` tells.
    """
    if len(dtypes) == 1:
        return next(iter(dtypes))
    if len(set(map(_family, dtypes))) != 1:
        return None
    try:
        return np.result_type(*dtypes)
    except (TypeError, OverflowError):
        return None


def exactly_as(array: np.ndarray, dtype: DTypeLike) -> np.ndarray | None:
    """Return the array in this dtype, or ``None`` if that would change one of its values.

    NaN stays NaN. Numbers, times and text never become each other. The result may be ``array``.
    """
    dtype = np.dtype(dtype)
    if np.can_cast(array.dtype, dtype, "equiv"):
        return array.astype(dtype, copy=False)
    if not array.size:
        return np.empty(array.shape, dtype)
    if dtype.kind == "O":  # astype would turn nanoseconds into integers
        items = array.flat if array.dtype.kind in "mM" else array.astype(object).flat
        return np.fromiter(items, object, array.size).reshape(array.shape)
    if array.dtype.kind != "O" and _family(array.dtype) != _family(dtype):
        return None
    if dtype.names:
        out = np.empty(array.shape, dtype)
        for name in dtype.names:
            field = exactly_as(array[name], dtype[name].base) if array.dtype.names else None
            if field is None or field.shape != out[name].shape:
                return None
            out[name] = field
        return out
    if array.dtype.kind == "O" and _family(dtype) == "number":  # Python compares them exactly
        numbers = (one.item() if isinstance(one, np.number) else one for one in array.flat)
        array = np.fromiter(numbers, object, array.size).reshape(array.shape)
    try:
        with np.errstate(all="ignore"):
            cast = _cast(array, dtype)
            if _holds(dtype, array.dtype):
                return cast
            kept = (cast == array) & (_cast(cast, array.dtype) == array)
            return cast if (kept | ((cast != cast) & (array != array))).all() else None
    except (TypeError, ValueError, OverflowError):
        return None


def may_have_rounded(array: np.ndarray) -> bool:
    """Tell whether these are floats so large that an integer among them may have been changed."""
    if array.dtype.kind not in "fc" or array.real.itemsize < 8:
        return False
    sizes = abs(array.real)
    return bool(((sizes >= 2.0**53) & (sizes <= 2.0**64)).any())


def _family(dtype: np.dtype) -> Hashable:
    return "number" if dtype.kind in "biufc" else dtype.names or dtype.kind


def _holds(dtype: np.dtype, other: np.dtype) -> bool:
    """Like ``np.can_cast``, for which float64 holds int64, and nanoseconds hold all years."""
    if other.kind in "iu" and dtype.kind in "fc":
        return np.iinfo(other).max <= 2 ** (np.finfo(dtype).nmant + 1)
    return np.can_cast(other, dtype, "safe" if other.kind in "biufcSU" else "equiv")


def _cast(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if array.dtype.kind == "c" and dtype.kind not in "cO":
        array = array.real
    if array.dtype.kind in "fO" and dtype.kind in "iu":
        low, high = array.ravel()[[array.argmin(), array.argmax()]].tolist()
        if not np.iinfo(dtype).min <= low <= high <= np.iinfo(dtype).max:
            raise OverflowError  # some processors would give the nearest integer, which looks equal
    return array.astype(dtype)
