"""Stands in for an index buffer where a loader with no sampler of ours reads rows in order."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from dask_torch_data._pipeline.index_buffer import IndexBuffer, Limits, Positions


class SequentialBuffer(IndexBuffer):
    """The indices of a range. Its step is above 1 under torch's ``DistributedSampler``."""

    def __init__(self, rows: range, reader_ids: list[int], limits: Limits) -> None:
        self.id = rows, tuple(reader_ids)
        self.reader_ids, self.limits = reader_ids, limits
        self.is_own = False  # so each loader worker reads only its own turns
        self._rows = rows

    @property
    def end(self) -> int:
        return len(self._rows)

    def is_exhausted_at(self, position: int) -> bool:
        return position >= len(self._rows)

    def read(self, positions: Positions) -> np.ndarray:
        if isinstance(positions, range):
            positions = np.arange(positions.start, min(positions.stop, self.end))
        return self._rows.start + self._rows.step * positions[positions < self.end]

    def _positions_of(self, index: int) -> Iterable[int]:
        return [self._rows.index(index)] if index in self._rows else []


def range_through(indices: np.ndarray, length: int) -> range | None:
    """Return the range of rows below ``length`` that ``indices`` are a stretch of, if any."""
    step = int(indices[1] - indices[0]) if len(indices) > 1 else 1
    if step < 1 or (np.diff(indices) != step).any():
        return None
    return range(int(indices[0]) % step, length, step)
