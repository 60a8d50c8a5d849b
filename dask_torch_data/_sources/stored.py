"""Turns arrays that are still in storage into Dask arrays, without reading them."""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks, slices_from_chunks
from dask.tokenize import tokenize

from dask_torch_data._chunks import hdf5
from dask_torch_data._graph.chunking import LARGEST_CHUNK, chunk_bytes
from dask_torch_data._shipping import ByValue


def from_zarr(array: Any) -> Any:
    if not (array.ndim and array.size):
        return np.asarray(array[...])
    shards = getattr(array, "shards", None) or ()
    fits = shards and math.prod(shards) * array.dtype.itemsize <= LARGEST_CHUNK
    return da.from_zarr(array, chunks=_chunk_shape(array, shards if fits else array.chunks))


def from_xarray(variable: Any) -> Any:
    """Chunk a variable that was opened lazily, but without ``chunks=``."""
    stored = variable.encoding.get("preferred_chunks", {})
    shape = _chunk_shape(variable, [stored.get(dim, 1) for dim in variable.dims])
    return variable.chunk(dict(zip(variable.dims, shape, strict=True))).data


def from_hdf5(dataset: Any, label: str, on_demand: bool) -> Any:
    """An open file cannot be pickled, so each chunk opens it again by its path."""
    if not dataset:
        raise ValueError(
            f"An HDF5 file must be open when its dataset is passed, but that of {label} is "
            "closed. Pass it inside the `with h5py.File(...)` block. It may be closed afterwards."
        )
    if not (dataset.ndim and dataset.size):
        return np.asarray(hdf5.read(dataset, ()))
    if obstacle := _why_it_cannot_be_reopened(dataset):
        if on_demand:
            raise ValueError(
                f"With persist=False an HDF5 file is opened again for each chunk, but {label} "
                f"{obstacle}. Close the file and open it with h5py.File(path, 'r'), or leave out "
                "persist=False to load the dataset now."
            )
        return hdf5.read(dataset, ())
    file = dataset.file
    path, options = os.path.abspath(file.filename), {"swmr": file.swmr_mode}
    # HDF5 refuses to open a file that this process has open with other options.
    use_locks, _ = file.id.get_access_plist().get_file_locking()
    if not use_locks:
        options["locking"] = False
    read = functools.partial(ByValue(hdf5.reopen_and_read), path, options, dataset.name)
    sizes = _chunk_shape(dataset, dataset.chunks or (1,) * dataset.ndim)
    chunks = normalize_chunks(sizes, dataset.shape)
    name = f"hdf5-{tokenize(path, os.stat(path).st_mtime_ns, dataset.name, chunks)}"
    keys = itertools.product([name], *(range(len(axis)) for axis in chunks))
    graph = {key: (read, box) for key, box in zip(keys, slices_from_chunks(chunks), strict=True)}
    return da.Array(graph, name, chunks, meta=hdf5.read(dataset, (slice(0, 0),) * dataset.ndim))


def _why_it_cannot_be_reopened(dataset: Any) -> str:
    file = dataset.file
    if file.mode != "r":
        return "is in a file that is open for writing"
    if file.driver != "sec2":
        return f"is in a file that was opened with the {file.driver!r} driver"
    opened = os.fstat(file.id.get_vfd_handle())
    if not (os.path.exists(file.filename) and os.path.samestat(opened, os.stat(file.filename))):
        return f"is in a file that is no longer at {file.filename!r}"
    return ""


def _chunk_shape(array: Any, stored: Sequence[int]) -> tuple[int, ...]:
    """Join stored chunks, along the last axes first, so that a row lies in few chunks."""
    itemsize = max(array.dtype.itemsize, 1)
    elements = chunk_bytes(math.prod(array.shape) * itemsize) // itemsize
    shape = list(map(min, stored, array.shape))
    for axis in reversed(range(len(shape))):
        times = max(elements // math.prod(shape), 1)
        shape[axis] = min(shape[axis] * times, array.shape[axis])
    return tuple(shape)
