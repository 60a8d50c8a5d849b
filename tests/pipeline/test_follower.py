"""Whatever is read beside a running sampler, the rows are right, and regular reads are ahead."""

from itertools import islice
from unittest import mock

import dask
import dask.array as da
import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import dask_torch_data as dtd
from dask_torch_data._read.rows import Rows
from tests.support.processes import wait_for_fetches

ROWS = 3000

moves = st.tuples(st.sampled_from(["on", "on", "skip", "back", "stray"]), st.integers(1, 40))


@given(moves=st.lists(moves, max_size=60), budget=st.sampled_from([64, 4000, 10**6]))
def test_any_reads_get_their_own_rows(moves, budget):
    with dask.config.set({"torch-data.read-ahead": budget}):
        dataset = dtd.DaskDataset(np.arange(ROWS))
        running = iter(dtd.DaskDistributedSampler(dataset))
        order, at = list(islice(running, ROWS - 1)), 0
        for move, size in moves:
            at = {"skip": at + size, "back": max(at - size, 0)}.get(move, at)
            indices = sorted(order[at : at + size]) if move == "stray" else order[at : at + size]
            assert dataset[indices][0].tolist() == indices
            at += size * (move != "stray")
        assert len(dataset._reader.reading_ahead) <= 1
        del running
        assert not (dataset._reader.followers or dataset._reader.reading_ahead)


def test_of_batches_that_ranks_take_in_turns_only_this_ranks_are_fetched():
    dataset = dtd.DaskDataset(np.arange(ROWS))
    running = iter(dtd.DaskDistributedSampler(dataset))
    own = np.fromiter(running, int, ROWS - 30).reshape(-1, 10)[1::3].tolist()
    for indices in own:
        assert dataset.__getitems__(indices) == [(index,) for index in indices]
    wait_for_fetches()
    stats = dataset.stats()
    assert stats.requests < len(own) / 5 and stats.bytes_fetched < 1.05 * 8 * stats.rows


def test_no_batch_is_joined_from_two_fetches(monkeypatch):
    """With so small a pool, the sampler writes few indices at a time, and ends within batches."""
    joins = mock.Mock(wraps=Rows.joined)
    monkeypatch.setattr(Rows, "joined", joins)
    with dtd.DaskDataset(da.arange(ROWS, chunks=20), persist=False) as dataset:
        sampler = dtd.DaskDistributedSampler(dataset, shuffle="block", pool_bytes=4000)
        rows = torch.cat([batch for (batch,) in DataLoader(dataset, 16, sampler=sampler)])
        assert sorted(rows.tolist()) == list(range(ROWS))
        assert not joins.called and not dataset.stats().slow_batches
