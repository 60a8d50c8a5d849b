"""Batches within a budget of tokens."""

import pickle
import tracemalloc
from itertools import islice

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_torch_data as dtd
from dask_torch_data._order import budget
from tests.sampling.helpers import through_json
from tests.sampling.test_named_members import RUNS, VALUES, by_member, corpora


def log_normal(rows, seed=0, most=4096):
    return np.random.default_rng(seed).lognormal(5, 1, rows).clip(1, most).astype(np.int64)


def loader(lengths, max_tokens, ranks=1, rank=0, shuffle=True, dataset=None, **options):
    dataset = [(row,) for row in range(len(lengths))] if dataset is None else dataset
    options.update(max_tokens=max_tokens, lengths=lengths, num_replicas=ranks, rank=rank)
    return dtd.DaskDataLoader(dataset, shuffle=shuffle, **options)


def batches_of(batches):
    return [batch.tolist() for (batch,) in batches]


def joined(lists):
    return [item for one in lists for item in one]


def numbers(rows):
    return dtd.DaskDataset(np.arange(rows))


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(budget, "_MOST_ROWS", 32)


def with_small_windows(test):
    test = settings(max_examples=30)(test)
    return pytest.mark.usefixtures("small_windows")(test)


LENGTHS = st.builds(
    lambda rows, most, seed: np.random.default_rng(seed).integers(0, most, rows) ** 2 // most,
    st.integers(0, 200),
    st.sampled_from([1, 7, 30, 60]),
    st.integers(0, 99),
)
SHUFFLES = st.sampled_from([False, True])


@with_small_windows
@given(
    LENGTHS, SHUFFLES, st.integers(1, 5), st.sampled_from([{}, {"pad": False}, {"drop_last": True}])
)
def test_each_row_comes_once_within_the_budget_in_as_many_steps_as_len(
    lengths, shuffle, ranks, tail
):
    if len(lengths) < 2 * ranks:
        tail = tail or {"pad": False}
    loaders = [loader(lengths, 120, ranks, rank, shuffle, **tail) for rank in range(ranks)]
    counts = list(map(len, loaders))
    assert max(counts) - min(counts) <= ("pad" in tail)
    for _ in range(2):
        seen = list(map(batches_of, loaders))
        assert list(map(len, seen)) == counts == list(map(len, loaders))
        assert all(len(batch) * lengths[batch].max() <= 120 for own in seen for batch in own)
        rows = sorted(row for own in seen for batch in own for row in batch)
        assert rows == (sorted(set(rows)) if "drop_last" in tail else list(range(len(lengths))))


@with_small_windows
@given(LENGTHS, SHUFFLES, st.integers(1, 9), st.integers(1, 4), st.integers(0, 6))
def test_a_state_resumes_on_any_number_of_ranks(lengths, shuffle, ranks, others, left):
    def make(ranks, rank, state=None):
        one = loader(lengths, 120, ranks, rank, shuffle, pad=True)
        one.load_state_dict(state) if state else one.set_epoch(2)
        return one

    whole = [batches_of(make(ranks, rank)) for rank in range(ranks)]
    stop, states = max(len(whole[0]) - left**2, 0), []
    for rank in range(ranks):
        batches = iter(one := make(ranks, rank))
        assert batches_of(islice(batches, stop)) == whole[rank][:stop]
        states.append(through_json(one.state_dict()))
        assert batches_of(make(ranks, rank, states[0])) == whole[rank][stop:]
    assert states == [states[0]] * ranks == [make(others, 0, states[0]).state_dict()] * ranks
    rest = [batches_of(make(others, rank, states[0])) for rank in range(others)]
    assert len(set(map(len, rest))) == 1
    batches = [batch for own in whole for batch in own[:stop]] + joined(rest)
    rows = [row for batch in batches for row in batch]
    assert set(rows) == set(range(len(lengths)))
    assert len(rows) == len(lengths) or all(len(own[-1]) == 1 for own in rest if own)


