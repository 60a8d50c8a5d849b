"""Warns of an order that loads on-demand chunks many times."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterable

from torch.utils.data import get_worker_info

from dask_torch_data._pipeline.reader import DatasetReader
from dask_torch_data._sources import blocks

_MANY_LOADS = 3  # of each chunk in an epoch

_warned: weakref.WeakSet[DatasetReader] = weakref.WeakSet()


def warn_if_rereading(
    readers: Iterable[DatasetReader],
    is_shuffled: bool = False,
    pool_bytes: int | None = None,
    keep_slabs: bool = False,
) -> None:
    """Warn once for each dataset. The last two arguments are those of a block order."""
    for reader in readers:
        if not reader.rows.on_demand or reader in _warned:
            continue
        if pool_bytes:
            problem = _in_blocks(reader, pool_bytes, keep_slabs)
        else:
            problem = _AT_RANDOM if is_shuffled else _in_order(reader)
        if problem:
            _warned.add(reader)
            worker = get_worker_info()
            if not worker or (not worker.id and reader.counters.is_first_warning()):
                warnings.warn(problem, stacklevel=5)


_AT_RANDOM = (
    "This order takes rows from all chunks at once, but the data is persist=False, so chunks that "
    "do not fit in the pool are re-read from storage many times in each epoch. Pass "
    "shuffle='block' to the sampler, or persist the data."
)


def _in_order(reader: DatasetReader) -> str | None:
    tiles = blocks.tiles(reader.rows, reader.pool_bytes)
    if not tiles or (loads := tiles.loads_in_order(2 * reader.pool_bytes)) < 2:
        return None
    return (
        "With shuffle=False these windows pass through more chunks than the pool holds before they "
        f"return to the first, so each is re-read from storage about {loads:.0f} times in an "
        "epoch. Pass shuffle='block' to DaskDistributedSampler, and pad=False to get every "
        "window once."
    )


def _in_blocks(reader: DatasetReader, pool_bytes: int, keep_slabs: bool) -> str | None:
    tiles = blocks.tiles(reader.rows, pool_bytes)
    if not tiles or tiles.nbytes <= 2 * pool_bytes:
        return None
    loads, fewest = (
        blocks.layout(reader.rows, pool_bytes, keep).nbytes.sum() / tiles.nbytes
        for keep in (keep_slabs, False)
    )
    if loads >= 1.5 * fewest:
        remedy = (
            "Pass epoch_size=len(dataset) for an order that keeps neighbouring chunks together, "
            f"and reads each {fewest:.1f} times."
        )
    elif loads >= _MANY_LOADS:
        while blocks.layout(reader.rows, pool_bytes, keep_slabs).nbytes.sum() > 2 * tiles.nbytes:
            pool_bytes *= 2
        remedy = f"Pass pool_bytes={pool_bytes}, so that more neighbouring chunks stay together."
    else:
        return None
    return (
        "These windows reach into neighbouring chunks, so each chunk is re-read from storage about "
        f"{loads:.1f} times in an epoch. {remedy}"
    )
