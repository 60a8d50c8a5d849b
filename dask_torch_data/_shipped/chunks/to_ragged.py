"""Recognises the columns that a `Ragged` can stand for exactly, and converts them.

Any other column, such as uneven lists of lists or with gaps in a list, is read object by object.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
from types import NoneType
from typing import Any

import numpy as np

from dask_torch_data._shipped.chunks import arrow
from dask_torch_data._shipped.chunks.extension import dtype_of, with_fixed_axes
from dask_torch_data._shipped.chunks.ragged import InPieces, Ragged

_DTYPE, _NDIM = operator.attrgetter("dtype"), operator.attrgetter("ndim")


def for_reading(column: Any) -> Any:
    """Return the form in which a chunk's column is kept, which is often the column itself.

    Arrow's memory is used as it is, and Python's lists are far larger than an array of their
    numbers. Arrays, strings and bytes in a column of objects are left, or they would be held twice.
    """
    if type(column) is np.ndarray:
        is_candidate = column.dtype == object and column.ndim == 1
        return (is_candidate and _from_objects(column, (list,))) or column
    if getattr(column.dtype, "storage", "").startswith("pyarrow"):
        arrays = [piece for piece in column.__arrow_array__().chunks if len(piece)]
        if arrays and (tensors := _as_tensors(arrays)) is not None:
            return tensors
        pieces = list(map(_from_arrow, arrays))
        if pieces and all(pieces):
            return pieces[0] if len(pieces) == 1 else InPieces(list(filter(None, pieces)))
    return column


def as_ragged(rows: Any) -> Ragged | None:
    """Return rows of a column from `for_reading` as a `Ragged`, copying them if need be."""
    if type(rows) is np.ndarray and rows.dtype == object and rows.ndim == 1:
        return _from_objects(rows, (np.ndarray, str, bytes))
    return rows if type(rows) is Ragged else None


def _from_objects(column: np.ndarray, row_types: tuple[type, ...]) -> Ragged | None:
    if not len(column) or type(column[0]) not in (*row_types, NoneType):
        return None
    rows, missing = column.tolist(), None
    types = set(map(type, rows))
    if NoneType in types:
        missing = np.fromiter(map(operator.is_, rows, itertools.repeat(None)), bool, len(rows))
        rows, types = column[~missing].tolist(), types - {NoneType}
    if len(types) != 1 or (row_type := types.pop()) not in row_types:
        return None
    try:
        rows = list(map(str.encode, rows)) if row_type is str else rows
        if (values := _joined(rows, row_type)) is None:
            return None
    except (OverflowError, UnicodeEncodeError):
        return None
    lengths = np.zeros(len(column), np.intp)
    lengths[slice(None) if missing is None else ~missing] = np.fromiter(map(len, rows), np.intp)
    return Ragged.of_lengths(values, lengths, row_type, missing)


def _joined(rows: list[Any], row_type: type) -> np.ndarray | None:
    """Return the values of all rows, unless one dtype cannot stand for them."""
    if row_type is list:
        types = set(map(type, itertools.chain.from_iterable(rows)))
        if types not in ({int}, {float}, {bool}):
            return None
        return np.fromiter(itertools.chain.from_iterable(rows), types.pop(), sum(map(len, rows)))
    if row_type is np.ndarray:
        dtypes, first = set(map(_DTYPE, rows)), rows[0].dtype
        codes = {dtype.str[1:] for dtype in dtypes}  # without the byte order
        if len(codes) > 1 or first.char not in "?bBhHiIlLqQefd" or set(map(_NDIM, rows)) != {1}:
            return None
        if len(dtypes) == 1 and first.isnative:
            with contextlib.suppress(TypeError):  # from an array that is not contiguous
                return np.frombuffer(b"".join(rows), first)  # which takes half the time
        return np.concatenate(rows)
    return np.frombuffer(b"".join(rows), np.uint8)


def _as_tensors(pieces: list[Any]) -> np.ndarray | None:
    """Return one array for Arrow's lists of several fixed sizes, unless one has a gap."""
    sizes, leaf = arrow.list_axes(pieces[0].type)
    if len(sizes) < 2 or None in sizes or dtype_of(leaf).hasobject:
        return None
    arrays = list(map(with_fixed_axes, pieces))
    if any(map(np.ma.isMaskedArray, arrays)):
        return None
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _from_arrow(array: Any) -> Ragged | None:
    import pyarrow as pa
    import pyarrow.compute

    types, kind = pa.types, array.type
    missing = array.is_null().to_numpy(zero_copy_only=False) if array.null_count else None
    if arrow.is_list(kind):
        is_number = (types.is_integer, types.is_floating, types.is_boolean)
        if not any(test(kind.value_type) for test in is_number):
            return None
        if (values := array.flatten()).null_count:
            return None
        lengths = pa.compute.list_value_length(array).fill_null(0).to_numpy()
        return Ragged.of_lengths(values.to_numpy(zero_copy_only=False), lengths, missing=missing)
    layouts = {
        pa.string(): (str, np.int32),
        pa.large_string(): (str, np.int64),
        pa.binary(): (bytes, np.int32),
        pa.large_binary(): (bytes, np.int64),
    }
    if isinstance(kind, pa.BaseExtensionType) or kind not in layouts:
        return None
    (row_type, offset_type), (_, offsets, data) = layouts[kind], array.buffers()
    offsets = np.frombuffer(offsets, offset_type, array.offset + len(array) + 1)[array.offset :]
    if missing is not None and np.diff(offsets)[missing].any():  # Arrow allows bytes under a null
        return _from_arrow(array.take(np.arange(len(array))))
    values = np.frombuffer(data or b"", np.uint8)
    return Ragged(values, offsets.astype(np.int64, copy=False), row_type, missing)
