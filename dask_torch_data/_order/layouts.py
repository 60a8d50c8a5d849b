"""Which rows each block of a block order has, also through subsets and concatenations."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Sequence

import numpy as np

from dask_torch_data import _indexing
from dask_torch_data._order.hashing import digest

FEWEST_BLOCKS = 4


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
