"""Turns batches and rows into what ``default_collate`` would give, and into tensors beyond that."""

from __future__ import annotations

import functools
import itertools
import sys
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from dask_torch_data._cluster.shared_memory import private_buffers
from dask_torch_data._compat.torch import collate, collates_for_the_parent, default_collate_fn_map
from dask_torch_data._read.handover import pack
from dask_torch_data._read.padding import padded
from dask_torch_data._shipped import batching
from dask_torch_data._shipped.batching import Record, Row
from dask_torch_data._shipped.chunks.extension import objects
from dask_torch_data._shipped.chunks.ragged import Ragged

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_Handlers = dict[type | tuple[type, ...], Callable[..., object]]  # as in ``default_collate``

_NATIVE = frozenset(map(np.dtype, "?bBhHiIlLqQefdFD"))
_NUMERIC = (torch.Tensor, np.ndarray, np.generic, int, float)


class Collated(tuple[object]):
    """Holds a finished batch, which passes through ``default_collate`` as if it were one row."""

    __slots__ = ()


def collate_batch(batch: Any, name: Hashable = None, sequence: type = list) -> object:
    """Collate a whole batch in one step. Values that make no tensor come in a ``sequence``."""
    if type(batch) is np.ndarray:
        if batch.dtype in _NATIVE and batch.flags.carray:
            try:
                return torch.from_numpy(batch)
            except TypeError:  # ulonglong, which equals uint64 to NumPy but not to torch
                pass
        return _from_array(batch, name, sequence)
    if type(batch) is Ragged:
        return next(_from_ragged(batch, [0, len(batch)], sequence))
    if isinstance(batch, tuple):
        fields = [collate_batch(field, number, tuple) for number, field in enumerate(batch)]
        return batching.like(batch, fields) if hasattr(batch, "_fields") else fields
    if isinstance(batch, Mapping):
        return {key: collate_batch(field, key) for key, field in batch.items()}
    if isinstance(batch, torch.Tensor):
        return batch
    if isinstance(batch, list):
        return collate_rows(sequence(batch))
    if batching.is_sparse(batch):
        return _from_sparse(batch.tocsr(), name)
    return _from_array(np.asarray(batch), name, sequence)


def is_numeric(column: object) -> bool:
    """Tell whether a column's values are a tensor as they are."""
    column = column.values if type(column) is Ragged else column
    return type(column) is np.ndarray and column.dtype in _NATIVE and column.dtype.char != "Q"


def is_text(column: object) -> bool:
    """Tell whether a column has only strings, bytes and ``None``, which are collated unchanged."""
    if not (type(column) is np.ndarray and column.dtype == object and column.ndim == 1):
        return False
    return set(map(type, column)) <= {str, bytes, type(None)}


def collate_several(batch: Any, borders: list[int], sequence: type = list) -> Iterable[object]:
    """Collate the parts of plain or text columns, which is quicker than one by one.

    Each is made when it is asked for, with no Python code in which Ctrl-C could lose a column.
    """
    if isinstance(batch, np.ndarray):
        split = map(batch.__getitem__, map(slice, borders, borders[1:]))
        if is_text(batch):
            return map(sequence, map(np.ndarray.tolist, split))
        if batch.dtype.hasobject:  # lists whose chunks or datasets hold different types
            return [collate_batch(part, None, sequence) for part in split]
        return map(torch.from_numpy, split)
    if isinstance(batch, Ragged):
        return _from_ragged(batch, borders, sequence)
    fields, sequence = (batch.values(), list) if isinstance(batch, dict) else (batch, tuple)
    parts = zip(*(collate_several(field, borders, sequence) for field in fields), strict=True)
    if isinstance(batch, dict):
        return map(dict, map(zip, itertools.repeat(list(batch)), parts))
    return map(list, parts)


def collate_rows(
    rows: Sequence[object], collate_fn_map: _Handlers | None = None, name: Hashable = None
) -> Any:
    """Like ``default_collate``, but also for the values that it refuses."""
    usual = default_collate_fn_map if collate_fn_map is None else collate_fn_map
    arrays = functools.partial(_collate_arrays, usual=usual, name=name)
    more: _Handlers = {
        np.ndarray: arrays,
        (np.number, np.bool_, np.datetime64, np.void): arrays,
        type(None): lambda values, collate_fn_map: values,
    }
    if scipy := sys.modules.get("scipy.sparse"):
        more[scipy.sparray, scipy.spmatrix] = arrays
    more = {**more, **usual, np.ndarray: arrays}
    handlers: _Handlers = {
        kind: functools.partial(_collate_values, handler, name) for kind, handler in more.items()
    }
    return collate(rows, collate_fn_map=handlers)


