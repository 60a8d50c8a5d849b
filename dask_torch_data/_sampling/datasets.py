"""What a sampler needs to know about the Dask datasets under it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from dask.tokenize import tokenize

from dask_torch_data._order.layouts import Layout, join
from dask_torch_data._pipeline.nested import indices_of, members_of, reader_of, walk
from dask_torch_data._pipeline.reader import DatasetReader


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

    def joined_rows(concat: Any, inner: Any) -> Any:
        return inner

    selection: Any = walk(dataset, own_rows, chosen_rows, joined_rows)
    return {
        "names": [] if None in names else list(map(repr, names)),
        "data": tokenize([reader.digest() for reader in readers]),
        "selection": tokenize(selection),
    }


def block_layout(dataset: Any, pool_bytes: int, keep_slabs: bool) -> Layout:
    """Return the blocks of a dataset that may be nested. See `blocks.layout`."""

    def layout(of_sources: Callable[[DatasetReader], Layout]) -> Layout:
        def member(one: Any) -> Layout:
            if reader := reader_of(one):
                return of_sources(reader).select(reader.rows.selection)
            return Layout(np.array([len(one)]), np.array([1]))

        def subset(one: Any, inner: Layout) -> Layout:
            return inner.select(indices_of(one) % len(one.dataset)) if len(one) else member(one)

        return walk(
            dataset, member, subset, lambda _, members: join(members)
        ).without_empty_blocks()

    # The slabs of a subset may fit where those of its sources do not.
    if keep_slabs and (slabs := layout(lambda one: one.slabs(pool_bytes))).least_pool <= pool_bytes:
        return slabs
    return layout(lambda one: one.blocks(pool_bytes, keep_slabs))
