"""NumPy's rules for indices along one axis."""

from __future__ import annotations

import operator
from typing import Any

import dask
import numpy as np

from dask_torch_data._cluster import bounded, connect

Selection = range | np.ndarray


def is_single(index: Any) -> bool:
    return getattr(index, "ndim", None) == 0 or isinstance(index, int)


def as_indices(index: Any, length: int) -> Selection:
    """Return the rows that ``index`` selects, in range and not negative."""
    if isinstance(index, slice):
        return range(length)[index]
    if index is Ellipsis:
        return range(length)
    if isinstance(index, range) and all(0 <= end < length for end in (*index[:1], *index[-1:])):
        return index
    if isinstance(index, tuple):
        raise TypeError(
            f"A dataset has one axis, its rows, but the index is the tuple {index!r:.80}. "
            "Pass a list of rows, and index the result further."
        )
    if dask.is_dask_collection(index):
        with bounded.computing(connect.current_client()):
            index = index.compute()
    indices = np.atleast_1d(index.numpy(force=True) if hasattr(index, "is_cuda") else index)
    if indices.dtype == object and all(type(value) is int for value in indices.flat):
        raise _out_of_range(max(indices.flat, key=abs), length)
    if indices.ndim > 1:
        raise IndexError(
            f"Indices must be one-dimensional, but their shape is {indices.shape}. Flatten them."
        )
    if indices.dtype == bool and not is_single(index):
        if len(indices) != length:
            raise IndexError(
                f"A mask must have one value for each of the {length} rows, but it has "
                f"{len(indices)}. Make it from data of the same length."
            )
        return indices.nonzero()[0]
    if not len(indices):
        return np.empty(0, np.int64)
    if indices.dtype.kind not in "iu":
        raise NotAnIndexError(
            f"Indices must be integers, a slice or a mask, but got {indices.dtype}: {index!r:.80}. "
            "Convert whole numbers with int() or astype(int)."
        )
    low, high = operator.index(indices.min()), operator.index(indices.max())
    if low < -length or high >= length:
        raise _out_of_range(high if high >= length else low, length)
    indices = indices.astype(np.int64, copy=False)
    return np.where(indices < 0, indices + length, indices) if low < 0 else indices


def as_array(selection: Selection) -> np.ndarray:
    if isinstance(selection, range):
        return np.arange(selection.start, selection.stop, selection.step)
    return selection


def compose(outer: Selection, inner: Selection) -> Selection:
    """Return ``outer[inner]``, which shares no memory with ``inner``."""
    if isinstance(outer, np.ndarray):
        return outer.take(as_array(inner))
    if isinstance(inner, range):
        start = outer.start + inner.start * outer.step
        return range(start, start + len(inner) * inner.step * outer.step, inner.step * outer.step)
    return inner + outer.start if outer.step == 1 else inner * outer.step + outer.start


class NotAnIndexError(IndexError, TypeError):
    """NumPy raises the first of these for a float index, and a list the second."""


def _out_of_range(index: int, length: int) -> IndexError:
    valid = f"Use indices from {-length} to {length - 1}." if length else "It has no valid index."
    return IndexError(f"Index {index} is out of range for a dataset of {length} rows. {valid}")
