"""Turns arrays that are still in storage into Dask arrays, without reading them."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks, slices_from_chunks
from dask.tokenize import tokenize

from dask_torch_data._compat import readers
from dask_torch_data._graph.chunking import LARGEST_CHUNK, chunk_bytes
from dask_torch_data._graph.stores import checked
from dask_torch_data._shipped.chunks import hdf5
from dask_torch_data._shipping import ByValue


def from_zarr(array: Any) -> Any:
    from dask_torch_data._shipped.chunks.zarr_array import is_regular

    if not (array.ndim and array.size):
        return np.asarray(checked(array)[...])
    if not is_regular(array.metadata.to_dict()):
        # Dask would ask the array for its one chunk shape, which it does not have.
        name, chunks = f"from-zarr-{tokenize(array)}", array.write_chunk_sizes
        return _in_chunks(functools.partial(operator.getitem, array), name, chunks, array.dtype)
    shards = array.shards or ()
    fits = shards and math.prod(shards) * array.dtype.itemsize <= LARGEST_CHUNK
    return da.from_zarr(array, chunks=_chunk_shape(array, shards if fits else array.chunks))


def from_xarray(variable: Any, on_demand: bool) -> Any:
    """Chunk or read a variable that was opened lazily, but without ``chunks=``."""
    if not (on_demand and variable.size):
        return readers.with_data_replaced(variable, checked).to_numpy()
    stored = variable.encoding.get("preferred_chunks", {})
    shape = _chunk_shape(variable, [np.max(stored.get(dim, 1)).item() for dim in variable.dims])
    # xarray's own name would be another in each process, since it marks each opening of a file.
    steps = readers.with_contents_replaced(
        readers.lazy_data(variable), lambda one: readers.file_variable(one) or one
    )
    options = {"name": f"variable-{tokenize(steps, shape)}"}
    chunks = dict(zip(variable.dims, shape, strict=True))
    return variable.chunk(chunks, from_array_kwargs=options).data


def from_hdf5(dataset: Any, label: str, on_demand: bool) -> Any:
    """An open file cannot be pickled, so each chunk opens it again by its path."""
    if not dataset:
        raise ValueError(
            f"An HDF5 file must be open when its dataset is passed, but that of {label} is "
            "closed. Pass it inside the `with h5py.File(...)` block. It may be closed afterwards."
        )
    if _has_references(dataset.dtype):
        raise TypeError(
            f"An HDF5 reference means nothing outside its open file, but {label} "
            f"({dataset.name!r}) holds references. Read what they point to, or pass their names: "
            "[file[one].name for one in dataset]."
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
    path, options = os.path.abspath(dataset.file.filename), hdf5.options_of(dataset.file)
    read = functools.partial(ByValue(hdf5.reopen_and_read), path, options, dataset.name)
    sizes = _chunk_shape(dataset, dataset.chunks or (1,) * dataset.ndim)
    chunks = normalize_chunks(sizes, dataset.shape)
    name = f"hdf5-{tokenize(path, os.stat(path).st_mtime_ns, dataset.name, chunks)}"
    empty = hdf5.read(dataset, (slice(0, 0),) * dataset.ndim)
    return _in_chunks(read, name, chunks, empty.dtype, dataset.dtype.shape)


def _in_chunks(
    read: Callable[..., Any], name: str, chunks: Any, dtype: Any, inner: tuple[int, ...] = ()
) -> Any:
    """``read`` takes slices. ``inner`` is the shape of each element, which adds axes."""
    whole = (*chunks, *((size,) for size in inner))
    keys = itertools.product([name], *(range(len(axis)) for axis in whole))
    graph = {key: (read, box) for key, box in zip(keys, slices_from_chunks(chunks), strict=True)}
    return da.Array(graph, name, whole, meta=np.empty((0,) * len(whole), dtype))


def _has_references(dtype: np.dtype[Any]) -> bool:
    import h5py

    inner = [dtype.base[name] for name in dtype.base.names or ()]
    if isinstance(element := h5py.check_vlen_dtype(dtype.base), np.dtype):
        inner.append(element)
    return bool(h5py.check_ref_dtype(dtype.base)) or any(map(_has_references, inner))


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
