"""How one global order is split between ranks."""

import copy
import pickle
import tracemalloc
import warnings
from itertools import islice

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import torch.distributed as dist
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array
from torch.utils.data import DataLoader, DistributedSampler

import dask_torch_data as dtd
from dask_torch_data._samplers.options import describe
from tests.sampling.helpers import MODES, order_of, samplers


@settings(max_examples=150)
@given(
    rows=st.integers(0, 8) | st.integers(0, 3000),
    ranks=st.integers(1, 9),
    shuffle=st.booleans(),
    seed=st.integers(-(2**40), 2**40),
    epoch=st.integers(0, 1000),
    drop_last=st.booleans(),
)
@example(rows=2, ranks=7, shuffle=True, seed=0, epoch=0, drop_last=False)
@example(rows=2, ranks=7, shuffle=True, seed=0, epoch=0, drop_last=True)
@example(rows=100_001, ranks=2, shuffle=True, seed=1, epoch=2, drop_last=False)
def test_it_agrees_with_torch(rows, ranks, shuffle, seed, epoch, drop_last):
    for rank in range(ranks):
        arguments = range(rows), ranks, rank, shuffle, seed, drop_last
        ours, theirs = dtd.DaskDistributedSampler(*arguments), DistributedSampler(*arguments)
        ours.set_epoch(epoch)
        theirs.set_epoch(epoch)
        assert list(ours) == ours.generate_indices().tolist() == list(theirs)
        assert len(ours) == len(theirs)
        assert vars(theirs) == {name: getattr(ours, name) for name in vars(theirs)}


@pytest.mark.parametrize("mode", MODES)
@settings(max_examples=15)
@given(rows=st.integers(1, 40), ranks=st.integers(1, 6), seed=st.integers(0, 2**31))
def test_ranks_share_one_global_order(mode, rows, ranks, seed):
    make = samplers(mode, rows, seed=seed)
    whole = order_of(make)
    assert mode == "weighted" or sorted(whole) == list(range(rows))
    padded = (whole * ranks)[: rows + -rows % ranks]
    dropped = whole[: rows - rows % ranks]
    for options, expected in [({}, padded), ({"drop_last": 1}, dropped), ({"pad": False}, whole)]:
        for rank in range(ranks):
            sampler = make(ranks, rank, **options)
            assert list(sampler) == expected[rank::ranks]
            assert len(sampler) == len(expected[rank::ranks])


@pytest.mark.parametrize("mode", MODES)
def test_epochs_differ_and_repeat(mode):
    sampler = samplers(mode, 30)()
    orders = []
    for epoch in [0, 1, 1, 0]:
        sampler.set_epoch(epoch)
        orders.append(list(sampler))
        assert sampler.epoch == epoch
        assert sampler.generate_indices().dtype == np.int64
        assert {type(index) for index in orders[-1]} == {int}
    assert orders[2:] == [orders[1], orders[0]]
    assert (orders[0] == orders[1]) == (mode == "sequential")


def test_epoch_size_counts_draws_over_all_ranks():
    make = samplers("weighted", 5, epoch_size=101)
    assert [len(list(make(2, rank, pad=False))) for rank in range(2)] == [51, 50]
    assert len(make(2, 1)) == 51


def test_ten_billion_rows_take_little_memory():
    tracemalloc.start()
    try:
        sampler = dtd.DaskDistributedSampler(range(10**10), 8, 3, shuffle="stateless")
        largest = max(islice(sampler, 100_000))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(sampler) == 10**10 // 8
    assert 2**33 < largest < 10**10
    assert peak < 50e6


def test_the_epoch_is_read_at_the_first_index():
    make = samplers("shuffled", 20)
    sampler = make()
    indices = iter(sampler)
    sampler.set_epoch(4)
    first = next(indices)
    sampler.set_epoch(5)
    assert [first, *indices] == order_of(make, 4)


def test_two_iterations_at_once_are_independent():
    sampler = samplers("stateless", 5000)()
    assert all(a == b for a, b in zip(sampler, sampler, strict=True))


