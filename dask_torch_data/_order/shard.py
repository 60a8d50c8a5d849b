"""One rank's part of a global order."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from dask_torch_data._order.modes import Order
from dask_torch_data._order.steps import Batching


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

    def positions(self, first: int, count: int) -> np.ndarray:
        """Return up to ``count`` of this rank's positions, after skipping ``first`` of them."""
        steps = np.arange(first, min(first + count, len(self)), dtype=np.int64)
        return steps * self.ranks + (self.start + self.rank)

    def take(self, order: Order, first: int, count: int) -> np.ndarray:
        """Return the indices at those positions."""
        if not len(positions := self.positions(first, count)):
            return positions
        if positions[-1] < self.size:
            return order(positions)
        padding = order(positions[-1:] % self.size)
        return np.concatenate([order(positions[:-1]), padding]) if len(positions) > 1 else padding

    def batches(self, batching: Batching) -> list[tuple[int, int]]:
        """Return how many of this rank's batches have each size, in their order."""
        size = batching.size or 1
        whole, short = divmod(len(self), size)
        if not self._has_an_extra_round(batching):
            runs = [(whole, size), (int(short and not batching.drop_last), short)]
        elif batching.drop_last:
            runs = [(self.total // self.ranks // size, size)]
        elif size == 1 or self.total < self.ranks:
            raise ValueError(
                f"Each row should come once, and each rank make as many steps as the others, but "
                f"{self.total:,} rows cannot be dealt so to {self.ranks} ranks in batches of "
                f"{size}. Pass pad=True to repeat the first rows, or pad=False if the ranks do not "
                "communicate inside the loop."
            )
        elif short:
            runs = [(whole, size), (1, 1)]
        else:  # its last batch is split so that the last round has the last rows of the order
            runs = [(whole - 1, size), (1, size - 1), (1, 1)]
        return [run for run in runs if run[0]]

    def position_after(self, count: int, batching: Batching) -> int:
        """Return the global position once every rank has taken its first ``count`` indices."""
        if batching.is_even and count and count == len(self):
            return self.size
        if self._has_an_extra_round(batching) and not batching.drop_last and count == len(self) - 1:
            return self.size - self.ranks
        taken = count * self.ranks
        return self.size if taken >= self.total else self.start + taken

    def _has_an_extra_round(self, batching: Batching) -> bool:
        """Tell whether one row more gives some ranks one batch more, which is not to be."""
        fewest, longer = divmod(self.total, self.ranks)
        is_one_more = (fewest + batching.drop_last) % (batching.size or 1) == 0
        return batching.is_even and longer > 0 and is_one_more
