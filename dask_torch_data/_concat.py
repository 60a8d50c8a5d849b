"""What ``dataset + dataset`` gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset

from dask_torch_data._indexing import as_array, as_indices
from dask_torch_data._rows import Record, Row


class BatchedConcatDataset(ConcatDataset[Any]):
    """A ``ConcatDataset`` that reads each member's share of a batch at once, not row by row."""

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        rows: list[Any] = [None] * len(indices)
        shares = split(self, as_array(as_indices(list(indices), len(self))))
        for member, (places, own) in zip(self.datasets, shares, strict=True):
            if len(places):
                for place, row in zip(places.tolist(), _read(member, own.tolist()), strict=True):
                    rows[place] = row
        # default_collate goes by the first row's type, and only ours can mix kinds of member.
        if rows and type(rows[0]) in (tuple, list, dict):
            rows[0] = (Record if isinstance(rows[0], dict) else Row)(rows[0])
        return rows

    def __add__(self, other: Dataset[Any]) -> BatchedConcatDataset:
        return BatchedConcatDataset([*self.datasets, other])


def split(whole: ConcatDataset[Any], indices: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return, for each member, which of ``indices`` are its own, and what they are to it."""
    starts = [0, *whole.cumulative_sizes[:-1]]
    members = np.searchsorted(whole.cumulative_sizes, indices, "right")
    order = members.astype(np.min_scalar_type(len(starts))).argsort(kind="stable")
    cuts = np.bincount(members, minlength=len(starts)).cumsum()[: len(starts)]
    places = np.split(order, cuts)[:-1]
    return [(own, indices[own] - start) for own, start in zip(places, starts, strict=True)]


def _read(member: Any, indices: list[int]) -> Sequence[Any]:
    if read := getattr(member, "__getitems__", None):
        return read(indices)
    return [member[index] for index in indices]
