"""With ``shuffle=False``, each row comes once, and each rank makes as many steps as the others."""

from itertools import chain, islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import dask_torch_data as dtd
from tests.loader.support import Y


def loaders(rows, ranks, size, **options):
    dataset = dtd.DaskDataset(Y[:rows])
    return [
        dtd.DaskDataLoader(dataset, size, num_replicas=ranks, rank=rank, **options)
        for rank in range(ranks)
    ]


def batches_of(loader):
    return [batch.tolist() for (batch,) in loader]


def rows_of(shares):
    return sorted(chain(*chain(*shares)))


@settings(max_examples=100)
@given(ranks=st.integers(1, 4), extra=st.integers(0, 30), size=st.integers(2, 5))
def test_each_row_comes_once_in_equal_steps(ranks, extra, size):
    shares = list(map(batches_of, own := loaders(ranks + extra, ranks, size)))
    assert rows_of(shares) == list(range(ranks + extra))
    assert all(0 < len(batch) <= size for batch in chain(*shares))
    for loader, share in zip(own, shares, strict=True):
        assert len(loader) == len(share) == len(shares[0])
        assert batches_of(DataLoader(loader.dataset, batch_sampler=loader.batch_sampler)) == share


@settings(max_examples=100)
@given(ranks=st.integers(2, 4), extra=st.integers(0, 20), size=st.integers(2, 4), drawn=st.data())
def test_every_rank_saves_the_same_state_and_it_resumes_exactly(ranks, extra, size, drawn):
    own = loaders(ranks + extra, ranks, size)
    steps, running = drawn.draw(st.integers(1, len(own[0]))), list(map(iter, own))
    seen = [batches_of(islice(batches, steps)) for batches in running]
    assert all(loader.state_dict() == own[0].state_dict() for loader in own)
    (resumed,) = loaders(ranks + extra, 1, 7)
    resumed.load_state_dict(own[0].state_dict())
    assert rows_of([*seen, batches_of(resumed)]) == list(range(ranks + extra))


@given(ranks=st.integers(1, 4), rows=st.integers(0, 30), size=st.integers(1, 5))
def test_drop_last_repeats_no_row_and_keeps_the_steps_equal(ranks, rows, size):
    shares = list(map(batches_of, own := loaders(rows, ranks, size, drop_last=True)))
    assert rows_of(shares) == list(range(rows // (ranks * size) * ranks * size))
    assert {*map(len, shares), *map(len, own)} == {rows // (ranks * size)}


@pytest.mark.parametrize(("rows", "size"), [(7, 1), (7, None), (2, 8)])
def test_where_that_cannot_be_done_every_rank_asks(rows, size):
    for loader in loaders(rows, 3, size):
        with pytest.raises(ValueError, match=r"pad=True.*pad=False"):
            next(iter(loader))
    counts = [[len(list(one)) for one in loaders(rows, 3, size, pad=pad)] for pad in (True, False)]
    assert counts == ([[3, 3, 3], [3, 2, 2]] if rows == 7 else [[1, 1, 1], [1, 1, 0]])


def test_a_shuffled_epoch_is_padded():
    assert len(rows_of(map(batches_of, loaders(7, 3, 2, shuffle=True)))) == 9


def test_the_samplers_options_may_be_given_to_the_loader():
    dataset = dtd.DaskDataset(Y[:20]) + dtd.DaskDataset(Y[20:30])
    for options in (
        {"weights": Y[:30] % 2, "epoch_size": 12},
        {"proportions": [1, 3]},
        {"shuffle": "block", "pool_bytes": "1MB"},
    ):
        options = {"shuffle": True, "num_replicas": 2, "rank": 1, **options}
        expected = dtd.DaskDistributedSampler(dataset, **options).generate_indices().tolist()
        assert [*chain(*batches_of(dtd.DaskDataLoader(dataset, 4, **options)))] == expected
