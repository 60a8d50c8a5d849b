"""What the readers of Dask, xarray and AnnData keep inside, which is not public."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from fsspec.implementations.local import LocalFileSystem

# The modules of xarray's lazy indexing and decoding, whose objects each wrap the next.
_XARRAY_LAYERS = ("xarray.core.indexing", "xarray.coding.", "xarray.backends.")
_DEEPEST = 4  # lists in lists, which may also hold themselves


def parquet_file_system(value: Any) -> Any:
    """Return the file system of Dask's reader of Parquet files, or ``None`` for another value."""
    return value.fs if type(value).__name__ == "ParquetFunctionWrapper" else None


def with_parquet_opener(value: Any, open_file: Callable[[str], Any]) -> Any:
    """Make Dask's reader of local Parquet files use ``open_file``, unless the user gave options."""
    if type(parquet_file_system(value)) is not LocalFileSystem:
        return value
    if (options := value.common_kwargs.get("read", {})).get("open_file_options"):
        return value
    ours = {"open_file_options": {"open_file_func": open_file}}
    reader = copy.copy(value)
    reader.common_kwargs = {**value.common_kwargs, "read": {"pre_buffer": False} | options | ours}
    return reader


def with_contents_replaced(value: Any, replace: Callable[[Any], Any], depth: int = 0) -> Any:
    """Return ``value``, or a copy of it with ``replace`` applied to what it wraps or holds.

    That reaches Zarr arrays, paths, and xarray's readers of one variable in a file.
    """
    kind = type(value)
    if kind in (list, tuple, dict) and depth < _DEEPEST:
        old = value.values() if kind is dict else value
        new = [with_contents_replaced(one, replace, depth + 1) for one in old]
        if all(map(operator.is_, new, old)):
            return value
        return kind(zip(value, new, strict=True) if kind is dict else new)
    if kind is functools.partial:
        parts = value.func, value.args, value.keywords
        func, args, keywords = new = with_contents_replaced(parts, replace, depth)
        return replace(value) if new is parts else functools.partial(func, *args, **keywords)
    for name in _wrapped_in(value):
        inner = getattr(value, name, None)
        if (changed := with_contents_replaced(inner, replace, depth)) is not inner:
            setattr(value := copy.copy(value), name, changed)
    return replace(value)


def _wrapped_in(value: Any) -> list[str]:
    module = str(type(value).__module__)
    if module.startswith(_XARRAY_LAYERS):
        return ["_array" if type(value).__name__ == "ZarrArrayWrapper" else "array"]
    return ["_data", "_indices", "_indptr"] if module == "anndata._core.sparse_dataset" else []


def is_in_memory(variable: Any) -> bool:
    """Whether xarray has read a variable yet."""
    return bool(variable._in_memory)


def with_data_replaced(variable: Any, replace: Callable[[Any], Any]) -> Any:
    """Like `with_contents_replaced`, for an ``xarray.Variable`` that has not been read."""
    new = variable.copy(deep=False)
    new._data = with_contents_replaced(variable._data, replace)
    return new


def lazy_data(variable: Any) -> Any:
    return variable._data


class FileVariable(NamedTuple):
    path: str
    options: dict[str, Any]
    name: str  # with its group


def file_variable(value: Any) -> FileVariable | None:
    """Return what ``value`` reads, if it is xarray's reader of a variable in a named file."""
    if not str(type(value).__module__).startswith("xarray.backends."):
        return None
    store = getattr(value, "datastore", None)
    manager: Any = getattr(store, "_manager", None)
    path, *_ = getattr(manager, "_args", None) or [None]
    if not isinstance(path, str):
        return None
    name = f"{getattr(store, '_group', None) or ''}/{value.variable_name}"
    return FileVariable(path, manager._kwargs, name)


def with_file_reopened(value: Any, version: str) -> Any:
    """Return a copy of such a reader, which shares an open file only with those of its version."""
    old = value.datastore._manager
    value = copy.copy(value)
    value.datastore = copy.copy(value.datastore)
    value.datastore._manager = manager = object.__new__(type(old))
    manager.__setstate__((*old.__getstate__()[:-1], version))
    return value


def innermost_store(store: Any) -> Any:
    """Return the Zarr store under wrappers, such as one that logs or caches."""
    from zarr.storage import WrapperStore

    return innermost_store(store._store) if isinstance(store, WrapperStore) else store


def call_file_system(store: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    """Call the asynchronous file system of an ``FsspecStore``, on the event loop that zarr uses."""
    from zarr.core.sync import sync

    return sync(getattr(store.fs, f"_{method}")(*args, **kwargs))
