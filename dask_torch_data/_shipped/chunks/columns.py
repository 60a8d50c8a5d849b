"""Decides what a column holds, and makes the rows of any chunk conform to that."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from operator import attrgetter
from types import NoneType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import numpy as np

from dask_torch_data._shipped.chunks.dtypes import exactly_as, may_have_rounded, promoted
from dask_torch_data._shipped.chunks.extension import (
    Given,
    arrow_type,
    as_numpy,
    dtype_of,
    list_axes,
    objects,
)
from dask_torch_data._shipped.chunks.ragged import Ragged

if TYPE_CHECKING:
    import pyarrow as pa

Shape = tuple[int | None, ...] | None
PlainColumn = tuple[str, np.dtype, Shape]  # a `Column` as it arrives from another process

OBJECT = np.dtype(object)
_UNSEEN = -1  # the size of an axis that no list of a chunk shows
_ARROW_TEXT = ("string", "large_string", "binary", "large_binary", "fixed_size_binary")
_MISSING_TYPES = ("NoneType", "NAType", "NaTType", "MaskedConstant")


class Unrepresentable(ValueError):
    """Completes the sentence "Column 'x' ..."."""


class Column(NamedTuple):
    """What one column holds. An array or a sparse matrix is one column.

    It is pickled as a plain tuple, since the cluster does not have this class.

    Attributes
    ----------
    kind : str
        values        NumPy's own types
        widened       integers that Dask's reader or pandas made floats, to show missing ones
        strings       text or bytes, or ``None``
        lists         arrays of numbers
        objects       anything else
        blank         nothing but missing values, so the chunk says nothing about the column
        nans          nothing but NaN in a table, as which pandas shows missing text and lists
        unreadable    followed by the reason
    shape : tuple or None
        That of one row. Where it varies it is ``None``, or has ``None`` for those axes.
    """

    kind: str
    dtype: np.dtype
    shape: Shape = ()

    def __reduce__(self) -> tuple[type, tuple[PlainColumn]]:
        return tuple, (self[:],)

    @property
    def description(self) -> str:
        if self.kind == "lists":
            return f"lists of {self.dtype}" + (f", shape {self.shape}" if self.shape else "")
        return str(self.dtype) if self.kind in ("values", "widened") else self.kind

    @property
    def is_uneven(self) -> bool:
        return self.shape is None or None in self.shape

    @property
    def layout(self) -> tuple[np.dtype, tuple[int, ...]]:
        """The dtype and the row shape of the arrays that carry it."""
        if self.is_uneven:
            return OBJECT, ()
        return self.dtype, tuple([size or 0 for size in self.shape or ()])

    @property
    def row_bytes(self) -> int:
        """The size of a row, without the objects that it refers to."""
        dtype, shape = self.layout
        return dtype.itemsize * math.prod(shape)

    @property
    def index_dtype(self) -> np.dtype:
        """For a sparse matrix, that of the numbers of its own columns."""
        return np.dtype(np.int32 if self.layout[1][0] < 2**31 else np.int64)

    def fits(self, rows: object) -> TypeGuard[Ragged]:
        """Tell whether these are `Ragged` rows that have its types already."""
        if type(rows) is not Ragged:
            return False
        if rows.is_text:
            return self.kind == "strings"
        is_flat = self.kind == "lists" and len(self.shape or ()) < 2
        return is_flat and rows.values.dtype == self.dtype and not rows.has_missing


def classify(values: Given, plain: np.ndarray | Ragged, *, in_table: bool) -> Column:
    """Describe one chunk's column, given also as a `Ragged` or else as ``as_numpy(values)``."""
    if (kind := arrow_type(values)) is not None:
        return _classify_arrow(kind, plain)
    if isinstance(plain, Ragged):
        return _classify_ragged(plain)
    shape = plain.shape[1:]
    text = plain.dtype.kind == "T" or (plain.dtype.kind in "US" and np.ma.isMaskedArray(plain))
    if text or (not isinstance(values, np.ndarray) and values.dtype.type in (str, bytes)):
        return Column("strings", OBJECT, shape)
    if in_table and plain.dtype == float and np.isnan(plain[:1]).any() and np.isnan(plain).all():
        return Column("nans", plain.dtype, shape)
    if plain.dtype != OBJECT:
        return Column("values", plain.dtype, shape)
    return _classify_objects(plain)


def unreadable(values: Given, error: Exception) -> Column:
    return Column(f"unreadable {arrow_type(values)} values ({error})", OBJECT)


