"""Sorts out what users pass as data."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import dask
import numpy as np

from dask_torch_data import _batches
from dask_torch_data._graphs.recipe import is_array

_ACCEPTED = (
    "a Dask array, Series or DataFrame, its NumPy, SciPy or pandas counterpart, a tensor, or an "
    "xarray.DataArray"
)


def is_a(value: Any, module: str, *names: str) -> bool:
    """Like ``isinstance``, without importing a library that may not be there."""
    types = [getattr(sys.modules.get(module), name, None) for name in names]
    return isinstance(value, tuple(filter(None, types)))


def is_pandas(value: Any) -> bool:
    return is_a(value, "pandas", "Series", "DataFrame")


def is_sparse(value: Any) -> bool:
    return _batches.is_sparse(value) or is_a(value, "sparse", "SparseArray")


def is_dask_frame(value: Any) -> bool:
    return is_a(value, "dask.dataframe", "Series", "DataFrame")


def as_data(value: Any, label: str) -> Any:
    """Return the Dask collection, or the array or table in memory, that ``value`` is or wraps."""
    if is_a(value, "xarray", "DataArray", "Variable"):
        value = value.data if dask.is_dask_collection(value) else _loaded(value)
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
    hint = "Convert it with numpy.asarray or dask.array.from_array."
    if isinstance(value, Mapping):
        hint = "Pass a mapping of sources as the dataset's only argument, or one of its values."
    raise TypeError(f"Data must be {_ACCEPTED}, but {label} is a {type(value).__name__}. {hint}")


def refuse_if_rowless(data: Any, label: str) -> None:
    if data.ndim == 0:
        raise ValueError(
            f"Rows run along axis 0, but {label} is 0-d. Give it an axis, with reshape(1)."
        )


def refuse_if_transposed(given: Sequence[tuple[str, Any]]) -> None:
    """Refuse xarray variables that have each other's rows along another axis."""
    named = [(label, one.dims) for label, one in given if is_a(one, "xarray", "DataArray")]
    for (label, dims), (other, rows) in itertools.permutations(named, 2):
        if rows and rows[0] in dims[1:] and rows[0] != dims[0]:
            raise ValueError(
                f"Rows run along the first dimension, but {label} starts with {dims[0]!r} and "
                f"{other} with {rows[0]!r}. Call transpose({rows[0]!r}, ...) on the data."
            )


def _loaded(variable: Any) -> Any:
    return variable.data if is_sparse(variable.data) else variable.to_numpy()


def _from_tensor(tensor: Any, label: str) -> Any:
    try:
        if str(tensor.layout) == "torch.strided":
            return tensor.numpy(force=True)
        from scipy.sparse import csr_array

        csr = tensor.detach().cpu().to_sparse_csr()
        parts = csr.values(), csr.col_indices(), csr.crow_indices()
        return csr_array(tuple(part.numpy() for part in parts), tuple(csr.shape))
    except (TypeError, RuntimeError) as error:
        raise TypeError(
            f"Rows are NumPy values, but {label} is a {tensor.dtype} tensor that NumPy cannot hold "
            f"({error}). Convert it with .float(), and convert back in batch_transform."
        ) from error
