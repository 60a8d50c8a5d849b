"""Gives a column of a concatenation one type, whichever members a batch happens to hold."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import toolz

from dask_torch_data._read.collate import check_fields
from dask_torch_data._read.padding import Path
from dask_torch_data._read.rows import Rows
from dask_torch_data._read.view import View
from dask_torch_data._shipped import batching
from dask_torch_data._shipped.chunks.columns import Column
from dask_torch_data._shipped.chunks.extension import objects
from dask_torch_data._shipped.chunks.kinds import exactly_as, promoted
from dask_torch_data._shipped.chunks.ragged import Ragged


@dataclasses.dataclass(frozen=True)
class _Type:
    dtype: np.dtype | None  # of the numbers, if that is what every member has
    is_ragged: bool


def in_common_types(view: View, rows: Rows, *, as_one_batch: bool) -> None:
    """Convert the rows of the members that have no transform. Of the others, nothing is known."""
    if view.common_types is None:
        view.common_types = _compared(view)
    members, kinds, wanted = view.common_types
    if as_one_batch and len(kinds) > 1:
        check_fields([{".".join(map(str, path)): None for path, _ in kind} for kind in kinds])
    for reader in rows.keys() & members if wanted else ():
        columns = _by_path(members[reader]._format.arranged(rows[reader]))
        new = {id(one): _as(one, wanted[path], path) for path, one in columns if path in wanted}
        replace = functools.partial(batching.apply, lambda one, new=new: new.get(id(one), one))
        rows[reader] = list(map(replace, rows[reader]))


def _compared(view: View) -> tuple[dict[Any, Any], set[Any], dict[Path, _Type]]:
    """Return those members by their readers, their distinct types, and the columns to convert."""
    members = {
        reader: member
        for member, reader in zip(view.members, view.readers, strict=False)
        if member.transform is member.batch_transform is None and not reader.rows.mapped
    }
    kinds = set(map(_types_of, members.values()))
    by_path = toolz.groupby(0, frozenset().union(*kinds))
    differing = {path: [one for _, one in own] for path, own in by_path.items() if len(own) > 1}
    return members, kinds, toolz.valmap(_common, differing)


def _types_of(member: Any) -> frozenset[tuple[Path, _Type]]:
    if member._format.types is None:
        reader = member._reader
        empty = [source.cut(0, 0) for source in reader.fetch(np.empty(0, np.int64))]
        types = []
        for batch, source in itertools.zip_longest(empty, reader.rows.sources):
            lists = source.lists if source else {}
            columns = batch if isinstance(batch, dict) else {None: batch}
            own = {label: _type_of(one, lists.get(label)) for label, one in columns.items()}
            types.append(own if isinstance(batch, dict) else own[None])
        member._format.types = frozenset(_by_path(member._format.arranged(types)))
    return member._format.types


def _by_path(batch: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(batch, Mapping | tuple):
        for key, field in batch.items() if isinstance(batch, Mapping) else enumerate(batch):
            yield from _by_path(field, (*path, key))
    else:
        yield path, batch


def _type_of(column: Any, lists: Column | None) -> _Type:
    is_ragged = lists is not None and column.dtype == object
    dtype = lists[1] if lists and is_ragged else column.dtype
    return _Type(dtype if dtype.kind in "biufcmM" else None, is_ragged)


def _common(types: list[_Type]) -> _Type:
    dtypes = {one.dtype for one in types if one.dtype is not None}
    are_numbers = all(one.dtype is not None for one in types)
    return _Type(promoted(dtypes) if are_numbers else None, any(one.is_ragged for one in types))


def _as(column: Any, wanted: _Type, path: Path) -> Any:
    def exactly(values: np.ndarray) -> np.ndarray:
        if (
            same := exactly_as(values, values.dtype if wanted.dtype is None else wanted.dtype)
        ) is not None:
            return same
        raise ValueError(
            f"The members of a concatenation share one type for each column, but some values of "
            f"column {path[-1]!r} would change as {wanted.dtype}. Give it one type in all members."
        )

    if wanted.dtype is None and column.dtype == object:
        return column
    if type(column) is Ragged:
        rows = column.packed()
        return Ragged.of_lengths(exactly(rows.values), rows.lengths, rows.row_type, rows.missing)
    if batching.is_sparse(column):
        return type(column)((exactly(column.data), column.indices, column.indptr), column.shape)
    if column.dtype == object:  # lists of lists
        return objects([row if row is None else exactly(np.asarray(row)) for row in column])
    return objects(exactly(column)) if wanted.is_ragged and column.ndim > 1 else exactly(column)
