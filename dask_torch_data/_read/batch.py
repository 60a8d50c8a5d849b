"""The one way from stored rows to a batch: padding, transforms with their rng, collation."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import operator
import random
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils.data import ConcatDataset

from dask_torch_data import _indexing
from dask_torch_data._arguments import takes_rng
from dask_torch_data._errors import blame
from dask_torch_data._order.steps import Steps
from dask_torch_data._read import collate
from dask_torch_data._read.padding import pad_together
from dask_torch_data._read.reader import DatasetReader
from dask_torch_data._read.rows import Member, Part, Rows, has_transform
from dask_torch_data._read.view import View, is_plain
from dask_torch_data._shipped import batching
from dask_torch_data._shipped.batching import Array, Batch
from dask_torch_data._shipped.chunks.ragged import Ragged

T = TypeVar("T")
Ask = Callable[[slice], list[object]]

# What a generator is for. The fourth is `map_rows`.
_FOR_ROW, _FOR_BATCH, _FOR_GLOBALS, _, _FOR_READS = range(5)

# Set while a `DaskDataLoader` makes a batch.
current_seeds: contextvars.ContextVar[BatchSeeds | None] = contextvars.ContextVar(
    "seeds", default=None
)


class Form(NamedTuple, Generic[T]):
    """What to make of a batch: from all of its columns where that can be done, else of its rows."""

    of_columns: Callable[[Any], T] | None
    of_rows: Callable[[list[Any]], T]
    is_for_a_loader: bool = True


COLLATED = Form[object](collate.collate_batch, collate.collate_rows)
ROWS = Form[list[object]](None, lambda rows: rows)
STACKED = Form[object](batching.with_objects, batching.stack, is_for_a_loader=False)
ONE_ROW = Form[object](None, operator.itemgetter(0), is_for_a_loader=False)


def make_batch(
    view: View,
    indices: np.ndarray,
    flat: np.ndarray,
    rows: Rows,
    form: Form[T],
    ask: Ask | None = None,
) -> T:
    """Return the batch of these ``indices``, which are ``flat`` in the view, from their rows.

    Datasets that read in their own way are asked for their rows, and find them already here.
    ``ask`` does that in place of the view, given a part of the batch.
    """
    parts = view.split(flat) if len(flat) else [Part(view.members[0], view.readers[0], flat, flat)]
    _prepare(view, indices, parts, rows, as_one_batch=view.is_plain and bool(form.of_columns))
    batch = None
    if ask or not view.is_plain:
        ask = ask or (lambda part: _ask(view.dataset, indices[part]))
        own_rows = call(None, lambda: _asked(ask, len(indices), parts, rows))
    else:
        batches = [_transformed(part, rows[part.reader]) for part in parts]
        others = view.split_others(flat)
        by_row = others or any(part.member.transform is not None for part in parts)
        if form.of_columns and not (by_row and len(flat)):
            batch = _joined(batches, parts)
        if batch is None:
            made = [_as_rows(part, own) for part, own in zip(parts, batches, strict=True)]
            made += call(None, lambda: [get_items(one.member, one.indices) for one in others])
            own_rows = _interleaved([part.places for part in parts + others], made)
    is_slow = batch is None or rows.origin == "fetch"
    if parts and is_slow and form.is_for_a_loader and rows.origin != "staged":
        view.readers[0].counters.add(slow_batches=1, not_read_ahead=rows.origin == "fetch")
    if form.of_columns and batch is not None:
        return form.of_columns(batch)
    is_mixed = view.is_mixed and len(own_rows) > 1
    return form.of_rows(batching.with_ours_first(own_rows) if is_mixed else own_rows)


def make_several(view: View, steps: Steps, flat: np.ndarray, rows: Rows) -> Iterable[object] | None:
    """Collate batches of numbers and text as one, and split that, which is much quicker.

    ``None`` means that they must be made one by one.
    """
    columns = itertools.chain(*map(batching.columns, itertools.chain(*rows.values())))
    if not all(collate.is_numeric(one) or collate.is_text(one) for one in columns):
        return None
    of_columns = functools.partial(collate.collate_several, borders=steps.borders.tolist())
    form: Form[Iterable[object] | None] = Form(of_columns, lambda rows: None, is_for_a_loader=False)
    return make_batch(view, steps.indices, flat, rows, form)


def check_functions(**functions: object) -> None:
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a function or None, but it is {function!r}.")


def runs_user_code(view: View) -> bool:
    """Tell whether anything but this package's code has a part in making the rows."""
    return not view.is_plain or bool(view.others) or any(map(has_transform, view.members))


