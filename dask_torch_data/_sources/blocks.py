"""Groups a reader's rows into blocks that come from the same chunks, for the block order."""

from __future__ import annotations

import functools

import numpy as np
from dask.utils import format_bytes

from dask_torch_data._order.layouts import FEWEST_BLOCKS, Layout
from dask_torch_data._sources.row_reader import RowReader
from dask_torch_data._sources.source import Source
from dask_torch_data._sources.tiles import Tiles
from dask_torch_data._sources.windowed import Windowed
from dask_torch_data._stores.memory import MemoryBackend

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
