"""Fetches rows of the datasets under one sampler as if they were one dataset."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dask_torch_data import _config, _indexing
from dask_torch_data._pipeline.index_buffer import MOST_LOOKAHEAD, Limits
from dask_torch_data._pipeline.reader import DatasetReader
from dask_torch_data._pipeline.reservation import Chunk
from dask_torch_data._sources import blocks
from dask_torch_data._sources.source import Fetched

# The rows of one read, by the dataset that they belong to, with one batch for each of its sources.
Batches = dict[DatasetReader, list[Any]]

_MOST_ROWS = 1 << 18  # to be ahead by; beyond that, larger fetches save little
_LEAST_LOOKAHEAD = 1 << 14
_LARGEST_POOL = 1 << 60  # limits are shared with loader workers as 64-bit integers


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
        self.has_functions = any(reader.rows.mapped for reader in readers)
        self.takes_rng = any(reader.rows.takes_rng for reader in readers)
        nbytes = sum(len(reader.rows) * reader.rows.row_bytes for reader in readers)
        self.row_bytes = nbytes / len(self) if len(self) else 1.0

    def __len__(self) -> int:
        return self.starts[-1]

    def limits(
        self, ranks: int, pool_bytes: int | None, loaded_per_row: float | None = None
    ) -> Limits:
        """Return how far ahead a sampler of these datasets may be read."""
        read_ahead = _config.nbytes("read-ahead")
        pool_bytes = min(pool_bytes or min(one.pool_bytes for one in self.readers), _LARGEST_POOL)
        if self.on_demand:  # enough for half a pool of chunks to be on their way
            widest = max(blocks.pool_bytes_per_row(reader.rows) for reader in self.readers)
            rows = int(pool_bytes / 2 / (loaded_per_row or widest) / ranks)
            rows = min(max(rows, 2), MOST_LOOKAHEAD)
        else:
            rows = max(2 * min(int(read_ahead / self.row_bytes), _MOST_ROWS), _LEAST_LOOKAHEAD)
        return Limits(
            min(rows, max(2 * len(self), _LEAST_LOOKAHEAD)), read_ahead, pool_bytes, ranks
        )

    def holds_all(self, indices: np.ndarray) -> bool:
        """Tell whether the datasets have these rows already, from ``prefetch`` for example."""
        return any(reader.holds_rows for reader in self.readers) and all(
            reader.has_all(own) for reader, _, own in self.split(indices)
        )

    def sizes(self, indices: np.ndarray) -> np.ndarray | float:
        if len(self.readers) == 1:
            return self.readers[0].rows.sizes(indices)
        sizes = np.empty(len(indices))
        for reader, places, own in self.split(indices):
            sizes[places] = reader.rows.sizes(own)
        return sizes

    def fetch_ahead(
        self,
        indices: np.ndarray,
        pool_bytes: int,
        cancelled: threading.Event,
        seeds: np.ndarray | None,
    ) -> Rows | None:
        parts = {}
        for reader, places, own in self.split(indices):
            if not (
                fetched := reader.fetch_ahead(own, pool_bytes, cancelled, seeds_at(seeds, places))
            ):
                return None
            parts[reader] = places, fetched
        return Rows(parts)

    def chunks(self, indices: np.ndarray, pool_bytes: int) -> list[Chunk]:
        chunks = []
        for reader, _, own in self.split(indices % len(self)):
            if pool := reader.rows.on_demand:
                small = blocks.small_sources(reader.rows, pool_bytes)
                for number in reader.rows.chunks(own).tolist():
                    is_kept = any(number in source.chunks for source in small)
                    chunks.append(Chunk(reader, number, int(pool.nbytes[number]), is_kept))
        return chunks

    def split(self, indices: np.ndarray) -> Iterable[tuple[DatasetReader, Any, np.ndarray]]:
        """Return each dataset that has any of the rows, with their places and its own indices."""
        if len(self.readers) == 1:
            return [(self.readers[0], None, indices)]
        parts = _indexing.split(self.starts, indices)
        return [(self.readers[number], places, own) for number, places, own in parts]


def seeds_at(seeds: np.ndarray | None, places: np.ndarray | None) -> np.ndarray | None:
    """Return the seeds of one dataset's rows, given their places as `ReaderGroup.split` does."""
    return seeds if seeds is None or places is None else seeds[places]
