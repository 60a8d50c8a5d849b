"""The steps from rows as they are stored to what a loader hands out: transforms and collation."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from torch.utils.data import ConcatDataset

from dask_torch_data import _batches, _indexing, _rows
from dask_torch_data._arguments import takes_rng
from dask_torch_data._chunks.ragged import Ragged
from dask_torch_data._pipeline import rng
from dask_torch_data._pipeline.collate import collate_batch, collate_rows
from dask_torch_data._pipeline.group import Batches
from dask_torch_data._pipeline.nested import Nested, is_transparent
from dask_torch_data._pipeline.padding import Padding, pad_together
from dask_torch_data._pipeline.read import Read
from dask_torch_data._pipeline.reader import DatasetReader

INDEX = "index"  # the key of a row's number
_JOINABLE = {np.ndarray, Ragged}


class Member(Protocol):
    """What the stages use of a ``DaskDataset``."""

    transform: Any
    batch_transform: Any
    _keys: tuple[Any, ...] | None
    _is_table: bool
    _variables: Sequence[tuple[Any, ...]]
    _reader: DatasetReader
    _padding: Padding


def structured(member: Member, batches: list[Any]) -> Any:
    """Return the sources' batches as a tuple, or as a dict for a mapping or a table."""
    if member._variables:
        batches = _by_source(member._variables, iter(batches))
    if member._is_table:
        return {**batches[0], INDEX: batches[1]} if len(batches) > 1 else batches[0]
    if member._keys is not None and member._reader.rows.with_index:
        return dict(zip((*member._keys, INDEX), batches, strict=True))
    return tuple(batches) if member._keys is None else dict(zip(member._keys, batches, strict=True))


def _by_source(variables: Sequence[tuple[Any, ...]], batches: Iterator[Any]) -> list[Any]:
    """Put the batches of each ``xarray.Dataset``'s variables into a dict."""
    dicts = [{name: next(batches) for name in names} for names in variables]
    return [*(own.get(None, own) for own in dicts), *batches]


def transformed(member: Member, batches: list[Any], size: int) -> Any:
    """Pad the sources' rows, and apply ``batch_transform``. Columns may still be `Ragged`."""
    if rng.current_seeds.get() is None:  # our loader counts rows when it hands them out
        member._reader.counters.count_batch(size)
    batch = structured(member, member._padding.apply(batches))
    if (function := member.batch_transform) is None:
        return batch
    batch = _batches.with_objects(batch)
    given = list(_batches.columns(batch))
    options = {"rng": rng.generator_for(member, rng.FOR_BATCH, size)} if takes_rng(function) else {}
    with timed(member._reader):
        batch = function(batch, **options)
    return _batches.owned(_checked(batch, size), given)


def as_rows(member: Member, batch: Any) -> list[Any]:
    """Split a batch into rows, and apply ``transform``."""
    rows = _rows.split(_batches.with_objects(batch))
    if member.batch_transform is None:  # after which the columns could be any others
        member._padding.mark(rows)
    if (function := member.transform) is None:
        return rows
    with timed(member._reader):
        if takes_rng(function):
            return [function(row, rng=rng.generator_for(member, rng.FOR_ROW, 1)) for row in rows]
        return [function(row) for row in rows]


@contextlib.contextmanager
def timed(reader: DatasetReader) -> Iterator[None]:
    began = time.perf_counter()
    yield
    seconds = time.perf_counter() - began
    in_our_loader = rng.current_seeds.get() is not None  # which times what it is held up by
    reader.counters.add(transform_seconds=seconds, held_up_seconds=0 if in_our_loader else seconds)


def count_if_slow(reader: DatasetReader, read: Read, *, by_row: bool) -> None:
    if by_row or not read.was_ahead:
        reader.counters.add(slow_batches=1, not_read_ahead=not read.was_ahead)


def collated(member: Member, batch: Any) -> Any:
    """Return what ``default_collate`` would give for `as_rows`, in one step where possible."""
    return (
        collate_batch(batch) if member.transform is None else collate_rows(as_rows(member, batch))
    )


