"""Groups a reader's rows into blocks that come from the same chunks, for the block order."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from dask.utils import format_bytes

from dask_torch_data._order.blocks import FEWEST_BLOCKS, Grid, Layout, outer
from dask_torch_data._sources.row_reader import RowReader
from dask_torch_data._sources.source import Source
from dask_torch_data._sources.windowed import ChunkedSlide, Windowed
from dask_torch_data._stores.local import MemoryBackend

_MODEST_POOL = 1 << 30
_SMALL = 8  # a source is small if the pool could hold it this many times
# With the chunks on their way in and out, a pool takes up to twice its size, and Dask's workers
# begin to spill at 60% of their memory.
_MOST_OF_MEMORY, _ADVISED_OF_MEMORY = 0.4, 0.2


def default_pool_bytes(reader: RowReader) -> int:
    """Return the pool for reads that no block order governs."""
    memory = reader.on_demand.memory if reader.on_demand else 0
    return min(int(memory * _ADVISED_OF_MEMORY), _MODEST_POOL) or _MODEST_POOL


def pool_fits(reader: RowReader, pool_bytes: int) -> bool:
    pool = reader.on_demand
    return not (pool and 0 < pool.memory * _MOST_OF_MEMORY < min(pool_bytes, pool.nbytes.sum()))


def check_pool_fits(reader: RowReader, pool_bytes: int) -> None:
    if (pool := reader.on_demand) and not pool_fits(reader, pool_bytes):
        advised = int(pool.memory * _ADVISED_OF_MEMORY)
        raise ValueError(
            f"The pool must leave room for the chunks that are loading, but pool_bytes is "
            f"{format_bytes(pool_bytes)} and the memory for chunks is "
            f"{format_bytes(pool.memory)}. Pass pool_bytes={advised}, or add memory."
        )


def pool_bytes_per_row(reader: RowReader) -> float:
    pool = reader.on_demand
    return max(float(pool.nbytes.sum()), 1) / max(reader.source_rows, 1) if pool else 0


def small_sources(reader: RowReader, pool_bytes: int) -> list[Source]:
    """Return the on-demand sources that are so small that blocks do not follow their chunks."""
    followed = _followed(reader, pool_bytes)
    return [
        one for one in reader.sources if one.backend is reader.on_demand and one not in followed
    ]


def layout(reader: RowReader, pool_bytes: int) -> Layout:
    """Return the blocks of the sources' rows. This is part of the block order, so it never changes.

    They are slabs along axis 0, unless those are too large for the pool, or tiles load less.
    """
    whole = slabs(reader, pool_bytes)
    fits = FEWEST_BLOCKS * int(whole.nbytes.max()) <= pool_bytes
    if not (found := tiles(reader, pool_bytes)):
        return whole
    grid = found.layout(pool_bytes)
    if is_forecast(reader):  # whose slabs would not count the chunks of both inputs and targets
        return grid
    return whole if fits and whole.nbytes.sum() <= grid.nbytes.sum() else grid


def loads(reader: RowReader, pool_bytes: int) -> float:
    """Estimate how often the block order loads each on-demand chunk in an epoch."""
    found = tiles(reader, pool_bytes) if reader.on_demand else None
    if not found or found.nbytes <= (1 if is_forecast(reader) else 2) * pool_bytes:
        return 1
    return layout(reader, pool_bytes).nbytes.sum() / found.nbytes


def tolerated_loads(reader: RowReader) -> tuple[float, float]:
    """Return at how many loads of each chunk the default pool grows, and to how few."""
    return (1.3, 1.3) if is_forecast(reader) else (3, 2)


def is_forecast(reader: RowReader) -> bool:
    return any(isinstance(one, Windowed) and one.is_forecast for one in reader.sources)


def tiles(reader: RowReader, pool_bytes: int) -> Tiles | None:
    """Return the grid of the largest source that blocks follow, if that is windows of an array."""
    sources = sorted(_followed(reader, pool_bytes), key=_total_bytes, reverse=True)
    return found if sources and (found := Tiles(sources)).shape else None


def slabs(reader: RowReader, pool_bytes: int) -> Layout:
    """Return blocks that follow the chunks along axis 0."""
    sources = _followed(reader, pool_bytes)
    if not sources or not reader.source_rows:
        return Layout(np.array([reader.source_rows]), np.array([1]))

    def nbytes(borders: np.ndarray) -> np.ndarray:
        by_chunks: dict[range, np.ndarray] = {}  # several windows may slide over one source
        for source in sources:
            own = source.chunk_bytes(borders[:-1], borders[1:])
            by_chunks[source.chunks] = np.maximum(by_chunks.get(source.chunks, 0), own)
        return np.sum(list(by_chunks.values()), axis=0)

    # With common borders no chunk is needed by two blocks, and so none is loaded twice.
    borders = functools.reduce(np.intersect1d, [source.borders() for source in sources])
    if FEWEST_BLOCKS * nbytes(borders).max() > pool_bytes:
        borders = max(sources, key=_total_bytes).borders()
    return Layout(np.diff(borders), nbytes(borders))


def _followed(reader: RowReader, pool_bytes: int) -> list[Source]:
    backend = reader.on_demand or next(
        (backend for backend in reader.backends if _is_chunked(backend)), None
    )
    sources = [source for source in reader.sources if source.backend is backend]
    return [source for source in sources if _total_bytes(source) * _SMALL > pool_bytes]


def _is_chunked(backend: object) -> bool:
    return not isinstance(backend, MemoryBackend) or len(backend.keys) > len(set(backend.labels))


def _total_bytes(source: Source) -> int:
    return int(source.backend.nbytes[source.chunks.start : source.chunks.stop].sum())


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
        self._arrays: dict[Hashable, list[Windowed]] = {}  # the windows over each array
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

    def _bytes(
        self, choices: list[list[np.ndarray]], reduce: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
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
