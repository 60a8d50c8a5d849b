"""Shuffled blocks, with rows mixed across a sliding pool.

The epoch is cut into ticks. Blocks enter in a shuffled order, at a steady pace in bytes, and stay
for as long as the pool's size allows. In every tick of its stay a block gives an equal share of
its shuffled rows, and the rows of one tick are shuffled together::

    tick      0 1 2 3 4 5 6 7 8
    block 5   # # #
    block 0   # # # # #
    block 3   # # # # # # #
    block 1       # # # # # # #
    block 4           # # # # #
    block 2               # # #

How many rows a block has given by any tick is a formula, so any position is looked up directly.
"""

from __future__ import annotations

from bisect import bisect_right

import numpy as np

from dask_torch_data._order.hashing import derive_key, digest, hash64, permute, shuffled
from dask_torch_data._order.modes import Mode, Order

_FEWEST_BLOCKS = 4
_TICKS_PER_POOL = 32
_LARGEST_TABLE = 2**18  # cells of ticks by blocks, in one look-up


class Blocks(Mode):
    """The block order.

    Parameters
    ----------
    sizes, nbytes : array of int
        Each block's number of rows, and the bytes that it keeps in the pool.
    rows : array of int, or None
        The row numbers grouped by block, unless the blocks are consecutive ranges from row 0.
    pool_bytes : int
        The most that the blocks begun and not finished may total.
    """

    name = "block"

    def __init__(
        self, sizes: np.ndarray, nbytes: np.ndarray, rows: np.ndarray | None, pool_bytes: int
    ) -> None:
        self.sizes = np.asarray(sizes, dtype=np.int64)
        self.nbytes = np.maximum(np.asarray(nbytes, dtype=np.int64), 1)
        self.rows = None if rows is None else np.asarray(rows, dtype=np.int64)
        self.pool_bytes = pool_bytes
        largest = int(self.nbytes.max(initial=0))
        needed = min(_FEWEST_BLOCKS * largest, int(self.nbytes.sum()))
        if pool_bytes < needed:
            raise ValueError(
                f"The pool must hold {_FEWEST_BLOCKS} chunks to mix their rows, but "
                f"pool_bytes={pool_bytes} and the largest chunk takes {largest} bytes. "
                f"Pass pool_bytes={needed} or more, or store the data in smaller chunks."
            )
        layout = [self.sizes, self.nbytes] + ([] if self.rows is None else [self.rows])
        super().__init__(int(self.sizes.sum()), pool_bytes=pool_bytes, layout=digest(*layout))

    def order(self, seed: int, epoch: int) -> Order:
        return _Timetable(self, seed, epoch).rows_at


def _stays(nbytes: np.ndarray, pool_bytes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each block's first tick and the tick after its last. Both ascend."""
    ticks, ends = _TICKS_PER_POOL, np.cumsum(nbytes)
    if int(nbytes.sum()) <= pool_bytes:
        return np.zeros_like(nbytes), np.full_like(nbytes, ticks)
    # Lay the blocks end to end, and slide a window of pool_bytes over them. A block stays
    # while it is wholly inside.
    enter = -(-ends * ticks // pool_bytes) - ticks
    leave = (ends - nbytes) * ticks // pool_bytes + 1
    # The window overhangs each end by only a quarter, so the first and last rows mix well too.
    first, last = -(ticks // 4), enter[-1] + ticks // 4 + 1
    return np.maximum(enter, first) - first, np.minimum(leave, last) - first


class _Timetable:
    """One epoch of the block order. Its arrays list the blocks in the order they are visited."""

    def __init__(self, blocks: Blocks, seed: int, epoch: int) -> None:
        visit = shuffled(len(blocks.sizes), derive_key("block visit", seed, epoch))
        self._rows = blocks.rows
        self._sizes = blocks.sizes[visit]
        self._first_row = (np.cumsum(blocks.sizes) - blocks.sizes)[visit]
        self._rows_before = np.concatenate([[0], np.cumsum(self._sizes)])
        self._enter, self._leave = _stays(blocks.nbytes[visit], blocks.pool_bytes)
        self._stay = self._leave - self._enter
        # Rounding starts at a random phase, or all blocks of few rows would give them at once.
        phases = hash64(visit, derive_key("block phase", seed, epoch))
        self._phase = (phases % self._stay.astype(np.uint64)).astype(np.int64)
        self._row_keys = hash64(visit, derive_key("block rows", seed, epoch))
        self._tick_key = derive_key("block tick", seed, epoch)

    def rows_at(self, positions: np.ndarray) -> np.ndarray:
        first, last = self._tick_at(positions[0]), self._tick_at(positions[-1])
        ticks = np.arange(first, last + 1)
        oldest, beyond = self._pool(ticks)
        width = int((beyond - oldest).max())
        if first < last and len(ticks) * width > _LARGEST_TABLE:
            cut = positions.searchsorted(self._start_of((first + last + 1) // 2))
            return np.concatenate([self.rows_at(part) for part in np.split(positions, [cut])])

        # A table with a line for each tick, and a cell for each block that may be in the pool.
        blocks = np.minimum(oldest, len(self._sizes) - width)[:, None] + np.arange(width)
        given = self._given(blocks, ticks[:, None])
        counts = self._given(blocks, ticks[:, None] + 1) - given
        cell_ends = self._start_of(first) + np.cumsum(counts)
        tick_sizes, tick_ends = counts.sum(axis=1), cell_ends[width - 1 :: width]

        # Shuffle within the tick, find the cell, then shuffle within that cell's block.
        tick = tick_ends.searchsorted(positions, side="right")
        start, keys = (tick_ends - tick_sizes)[tick], hash64(ticks, self._tick_key)[tick]
        slot = start + permute(positions - start, tick_sizes[tick], keys)
        cell = cell_ends.searchsorted(slot, side="right")
        block = blocks.ravel()[cell]
        nth = slot + ((given + counts).ravel() - cell_ends)[cell]
        found = self._first_row[block] + permute(nth, self._sizes[block], self._row_keys[block])
        return found if self._rows is None else self._rows[found]

    def _pool(self, tick: int | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the range of blocks that are in the pool during a tick."""
        tick = np.asarray(tick)
        return self._leave.searchsorted(tick, "right"), self._enter.searchsorted(tick, "right")

    def _given(self, block: slice | np.ndarray, tick: int | np.ndarray) -> np.ndarray:
        """Return how many rows each block has given before a tick."""
        stay = self._stay[block]
        elapsed = np.minimum(np.maximum(tick - self._enter[block], 0), stay)
        return (elapsed * self._sizes[block] + self._phase[block]) // stay

    def _start_of(self, tick: int) -> int:
        oldest, beyond = self._pool(tick)
        return int(self._rows_before[oldest] + self._given(slice(oldest, beyond), tick).sum())

    def _tick_at(self, position: int) -> int:
        # The position comes during the stay of the block that would hold it if nothing mixed.
        block = self._rows_before.searchsorted(position, side="right") - 1
        stay = range(self._enter[block], self._leave[block])
        return stay[bisect_right(stay, position, key=self._start_of) - 1]