class NestedBatch:
    """One batch of a dataset that may be a ``Subset`` or ``ConcatDataset`` of others."""

    def __init__(
        self, nested: Nested, indices: np.ndarray, flat: np.ndarray, batches: Batches
    ) -> None:
        """``flat`` is ``nested.flatten(indices)``, and ``batches`` has the Dask datasets' rows."""
        self._nested, self._indices, self._batches = nested, indices, batches
        # Each member, with the places of its rows in the batch and their indices in the member.
        self._ours: list[tuple[Any, np.ndarray, np.ndarray]] = []
        self._others: list[tuple[Any, np.ndarray, np.ndarray]] = []
        for number, places, own in _indexing.split(nested.starts, flat):
            kind = self._ours if number < len(nested.group.readers) else self._others
            kind.append((nested.members[number], places, own))

        self._by_row = False
        if nested.is_staged(flat):  # the outer batch has given them their numbers and places
            return
        if nested.with_index:
            self._renumber()
        if seeds := rng.current_seeds.get():
            seeds.places.update((id(member), places) for member, places, _ in self._ours)

    def count_if_slow(self, read: Read) -> None:
        if self._ours:
            count_if_slow(self._ours[0][0]._reader, read, by_row=self._by_row)

    def rows(self) -> list[Any]:
        if self._nested.is_transparent:
            return self._rows_of(self._transformed())
        dataset, indices = self._nested.dataset, self._indices
        rows = []
        if self._has_a_row_in_two_forms():
            for place in range(len(indices)):
                with self.staged(only=place):
                    rows += _ask(dataset, indices[place : place + 1])
        else:
            with self.staged():
                rows = _ask(dataset, indices)
        return _rows.with_ours_first(rows)

    @contextlib.contextmanager
    def staged(self, only: int | None = None) -> Iterator[None]:
        """Let the datasets' own methods be called, which then find the rows already here."""
        self._by_row = True
        with contextlib.ExitStack() as stack:
            for (member, places, own), batches in zip(self._ours, self._padded(), strict=True):
                if only is not None:
                    picks = np.flatnonzero(places == only)
                    own, batches = own[picks], [_batches.take(one, picks) for one in batches]
                stack.enter_context(member._reader.staged(own, batches))
            yield

    def collated(self) -> Any:
        """Return what ``default_collate`` would give for `rows`, in one step where possible."""
        return self._combined(collate_batch, collate_rows)

    def stacked(self) -> Any:
        """Return `rows` as one batch, as indexing a dataset gives it."""
        return self._combined(_batches.with_objects, _batches.stack)

    def _renumber(self) -> None:
        """Replace the members' own row numbers by those of a concatenation around them."""
        numbers, self._batches = self._nested.numbers(self._indices), dict(self._batches)
        for member, places, _ in self._ours:
            if member._reader.rows.with_index:
                *columns, own = self._batches[member._reader]
                outer = numbers[places]
                self._batches[member._reader] = [*columns, np.where(outer < 0, own, outer)]

    def _has_a_row_in_two_forms(self) -> bool:
        """Tell whether a row is here twice and differs, as its number does in ``a + a``.

        Staging would keep only one of the two.
        """
        for member, _, own in self._ours:
            if member._reader.rows.takes_rng and len(np.unique(own)) < len(own):
                return True
            if member._reader.rows.with_index:
                numbers = self._batches[member._reader][-1]
                if len(set(zip(own.tolist(), numbers.tolist(), strict=True))) > len(np.unique(own)):
                    return True
        return False

    def _combined(self, from_batch: Callable[[Any], Any], from_rows: Callable[[Any], Any]) -> Any:
        if not self._nested.is_transparent:
            return from_rows(self.rows())
        batches = self._transformed()
        by_batch = not self._others and all(one.transform is None for one, _, _ in self._ours)
        if by_batch and (joined := self._joined(batches)) is not None:
            return from_batch(joined)
        return from_rows(self._rows_of(batches))

    def as_stored(self) -> Any:
        """Return the Dask datasets' rows as one batch, or ``None`` if they differ in form."""
        return self._joined(
            [structured(one, self._batches[one._reader]) for one, _, _ in self._ours]
        )

    def _joined(self, batches: list[Any]) -> Any:
        if len(batches) == 1:
            return batches[0]
        if not (batches and _are_alike(batches)):
            return None
        where = _indexing.inverse(np.concatenate([places for _, places, _ in self._ours]))
        return _batches.take(_batches.join(batches), where)

    def _transformed(self) -> list[Any]:
        ours = zip(self._ours, self._padded(), strict=True)
        return [transformed(one, batches, len(own)) for (one, _, own), batches in ours]

    def _padded(self) -> list[list[Any]]:
        return pad_together(
            [(one._padding, self._batches[one._reader]) for one, _, _ in self._ours]
        )

    def _rows_of(self, batches: list[Any]) -> list[Any]:
        self._by_row = True
        ours = zip(self._ours, batches, strict=True)
        parts = [(places, as_rows(member, batch)) for (member, places, _), batch in ours]
        parts += [(places, get_items(member, own)) for member, places, own in self._others]
        return _rows.with_ours_first(_interleaved(parts))


def _ask(dataset: Any, indices: np.ndarray) -> list[Any]:
    """Read through the wrappers' own methods, with one call for each member of a concatenation."""
    if not (isinstance(dataset, ConcatDataset) and is_transparent(dataset)):
        return get_items(dataset, indices)
    parts = _indexing.split([0, *dataset.cumulative_sizes], indices)
    return _interleaved([(places, _ask(dataset.datasets[n], own)) for n, places, own in parts])


def get_items(dataset: Any, indices: Any) -> list[Any]:
    """Read rows as torch's loader does."""
    indices = indices.tolist() if isinstance(indices, np.ndarray) else indices
    if read := getattr(dataset, "__getitems__", None):
        return read(indices)
    return [dataset[index] for index in indices]


def _interleaved(parts: list[tuple[np.ndarray, list[Any]]]) -> list[Any]:
    rows: list[Any] = [None] * sum(len(places) for places, _ in parts)
    for places, own in parts:
        for place, row in zip(places.tolist(), own, strict=True):
            rows[place] = row
    return rows


def _are_alike(batches: list[Any]) -> bool:
    """Tell whether batches have one structure, of arrays that differ only in length."""
    if not {type(one) for batch in batches for one in _batches.columns(batch)} <= _JOINABLE:
        return False
    forms = [_batches.apply(lambda one: [one.dtype, one.shape[1:]], batch) for batch in batches]
    return all(form == forms[0] for form in forms)


def _checked(batch: Any, size: int) -> Any:
    if isinstance(batch, list):
        batch = tuple(batch)
    for column in list(_batches.columns(batch)) or [batch]:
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
