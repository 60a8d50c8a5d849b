"""Decides what a column holds, and makes the rows of any chunk conform to that."""

from __future__ import annotations

from operator import attrgetter
from types import NoneType
from typing import Any

import numpy as np

from dask_torch_data._chunks.extension import as_numpy, objects
from dask_torch_data._chunks.ragged import Ragged

# A column's kind, dtype and the shape of one row of it. The kinds:
#   values   NumPy's own types
#   widened  integers that Dask's reader or pandas made floats, to show missing ones
#   strings  text or bytes, or None
#   lists    arrays of numbers; their shape is None where it varies
#   objects  anything else
#   blank    nothing but missing values, so the chunk says nothing about the column
Column = tuple[str, np.dtype, tuple[int, ...] | None]

OBJECT = np.dtype(object)
_MISSING_TYPES = ("NoneType", "NAType", "NaTType", "MaskedConstant")


class Unrepresentable(ValueError):
    """Completes the sentence "Column 'x' ..."."""


def classify(values: Any, plain: np.ndarray | Ragged) -> Column:
    """Describe one chunk's column, given also as a `Ragged` or else as ``as_numpy(values)``."""
    if isinstance(plain, Ragged):
        return _classify_ragged(plain)
    shape = plain.shape[1:]
    text = plain.dtype.kind == "T" or (plain.dtype.kind in "US" and np.ma.isMaskedArray(plain))
    if text or (not isinstance(values, np.ndarray) and values.dtype.type in (str, bytes)):
        return "strings", OBJECT, shape
    if plain.dtype != OBJECT:
        return "values", plain.dtype, shape
    present = _filled(plain).ravel().tolist()
    if not (types := set(map(type, present))) <= {str, bytes, list, np.ndarray}:
        present = [value for value in present if not _is_missing(value)]
        types = set(map(type, present))
    if not types:
        return "blank", OBJECT, shape
    if all(issubclass(kind, str | bytes) for kind in types):
        return "strings", OBJECT, shape
    if not shape and all(issubclass(kind, list | np.ndarray) for kind in types):
        return _classify_lists(present)
    return "objects", OBJECT, shape


def unite(parts: list[Column]) -> Column:
    """Describe a whole column, given its description in each chunk."""
    informative = {part for part in parts if part[0] != "blank"}
    if not informative:
        return "objects", OBJECT, parts[0][2]
    kinds, dtypes, shapes = (set(field) for field in zip(*informative, strict=True))
    if kinds == {"lists"}:
        # Empty lists fit any dtype.
        dtypes = {dtype for _, dtype, shape in informative if shape != (0,)} or dtypes
    shape = next(iter(shapes)) if len(shapes) == 1 else None
    if len(kinds) == 1 and (dtype := _common(dtypes)) is not None:
        return kinds.pop(), dtype, shape
    return "objects", OBJECT, () if "lists" in kinds else shape


def as_declared(column: Column, declared: Any) -> Column:
    """Allow for what pandas does to a table's column of integers or booleans that has a gap."""
    kind, dtype, shape = column
    if isinstance(declared, np.dtype):
        if declared.kind in "iu" and kind == "values" and dtype == np.float64:
            return "widened", dtype, shape
        if declared.kind == "b" and kind == "objects":
            return "values", declared, shape
    return column


def layout(column: Column) -> tuple[np.dtype, tuple[int, ...]]:
    """Return the dtype and row shape of the arrays that carry this column."""
    _, dtype, shape = column
    return (OBJECT, ()) if shape is None else (dtype, shape)


def fits(rows: Any, column: Column) -> bool:
    """Tell whether these are `Ragged` rows that have the types of their column already."""
    if type(rows) is not Ragged:
        return False
    if rows.is_text:
        return column[0] == "strings"
    return column[0] == "lists" and rows.values.dtype == column[1] and not rows.has_missing


def conform(values: Any, column: Column, out: np.ndarray | None = None) -> np.ndarray:
    """Return rows taken from a chunk in their column's `layout`, perhaps in ``out``."""
    kind, dtype, shape = column
    if shape and len(shape) == 1 and fits(values, column) and (values.lengths == shape[0]).all():
        return values.padded(shape[0], dtype.type(0))
    plain = as_numpy(values)
    if kind == "widened":
        _refuse_if_rounded(plain)
    if kind in ("values", "widened"):
        return _exactly(_filled(plain), dtype)
    if plain.dtype.kind in "mM":
        plain = objects(list(_filled(plain).flat)).reshape(plain.shape)
    plain = _filled(plain.astype(object, copy=False))
    if kind == "strings" and not set(map(type, plain.flat)) <= {str, bytes, NoneType}:
        return objects([None if _is_missing(v) else v for v in plain.flat]).reshape(plain.shape)
    if kind in ("strings", "objects"):
        return plain
    lists = plain.tolist()
    if set(map(type, lists)) != {np.ndarray} or set(map(attrgetter("dtype"), lists)) != {dtype}:
        lists = [_conform_list(value, dtype, shape) for value in lists]
    if shape is None:
        return objects(lists)
    if set(map(attrgetter("shape"), lists)) - {shape}:
        raise Unrepresentable(
            f"held lists of shape {shape} when it was opened, but no longer does. "
            "Make its computation deterministic."
        )
    if out is None or not out.size:
        return np.array(lists, dtype)
    np.concatenate(lists, out=out.reshape(-1, *shape[1:]))
    return out


def _is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return False
    return type(value).__name__ in _MISSING_TYPES or (isinstance(value, float) and value != value)


