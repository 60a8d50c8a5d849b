"""Opens a chunk for taking rows, and tells its shape, size, row labels and fingerprint.

None of those depends on where the values lie in memory. The size decides the block order, which
saved states point into, so it is counted alike in every release, however a column is held.
"""

from __future__ import annotations

import datetime
import hashlib
import numbers
import pickle
import sys
import uuid
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

import numpy as np

from dask_torch_data._shipped.chunks.buffers import raw
from dask_torch_data._shipped.chunks.columns import Column, PlainColumn, classify, unreadable
from dask_torch_data._shipped.chunks.extension import (
    ARROW_ERRORS,
    Given,
    Kept,
    arrow_type,
    as_numpy,
    for_reading,
    masks_missing,
    unwrapped,
)
from dask_torch_data._shipped.chunks.ragged import InPieces, Ragged, as_ragged, join

if TYPE_CHECKING:
    import pandas as pd
    from scipy.sparse import csr_array, sparray

Chunk: TypeAlias = "np.ndarray | pd.DataFrame | pd.Series | sparray"
Opened: TypeAlias = "Kept | list[Kept] | csr_array"  # an array, a table or a sparse matrix
Schema = tuple[str, tuple[int, ...], tuple[Hashable, ...]]  # its kind, shape and column labels

READABLE = ("array", "sparse", "series", "frame")

_BYTES_AT_ONCE, _OBJECTS_AT_ONCE = 1 << 24, 512
_SHOWN_BY_REPR = (numbers.Number, np.generic, datetime.date, datetime.time, datetime.timedelta)
_POINTER = np.dtype(object).itemsize
_NONE = len("NoneType")

EVEN = 1.25  # rows count as equally large if none is above this multiple of their mean

_MOST_RUNS = 32  # in one chunk
_SAMPLES_OF_A_CHUNK, _SAMPLES_OF_A_FETCH = 512, 32
_ARRAY_OVERHEAD = sys.getsizeof(np.empty(0))
_RAGGED_OVERHEAD = 16  # for where a row starts and stops

# The number of labels, the sum of their hashes, and that sum weighted by position. Then the first
# and the last label if they only count rows: each is 0, or one more than the label before it.
Summary = tuple[int, int, int, tuple[int, int] | None]

Runs = list[tuple[int, float]]  # of rows of about one size: their number, and their memory

_WORD = 1 << 64


class _IfLoaded(TypedDict, total=False):
    row_labels: Summary | None


class ChunkMeta(_IfLoaded):
    schema: Schema
    columns: Sequence[PlainColumn]
    nbytes: int  # decides the block order, so it is always counted in the same way
    sizes: Runs
    fingerprint: int | None


def schema_of(chunk: Any) -> Schema:
    """Return a chunk's kind, shape and column labels."""
    library = type(chunk).__module__.partition(".")[0]
    if isinstance(chunk, np.ndarray | np.generic):
        return "array", chunk.shape, ()
    if hasattr(chunk, "tocsr") or library == "sparse":
        if chunk.ndim != 2 or getattr(chunk, "fill_value", 0) != 0:
            return "sparse array that is not 2-d with zeros as its fill", chunk.shape, ()
        return "sparse", chunk.shape, ()
    if library != "cudf" and hasattr(chunk, "to_numpy") and hasattr(chunk, "isna"):
        if chunk.ndim == 1:
            return "series", chunk.shape, ()
        return "frame", chunk.shape[:1], tuple(chunk.columns)
    return f"{library}.{type(chunk).__name__}", tuple(getattr(chunk, "shape", ())), ()


def same_schema(one: tuple[object, ...], other: tuple[object, ...]) -> bool:
    return one == other or repr(one) == repr(other)  # a NaN label does not equal itself


def opened(chunk: Chunk) -> Opened:
    """Return a sparse chunk as canonical CSR, an array as its one column, and a table as a list.

    Index a column with an array of rows, and pass the result to `conform`. Unless the result of
    this is the chunk itself it does not refer to the chunk, and so can be kept while that lives.
    """
    kind = schema_of(chunk)[0]
    if kind == "sparse":
        return _canonical_csr(chunk)
    if kind in ("series", "frame"):
        return list(map(for_reading, _given_columns(chunk)))
    return for_reading(chunk) if kind == "array" else chunk


