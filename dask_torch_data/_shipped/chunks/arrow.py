"""Rewrites Arrow's many layouts as the few that rows can be taken from, with the same values."""

from __future__ import annotations

from typing import Any

import numpy as np

_TENSOR, _BOOL8 = "arrow.fixed_shape_tensor", "arrow.bool8"


def is_list(kind: Any) -> bool:
    from pyarrow import types

    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def list_axes(kind: Any) -> tuple[list[int | None], Any]:
    """Return the size that the type fixes for each level of lists, and the type inside them."""
    import pyarrow as pa

    sizes = []
    while is_list(kind) or pa.types.is_dictionary(kind):
        if is_list(kind):
            sizes.append(getattr(kind, "list_size", None))
        kind = kind.value_type
    return sizes, kind


def is_plain(kind: Any) -> bool:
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


def plain(array: Any) -> Any:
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


def _is_list_view(kind: Any) -> bool:
    from pyarrow import types

    return types.is_list_view(kind) or types.is_large_list_view(kind)


def _lists_end_to_end(array: Any) -> Any:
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


def _tensors_as_lists(array: Any) -> Any:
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


def _values_of_fixed(array: Any) -> Any:
    """Unlike ``flatten``, this keeps the places of missing lists."""
    size = array.type.list_size
    return array.values.slice(array.offset * size, len(array) * size)


def _lists(kind: Any, like: Any, values: Any, *offsets: Any) -> Any:
    """Return lists of these values, which are missing where those of ``like`` are."""
    import pyarrow as pa

    valid = pa.array(like.is_valid().to_numpy(zero_copy_only=False)).buffers()[1]
    return pa.Array.from_buffers(kind, len(like), [valid, *offsets], children=[values])
