"""Finds the chunk that a position along one axis falls in."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

_CELLS_PER_CHUNK = 16


class Axis:
    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = np.array(sizes, np.int64)
        self.stops = self.sizes.cumsum()
        self.starts = self.stops - self.sizes
        self.length = int(self.stops[-1])
        even = len(set(sizes[:-1])) < 2 and 0 < sizes[-1] <= sizes[0]
        self._even = int(sizes[0]) if even else 0

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each position's chunk, and its offset there."""
        if self._even:
            chunks = positions // self._even
            return chunks, positions - chunks * self._even
        # Searching is slow for positions in random order, so only those near a border are sought.
        shift, first_of_cell = self._cells
        chunks = first_of_cell.take(positions >> shift)
        late = (positions >= self.stops.take(chunks)).nonzero()[0]
        chunks[late] = self.stops.searchsorted(positions[late], "right")
        return chunks, positions - self.starts.take(chunks)

    def __reduce__(self) -> tuple[Any, ...]:
        return Axis, (self.sizes.tolist(),)

    @functools.cached_property
    def _cells(self) -> tuple[int, np.ndarray]:
        shift = (self.length // (_CELLS_PER_CHUNK * len(self.sizes))).bit_length()
        return shift, self.stops.searchsorted(np.arange(0, self.length, 1 << shift), "right")