def can_make_several(view: View) -> bool:
    """Tell whether a row comes out the same, whatever other rows are in its batch."""
    return not (runs_user_code(view) or any(one._format.padding for one in view.members))


def get_items(dataset: Any, indices: np.ndarray | Iterable[object]) -> list[object]:
    """Read rows as torch's loader does, but not through a method that a wrapper only forwards."""
    indices = indices.tolist() if isinstance(indices, np.ndarray) else indices
    if getattr(type(dataset), "__getitems__", None):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]


def call(reader: DatasetReader | None, function: Callable[[], T], holds_up: bool = True) -> T:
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


class BatchSeeds:
    """The randomness of one batch of a `DaskDataLoader`, which is being made.

    Attributes
    ----------
    places : dict
        By the id of a member, where its rows are in the batch.
    holds_up : bool
        Whether the training waits while the batch is made.
    """

    def __init__(self, step: Steps, places: dict[int, np.ndarray], holds_up: bool) -> None:
        self.key, self.positions = step.key, step.positions
        self.places, self.holds_up = places, holds_up
        self._used: Counter[tuple[int, int]] = Counter()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        token = current_seeds.set(self)
        try:
            yield
        finally:
            current_seeds.reset(token)

    def next_generator(self, member: Member | None, purpose: int, rows: int) -> np.random.Generator:
        """Return the generator for a member's next ``rows``, which is that of the first of them."""
        places = self.places.get(id(member), range(len(self.positions)))
        # A subclass may read more rows than the batch has. Those get generators of their own.
        lap, number = divmod(self._used[id(member), purpose], len(places))
        self._used[id(member), purpose] += rows
        return self._generator(purpose, self.positions[places[number]], lap)

    def seed_global_generators(self) -> None:
        seeds = self._generator(_FOR_GLOBALS, self.positions[0], 0).integers(2**32, size=3)
        torch.default_generator.manual_seed(int(seeds[0]))
        np.random.seed(seeds[1])
        random.seed(int(seeds[2]))

    def _generator(self, purpose: int, position: int, lap: int) -> np.random.Generator:
        return np.random.Generator(
            np.random.Philox(counter=[0, lap, purpose, int(position)], key=self.key)
        )


def _generator_for(member: Member | None, purpose: int, rows: int) -> np.random.Generator:
    if (seeds := current_seeds.get()) and rows:
        return seeds.next_generator(member, purpose, rows)
    return np.random.default_rng(int(torch.empty((), dtype=torch.int64, device="cpu").random_()))


def unplanned_key(rows: int) -> int:
    """Return a key for a read that is no batch of a `DaskDataLoader`, but may be part of one."""
    return int(_generator_for(None, _FOR_READS, rows).integers(2**63))


def _prepare(
    view: View, indices: np.ndarray, parts: list[Part], rows: Rows, *, as_one_batch: bool
) -> None:
    """Give the rows their numbers, types and widths in this batch."""
    if rows.origin != "staged":  # or the outer batch has done so
        for member, reader, places, _ in parts:
            if reader.rows.mapped:
                rows[reader] = reader.rows.stacked(rows[reader])
            if reader.rows.with_index and view.dataset is not member:
                *columns, own = rows[reader]
                numbers = view.numbers(indices[places])
                rows[reader] = [*columns, np.where(numbers < 0, np.asarray(own), numbers)]
        if len(view.readers) > 1:
            if as_one_batch:
                view.common_types.check_columns()
            view.common_types.convert(rows)
    if any(part.member._format.padding for part in parts):
        padded = pad_together([(part.member._format.padding, rows[part.reader]) for part in parts])
        rows.update(zip((part.reader for part in parts), padded, strict=True))