@pytest.mark.parametrize("clone", [copy.copy, lambda sampler: pickle.loads(pickle.dumps(sampler))])
@pytest.mark.parametrize("mode", MODES)
def test_a_sampler_is_copied_in_mid_epoch(mode, clone):
    make = samplers(mode, 20)
    sampler = make()
    sampler.set_epoch(2)
    indices = iter(sampler)
    first, twin = next(indices), clone(sampler)
    assert list(twin) == [first, *indices] == order_of(make, 2)
    twin.set_epoch(3)
    assert sampler.epoch == 2


def test_rank_comes_from_arguments_then_the_group_then_the_environment(monkeypatch):
    early = dtd.DaskDistributedSampler(range(6), shuffle=False)
    assert isinstance(early, DistributedSampler)
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert (early.rank, early.num_replicas) == (0, 1)
    monkeypatch.setenv("RANK", "2")
    assert list(early) == [2, 5]
    assert list(dtd.DaskDistributedSampler(range(6), 2, 1, shuffle=False)) == [1, 3, 5]
    assert len(dtd.DaskDistributedSampler(range(6), num_replicas=1)) == 6
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert list(early) == list(range(6))
    finally:
        dist.destroy_process_group()


def test_repr_shows_the_split_and_a_loaded_position():
    sampler = dtd.DaskDistributedSampler(range(3000), 2, 1, seed=4)
    sampler.load_state_dict(sampler.state_dict(consumed=600))
    assert repr(sampler) == (
        "<DaskDistributedSampler: shuffled, 3,000 rows, rank 1 of 2, 1,500 of 3,000 indices, "
        "seed 4, epoch 0, resumes at 1,200>"
    )


@pytest.mark.parametrize("mode", MODES[1:])
def test_a_forgotten_set_epoch_warns_once(mode):
    sampler = samplers(mode, 20)()
    first = list(sampler)
    with pytest.warns(UserWarning, match=r"Epoch 0 .* same order.*set_epoch") as caught:
        assert list(sampler) == list(sampler) == first
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("options", [{"batch_size": None}, {"batch_size": 3, "drop_last": True}])
def test_a_forgotten_set_epoch_warns_through_a_loader(options):
    sampler = samplers("shuffled", 20)()
    loader = DataLoader(sampler.dataset, sampler=sampler, **options)
    list(loader)
    with pytest.warns(UserWarning, match="set_epoch"):
        list(loader)


def test_no_warning_without_a_mistake():
    shuffled, sequential = samplers("shuffled", 20)(), samplers("sequential", 20)()
    with warnings.catch_warnings(action="error"):
        assert list(sequential) == list(sequential)
        next(iter(shuffled))  # a look at one batch
        shuffled.generate_indices()
        first = list(shuffled)
        shuffled.set_epoch(0)  # the same order, on purpose
        assert list(shuffled) == first
        shuffled.seed += 1
        assert list(shuffled) != first


@pytest.mark.parametrize("mode", MODES)
def test_shuffle_can_be_switched_off_and_on_again(mode):
    sampler = samplers(mode, 20)(1, 0)
    before, order = sampler.shuffle, list(sampler)
    sampler.shuffle = False
    assert list(sampler) == sampler.generate_indices().tolist() == list(range(20))
    assert '"mode": "sequential"' in sampler.state_dict()["order"]
    with pytest.raises(ValueError, match="shuffle must be"):
        sampler.shuffle = "blocks"
    sampler.shuffle = before
    sampler.set_epoch(0)
    assert list(sampler) == order


@pytest.mark.parametrize(
    "source",
    [
        lambda values, chunks: da.from_array(values, chunks),
        lambda values, chunks: dtd.windows(da.from_array(values, chunks), 3),
        lambda values, chunks: dtd.map_rows(da.from_array(values, chunks), np.negative),
        lambda values, chunks: da.from_array(values[:, None], chunks).map_blocks(csr_array),
        lambda values, chunks: dd.from_pandas(pd.DataFrame({"v": values.astype(str)}), chunks),
    ],
)
def test_ranks_compare_their_data_by_its_values_and_not_by_its_chunks(anywhere, source):
    first, rechunked, other = (
        describe(dtd.DaskDataset(source(np.arange(100) + shift, chunks)))[0]
        for shift, chunks in ((0, 5), (0, 7), (1, 5))
    )
    assert first == rechunked != other