def _collate_values(
    usual: Callable[..., object],
    name: Hashable,
    values: Sequence[object],
    *,
    collate_fn_map: _Handlers,
) -> object:
    if _are_mixed_numbers(values):
        return _collate_mixed(values, name)
    return usual(values, collate_fn_map=collate_fn_map)


def _collate_mixed(values: Sequence[object], name: Hashable) -> torch.Tensor:
    """Collate numbers of several types, as members of a concatenation may give, and round none."""
    parts = [collate_rows([value], None, name) for value in values]
    dtypes = {part.dtype for part in parts}
    promoted = functools.reduce(torch.promote_types, dtypes)
    for dtype in (promoted, torch.promote_types(promoted, torch.float64)):
        if all(((one.to(dtype).to(one.dtype) == one) | (one != one)).all() for one in parts):
            return torch.cat([part.to(dtype) for part in parts])
    raise ValueError(
        f"{_called(name)} has {' and '.join(sorted(map(str, dtypes)))} values, which no one type "
        "holds exactly. Convert them to one type first."
    )


def _are_mixed_numbers(values: Sequence[object]) -> bool:
    kinds = {(type(one), getattr(one, "dtype", None)) for one in values}
    return len(kinds) > 1 and all(
        issubclass(kind, _NUMERIC) and getattr(dtype, "kind", "f") in "biufcmM"
        for kind, dtype in kinds
    )


def _collate_arrays(
    values: Sequence[Any], *, usual: _Handlers, name: Hashable, collate_fn_map: _Handlers | None
) -> object:
    first = values[0]
    if batching.is_sparse(first):
        return collate_batch(batching.join(values), name)
    if _are_alike(values):
        return collate_batch(np.array(list(values), first.dtype), name, type(values))
    return collate(values, collate_fn_map=usual)


def _are_lists(values: Sequence[Any]) -> bool:
    forms = {(type(one), getattr(one, "dtype", None), np.ndim(one) > 0) for one in values}
    return forms == {(np.ndarray, getattr(values[0], "dtype", None), True)}


def _are_alike(values: Sequence[Any]) -> bool:
    form = type(values[0]), values[0].dtype, values[0].shape
    return all((type(one), getattr(one, "dtype", 0), np.shape(one)) == form for one in values)


def _unwrap(rows: Sequence[Collated], *, collate_fn_map: _Handlers | None = None) -> object:
    return rows[0][0]


def _collate_our_rows(
    rows: Sequence[Row | Record], *, collate_fn_map: _Handlers | None = None
) -> object:
    """Collate rows that were read one by one, as torch's ``ConcatDataset`` does."""
    batch = _collate_fields(rows, collate_fn_map)
    return pack(batch) if collates_for_the_parent() else batch


def _collate_fields(rows: Sequence[Any], collate_fn_map: _Handlers | None) -> object:
    first = rows[0]
    with_objects = [row for row in rows if getattr(row, "ragged", None)]

    def column(field: Hashable, sequence: type) -> object:
        values = sequence([row[field] for row in rows])
        if (fill := first.fills.get(field)) is not None and _are_lists(values):
            return collate_batch(padded(objects(values), fill, field), field, sequence)
        if any(row.is_ragged(field) for row in with_objects):
            return sequence(_tensors_if_numeric(values, field))
        is_number = isinstance(values[0], np.generic) and not isinstance(values[0], str | bytes)
        if is_number and _are_alike(values):
            return collate_batch(np.array(list(values), values[0].dtype), field, sequence)
        return collate_rows(values, collate_fn_map, field)

    if isinstance(first, Record):
        check_fields(rows)
        return {key: column(key, list) for key in first}
    if any(len(row) != len(first) for row in rows):
        raise RuntimeError("each element in list of batch should be of equal size")
    return [column(number, tuple) for number in range(len(first))]


def check_fields(rows: Sequence[Mapping[Any, object]]) -> None:
    """Refuse rows of different datasets unless they have the same keys."""
    for row in rows:
        if row.keys() != rows[0].keys():
            raise ValueError(
                f"The rows of a batch must have the same columns, but only some members have "
                f"{sorted(map(str, row.keys() ^ rows[0].keys()))}. Add those to the others, or "
                "leave them out."
            )


