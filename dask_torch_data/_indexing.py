"""Turns an index into row numbers, by the rules that NumPy has for one axis."""

from __future__ import annotations

import operator
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from dask.utils import format_bytes
from distributed.system import MEMORY_LIMIT

from dask_torch_data._errors import TooLargeError

Selection = range | np.ndarray

_LONGEST_PACKED = 1 << 18


def is_single(index: object) -> bool:
    return getattr(index, "ndim", None) == 0 or isinstance(index, int)


def refuse_single(rows: object) -> None:
    if is_single(rows):
        raise TypeError(
            f"A subset needs a slice, a mask or indices, but got the single value {rows!r}. "
            "For the first n rows, pass slice(n)."
        )


def as_indices(index: Any, length: int) -> Selection:
    """Return the rows that ``index`` selects, in range and not negative."""
    if isinstance(index, slice):
        return _from_range(range(length)[index], length)
    if index is Ellipsis:
        return range(length)
    if isinstance(index, range):
        return _from_range(index, length)
    if isinstance(index, tuple):
        raise TypeError(
            f"A dataset has one axis, its rows, but the index is the tuple {index!r:.80}. "
            "Pass a list of rows, and index the result further."
        )
    indices = np.atleast_1d(index.numpy(force=True) if hasattr(index, "is_cuda") else index)
    refuse_if_too_large(indices.size, indices.nbytes)  # a broadcast view can have any size
    if indices.ndim > 1:
        remedy = "Flatten them with reshape(-1)."
        if indices.dtype == bool:
            remedy = "Reduce a mask to one value for each row, as with any(axis=1) or all(axis=1)."
        raise IndexError(
            f"Indices must be one-dimensional, but their shape is {indices.shape}. {remedy}"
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
    python_ints = indices.dtype == object and all(type(value) is int for value in indices)
    if indices.dtype.kind not in "iu" and not python_ints:
        raise NotAnIndexError(
            f"Indices must be integers, a slice or a mask, but got {indices.dtype}: {index!r:.80}. "
            f"{_remedy(index, indices)}"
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


def split(starts: Sequence[int], indices: np.ndarray) -> list[tuple[int, np.ndarray, np.ndarray]]:
    """Divide ``indices`` between the ranges that begin at ``starts``, whose last value is the end.

    Return the number of each range that has any, their places in ``indices``, and their offsets.
    """
    if len(starts) == 2:
        return [(0, np.arange(len(indices)), indices)] if len(indices) else []
    ranges = np.searchsorted(starts, indices, "right") - 1
    order = ranges.astype(np.min_scalar_type(len(starts))).argsort(kind="stable")
    counts = np.bincount(ranges)
    numbers = counts.nonzero()[0]
    parts = zip(numbers.tolist(), np.split(order, counts[numbers].cumsum()), strict=False)
    return [(number, places, indices[places] - starts[number]) for number, places in parts]


def ranges(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return so many numbers from each of ``firsts`` on, in one array."""
    return np.arange(counts.sum()) + (firsts + counts - counts.cumsum()).repeat(counts)


def inverse(order: np.ndarray) -> np.ndarray:
    """Return the permutation that undoes ``order``."""
    where = np.empty_like(order)
    where[order] = np.arange(len(order))
    return where


def as_bytes(indices: Sequence[int]) -> bytes:
    """Return a sequence of integers as int64 bytes, and anything else as none."""
    if isinstance(indices, range) and indices[_LONGEST_PACKED:]:  # it may be too long to list
        return b""
    try:
        return b"" if type(indices[0]) is bool else struct.pack(f"{len(indices)}q", *indices)
    except (struct.error, TypeError, LookupError):
        return b""


class NotAnIndexError(IndexError, TypeError):
    """For a float index, NumPy raises ``IndexError`` and a list ``TypeError``. This is both."""


def _from_range(rows: range, length: int) -> Selection:
    """Check a range by its two ends, without listing its values."""
    if not rows:
        return range(0)
    low, high = sorted((rows[0], rows[-1]))
    if low < -length or high >= length:
        raise _out_of_range(high if high >= length else low, length)
    if low == high:  # its step may be too large for NumPy
        return range(low % length, low % length + 1)
    if low < 0 <= high:
        refuse_if_too_large(len(rows), 8 * len(rows))
        return as_array(rows) % length
    return range(rows.start + length, rows.stop + length, rows.step) if low < 0 else rows


def refuse_if_too_large(count: int, nbytes: int) -> None:
    if nbytes > MEMORY_LIMIT // 2:
        raise TooLargeError(
            f"An index must fit in half of this machine's {format_bytes(MEMORY_LIMIT)}, but its "
            f"{count:,} values take {format_bytes(nbytes)}. Pass a slice, or fewer rows at a time."
        )


def _remedy(index: object, indices: np.ndarray) -> str:
    if isinstance(index, str):
        return "To get one column, read rows first and take the column from the result."
    if isinstance(index, Iterable) and not isinstance(index, list) and not hasattr(index, "shape"):
        return "Convert it with list()."
    if indices.dtype == object and any(isinstance(value, bool | np.bool_) for value in indices):
        return "Fill the missing values of a mask, then convert it with astype(bool)."
    return "Convert row numbers with int() or astype(int), and a mask with astype(bool)."


def _out_of_range(index: int, length: int) -> IndexError:
    valid = f"Use indices from {-length} to {length - 1}." if length else "It has no valid index."
    return IndexError(f"Index {index} is out of range for a dataset of {length} rows. {valid}")
