"""Where xarray and AnnData keep the Zarr arrays that they read, which is not public."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any


def with_arrays_replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    """Return a copy of ``value`` with ``replace`` applied to each Zarr array in it, or ``value``."""
    kind = type(value)
    library = kind.__module__.partition(".")[0]
    if library == "zarr" and kind.__name__ == "Array":
        return replace(value)
    if library == "xarray":  # layers of lazy indexing and decoding, each around the next
        name = "_array" if kind.__name__ == "ZarrArrayWrapper" else "array"
        return _with_attributes_replaced(value, [name], replace)
    if kind is functools.partial and getattr(value.func, "__name__", "") == "make_dask_chunk":
        matrix, *others = value.args
        matrix = _with_attributes_replaced(matrix, ["_data", "_indices", "_indptr"], replace)
        return functools.partial(value.func, matrix, *others, **value.keywords)
    return value


def _with_attributes_replaced(value: Any, names: list[str], replace: Callable[[Any], Any]) -> Any:
    for name in names:
        inner = getattr(value, name, None)
        if (new := with_arrays_replaced(inner, replace)) is not inner:
            setattr(value := copy.copy(value), name, new)
    return value
