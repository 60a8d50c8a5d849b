"""Checks what is given to `Writer.write`, and copies it into arrays of rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from dask_torch_data._sources.inputs import is_sparse

Values = np.ndarray | dict[str, np.ndarray]

_IN_NUMPY = (torch.float16, torch.float32, torch.float64)


def as_batch(index: Any, values: Any, rows: int) -> tuple[np.ndarray, Values]:
    """Return the rows' numbers as int64, and their values as an array or a dict of arrays."""
    numbers = _as_array(index, "index")
    if numbers.ndim > 1 or (numbers.dtype.kind not in "iu" and numbers.size):
        raise TypeError(
            f"index must be the rows' numbers, but it has dtype {numbers.dtype} and shape "
            f"{numbers.shape}. Open the dataset with with_index=True, and pass the batch's index."
        )
    is_single = numbers.ndim == 0
    numbers = numbers.astype(np.int64, copy=False).reshape(-1)
    if len(numbers) and numbers.view(np.uint64).max() >= rows:  # a negative one is huge
        wrong = numbers[numbers.view(np.uint64).argmax()]
        raise IndexError(
            f"index must be from 0 to below {rows:,}, the number of rows in the result, but it "
            f"has {wrong:,}. Pass the dataset that the index came from as like=."
        )

    def checked(value: Any, subject: str) -> np.ndarray:
        array = _as_array(value, subject)[np.newaxis if is_single else ...]
        if array.shape[:1] != numbers.shape:
            raise ValueError(
                f"Each row of the index needs a value, but index has {len(numbers)} rows, and "
                f"{subject} has shape {array.shape}. Keep the batch along axis 0."
            )
        return array

    if not isinstance(values, Mapping):
        return numbers, checked(values, "values")
    if not values or not all(isinstance(key, str) and key for key in values):
        raise TypeError(
            f"A dict of values needs one or more names as its keys, but it has {list(values)}. "
            "Pass one such as {'score': scores}."
        )
    return numbers, {key: checked(value, f"values[{key!r}]") for key, value in values.items()}


def _as_array(value: Any, subject: str) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        if value.is_floating_point() and value.dtype not in _IN_NUMPY:
            value = value.float()  # which holds every bfloat16 and float8
        return (value if value.layout == torch.strided else value.to_dense()).numpy(force=True)
    if type(value) is np.ndarray and value.dtype.kind in "biufc":
        return value
    # A model's tuple of outputs would otherwise pass for a batch that has that many rows.
    has_arrays = isinstance(value, list | tuple) and any(getattr(x, "ndim", 0) for x in value)
    if not (has_arrays or is_sparse(value) or np.ma.isMaskedArray(value)):
        array = np.asarray(value)
        if array.dtype.kind in "biufcmM":
            return array
        if all(isinstance(one, str | bytes) for one in np.asarray(value, object).flat):
            return np.asarray(value, object)  # or the dtype would depend on the longest
    raise TypeError(
        f"{subject} must be a tensor or a dense array of numbers, times or strings, but it is "
        f"{value!r:.80}. Pass several outputs as a dict, such as {{'mean': mean, 'std': std}}."
    )


def row_like(values: Values) -> np.ndarray:
    """Return an array of no rows that could hold these. A dict becomes a structured dtype."""
    if isinstance(values, dict):
        return np.empty(0, [(key, one.dtype, one.shape[1:]) for key, one in values.items()])
    return np.empty((0, *values.shape[1:]), values.dtype)


def fields_of(rows: np.ndarray) -> Values:
    """Undo `row_like`, with views."""
    return {key: rows[key] for key in rows.dtype.names} if rows.dtype.names else rows


def form_of(values: Values) -> Any:
    """Return what must stay the same from one batch to the next."""
    if isinstance(values, dict):
        return {key: form_of(one) for key, one in values.items()}
    return values.dtype, values.shape[1:]


def describe(values: Values) -> str:
    if isinstance(values, dict):
        fields = (f"{key!r}: {describe(one)}" for key, one in values.items())
        return f"{{{', '.join(fields)}}}"
    return f"{values.dtype}{list(values.shape[1:]) or ''}"


def filler(fill: Any, row: np.ndarray) -> np.ndarray:
    """Return an array of one row like ``row`` that holds ``fill``, or raise if it cannot."""
    result = np.empty((1, *row.shape[1:]), row.dtype)
    fields = fields_of(result)
    if isinstance(fill, Mapping) and not (isinstance(fields, dict) and set(fill) == set(fields)):
        raise ValueError(
            f"A dict as fill needs the keys of the values, but it has {list(fill)}, and the values "
            f"are {describe(fields)}. Give it a value for each key, or pass one value for all."
        )
    for key, field in fields.items() if isinstance(fields, dict) else [(None, fields)]:
        value = fill[key] if isinstance(fill, Mapping) else fill
        if not _assign_unchanged(field, value):
            raise ValueError(
                f"fill must fit in a row, but it is {value!r:.80}, and a row is {describe(field)}. "
                "Pass a fill of that type, such as -1 for integers, or convert the values."
            )
    return result


def _assign_unchanged(field: np.ndarray, value: Any) -> bool:
    try:
        with np.errstate(all="ignore"):
            field[...] = value
    except (TypeError, ValueError, OverflowError):
        return False
    return field.dtype.kind not in "biu" or bool((field == np.asarray(value)).all())
