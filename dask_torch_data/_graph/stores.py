"""Makes a missing store an error. Zarr and HDF5 would give fill values in its place."""

from __future__ import annotations

import contextlib
import copy
import importlib.util
import os
import pathlib
import sys
from typing import Any

from dask_torch_data._compat import readers
from dask_torch_data._compat.graph import Graph, optimise, with_objects_replaced
from dask_torch_data._shipped.chunks import hdf5
from dask_torch_data._shipping import ByValue

_FIRST_ADDED_FILTER = 256  # HDF5 has those with lower numbers built in


def with_stores_checked(graph: Graph) -> Graph:
    return with_objects_replaced(graph, lambda one: readers.with_contents_replaced(one, checked))


def make_paths_absolute(collection: Any) -> None:
    """Change the stores of a collection in place, before it is published to other processes."""

    def change(value: Any) -> Any:
        if is_zarr(value) and _is_relative(value.store):
            _make_absolute(value.store)
        return value

    graph, _, _ = optimise([collection])
    with_objects_replaced(graph, lambda one: readers.with_contents_replaced(one, change))


def checked(value: Any) -> Any:
    """Return ``value``, or if it reads a store, an equal one that notices when that is missing."""
    if is_zarr(value):
        from dask_torch_data._shipped.chunks.zarr_array import CheckedArray, unpickled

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


def is_zarr(value: Any) -> bool:
    """A subclass from elsewhere may read in a way of its own."""
    kind = type(value)
    is_ours = kind.__module__ == "dask_torch_data._shipped.chunks.zarr_array"
    return is_ours or (kind.__module__, kind.__name__) == ("zarr.core.array", "Array")


def is_hdf5(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("h5py"), "Dataset", ())) and bool(value)


def hdf5_place(variable: readers.FileVariable) -> tuple[str, hdf5.Options, str] | None:
    """Return how h5py would open the variable, if it may be able to."""
    if not (os.path.isfile(variable.path) and importlib.util.find_spec("h5py")):
        return None
    return variable.path, {"locking": variable.options.get("locking")}, variable.name


def _is_relative(store: Any) -> bool:
    from dask_torch_data._shipped.chunks.zarr_files import local_root

    return (root := local_root(store)) is not None and not os.path.isabs(root)


def _make_absolute(store: Any) -> None:
    if hasattr(store, "root"):
        store.root = store.root.absolute()
    else:
        store.path = pathlib.Path(store.path).absolute().as_posix()