def columns_in(chunk: Opened) -> list[Kept]:
    """Return the columns of an opened table, or else the array as the only one."""
    return chunk if isinstance(chunk, list) else [chunk]


def _given_columns(chunk: Chunk) -> list[Given]:
    """Return the NumPy or extension arrays in a table, or else the array itself."""
    if isinstance(chunk, np.ndarray | np.generic):
        return [chunk]
    return [unwrapped(chunk)] if chunk.ndim == 1 else [unwrapped(one) for _, one in chunk.items()]


def _canonical_csr(chunk: sparray) -> csr_array:
    from scipy.sparse import csr_array

    if not hasattr(chunk, "tocsr"):
        chunk = chunk.asformat("coo")
    csr = csr_array(chunk.tocsr())
    if not csr.has_canonical_format:
        csr = csr.copy()
        csr.sum_duplicates()
    return csr


def describe_chunk(
    chunk: Chunk, content: Opened | None = None, *, fingerprinted: bool = True
) -> ChunkMeta:
    """Describe a chunk. The result depends on its values alone, not on their place in memory.

    A caller that needs ``content = opened(chunk)`` too passes it, since opening may take a while.
    """
    schema = schema_of(chunk)
    content = opened(chunk) if content is None else content
    fingerprint = Fingerprint(with_checksum=fingerprinted)
    if schema[0] == "sparse":
        columns, sizes = _describe_matrix(content, fingerprint)
    elif schema[0] in READABLE:
        columns, sizes = _describe_columns(chunk, content, fingerprint)
    else:
        columns, sizes = [], [(0, 0)]
    return {
        "schema": schema,
        "columns": columns,
        "nbytes": fingerprint.nbytes,
        "sizes": sizes,
        "fingerprint": fingerprint.checksum if fingerprinted else None,
        "row_labels": _summary_of(chunk) if hasattr(chunk, "iloc") else None,
    }


def _describe_matrix(matrix: csr_array, fingerprint: Fingerprint) -> tuple[list[Column], Runs]:
    for array in matrix.data, matrix.indices.astype(np.int32), np.diff(matrix.indptr) + 0.0:
        fingerprint.add(array)
    sizes = _runs(matrix.shape[0], fingerprint.nbytes, lambda marks: np.diff(matrix.indptr[marks]))
    return [Column("values", matrix.dtype, matrix.shape[1:])], sizes


def _describe_columns(
    chunk: Chunk, content: Opened, fingerprint: Fingerprint
) -> tuple[list[Column], Runs]:
    in_table = isinstance(content, list)
    columns: list[Column] = []
    arrays: list[np.ndarray | Ragged] = []
    for values, held in zip(_given_columns(chunk), columns_in(content), strict=True):
        held = join(held.pieces) if isinstance(held, InPieces) else held
        try:
            arrays.append(held if isinstance(held, Ragged) else as_numpy(held))
        except ARROW_ERRORS as error:  # the table's other columns can still be read
            if arrow_type(values) is None:
                raise
            arrays.append(np.zeros(len(values), bool))
            columns.append(unreadable(values, error))
            continue
        columns.append(classify(values, arrays[-1], in_table=in_table))
        fingerprint.add(arrays[-1], masks_missing=masks_missing(values))

    def between(marks: np.ndarray) -> np.ndarray:
        """A stretch between two marks is judged by its first and last row."""
        ends = np.stack([marks[:-1], marks[1:] - 1])
        return sum(_sizes_at(column, ends).mean(axis=0) for column in arrays) * np.diff(marks)

    rows = (*arrays[0].shape, 1)[0] if arrays else 0
    if not any(one.dtype.hasobject and one.ndim for one in arrays):
        return columns, [(rows, fingerprint.nbytes)]
    return columns, _runs(rows, fingerprint.nbytes, between)