def unite(parts: Sequence[PlainColumn]) -> Column:
    """Describe a whole column, given its description in each chunk."""
    informative = {part for part in parts if part[0] not in ("blank", "nans")}
    if all(kind == "values" and dtype.kind in "biufc" for kind, dtype, _ in informative):
        informative |= {("values", dtype, shape) for kind, dtype, shape in parts if kind == "nans"}
    if not informative:
        return Column("objects", OBJECT, parts[0][2])
    kinds, dtypes, shapes = (set(field) for field in zip(*informative, strict=True))
    shape = next(iter(shapes)) if len(shapes) == 1 else None
    if reasons := [kind for kind in kinds if kind.startswith("unreadable")]:
        return Column(min(reasons), OBJECT)
    if kinds == {"lists"}:
        # Lists with no values fit any dtype.
        held = {dtype for _, dtype, shape in informative if not {0, _UNSEEN} & set(shape or ())}
        if (dtype := promoted(held or dtypes - {OBJECT} or {np.dtype(float)})) is not None:
            return Column("lists", dtype, _settled(_merged(shapes)))
    elif len(kinds) == 1 and (dtype := promoted(dtypes)) is not None:
        return Column(kinds.pop(), dtype, shape)
    return Column("objects", OBJECT, () if "lists" in kinds else shape)


def as_declared(column: Column, declared: object) -> Column:
    """Allow for what pandas does to a table's column of integers or booleans that has a gap."""
    kind, dtype, shape = column
    if isinstance(declared, np.dtype):
        if declared.kind in "iu" and kind == "values" and dtype == np.float64:
            return Column("widened", dtype, shape)
        if declared.kind == "b" and kind == "objects":
            return Column("values", declared, shape)
    return column


def _is_missing(value: object) -> bool:
    if isinstance(value, str):
        return False
    return type(value).__name__ in _MISSING_TYPES or (isinstance(value, float) and value != value)


def _classify_objects(plain: np.ndarray) -> Column:
    shape = plain.shape[1:]
    present = _filled(plain).ravel().tolist()
    if not (types := set(map(type, present))) <= {str, bytes, list, np.ndarray}:
        present = [value for value in present if not _is_missing(value)]
        types = set(map(type, present))
    if not types:
        return Column("blank", OBJECT, shape)
    if all(issubclass(kind, str | bytes) for kind in types):
        return Column("strings", OBJECT, shape)
    if not shape and all(issubclass(kind, list | np.ndarray) for kind in types):
        return _classify_lists(present)
    return Column("objects", OBJECT, shape)


def _classify_arrow(kind: pa.DataType, plain: np.ndarray | Ragged) -> Column:
    """Go by the type as far as it tells, so that a chunk with no values tells the same."""
    from pyarrow import types

    sizes, leaf = list_axes(kind)
    dtype = dtype_of(leaf)
    if not sizes and not dtype.hasobject:
        return Column("values", dtype)
    if not sizes and any(getattr(types, f"is_{name}")(leaf) for name in _ARROW_TEXT):
        return Column("strings", OBJECT)
    if sizes and None not in sizes and not dtype.hasobject:
        return Column("lists", dtype, tuple(sizes))
    seen = _classify_ragged(plain) if isinstance(plain, Ragged) else _classify_objects(plain)
    if types.is_null(leaf) or hasattr(leaf, "extension_name"):  # the type does not tell
        return seen
    if dtype.hasobject or seen.kind == "objects":
        return Column("objects", OBJECT)
    declared = tuple(_UNSEEN if size is None else size for size in sizes)
    return Column(
        "lists", dtype, declared if seen.kind == "blank" else _merged({declared, seen.shape})
    )


def _classify_ragged(rows: Ragged) -> Column:
    if rows.is_text:
        return Column("strings", OBJECT)
    lengths = rows.lengths if rows.missing is None else rows.lengths[~rows.missing]
    if not len(lengths):
        return Column("blank", OBJECT)
    return Column("lists", rows.values.dtype, None if np.ptp(lengths) else (int(lengths[0]),))


def _classify_lists(arrays: list[Any]) -> Column:
    if set(map(type, arrays)) != {np.ndarray} or OBJECT in set(map(attrgetter("dtype"), arrays)):
        try:
            arrays = list(map(_as_array, arrays))
        except ValueError:  # nested lists of uneven lengths
            return Column("objects", OBJECT)
    dtypes = set(map(attrgetter("dtype"), filter(attrgetter("size"), arrays)))
    dtype = promoted(dtypes or {arrays[0].dtype})
    if dtype is None or dtype.kind not in ("biufcmM" if dtypes else "biufcmMO"):
        return Column("objects", OBJECT)
    return Column("lists", dtype, _merged(set(map(attrgetter("shape"), arrays))))


def _merged(shapes: set[Shape]) -> Shape:
    """Return one shape for lists of these. An empty list says nothing about the axes inside it."""
    known = [shape for shape in shapes if shape is not None]
    rank = max(map(len, known), default=0)
    if None in shapes or any(len(shape) < rank and shape[-1:] != (0,) for shape in known):
        return None
    axes = (set(sizes) - {_UNSEEN} for sizes in itertools.zip_longest(*known, fillvalue=_UNSEEN))
    shape = tuple(None if len(sizes) > 1 else next(iter(sizes), _UNSEEN) for sizes in axes)
    return None if shape == (None,) else shape


def _settled(shape: Shape) -> Shape:
    """Return a whole column's shape. An axis that no chunk has shown counts as one that varies."""
    if shape is None or shape == (_UNSEEN,):
        return None
    return tuple(None if size == _UNSEEN else size for size in shape)


