"""Recognises the types that users pass as data, and unwraps them."""

from __future__ import annotations

import numbers
import os
import sys
from collections.abc import Mapping
from typing import Any

import dask
import numpy as np

from dask_torch_data._compat.readers import is_in_memory
from dask_torch_data._errors import hiding_secrets
from dask_torch_data._graph.recipe import is_array
from dask_torch_data._shipped import batching
from dask_torch_data._sources import stored

_ACCEPTED = (
    "a Dask array, Series or DataFrame, its NumPy, SciPy or pandas counterpart, a tensor, an "
    "xarray.DataArray, a zarr.Array or an h5py.Dataset"
)
_FOR_A_SCALAR = "Leave it out, or repeat it for every row with numpy.broadcast_to(value, (rows,))."


def is_a(value: Any, module: str, *names: str) -> bool:
    """Like ``isinstance``, but does not import ``module``, which may not be installed."""
    types = [getattr(sys.modules.get(module), name, None) for name in names]
    return isinstance(value, tuple(filter(None, types)))


def is_pandas(value: Any) -> bool:
    return is_a(value, "pandas", "Series", "DataFrame")


def is_sparse(value: Any) -> bool:
    return batching.is_sparse(value) or is_a(value, "sparse", "SparseArray")


def is_dask_frame(value: Any) -> bool:
    return is_a(value, "dask.dataframe", "Series", "DataFrame")


@hiding_secrets()
def as_data(value: Any, label: str, on_demand: bool = False) -> Any:
    """Return the Dask collection, or the array or table in memory, that ``value`` is or wraps.

    With ``on_demand``, nothing that is still in storage is read.
    """
    if is_a(value, "xarray", "DataArray", "Variable"):
        value = _from_xarray(value, on_demand)
    if is_a(value, "zarr", "Array"):
        value = stored.from_zarr(value)
    if is_a(value, "h5py", "Dataset"):
        value = stored.from_hdf5(value, label, on_demand)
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


def refuse_if_rowless(data: Any, label: str) -> None:
    if data.ndim == 0:
        raise ValueError(f"Rows run along axis 0, but {label} is 0-d. {_FOR_A_SCALAR}")


def _remedy(value: Any) -> str:
    """Say how to turn ``value`` into data with the rows that the user means."""
    if is_a(value, "dask_torch_data._sources.map_rows", "MappedRows"):
        return "map_rows runs on each read, so pass it straight to DaskDataset."
    if is_a(value, "dask_torch_data._sources.packed", "Packs"):
        return "pack cuts its rows on each read, so pass it straight to DaskDataset."
    if isinstance(value, Mapping):
        return "Pass a mapping of sources as the dataset's only argument, or one of its values."
    if isinstance(value, numbers.Number) or is_a(value, "dask.dataframe.dask_expr", "Scalar"):
        return _FOR_A_SCALAR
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


def _from_xarray(variable: Any, on_demand: bool) -> Any:
    variable = getattr(variable, "variable", variable)
    if dask.is_dask_collection(variable):
        return variable.data
    if not is_in_memory(variable):
        return stored.from_xarray(variable, on_demand)
    return variable.data if is_sparse(variable.data) else variable.to_numpy()


def _from_tensor(tensor: Any, label: str) -> Any:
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
