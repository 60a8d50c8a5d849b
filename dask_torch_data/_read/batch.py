"""The one way from stored rows to a batch: padding, transforms and collation."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import toolz
from torch.utils.data import ConcatDataset

from dask_torch_data import _indexing
from dask_torch_data._arguments import takes_rng
from dask_torch_data._errors import blame
from dask_torch_data._order.steps import Steps
from dask_torch_data._read import collate
from dask_torch_data._read.collate import check_fields
from dask_torch_data._read.padding import Path, pad_together
from dask_torch_data._read.reader import DatasetReader
from dask_torch_data._read.rows import (
    FOR_BATCH,
    FOR_ROW,
    Rows,
    current_seeds,
    generator_for,
    staging,
)
from dask_torch_data._read.view import Part, View, is_plain
from dask_torch_data._shipped import batching
from dask_torch_data._shipped.chunks.columns import Column
from dask_torch_data._shipped.chunks.dtypes import exactly_as, promoted
from dask_torch_data._shipped.chunks.extension import objects
from dask_torch_data._shipped.chunks.ragged import Ragged

Ask = Callable[[slice], list[Any]]

_JOINABLE = {np.ndarray, Ragged}


class Form(NamedTuple):
    """What to make of a batch: from all of its columns where that can be done, else of its rows."""

    of_columns: Callable[[Any], Any] | None
    of_rows: Callable[[list[Any]], Any]
    is_for_a_loader: bool = True


COLLATED = Form(collate.collate_batch, collate.collate_rows)
ROWS = Form(None, lambda rows: rows)
STACKED = Form(batching.with_objects, batching.stack, is_for_a_loader=False)
ONE_ROW = Form(None, operator.itemgetter(0), is_for_a_loader=False)


def make_batch(
    view: View,
    indices: np.ndarray,
    flat: np.ndarray,
    rows: Rows,
    form: Form,
    ask: Ask | None = None,
) -> Any:
    """Return the batch of these ``indices``, which are ``flat`` in the view, from their rows.

    Datasets that read in their own way are asked for their rows, and find them already here.
    ``ask`` does that in place of the view, given a part of the batch.
    """
    parts = view.split(flat) if len(flat) else [Part(view.members[0], view.readers[0], flat, flat)]
    ours = _prepared(view, indices, parts, rows, form)
    batch = None
    if ask or not view.is_plain:
        ask = ask or (lambda part: _ask(view.dataset, indices[part]))
        own_rows = call(None, lambda: _asked(ask, len(indices), ours))
    else:
        batches = [_transformed(part, own) for part, own in ours]
        by_row = any(not one.reader or one.member.transform is not None for one in parts)
        if form.of_columns and not (by_row and len(flat)):
            batch = _joined(batches, parts)
        if batch is None:
            made = [_as_rows(part, own) for (part, _), own in zip(ours, batches, strict=True)]
            others = [(part.member, part.indices) for part in parts if not part.reader]
            made += call(None, lambda: [get_items(*one) for one in others])
            own_rows = _interleaved([part.places for part in parts], made)
    is_slow = batch is None or rows.origin == "fetch"
    if ours and is_slow and form.is_for_a_loader and rows.origin != "staged":
        view.readers[0].counters.add(slow_batches=1, not_read_ahead=rows.origin == "fetch")
    if form.of_columns and batch is not None:
        return form.of_columns(batch)
    is_mixed = len(view.members) > 1 and len(own_rows) > 1
    return form.of_rows(batching.with_ours_first(own_rows) if is_mixed else own_rows)


def make_several(view: View, steps: Steps, flat: np.ndarray, rows: Rows) -> Iterable[Any] | None:
    """Collate batches of numbers and text as one, and split that, which is much quicker.

    ``None`` means that they must be made one by one.
    """
    columns = itertools.chain(*map(batching.columns, itertools.chain(*rows.values())))
    if not all(collate.is_numeric(one) or collate.is_text(one) for one in columns):
        return None
    of_columns = functools.partial(collate.collate_several, borders=steps.borders.tolist())
    return make_batch(view, steps.indices, flat, rows, Form(of_columns, lambda rows: None, False))


def runs_user_code(view: View) -> bool:
    """Tell whether anything but this package's code has a part in making the rows."""
    if not view.is_plain or len(view.members) > len(view.readers):
        return True
    return any(not (one.transform is one.batch_transform is None) for one in view.members)


def can_make_several(view: View) -> bool:
    """Tell whether a row comes out the same, whatever other rows are in its batch."""
    return not (runs_user_code(view) or any(one._format.padding for one in view.members))


def get_items(dataset: Any, indices: Any) -> list[Any]:
    """Read rows as torch's loader does, but not through a method that a wrapper only forwards."""
    indices = indices.tolist() if isinstance(indices, np.ndarray) else indices
    if getattr(type(dataset), "__getitems__", None):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]


def call(reader: DatasetReader | None, function: Callable[[], Any], holds_up: bool = True) -> Any:
    """Run the user's code, and count its time for ``reader``."""
    began = time.perf_counter()
    try:
        result = function()
    except StopIteration as error:  # which would end the epoch without a word
        raise RuntimeError("A function raised StopIteration while it made a batch.") from error
    seconds, seeds = time.perf_counter() - began, current_seeds.get()
    if reader:
        held_up = seconds if (seeds.holds_up if seeds else holds_up) else 0
        reader.counters.add(transform_seconds=seconds, held_up_seconds=held_up)
    return result


