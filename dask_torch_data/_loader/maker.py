"""Makes a loader's batches from their claims, on any thread or in a loader worker."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import default_collate

from dask_torch_data._order.steps import Steps
from dask_torch_data._read import batch, rng
from dask_torch_data._read.indexing import fetch_now
from dask_torch_data._read.read_ahead import Claim
from dask_torch_data._read.reader import DatasetReader
from dask_torch_data._read.rows import Rows
from dask_torch_data._read.view import View
from dask_torch_data._shipped import batching

Function = Callable[[Any], Any]
Made = tuple[Claim, Iterable[Any]]  # consecutive batches, which may be made only as they are taken
Sizes = list[tuple[DatasetReader, int]]  # how many rows of a batch each Dask dataset gives


class Failure(NamedTuple):
    """Stands in for a batch that could not be made."""

    error: BaseException


def guarded(function: Function, value: Any) -> Any:
    """Pass a `Failure` on, and return one in place of raising."""
    try:
        return value if type(value) is Failure else function(value)
    except Exception as error:
        return Failure(error)


class BatchMaker:
    """Transforms and collates, to what the stock loader would give for the same indices.

    Attributes
    ----------
    collates_alone, is_all_ours : bool
        Whether none of the user's code runs before ``after_collate``, and whether none runs at all.
    holds_up : bool
        Whether the user's code runs on the training thread.
    """

    holds_up = True

    def __init__(
        self, dataset: Any, collate_fn: Function, after_collate: Function | None, is_batched: bool
    ) -> None:
        self.view = view = View(dataset)
        self.arguments = dataset, collate_fn, after_collate, is_batched
        self._collate_fn, self.after_collate, self._is_batched = self.arguments[1:]
        is_default = collate_fn is default_collate and is_batched
        self.collates_alone = is_default and not batch.runs_user_code(view)
        self.is_all_ours = self.collates_alone and after_collate is None
        self._by_runs = is_default and batch.can_make_several(view)
        self._reader = view.readers[0] if view.readers else None  # counts what belongs to no member
        self._form = batch.COLLATED
        if not is_default:
            self._form = batch.Form(None, functools.partial(self._call, collate_fn))

    def collated(self, claim: Claim, rows: Rows | None, *, at_once: bool = False) -> Iterable[Any]:
        """Return the batches, each made when it is asked for unless all are wanted ``at_once``.

        Without ``rows``, each batch fetches its own.
        """
        if self._by_runs and rows and claim.flat is not None:
            with contextlib.suppress(ValueError):  # which is raised again at its own batch
                # Its tensors are made when asked for. Hundreds at once would set off the collector.
                if several := batch.make_several(self.view, claim.steps, claim.flat, rows.copy()):
                    return several
        own = itertools.repeat(None) if rows is None else self._split(claim, rows)
        claims = (claim[number : number + 1] for number in range(len(claim.steps)))
        batches = map(self._one, claims, own)
        return list(batches) if at_once else batches

    def finished(self, batches: Iterable[Any]) -> Iterable[Any]:
        """Apply ``after_collate`` to each batch when it is asked for."""
        if self.after_collate is None:
            return batches
        return map(
            functools.partial(guarded, functools.partial(self._call, self.after_collate)), batches
        )

    def sizes(self, claim: Claim) -> Iterable[Sizes]:
        if claim.flat is None:
            return itertools.repeat([])
        starts, sizes, readers = self.view.starts, claim.steps.sizes, self.view.readers
        if not readers or len(self.view.members) == 1:
            return map(functools.cache(lambda size: [(one, size) for one in readers]), sizes)
        members = np.searchsorted(starts[1:], claim.flat, "right")
        members += (np.arange(len(sizes)) * len(starts)).repeat(sizes)
        counts = np.bincount(members, minlength=len(sizes) * len(starts)).reshape(-1, len(starts))
        return [
            [(reader, size) for reader, size in zip(readers, own, strict=False) if size]
            for own in counts.tolist()
        ]

    def count(self, **amounts: float) -> None:
        if self._reader:
            self._reader.counters.add(**amounts)

    def _split(self, claim: Claim, rows: Rows) -> Iterator[Rows]:
        used = Counter[DatasetReader]()
        for sizes in itertools.islice(self.sizes(claim), len(claim.steps)):
            own = Rows(rows.origin)
            for reader, size in sizes:
                next_rows = itemgetter(slice(used[reader], used[reader] + size))
                own[reader] = [batching.apply(next_rows, source) for source in rows[reader]]
                used[reader] += size
            yield own

    def _one(self, claim: Claim, rows: Rows | None) -> Any:
        parts = [] if claim.flat is None else self.view.split(claim.flat)
        places = {id(part.member): part.places for part in parts}
        with rng.using(rng.BatchSeeds(claim.steps, places, self.holds_up)):
            return guarded(functools.partial(self._made, claim.steps, claim.flat), rows)

    def _made(self, step: Steps, flat: np.ndarray | None, rows: Rows | None) -> Any:
        view, form, ask = self.view, self._form, None
        if step.items:
            ask = functools.partial(self._ask, step.items[0])
            if not self._is_batched:
                form = batch.Form(None, lambda own: self._form.of_rows(own[0]))
            if flat is None:  # only the dataset knows what the sampler meant
                return form.of_rows(batch.call(None, functools.partial(ask, slice(None))))
        assert flat is not None
        rows = fetch_now(view, step, flat) if rows is None else rows
        return batch.make_batch(view, step.indices, flat, rows, form, ask)

    def _ask(self, item: Any, part: slice) -> list[Any]:
        if not self._is_batched:
            return [self.view.dataset[item]]
        return batch.get_items(self.view.dataset, item if part == slice(None) else item[part])

    def _call(self, function: Function, value: Any) -> Any:
        return batch.call(self._reader, lambda: function(value), self.holds_up)