def chunk_id(key: Hashable, meta: ChunkMeta) -> int:
    """Return a number that stands for one key with one content."""
    text = repr((key, meta["schema"], meta["fingerprint"]))
    digest = hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).digest()
    return int.from_bytes(digest, "big", signed=True)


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


def _value_bytes(value: object) -> Iterator[bytes | memoryview]:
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


def memory_of(column: np.ndarray | Ragged | csr_array) -> float:
    """Return the bytes that an array, a `Ragged` or a CSR matrix takes, with the objects in it."""
    if isinstance(column, Ragged):
        return float(_ragged_sizes(column).sum())
    if not isinstance(column, np.ndarray):
        return column.data.nbytes + column.indices.nbytes
    if not column.dtype.hasobject or not len(column):
        return column.nbytes
    sample = column[:: -(-len(column) // _SAMPLES_OF_A_FETCH)]
    return column.nbytes + len(column) * sum(map(_size_of, sample)) / len(sample)


def _runs(rows: int, least: int, between: Callable[[np.ndarray], np.ndarray]) -> Runs:
    """Cut rows that take at least ``least`` bytes into runs of rows of about one size.

    ``between`` gives the size of each stretch between some rows, which is scaled up to ``least``.
    """
    if not rows:
        return [(rows, least)]
    marks = np.unique(np.linspace(0, rows, _SAMPLES_OF_A_CHUNK + 1).astype(np.int64))
    nbytes = between(marks)
    before = np.append(0, nbytes.cumsum(dtype=float))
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


def _size_of(value: object) -> float:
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


def as_labels(index: pd.Index) -> np.ndarray:
    """Return the labels of a pandas index as numbers, as NumPy's times, or as hashes in bytes."""
    import pandas

    if hasattr(index, "calendar"):  # xarray's, whose dates compare only as distances from an epoch
        return index.asi8.astype("m8[us]")
    if index.nlevels > 1:
        levels = (as_labels(index.get_level_values(n)) for n in range(index.nlevels))
        hashes = pandas.DataFrame(dict(enumerate(map(_hashes, levels))))
        return pandas.util.hash_pandas_object(hashes, index=False).to_numpy().view("S8")
    if hasattr(index, "to_timestamp"):
        index = index.to_timestamp()
    if index.dtype.kind == "M" or index.inferred_type == "date":
        times = pandas.to_datetime(index, utc=True, errors="coerce", cache=False)
        return np.asarray(pandas.DatetimeIndex(times).tz_convert(None))
    labels = np.asarray(index)
    return labels if labels.dtype.kind in "iufmM" else _hashes(labels).view("S8")


def _hashes(labels: np.ndarray) -> np.ndarray:
    from pandas.util import hash_array

    try:
        return hash_array(labels.view("u8") if labels.dtype == "S8" else labels, categorize=False)
    except (TypeError, ValueError):  # such as lists, or text that is not Unicode
        return hash_array(np.array(list(map(ascii, labels)), object), categorize=False)


def counted(labels: np.ndarray) -> tuple[int, int] | None:
    """Return the first and the last label if they only count rows."""
    if labels.dtype.kind in "iu" and ((np.diff(labels) == 1) | (labels[1:] == 0)).all():
        return int(labels[0]), int(labels[-1])
    return None


def _summary_of(table: pd.DataFrame | pd.Series) -> Summary:
    if not len(table):
        return 0, 0, 0, None
    hashes = _hashes(labels := as_labels(table.index))
    weighted = hashes @ np.arange(len(hashes), dtype=np.uint64)
    return len(hashes), int(hashes.sum()), int(weighted), counted(labels)


def joined(summaries: Iterable[Summary]) -> Summary:
    """Return the summary of consecutive chunks, which does not depend on where they are cut."""
    rows = total = weighted = 0
    ends = None
    for length, own_total, own_weighted, own_ends in summaries:
        if not length:
            continue
        if not rows:
            ends = own_ends
        elif ends and own_ends and own_ends[0] in (0, ends[1] + 1):
            ends = ends[0], own_ends[1]
        else:
            ends = None
        total, weighted = total + own_total, weighted + own_weighted + rows * own_total
        rows += length
    return rows, total % _WORD, weighted % _WORD, ends
