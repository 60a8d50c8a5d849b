"""Tells the Dask datasets under a sampler which of their rows will be read."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from dask_torch_data import _concat
from dask_torch_data._dataset import DaskDataset
from dask_torch_data._pipeline.reader import Reader
from dask_torch_data._sampling.wrappers import indices_of, readers_of
from dask_torch_data._sources import blocks

# An epoch that may never come is fetched up to this fraction of the run of epochs before it.
_WARM_SHARE = 32

_warned: weakref.WeakSet[Any] = weakref.WeakSet()


class _Branch(NamedTuple):
    """A dataset's readers, and a function that gives each one's share of some indices."""

    readers: list[Reader]
    deal: Callable[[np.ndarray], list[np.ndarray]]


def _branch(dataset: Any) -> _Branch:
    if isinstance(dataset, DaskDataset):
        reader = dataset._reader
        if len(dataset) == len(reader.rows):
            return _Branch([reader], lambda indices: [indices])
    elif isinstance(dataset, Subset):
        readers, deal = _branch(dataset.dataset)
        if readers:
            chosen = indices_of(dataset)
            return _Branch(readers, lambda indices: deal(chosen.take(indices, mode="wrap")))
    elif isinstance(dataset, ConcatDataset):
        members = list(map(_branch, dataset.datasets))

        def deal_out(indices: np.ndarray) -> list[np.ndarray]:
            shares = zip(members, _concat.split(dataset, indices % len(dataset)), strict=True)
            return [part for member, (_, own) in shares for part in member.deal(own)]

        return _Branch([reader for member in members for reader in member.readers], deal_out)
    return _Branch([], lambda indices: [])


def prepare(dataset: Any, *, pool_bytes: int | None = None) -> None:
    """Get a dataset ready for a sampler. This must come before its loader workers start."""
    for reader in readers_of(dataset):
        if pool_bytes is not None:
            blocks.check_pool_fits(reader.store, pool_bytes)
            reader.ahead.pool_bytes = pool_bytes
        reader.ahead.prepare()


def warn_if_rereading(dataset: Any) -> None:
    for reader in readers_of(dataset):
        if reader.store.pool and reader not in _warned:
            _warned.add(reader)
            warnings.warn(
                "This order takes rows from all chunks at once, but the data is persist=False, so "
                "chunks that do not fit in the pool are re-read from storage many times in each "
                "epoch. Pass shuffle='block' to the sampler, or persist the data.",
                stacklevel=4,
            )


class Feed:
    """One iteration of a sampler, which tells the datasets under it what will be read.

    Attributes
    ----------
    lookahead : int
        How many indices to announce before they are handed out. With 0, none is wanted.
    """

    def __init__(self, dataset: Any, *, ranks: int = 1) -> None:
        self._readers, self._deal = _branch(dataset) if len(dataset) else _branch(None)
        evenly = not _has_concat(dataset)
        self._tapes = [reader.ahead.begin(ranks, dealt_evenly=evenly) for reader in self._readers]
        self.lookahead = min((tape.lookahead for tape in self._tapes), default=0)
        self._announced = self._batch = 0  # the first includes the epochs that led up to this one
        self._over = False

    def announce(self, indices: np.ndarray) -> None:
        if not self._over:
            self._announced += len(indices)
            for tape, own in zip(self._tapes, self._deal(indices), strict=True):
                tape.write(own)

    def finish(self) -> None:
        """Say that every index has been handed out."""
        self._end(abandoned=False)

    def close(self) -> None:
        """Say that the rest will not be read. This is safe in a finalizer."""
        self._end(abandoned=True)

    @property
    def wants_next_epoch(self) -> bool:
        """Whether this process is reading these indices, from chunks that stay in memory."""
        if len(self._readers) != 1 or self._readers[0].store.pool:
            return False
        self._batch = self._readers[0].ahead.batch_size(self._tapes[0])
        return 0 < self._batch <= self._announced // _WARM_SHARE

    def warm(self, previous: Feed) -> None:
        """Start on the first rows, in the belief that they will be read as ``previous`` was."""
        reader, rows = self._readers[0], previous._announced // _WARM_SHARE
        self._announced += previous._announced
        reader.ahead.warm_up(self._tapes[0], previous._batch, rows, reader)

    def _end(self, *, abandoned: bool) -> None:
        if not self._over:
            self._over = True
            for reader, tape in zip(self._readers, self._tapes, strict=True):
                reader.ahead.end(tape, abandoned=abandoned)


def _has_concat(dataset: Any) -> bool:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return isinstance(dataset, ConcatDataset)
