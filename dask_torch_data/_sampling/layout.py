"""Groups a dataset's rows into the blocks of the block order, through its wrappers."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from dask_torch_data import _indexing
from dask_torch_data._dataset import DaskDataset
from dask_torch_data._sampling.wrappers import indices_of
from dask_torch_data._sources import blocks


def block_layout(dataset: Any, pool_bytes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return each block's length and bytes, and the indices by block unless they are in order."""
    borders, nbytes, rows = _blocks(dataset, pool_bytes)
    sizes = np.diff(borders)
    return sizes[sizes > 0], nbytes[sizes > 0], rows


def _blocks(dataset: Any, pool_bytes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    if isinstance(dataset, DaskDataset) and len(dataset) == len(dataset._reader.rows):
        return _select(
            *blocks.layout(dataset._reader.store, pool_bytes), None, dataset._reader.rows
        )
    if isinstance(dataset, Subset) and len(dataset):
        chosen = indices_of(dataset) % len(dataset.dataset)  # type: ignore[arg-type]
        return _select(*_blocks(dataset.dataset, pool_bytes), chosen)
    if not isinstance(dataset, ConcatDataset):
        return np.array([0, len(dataset)]), np.array([1]), None
    starts = [0, *dataset.cumulative_sizes[:-1]]
    borders, nbytes, rows = zip(
        *(_blocks(one, pool_bytes) for one in dataset.datasets), strict=True
    )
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
