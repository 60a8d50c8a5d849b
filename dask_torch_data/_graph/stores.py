"""Replaces the readers in a graph with ones that notice a missing store, or are quicker."""

from __future__ import annotations

import contextlib
import copy
import importlib.util
import logging
import os
import pathlib
import sys
from typing import Any

import dask.array as da
from dask.typing import DaskCollection

from dask_torch_data._compat import readers
from dask_torch_data._compat.graph import (
    Graph,
    as_patterns,
    inlined,
    optimise,
    with_objects_replaced,
)
from dask_torch_data._errors import redacted
from dask_torch_data._shipped.chunks import hdf5
from dask_torch_data._shipped.server.reading import open_file
from dask_torch_data._shipping import ByValue

logger = logging.getLogger(__name__)

_SLOWER = "zarr decodes %s, which takes longer, because %s."
_FIRST_ADDED_FILTER = 256  # HDF5 has those with lower numbers built in


def with_stores_checked(graph: Graph) -> Graph:
    """Make a missing store an error. Zarr and HDF5 would give fill values in its place."""
    return with_objects_replaced(graph, lambda one: readers.with_contents_replaced(one, checked))


def with_direct_reads(given: Graph) -> tuple[Graph, bool]:
    """Put in quicker readers of Zarr and Parquet, and leave the steps on top as they are.

    Also tell whether it reads a Zarr array from a server, and so waits for replies.
    """
    is_remote = False

    def direct(array: Any) -> Any:
        nonlocal is_remote
        if not is_zarr(array):
            return readers.with_parquet_opener(array, opener)
        if sys.modules["zarr"].__version__.startswith("3.0."):
            logger.info(_SLOWER, redacted(str(array)), "it is older than 3.1")
            return array
        from zarr.storage import FsspecStore, ObjectStore

        from dask_torch_data._shipped.chunks.zarr import (
            DirectArray,
            Unsupported,
            ZarrFiles,
            local_root,
            unpickled,
        )

        try:
            ZarrFiles.of(array)
        except Unsupported as reason:
            logger.info(_SLOWER, redacted(str(array)), reason)
        if not local_root(array.store):
            if not isinstance(array.store, FsspecStore | ObjectStore):
                return array
            is_remote = True
        return DirectArray.of(array, ByValue(unpickled))

    opener = ByValue(open_file)
    graph = with_objects_replaced(given, lambda one: readers.with_contents_replaced(one, direct))
    # As a task of its own, an array is scheduled, and sent between workers, again and again. But a
    # remote store can be too large to send with each task, since it may list all of its chunks.
    if not is_remote:
        graph = inlined(graph, {key for key in graph if graph[key] is not given[key]})
    return graph, is_remote


def make_paths_absolute(collection: DaskCollection) -> None:
    """Change the stores of a collection in place, before it is published to other processes."""

    def change(value: Any) -> Any:
        if is_zarr(value) and _is_relative(value.store):
            _make_absolute(value.store)
        return value

    patterns = as_patterns([collection]) if isinstance(collection, da.Array) else None
    graph = (patterns or optimise([collection]))[0]
    with_objects_replaced(graph, lambda one: readers.with_contents_replaced(one, change))


def checked(value: Any) -> Any:
    """Return ``value``, or if it reads a store, an equal one that notices when that is missing."""
    if is_zarr(value):
        from dask_torch_data._shipped.chunks.zarr import CheckedArray, unpickled

        if _is_relative(value.store):
            _make_absolute((value := copy.deepcopy(value)).store)
        return CheckedArray.of(value, ByValue(unpickled))
    if is_hdf5(value) and value.is_virtual:
        return hdf5.checked_dataset(value)
    if (variable := readers.file_variable(value)) and (place := hdf5_place(variable)):
        with contextlib.suppress(OSError, KeyError), hdf5.opened(*place) as dataset:
            if dataset.is_virtual or max(dataset.filter_ids, default=0) >= _FIRST_ADDED_FILTER:
                return hdf5.checked_variable(value, *place, ByValue(hdf5.checked_variable))
    return value


def is_zarr(value: object) -> bool:
    """A subclass from elsewhere may read in a way of its own."""
    kind = type(value)
    is_ours = kind.__module__ == "dask_torch_data._shipped.chunks.zarr"
    return is_ours or (kind.__module__, kind.__name__) == ("zarr.core.array", "Array")


def is_hdf5(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("h5py"), "Dataset", ())) and bool(value)


def hdf5_place(variable: readers.FileVariable) -> tuple[str, hdf5.Options, str] | None:
    """Return how h5py would open the variable, if it may be able to."""
    if not (os.path.isfile(variable.path) and importlib.util.find_spec("h5py")):
        return None
    return variable.path, {"locking": variable.options.get("locking")}, variable.name


def _is_relative(store: Any) -> bool:
    from dask_torch_data._shipped.chunks.zarr import local_root

    return (root := local_root(store)) is not None and not os.path.isabs(root)


def _make_absolute(store: Any) -> None:
    if hasattr(store, "root"):
        store.root = store.root.absolute()
    else:
        store.path = pathlib.Path(store.path).absolute().as_posix()