def _classify_ragged(rows: Ragged) -> Column:
    if rows.is_text:
        return "strings", OBJECT, ()
    lengths = rows.lengths if rows.missing is None else rows.lengths[~rows.missing]
    if not len(lengths):
        return "blank", OBJECT, ()
    return "lists", rows.values.dtype, None if np.ptp(lengths) else (int(lengths[0]),)


def _classify_lists(arrays: list[Any]) -> Column:
    if set(map(type, arrays)) != {np.ndarray} or OBJECT in set(map(attrgetter("dtype"), arrays)):
        try:
            arrays = list(map(_as_array, arrays))
        except ValueError:  # nested lists of uneven lengths
            return "objects", OBJECT, ()
    shapes = set(map(attrgetter("shape"), arrays))
    dtypes = set(map(attrgetter("dtype"), filter(attrgetter("size"), arrays)))
    dtype = _common(dtypes or {arrays[0].dtype})
    if dtype is None or dtype.kind not in "biufcmM":
        return "objects", OBJECT, ()
    return "lists", dtype, shapes.pop() if len(shapes) == 1 else None


def _as_array(value: Any) -> np.ndarray:
    array = np.asanyarray(value)
    if array.dtype == OBJECT and array.ndim == 1 and isinstance(next(iter(array), 0), np.ndarray):
        return np.ma.stack(list(map(_as_array, array)))  # Arrow nests arrays in arrays
    return array


def _common(dtypes: set[np.dtype]) -> np.dtype | None:
    """Return the dtype that NumPy would join these into, unless it changes what they mean."""
    if len(dtypes) == 1:
        return next(iter(dtypes))
    kinds = {dtype.kind for dtype in dtypes}
    if len(kinds) > 1 and not kinds <= set("biufc"):
        return None
    try:
        return np.result_type(*dtypes)
    except TypeError:
        return None


def _conform_list(value: Any, dtype: np.dtype, shape: tuple[int, ...] | None) -> np.ndarray:
    if type(value) is np.ndarray and value.dtype == dtype:
        return value
    if _is_missing(value):
        if shape is None or dtype.kind not in "fc":
            raise Unrepresentable(
                "has a missing list, which a tensor cannot show. Fill it where the data is "
                "written, or drop those rows with dropna."
            )
        return np.full(shape, np.nan, dtype)
    array = _as_array(value)
    if array.dtype.kind in "biu" and np.ma.is_masked(array):
        floats = "pyarrow.list_(" * array.ndim + "pyarrow.float64()" + ")" * array.ndim
        raise Unrepresentable(
            f"has a missing value inside a list, which {array.dtype} cannot show. Fill it where "
            f"the data is written, or to read NaN, call astype(pandas.ArrowDtype({floats}))."
        )
    array = _filled(array)
    if isinstance(value, list) and array.dtype.kind == "f" and (abs(array) >= 2.0**53).any():
        array = np.array(value, object)  # NumPy may have rounded an integer beside a float
    return _exactly(array, dtype)


def _filled(values: np.ndarray) -> np.ndarray:
    """Replace masked values by their dtype's own mark for a missing value."""
    if not isinstance(values, np.ma.MaskedArray):
        return values
    data, missing = np.asarray(values.data), np.ma.getmaskarray(values)
    if data.dtype.names:
        data = data.copy()
        for name in data.dtype.names or ():
            data[name] = _filled(values[name])
        return data
    if not missing.any():
        return data
    marks = {"f": np.nan, "c": np.nan, "m": "NaT", "M": "NaT", "O": None}
    if data.dtype.kind not in marks:
        raise _no_mark(data.dtype)
    data = data.copy()
    data[missing] = marks[data.dtype.kind]
    return data


def _exactly(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Cast ``values``, or refuse if that would change one."""
    if np.can_cast(values.dtype, dtype, "equiv") or not values.size:
        return values.astype(dtype, copy=False)
    if values.dtype == OBJECT and any(map(_is_missing, values.flat)):
        present = ~np.vectorize(_is_missing)(values)
        masked = np.ma.masked_all(values.shape, dtype)
        masked[present] = _exactly(values[present], dtype)
        return _filled(masked)
    if values.dtype.kind == "f" and dtype.kind in "biu":
        if np.isnan(values).any():
            raise _no_mark(dtype)
        _refuse_if_rounded(values)
    try:
        with np.errstate(all="ignore"):
            cast = _cast(values, dtype)
            kept = (cast == values) & (_cast(cast, values.dtype) == values)
        if (kept | ((cast != cast) & (values != values))).all():
            return cast
    except (TypeError, ValueError, OverflowError):
        pass
    raise Unrepresentable(
        f"is read as {dtype}, but one of its chunks holds {values.dtype} values that this would "
        "change. Give every chunk one dtype: a column with astype(dtype), and an array with "
        "map_blocks(lambda chunk: chunk.astype(dtype), dtype=dtype)."
    )


def _refuse_if_rounded(integers: np.ndarray) -> None:
    if integers.dtype == np.float64 and (abs(integers) >= 2.0**53).any():
        raise Unrepresentable(
            "is declared to hold integers, but a chunk has them as float64, which rounds them from "
            "2**53 on. To keep them exact, pass dtype_backend='pyarrow' to read_parquet or "
            "read_csv. To accept the rounding, call astype('float64')."
        )


def _cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return (values if dtype.kind in "cO" else values.real).astype(dtype)


def _no_mark(dtype: np.dtype) -> Unrepresentable:
    return Unrepresentable(
        f"has a missing value, which {dtype} cannot show. Fill it first (fillna, or "
        "dask.array.ma.filled), drop those rows, or convert it to a float type to read NaN."
    )
