"""Warns of an order that loads on-demand chunks many times."""

from __future__ import annotations

import warnings
import weakref
from typing import Any

from dask_torch_data._order.blocks import Blocks
from dask_torch_data._order.modes import Mode
from dask_torch_data._pipeline.reader import DatasetReader
from dask_torch_data._sampling.datasets import readers_of
from dask_torch_data._sources import blocks

_MANY_LOADS = 3  # of each chunk in an epoch

_warned: weakref.WeakSet[DatasetReader] = weakref.WeakSet()


def warn_if_rereading(dataset: Any, mode: Mode, is_shuffled: bool) -> None:
    for reader in readers_of(dataset):
        if not reader.rows.on_demand or reader in _warned:
            continue
        if mode.pool_bytes:
            problem = _in_blocks(reader, mode.pool_bytes, keeps_slabs=isinstance(mode, Blocks))
        else:
            problem = _AT_RANDOM if is_shuffled else _in_order(reader)
        if problem:
            _warned.add(reader)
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
        "epoch. Pass shuffle='block' to the sampler, and pad=False to get every window once."
    )


def _in_blocks(reader: DatasetReader, pool_bytes: int, keeps_slabs: bool) -> str | None:
    tiles = blocks.tiles(reader.rows, pool_bytes)
    if not tiles or tiles.nbytes <= 2 * pool_bytes:
        return None
    loads, fewest = (
        blocks.layout(reader.rows, pool_bytes, keep).nbytes.sum() / tiles.nbytes
        for keep in (keeps_slabs, False)
    )
    if loads >= 1.5 * fewest:
        remedy = (
            f"Pass epoch_size=len(dataset) for an order that keeps neighbouring chunks together, "
            f"and reads each {fewest:.1f} times."
        )
    elif loads >= _MANY_LOADS:
        while blocks.layout(reader.rows, pool_bytes, keeps_slabs).nbytes.sum() > 2 * tiles.nbytes:
            pool_bytes *= 2
        remedy = f"Pass pool_bytes={pool_bytes}, so that more neighbouring chunks stay together."
    else:
        return None
    return (
        "These windows reach into neighbouring chunks, so each chunk is re-read from storage about "
        f"{loads:.1f} times in an epoch. {remedy}"
    )
