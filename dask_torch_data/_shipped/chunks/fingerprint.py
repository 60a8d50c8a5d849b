"""Checksums a column's values, and counts their bytes.

Neither depends on where the values lie in memory. The count decides the block order, which saved
states point into, so it is the same in every release, however a column is held.
"""

from __future__ import annotations

import datetime
import numbers
import uuid
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from dask_torch_data._shipped.chunks.buffers import raw
from dask_torch_data._shipped.chunks.ragged import Ragged
from dask_torch_data._shipped.chunks.to_ragged import as_ragged

_BYTES_AT_ONCE, _OBJECTS_AT_ONCE = 1 << 24, 512
_SHOWN_BY_REPR = (numbers.Number, np.generic, datetime.date, datetime.time, datetime.timedelta)
_POINTER = np.dtype(object).itemsize
_NONE = len("NoneType")


class Fingerprint:
    """The ``checksum`` and ``nbytes`` of the columns that have been added."""

    def __init__(self, *, with_checksum: bool) -> None:
        self.checksum = self.nbytes = 0
        self._with_checksum = with_checksum

    def add(self, column: np.ndarray | Ragged, *, masks_missing: bool = False) -> None:
        """Add a column. ``masks_missing`` tells that `as_numpy` would mask its missing rows."""
        if isinstance(column, Ragged):
            self.nbytes += _POINTER * len(column)
            self._add_ragged(column, masks_missing)
            return
        self.nbytes += column.nbytes
        if type(column) is np.ndarray and column.dtype == object and column.ndim == 1:
            for start in range(0, len(column), _OBJECTS_AT_ONCE):
                rows = column[start : start + _OBJECTS_AT_ONCE]
                if ragged := as_ragged(rows):
                    self._add_ragged(ragged, masks_missing=False)
                else:
                    self.nbytes += self._hash(rows)
        elif column.dtype.hasobject:
            self.nbytes += self._hash(column)
        elif self._with_checksum:
            self._hash(column)

    def _add_ragged(self, rows: Ragged, masks_missing: bool) -> None:
        """Count what `_value_bytes` would yield for the objects that these rows stand for."""
        values = rows.packed().values
        missing = np.flatnonzero([] if rows.missing is None else rows.missing)
        self.nbytes += len(rows) + (_as_text(values) if rows.row_type is list else values.nbytes)
        if len(missing):
            self.nbytes += len(rows) + len(missing) if masks_missing else _NONE * len(missing)
        if self._with_checksum:
            for array in (values, rows.lengths, missing):
                self._hash(array)

    def _hash(self, array: np.ndarray) -> int:
        nbytes = 0
        for piece in _array_bytes(array):
            nbytes += len(piece)
            self.checksum = zlib.crc32(piece, self.checksum)
        return nbytes


def _as_text(numbers: np.ndarray) -> int:
    """Return the length of the numbers as Python prints them, with one more for each."""
    if numbers.dtype.kind != "i":
        parts = np.array_split(numbers, numbers.nbytes // _BYTES_AT_ONCE + 1)
        return sum(len(repr(part.tolist())) for part in parts) - len(numbers)
    length, lowest, highest = 2 * len(numbers), int(numbers.min()), int(numbers.max())
    for digits in range(1, len(str(highest)) if highest > 0 else 0):
        length += int(np.count_nonzero(numbers >= 10**digits))
    for digits in range(len(str(-lowest)) if lowest < 0 else 0):  # the first is for the sign
        length += int(np.count_nonzero(numbers <= -(10**digits)))
    return length


def _array_bytes(array: np.ndarray) -> Iterator[bytes | memoryview]:
    if array.dtype.names:  # field by field, since the padding between them is arbitrary
        for name in array.dtype.names:
            yield from _array_bytes(array[name])
    elif isinstance(array, np.ma.MaskedArray):
        if np.ma.is_masked(array):
            yield from _array_bytes(np.ma.getmaskarray(array))
        yield from _array_bytes(np.asarray(array.filled()))
    elif array.dtype.hasobject:
        for value in array.flat:
            yield from _value_bytes(value)
    else:
        # A long double has arbitrary padding too.
        dtype = {"g": float, "G": complex}.get(array.dtype.char, array.dtype.newbyteorder("="))
        array = np.atleast_1d(array)
        step = max(1, _BYTES_AT_ONCE * len(array) // max(array.nbytes, 1))
        for start in range(0, len(array), step):
            yield raw(np.ascontiguousarray(array[start : start + step], dtype))


def _value_bytes(value: Any) -> Iterator[bytes | memoryview]:
    # Not a pickle, which differs between equal values and would make a moved chunk look changed.
    if isinstance(value, str):
        yield value.encode(errors="backslashreplace")
    elif isinstance(value, bytes | bytearray):
        yield bytes(value)
    elif isinstance(value, (*_SHOWN_BY_REPR, uuid.UUID)):
        yield str(value).encode()
    elif isinstance(value, np.ndarray):
        yield from _array_bytes(value)
    elif isinstance(value, list | tuple | dict):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _value_bytes(item)
    else:
        yield type(value).__name__.encode()
    yield b"\0"
