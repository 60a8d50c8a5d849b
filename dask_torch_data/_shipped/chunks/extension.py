"""Turns pandas and Arrow arrays into NumPy arrays or `Ragged` rows, without changing a value."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from dask_torch_data._shipped.chunks.ragged import InPieces, Ragged, from_objects

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa
    from pandas.api.extensions import ExtensionArray

# One column of a chunk, as it is given and as it is kept for taking rows.
Given: TypeAlias = "np.ndarray | ExtensionArray"
Kept: TypeAlias = "Given | Ragged | InPieces"

_TENSOR, _BOOL8 = "arrow.fixed_shape_tensor", "arrow.bool8"

# What Arrow raises for values that it cannot take or give to Python.
ARROW_ERRORS = (NotImplementedError, OverflowError, TypeError, ValueError)


def for_reading(column: Given) -> Kept:
    """Return the form in which a chunk's column is kept, which is often the column itself.

    Arrow's memory is used as it is, and Python's lists are far larger than an array of their
    numbers. Arrays, strings and bytes in a column of objects are left, or they would be held twice.
    """
    if isinstance(column, np.ndarray):
        is_candidate = type(column) is np.ndarray and column.dtype == object and column.ndim == 1
        return (is_candidate and from_objects(column, (list,))) or column
    if getattr(column.dtype, "storage", "").startswith("pyarrow"):
        arrays = [piece for piece in column.__arrow_array__().chunks if len(piece)]
        if arrays and (tensors := _as_tensors(arrays)) is not None:
            return tensors
        pieces = list(map(_ragged_of, arrays))
        if pieces and all(pieces):
            return pieces[0] if len(pieces) == 1 else InPieces(list(filter(None, pieces)))
    return column


def unwrapped(column: pd.Series | pd.Index) -> Given:
    """Return the NumPy or extension array inside a Series or an Index, with a plain Arrow type."""
    if isinstance(column.dtype, np.dtype):
        return column.to_numpy()
    if (kind := arrow_type(column)) is not None and not is_plain(kind):
        import pyarrow as pa

        pieces = column.array.__arrow_array__().chunks or [pa.nulls(0, kind)]
        with contextlib.suppress(*ARROW_ERRORS):  # which `as_numpy` will meet again
            return type(column.array)(pa.chunked_array(map(plain, pieces)))
    return column.array


def arrow_type(values: pd.Series | ExtensionArray) -> pa.DataType | None:
    """Return the type of a column whose dtype is a ``pandas.ArrowDtype``, or else ``None``."""
    return values.dtype.pyarrow_dtype if type(values.dtype).__name__ == "ArrowDtype" else None


def as_numpy(values: ExtensionArray | np.ndarray | np.generic | Ragged) -> np.ndarray:
    """Return ``values`` as an array, masked where a value is missing and NumPy cannot say so."""
    if isinstance(values, np.ndarray | np.generic | Ragged):
        return values if np.ma.isMaskedArray(values) else np.asarray(values)
    import pandas as pd

    dtype = values.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        if not len(dtype.categories):
            return np.full(len(values), None)
        known = as_numpy(unwrapped(dtype.categories)[np.maximum(values.codes, 0)])
        return _masked(known, values.codes < 0)
    if isinstance(dtype, pd.DatetimeTZDtype):
        return values.tz_convert(None).to_numpy()
    if isinstance(dtype, pd.SparseDtype):
        if dtype.subtype.kind not in "biu" or not pd.isna(dtype.fill_value):
            return np.asarray(values)
        dense, missing = np.zeros(len(values), dtype.subtype), np.asarray(values.isna())
        dense[~missing] = values.sp_values  # pandas would make floats of them
        return _masked(dense, missing)
    if isinstance(dtype, pd.ArrowDtype):
        return _from_arrow(plain(values.__arrow_array__().combine_chunks()))
    if dtype.kind in "biuf":
        zero = dtype.numpy_dtype.type(0).item()
        return _masked(values.to_numpy(dtype.numpy_dtype, na_value=zero), values.isna())
    return _masked(values.to_numpy(object), values.isna())


def masks_missing(values: Given) -> bool:
    """Tell whether `as_numpy` masks the missing rows of this column of text, or gives ``None``."""
    return type(values.dtype).__name__ == "StringDtype"


def objects(values: Collection[object]) -> np.ndarray:
    """Return a 1-d array that holds each item of ``values`` as it is."""
    return np.fromiter(values, object, len(values))


def is_list(kind: pa.DataType) -> bool:
    from pyarrow import types

    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def list_axes(kind: pa.DataType) -> tuple[list[int | None], pa.DataType]:
    """Return the size that the type fixes for each level of lists, and the type inside them."""
    import pyarrow as pa

    sizes = []
    while is_list(kind) or pa.types.is_dictionary(kind):
        if is_list(kind):
            sizes.append(getattr(kind, "list_size", None))
        kind = kind.value_type
    return sizes, kind


def _masked(values: np.ndarray, missing: np.ndarray) -> np.ndarray:
    return np.ma.MaskedArray(values, missing) if missing.any() else values


def _from_arrow(array: pa.Array) -> np.ndarray:
    """Return a 1-d array for a plain Arrow array."""
    import pyarrow as pa
    import pyarrow.compute

    types, kind = pa.types, array.type
    if types.is_dictionary(kind):
        return _from_arrow(array.dictionary_decode())
    if types.is_timestamp(kind) or types.is_duration(kind) or types.is_date(kind):
        return array.to_numpy(zero_copy_only=False)
    if types.is_floating(kind):
        return array.to_numpy(zero_copy_only=False)
    missing = array.is_null().to_numpy(zero_copy_only=False)
    if types.is_integer(kind) or types.is_boolean(kind):
        filled = array.fill_null(False if types.is_boolean(kind) else 0)
        return _masked(filled.to_numpy(zero_copy_only=False), missing)
    if is_list(kind) and len(array):
        flat = _with_fixed_axes(array.flatten())
        if not flat.dtype.hasobject or is_list(kind.value_type):
            lengths = pa.compute.list_value_length(array).fill_null(0).to_numpy()
            parts = np.split(flat, np.cumsum(lengths)[:-1])
            if np.ma.isMaskedArray(flat):
                parts = [_masked(np.ma.getdata(part), np.ma.getmaskarray(part)) for part in parts]
            lists = objects(parts)
            lists[missing] = None
            return lists
    return objects(array.to_pylist())


def _with_fixed_axes(array: pa.Array) -> np.ndarray:
    """Like `_from_arrow`, but lists of numbers whose type fixes their size become axes."""
    sizes, leaf = list_axes(array.type)
    if not sizes or None in sizes or dtype_of(leaf).hasobject:
        return _from_arrow(array)
    rows = _with_fixed_axes(array.flatten()).reshape(len(array) - array.null_count, *sizes)
    if not array.null_count:
        return rows
    with_gaps = np.ma.masked_all((len(array), *sizes), rows.dtype)
    with_gaps[array.is_valid().to_numpy(zero_copy_only=False)] = rows
    return with_gaps


def dtype_of(kind: pa.DataType) -> np.dtype:
    """Return the dtype that `_from_arrow` gives for a type."""
    import pyarrow as pa

    return np.dtype(object) if kind.num_fields else _from_arrow(pa.nulls(0, kind)).dtype


def _as_tensors(pieces: list[pa.Array]) -> np.ndarray | None:
    """Return one array for Arrow's lists of several fixed sizes, unless one has a gap."""
    sizes, leaf = list_axes(pieces[0].type)
    if len(sizes) < 2 or None in sizes or dtype_of(leaf).hasobject:
        return None
    arrays = list(map(_with_fixed_axes, pieces))
    if any(map(np.ma.isMaskedArray, arrays)):
        return None
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _ragged_of(array: pa.Array) -> Ragged | None:
    import pyarrow as pa
    import pyarrow.compute

    types, kind = pa.types, array.type
    missing = array.is_null().to_numpy(zero_copy_only=False) if array.null_count else None
    if is_list(kind):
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
        return _ragged_of(array.take(np.arange(len(array))))
    values = np.frombuffer(data or b"", np.uint8)
    return Ragged(values, offsets.astype(np.int64, copy=False), row_type, missing)


