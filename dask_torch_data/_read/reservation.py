"""Keeps in memory the on-demand chunks that the coming rows need."""

from __future__ import annotations

import itertools
import uuid
from collections import deque

import numpy as np

from dask_torch_data._read.index_buffer import Limits
from dask_torch_data._read.reader import DatasetReader
from dask_torch_data._read.view import View
from dask_torch_data._sources import blocks
from dask_torch_data._stores.base import OnDemandBackend

_STRETCHES = 8  # in which the reservation moves through one lookahead
_RAMP = 4  # a stretch is at most this part of the rows before it


class Reservation:
    """Is told the coming rows, and leases their chunks, which starts their loading."""

    def __init__(self, view: View, limits: Limits, workers: int) -> None:
        self._view, self._pool_bytes = view, limits.pool_bytes
        self.lookahead = max(limits.lookahead // workers, 1)
        self._longest = max(self.lookahead // _STRETCHES, 1)
        # Other ranks and loader workers may be a little behind, and need the chunks just passed.
        self._spare = limits.pool_bytes // 2 if limits.ranks > 1 or workers > 1 else 0
        self._owner = uuid.uuid4().hex
        self._coming: deque[tuple[int, np.ndarray]] = deque()  # where each stretch begins
        self._held: deque[tuple[int, list[tuple[DatasetReader, int]]]] = deque()  # and ends
        self._kept: dict[tuple[DatasetReader, int], None] = {}  # to the end, as labels are
        self._small: dict[DatasetReader, list[range]] = {}  # the chunks that are kept so
        self._readers: list[DatasetReader] = []

    def add(self, first: int, flat: np.ndarray, batch: int) -> None:
        """Stretches begin short, so that the first chunks load in the order they are needed."""
        while len(flat):
            rows = min(max(first // _RAMP, batch), self._longest)
            self._coming.append((first, flat[:rows]))
            first, flat = first + min(rows, len(flat)), flat[rows:]

    def move(self, first: int, rows: float) -> None:
        """Reserve what so many rows from the ``first`` on need."""
        chunks = self._held_chunks()
        leased = len(chunks)
        while self._coming and self._coming[0][0] < first + rows:
            start, flat = self._coming.popleft()
            if start + len(flat) > first:
                # Dask runs earlier leases first, but the chunks of one in an order of its own.
                if len(chunks) > leased and start < _RAMP * self._longest:
                    self._lease(list(chunks))
                    leased = len(chunks)
                self._held.append((start + len(flat), own := self._chunks_of(flat)))
                chunks |= dict.fromkeys(own)
        while self._held and self._held[0][0] <= first:
            self._held.popleft()
        if not self._held:
            return self.close()
        self._lease(list(self._held_chunks()))

    def close(self) -> None:
        self._reserve([], None)

    def _held_chunks(self) -> dict[tuple[DatasetReader, int], None]:
        return dict.fromkeys(itertools.chain(*(chunks for _, chunks in self._held)))

    def _lease(self, chunks: list[tuple[DatasetReader, int]]) -> None:
        # A block order never reaches this limit. An exact shuffle would need every chunk.
        ends = np.cumsum([_pool_of(reader).nbytes[number] for reader, number in chunks])
        fitting = chunks[: ends.searchsorted(2 * self._pool_bytes, "right")]
        self._reserve([*fitting, *self._kept], self._spare)

    def _chunks_of(self, flat: np.ndarray) -> list[tuple[DatasetReader, int]]:
        chunks: list[tuple[DatasetReader, int]] = []
        for reader, _, own in self._view.by_reader(flat):
            if reader.rows.on_demand:
                if reader not in self._small:
                    small = blocks.small_sources(reader.rows, self._pool_bytes)
                    self._small[reader] = [source.chunks for source in small]
                numbers = reader.rows.chunks(own)
                chunks += zip(itertools.repeat(reader), numbers.tolist())
                for kept in self._small[reader]:
                    among = numbers[slice(*numbers.searchsorted([kept.start, kept.stop]))]
                    self._kept |= dict.fromkeys(zip(itertools.repeat(reader), among.tolist()))
        return chunks

    def _reserve(self, chunks: list[tuple[DatasetReader, int]], spare: int | None) -> None:
        numbers: dict[DatasetReader, list[int]] = {reader: [] for reader in self._readers}
        for reader, number in chunks:
            numbers.setdefault(reader, []).append(number)
        self._readers = [reader for reader in numbers if numbers[reader]]
        for reader, own in numbers.items():
            owner, own_spare = f"{self._owner}-{reader.id}", spare and spare // len(numbers)
            _pool_of(reader).reserve(owner, own, own_spare, reader.counters)


def _pool_of(reader: DatasetReader) -> OnDemandBackend:
    assert reader.rows.on_demand
    return reader.rows.on_demand
