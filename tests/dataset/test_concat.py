"""Datasets that load alone also load when they are joined."""

import itertools

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, default_collate

import dask_torch_data as dtd
from tests.support import run_python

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


LOADERS = [
    lambda dataset, indices: next(iter(DataLoader(dataset, batch_sampler=[indices]))),
    lambda dataset, indices: next(iter(dtd.DaskDataLoader(dataset, batch_sampler=[indices]))),
    lambda dataset, indices: dataset[indices],
]


@pytest.mark.parametrize("read", LOADERS)
@pytest.mark.parametrize(
    ("first", "second", "common"),
    [
        (np.int64(2**24 + 1), np.float32(0.5), "float64"),
        (np.int32(-7), np.int64(2**40), "int64"),
        (np.uint8(200), np.int8(-1), "int16"),
    ],
)
def test_a_column_has_one_type_whichever_members_a_batch_holds(read, first, second, common):
    joined = dtd.DaskDataset(np.array([first])) + dtd.DaskDataset(np.array([second]))
    for indices in ([0], [1], [1, 0]):
        column = np.asarray(read(joined, indices)[0])
        assert column.dtype == common
        assert column.tolist() == [[first.item(), second.item()][index] for index in indices]
    assert joined[0][0].dtype == joined[[]][0].dtype == common


@pytest.mark.parametrize("join", [dtd.concat, ConcatDataset])
@pytest.mark.parametrize("read", LOADERS[:2])
@pytest.mark.parametrize("transform", [None, lambda row: row])
def test_an_integer_beside_floats_is_kept_or_refused(join, read, transform):
    def batch(integer):
        first = dtd.DaskDataset(np.array([integer]), transform=transform)
        return read(join([first, dtd.DaskDataset(np.float32([0.5]))]), [0, 1])[0].tolist()

    assert batch(2**24 + 1) == [2**24 + 1, 0.5]
    with pytest.raises(ValueError, match="one type"):
        batch(2**53 + 1)


@pytest.mark.parametrize("read", LOADERS)
@pytest.mark.parametrize("kind", [lambda value: value, np.array])
def test_a_transform_that_gives_integers_and_floats_loses_neither(read, kind):
    values = [2**24 + 1, 0.5]
    dataset = dtd.DaskDataset(np.arange(2), transform=lambda row: (kind(values[row[0]]),))
    assert read(dataset, [0, 1])[0].tolist() == values


@pytest.mark.parametrize("read", LOADERS)
def test_lists_stay_lists_in_a_batch_of_the_member_whose_lists_have_one_length(read):
    ragged = pd.Series([np.arange(1, dtype="int32"), np.arange(3, dtype="int32")])
    joined = dtd.DaskDataset(np.ones((2, 2), "int64")) + dtd.DaskDataset(ragged)
    for indices in ([0, 1], [2, 3], [3, 0]):
        (column,) = read(joined, indices)
        assert getattr(column, "dtype", object) == np.dtype(object)
        assert {np.asarray(row).dtype.name for row in column} == {"int64"}


@pytest.mark.parametrize("join", [dtd.concat, ConcatDataset])
@pytest.mark.parametrize("read", LOADERS[:2])
@pytest.mark.parametrize("indices", [[0, 2], [2, 0]])
def test_a_column_that_only_some_members_have_is_refused(join, read, indices):
    plain = dtd.DaskDataset({"x": np.arange(2)})
    weighted = dtd.DaskDataset({"x": np.arange(2), "weight": np.ones(2)})
    with pytest.raises(ValueError, match=r"only some members have \['weight'\]"):
        read(join([plain, weighted]), indices)
    assert list(join([plain, weighted])[3]) == ["x", "weight"]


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


def test_a_member_that_is_taken_out_gives_no_more_rows():
    joined = dtd.DaskDataset(Y) + dtd.DaskDataset(Y + 4)
    assert joined[-1] == (7,)
    joined.datasets.pop()
    joined.cumulative_sizes = joined.cumsum(joined.datasets)
    assert joined[-1] == (3,) and joined[:][0].tolist() == [0, 1, 2, 3]


def test_a_wrapper_inside_may_be_given_other_datasets():
    first, other = dtd.DaskDataset(Y), dtd.DaskDataset(Y + 4)
    subset, inner = Subset(first, [3, 0]), ConcatDataset([first])
    joined = dtd.concat([subset, inner])
    assert joined[:][0].tolist() == [3, 0, 0, 1, 2, 3]
    subset.dataset = other
    assert joined[:][0].tolist() == [7, 4, 0, 1, 2, 3]
    inner.datasets[0] = other
    assert joined[:][0].tolist() == [7, 4, 4, 5, 6, 7]


def test_sparse_batches_silence_torchs_beta_warning_and_no_other():
    code = """
import warnings, scipy.sparse, dask_torch_data as dtd
dataset = dtd.DaskDataset(scipy.sparse.eye(60, format="csr"))
loader = dtd.DaskDataLoader(dataset, 4)
warnings.catch_warnings = None  # which threads cannot share
list(loader)
warnings.warn("the user's own")
"""
    said = run_python("-c", code).stderr
    assert "the user's own" in said and "beta" not in said


def test_sparse_members_are_collated_as_whole_batches():
    whole = scipy.sparse.random(60, 9, 0.3, "csr", "float32", random_state=0)
    dataset = dtd.concat(
        [dtd.DaskDataset(part, with_index=True) for part in (whole[:25], whole[25:])]
    )
    for batch, index in dtd.DaskDataLoader(dataset, 16, shuffle=True):
        assert batch.layout == torch.sparse_csr
        np.testing.assert_array_equal(batch.to_dense(), whole[index.numpy()].toarray())
    assert (dataset.stats().rows, dataset.stats().slow_batches) == (60, 0)
