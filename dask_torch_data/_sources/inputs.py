"""Recognises the types that users pass as data, and makes Dask collections of them."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
import operator
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import dask
import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks, slices_from_chunks
from dask.tokenize import tokenize
from dask.typing import DaskCollection
from distributed import Client, Future

from dask_torch_data import _config
from dask_torch_data._cluster import bounded
from dask_torch_data._cluster.endpoint import Endpoint
from dask_torch_data._compat import readers
from dask_torch_data._compat.graph import Frame, Partition, frame_from_pandas, with_objects_kept
from dask_torch_data._errors import hiding_secrets
from dask_torch_data._graph.recipe import is_array
from dask_torch_data._graph.stores import checked
from dask_torch_data._shipped import batching
from dask_torch_data._shipped.chunks import hdf5
from dask_torch_data._shipping import ByValue

if TYPE_CHECKING:
    import h5py
    import xarray as xr
    import zarr
    from scipy.sparse import sparray

_ACCEPTED = (
    "a Dask array, Series or DataFrame, its NumPy, SciPy or pandas counterpart, a tensor, an "
    "xarray.DataArray, a zarr.Array or an h5py.Dataset"
)
FOR_A_SCALAR = "Leave it out, or repeat it for every row with numpy.broadcast_to(value, (rows,))."

_SMALLEST_CHUNK, _LARGEST_CHUNK = 1 << 16, 1 << 25
_CHUNKS = 16

InMemory: TypeAlias = "np.ndarray | sparray | Partition"
Data: TypeAlias = "DaskCollection | InMemory"


class MadeOnRead:
    """A source that only a dataset can take, since its rows are stored nowhere."""

    made_by: ClassVar[str]  # the public function that returns it


def is_a(value: object, module: str, *names: str) -> bool:
    """Like ``isinstance``, but does not import ``module``, which may not be installed."""
    types = [getattr(sys.modules.get(module), name, None) for name in names]
    return isinstance(value, tuple(filter(None, types)))


def is_pandas(value: object) -> bool:
    return is_a(value, "pandas", "Series", "DataFrame")


def is_sparse(value: object) -> bool:
    return batching.is_sparse(value) or is_a(value, "sparse", "SparseArray")


def is_dask_frame(value: object) -> bool:
    return is_a(value, "dask.dataframe", "Series", "DataFrame")


@hiding_secrets()
def as_data(value: Any, label: str, on_demand: bool = False) -> Any:
    """Return the Dask collection, or the array or table in memory, that ``value`` is or wraps.

    With ``on_demand``, nothing that is still in storage is read.
    """
    if is_a(value, "xarray", "DataArray", "Variable"):
        value = _from_xarray(value, on_demand)
    if is_a(value, "zarr", "Array"):
        value = _from_zarr(value)
    if is_a(value, "h5py", "Dataset"):
        value = _from_hdf5(value, label, on_demand)
    if is_a(value, "pandas", "Categorical"):
        value = sys.modules["pandas"].Series(value)
    if is_a(value, "torch", "Tensor"):
        value = _from_tensor(value, label)
    if is_a(value, "pandas", "Index"):
        value = value.to_series()
    if isinstance(value, np.ndarray | np.generic):
        return value if np.ma.isMaskedArray(value) else np.asarray(value)
    if dask.is_dask_collection(value):
        if is_array(value) or is_dask_frame(value):
            return value.to_series() if is_a(value, "dask.dataframe", "Index") else value
    elif is_pandas(value) or is_sparse(value):
        return value
    raise TypeError(
        f"Data must be {_ACCEPTED}, but {label} is a {type(value).__name__}. {_remedy(value)}"
    )


def _remedy(value: object) -> str:
    """Say how to turn ``value`` into data with the rows that the user means."""
    if isinstance(value, MadeOnRead):
        return f"{value.made_by} runs on each read, so pass it straight to DaskDataset."
    if isinstance(value, Mapping):
        return "Pass a mapping of sources as the dataset's only argument, or one of its values."
    if isinstance(value, numbers.Number) or is_a(value, "dask.dataframe.dask_expr", "Scalar"):
        return FOR_A_SCALAR
    if isinstance(value, list | tuple):
        return (
            "If it holds several sources, pass each as its own argument. If it holds rows, convert "
            "it with numpy.asarray, or with pandas.Series if they differ in length."
        )
    if isinstance(value, str | os.PathLike):
        return "Open a file first, as with dask.dataframe.read_parquet or dask.array.from_zarr."
    if hasattr(type(value), "to_pandas"):
        return "Convert it with to_pandas()."
    if dask.is_dask_collection(value):
        return "Convert a Bag with to_dataframe(), and a Delayed with dask.array.from_delayed."
    return "Convert an array with dask.array.from_array or numpy.asarray."


def _from_tensor(tensor: Any, label: str) -> InMemory:
    try:
        if str(tensor.layout) == "torch.strided":
            return tensor.numpy(force=True)
        from scipy.sparse import csr_array

        csr = tensor.detach().cpu().to_sparse_csr()
        parts = csr.values(), csr.col_indices(), csr.crow_indices()
        return csr_array(tuple(part.numpy() for part in parts), tuple(csr.shape))
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"Rows are NumPy or SciPy values, but {label} is a {tensor.dtype} tensor that they "
            f"cannot hold ({error}). Convert it with .{_conversion(tensor)}()."
        ) from error


def _conversion(tensor: Any) -> str:
    """Name the method that makes a tensor readable without changing its values."""
    if tensor.is_quantized:
        return "dequantize"
    if str(tensor.layout) != "torch.strided" and (tensor.ndim != 2 or tensor.dense_dim()):
        return "to_dense"
    return "cfloat" if tensor.is_complex() else "float"


def _from_zarr(array: Any) -> Data:
    from dask_torch_data._shipped.chunks.zarr import is_regular

    if not (array.ndim and array.size):
        return np.asarray(checked(array)[...])
    if not is_regular(array.metadata.to_dict()):
        # Dask would ask the array for its one chunk shape, which it does not have.
        name, chunks = f"from-zarr-{tokenize(array)}", array.write_chunk_sizes
        return _in_chunks(functools.partial(operator.getitem, array), name, chunks, array.dtype)
    shards = array.shards or ()
    fits = shards and math.prod(shards) * array.dtype.itemsize <= _LARGEST_CHUNK
    return da.from_zarr(array, chunks=_chunk_shape(array, shards if fits else array.chunks))


def _from_xarray(array: xr.DataArray | xr.Variable, on_demand: bool) -> Data:
    """A variable that was opened lazily, but without ``chunks=``, is chunked or read."""
    variable = getattr(array, "variable", array)
    if dask.is_dask_collection(variable):
        return variable.data
    if readers.is_in_memory(variable):
        return variable.data if is_sparse(variable.data) else variable.to_numpy()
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


def _from_hdf5(dataset: h5py.Dataset, label: str, on_demand: bool) -> Data:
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
    read: Callable[[tuple[slice, ...]], object],
    name: str,
    chunks: Sequence[Sequence[int]],
    dtype: np.dtype,
    inner: tuple[int, ...] = (),
) -> da.Array:
    """``read`` takes slices. ``inner`` is the shape of each element, which adds axes."""
    whole = (*chunks, *((size,) for size in inner))
    keys = itertools.product([name], *(range(len(axis)) for axis in whole))
    graph = {key: (read, box) for key, box in zip(keys, slices_from_chunks(chunks), strict=True)}
    return da.Array(graph, name, whole, meta=np.empty((0,) * len(whole), dtype))


def _has_references(dtype: np.dtype) -> bool:
    import h5py

    inner = [dtype.base[name] for name in dtype.base.names or ()]
    if isinstance(element := h5py.check_vlen_dtype(dtype.base), np.dtype):
        inner.append(element)
    return bool(h5py.check_ref_dtype(dtype.base)) or any(map(_has_references, inner))


def _why_it_cannot_be_reopened(dataset: h5py.Dataset) -> str:
    file = dataset.file
    if file.mode != "r":
        return "is in a file that is open for writing"
    if file.driver != "sec2":
        return f"is in a file that was opened with the {file.driver!r} driver"
    opened = os.fstat(file.id.get_vfd_handle())
    if not (os.path.exists(file.filename) and os.path.samestat(opened, os.stat(file.filename))):
        return f"is in a file that is no longer at {file.filename!r}"
    return ""


def _chunk_shape(
    array: zarr.Array | xr.Variable | h5py.Dataset, stored: Sequence[int]
) -> tuple[int, ...]:
    """Join stored chunks, along the last axes first, so that a row lies in few chunks."""
    itemsize = max(array.dtype.itemsize, 1)
    elements = _chunk_bytes(math.prod(array.shape) * itemsize) // itemsize
    shape = list(map(min, stored, array.shape))
    for axis in reversed(range(len(shape))):
        times = max(elements // math.prod(shape), 1)
        shape[axis] = min(shape[axis] * times, array.shape[axis])
    return tuple(shape)


def _chunk_bytes(nbytes: int) -> int:
    """Return a chunk size that spreads small data over workers, and keeps large chunks modest."""
    return min(max(nbytes // _CHUNKS, _SMALLEST_CHUNK), _LARGEST_CHUNK)


def rows_per_chunk(rows: int, nbytes: int) -> int:
    return max(1, min(rows, math.ceil(rows * _chunk_bytes(nbytes) / max(nbytes, 1))))


def as_collection(data: Any, token: str, client: Client) -> DaskCollection:
    """Return a collection whose recipe is the data itself, unless that would burden the scheduler.

    Larger data is sent straight to the workers, and has no recipe. ``token`` makes the keys.
    """
    if hasattr(data, "iloc"):
        return _frame(data, token, client)
    if hasattr(data, "tocsr") and data.ndim == 2 and not hasattr(data, "fill_value"):
        data = data.tocsr()
        nbytes = data.data.nbytes + data.indices.nbytes
    else:
        nbytes = data.nbytes
    name = f"array-{token}"
    if data.ndim == 0:
        return da.from_array(data, name=name)
    step = rows_per_chunk(data.shape[0], nbytes)
    pieces = [data[start : start + step] for start in range(0, max(data.shape[0], 1), step)]
    keys = [(name, number) + (0,) * (data.ndim - 1) for number in range(len(pieces))]
    sizes = (tuple(piece.shape[0] for piece in pieces), *((size,) for size in data.shape[1:]))
    if nbytes > _config.nbytes("recipe-limit"):
        pieces = _scattered(pieces, token, client)
    elif isinstance(data, np.ndarray) and client.scheduler.address.startswith("inproc://"):
        # Or the cluster would share the caller's memory.
        pieces = [piece.copy() for piece in pieces]
    graph = dict(zip(keys, pieces, strict=True))
    return da.Array(graph, name, sizes, meta=da.utils.meta_from_array(data))


def _scattered(pieces: list[InMemory], token: str, client: Client) -> list[Future]:
    with Endpoint.of(client).joined() as connections:

        def send(key: str, piece: InMemory) -> Future:
            future = bounded.scatter(client, key, piece)
            connections.session.call("keep", keys=[key], copies=1)  # in case its worker leaves now
            return future

        return [send(f"chunk-{token}-{number}", piece) for number, piece in enumerate(pieces)]


def _frame(data: Partition, token: str, client: Client) -> Frame:
    import dask.dataframe as dd

    index = data.index
    if index.nlevels > 1 or (index.hasnans and index.dtype.kind not in "iuf"):
        raise ValueError(
            "Dask cannot hold a MultiIndex, or missing values in an index that is not numeric, but "
            f"this index is {index[:3]!r}. Call reset_index() first."
        )
    nbytes = int(np.sum(data.memory_usage(deep=True)))
    step = rows_per_chunk(len(data), nbytes)
    if nbytes <= _config.nbytes("recipe-limit"):
        return frame_from_pandas(data, step)
    pieces = [data.iloc[start : start + step] for start in range(0, len(data), step)]
    futures = _scattered(pieces, token, client)
    return with_objects_kept(dd.from_delayed(futures, meta=data.iloc[:0], verify_meta=False))
