"""Reads a batch from one dataset or from several, through the prefetcher that has its rows."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from dask_torch_data import _batches, _config, _indexing
from dask_torch_data._pipeline.index_buffer import MOST_LOOKAHEAD, IndexBuffer, Limits, open_buffers
from dask_torch_data._pipeline.prefetcher import Claim, Prefetcher
from dask_torch_data._pipeline.reader import DatasetReader, readers_by_id
from dask_torch_data._pipeline.reservation import Chunk
from dask_torch_data._sources import blocks
from dask_torch_data._sources.source import Fetched

# The rows of one read, by the dataset that they belong to, with one batch for each of its sources.
Batches = dict[DatasetReader, list[Any]]

# More rows than the first fall out of the processor's cache, but each chunk should give several.
_FEW_ROWS, _MOST_ROWS, _ROWS_PER_CHUNK = 1 << 17, 1 << 18, 1 << 8
_LEAST_LOOKAHEAD = 1 << 14
# Ready batches should stay in that cache, and be too few objects to set off garbage collection.
_READY_BYTES, _READY_BATCHES = 1 << 21, 64


class Rows:
    """What one fetch gave: each dataset's rows, and which dataset has each row of the fetch."""

    def __init__(self, parts: dict[DatasetReader, tuple[Any, list[Fetched]]]) -> None:
        self._parts = parts  # each with the rows' places, or None if there is one dataset
        self.nbytes = sum(one.nbytes for _, fetched in parts.values() for one in fetched)

    def cut(self, start: int, stop: int) -> Batches:
        """Hand over consecutive rows. Each row may be handed over only once."""
        batches = {}
        for reader, (places, fetched) in self._parts.items():
            first, last = (start, stop) if places is None else places.searchsorted([start, stop])
            if first < last:
                batches[reader] = [source.cut(first, last) for source in fetched]
        return batches


class ReaderGroup:
    """The datasets under one sampler, with their rows laid end to end. They share one budget."""

    def __init__(self, readers: Sequence[DatasetReader]) -> None:
        self.readers = list(readers)
        self.starts = [0, *itertools.accumulate(len(reader.rows) for reader in readers)]
        self.start_of = dict(zip(readers, self.starts, strict=False))
        self.on_demand = any(reader.rows.on_demand for reader in readers)
        nbytes = sum(len(reader.rows) * reader.rows.row_bytes for reader in readers)
        self.row_bytes = nbytes / len(self) if len(self) else 1.0

    def __len__(self) -> int:
        return self.starts[-1]

    def limits(
        self, ranks: int, pool_bytes: int | None, loaded_per_row: float | None = None
    ) -> Limits:
        """Return how far ahead a sampler of these datasets may be read."""
        read_ahead = _config.nbytes("read-ahead")
        pool_bytes = pool_bytes or min(reader.pool_bytes for reader in self.readers)
        if self.on_demand:  # enough for half a pool of chunks to be on their way
            widest = max(blocks.pool_bytes_per_row(reader.rows) for reader in self.readers)
            rows = int(pool_bytes / 2 / (loaded_per_row or widest) / ranks)
            rows = min(max(rows, 2), MOST_LOOKAHEAD)
        else:
            chunks = max(len(one.chunks) for reader in self.readers for one in reader.rows.sources)
            most = min(max(_FEW_ROWS, _ROWS_PER_CHUNK * chunks), _MOST_ROWS)
            rows = max(2 * min(int(read_ahead / self.row_bytes), most), _LEAST_LOOKAHEAD)
        return Limits(
            min(rows, max(2 * len(self), _LEAST_LOOKAHEAD)), read_ahead, pool_bytes, ranks
        )

    def request(self, indices: np.ndarray) -> Callable[[], Batches]:
        """Claim the rows, and return a function that waits for them. Claims must come in order."""
        is_here = any(reader.holds_rows for reader in self.readers) and all(
            reader.has_all(own) for reader, _, own in self._split(indices)
        )
        found = self._claim(indices) if len(indices) and not is_here else None
        return lambda: (found and _take(*found, self.readers[0])) or self._read_now(indices)

    def sizes(self, indices: np.ndarray) -> np.ndarray | float:
        if len(self.readers) == 1:
            return self.readers[0].rows.sizes(indices)
        sizes = np.empty(len(indices))
        for reader, places, own in self._split(indices):
            sizes[places] = reader.rows.sizes(own)
        return sizes

    def fetch_ahead(
        self, indices: np.ndarray, pool_bytes: int, cancelled: threading.Event
    ) -> Rows | None:
        parts = {}
        for reader, places, own in self._split(indices):
            if not (fetched := reader.fetch_ahead(own, pool_bytes, cancelled)):
                return None
            parts[reader] = places, fetched
        return Rows(parts)

    def chunks(self, indices: np.ndarray, pool_bytes: int) -> list[Chunk]:
        chunks = []
        for reader, _, own in self._split(indices % len(self)):
            if pool := reader.rows.on_demand:
                small = blocks.small_sources(reader.rows, pool_bytes)
                for number in reader.rows.chunks(own).tolist():
                    is_kept = any(number in source.chunks for source in small)
                    chunks.append(Chunk(pool, number, int(pool.nbytes[number]), is_kept))
        return chunks

    def _split(self, indices: np.ndarray) -> Iterable[tuple[DatasetReader, Any, np.ndarray]]:
        if len(self.readers) == 1:
            return [(self.readers[0], None, indices)]
        parts = _indexing.split(self.starts, indices)
        return [(self.readers[number], places, own) for number, places, own in parts]

    def _read_now(self, indices: np.ndarray) -> Batches:
        return {reader: reader.read_now(own) for reader, _, own in self._split(indices)}

    def _claim(self, indices: np.ndarray) -> tuple[Prefetcher, list[Claim]] | None:
        first = self.readers[0]
        for prefetcher in first.prefetchers.copy().values():
            theirs = self._as_indices_of(prefetcher.reader, indices)
            if theirs is not None and (claims := prefetcher.claim(theirs.tobytes())):
                return prefetcher, claims
        buffers = open_buffers(first.id, of_parent=get_worker_info() is not None)
        for id in first.prefetchers.keys() - {buffer.id for buffer in buffers}:
            if ended := first.prefetchers.get(id):  # a loader worker is not told of that
                ended.stop()
        for prefetcher in filter(None, map(_prefetcher_for, buffers)):
            theirs = self._as_indices_of(prefetcher.reader, indices)
            if theirs is not None and (claims := prefetcher.seek(theirs)):
                return prefetcher, claims
        return None

    def _as_indices_of(self, group: Any, indices: np.ndarray) -> np.ndarray | None:
        if len(self.readers) == 1:  # torch's ConcatDataset reads from one member at a time
            return indices + start if (start := group.start_of[self.readers[0]]) else indices
        return indices if group.readers == self.readers else None


