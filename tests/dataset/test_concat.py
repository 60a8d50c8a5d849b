"""Datasets that load alone also load when they are joined."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset, default_collate

import dask_torch_data as dtd

X, Y = np.arange(8, dtype="float32").reshape(4, 2), np.arange(4)
MEMBERS = {
    "arrays": lambda: dtd.DaskDataset(X, Y),
    "other dtypes": lambda: dtd.DaskDataset(X.astype(">f8"), Y.astype("int8")),
    "transform": lambda: dtd.DaskDataset(X, Y, transform=lambda r: (torch.tensor(r[0]), int(r[1]))),
    "batch_transform": lambda: dtd.DaskDataset(
        X, Y, batch_transform=lambda b: [*map(torch.tensor, b)]
    ),
    "TensorDataset": lambda: TensorDataset(torch.tensor(X), torch.tensor(Y)),
    "lists": lambda: [[x, y] for x, y in zip(X, Y.tolist(), strict=True)],
}


def first_batch(dataset, indices, **options):
    return next(iter(DataLoader(dataset, batch_sampler=[indices], **options)))


@pytest.mark.parametrize("collate_fn", [None, lambda rows: default_collate(rows)])
@pytest.mark.parametrize(("one", "other"), list(itertools.permutations(MEMBERS, 2)))
def test_a_batch_may_begin_with_any_member(one, other, collate_fn):
    joined = dtd.DaskDataset(X[:0], Y[:0]) + MEMBERS[one]() + MEMBERS[other]()
    x, y = first_batch(joined, [1, 6, 0], collate_fn=collate_fn)
    assert (x.tolist(), y.tolist()) == (X[[1, 2, 0]].tolist(), [1, 2, 0])


@pytest.mark.parametrize("indices", [[0, 2], [2, 0]])
def test_lists_of_one_length_join_ragged_ones(indices):
    lists = [[1, 2], [3, 4], [5], [6, 7, 8]]
    joined = dtd.DaskDataset(pd.Series(lists[:2])) + dtd.DaskDataset(pd.Series(lists[2:]))
    (batch,) = first_batch(joined, indices)
    assert [row.tolist() for row in batch] == [lists[index] for index in indices]


@pytest.mark.parametrize("indices", [[0, 1], [1, 0]])
def test_times_of_different_units_join(indices):
    joined = dtd.DaskDataset(np.array([1], "M8[s]")) + dtd.DaskDataset(np.array([2], "M8[ms]"))
    (batch,) = first_batch(joined, indices)
    assert batch.tolist() == [[10**9, 2 * 10**6][index] for index in indices]
