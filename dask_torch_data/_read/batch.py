"""The one way from stored rows to a batch: padding, transforms and collation."""

from __future__ import annotations

import functools
import itertools
import operator
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset

from dask_torch_data import _indexing
from dask_torch_data._arguments import takes_rng
from dask_torch_data._errors import blame
from dask_torch_data._order.steps import Steps
from dask_torch_data._read import collate, rng
from dask_torch_data._read.common_types import in_common_types
from dask_torch_data._read.padding import pad_together
from dask_torch_data._read.reader import DatasetReader
from dask_torch_data._read.rows import Rows, staging
from dask_torch_data._read.view import Part, View, is_plain
from dask_torch_data._shipped import batching, row_types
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
    return form.of_rows(row_types.with_ours_first(own_rows) if is_mixed else own_rows)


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
    seconds, seeds = time.perf_counter() - began, rng.current_seeds.get()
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
    options = {"rng": rng.generator_for(member, rng.FOR_BATCH, size)} if takes_rng(function) else {}
    try:
        batch = call(part.reader, lambda: function(batch, **options))
    except Exception as error:
        blame(error, part.reader, part.indices)
        raise
    return batching.owned(_checked(batch, size), given)


def _as_rows(part: Part, batch: Any) -> list[Any]:
    """Split a batch into rows, and apply ``transform``."""
    member, rows = part.member, row_types.split(batching.with_objects(batch))
    if member.batch_transform is None:  # after which the columns could be any others
        member._format.padding.mark(rows)
    if (function := member.transform) is None:
        return rows
    made, has_rng = list[Any](), takes_rng(function)
    generator = functools.partial(rng.generator_for, member, rng.FOR_ROW, 1)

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
