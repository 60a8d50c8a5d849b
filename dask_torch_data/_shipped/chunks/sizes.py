"""Estimates how much memory rows take, also where they are sparse or are Python objects."""

from __future__ import annotations

import pickle
import sys
from typing import Any

import numpy as np

from dask_torch_data._shipped.chunks.ragged import Ragged

EVEN = 1.25  # rows count as equally large if none is above this multiple of their mean

_MOST_RUNS = 32  # in one chunk
_SAMPLES_OF_A_CHUNK, _SAMPLES_OF_A_FETCH = 512, 32
_ARRAY_OVERHEAD = sys.getsizeof(np.empty(0))
_RAGGED_OVERHEAD = 16  # for where a row starts and stops


def memory_of(column: Any) -> float:
    """Return the bytes that an array, a `Ragged` or a CSR matrix takes, with the objects in it."""
    if hasattr(column, "indptr"):
        return column.data.nbytes + column.indices.nbytes
    if isinstance(column, Ragged):
        return float(_ragged_sizes(column).sum())
    if not column.dtype.hasobject or not len(column):
        return column.nbytes
    sample = column[:: -(-len(column) // _SAMPLES_OF_A_FETCH)]
    return column.nbytes + len(column) * sum(map(_size_of, sample)) / len(sample)


def runs_by_size(columns: Any, least: int) -> list[tuple[int, float]]:
    """Cut a chunk into runs of rows of about one size, and return their lengths and bytes.

    ``columns`` is a CSR matrix or a list of arrays, which are known to take ``least`` bytes.
    """
    is_sparse = hasattr(columns, "indptr")
    shape = columns.shape if is_sparse else columns[0].shape if columns else (0,)
    rows = shape[0] if shape else 1
    if not rows or not (is_sparse or any(one.dtype.hasobject and one.ndim for one in columns)):
        return [(rows, least)]
    marks = np.unique(np.linspace(0, rows, _SAMPLES_OF_A_CHUNK + 1).astype(np.int64))
    if is_sparse:
        nbytes = np.diff(columns.indptr[marks]) * 1.0
    else:  # a stretch between two marks is judged by its first and last row
        ends = np.stack([marks[:-1], marks[1:] - 1])
        nbytes = sum(_sizes_at(column, ends).mean(axis=0) for column in columns) * np.diff(marks)
    before = np.append(0, nbytes.cumsum())
    before *= max(least / before[-1], 1) if before[-1] else 0
    cuts = np.unique(
        [0, *before.searchsorted(np.linspace(0, before[-1], _MOST_RUNS + 1)), len(nbytes)]
    )
    lengths, nbytes = np.diff(marks[cuts]), np.diff(before[cuts])
    if (nbytes / lengths).max() <= EVEN * before[-1] / rows:
        return [(rows, float(before[-1]))]
    return list(zip(lengths.tolist(), nbytes.tolist(), strict=True))


def _ragged_sizes(rows: Ragged) -> np.ndarray:
    """A reader keeps lists as they come, and makes objects of text at once."""
    overhead = 8 + sys.getsizeof(rows.row_type()) if rows.is_text else _RAGGED_OVERHEAD
    return rows.lengths * rows.values.itemsize + overhead


def _sizes_at(column: np.ndarray | Ragged, rows: np.ndarray) -> np.ndarray:
    if isinstance(column, Ragged):
        return _ragged_sizes(column[rows])
    sizes = np.full(rows.shape, column.nbytes / len(column))
    if column.dtype.hasobject:
        distinct, where = np.unique(rows, return_inverse=True)
        sizes += np.fromiter(map(_size_of, column[distinct]), float)[where].reshape(rows.shape)
    return sizes


def _size_of(value: Any) -> float:
    if value is None or isinstance(value, str | bytes | int | float):
        return sys.getsizeof(value)
    if isinstance(value, np.ndarray):
        return _ARRAY_OVERHEAD + memory_of(value.reshape(-1))
    if isinstance(value, list | tuple | dict):
        items = list(value.values()) if isinstance(value, dict) else value
        sample = items[:: len(items) // 4 or 1]
        return sys.getsizeof(value) + len(items) * sum(map(_size_of, sample)) / max(len(sample), 1)
    try:
        return sys.getsizeof(value) + len(pickle.dumps(value))
    except Exception:  # it can be read all the same, where it need not travel
        return sys.getsizeof(value)
