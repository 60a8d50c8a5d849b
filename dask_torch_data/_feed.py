"""What a sampler needs from a dataset, which may be wrapped in ``Subset`` and ``ConcatDataset``."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import dask
import numpy as np
from torch.utils.data import ConcatDataset, Subset

from dask_torch_data import _concat
from dask_torch_data._dataset import DaskDataset
from dask_torch_data._homes.cluster import OnCluster
from dask_torch_data._reading import blocks, indexing
from dask_torch_data._reading.reader import Reader

_WARM_SHARE = 32  # at most this fraction of an epoch is fetched for one that may never come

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
            chosen = _indices_of(dataset)
            return _Branch(readers, lambda indices: deal(chosen.take(indices, mode="wrap")))
    elif isinstance(dataset, ConcatDataset):
        members = list(map(_branch, dataset.datasets))

        def deal_out(indices: np.ndarray) -> list[np.ndarray]:
            shares = zip(members, _concat.split(dataset, indices % len(dataset)), strict=True)
            return [part for member, (_, own) in shares for part in member.deal(own)]

        return _Branch([reader for member in members for reader in member.readers], deal_out)
    return _Branch([], lambda indices: [])


def _readers(dataset: Any) -> Iterator[Reader]:
    if isinstance(dataset, DaskDataset):
        yield dataset._reader
    elif isinstance(dataset, Subset | ConcatDataset):
        for member in [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets:
            yield from _readers(member)


_converted: weakref.WeakKeyDictionary[Any, tuple[Any, np.ndarray]] = weakref.WeakKeyDictionary()


def _indices_of(subset: Subset[Any]) -> np.ndarray:
    """Return a subset's indices as an array, converting a list only once."""
    known = _converted.get(subset)
    if known is None or known[0] is not subset.indices:
        known = _converted[subset] = subset.indices, np.asarray(subset.indices, dtype=np.int64)
    return known[1]


def prepare(dataset: Any, *, pool_bytes: int | None = None) -> None:
    """Get a dataset ready for a sampler. This must come before its loader workers start."""
    for reader in _readers(dataset):
        if pool_bytes is not None:
            blocks.check_pool_fits(reader.store, pool_bytes)
            reader.ahead.pool_bytes = pool_bytes
        reader.ahead.prepare()


def warn_if_rereading(dataset: Any) -> None:
    for reader in _readers(dataset):
        if reader.store.pool and reader not in _warned:
            _warned.add(reader)
            warnings.warn(
                "This order takes rows from all chunks at once, but the data is persist=False, so "
                "chunks that do not fit in the pool are re-read from storage many times in each "
                "epoch. Pass shuffle='block' to the sampler, or persist the data.",
                stacklevel=4,
            )


def block_layout(dataset: Any, pool_bytes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return each block's length and bytes, and the indices by block unless they are in order."""
    borders, nbytes, rows = _blocks(dataset, pool_bytes)
    sizes = np.diff(borders)
    return sizes[sizes > 0], nbytes[sizes > 0], rows


def _blocks(dataset: Any, pool_bytes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    if isinstance(dataset, DaskDataset) and len(dataset) == len(dataset._reader.rows):
        return _select(
            *blocks.layout(dataset._reader.store, pool_bytes), None, dataset._reader.rows
        )
    if isinstance(dataset, Subset) and len(dataset):
        chosen = _indices_of(dataset) % len(dataset.dataset)  # type: ignore[arg-type]
        return _select(*_blocks(dataset.dataset, pool_bytes), chosen)
    if not isinstance(dataset, ConcatDataset):
        return np.array([0, len(dataset)]), np.array([1]), None
    starts = [0, *dataset.cumulative_sizes[:-1]]
    borders, nbytes, rows = zip(
        *(_blocks(one, pool_bytes) for one in dataset.datasets), strict=True
    )
    joined = np.concatenate([[0], *(own[1:] + at for own, at in zip(borders, starts, strict=True))])
    if all(own is None for own in rows):
        return joined, np.concatenate(nbytes), None
    listed = [
        start + (np.arange(ends[-1]) if own is None else own)
        for start, ends, own in zip(starts, borders, rows, strict=True)
    ]
    return joined, np.concatenate(nbytes), np.concatenate(listed)


def _select(
    borders: np.ndarray, nbytes: np.ndarray, rows: np.ndarray | None, chosen: indexing.Selection
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return the blocks of a selection of a dataset's rows."""
    if rows is None and isinstance(chosen, range) and chosen.step > 0:
        return (-((chosen.start - borders) // chosen.step)).clip(0, len(chosen)), nbytes, None
    places = (
        indexing.as_array(chosen) if rows is None else rows.argsort()[indexing.as_array(chosen)]
    )
    block = borders.searchsorted(places, "right") - 1
    sizes = np.bincount(block, minlength=len(nbytes))
    return np.append(0, sizes.cumsum()), nbytes, block.argsort(kind="stable")


def load_vector(source: Any, dataset: Any) -> np.ndarray:
    """Return all values of an array, a Dask collection, or a name on the dataset's cluster."""
    if not isinstance(source, str) and not dask.is_dask_collection(source):
        return source.numpy(force=True) if hasattr(source, "is_cuda") else np.asanyarray(source)
    homes = (home for reader in _readers(dataset) for home in reader.store.homes)
    address = next((home.endpoint.address for home in homes if isinstance(home, OnCluster)), None)
    with DaskDataset(source, client=address, persist=True) as values:
        return np.asarray(values[:][0])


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
        self._announced = self._batch = 0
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
