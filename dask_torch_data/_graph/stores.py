"""Replaces the readers in a graph with ones that notice a missing store, or are quicker."""

from __future__ import annotations

import contextlib
import copy
import importlib.util
import logging
import os
import pathlib
import sys
from typing import TYPE_CHECKING, Any, TypeGuard

import dask.array as da
from dask.typing import DaskCollection

from dask_torch_data._compat import readers
from dask_torch_data._compat.graph import (
    Graph,
    as_patterns,
    inlined,
    objects_in,
    optimise,
    with_objects_replaced,
)
from dask_torch_data._errors import redacted
from dask_torch_data._shipped.chunks import hdf5
from dask_torch_data._shipped.server.reading import open_file
from dask_torch_data._shipping import ByValue

if TYPE_CHECKING:
    import zarr
    from zarr.abc.store import Store

logger = logging.getLogger(__name__)

_SLOWER = "zarr decodes %s, which takes longer, because %s."
_FIRST_ADDED_FILTER = 256  # HDF5 has those with lower numbers built in


def checked(value: Any) -> Any:
    """Return ``value``, or if it reads a store, an equal one that notices when that is missing.

    Zarr and HDF5 would give fill values in its place.
    """
    if is_zarr(value):
        from dask_torch_data._shipped.chunks.zarr import CheckedArray, unpickled

        if _is_relative(value.store):
            _make_absolute((value := copy.deepcopy(value)).store)
        return CheckedArray.of(value, ByValue(unpickled))
    is_hdf5 = isinstance(value, getattr(sys.modules.get("h5py"), "Dataset", ()))
    if is_hdf5 and value and value.is_virtual:  # one that is closed is false
        return hdf5.checked_dataset(value)
    if (variable := readers.file_variable(value)) and (place := hdf5_place(variable)):
        with contextlib.suppress(OSError, KeyError), hdf5.opened(*place) as dataset:
            if dataset.is_virtual or max(dataset.filter_ids, default=0) >= _FIRST_ADDED_FILTER:
                return hdf5.checked_variable(value, place, ByValue(hdf5.checked_variable))
    return value


def with_direct_reads(given: Graph) -> tuple[Graph, bool]:
    """Put in quicker readers of Zarr and Parquet, and leave the steps on top as they are.

    Also tell whether it reads a Zarr array from a server, and so waits for replies.
    """
    is_remote, opener = False, ByValue(open_file)

    def direct(value: object) -> object:
        nonlocal is_remote
        if not is_zarr(value):
            return readers.with_parquet_opener(value, opener)
        array = _direct_array(value)
        is_remote |= array is not value and not folder_of(value.store)
        return array

    graph = with_objects_replaced(given, direct)
    # As a task of its own, an array is scheduled, and sent between workers, again and again. But a
    # remote store can be too large to send with each task, since it may list all of its chunks.
    if not is_remote:
        graph = inlined(graph, {key for key in graph if graph[key] is not given[key]})
    return graph, is_remote


def _direct_array(array: zarr.Array) -> zarr.Array:
    import zarr

    from dask_torch_data._shipped.chunks.zarr import DirectArray, Unsupported, ZarrFiles, unpickled

    if zarr.__version__.startswith("3.0."):
        logger.info(_SLOWER, redacted(str(array)), "it is older than 3.1")
        return array
    try:
        ZarrFiles.of(array)
    except Unsupported as reason:
        logger.info(_SLOWER, redacted(str(array)), reason)
    is_on_a_server = isinstance(array.store, zarr.storage.FsspecStore | zarr.storage.ObjectStore)
    if is_on_a_server or folder_of(array.store):
        return DirectArray.of(array, ByValue(unpickled))
    return array


def make_paths_absolute(collection: DaskCollection) -> None:
    """Change the stores of a collection in place, before it is published to other processes."""
    patterns = as_patterns([collection]) if isinstance(collection, da.Array) else None
    for value in objects_in((patterns or optimise([collection]))[0]):
        if is_zarr(value) and _is_relative(value.store):
            _make_absolute(value.store)


def is_zarr(value: object) -> TypeGuard[zarr.Array]:
    """A subclass from elsewhere may read in a way of its own."""
    plain = getattr(sys.modules.get("zarr.core.array"), "Array", ())  # which zarr 2 lacks
    if not isinstance(value, plain):
        return False
    from dask_torch_data._shipped.chunks.zarr import CheckedArray

    return type(value) is plain or isinstance(value, CheckedArray)


def folder_of(store: Store) -> str | None:
    """Like `local_root`, whose module needs zarr to be installed."""
    from dask_torch_data._shipped.chunks.zarr import local_root

    return local_root(store)


def hdf5_place(variable: readers.FileVariable) -> hdf5.Place | None:
    """Return how h5py would open the variable, if it may be able to."""
    if not (os.path.isfile(variable.path) and importlib.util.find_spec("h5py")):
        return None
    return variable.path, {"locking": variable.options.get("locking")}, variable.name


def _is_relative(store: Store) -> bool:
    return (root := folder_of(store)) is not None and not os.path.isabs(root)


def _make_absolute(store: Any) -> None:
    if hasattr(store, "root"):
        store.root = store.root.absolute()
    else:
        store.path = pathlib.Path(store.path).absolute().as_posix()