class _RegisteredPrefetcher(Prefetcher):
    """A prefetcher that its datasets know of until it stops."""

    reader: ReaderGroup
    _next: tuple[IndexBuffer, int] | None = None

    def register(self) -> Prefetcher:
        """Return this prefetcher, or the one that another thread has just registered."""
        first, *others = self.reader.readers
        if (known := first.prefetchers.setdefault(self.buffer.id, self)) is self:
            for reader in others:
                reader.prefetchers[self.buffer.id] = self
            self.buffer.on_close = self.stop
        return known

    def advance(self, claims: list[Claim]) -> None:
        super().advance(claims)
        if self.has_arrived:
            self.stop()
            self.buffer.release()
        elif self.cursor.share == 1 and not self.reader.on_demand:
            self.buffer.on_next = self._expect_next
        self._warm_up_next()

    def stop(self) -> None:
        super().stop()
        self.buffer.on_close = self.buffer.on_next = None
        for reader in self.reader.readers:
            reader.prefetchers.pop(self.buffer.id, None)

    def _expect_next(self, buffer: IndexBuffer, rows: int) -> None:
        self._next = buffer, rows
        self._warm_up_next()

    def _warm_up_next(self) -> None:
        """Start on the next epoch once this one leaves half of the budget unused."""
        if (coming := self._next) and self.is_nearly_done:
            (buffer, rows), self._next = coming, None
            if rows >= self.cursor.batch and (prefetcher := _prefetcher_for(buffer)):
                prefetcher.warm_up(self.cursor.batch, rows)


def _prefetcher_for(buffer: IndexBuffer) -> Prefetcher | None:
    readers = [reader for id in buffer.reader_ids if (reader := readers_by_id.get(id))]
    if (
        len(readers) < len(buffer.reader_ids)
        or any(one.closed for one in readers)
        or not buffer.end
    ):
        return None
    if known := readers[0].prefetchers.get(buffer.id):
        return known
    worker = get_worker_info()
    workers = worker.num_workers if worker and not buffer.is_own else 1
    return _RegisteredPrefetcher(buffer, ReaderGroup(readers), workers).register()


def take_expected(reader: DatasetReader, key: bytes) -> list[Any] | None:
    """Return one dataset's rows if ``key`` holds the indices that a prefetcher has next."""
    for prefetcher in _only_for(reader):
        if claims := prefetcher.claim(key):
            return (_take(prefetcher, claims, reader) or _read_again(reader, key))[reader]
    return None


def take_ready(reader: DatasetReader, key: bytes) -> Any:
    """Return the batch with these indices if `make_ready` has prepared it."""
    for prefetcher in _only_for(reader):
        if batch := prefetcher.take_ready(key):
            return batch
    return None


def make_ready(
    reader: DatasetReader, size: int, collate: Callable[[list[Any], int], Iterable[Any]]
) -> None:
    """Collate the next small batches together, which takes less time than one by one."""
    most = min(int(_READY_BYTES / reader.rows.row_bytes) // max(size, 1), _READY_BATCHES)
    for prefetcher in _only_for(reader):
        prefetcher.make_ready(
            size,
            most,
            lambda rows, start, stop, count: collate(rows.cut(start, stop)[reader], count),
        )


def _only_for(reader: DatasetReader) -> list[Prefetcher]:
    return [one for one in reader.prefetchers.copy().values() if len(one.reader.readers) == 1]


def _read_again(reader: DatasetReader, key: bytes) -> Batches:
    return {reader: reader.read_now(np.frombuffer(key, np.int64))}


def _take(prefetcher: Prefetcher, claims: list[Claim], waiter: DatasetReader) -> Batches | None:
    """Wait for claimed rows, and return them unless a fetch has failed."""
    try:
        fetched = [waiter.wait(claim.fetch.future) for claim in claims]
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
