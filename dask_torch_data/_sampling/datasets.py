"""What a sampler needs to know about the Dask datasets under it."""

from __future__ import annotations

import warnings
import weakref
from typing import Any

import numpy as np
from dask.tokenize import tokenize

from dask_torch_data._order.layouts import FEWEST_BLOCKS, Layout, join
from dask_torch_data._pipeline.nested import indices_of, members_of, reader_of, walk
from dask_torch_data._pipeline.reader import DatasetReader
from dask_torch_data._sources import blocks

_MANY_LOADS = 2  # of each chunk in an epoch

_warned: weakref.WeakSet[DatasetReader] = weakref.WeakSet()


def readers_of(dataset: Any) -> list[DatasetReader]:
    return list(filter(None, map(reader_of, members_of(dataset))))


def describe(dataset: Any) -> dict[str, Any]:
    """Return the names that a dataset reads, and digests of its data and of its choice of rows."""

    def own_rows(member: Any) -> Any:
        selection = reader.rows.selection if (reader := reader_of(member)) else range(len(member))
        return repr(selection) if isinstance(selection, range) else selection

    readers = [reader.rows for reader in readers_of(dataset)]
    names = [source.name for reader in readers for source in reader.sources]

    def chosen_rows(subset: Any, inner: Any) -> Any:
        return indices_of(subset) if readers else len(subset), inner

    selection = walk(dataset, own_rows, chosen_rows, lambda _, inner: inner)
    return {
        "names": [] if None in names else list(map(repr, names)),
        "data": tokenize([reader.digest() for reader in readers]),
        "selection": tokenize(selection),
    }


def warn_if_rereading(dataset: Any, shuffle: bool | str) -> None:
    for reader in readers_of(dataset):
        unwarned = reader.rows.on_demand and reader not in _warned
        if unwarned and shuffle != "block" and (problem := _rereading(reader, bool(shuffle))):
            _warned.add(reader)
            warnings.warn(problem, stacklevel=5)


def _rereading(reader: DatasetReader, is_shuffled: bool) -> str | None:
    if is_shuffled:
        return (
            "This order takes rows from all chunks at once, but the data is persist=False, so "
            "chunks that do not fit in the pool are re-read from storage many times in each "
            "epoch. Pass shuffle='block' to the sampler, or persist the data."
        )
    tiles = blocks.tiles(reader.rows, reader.pool_bytes)
    if tiles and (loads := tiles.loads_in_order(2 * reader.pool_bytes)) >= _MANY_LOADS:
        return (
            "With shuffle=False these windows pass through more chunks than the pool holds before "
            f"they return to the first, so each is re-read from storage about {loads:.0f} times in "
            "an epoch. Pass shuffle='block' to the sampler, which finishes a chunk before it "
            "leaves the pool, and pad=False to get every window once."
        )
    return None


def block_layout(dataset: Any, pool_bytes: int) -> Layout:
    """Return blocks along axis 0 if the pool can mix those, and else along every axis."""

    def layout(may_tile: bool) -> Layout:
        def member(one: Any) -> Layout:
            if not (reader := reader_of(one)):
                return Layout(np.array([len(one)]), np.array([1]))
            whole = blocks.slabs(reader.rows, pool_bytes)
            too_large = may_tile and FEWEST_BLOCKS * int(whole.nbytes.max()) > pool_bytes
            if too_large and (tiles := blocks.tiles(reader.rows, pool_bytes)):
                whole = tiles.layout(pool_bytes)
            return whole.select(reader.rows.selection)

        def subset(one: Any, inner: Layout) -> Layout:
            return inner.select(indices_of(one) % len(one.dataset)) if len(one) else member(one)

        return walk(dataset, member, subset, lambda _, members: join(members))

    slabs = layout(may_tile=False)
    return slabs if slabs.least_pool <= pool_bytes else layout(may_tile=True)
