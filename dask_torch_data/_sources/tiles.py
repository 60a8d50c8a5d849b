"""Blocks of windows that follow an array's chunks on every axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dask_torch_data._order.layouts import FEWEST_BLOCKS, Grid, outer
from dask_torch_data._sources.source import Source
from dask_torch_data._sources.windowed import ChunkedSlide, Windowed


class Tiles:
    """The sources that have the same grid of windows as the first, and the chunks that they read.

    Attributes
    ----------
    shape : list of int
        The number of windows along each axis that has several. It is empty for other sources.
    """

    def __init__(self, sources: Sequence[Source]) -> None:
        self.shape = _grid_of(sources[0])
        self._others = [one for one in sources if _grid_of(one) != self.shape]
        self._arrays: dict[Any, list[Windowed]] = {}  # several windows may slide over one array
        for source in sources:
            if isinstance(source, Windowed) and source not in self._others:
                steps = (slide.steps for slide in source.slides)
                self._arrays.setdefault((source.chunks, source.order, *steps), []).append(source)

    @property
    def nbytes(self) -> int:
        """The size of all chunks that are read."""
        cuts = [np.array([0, count]) for count in self.shape]
        return int(self._block_bytes(cuts)[0])

    def layout(self, pool_bytes: int) -> Grid:
        """Return blocks of the windows that begin in a box of chunks. This never changes.

        A chunk is loaded for each block whose windows reach into it, so larger boxes load less, and
        smaller ones mix better. These are the smallest that load at most 1.2 times the least
        possible, or else those that load least among all that the pool holds four of.
        """
        first = next(iter(self._arrays.values()))[0]
        choices = [_coarsened(slide.borders()) for slide in _moving(first)]
        totals, largest = self._bytes(choices, np.sum), self._bytes(choices, np.max)
        ranked = np.lexsort([largest, np.maximum(totals, totals.min() * 6 // 5)])
        for choice in [*ranked[FEWEST_BLOCKS * largest[ranked] <= pool_bytes], 0]:
            picks = np.unravel_index(choice, list(map(len, choices)))
            cuts = [own[pick] for own, pick in zip(choices, picks, strict=True)]
            nbytes = self._block_bytes(cuts)
            if FEWEST_BLOCKS * nbytes.max() <= pool_bytes:
                break
        return Grid(cuts, nbytes, range(math.prod(self.shape)))

    def loads_in_order(self, nbytes: int) -> float:
        """Estimate how often a chunk is loaded for rows 0, 1, 2, ... if ``nbytes`` stay loaded."""
        cuts = [[np.array([0, count])] for count in self.shape]
        once, one_step = self._bytes(cuts, np.sum)[0], cuts.copy()
        for axis, count in enumerate(self.shape[:-1]):
            one_step[axis] = [np.array([0, 1])]
            if self._bytes(one_step, np.sum)[0] <= nbytes:  # so the next step finds its chunks
                break
            cuts[axis] = [np.arange(count + 1)]
        return float(self._bytes(cuts, np.sum)[0] / max(once, 1))

    def _bytes(self, choices: list[list[np.ndarray]], reduce: Callable[..., Any]) -> np.ndarray:
        """Reduce the bytes of the blocks' chunks, for every way to choose each axis's cuts."""
        total = np.zeros(1, np.int64)
        for views in self._arrays.values():
            factors, moving = [np.array([views[0].item_bytes])], iter(choices)
            for slides in zip(*(view.slides for view in views), strict=True):
                own = next(moving) if slides[0].steps > 1 else [np.array([0, 1])]
                factors.append(np.hstack([reduce(_covered(slides, cuts)) for cuts in own]))
            total = total + outer(factors)
        return total

    def _block_bytes(self, cuts: list[np.ndarray]) -> np.ndarray:
        firsts, lasts = (
            np.ravel_multi_index(np.ix_(*corners), self.shape).ravel()
            for corners in ([own[:-1] for own in cuts], [own[1:] - 1 for own in cuts])
        )
        others = sum(source.chunk_bytes(firsts, lasts + 1) for source in self._others)
        return self._bytes([[own] for own in cuts], np.asarray) + others


def _grid_of(source: Source) -> list[int]:
    return [slide.steps for slide in _moving(source)]


def _moving(source: Source) -> list[ChunkedSlide]:
    return [one for one in source.slides if one.steps > 1] if isinstance(source, Windowed) else []


def _coarsened(borders: np.ndarray) -> list[np.ndarray]:
    """Return every border, every 2nd, 3rd, 4th, 5th, 6th, 8th, 12th, 16th, ... and both ends."""
    steps = sorted({5, *(odd << power for odd in (1, 3) for power in range(40))})
    steps = steps[: np.searchsorted(steps, len(borders) - 1) + 1]
    return [np.append(borders[:-1:step], borders[-1]) for step in steps]


def _covered(slides: Sequence[ChunkedSlide], cuts: np.ndarray) -> np.ndarray:
    """Return the length of the chunks that any of the slides reads between each two cuts."""
    starts, stops = np.sort(np.hstack([slide.chunks_between(cuts) for slide in slides]), axis=1)
    starts[1:] = np.maximum(starts[1:], stops[:-1])
    return (stops - starts).sum(axis=0)
