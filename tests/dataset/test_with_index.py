"""With ``with_index``, every row comes with its number, however the datasets are put together."""

import copy
import pickle
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate

import dask_torch_data as dtd

pytestmark = pytest.mark.filterwarnings("ignore:This loader reads a DaskDataset in a random order")


class OwnRows(dtd.DaskDataset):
    def __getitem__(self, index):
        return super().__getitem__(index)


class OwnSubset(Subset):
    def __getitem__(self, index):
        return super().__getitem__(index)

    def __getitems__(self, indices):
        return super().__getitems__(indices)


class Case(NamedTuple):
    dataset: Any
    values: list[int]
    numbers: list[int]


@st.composite
def members(draw):
    values = np.arange(draw(st.integers(1, 6))) + 100 * draw(st.integers(1, 1000))
    kind = draw(st.sampled_from([dtd.DaskDataset] * 3 + [OwnRows]))
    stage = draw(st.sampled_from([None, None, "transform", "batch_transform"]))
    options = {stage: lambda row: (row[0] + 0, row[1] + 0)} if stage else {}
    return Case(kind(values, with_index=True, **options), list(values), list(range(len(values))))


@st.composite
def subsets(draw, inner):
    dataset, values, numbers = draw(inner)
    rows = draw(st.lists(st.integers(-len(values), len(values) - 1), min_size=1, max_size=6))
    kinds = [Subset, OwnSubset] + [type(dataset).subset] * 2 if hasattr(dataset, "subset") else []
    subset = draw(st.sampled_from(kinds or [Subset, OwnSubset]))(dataset, rows)
    return Case(subset, [values[row] for row in rows], [numbers[row] for row in rows])


@st.composite
def concatenations(draw, inner):
    cases = draw(st.lists(inner, min_size=1, max_size=3))
    cases += cases[: draw(st.integers(0, 1))]  # one dataset may be there twice
    datasets, values, numbers = zip(*cases, strict=True)
    values, numbers = [*np.concatenate(values)], [*np.concatenate(numbers)]
    if draw(st.integers(0, 3)):
        return Case(dtd.concat(datasets), values, list(range(len(values))))
    return Case(ConcatDataset(datasets), values, numbers)


CASES = st.recursive(members(), lambda inner: subsets(inner) | concatenations(inner), max_leaves=5)


def pairs(batches):
    return [(int(a), int(b)) for batch in batches for a, b in zip(*batch, strict=True)]


@given(case=CASES, seed=st.integers(0, 99), size=st.integers(1, 9))
@pytest.mark.filterwarnings("ignore:Epoch 0 ran to its end")
def test_every_way_of_reading_gives_the_same_numbers(case, seed, size):
    dataset, values, numbers = case
    sampler = dtd.DaskDistributedSampler(dataset, seed=seed)
    order = sampler.generate_indices().tolist()
    expected = [(values[row], numbers[row]) for row in order]

    assert [tuple(dataset[row]) for row in order] == expected
    if hasattr(dataset, "subset"):
        assert pairs([dataset[order]]) == expected
    for options in ({}, {"collate_fn": lambda rows: default_collate(rows)}):
        assert pairs(DataLoader(dataset, size, sampler=sampler, **options)) == expected
        assert pairs(dtd.DaskDataLoader(dataset, size, True, seed=seed, **options)) == expected
    one_by_one = dtd.DaskDataLoader(dataset, None, True, seed=seed, threads=0)
    assert [tuple(map(int, row)) for row in one_by_one] == expected


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("loader", [DataLoader, dtd.DaskDataLoader])
def test_rows_that_are_fetched_and_collated_ahead_keep_their_numbers(client, loader, workers):
    whole = dtd.DaskDataset(da.arange(3000, chunks=700), with_index=True)
    joined = whole.subset(slice(1000)) + whole.subset(slice(1000, None))
    for dataset in (whole.subset(slice(None, None, -2)), joined.subset(slice(None, None, -2))):
        sampler = dtd.DaskDistributedSampler(dataset)
        rows = 2999 - 2 * sampler.generate_indices()
        batches = loader(dataset, 8, sampler=sampler, num_workers=workers)
        assert pairs(batches) == list(zip(rows, rows, strict=True))
        assert dataset.stats(workers=True).requests < 100


def test_numbers_come_with_rows_that_are_prefetched_or_loaded_on_demand(anywhere):
    dataset = dtd.DaskDataset(-da.arange(50, chunks=7), persist=False, with_index=True)
    dataset.prefetch([40, 3])
    assert pairs([dataset[[3, 9, 40, 3]]]) == [(-3, 3), (-9, 9), (-40, 40), (-3, 3)]
    assert [(one.shape, one.dtype) for one in dataset[:0]] == [((0,), "int64")] * 2


def test_a_dict_gets_the_key_index():
    dataset = dtd.DaskDataset({"x": np.arange(5) * 2}, with_index=True)
    assert list(dataset[-1].items()) == [("x", 8), ("index", 4)]
    assert (dataset + dataset)[[6, 1]]["index"].tolist() == [6, 1]


def test_a_key_named_index_is_not_overwritten():
    with pytest.raises(ValueError, match="'index' to each row, but the rows have that key"):
        dtd.DaskDataset({"index": np.arange(5)}, with_index=True)


def test_a_transform_gets_the_number_in_the_concatenation():
    member = dtd.DaskDataset(np.zeros(3), with_index=True, transform=lambda row: f"row {row[1]}")
    assert (member + member)[4] == "row 4"
    assert (member + member)[[5, 2]].tolist() == ["row 5", "row 2"]


def test_changing_a_batch_changes_neither_the_index_nor_later_numbers():
    dataset, rows = dtd.DaskDataset(np.zeros(3), with_index=True), np.array([2, 0])
    dataset[rows][1][:] = -1
    assert rows.tolist() == dataset[rows][1].tolist() == [2, 0]


@pytest.mark.parametrize("duplicate", [copy.copy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_keeps_the_numbers(duplicate):
    dataset = dtd.DaskDataset(np.arange(5), with_index=True)
    assert duplicate(dataset.subset([3]))[0] == (3, 3)
    assert duplicate((dataset + dataset).subset([8]))[0] == (3, 8)


def test_numbers_do_not_change_the_randomness_of_a_row():
    def noise(with_index):
        member = OwnRows(np.zeros(3), with_index=with_index, transform=lambda _, rng: rng.random())
        return next(iter(dtd.DaskDataLoader(Subset(member + member, range(6)), 6))).tolist()

    assert noise(True) == noise(False)
