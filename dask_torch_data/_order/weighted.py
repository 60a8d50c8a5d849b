"""Draws with replacement, in proportion to weights."""

from __future__ import annotations

import numpy as np

from dask_torch_data._order.blocks import Blocks
from dask_torch_data._order.hashing import below, derive_key, digest, hash64
from dask_torch_data._order.modes import Mode, Order


class Weighted(Mode):
    """Each position is an independent draw of a ticket, and a row owns a run of tickets."""

    name = "weighted"

    def __init__(self, weights: np.ndarray, size: int) -> None:
        tickets = _tickets(weights)
        self._ends = np.cumsum(tickets, out=tickets)
        super().__init__(size, {"epoch_size": size, "weights": digest(self._ends)})

    def order(self, seed: int, epoch: int) -> Order:
        key, ends = derive_key("weighted", seed, epoch), self._ends
        return lambda positions: _owners(ends, below(hash64(positions, key), int(ends[-1])))


class WeightedBlocks(Mode):
    """Weighted draws from a pool of blocks.

    Consecutive blocks form strata of similar weight, as many as the pool holds blocks. A stratum
    has one block in the pool at a time, in a shuffled order, for a part of the epoch in proportion
    to the block's weight. A position draws a stratum by weight, and then a row of its current
    block. So over the epoch, each row is expected as often as with independent draws.
    """

    name = "weighted-block"

    def __init__(self, weights: np.ndarray, blocks: Blocks, size: int) -> None:
        self._layout, self.pool_bytes = blocks.layout, blocks.pool_bytes
        tickets = _tickets(weights)[self._layout.rows_at(np.arange(blocks.size))]
        self._ends = np.cumsum(tickets, out=tickets)
        block_ends = self._ends[blocks.sizes.cumsum() - 1]
        weight = np.diff(block_ends, prepend=0)
        self._first_ticket, self._weight = (block_ends - weight)[weight > 0], weight[weight > 0]
        nbytes = blocks.nbytes[weight > 0]
        self._all_fit = int(nbytes.sum()) <= blocks.pool_bytes
        self._most_strata = blocks.pool_bytes // int(nbytes.max())
        chance = np.minimum(self._weight / self._ends[-1] * size, 1)  # of being loaded, at most
        self.loaded_per_row = float((nbytes * chance).sum()) / size
        super().__init__(size, {"epoch_size": size, "weights": digest(self._ends), **blocks.facts})

    def order(self, seed: int, epoch: int) -> Order:
        def bits(purpose: str, values: np.ndarray) -> np.ndarray:
            return hash64(values, derive_key(f"weighted block {purpose}", seed, epoch))

        total, strata = int(self._ends[-1]), np.arange(len(self._weight))
        shuffle = bits("visit", strata)
        if not self._all_fit:
            # Strata of one weight would all change their blocks at the same moment.
            width, cuts = total // self._most_strata, np.arange(1, self._most_strata)
            cuts = cuts * width - width // 4 + below(bits("cut", cuts), width // 2)
            strata = cuts.searchsorted(self._first_ticket + self._weight // 2)
        visit = np.lexsort([shuffle, strata])
        visit_ends = self._weight[visit].cumsum()
        borders = np.append(self._first_ticket[np.diff(strata, prepend=-1) > 0], total)
        # Time runs through the epoch from 0 to 2**64.
        step = np.uint64((2**64 - 1) // self.size)
        phase = derive_key("weighted block phase", seed, epoch) % step

        def draw(positions: np.ndarray) -> np.ndarray:
            stratum = borders.searchsorted(below(bits("stratum", positions), total), "right") - 1
            start, stop = borders[stratum], borders[stratum + 1]
            now = start + below(positions.astype(np.uint64) * step + phase, stop - start)
            block = visit[visit_ends.searchsorted(now, "right")]
            tickets = self._first_ticket[block] + below(bits("row", positions), self._weight[block])
            return self._layout.rows_at(_owners(self._ends, tickets))

        return draw


def _owners(ends: np.ndarray, tickets: np.ndarray) -> np.ndarray:
    ascending = np.argsort(tickets)  # a search for sorted values stays in the cache
    rows = np.empty_like(tickets)
    rows[ascending] = ends.searchsorted(tickets[ascending], side="right")
    return rows


def checked_weights(values: np.ndarray, name: str, item: str) -> np.ndarray:
    """Return the weights of rows, or the proportions of members, as floats."""
    if values.dtype.kind not in "biuf":
        raise TypeError(
            f"{name}s must be real numbers, but their dtype is {values.dtype}. "
            "Convert them to floats."
        )
    values = np.ma.filled(values.astype(np.float64, copy=False), np.nan)
    valid = np.isfinite(values) & (values >= 0)
    if not valid.all():
        first = int(valid.argmin())
        raise ValueError(
            f"{name}s must be finite and not negative, but {item} {first} has {values[first]}. "
            f"Give 0 to a {item} that should never be drawn."
        )
    if not values.any():
        raise ValueError(
            f"At least one {name} must be positive, but all {name}s are zero. "
            f"Give a positive {name} to the {item}s that should be drawn."
        )
    return values


def _tickets(weights: np.ndarray) -> np.ndarray:
    """Turn weights into integers in the same proportions, whose sum is just under 2**62.

    A floating-point sum depends on how it is vectorised. Scaling by a power of two is exact.
    """
    weights = checked_weights(weights, "weight", "row")

    def scaled(exponent: int) -> np.ndarray:
        values = np.ldexp(weights, exponent)
        return np.ceil(values, out=values).astype(np.int64)

    safe = 62 - len(weights).bit_length() - int(np.frexp(weights.max())[1])
    return scaled(safe + 62 - int(scaled(safe).sum()).bit_length())
