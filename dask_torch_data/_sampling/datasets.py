"""What a sampler needs to know about the Dask datasets under it."""

from __future__ import annotations

import warnings
import weakref
from typing import Any

import numpy as np
from dask.tokenize import tokenize

from dask_torch_data import _indexing
from dask_torch_data._pipeline.nested import indices_of, members_of, reader_of, walk
from dask_torch_data._pipeline.reader import DatasetReader

# The rows at which blocks begin followed by the length, each block's bytes, and the indices by
# block unless they are in order.
_Blocks = tuple[np.ndarray, np.ndarray, np.ndarray | None]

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

    def joined_rows(concat: Any, inner: Any) -> Any:
        return inner

    selection: Any = walk(dataset, own_rows, chosen_rows, joined_rows)
    return {
        "names": [] if None in names else list(map(repr, names)),
        "data": tokenize([reader.digest() for reader in readers]),
        "selection": tokenize(selection),
    }


def warn_if_rereading(dataset: Any) -> None:
    for reader in readers_of(dataset):
        if reader.rows.on_demand and reader not in _warned:
            _warned.add(reader)
            warnings.warn(
                "This order takes rows from all chunks at once, but the data is persist=False, so "
                "chunks that do not fit in the pool are re-read from storage many times in each "
                "epoch. Pass shuffle='block' to the sampler, or persist the data.",
                stacklevel=5,
            )


def block_layout(dataset: Any, pool_bytes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return each block's length and bytes, and the indices by block unless they are in order."""

    def member(one: Any) -> _Blocks:
        if reader := reader_of(one):
            return _select(*reader.blocks(pool_bytes), None, reader.rows.selection)
        return np.array([0, len(one)]), np.array([1]), None

    def subset(one: Any, inner: _Blocks) -> _Blocks:
        return _select(*inner, indices_of(one) % len(one.dataset)) if len(one) else member(one)

    borders, nbytes, rows = walk(dataset, member, subset, _join)
    sizes = np.diff(borders)
    return sizes[sizes > 0], nbytes[sizes > 0], rows


def _join(concat: Any, members: list[_Blocks]) -> _Blocks:
    starts = [0, *concat.cumulative_sizes[:-1]]
    borders, nbytes, rows = zip(*members, strict=True)
    joined = np.concatenate([[0], *(own[1:] + at for own, at in zip(borders, starts, strict=True))])
    if all(own is None for own in rows):
        return joined, np.concatenate(nbytes), None
    listed = [
        start + (np.arange(ends[-1]) if own is None else own)
        for start, ends, own in zip(starts, borders, rows, strict=True)
    ]
    return joined, np.concatenate(nbytes), np.concatenate(listed)


def _select(
    borders: np.ndarray, nbytes: np.ndarray, rows: np.ndarray | None, chosen: _indexing.Selection
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return the blocks of a selection of a dataset's rows."""
    if rows is None and isinstance(chosen, range) and chosen.step > 0:
        return (-((chosen.start - borders) // chosen.step)).clip(0, len(chosen)), nbytes, None
    places = (
        _indexing.as_array(chosen) if rows is None else rows.argsort()[_indexing.as_array(chosen)]
    )
    block = borders.searchsorted(places, "right") - 1
    sizes = np.bincount(block, minlength=len(nbytes))
    return np.append(0, sizes.cumsum()), nbytes, block.argsort(kind="stable")