@with_small_windows
@given(RUNS, st.lists(st.sampled_from([None, 10, 25]), min_size=5, max_size=5))
def test_a_mixture_that_changes_inside_a_window_skips_and_repeats_no_row(runs, budgets):
    state, seen = None, []
    everything = dict.fromkeys(VALUES, 1)
    for (shares, _, count), max_tokens in zip(
        [*runs, (everything, None, 10**6)], [*budgets[: len(runs)], None], strict=True
    ):
        dataset, size = corpora(shares), len(seen) + 1400
        options = {"max_tokens": max_tokens, "lengths": np.arange(len(dataset)) % 9}
        one = dtd.DaskDataLoader(
            dataset,
            shuffle=False,
            proportions=shares,
            epoch_size=size,
            **options if max_tokens else {"batch_size": 20},
        )
        if state:
            one.load_state_dict(through_json(state))
        batches = iter(one)
        seen += joined(batches_of(islice(batches, count // 20)))
        state = one.state_dict()
    for name, own in by_member(seen).items():  # in order, so this is all that may have come
        assert sorted(own) == sorted(np.resize(VALUES[name], len(own)).tolist()), name


def test_log_normal_lengths_are_hardly_padded_and_sizes_are_in_random_order():
    lengths = log_normal(100_000)
    one = loader(lengths, 16384, dataset=numbers(len(lengths)))
    first, second = batches_of(one), batches_of(one)
    assert len(first) == len(second) == len(one) < 1.1 * lengths.sum() / 16384
    assert not set(map(tuple, first)) & set(map(tuple, second))
    assert sum(len(batch) * lengths[batch].max() for batch in first) < 1.02 * lengths.sum()
    sizes = np.log(list(map(len, first)))
    assert abs(np.corrcoef(sizes[:-1], sizes[1:])[0, 1]) < 0.1


def test_planning_takes_no_more_memory_for_more_rows():
    def peak(rows):
        lengths = np.resize(log_normal(10_000), rows)
        tracemalloc.start()
        one = loader(lengths, 8192, 64, 0, True, range(rows), collate_fn=len)
        assert sum(1 for _ in one) == len(one)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2_000_000) < 1.5 * peak(200_000)


def test_the_block_order_loads_each_chunk_once():
    lengths = log_normal(6000, most=500)
    dataset = dtd.DaskDataset(da.arange(6000, chunks=50, dtype="int64"), persist=False)
    one = loader(lengths, 1000, shuffle="block", dataset=dataset, pool_bytes=8000)
    assert sorted(joined(batches_of(one))) == list(range(6000))
    assert dataset.stats().chunk_loads == 120


@pytest.mark.parametrize("options", [{}, {"threads": 2}, {"num_workers": 2}])
def test_lengths_come_from_a_column_of_lists(options):
    lengths = log_normal(300, most=200)
    table = pd.DataFrame({"n": np.arange(300), "ids": [np.full(n, 7) for n in lengths]})
    dataset = dtd.DaskDataset.from_table(table, padding=0).subset(slice(None, None, -1))
    expected = batches_of(loader(lengths[::-1], 512))
    for column in (None, "ids"):
        one = dtd.DaskDataLoader(dataset, shuffle=True, max_tokens=512, lengths=column, **options)
        batches = list(one)
        assert [(299 - batch["n"]).tolist() for batch in batches] == expected
        for batch in batches:
            assert batch["ids"].numel() <= 512
            assert (batch["ids"] == 7).sum(1).tolist() == lengths[batch["n"].numpy()].tolist()


def test_the_batch_sampler_and_a_copy_give_the_same_batches():
    one = loader(torch.tensor(log_normal(500)), 4096, 2, 1)
    listed, indices = list(one.batch_sampler), one.sampler.generate_indices().tolist()
    one.set_epoch(0)
    assert listed == batches_of(pickle.loads(pickle.dumps(one))) == batches_of(one)
    assert indices == joined(listed)


def test_len_is_that_of_the_coming_epoch_where_rows_are_drawn():
    one = loader(log_normal(500), 4096, weights=np.ones(500))
    counts = [(len(one), {len(one) for _ in one}) for _ in range(6)]
    one.set_epoch(0)
    assert counts == [(count := sum(1 for _ in one), {count}) for _ in range(6)]
    assert len({count for count, _ in counts}) > 1


def test_rows_that_cannot_be_dealt_evenly_are_repeated_only_for_training():
    lengths = np.full(5, 10)
    assert [len(batches_of(loader(lengths, 10, 2, rank))) for rank in range(2)] == [3, 3]
    with pytest.raises(ValueError, match=r"last 5 batches have one row each.*pad=True"):
        list(loader(lengths, 10, 2, shuffle=False))


def test_a_state_inside_a_window_needs_the_same_budget():
    lengths = log_normal(500)
    batches = iter(one := loader(lengths, 4096))
    next(batches)
    plain = dtd.DaskDataLoader(range(500), 5, shuffle="stateless")
    for other in (loader(lengths, 5000), loader(lengths[::-1], 4096), plain):
        with pytest.raises(ValueError, match=r"resumes only the order.*budget is"):
            other.load_state_dict(one.state_dict())
    list(batches)
    plain.load_state_dict(one.state_dict())
    seen = torch.cat(list(islice(plain, 9))).tolist()
    one.load_state_dict(plain.state_dict())
    assert sorted(seen + joined(batches_of(one))) == list(range(500))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"lengths": [1, 11, 3]}, ValueError, "row 1 has length 11. Pass max_tokens=11"),
        ({"lengths": [1, 2]}, ValueError, "lengths must hold one value per row"),
        ({"lengths": [1, 2, -3]}, ValueError, "row 2 has -3"),
        ({"lengths": [1.5, 2, 3]}, TypeError, "must be integers"),
        ({"lengths": None}, ValueError, "pass lengths= an array"),
        ({"max_tokens": 0}, ValueError, "max_tokens must be at least 1"),
        ({"max_tokens": None}, ValueError, "Pass both"),
        ({"batch_size": 2}, ValueError, "batch_size=2 was given too"),
        ({"sampler": range(3)}, ValueError, "a sampler was given too"),
    ],
)
def test_misuse(options, error, message):
    with pytest.raises(error, match=message):
        dtd.DaskDataLoader(numbers(3), **{"max_tokens": 10, "lengths": [1, 2, 3], **options})


def test_an_epoch_too_long_to_count_has_no_len():
    one = loader(np.ones(3, int), 10, weights=np.ones(3), epoch_size=2**50)
    with pytest.raises(TypeError, match="Count the steps yourself"):
        len(one)
    assert len(next(iter(one))[0]) <= 10
