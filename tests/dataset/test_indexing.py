import copy
import pickle

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import torch
from distributed.system import MEMORY_LIMIT
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import dask_torch_data as dtd
from dask_torch_data._sources import row_reader
from tests.support.pairs import X, Y, rows_of


@st.composite
def chunked_arrays(draw):
    sizes = st.lists(st.integers(0, 4), min_size=1, max_size=3).map(tuple)
    chunks = tuple(draw(st.lists(sizes, min_size=1, max_size=3)))
    shape = tuple(map(sum, chunks))
    values = np.arange(np.prod(shape)).reshape(shape)
    return values, da.from_array(values, chunks)


def indices_into(length):
    bound = st.none() | st.integers(-length - 2, length + 2)
    ways = [
        st.builds(slice, bound, bound, st.sampled_from([None, 1, 2, -1, -3])),
        st.lists(st.booleans(), min_size=length, max_size=length).map(lambda m: np.array(m, bool)),
    ]
    if length:
        one = st.integers(-length, length - 1)
        ways += [one, st.lists(one), st.lists(one).map(lambda rows: np.array(rows, "int16"))]
    return st.one_of(ways)


def check_against_numpy(data, **options):
    values, array = data.draw(chunked_arrays())
    with dtd.DaskDataset(array, **options) as dataset:
        assert len(dataset) == len(values)
        for index in data.draw(st.lists(indices_into(len(values)), min_size=1, max_size=4)):
            assert_array_equal(dataset[index][0], values[index], strict=True)


@pytest.mark.parametrize("persist", [None, False])
@settings(max_examples=25, phases=[Phase.generate])  # shrinking on a cluster takes minutes
@given(data=st.data())
def test_any_shape_chunking_and_index_agree_with_numpy_on_a_cluster(client, persist, data):
    check_against_numpy(data, persist=persist)


@pytest.mark.parametrize("persist", [None, False])
@given(data=st.data())
def test_any_shape_chunking_and_index_agree_with_numpy_with_no_cluster(persist, data):
    check_against_numpy(data, persist=persist)


@given(data=st.data())
def test_subsets_of_subsets_agree_with_numpy(data):
    values = np.arange(30)
    dataset = dtd.DaskDataset(values)
    for _ in range(3):
        index = data.draw(indices_into(len(values)).filter(lambda i: not isinstance(i, int)))
        dataset, values = dataset.subset(index), values[index]
        assert_array_equal(dataset[:][0], values, strict=True)


def test_an_array_chunked_on_both_axes_beside_labels_chunked_otherwise(client):
    x, y = np.random.default_rng(0).random((100, 200)), np.arange(100)
    dataset = dtd.DaskDataset(da.from_array(x, chunks=40), da.from_array(y, chunks=60))
    assert len(dataset) == 100

    rows = [99, 0, 41, 41, 60, 0]
    assert_array_equal(dataset[rows][0], x[rows])
    assert dataset[rows][1].tolist() == rows

    dataset.prefetch(rows)
    assert_array_equal(dataset[41][0], x[41])
    requests = dataset.stats().requests
    for row in sorted(rows):
        assert_array_equal(dataset[row][0], x[row])
    assert dataset.stats().requests == requests

    sampler = dtd.DaskDistributedSampler(dataset)
    for _ in range(2):
        sampler.set_epoch(0)
        whole, one_by_one = dataset[sampler.generate_indices()], [dataset[i] for i in sampler]
        assert_array_equal(whole[0], [row[0] for row in one_by_one])
        assert_array_equal(whole[1], [row[1] for row in one_by_one])


@pytest.mark.parametrize(
    "index", [torch.tensor([5, 3]), pd.Series([5, 3]), range(5, 2, -2), da.from_array([5, 3])]
)
def test_indices_may_come_in_other_containers(index):
    assert rows_of([dtd.DaskDataset(X, Y)[index]]) == [5, 3]


@pytest.mark.parametrize("index", [np.uint8(5), torch.tensor(5), np.array(5), 5 - len(Y)])
def test_any_integer_is_one_row(index):
    x, y = dtd.DaskDataset(X, Y)[index]
    assert (x.tolist(), y, type(y)) == (X[5].tolist(), 5, np.int64)


def test_a_mapping_gives_dicts_and_one_source_a_tuple():
    dataset = dtd.DaskDataset({"y": Y, "x": torch.from_numpy(X)})
    assert list(dataset[2]) == list(dataset[:3]) == ["y", "x"]
    assert_array_equal(dataset[:3]["x"], X[:3])
    assert dtd.DaskDataset(Y)[2] == (2,)


def test_iterating_ends_at_the_last_row():
    assert list(dtd.DaskDataset(Y[:3])) == [(0,), (1,), (2,)]


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [
        (4000, IndexError, "Index 4000 is out of range.*4000 rows"),
        ([0, -4001], IndexError, "Index -4001"),
        (10**30, IndexError, "out of range"),
        (np.array([2**63], "uint64"), IndexError, "out of range"),
        (1.0, TypeError, "must be integers.*float64"),
        ([0.0, 1.0], IndexError, "must be integers.*astype"),
        ("x", TypeError, "must be integers"),
        (True, TypeError, "must be integers"),
        ([True, False], IndexError, "each of the 4000 rows, but it has 2"),
        ([[0, 1]], IndexError, "one-dimensional"),
        ((0, 1), TypeError, "one axis"),
    ],
)
def test_a_bad_index_is_an_error(index, error, message):
    dataset = dtd.DaskDataset(X, Y)
    for read in (dataset.__getitem__, dataset.prefetch):
        with pytest.raises(error, match=message):
            read(index)


