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

import numpy as np

from dask_torch_data._order.hashing import Permutations, derive_key, hash64, shuffled
from dask_torch_data._order.layouts import FEWEST_BLOCKS, Layout
from dask_torch_data._order.modes import Mode, Order

_TICKS_PER_POOL = 32
_ROUNDS = 4  # few, since every row goes through two permutations
_LARGEST_TABLE = 2**18  # cells of ticks by blocks, in one look-up


class Blocks(Mode):
    """The block order. The blocks begun and not finished total at most ``pool_bytes``."""

    name = "block"
    pool_bytes: int

    def __init__(self, layout: Layout, pool_bytes: int) -> None:
        self.layout, self.pool_bytes = layout, pool_bytes
        self.sizes, self.nbytes = layout.sizes, layout.nbytes
        if pool_bytes < layout.least_pool:
            raise ValueError(
                f"The pool must hold {FEWEST_BLOCKS} chunks to mix their rows, but "
                f"pool_bytes={pool_bytes} and the largest chunk takes {self.nbytes.max()} bytes. "
                f"Pass pool_bytes={layout.least_pool} or more, or store the data in smaller chunks."
            )
        super().__init__(layout.size, pool_bytes=pool_bytes, layout=layout.digest())

    def order(self, seed: int, epoch: int) -> Order:
        if not self.size:
            return lambda positions: positions
        return _Timetable(self, seed, epoch).rows_at


def _visits(nbytes: np.ndarray, pool_bytes: int, key: np.uint64) -> np.ndarray:
    """Return the blocks in a random order in which every pool's worth samples all of the data.

    Neighbouring blocks are often alike, as in data sorted by label or time. So they are cut into as
    many strata as the pool holds blocks, and each stratum gives its blocks at even intervals.
    """
    count = len(nbytes)
    strata = min(count * pool_bytes // max(int(nbytes.sum()), 1), count)
    blocks = shuffled(count, key)
    if not 1 < strata < count:
        return blocks
    stratum = (blocks + blocks[0]) % count * strata // count
    by_stratum = stratum.argsort(kind="stable")
    stratum, sizes = stratum[by_stratum], np.bincount(stratum)
    nth = np.arange(count) - (sizes.cumsum() - sizes)[stratum]
    # Phases a golden ratio apart spread the strata of any shorter stretch evenly too.
    phase = (stratum * 40503 + int(key) % 65536) % 65536
    time = (nth * 65536 + phase) * 1024 // sizes[stratum]
    return blocks[by_stratum][time.argsort(kind="stable")]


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


def _cells_of(slots: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return ``ends.searchsorted(slots, "right")``, several times faster.

    The cell of every ``2**shift``-th slot is listed. Only slots in another cell are searched for.
    """
    shift = (int(ends[-1]) // (4 * len(slots))).bit_length()
    listed = np.arange(len(ends)).repeat(np.diff(-(-ends >> shift), prepend=0))
    cells = listed.take(slots >> shift)
    missed = np.flatnonzero(slots >= ends.take(cells))
    cells[missed] = ends.searchsorted(slots[missed], side="right")
    return cells


class _Timetable:
    """One epoch of the block order. Its arrays list the blocks in the order they are visited."""

    def __init__(self, blocks: Blocks, seed: int, epoch: int) -> None:
        visit = _visits(blocks.nbytes, blocks.pool_bytes, derive_key("block visit", seed, epoch))
        self._layout = blocks.layout
        self._sizes = blocks.sizes[visit]
        self._first_row = (np.cumsum(blocks.sizes) - blocks.sizes)[visit]
        self._enter, self._leave = _stays(blocks.nbytes[visit], blocks.pool_bytes)
        self._stay = self._leave - self._enter
        # Rounding starts at a random phase, or all blocks of few rows would give them at once.
        phases = hash64(visit, derive_key("block phase", seed, epoch))
        self._phase = (phases % self._stay.astype(np.uint64)).astype(np.int64)
        row_keys = hash64(visit, derive_key("block rows", seed, epoch))
        self._within_block = Permutations(self._sizes, row_keys, _ROUNDS)
        tick_sizes = self._tick_sizes()
        self._tick_starts = np.concatenate([[0], np.cumsum(tick_sizes)])
        tick_keys = hash64(np.arange(len(tick_sizes)), derive_key("block tick", seed, epoch))
        self._within_tick = Permutations(tick_sizes, tick_keys, _ROUNDS)

    def rows_at(self, positions: np.ndarray) -> np.ndarray:
        first, last = self._tick_starts.searchsorted(positions[[0, -1]], side="right") - 1
        ticks = np.arange(first, last + 1)
        starts = self._tick_starts[ticks]
        oldest = self._leave.searchsorted(ticks, side="right")
        width = int((self._enter.searchsorted(ticks, side="right") - oldest).max())
        if first < last and len(ticks) * width > _LARGEST_TABLE:
            halves = np.split(positions, [positions.searchsorted(starts[len(starts) // 2])])
            return np.concatenate([self.rows_at(half) for half in halves])

        # A table with a line for each tick, and a cell for each block that may be in the pool.
        blocks = np.minimum(oldest, len(self._sizes) - width)[:, None] + np.arange(width)
        given = self._given(blocks, ticks[:, None] + 1)
        cell_ends = np.cumsum(given - self._given(blocks, ticks[:, None]))

        # Shuffle within the tick, find the cell, then shuffle within that cell's block.
        tick = ticks
        if first < last:
            tick = ticks.repeat(np.diff(positions.searchsorted(starts), append=len(positions)))
        start = self._tick_starts.take(tick)
        slot = self._within_tick.look_up(positions - start, tick)
        slot += start - starts[0]
        cell = _cells_of(slot, cell_ends)
        block = blocks.take(cell)
        slot += (given.ravel() - cell_ends).take(cell)
        found = self._within_block.look_up(slot, block)
        found += self._first_row.take(block)
        return self._layout.rows_at(found)

    def _given(self, block: slice | np.ndarray, tick: np.ndarray) -> np.ndarray:
        """Return how many rows each block has given before a tick."""
        stay = self._stay[block]
        elapsed = np.minimum(np.maximum(tick - self._enter[block], 0), stay)
        return (elapsed * self._sizes[block] + self._phase[block]) // stay

    def _tick_sizes(self) -> np.ndarray:
        longest = int(self._stay.max())
        sizes = np.zeros(self._enter[-1] + longest, dtype=np.int64)
        before = np.zeros_like(self._sizes)
        for elapsed in range(longest):
            tick = self._enter + elapsed
            after = self._given(slice(None), tick + 1)
            np.add.at(sizes, tick, after - before)
            before = after
        return sizes
