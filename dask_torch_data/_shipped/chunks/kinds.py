"""Tells what a chunk is and opens it for taking rows, as a `Ragged` where that is exact.

Any other column, such as uneven lists of lists or with gaps in a list, is read object by object.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Iterable
from types import NoneType
from typing import Any

import numpy as np

from dask_torch_data._shipped.chunks import extension
from dask_torch_data._shipped.chunks.extension import dtype_of, unwrapped, with_fixed_axes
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
    sizes, leaf = extension.list_axes(pieces[0].type)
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
    if extension.is_list(kind):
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


def schema_of(chunk: Any) -> tuple[str, tuple[int, ...], tuple[Any, ...]]:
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


def same_schema(one: tuple[Any, ...], other: tuple[Any, ...]) -> bool:
    return one == other or repr(one) == repr(other)  # a NaN label does not equal itself


def opened(chunk: Any) -> Any:
    """Return a sparse chunk as canonical CSR, an array as its one column, and a table as a list.

    Index a column with an array of rows, and pass the result to `conform`. Unless the result of
    this is the chunk itself it does not refer to the chunk, and so can be kept while that lives.
    """
    kind = schema_of(chunk)[0]
    if kind == "sparse":
        return _canonical_csr(chunk)
    if kind in ("series", "frame"):
        return list(map(for_reading, columns_of(chunk)))
    return for_reading(chunk) if kind == "array" else chunk


def columns_of(chunk: Any) -> list[Any]:
    """Return the NumPy or extension arrays in a table, or else the array itself."""
    if isinstance(chunk, np.ndarray | np.generic):
        return [chunk]
    return [unwrapped(chunk)] if chunk.ndim == 1 else [unwrapped(one) for _, one in chunk.items()]


def common_dtype(dtypes: Iterable[Any]) -> np.dtype | None:
    """Return a dtype that holds every value of all of these exactly, if there is one.

    There is none for int64 beside a float or uint64, for times in different units, or for text
    beside numbers. A byte order that all of them have is kept.
    """
    distinct = set(map(np.dtype, dtypes))
    if len(distinct) == 1:
        return distinct.pop()
    joined = promoted(distinct)
    return joined if joined is not None and all(_holds(joined, one) for one in distinct) else None


def promoted(dtypes: set[np.dtype]) -> np.dtype | None:
    """Return the dtype that NumPy would join these into, unless it changes what they mean.

    It may still round some values, which `exactly_as` tells.
    """
    if len(dtypes) == 1:
        return next(iter(dtypes))
    if len(set(map(_family, dtypes))) != 1:
        return None
    try:
        return np.result_type(*dtypes)
    except (TypeError, OverflowError):
        return None


def exactly_as(array: np.ndarray, dtype: Any) -> np.ndarray | None:
    """Return the array in this dtype, or ``None`` if that would change one of its values.

    NaN stays NaN. Numbers, times and text never become each other. The result may be ``array``.
    """
    dtype = np.dtype(dtype)
    if np.can_cast(array.dtype, dtype, "equiv"):
        return array.astype(dtype, copy=False)
    if not array.size:
        return np.empty(array.shape, dtype)
    if dtype.kind == "O":  # astype would turn nanoseconds into integers
        items = array.flat if array.dtype.kind in "mM" else array.astype(object).flat
        return np.fromiter(items, object, array.size).reshape(array.shape)
    if array.dtype.kind != "O" and _family(array.dtype) != _family(dtype):
        return None
    if dtype.names:
        out = np.empty(array.shape, dtype)
        for name in dtype.names:
            field = exactly_as(array[name], dtype[name].base) if array.dtype.names else None
            if field is None or field.shape != out[name].shape:
                return None
            out[name] = field
        return out
    if array.dtype.kind == "O" and _family(dtype) == "number":  # Python compares them exactly
        numbers = (one.item() if isinstance(one, np.number) else one for one in array.flat)
        array = np.fromiter(numbers, object, array.size).reshape(array.shape)
    try:
        with np.errstate(all="ignore"):
            cast = _cast(array, dtype)
            if _holds(dtype, array.dtype):
                return cast
            kept = (cast == array) & (_cast(cast, array.dtype) == array)
            return cast if (kept | ((cast != cast) & (array != array))).all() else None
    except (TypeError, ValueError, OverflowError):
        return None


def may_have_rounded(array: np.ndarray) -> bool:
    """Tell whether these are floats so large that an integer among them may have been changed."""
    if array.dtype.kind not in "fc" or array.real.itemsize < 8:
        return False
    sizes = abs(array.real)
    return bool(((sizes >= 2.0**53) & (sizes <= 2.0**64)).any())


def _family(dtype: np.dtype) -> Any:
    return "number" if dtype.kind in "biufc" else dtype.names or dtype.kind


def _holds(dtype: np.dtype, other: np.dtype) -> bool:
    """Like ``np.can_cast``, for which float64 holds int64, and nanoseconds hold all years."""
    if other.kind in "iu" and dtype.kind in "fc":
        return np.iinfo(other).max <= 2 ** (np.finfo(dtype).nmant + 1)
    return np.can_cast(other, dtype, "safe" if other.kind in "biufcSU" else "equiv")


def _cast(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if array.dtype.kind == "c" and dtype.kind not in "cO":
        array = array.real
    if array.dtype.kind in "fO" and dtype.kind in "iu":
        low, high = array.ravel()[[array.argmin(), array.argmax()]].tolist()
        if not np.iinfo(dtype).min <= low <= high <= np.iinfo(dtype).max:
            raise OverflowError  # some processors would give the nearest integer, which looks equal
    return array.astype(dtype)


def _canonical_csr(chunk: Any) -> Any:
    from scipy.sparse import csr_array

    if not hasattr(chunk, "tocsr"):
        chunk = chunk.asformat("coo")
    csr = csr_array(chunk.tocsr())
    if not csr.has_canonical_format:
        csr = csr.copy()
        csr.sum_duplicates()
    return csr