def conform(values: Given | Ragged, column: Column, out: np.ndarray | None = None) -> np.ndarray:
    """Return rows taken from a chunk in their column's `layout`, perhaps in ``out``."""
    kind, dtype, shape = column
    if shape and column.fits(values) and (values.lengths == shape[0]).all():
        return values.padded(shape[0] or 0, dtype.type(0))
    plain = as_numpy(values)
    if plain.ndim > 1 and (kind == "lists" or not shape):  # as Arrow's tensors are held
        if kind == "lists" and plain.shape[1:] == shape:
            return _exactly(plain, dtype)
        plain = objects(plain)
    if kind == "widened":
        _refuse_if_rounded(plain)
    if kind in ("values", "widened"):
        return _exactly(_filled(plain), dtype)
    if plain.dtype.kind in "mM":
        plain = objects(list(_filled(plain).flat)).reshape(plain.shape)
    plain = _filled(plain.astype(object, copy=False))
    if kind == "strings" and not set(map(type, plain.flat)) <= {str, bytes, NoneType}:
        return objects([None if _is_missing(v) else v for v in plain.flat]).reshape(plain.shape)
    return _conform_lists(plain.tolist(), column, out) if kind == "lists" else plain


def _conform_lists(lists: list[np.ndarray], column: Column, out: np.ndarray | None) -> np.ndarray:
    _, dtype, shape = column
    if set(map(type, lists)) != {np.ndarray} or set(map(attrgetter("dtype"), lists)) != {dtype}:
        lists = [_conform_list(value, column) for value in lists]
    if shape and len(shape) > 1 and set(map(attrgetter("ndim"), lists)) != {len(shape)}:
        lists = [_with_all_axes(one, shape) for one in lists]
    if column.is_uneven:  # and pickling swaps the bytes of an array with strides
        return objects(lists if dtype.isnative else [one.copy() for one in lists])
    if set(map(attrgetter("shape"), lists)) - {shape}:
        raise Unrepresentable(
            f"held lists of shape {shape} when it was opened, but no longer does. "
            "Make its computation deterministic."
        )
    if out is None or not (out.size and shape):
        return np.array(lists, dtype)
    np.concatenate(lists, out=out.reshape(-1, *shape[1:]))
    return out


def _conform_list(value: object, column: Column) -> np.ndarray:
    dtype = column.dtype
    if type(value) is np.ndarray and value.dtype == dtype:
        return value
    if _is_missing(value):
        if column.is_uneven or dtype.kind not in "fc":
            raise Unrepresentable(
                "has a missing list, which a tensor cannot show. Fill it where the data is "
                "written, or drop those rows with dropna."
            )
        return np.full(column.layout[1], np.nan, dtype)
    array = _as_array(value)
    if array.dtype.kind in "biu" and np.ma.is_masked(array):
        floats = "pyarrow.list_(" * array.ndim + "pyarrow.float64()" + ")" * array.ndim
        raise Unrepresentable(
            f"has a missing value inside a list, which {array.dtype} cannot show. Fill it where "
            f"the data is written, or to read NaN, call astype(pandas.ArrowDtype({floats}))."
        )
    array = _filled(array)
    if may_have_rounded(array) and getattr(value, "dtype", OBJECT) == OBJECT:
        array = _filled(_as_array(value, object))
    return _exactly(array, dtype)


def _with_all_axes(array: np.ndarray, shape: tuple[int | None, ...]) -> np.ndarray:
    if array.size:
        return array
    return array.reshape(*array.shape, *(size or 0 for size in shape[array.ndim :]))


def _as_array(value: object, dtype: type | None = None) -> np.ndarray:
    array = np.asanyarray(value, dtype)
    if array.dtype == OBJECT and array.ndim == 1 and isinstance(next(iter(array), 0), np.ndarray):
        return np.ma.stack([_as_array(one, dtype) for one in array])  # Arrow nests arrays in arrays
    return array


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
    if values.dtype.kind == "f" and dtype.kind in "mM" and np.isnan(values).all():
        return np.full(values.shape, "NaT", dtype)
    if values.dtype == OBJECT and dtype != OBJECT and any(map(_is_missing, values.flat)):
        present = ~np.vectorize(_is_missing)(values)
        masked = np.ma.masked_all(values.shape, dtype)
        masked[present] = _exactly(values[present], dtype)
        return _filled(masked)
    if values.dtype.kind == "f" and dtype.kind in "biu":
        if np.isnan(values).any():
            raise _no_mark(dtype)
        _refuse_if_rounded(values)
    if (converted := exactly_as(values, dtype)) is not None:
        return converted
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


def _no_mark(dtype: np.dtype) -> Unrepresentable:
    return Unrepresentable(
        f"has a missing value, which {dtype} cannot show. Fill it first (fillna, or "
        "dask.array.ma.filled), drop those rows, or convert it to a float type to read NaN."
    )
