"""What the readers of Dask, xarray, AnnData, zarr and fsspec keep inside, which is not public."""

from __future__ import annotations

import copy
import functools
import logging
import operator
import os
import uuid
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

from fsspec import AbstractFileSystem
from fsspec.core import OpenFile
from fsspec.implementations.local import LocalFileSystem

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa
    import pyarrow.parquet as pq
    import xarray as xr
    from dask.dataframe import DataFrame, Series
    from dask.dataframe.dask_expr.io.parquet import ReadParquet
    from zarr.abc.store import Store
    from zarr.storage import FsspecStore

# The modules of xarray's lazy indexing and decoding, whose objects each wrap the next.
_XARRAY_LAYERS = ("xarray.core.indexing", "xarray.coding.", "xarray.backends.")
_DEEPEST = 4  # lists in lists, which may also hold themselves

logger = logging.getLogger(__name__)

# Returns an object as it is, or another that takes its place.
Replace = Callable[[Any], object]


def with_contents_replaced(value: Any, replace: Replace, depth: int = 0) -> Any:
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


def _wrapped_in(value: object) -> list[str]:
    module = str(type(value).__module__)
    if module.startswith(_XARRAY_LAYERS):
        return ["_array" if type(value).__name__ == "ZarrArrayWrapper" else "array"]
    return ["_data", "_indices", "_indptr"] if module == "anndata._core.sparse_dataset" else []


def parquet_file_system(value: Any) -> AbstractFileSystem | None:
    """Return the file system of Dask's reader of Parquet files, or ``None`` for another value."""
    return value.fs if type(value).__name__ == "ParquetFunctionWrapper" else None


def with_parquet_opener(value: Any, open_file: Callable[[str], pa.NativeFile]) -> object:
    """Make Dask's reader of local Parquet files use ``open_file``, unless the user gave options."""
    if type(parquet_file_system(value)) is not LocalFileSystem:
        return value
    if (options := value.common_kwargs.get("read", {})).get("open_file_options"):
        return value
    ours = {"open_file_options": {"open_file_func": open_file}}
    reader = copy.copy(value)
    reader.common_kwargs = {**value.common_kwargs, "read": {"pre_buffer": False} | options | ours}
    return reader


def is_in_memory(variable: xr.Variable) -> bool:
    """Whether xarray has read a variable yet."""
    return bool(variable._in_memory)


def with_data_replaced(variable: xr.Variable, replace: Replace) -> xr.Variable:
    """Like `with_contents_replaced`, for an ``xarray.Variable`` that has not been read."""
    new = variable.copy(deep=False)
    new._data = with_contents_replaced(variable._data, replace)
    return new


def lazy_data(variable: xr.Variable) -> object:
    return variable._data


class FileVariable(NamedTuple):
    path: str
    options: dict[str, object]
    name: str  # with its group


def file_variable(value: xr.backends.BackendArray) -> FileVariable | None:
    """Return what ``value`` reads, if it is xarray's reader of a variable in a named file."""
    if not str(type(value).__module__).startswith("xarray.backends."):
        return None
    store = getattr(value, "datastore", None)
    manager = getattr(store, "_manager", None)
    path, *_ = getattr(manager, "_args", None) or [None]
    if not isinstance(path, str):
        return None
    name = f"{getattr(store, '_group', None) or ''}/{value.variable_name}"
    return FileVariable(path, value.datastore._manager._kwargs, name)


def with_file_reopened(value: xr.backends.BackendArray, version: str) -> xr.backends.BackendArray:
    """Return a copy of such a reader, which shares an open file only with those of its version."""
    old = value.datastore._manager
    value = copy.copy(value)
    value.datastore = copy.copy(value.datastore)
    value.datastore._manager = manager = object.__new__(type(old))
    manager.__setstate__((*old.__getstate__()[:-1], version))
    return value


def innermost_store(store: Store) -> Store:
    """Return the Zarr store under wrappers, such as one that logs or caches."""
    from zarr.storage import WrapperStore

    return innermost_store(store._store) if isinstance(store, WrapperStore) else store


def call_file_system(store: FsspecStore, method: str, *args: str, **kwargs: object) -> Any:
    """Call the asynchronous file system of an ``FsspecStore``, on the event loop that zarr uses."""
    from zarr.core.sync import sync

    return sync(getattr(store.fs, f"_{method}")(*args, **kwargs))


def members(archive: AbstractFileSystem) -> dict[str, dict[str, Any]]:
    """Return the details of every member. ``ls`` goes through all of them for each folder."""
    archive.ls("")
    return archive.dir_cache


def file_of(filesystem: AbstractFileSystem) -> OpenFile | None:
    """Return where the archive is, if this is one that was opened by its path."""
    file = getattr(filesystem, "of", None)
    return file if isinstance(file, OpenFile) else None


