"""Rows of varying length, kept as one array of values with the offset of each row in it.

What has no exact form here, such as uneven lists of lists or a list with a gap, stays as objects.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import operator
from collections.abc import Sequence
from importlib.util import find_spec
from types import NoneType
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from dask_torch_data._shipped.chunks.buffers import BufferPool

if TYPE_CHECKING:
    import pyarrow as pa

HAS_ARROW = find_spec("pyarrow") is not None  # tables need it, but arrays of lists do not
_MOST_GUESSED = 1 << 25  # bytes
_DTYPE, _NDIM = operator.attrgetter("dtype"), operator.attrgetter("ndim")


@dataclasses.dataclass(eq=False, slots=True)
class Ragged:
    """Stands for a 1-d array of objects, whose rows are parts of ``values``.

    It is never changed, so indexing it copies no values. Users never get one: ``np.asarray`` makes
    the objects, which share nothing with it.

    Attributes
    ----------
    offsets : array of int64
        The byte at which each part begins, and the one at which the last ends.
    row_type : type
        ``np.ndarray`` or ``list`` for rows of numbers, else ``bytes``, or ``str`` for UTF-8.
    missing : array of bool, optional
        The rows that are ``None``. They have no values.
    picks : array of int, optional
        The part that each row is. By default the rows are all of the parts, in their order.
    """

    values: np.ndarray
    offsets: np.ndarray
    row_type: type = np.ndarray
    missing: np.ndarray | None = None
    picks: np.ndarray | None = None

    dtype = np.dtype(object)
    ndim = 1

    @classmethod
    def of_lengths(
        cls,
        values: np.ndarray,
        lengths: np.ndarray,
        row_type: type = np.ndarray,
        missing: np.ndarray | None = None,
    ) -> Ragged:
        """Return the rows that lie end to end in ``values``."""
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.multiply(lengths.cumsum(dtype=np.int64), values.itemsize, out=offsets[1:])
        return cls(values, offsets, row_type, missing)

    def __len__(self) -> int:
        return len(self.offsets) - 1 if self.picks is None else len(self.picks)

    def __getitem__(self, rows: np.ndarray | slice) -> Ragged:
        """Select rows by a slice, or by an array of indices that are not negative."""
        if self.picks is not None:
            picks = self.picks[rows]
        else:
            picks = rows.copy() if isinstance(rows, np.ndarray) else np.arange(len(self))[rows]
        missing = None if self.missing is None else self.missing[rows]
        return Ragged(self.values, self.offsets, self.row_type, missing, picks)

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        if self.is_text:
            array = self._as_arrow(self.row_type).to_numpy(zero_copy_only=False)
        else:
            own = self.packed(copy=True)
            items = own.values.tolist() if self.row_type is list else own.values
            bounds = itertools.pairwise((own.offsets // own.values.itemsize).tolist())
            array = np.fromiter(map(items.__getitem__, itertools.starmap(slice, bounds)), object)
        if self.missing is not None:
            array[self.missing] = None
        return array

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    @property
    def starts(self) -> np.ndarray:
        """Where each row begins in ``values``."""
        return self._of_rows(self.offsets[:-1]) // self.values.itemsize

    @property
    def lengths(self) -> np.ndarray:
        nbytes = self._of_rows(self.offsets[1:]) - self._of_rows(self.offsets[:-1])
        return nbytes // self.values.itemsize

    @property
    def is_text(self) -> bool:
        return self.row_type in (str, bytes)

    @property
    def has_missing(self) -> bool:
        return self.missing is not None and bool(self.missing.any())

    def packed(self, *, copy: bool = False) -> Ragged:
        """Return the same rows, lying end to end with no other values."""
        values, offsets = self.values, self.offsets
        if self.picks is None:
            values = values[offsets[0] // values.itemsize : offsets[-1] // values.itemsize]
            values, offsets = values.copy() if copy else values, offsets - offsets[0]
        elif HAS_ARROW:  # which copies slices of any lengths in one call, as NumPy cannot
            _, ends, data = self._as_arrow(bytes).buffers()
            offsets = np.frombuffer(ends, np.int64, len(self) + 1)
            values = np.frombuffer(data, values.dtype, offsets[-1] // values.itemsize)
        else:
            spans = map(slice, self.starts, self.starts + self.lengths)
            values = np.concatenate([values[:0], *map(values.__getitem__, spans)])
            offsets = np.append(0, self.lengths.cumsum()) * values.itemsize
        return Ragged(values, offsets, self.row_type, self.missing)

    def padded(self, width: int, fill: np.generic) -> np.ndarray:
        """Return a new 2-d array, whose ``width`` is at least that of the longest row."""
        if not (width and len(self)):
            return np.empty((len(self), width), self.values.dtype)
        rows = _slices(self.values, self.starts, width)
        small = np.min_scalar_type(width)  # which is quicker to compare
        is_beyond = np.arange(width, dtype=small) >= self.lengths.astype(small)[:, None]
        np.copyto(rows, fill, where=is_beyond)
        return rows

    def _of_rows(self, by_part: np.ndarray) -> np.ndarray:
        return by_part if self.picks is None else by_part.take(self.picks)

    def _as_arrow(self, row_type: type) -> pa.Array:
        import pyarrow as pa

        kind = pa.large_string() if row_type is str else pa.large_binary()
        buffers = [None, pa.py_buffer(self.offsets), pa.py_buffer(self.values)]
        parts = pa.Array.from_buffers(kind, len(self.offsets) - 1, buffers)
        return parts if self.picks is None else parts.take(self.picks)


class InPieces:
    """A column that Arrow holds in several arrays. Joining them would double its memory."""

    def __init__(self, pieces: list[Ragged]) -> None:
        self.pieces = pieces
        self.starts = np.cumsum([0, *map(len, pieces)])
        self.shape = (int(self.starts[-1]),)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: np.ndarray | slice) -> Ragged:
        rows = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        order = rows.argsort()
        parts = np.split(rows[order], rows[order].searchsorted(self.starts[1:-1]))
        places = zip(self.pieces, self.starts, parts, strict=False)
        taken = [piece[part - start] for piece, start, part in places if len(part)]
        return join(taken or [self.pieces[0][:0]])[order.argsort()]


class Room:
    """One array for the values of rows that arrive in runs, which saves joining the runs.

    Its size is guessed from the first run. A run that does not fit gets an array of its own.
    """

    def __init__(self, first: np.ndarray, rows: int, dtype: np.dtype, buffers: BufferPool) -> None:
        """``first`` has the lengths of the first run, and there will be ``rows`` in all."""
        later = min(1.25 * first.mean() * (rows - len(first)), _MOST_GUESSED / dtype.itemsize)
        self._array = buffers.empty((int(first.sum()) + int(later),), dtype)
        self._buffers, self._rows, self._used = buffers, 0, 0

    def for_run(self, run: slice, size: int, dtype: np.dtype) -> np.ndarray:
        """Return the place for a run's values."""
        is_next = run.start == self._rows and dtype == self._array.dtype
        if not is_next or self._used + size > len(self._array):
            return self._buffers.empty((size,), dtype)
        self._rows, self._used = run.stop, self._used + size
        return self._array[self._used - size : self._used]

    def joined(self, parts: Sequence[Ragged]) -> Ragged:
        """Return the rows of all runs, which are given in their order."""
        lengths = np.concatenate([part.lengths for part in parts])
        if len(lengths) > self._rows:
            return join(parts, self._buffers.empty((int(lengths.sum()),), parts[0].values.dtype))
        values = self._array[: self._used]
        return Ragged.of_lengths(values, lengths, parts[0].row_type, missing_in(parts))


