"""One read: it finds the prefetcher that has its rows, and fetches them itself if none has."""

from __future__ import annotations

import itertools
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from dask_torch_data import _batches
from dask_torch_data._pipeline import rng, running
from dask_torch_data._pipeline.group import Batches, ReaderGroup, seeds_at
from dask_torch_data._pipeline.index_buffer import IndexBuffer, open_buffers
from dask_torch_data._pipeline.prefetcher import Claim, Prefetcher
from dask_torch_data._pipeline.reader import DatasetReader
from dask_torch_data._pipeline.rereading import warn_if_rereading
from dask_torch_data._pipeline.sequential import SequentialBuffer, range_through

# Ready batches should stay in the processor's cache, and be too few to set off garbage collection.
_READY_BYTES, _READY_BATCHES = 1 << 21, 64
_RANDOM_BATCHES = 4  # with no sampler, after which the user is warned

Found = tuple[Prefetcher, list[Claim]]


class Read:
    """Some rows of a group of datasets. Making this claims them, so make reads in their order.

    Parameters
    ----------
    seeds : RowSeeds, optional
        The randomness of `map_rows` in a batch of a `DaskDataLoader`.
    places : array of int, optional
        Where the rows are in that batch, if it has others too.

    Attributes
    ----------
    was_ahead : bool
        Whether the rows were asked for before this read.
    """

    def __init__(
        self,
        group: ReaderGroup,
        indices: np.ndarray,
        seeds: rng.RowSeeds | None = None,
        places: np.ndarray | None = None,
    ) -> None:
        self._group, self.indices, self._places = group, indices, places
        self._seeds = (seeds or rng.unplanned_seeds(len(indices))) if group.takes_rng else None
        self._found: Found | None = None
        self.was_ahead = True

    def __len__(self) -> int:
        return len(self.indices)

    @classmethod
    def of(
        cls,
        group: ReaderGroup,
        indices: np.ndarray,
        seeds: rng.RowSeeds | None = None,
        *,
        by_loader: bool = False,
    ) -> Read:
        """Claim rows by valid indices. A loader's reads are followed even with no sampler."""
        read = cls(group, indices, seeds)
        if len(indices) and not group.holds_all(indices):
            if read._seeds and read._seeds.is_binding and not seeds:  # which nobody could guess
                read.was_ahead = False
                return read
            read._found = read._claim() or read._seek(by_loader)
            read.was_ahead = bool(read._found)
        return read

    @classmethod
    def expected(cls, group: ReaderGroup, index_bytes: bytes) -> Read | None:
        """Claim one dataset's rows if a prefetcher has them next, so that they need no checking."""
        for prefetcher in () if group.takes_rng else _only_for(group.readers[0]):
            if claims := prefetcher.claim(index_bytes):
                read = cls(group, np.frombuffer(index_bytes, np.int64))
                read._found = prefetcher, claims
                return read
        return None

    def result(self, cancelled: threading.Event | None = None) -> Batches:
        """Wait for the rows, once. A background thread passes the event that stops it."""
        batches = (self._found and self._take(*self._found, cancelled)) or self._fetch(cancelled)
        if self._group.has_functions:
            return {reader: reader.rows.stacked(own) for reader, own in batches.items()}
        return batches

    def _fetch(self, cancelled: threading.Event | None) -> Batches:
        in_batch = range(len(self)) if self._places is None else self._places
        seeds = self._seeds.at(in_batch) if self._seeds else None
        parts = self._group.split(self.indices) if self._group.readers else []
        return {
            reader: reader.read_now(own, cancelled, seeds_at(seeds, places))
            for reader, places, own in parts
        }

    def _claim(self) -> Found | None:
        for prefetcher in self._group.readers[0].prefetchers.copy().values():
            indices = self._indices_for(prefetcher)
            if indices is not None and (claims := prefetcher.claim(indices.tobytes(), self._seeds)):
                return prefetcher, claims
        return None

    def _seek(self, by_loader: bool) -> Found | None:
        first = self._group.readers[0]
        if in_worker := get_worker_info() is not None:
            for reader in self._group.readers:
                reader.counters.report_to_parent()
        running.stop_ended(first)
        buffers = open_buffers(first.id, of_parent=in_worker)
        found, is_known = self._seek_in(buffers)
        if by_loader and not is_known:
            found, _ = self._seek_in(self._without_a_sampler(warn=not buffers))
        return found

    def _seek_in(self, buffers: list[IndexBuffer]) -> tuple[Found | None, bool]:
        """Also tell whether any buffer has these indices, even if it has not fetched them."""
        is_known = False
        for prefetcher in filter(None, map(running.prefetcher_for, buffers)):
            indices = self._indices_for(prefetcher)
            if claims := None if indices is None else prefetcher.seek(indices, self._seeds):
                return (prefetcher, claims), True
            is_known |= claims is not None
        return None, is_known

    def _without_a_sampler(self, *, warn: bool) -> list[IndexBuffer]:
        group, first = self._group, self._group.readers[0]
        if rows := range_through(self.indices, len(group)):
            warn_if_rereading(group.readers)
            ids = [reader.id for reader in group.readers]
            return [SequentialBuffer(rows, ids, group.limits(rows.step, None))]
        first.random_batches += warn
        worker = get_worker_info()
        may_warn = warn and first.random_batches == _RANDOM_BATCHES and not (worker and worker.id)
        if may_warn and first.counters.is_first_warning():
            warnings.warn(
                "This loader reads a DaskDataset in a random order that is not known in advance, "
                "so each batch waits for a fetch of its own. Use DaskDataLoader(dataset, "
                "shuffle=True), or pass the loader sampler=DaskDistributedSampler(dataset), or "
                "wrap its sampler as PrefetchSampler(sampler, dataset).",
                stacklevel=2,
            )
        return []

    def _indices_for(self, prefetcher: Any) -> np.ndarray | None:
        """Return the indices as the prefetcher counts them, if it can have them."""
        ours, theirs = self._group.readers, prefetcher.reader
        if len(ours) == 1:  # torch's ConcatDataset reads from one member at a time
            return self.indices + start if (start := theirs.start_of[ours[0]]) else self.indices
        return self.indices if theirs.readers == ours else None

    def _take(
        self, prefetcher: Prefetcher, claims: list[Claim], cancelled: threading.Event | None
    ) -> Batches | None:
        """Wait for claimed rows, and return them unless a fetch has failed."""
        wait = self._group.readers[0].wait
        try:
            fetched = [wait(claim.fetch.future, cancelled) for claim in claims]
            if not all(fetched):
                return None
            parts = [rows.cut(*claim[1:]) for rows, claim in zip(fetched, claims, strict=True)]
        finally:
            prefetcher.advance(claims)
        if len(parts) == 1:
            return parts[0]
        joined = {}
        for reader in dict.fromkeys(itertools.chain(*parts)):
            own = [part[reader] for part in parts if reader in part]
            joined[reader] = list(map(_batches.join, zip(*own, strict=True)))
        return joined


def take_ready(reader: DatasetReader, index_bytes: bytes) -> Any:
    """Return the batch with these indices if `make_ready` has prepared it."""
    for prefetcher in reader.prefetchers.copy().values():
        if len(prefetcher.reader.readers) == 1 and (batch := prefetcher.take_ready(index_bytes)):
            return batch
    return None


def make_ready(
    reader: DatasetReader, size: int, collate: Callable[[list[Any], int], Iterable[Any]]
) -> None:
    """Collate the next small batches together, which takes less time than one by one."""

    def make(rows: Any, start: int, stop: int, count: int) -> Iterable[Any]:
        return collate(rows.cut(start, stop)[reader], count)

    most = min(int(_READY_BYTES / reader.rows.row_bytes) // max(size, 1), _READY_BATCHES)
    for prefetcher in () if reader.rows.mapped else _only_for(reader):  # results may differ in form
        prefetcher.make_ready(size, most, make)


def _only_for(reader: DatasetReader) -> list[Prefetcher]:
    return [one for one in reader.prefetchers.copy().values() if len(one.reader.readers) == 1]
