"""Looks through ``Subset`` and ``ConcatDataset`` to the Dask datasets inside."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from dask_torch_data._dataset import DaskDataset
from dask_torch_data._reading.reader import Reader


def readers_of(dataset: Any) -> Iterator[Reader]:
    if isinstance(dataset, DaskDataset):
        yield dataset._reader
    elif isinstance(dataset, Subset | ConcatDataset):
        for member in [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets:
            yield from readers_of(member)


_converted: weakref.WeakKeyDictionary[Any, tuple[Any, np.ndarray]] = weakref.WeakKeyDictionary()


def indices_of(subset: Subset[Any]) -> np.ndarray:
    """Return a subset's indices as an array, converting a list only once."""
    known = _converted.get(subset)
    if known is None or known[0] is not subset.indices:
        known = _converted[subset] = subset.indices, np.asarray(subset.indices, dtype=np.int64)
    return known[1]