def is_plain(kind: pa.DataType) -> bool:
    """Tell whether `plain` leaves arrays of this type as they are."""
    import pyarrow as pa

    if isinstance(kind, pa.BaseExtensionType):
        return kind.extension_name not in (_TENSOR, _BOOL8) and is_plain(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return is_plain(kind.value_type) and not kind.value_type.num_fields
    if _is_list_view(kind) or pa.types.is_run_end_encoded(kind):
        return False
    if kind in (pa.string_view(), pa.binary_view(), pa.time64("ns"), pa.month_day_nano_interval()):
        return False
    return all(is_plain(kind.field(number).type) for number in range(kind.num_fields))


def plain(array: pa.Array) -> pa.Array:
    """Return an equal array with no views, runs or tensors, at any depth.

    A tensor becomes lists of fixed sizes, one level for each of its axes.
    """
    import pyarrow as pa

    types, kind = pa.types, array.type
    if is_plain(kind):
        return array
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name == _TENSOR:
            return _tensors_as_lists(array)
        return (
            array.storage.cast(pa.bool_())
            if kind.extension_name == _BOOL8
            else plain(array.storage)
        )
    if types.is_dictionary(kind):
        return plain(array.dictionary).take(array.indices)
    if types.is_run_end_encoded(kind):
        rows = np.arange(array.offset, array.offset + len(array))
        return plain(array.values).take(array.run_ends.to_numpy().searchsorted(rows, "right"))
    if kind == pa.time64("ns"):  # Python's times end at microseconds, so this refuses finer ones
        return array.cast(pa.time64("us"))
    if kind in (pa.string_view(), pa.binary_view()):
        large = pa.large_string() if kind == pa.string_view() else pa.large_binary()
        return pa.array(array.to_pylist(), large)  # older releases have no such cast
    if types.is_interval(kind):  # whose Python type cannot be pickled
        parts = pa.struct({"months": pa.int32(), "days": pa.int32(), "nanoseconds": pa.int64()})
        return pa.array([one and tuple(one) for one in array.to_pylist()], parts)
    if types.is_struct(kind):
        fields = list(map(plain, array.flatten()))
        names = [field.name for field in kind]
        return pa.StructArray.from_arrays(fields, names, mask=array.is_null())
    if types.is_fixed_size_list(kind):
        values = plain(_values_of_fixed(array))
        return _lists(pa.list_(values.type, kind.list_size), array, values)
    if types.is_union(kind):
        raise NotImplementedError("a union can hold only types that need no conversion")
    return _lists_end_to_end(array)


def _is_list_view(kind: pa.DataType) -> bool:
    from pyarrow import types

    return types.is_list_view(kind) or types.is_large_list_view(kind)


def _lists_end_to_end(array: pa.Array) -> pa.Array:
    """Rewrite lists, list views or maps."""
    import pyarrow as pa

    offsets = array.offsets.to_numpy().astype(np.int64)
    lengths = array.sizes.to_numpy() if _is_list_view(array.type) else np.diff(offsets)
    lengths = lengths * array.is_valid().to_numpy(zero_copy_only=False)
    ends = np.append(0, lengths.cumsum(dtype=np.int64))
    places = np.arange(ends[-1]) + (offsets[: len(array)] - ends[:-1]).repeat(lengths)
    first, last = (places.min(), places.max()) if len(places) else (0, -1)
    values = plain(array.values[first : last + 1]).take(places - first)
    if pa.types.is_map(array.type):
        keys, items = values.flatten()
        starts = pa.array(ends, pa.int32(), mask=np.append(array.is_null(), False))
        return pa.MapArray.from_arrays(starts, keys, items)
    return _lists(pa.large_list(values.type), array, values, pa.py_buffer(ends))


def _tensors_as_lists(array: pa.Array) -> pa.Array:
    import pyarrow as pa

    shape, values = array.type.shape, plain(_values_of_fixed(array.storage))
    if (axes := array.type.permutation) and axes != sorted(axes):
        if axes != np.argsort(axes).tolist():
            raise NotImplementedError(
                "pyarrow writes this permutation as the inverse of what Arrow defines, so the "
                "order of the axes is unknown. Store the tensors after numpy.ascontiguousarray"
            )
        places = np.arange(len(values)).reshape(len(array), *shape)
        places = places.transpose(0, *np.add(axes, 1))
        shape, values = places.shape[1:], values.take(places.ravel())
    for axis in range(len(shape) - 1, 0, -1):
        length = len(array) * int(np.prod(shape[:axis]))
        kind = pa.list_(values.type, shape[axis])
        values = pa.Array.from_buffers(kind, length, [None], children=[values])
    return _lists(pa.list_(values.type, shape[0] if shape else 1), array.storage, values)


def _values_of_fixed(array: pa.Array) -> pa.Array:
    """Unlike ``flatten``, this keeps the places of missing lists."""
    size = array.type.list_size
    return array.values.slice(array.offset * size, len(array) * size)


def _lists(kind: pa.DataType, like: pa.Array, values: pa.Array, *offsets: pa.Buffer) -> pa.Array:
    """Return lists of these values, which are missing where those of ``like`` are."""
    import pyarrow as pa

    valid = pa.array(like.is_valid().to_numpy(zero_copy_only=False)).buffers()[1]
    return pa.Array.from_buffers(kind, len(like), [valid, *offsets], children=[values])
