"""Shuffled blocks, with rows mixed across a sliding pool, and which rows each block has.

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

import copy
import functools
import itertools
from collections.abc import Sequence

import numpy as np

from dask_torch_data import _indexing
from dask_torch_data._order.hashing import Permutations, derive_key, digest, hash64, shuffled
from dask_torch_data._order.modes import Mode, Order

FEWEST_BLOCKS = 4

_TICKS_PER_POOL = 32
_ROUNDS = 4  # few, since every row goes through two permutations
_LARGEST_TABLE = 2**18  # cells of ticks by blocks, in one look-up


class Layout:
    """Blocks that are consecutive ranges of rows, or that list their rows.

    A row's *place* is where it stands when the rows are listed block by block.

    Parameters
    ----------
    sizes, nbytes : array of int
        Each block's number of rows, and the bytes that it keeps in the pool.
    rows : array of int, optional
        The row at each place, unless that is the place's own number.
    """

    def __init__(
        self, sizes: np.ndarray, nbytes: np.ndarray, rows: np.ndarray | None = None
    ) -> None:
        self.sizes = np.asarray(sizes, np.int64)
        self.nbytes = np.maximum(np.asarray(nbytes, np.int64), 1)
        self.borders = np.append(0, self.sizes.cumsum())
        self.size = int(self.borders[-1])
        self.rows = rows

    @property
    def least_pool(self) -> int:
        """The smallest pool that mixes these blocks."""
        return min(FEWEST_BLOCKS * int(self.nbytes.max(initial=0)), int(self.nbytes.sum()))

    def digest(self) -> str:
        return digest(self.sizes, self.nbytes, *self._details())

    def rows_at(self, places: np.ndarray) -> np.ndarray:
        return places if self.rows is None else self.rows.take(places)

    def blocks_of(self, rows: np.ndarray) -> np.ndarray:
        places = rows if self.rows is None else self.rows.argsort()[rows]
        return self.borders.searchsorted(places, "right") - 1

    def select(self, chosen: _indexing.Selection) -> Layout:
        """Return the layout of a subset."""
        is_ranges = type(self) is Layout and self.rows is None
        if is_ranges and isinstance(chosen, range) and chosen.step > 0:
            borders = (-((chosen.start - self.borders) // chosen.step)).clip(0, len(chosen))
            return Layout(np.diff(borders), self.nbytes)
        blocks = self.blocks_of(_indexing.as_array(chosen))
        sizes = np.bincount(blocks, minlength=len(self.sizes))
        return Layout(sizes, self.nbytes, blocks.argsort(kind="stable"))

    def without_empty_blocks(self) -> Layout:
        """Return the layout for an order. Places stay as they are, but take no subset of this."""
        used = copy.copy(self)
        used.sizes, used.nbytes = self.sizes[self.sizes > 0], self.nbytes[self.sizes > 0]
        return used

    def _details(self) -> list[np.ndarray]:
        """Return what decides the rows, apart from the sizes."""
        return [] if self.rows is None else [self.rows]


class Grid(Layout):
    """Boxes in a grid of rows that are numbered in C order. No row is listed.

    ``cuts`` has the boxes' borders along each axis. Only the rows in ``part`` are used.
    """

    def __init__(self, cuts: list[np.ndarray], nbytes: np.ndarray, part: range) -> None:
        self._cuts, self._part = cuts, part
        self._shape = [int(own[-1]) for own in cuts]
        self._boxes = [len(own) - 1 for own in cuts]
        self._skipped = self._rows_before(part.start)
        super().__init__(self._rows_before(part.stop) - self._skipped, nbytes)

    def rows_at(self, places: np.ndarray) -> np.ndarray:
        blocks = self.borders.searchsorted(places, "right") - 1
        rest, point = places - self.borders[blocks] + self._skipped[blocks], []
        for cuts, box in zip(
            self._cuts[::-1], np.unravel_index(blocks, self._boxes)[::-1], strict=True
        ):
            rest, offset = np.divmod(rest, cuts[box + 1] - cuts[box])
            point.append(cuts[box] + offset)
        return np.ravel_multi_index(point[::-1], self._shape) - self._part.start

    def blocks_of(self, rows: np.ndarray) -> np.ndarray:
        point = zip(self._cuts, np.unravel_index(rows + self._part.start, self._shape), strict=True)
        boxes = [cuts.searchsorted(own, "right") - 1 for cuts, own in point]
        return np.ravel_multi_index(boxes, self._boxes)

    def select(self, chosen: _indexing.Selection) -> Layout:
        if isinstance(chosen, range) and chosen.step == 1:
            return Grid(self._cuts, self.nbytes, self._part[chosen.start : chosen.stop])
        return super().select(chosen)

    def _rows_before(self, row: int) -> np.ndarray:
        """Return how many of each box's rows have a lower number than ``row``."""
        before, sizes = np.zeros(1, np.int64), np.ones(1, np.int64)
        for axis, cuts in reversed(list(enumerate(self._cuts))):
            row, at = divmod(row, self._shape[axis]) if axis else (0, row)
            is_inside = (cuts[:-1] <= at) & (at < cuts[1:])
            before = outer([np.diff(cuts.clip(0, at)), sizes]) + outer([is_inside, before])
            sizes = outer([np.diff(cuts), sizes])
        return before

    def _details(self) -> list[np.ndarray]:
        return [*self._cuts, np.array([self._part.start, self._part.stop])]


class _Joined(Layout):
    def __init__(self, members: Sequence[Layout], sizes: np.ndarray, nbytes: np.ndarray) -> None:
        super().__init__(sizes, nbytes)
        self._members = members
        self._starts = [0, *itertools.accumulate(member.size for member in members)]

    def rows_at(self, places: np.ndarray) -> np.ndarray:
        rows = np.empty_like(places)
        for number, where, own in _indexing.split(self._starts, places):
            rows[where] = self._members[number].rows_at(own) + self._starts[number]
        return rows

    def blocks_of(self, rows: np.ndarray) -> np.ndarray:
        firsts = [0, *itertools.accumulate(len(member.sizes) for member in self._members)]
        blocks = np.empty_like(rows)
        for number, where, own in _indexing.split(self._starts, rows):
            blocks[where] = self._members[number].blocks_of(own) + firsts[number]
        return blocks

    def _details(self) -> list[np.ndarray]:
        return [array for member in self._members for array in member._details()]


def join(members: Sequence[Layout]) -> Layout:
    """Return the layout of a concatenation."""
    sizes = np.concatenate([member.sizes for member in members])
    nbytes = np.concatenate([member.nbytes for member in members])
    if all(type(member) is Layout and member.rows is None for member in members):
        return Layout(sizes, nbytes)
    return _Joined(members, sizes, nbytes)


def outer(vectors: Sequence[np.ndarray]) -> np.ndarray:
    """Return every product of one value from each vector, in C order."""
    return functools.reduce(np.multiply.outer, vectors).ravel()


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
        super().__init__(layout.size, {"pool_bytes": pool_bytes, "layout": layout.digest()})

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