def test_a_read_larger_than_memory_is_refused_before_anything_is_fetched():
    dataset = dtd.DaskDataset(np.broadcast_to(np.uint8(1), (MEMORY_LIMIT, 1000)))
    for read in (dataset.__getitem__, dataset.prefetch):
        with pytest.raises(ValueError, match="Read fewer rows"):
            read(slice(None))
    assert dataset.stats().requests == 0


def test_a_large_read_is_fetched_in_pieces(dataset, monkeypatch):
    monkeypatch.setattr(row_reader, "_LARGEST_FETCH", 10_000)
    rows = np.random.default_rng(0).integers(0, 4000, 3000)
    assert rows_of([dataset[rows]]) == rows.tolist()
    assert dataset.stats().requests > 9


def test_results_belong_to_the_caller(dataset):
    mine = X.copy()
    for opened in (dataset, dtd.DaskDataset(mine, Y)):
        opened.prefetch(range(10))
        for index in (3, [3, 3], slice(2, 5), 20, slice(None)):
            opened[index][0][...] = -1
        assert rows_of([opened[3], opened[:]])
    assert_array_equal(mine, X)


def test_a_read_takes_what_was_prefetched_and_fetches_only_the_rest(dataset):
    dataset.prefetch(range(0, 1000))
    dataset.prefetch(range(1000, 2000))
    rows = list(range(2009, -1, -1))
    assert rows_of([dataset[rows]]) == rows
    assert dataset.stats().bytes_fetched < 1.1 * len(rows) * (X[0].nbytes + 8)


def test_old_prefetched_rows_are_dropped_at_the_limit(dataset):
    with dask.config.set({"torch-data.prefetch-limit": 1}):
        for row in range(3):
            dataset.prefetch([row])
            dataset[row]
    requests = dataset.stats().requests
    assert rows_of([dataset[1], dataset[2]]) == [1, 2]
    assert dataset.stats().requests == requests
    assert rows_of([dataset[0]]) == [0]
    assert dataset.stats().requests > requests


def test_stats_count_this_datasets_reads(dataset):
    before = dataset.stats()
    dataset[:100], dataset[7], dataset.subset([1, 2])[:]
    stats = dataset.stats()
    assert (before.rows, stats.rows, stats.retries) == (0, 101, 0)
    assert 2 <= stats.requests <= 4
    assert stats.bytes_fetched >= 101 * 32
    assert stats.wait_seconds > 0


def test_closing_affects_no_other_dataset(client):
    dataset = dtd.DaskDataset(da.from_array(X, 500), da.from_array(Y, 500))
    twin = dtd.DaskDataset(da.from_array(X, 500), da.from_array(Y, 500))
    others = [dataset.subset(slice(10)), copy.copy(dataset), twin]
    dataset.close()
    dataset.close()
    for other in others:
        assert rows_of([other[:5]]) == [0, 1, 2, 3, 4]
        other.close()
    for use in (dataset.__getitem__, dataset.__getitems__, dataset.prefetch, dataset.subset):
        with pytest.raises(ValueError, match="closed"):
            use([0])
    with pytest.raises(ValueError, match="closed"):
        pickle.dumps(dataset)
    assert repr(dataset).endswith("closed>")


def test_unequal_lengths_name_each_source(client):
    dtd.publish("labels", Y[:9])
    with pytest.raises(ValueError, match="source 'x' has 4000, 'labels' has 9"):
        dtd.DaskDataset({"x": da.from_array(X), "y": "labels"})


@pytest.mark.parametrize(
    ("sources", "options", "error", "message"),
    [
        ((), {}, ValueError, "at least one source"),
        (({},), {}, ValueError, "at least one source"),
        ((np.array(3),), {}, ValueError, "source 0 is 0-d"),
        ((Y, da.ones(3).sum()), {}, ValueError, "source 1 is 0-d"),
        (([1, 2],), {}, TypeError, "source 0 is a list.*asarray"),
        ((Y,), {"transform": "flip"}, TypeError, "transform must be a function"),
        ((Y,), {"persist": "no"}, TypeError, "persist must be"),
        (("data",), {}, dtd.DataUnavailableError, "'data'.*DASK_SCHEDULER_ADDRESS"),
    ],
)
def test_bad_arguments_are_errors(sources, options, error, message):
    with pytest.raises(error, match=message):
        dtd.DaskDataset(*sources, **options)


def test_a_failing_computation_raises_its_cause(client):
    with pytest.raises(ZeroDivisionError):
        dtd.DaskDataset(da.ones(4).map_blocks(lambda block: 1 // 0, meta=np.ones(0)))