def _prepared(
    view: View, indices: np.ndarray, parts: list[Part], rows: Rows, form: Form
) -> list[tuple[Part, list[Any]]]:
    """Give the Dask datasets' rows their numbers, types and widths in this batch."""
    ours = [(part, part.reader) for part in parts if part.reader]
    if rows.origin != "staged":  # or the outer batch has done so
        for part, reader in ours:
            if reader.rows.mapped:
                rows[reader] = reader.rows.stacked(rows[reader])
            if reader.rows.with_index and view.dataset is not part.member:
                *columns, own = rows[reader]
                numbers = view.numbers(indices[part.places])
                rows[reader] = [*columns, np.where(numbers < 0, own, numbers)]
        if len(view.readers) > 1:
            in_common_types(view, rows, as_one_batch=view.is_plain and bool(form.of_columns))
    batches = [rows[reader] for _, reader in ours]
    paddings = [part.member._format.padding for part, _ in ours]
    if any(paddings):
        batches = pad_together(list(zip(paddings, batches, strict=True)))
    return [(part, own) for (part, _), own in zip(ours, batches, strict=True)]


def _transformed(part: Part, batches: list[Any]) -> Any:
    """Apply ``batch_transform``. Without one, columns may still be `Ragged`."""
    member, size = part.member, len(part.indices)
    batch = member._format.arranged(batches)
    if (function := member.batch_transform) is None:
        return batch
    batch = batching.with_objects(batch)
    given = list(batching.columns(batch))
    options = {"rng": generator_for(member, FOR_BATCH, size)} if takes_rng(function) else {}
    try:
        batch = call(part.reader, lambda: function(batch, **options))
    except Exception as error:
        blame(error, part.reader, part.indices)
        raise
    return batching.owned(_checked(batch, size), given)


def _as_rows(part: Part, batch: Any) -> list[Any]:
    """Split a batch into rows, and apply ``transform``."""
    member, rows = part.member, batching.split(batching.with_objects(batch))
    if member.batch_transform is None:  # after which the columns could be any others
        member._format.padding.mark(rows)
    if (function := member.transform) is None:
        return rows
    made, has_rng = list[Any](), takes_rng(function)
    generator = functools.partial(generator_for, member, FOR_ROW, 1)

    def transform() -> list[Any]:
        for row in rows:
            made.append(function(row, rng=generator()) if has_rng else function(row))
        return made

    try:
        return call(part.reader, transform)
    except Exception as error:
        blame(error, part.reader, [part.indices[len(made)]])
        raise


def _joined(batches: list[Any], parts: list[Part]) -> Any:
    """Return the members' batches as one, or ``None`` unless they differ only in length."""
    if len(batches) == 1:
        return batches[0]
    if not {type(one) for batch in batches for one in batching.columns(batch)} <= _JOINABLE:
        return None
    forms = [batching.apply(lambda one: [one.dtype, one.shape[1:]], batch) for batch in batches]
    if any(form != forms[0] for form in forms):
        return None
    where = _indexing.inverse(np.concatenate([part.places for part in parts]))
    return batching.take(batching.join(batches), where)


def _asked(ask: Ask, size: int, ours: list[tuple[Part, list[Any]]]) -> list[Any]:
    if not any(itertools.starmap(_has_a_row_in_two_forms, ours)):
        with staging({part.reader: (part.indices, own) for part, own in ours if part.reader}):
            return ask(slice(None))
    rows = []
    for place in range(size):
        alone = {
            part.reader: (part.indices[picks], [batching.take(one, picks) for one in own])
            for part, own in ours
            if part.reader and len(picks := np.flatnonzero(part.places == place))
        }
        with staging(alone):
            rows += ask(slice(place, place + 1))
    return rows


def _has_a_row_in_two_forms(part: Part, batches: list[Any]) -> bool:
    """Tell whether a row is here twice and differs, as its number does in ``a + a``."""
    assert part.reader
    rows, indices = part.reader.rows, part.indices.tolist()
    if rows.takes_rng:
        return len(set(indices)) < len(indices)
    numbers = batches[-1].tolist() if rows.with_index else indices
    return len(set(zip(indices, numbers, strict=True))) > len(set(indices))


def _ask(dataset: Any, indices: np.ndarray) -> list[Any]:
    """Read through the wrappers' own methods, with one call for each member of a concatenation."""
    if not (isinstance(dataset, ConcatDataset) and is_plain(dataset)):
        return get_items(dataset, indices)
    parts = _indexing.split([0, *dataset.cumulative_sizes], indices)
    made = [_ask(dataset.datasets[number], own) for number, _, own in parts]
    return _interleaved([places for _, places, _ in parts], made)


def _interleaved(places: list[np.ndarray], parts: list[list[Any]]) -> list[Any]:
    if len(parts) == 1:
        return parts[0]
    rows: list[Any] = [None] * sum(map(len, places))
    for own_places, own in zip(places, parts, strict=True):
        for place, row in zip(own_places.tolist(), own, strict=True):
            rows[place] = row
    return rows


def _checked(batch: Any, size: int) -> Any:
    if isinstance(batch, list):
        batch = tuple(batch)
    for column in list(batching.columns(batch)) or [batch]:
        shape: Sequence[int] = getattr(
            column, "shape", (len(column),) if isinstance(column, list) else ()
        )
        if tuple(shape[:1]) != (size,):
            found = f"{shape[0]} rows" if len(shape) else f"a {type(column).__name__} with no rows"
            raise ValueError(
                f"batch_transform must keep a batch's length, but it turned {size} rows into "
                f"{found}. Return arrays, tensors or lists of that length, alone or in a tuple or "
                "dict. To leave rows out, use subset."
            )
    return batch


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
