"""Looks through ``Subset`` and ``ConcatDataset`` to the Dask datasets inside."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from dask.tokenize import tokenize
from torch.utils.data import ConcatDataset, Subset

from dask_torch_data._dataset import DaskDataset
from dask_torch_data._pipeline.reader import Reader


def readers_of(dataset: Any) -> Iterator[Reader]:
    if isinstance(dataset, DaskDataset):
        yield dataset._reader
    elif isinstance(dataset, Subset | ConcatDataset):
        for member in [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets:
            yield from readers_of(member)


def describe(dataset: Any) -> dict[str, Any]:
    """Return the names that a dataset reads, and digests of its data and of its choice of rows."""
    sources = [source for reader in readers_of(dataset) for source in reader.store.sources]
    data = [(source.shape, source.backend.digest(source.chunks)) for source in sources]
    names = [name for reader in readers_of(dataset) for name in reader.store.names]
    return {
        "names": [] if None in names else list(map(repr, names)),
        "data": tokenize(data),
        "selection": tokenize(_selection(dataset)),
    }


def _selection(dataset: Any) -> Any:
    if isinstance(dataset, DaskDataset):
        rows = dataset._reader.rows
        return repr(rows) if isinstance(rows, range) else rows
    if isinstance(dataset, Subset):
        return indices_of(dataset), _selection(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return list(map(_selection, dataset.datasets))
    return len(dataset)


_converted: weakref.WeakKeyDictionary[Any, tuple[Any, np.ndarray]] = weakref.WeakKeyDictionary()


def indices_of(subset: Subset[Any]) -> np.ndarray:
    """Return a subset's indices as an array, converting a list only once."""
    known = _converted.get(subset)
    if known is None or known[0] is not subset.indices:
        known = _converted[subset] = subset.indices, np.asarray(subset.indices, dtype=np.int64)
    return known[1]