def can_join(columns: Sequence[object]) -> TypeGuard[Sequence[Ragged]]:
    """Tell whether these are all `Ragged`, with rows of one type."""
    forms = {(one.row_type, one.values.dtype) if type(one) is Ragged else None for one in columns}
    return len(forms) == 1 and None not in forms


def join(parts: Sequence[Ragged], out: np.ndarray | None = None) -> Ragged:
    """Return the rows of all parts, with their values in a new array or in ``out``."""
    values = np.concatenate([part.packed().values for part in parts], out=out)
    lengths = np.concatenate([part.lengths for part in parts])
    return Ragged.of_lengths(values, lengths, parts[0].row_type, missing_in(parts))


def missing_in(parts: Sequence[Ragged]) -> np.ndarray | None:
    """Return which of all the parts' rows are missing, if any is."""
    if not any(part.has_missing for part in parts):
        return None
    return np.concatenate(
        [np.zeros(len(part), bool) if part.missing is None else part.missing for part in parts]
    )


def _slices(values: np.ndarray, starts: np.ndarray, width: int) -> np.ndarray:
    """Return ``values[start:start + width]`` for each start, with zeros beyond the last value."""
    last = len(values) - width  # the last start from which a whole slice fits
    if last < 0:
        return _slices(np.append(values, np.zeros(width, values.dtype)), starts, width)
    size = values.itemsize
    windows = np.ndarray((last + 1,), f"V{width * size}", values, 0, (size,))  # a slice is one item
    slices = windows[np.minimum(starts, last)].view(values.dtype).reshape(-1, width)
    if (is_late := starts > last).any():
        tail = np.append(values[last:], np.zeros(width, values.dtype))
        slices[is_late] = _slices(tail, starts[is_late] - last, width)
    return slices


def as_ragged(rows: object) -> Ragged | None:
    """Return rows as a `Ragged`, copying them if need be, or ``None`` if that would change them."""
    if type(rows) is np.ndarray and rows.dtype == object and rows.ndim == 1:
        return from_objects(rows, (np.ndarray, str, bytes))
    return rows if type(rows) is Ragged else None


def from_objects(column: np.ndarray, row_types: tuple[type, ...]) -> Ragged | None:
    """Return a copy of a 1-d array of objects, if its rows all have the same one of these types."""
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
