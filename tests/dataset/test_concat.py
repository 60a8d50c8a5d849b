"""Datasets that load alone also load when they are joined."""

import itertools

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, default_collate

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


INDICES = [5, -1, np.int8(2), slice(None), slice(6, 1, -2), [7, 0, 7], np.arange(8) % 3 == 0, [1]]


@pytest.mark.parametrize("member", MEMBERS)
def test_a_concatenation_is_indexed_like_a_dataset(member):
    joined = dtd.concat([MEMBERS["arrays"](), MEMBERS[member]()])
    for index in [*INDICES, [], slice(0)]:
        for found, values in zip(joined[index], (X, Y), strict=True):
            assert np.array_equal(found, np.concatenate([values, values])[index])
    assert joined[da.arange(8) > 5][1].tolist() == [2, 3]
    for index in [8, -9, [0, 8], 1.5]:
        with pytest.raises(IndexError):
            joined[index]


def test_a_batch_of_different_dtypes_loses_nothing():
    joined = dtd.DaskDataset({"x": np.array([1], "i1")}) + dtd.DaskDataset({"x": np.array([2.5])})
    assert joined[:]["x"].tolist() == [1, 2.5]


def test_a_subset_is_counted_and_closed_separately():
    first, second = dtd.DaskDataset(Y), dtd.DaskDataset(Y + 4)
    with dtd.concat([first, Subset(second, [3, 2, 1, 0]), first]) as joined:
        assert isinstance(joined, ConcatDataset)
        with joined.subset([4, 1, 11], transform=lambda row: (-row[0],)) as part:
            assert part[:][0].tolist() == first_batch(part, [0, 1, 2])[0].tolist() == [-7, -1, -3]
            assert (part.stats().rows, joined.stats().rows) == (6, 0)
            assert part.subset(slice(1, None), transform=None)[:][0].tolist() == [1, 3]
        with pytest.raises(ValueError, match="closed"):
            part[0]
        assert joined[3:9][0].tolist() == [3, 7, 6, 5, 4, 0]
        assert (joined.stats().rows, first.stats().rows) == (6, 2)
        kept = joined.subset(slice(3, 5))
    for member in (first, second):
        with pytest.raises(ValueError, match="closed"):
            member[0]
    assert kept[:][0].tolist() == [3, 7]


def test_misuse_of_a_concatenation():
    dataset = dtd.DaskDataset(Y)
    for wrong, error in [([], ValueError), (dataset, TypeError), ([dataset, "name"], TypeError)]:
        with pytest.raises(error, match="list of one or more datasets"):
            dtd.concat(wrong)
    with pytest.raises(TypeError, match=r"pass slice\(n\)"):
        (dataset + dataset).subset(3)
    with pytest.raises(TypeError, match=r"one member is a list\. Leave out transform"):
        dtd.concat([dataset, [(1,)]]).subset([0], transform=None)