def refuse_if_changed(frame: DataFrame | Series, label: str) -> None:
    """Raise if a Dask frame would hold other values than its files or its pandas object do."""
    from dask.dataframe.dask_expr.io import FromPandas
    from dask.dataframe.dask_expr.io.parquet import ReadParquet

    if any(map(_nested_integers, frame.expr.find_operations(ReadParquet))):
        for step in frame.expr.simplify().find_operations(ReadParquet):  # with the columns in use
            for field in _nested_integers(step):
                if _is_rounded(step, field):
                    raise ValueError(
                        f"Integers must stay exact, but column {field!r} of {label} has some "
                        "beyond 2**53 inside lists or structs, and nulls there make Dask round "
                        "them to float64. Pass dtype_backend='pyarrow' to read_parquet."
                    )
    texts = {name for name, dtype in _dtypes(frame) if dtype == "string"}
    for step in frame.expr.find_operations(FromPandas):
        for name, column in _columns(step.frame._data) if step.pyarrow_strings_enabled else ():
            if name in texts and column.dtype == object and (kinds := _other_than_text(column)):
                raise ValueError(
                    f"Values must stay as they are, but from_pandas turns the {kinds[0]} values of "
                    f"column {name!r} of {label} into text. Call it under dask.config.set("
                    "{'dataframe.convert-string': False}), or pass the pandas object itself. If "
                    "you want the text, call astype(str) on the pandas column."
                )


def _dtypes(frame: DataFrame | Series) -> Iterable[tuple[Hashable, object]]:
    return frame.dtypes.items() if frame.ndim == 2 else [(frame.name, frame.dtype)]


def _columns(data: pd.DataFrame | pd.Series) -> Iterable[tuple[Hashable, pd.Series]]:
    return data.items() if data.ndim == 2 else [(data.name, data)]


def _other_than_text(column: pd.Series) -> list[str]:
    kinds = set(map(type, column.dropna()))
    as_good_as_text = str | os.PathLike | uuid.UUID
    return sorted(kind.__name__ for kind in kinds if not issubclass(kind, as_good_as_text))


def _nested_integers(step: ReadParquet) -> list[str]:
    """Return the columns that are read as Python objects, and have integers of 64 bits inside."""
    import pyarrow as pa

    if step.kwargs.get("dtype_backend") == "pyarrow":  # which the declared dtypes may not show
        return []
    objects = {name for name, dtype in _dtypes(step._meta) if dtype == "object"}
    fields = [field for field in step._dataset_info["schema"] if field.name in objects]
    return [field.name for field in fields if any(True for _ in _integers(pa.nulls(0, field.type)))]


def _integers(array: pa.Array) -> Iterator[pa.Array]:
    """Yield each array of 64-bit integers in a column."""
    import pyarrow as pa

    if pa.types.is_struct(array.type):
        for field in array.flatten():
            yield from _integers(field)
    elif pa.types.is_map(array.type):
        yield from _integers(array.cast(pa.list_(array.type.field(0))))
    elif array.type.num_fields:
        yield from _integers(array.flatten())
    elif array.type in (pa.int64(), pa.uint64()):
        yield array


def _is_rounded(step: ReadParquet, name: str) -> bool:
    """Read the column only if the files' statistics leave that open."""
    import pyarrow.compute as pc

    info = step._dataset_info
    if "ds" in info:
        files = list(info["ds"].get_fragments())
    else:  # with filesystem="arrow"
        files = [one.fragment for one in info["fragments"]]
    with ThreadPoolExecutor(32) as threads:
        risks = set().union(*threads.map(lambda one: _risks(one.metadata, name), files))
    if risks != {"large", "null"}:
        return False
    logger.info("Reading %r to see if it is rounded. dtype_backend='pyarrow' saves that.", name)
    large, with_nulls = set(), set()
    for file in (one for one in files if name in one.physical_schema.names):
        for batch in file.to_batches(columns=[name]):
            for number, values in enumerate(_integers(batch[name])):
                if any(map(_is_large, pc.min_max(values).as_py().values())):
                    large.add(number)
                if values.null_count:
                    with_nulls.add(number)
            if large & with_nulls:
                return True
    return False


def _risks(footer: pq.FileMetaData, name: str) -> set[str]:
    """Tell what a file's column may have. Its statistics count an empty list as a null."""
    risks = set()
    for number, leaf in enumerate(map(footer.schema.column, range(footer.num_columns))):
        if leaf.physical_type == "INT64" and leaf.path.startswith(f"{name}."):
            for group in map(footer.row_group, range(footer.num_row_groups)):
                if (stats := group.column(number).statistics) is None:
                    return {"large", "null"}
                if stats.null_count != 0:
                    risks.add("null")
                ends = (stats.min, stats.max) if stats.has_min_max else None
                if any(map(_is_large, ends)) if ends else stats.num_values:
                    risks.add("large")
    return risks


def _is_large(value: object) -> bool:
    return isinstance(value, int) and abs(value) > 2**53
