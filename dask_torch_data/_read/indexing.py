"""Indexing, and the batches of torch's loader, for a dataset and for a concatenation alike."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from torch.utils.data import Dataset

from dask_torch_data import _indexing
from dask_torch_data._compat import torch
from dask_torch_data._errors import blame
from dask_torch_data._order.steps import Steps, as_rows
from dask_torch_data._read import batch
from dask_torch_data._read.collate import Collated
from dask_torch_data._read.follower import follow
from dask_torch_data._read.handover import pack
from dask_torch_data._read.reader import listed, selection_of
from dask_torch_data._read.rows import Rows, current_seeds, seeds_of, unplanned_key
from dask_torch_data._read.view import (
    FetchedRows,
    View,
    describe,
    is_plain,
    number,
    plain,
    reader_of,
)
from dask_torch_data._shipped import batching


class Indexed(Dataset[Any]):
    """A dataset that is read through a `View` of itself."""

    @plain
    def __getitem__(self, index: Any) -> Any:
        form = batch.ONE_ROW if _indexing.is_single(index) else batch.STACKED
        return _read(self._view(), index, form)

    @plain
    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Return a list of rows, fetched together."""
        fetcher = torch.fetcher_that_collates()
        if fetcher and (ready := self._ready(indices)):
            return ready
        view, given = self._view(), list(indices) if type(indices) is tuple else indices
        if not is_plain(self, ["__getitem__"]):
            rows = as_rows([given], view.length) if reader_of(self) else None
            if rows is None:  # its indices are not our rows
                return [self[index] for index in given]
            return _read(view, rows, batch.ROWS, lambda part: [self[i] for i in given[part]])
        if not fetcher:
            return _read(view, given, batch.ROWS)
        collated = _read(view, given, batch.COLLATED)
        if torch.returns_to_the_parent(fetcher):
            return [Collated([pack(collated)])]
        if view.members[0] is self and batch.can_make_several(view) and not view.has_functions:
            for follower in view.readers[0].followers.copy().values():
                follower.make_ready(len(indices), functools.partial(_collated, view))
        return [Collated([collated])]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        raise NotImplementedError

    def _view(self) -> View:
        return View(self, inside=True)

    def _ready(self, indices: Sequence[int]) -> Any:
        """Return the batch if a follower has collated it already."""
        return None


def fetch_now(view: View, step: Steps, flat: np.ndarray) -> Rows:
    seeds = seeds_of([step]) if view.takes_rng else None
    return Rows.of(view.fetch(flat, seeds), 0, len(flat), "fetch")


def _read(view: View, index: Any, form: batch.Form, ask: batch.Ask | None = None) -> Any:
    for reader in view.readers[:1]:
        reader.check_open()
    length = view.length if view.members[0] is view.dataset else len(view.dataset)
    if type(index) is int and 0 <= index < length:  # as for each row of a subclass's batch
        indices = np.array([index])
    else:
        indices = listed(selection_of(index, length), view.row_bytes)
    if not len(indices):
        return _no_rows(view, indices, form)
    flat = view.flatten(indices)
    try:
        return batch.make_batch(view, indices, flat, _rows(view, indices, flat, form), form, ask)
    except Exception as error:
        blame(error)  # this read may be inside a transform, whose row is then not at fault
        number(error, view, indices, flat)
        describe(error, view)
        raise


def _rows(view: View, indices: np.ndarray, flat: np.ndarray, form: batch.Form) -> Rows:
    parts = view.by_reader(flat)
    if not (rows := Rows.staged(parts)):
        key = unplanned_key(len(indices)) if view.takes_rng else 0
        is_cached = all(reader.cache and reader.cache.has_all(own) for reader, _, own in parts)
        if not (is_cached or current_seeds.get()):  # our loader would have told it
            rows = follow(view, view.ours(flat), form.is_for_a_loader)
        rows = rows or fetch_now(view, Steps.of_size(len(indices), indices, 0, key), flat)
        rows.origin = "ahead" if is_cached else rows.origin
        for reader, _, own in parts:
            reader.counters.count_batch(len(own))
    return rows


def _no_rows(view: View, indices: np.ndarray, form: batch.Form) -> Any:
    if form is not batch.STACKED:
        return []
    if not (view.readers and view.is_plain):
        return batching.take(view.dataset[:1], indices)
    fetched: FetchedRows = {view.readers[0]: (None, view.readers[0].fetch(indices))}
    return batch.make_batch(view, indices, indices, Rows.of(fetched, 0, 0, "fetch"), form)


def _collated(view: View, flat: np.ndarray, rows: Rows) -> Iterable[Any] | None:
    steps = Steps.of_size(flat.shape[1], flat.ravel())
    batches = batch.make_several(view, steps, steps.indices, rows)
    return batches and zip(map(Collated, zip(batches)))
