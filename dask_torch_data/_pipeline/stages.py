"""The steps from rows as they are stored to what a loader hands out: transforms and collation."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from torch.utils.data import ConcatDataset

from dask_torch_data import _batches, _indexing, _rows
from dask_torch_data._pipeline.collate import collate_batch, collate_rows
from dask_torch_data._pipeline.group import Batches
from dask_torch_data._pipeline.nested import Nested, is_transparent
from dask_torch_data._pipeline.reader import DatasetReader


class Member(Protocol):
    """What the stages use of a ``DaskDataset``."""

    transform: Any
    batch_transform: Any
    _keys: tuple[Any, ...] | None
    _reader: DatasetReader


def structured(member: Member, batches: list[Any]) -> Any:
    """Return the sources' batches as a tuple, or as a dict for a mapping of sources."""
    return tuple(batches) if member._keys is None else dict(zip(member._keys, batches, strict=True))


def transformed(member: Member, batches: list[Any], size: int) -> Any:
    """Count the rows as delivered, and apply ``batch_transform``."""
    member._reader.counters.count_rows(size)
    batch = structured(member, batches)
    if member.batch_transform is None:
        return batch
    given = list(_batches.columns(batch))
    return _batches.owned(_checked(member.batch_transform(batch), size), given)


def as_rows(member: Member, batch: Any) -> list[Any]:
    """Split a batch into rows, and apply ``transform``."""
    rows = _rows.split(batch)
    return rows if member.transform is None else list(map(member.transform, rows))


def collated(member: Member, batch: Any) -> Any:
    """Return what ``default_collate`` would give for `as_rows`, in one step where possible."""
    return (
        collate_batch(batch) if member.transform is None else collate_rows(as_rows(member, batch))
    )


class NestedRead:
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

    def rows(self) -> list[Any]:
        if self._nested.is_transparent:
            return self._rows_of(self._transformed())
        with contextlib.ExitStack() as stack:
            for member, _, own in self._ours:
                stack.enter_context(member._reader.staged(own, self._batches[member._reader]))
            return _rows.with_ours_first(_ask(self._nested.dataset, self._indices))

    def collated(self) -> Any:
        """Return what ``default_collate`` would give for `rows`, in one step where possible."""
        if not self._nested.is_transparent:
            return collate_rows(self.rows())
        batches = self._transformed()
        joined = self._joined(batches)
        return collate_rows(self._rows_of(batches)) if joined is None else collate_batch(joined)

    def stacked(self) -> Any:
        """Return the rows as one batch, as indexing a dataset gives it."""
        if not self._nested.is_transparent:
            return _batches.stack(self.rows())
        batches = self._transformed()
        joined = self._joined(batches)
        return _batches.stack(self._rows_of(batches)) if joined is None else joined

    def _joined(self, batches: list[Any]) -> Any:
        """Return the members' batches as one, or ``None`` if that has to go row by row."""
        if self._others or any(member.transform is not None for member, _, _ in self._ours):
            return None
        if len(batches) == 1:
            return batches[0]
        if not _are_alike(batches):
            return None
        where = _indexing.inverse(np.concatenate([places for _, places, _ in self._ours]))
        return _batches.take(_batches.join(batches), where)

    def _transformed(self) -> list[Any]:
        return [
            transformed(one, self._batches[one._reader], len(own)) for one, _, own in self._ours
        ]

    def _rows_of(self, batches: list[Any]) -> list[Any]:
        ours = zip(self._ours, batches, strict=True)
        parts = [(places, as_rows(member, batch)) for (member, places, _), batch in ours]
        parts += [(places, _get_items(member, own)) for member, places, own in self._others]
        return _rows.with_ours_first(_interleaved(parts))


def _ask(dataset: Any, indices: np.ndarray) -> list[Any]:
    """Read through the wrappers' own methods, with one call for each member of a concatenation."""
    if not (isinstance(dataset, ConcatDataset) and is_transparent(dataset)):
        return _get_items(dataset, indices)
    parts = _indexing.split([0, *dataset.cumulative_sizes], indices)
    return _interleaved([(places, _ask(dataset.datasets[n], own)) for n, places, own in parts])


def _get_items(dataset: Any, indices: np.ndarray) -> list[Any]:
    if read := getattr(dataset, "__getitems__", None):
        return read(indices.tolist())
    return [dataset[index] for index in indices.tolist()]


def _interleaved(parts: list[tuple[np.ndarray, list[Any]]]) -> list[Any]:
    rows: list[Any] = [None] * sum(len(places) for places, _ in parts)
    for places, own in parts:
        for place, row in zip(places.tolist(), own, strict=True):
            rows[place] = row
    return rows


def _are_alike(batches: list[Any]) -> bool:
    """Tell whether batches have one structure, of arrays that differ only in length."""
    if not all(type(one) is np.ndarray for batch in batches for one in _batches.columns(batch)):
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
