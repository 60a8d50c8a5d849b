"""What the readers of Dask, xarray and AnnData keep inside, which is not public."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from fsspec.implementations.local import LocalFileSystem

# The modules of xarray's lazy indexing and decoding, whose objects each wrap the next.
_XARRAY_LAYERS = ("xarray.core.indexing", "xarray.coding.", "xarray.backends.")


def with_parquet_opener(value: Any, open_file: Callable[[str], Any]) -> Any:
    """Make Dask's reader of local Parquet files use ``open_file``, unless the user gave options."""
    if type(value).__name__ != "ParquetFunctionWrapper" or type(value.fs) is not LocalFileSystem:
        return value
    if (options := value.common_kwargs.get("read", {})).get("open_file_options"):
        return value
    ours = {"open_file_options": {"open_file_func": open_file}}
    reader = copy.copy(value)
    reader.common_kwargs = {**value.common_kwargs, "read": {"pre_buffer": False} | options | ours}
    return reader


def with_arrays_replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    """Return ``value``, or a copy of it with ``replace`` applied to its Zarr arrays."""
    kind = type(value)
    if (kind.__module__, kind.__name__) == ("zarr.core.array", "Array"):
        return replace(value)
    if str(kind.__module__).startswith(_XARRAY_LAYERS):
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