def _from_array(array: np.ndarray, name: Hashable, sequence: type) -> Any:
    dtype = array.dtype
    if dtype.names:
        return {field: collate_batch(array[field], field) for field in dtype.names}
    if dtype.kind == "O" and array.ndim == 1:
        return sequence(_tensors_if_numeric(array, name))
    if dtype.kind in "OSUTV":
        return sequence(array.tolist() if array.ndim == 1 else array)
    if dtype.kind in "mM":
        array = _nanoseconds(array, name)
    elif dtype.char in "gG":
        array = _doubles(array, name)
    native = array.dtype.newbyteorder("=").str
    return torch.from_numpy(np.require(array, native, ["C", "A", "W"]).view(native))


def _from_ragged(rows: Ragged, borders: list[int], sequence: type) -> Iterator[object]:
    """Gather the values now, and make the tensors of each part when asked.

    Rows that need no gathering were joined for this read, so their memory is nobody else's.
    """
    stops = np.append(0, rows.lengths.cumsum())[borders[1:]].tolist()
    lengths = map(rows.lengths.tolist().__getitem__, map(slice, borders, borders[1:]))
    values = _from_array(rows.packed().values, None, list).numpy()
    parts = map(torch.from_numpy, map(values.__getitem__, map(slice, [0, *stops], stops)))
    # An "unsafe" split is quicker, since autograd is not told that its results are views.
    return map(sequence, map(torch.Tensor.unsafe_split_with_sizes, parts, lengths))


def _tensors_if_numeric(values: Iterable[Any], name: Hashable) -> list[object]:
    """Turn the numeric arrays among ragged values into tensors."""
    values = list(values)
    if set(map(type, values)) <= {str, bytes}:
        return values
    values = [_from_array(one, name, list) if _is_numeric_array(one) else one for one in values]
    if get_worker_info() is None:
        return values
    # Torch takes a descriptor for each storage that leaves a loader worker, so they share one.
    places = [place for place, one in enumerate(values) if isinstance(one, torch.Tensor)]
    if len({values[place].dtype for place in places}) == 1:
        tensors = [values[place] for place in places]
        joined = torch.cat([tensor.reshape(-1) for tensor in tensors])
        for place, part in zip(places, joined.split([one.numel() for one in tensors]), strict=True):
            values[place] = part.view(values[place].shape)
    return values


def _is_numeric_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufcmM"


def _nanoseconds(array: np.ndarray, name: Hashable) -> np.ndarray:
    if np.isnat(array).any():
        raise ValueError(
            f"{_called(name)} has a missing time, which int64 nanoseconds cannot show. Fill it "
            "first (with fillna in a table, or numpy.where and numpy.isnat in an array), leave "
            "those rows out with subset, or convert it in batch_transform."
        )
    try:
        nanoseconds = array.astype(f"{array.dtype.kind}8[ns]", casting="same_kind")
        if (nanoseconds.astype(array.dtype) == array).all():
            return nanoseconds.view(np.int64)
    except (TypeError, OverflowError):
        pass
    raise ValueError(
        f"{_called(name)} has {array.dtype} values that int64 nanoseconds cannot hold, which reach "
        "292 years from 1970. Convert it in batch_transform, with astype('int64')."
    )


def _doubles(array: np.ndarray, name: Hashable) -> np.ndarray:
    with np.errstate(over="ignore"):
        doubles = array.astype(float if array.dtype.kind == "f" else complex)
    if not np.array_equal(doubles, array, equal_nan=True):
        raise ValueError(
            f"{_called(name)} has {array.dtype} values that no torch type holds exactly. "
            f"Round them first, with astype('{doubles.dtype}')."
        )
    return doubles


def _from_sparse(csr: csr_array, name: Hashable) -> torch.Tensor:
    if not csr.has_canonical_format:
        csr = csr.copy()
        csr.sum_duplicates()
    _ignore_the_beta_warning()
    wide = private_buffers.empty(csr.indices.shape, np.dtype(np.int64))
    wide[:] = csr.indices
    starts, columns = map(torch.from_numpy, (csr.indptr.astype(np.int64), wide))
    values = _from_array(csr.data, name, list)
    return torch.sparse_csr_tensor(starts, columns, values, csr.shape, check_invariants=False)


@functools.cache
def _ignore_the_beta_warning() -> None:
    # Not `catch_warnings`: two threads in it at once can leave its filter in place for good.
    warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta", module=__name__)


def _called(name: Hashable) -> str:
    return "The batch" if name is None else f"Column {name!r}"


default_collate_fn_map[Collated] = _unwrap
default_collate_fn_map[Row] = default_collate_fn_map[Record] = _collate_our_rows