def _transformed(part: Part, batches: list[Batch]) -> object:
    """Apply ``batch_transform``. Without one, columns may still be `Ragged`."""
    member, size = part.member, len(part.indices)
    batch: object = member._format.arranged(batches)
    if (function := member.batch_transform) is None:
        return batch
    batch = batching.with_objects(batch)
    given = list(batching.columns(batch))
    options = {"rng": _generator_for(member, _FOR_BATCH, size)} if takes_rng(function) else {}
    try:
        batch = call(part.reader, lambda: function(batch, **options))
    except Exception as error:
        blame(error, part.reader, part.indices)
        raise
    return batching.owned(_checked(batch, size), given)


def _as_rows(part: Part, batch: object) -> list[object]:
    """Split a batch into rows, and apply ``transform``."""
    member, rows = part.member, batching.split(batching.with_objects(batch))
    if member.batch_transform is None:  # after which the columns could be any others
        member._format.padding.mark(rows)
    if (function := member.transform) is None:
        return rows
    made, has_rng = list[object](), takes_rng(function)
    generator = functools.partial(_generator_for, member, _FOR_ROW, 1)

    def transform() -> list[object]:
        for row in rows:
            made.append(function(row, rng=generator()) if has_rng else function(row))
        return made

    try:
        return call(part.reader, transform)
    except Exception as error:
        blame(error, part.reader, [part.indices[len(made)]])
        raise


def _joined(batches: list[object], parts: list[Part]) -> object:
    """Return the members' batches as one, or ``None`` unless they differ only in length."""
    if len(batches) == 1:
        return batches[0]
    if not all(_is_joinable(one) for batch in batches for one in batching.columns(batch)):
        return None
    forms = [batching.apply(_form_of, batch) for batch in batches]
    if any(form != forms[0] for form in forms):
        return None
    where = _indexing.inverse(np.concatenate([part.places for part in parts]))
    return batching.take(batching.join(batches), where)


def _is_joinable(column: Any) -> bool:
    if batching.is_sparse(column):
        return column.format == "csr" and column.ndim == 2
    return type(column) in (np.ndarray, Ragged)


def _form_of(column: Array) -> list[object]:
    return [column.dtype, column.shape[1:], batching.is_sparse(column)]


def _asked(ask: Ask, size: int, parts: list[Part], rows: Rows) -> list[object]:
    if not any(_has_a_row_in_two_forms(part, rows) for part in parts):
        with rows.staging({part.reader: part.indices for part in parts}):
            return ask(slice(None))
    asked = []
    for place in range(size):
        picks, indices = {}, {}
        for part in parts:
            if len(own := np.flatnonzero(part.places == place)):
                picks[part.reader], indices[part.reader] = own, part.indices[own]
        with rows.take(picks).staging(indices):
            asked += ask(slice(place, place + 1))
    return asked


def _has_a_row_in_two_forms(part: Part, rows: Rows) -> bool:
    """Tell whether a row is here twice and differs, as its number does in ``a + a``."""
    reader, indices = part.reader, part.indices.tolist()
    if reader.rows.takes_rng:
        return len(set(indices)) < len(indices)
    numbers = np.asarray(rows[reader][-1]).tolist() if reader.rows.with_index else indices
    return len(set(zip(indices, numbers, strict=True))) > len(set(indices))


def _ask(dataset: object, indices: np.ndarray) -> list[object]:
    """Read through the wrappers' own methods, with one call for each member of a concatenation."""
    if not (isinstance(dataset, ConcatDataset) and is_plain(dataset)):
        return get_items(dataset, indices)
    parts = _indexing.split([0, *dataset.cumulative_sizes], indices)
    made = [_ask(dataset.datasets[number], own) for number, _, own in parts]
    return _interleaved([places for _, places, _ in parts], made)


def _interleaved(places: list[np.ndarray], parts: list[list[object]]) -> list[object]:
    if len(parts) == 1:
        return parts[0]
    rows: list[object] = [None] * sum(map(len, places))
    for own_places, own in zip(places, parts, strict=True):
        for place, row in zip(own_places.tolist(), own, strict=True):
            rows[place] = row
    return rows


def _checked(batch: object, size: int) -> object:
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
