"""Operations on batches of arrays, sparse matrices and tensors, and the types of their rows."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from dask_torch_data._shipped.chunks import ragged
from dask_torch_data._shipped.chunks.dtypes import exactly_as, may_have_rounded, promoted
from dask_torch_data._shipped.chunks.extension import objects
from dask_torch_data._shipped.chunks.ragged import Ragged

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Rows as sources give them: those of one column, and those of any nesting of columns.
Array: TypeAlias = "np.ndarray | Ragged | csr_array"
Batch: TypeAlias = "Array | tuple[Batch, ...] | Mapping[Hashable, Batch]"

_B = TypeVar("_B")  # a `Batch`, or what a transform has made of one

_IMMUTABLE = frozenset({str, bytes, type(None), int, float, bool})


@dataclasses.dataclass(slots=True)
class Computed:
    """Stands for a column whose rows are made when it is indexed with their numbers."""

    rows_at: Callable[[np.ndarray], Array]

    def __getitem__(self, rows: np.ndarray) -> Array:
        return self.rows_at(rows)


def is_sparse(value: object) -> bool:
    scipy = sys.modules.get("scipy.sparse")
    return scipy is not None and hasattr(scipy, "issparse") and scipy.issparse(value)


def like(model: tuple[object, ...], fields: Sequence[Any]) -> tuple[Any, ...]:
    """Return a tuple, with the field names of ``model`` if it has any."""
    return type(model)(*fields) if hasattr(model, "_fields") else tuple(fields)


def apply(function: Callable[..., Any], *batches: Any) -> Any:
    """Call ``function`` on each column of batches of one structure, and keep that structure."""
    first = batches[0]
    if isinstance(first, Mapping):
        return {key: apply(function, *(batch[key] for batch in batches)) for key in first}
    if isinstance(first, tuple):
        return like(first, [apply(function, *fields) for fields in zip(*batches, strict=True)])
    return function(*batches)


def columns(batch: object) -> Iterator[Any]:
    if isinstance(batch, Mapping | tuple):
        for field in batch.values() if isinstance(batch, Mapping) else batch:
            yield from columns(field)
    else:
        yield batch


def take(batch: Any, picks: np.ndarray) -> Any:
    """Return some rows, sharing nothing with ``batch`` that can be changed."""
    if type(batch) is np.ndarray:
        taken = batch.take(picks, 0)
        return _unshared(taken) if taken.dtype.hasobject else taken
    if isinstance(batch, Mapping | tuple):
        return apply(lambda column: take(column, picks), batch)
    return batch[picks]


def with_objects(batch: _B) -> _B:
    """Return a batch as users get it: with an array of objects for each `Ragged` column."""
    if Ragged not in map(type, columns(batch)):
        return batch
    return apply(lambda one: np.asarray(one) if type(one) is Ragged else one, batch)


def owned(batch: _B, given: Sequence[object]) -> _B:
    """Return what a transform made of the columns ``given``, in memory that nothing else uses.

    A column that passed through is kept, once. Any other is copied, since it may be a view of
    another column, or a buffer that the transform fills again for the next batch.
    """
    unused = set(map(id, given))

    def own(column: Any) -> Any:
        if id(column) in unused:
            unused.remove(id(column))
            return column
        if hasattr(column, "clone"):
            return column.clone()
        if isinstance(column, np.ndarray):
            return _unshared(column) if column.dtype.hasobject else column.copy()
        return column.copy() if hasattr(column, "copy") else column

    return apply(own, batch)


def join(batches: Sequence[_B]) -> _B:
    """Return the rows of several batches, one after another."""
    return batches[0] if len(batches) == 1 else apply(_concatenate, *batches)


def stack_arrays(arrays: Sequence[np.ndarray | np.generic]) -> np.ndarray:
    """Stack NumPy values of one shape, and keep their byte order. No value is changed.

    Numbers beside text or times give an array of objects.

    Raises
    ------
    ValueError
        If the dtype that NumPy would join them into does not hold one of them.
    """
    dtypes = _dtypes(arrays)
    if (dtype := promoted(dtypes)) is None:
        return objects(arrays)
    if len(dtypes) > 1:
        arrays = [_in_dtype(np.asanyarray(one), dtype) for one in arrays]
    stack = np.ma.stack if any(map(np.ma.isMaskedArray, arrays)) else np.stack
    return stack(arrays).astype(dtype, copy=False)


def as_array(value: object) -> np.ndarray | None:
    """Return ``np.asarray(value)``, or ``None`` if that changes an item, as 1 beside "a" is."""
    array = np.asarray(value)
    if hasattr(value, "dtype") or not (array.dtype.kind in "US" or may_have_rounded(array)):
        return array
    return exactly_as(np.array(value, object), array.dtype)


def stack(rows: Sequence[Any]) -> Any:
    """Make a batch of rows. Values that form no array become an array of objects."""
    first = rows[0]
    if not hasattr(first, "is_ragged"):
        return apply(_stack, *rows)

    def column(field: Any) -> Any:
        return (objects if first.is_ragged(field) else stack)([row[field] for row in rows])

    if isinstance(first, Mapping):
        return {key: column(key) for key in first}
    return tuple(map(column, range(len(first))))


def _concatenate(*parts: np.ndarray | Ragged) -> Array:
    if is_sparse(parts[0]):
        return _concatenate_matrices(parts)
    parts = tuple(filter(len, parts)) or parts[:1]
    if ragged.can_join(parts):
        return ragged.join(parts)
    if len({(part.dtype, part.shape[1:]) for part in parts}) > 1:  # as results of `map_rows` may
        return objects([row for part in parts for row in np.asarray(part)])
    return np.concatenate(parts, dtype=parts[0].dtype)  # which keeps the byte order


def _concatenate_matrices(parts: Sequence[csr_array]) -> csr_array:
    if len(dtypes := _dtypes(parts)) > 1:
        for part in parts:
            _in_dtype(part.tocsr().data, np.result_type(*dtypes))
    return sys.modules["scipy.sparse"].vstack(parts, format="csr")


def _stack(*values: Any) -> Any:
    if all(map(is_sparse, values)):
        return _concatenate_matrices(values)
    torch = sys.modules.get("torch")
    shapes = set(map(_shape_of, values))
    if None in shapes or len(shapes) > 1:
        return objects(values)
    if not (torch and all(map(torch.is_tensor, values))):
        arrays = list(map(np.asanyarray, values))
        return stack_arrays(arrays) if promoted(_dtypes(arrays)) is not None else objects(values)
    stacked = torch.stack(values)
    for one, row in zip(values, stacked, strict=True) if len(_dtypes(values)) > 1 else ():
        if not (one.is_floating_point() or one.is_complex() or row.tolist() == one.tolist()):
            raise _would_change(one.dtype, stacked.dtype)
    return stacked


def _dtypes(values: Sequence[Any]) -> set[Any]:
    return {one.dtype for one in values}


def _shape_of(value: object) -> tuple[int, ...] | None:
    """Return ``None`` for a value that is no part of an array."""
    if isinstance(value, bool | int | float | complex):
        return ()
    if isinstance(value, str | bytes) or is_sparse(value) or not hasattr(value, "shape"):
        return None
    return tuple(value.shape)


def _in_dtype(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if (converted := exactly_as(array, dtype)) is None:
        raise _would_change(array.dtype, dtype)
    return converted


def _would_change(dtype: object, joined: object) -> ValueError:
    return ValueError(
        f"A field has one dtype in a batch, but a row has a value of {dtype} that would be changed "
        f"to join the others as {joined}. Make the transform, or the function of map_rows, return "
        "one dtype for all rows."
    )


def _unshared(array: np.ndarray) -> np.ndarray:
    if array.dtype.names:
        return copy.deepcopy(array)
    if set(map(type, array.flat)) <= _IMMUTABLE:
        return array.copy()
    copies = [value if type(value) in _IMMUTABLE else copy.deepcopy(value) for value in array.flat]
    return objects(copies).reshape(array.shape)


class _Fields:
    """Remembers which values came from a column of objects, such as lists of varying length.

    Those collate to a sequence even when the values of one batch happen to be alike.
    """

    ragged: Mapping[Hashable, object] = {}  # those values, by field
    fills: Mapping[Hashable, np.generic] = {}  # for the fields that collating pads

    def is_ragged(self, field: Any) -> bool:
        return field in self.ragged and self.ragged[field] is self[field]  # type: ignore[index]


class Row(_Fields, tuple[Any, ...]):
    pass


class Record(_Fields, dict[Any, Any]):
    pass


_F = TypeVar("_F", Row, Record)


def split(batch: Any) -> list[Any]:
    """Return the rows of a batch."""
    if isinstance(batch, Mapping):
        columns = list(map(split, batch.values()))
        rows = [Record(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]
        return _marked(rows, [key for key in batch if _is_ragged(batch[key])])
    if isinstance(batch, tuple):
        fields = zip(*map(split, batch), strict=True)
        if hasattr(batch, "_fields"):
            return [like(batch, row) for row in fields]
        ragged = [number for number, column in enumerate(batch) if _is_ragged(column)]
        return _marked(list(map(Row, fields)), ragged)
    if is_sparse(batch):
        csr = batch.tocsr()
        return [csr[row : row + 1] for row in range(csr.shape[0])]
    return list(batch)


def with_ours_first(rows: list[Any]) -> list[Any]:
    """``default_collate`` goes by the first row's type, and only ours can mix kinds of member."""
    if rows and type(rows[0]) in (tuple, list, dict):
        rows[0] = (Record if isinstance(rows[0], dict) else Row)(rows[0])
    return rows


def _is_ragged(column: object) -> bool:
    return isinstance(column, np.ndarray) and column.dtype == object and column.ndim == 1


def _marked(rows: list[_F], fields: Sequence[Any]) -> list[_F]:
    for row in rows if fields else ():
        row.ragged = {field: row[field] for field in fields}
    return rows
