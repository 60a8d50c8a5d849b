"""One rank's part of a global order."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from dask_torch_data._order.modes import Order


@dataclass(frozen=True)
class Shard:
    """Every ``ranks``-th position of an order of ``size``, from ``start + rank`` on.

    ``tail`` says what becomes of a last round too short for every rank: it is filled from the
    order's beginning, dropped, or kept as it is.
    """

    size: int
    start: int
    rank: int
    ranks: int
    tail: Literal["pad", "drop", "keep"]

    @property
    def total(self) -> int:
        """The number of indices over all ranks."""
        left = self.size - self.start
        return (
            left + {"pad": -left % self.ranks, "drop": -(left % self.ranks), "keep": 0}[self.tail]
        )

    def __len__(self) -> int:
        return len(range(self.rank, self.total, self.ranks))

    def take(self, order: Order, first: int, count: int) -> np.ndarray:
        """Return up to ``count`` of this rank's indices, after skipping ``first`` of them."""
        steps = np.arange(first, min(first + count, len(self)), dtype=np.int64)
        if not steps.size:
            return steps
        positions = steps * self.ranks + (self.start + self.rank)
        if positions[-1] < self.size:
            return order(positions)
        padding = order(positions[-1:] % self.size)
        return np.concatenate([order(positions[:-1]), padding]) if len(steps) > 1 else padding

    def position_after(self, count: int) -> int:
        """Return the global position once every rank has taken ``count`` indices."""
        taken = count * self.ranks
        return self.size if taken >= self.total else self.start + taken
