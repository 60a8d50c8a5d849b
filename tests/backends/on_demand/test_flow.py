"""Rows are fetched evenly, the first ones first, and across the ends of epochs."""

import itertools
import threading
import types

import dask
import dask.array as da
import numpy as np
import pytest
from torch.utils.data import Subset

import dask_torch_data as dtd
from dask_torch_data._loader import iterator
from dask_torch_data._read import read_ahead
from dask_torch_data._sources import row_reader
from tests.backends.on_demand.conftest import rows_of
from tests.support import wait_until
from tests.support.processes import wait_for_fetches

ROWS, BATCH = 400, 10


@pytest.fixture
def _always_in_time(monkeypatch):
    monkeypatch.setattr(iterator, "_SPARE_SECONDS", 0)
    monkeypatch.setattr(iterator, "IDLE_SECONDS", 1000)


def slow_epoch(loader):
    """Train so slowly that the fetches are always done."""
    batches = []
    for batch in loader:
        batches.append(batch)
        wait_for_fetches()
    return batches


def order_of(dataset, epoch):
    sampler = dtd.DaskDistributedSampler(dataset, shuffle="block")
    sampler.set_epoch(epoch)
    return list(sampler)


def test_a_large_budget_makes_no_fetch_that_must_be_split(asked_for):
    images = np.zeros((6000, 150_000), "u1")  # whose pages are never written
    with dask.config.set({"torch-data.read-ahead": "4GiB"}):
        assert sum(len(x) for (x,) in dtd.DaskDataLoader(dtd.DaskDataset(images), 50)) == 6000
    assert max(map(len, asked_for)) * images[0].nbytes <= row_reader._LARGEST_FETCH


def test_fetches_over_a_slow_link_grow_slowly(asked_for, monkeypatch):
    a_second_a_row = types.SimpleNamespace(monotonic=lambda: sum(map(len, asked_for)))
    monkeypatch.setattr(read_ahead, "time", a_second_a_row)
    wide = np.broadcast_to(np.arange(5000)[:, None], (5000, 1024))
    assert rows_of(dtd.DaskDataLoader(dtd.DaskDataset(wide), BATCH)) == list(range(5000))
    assert all(len(rows) <= max(10 * BATCH, rows[0] / 16) for rows in asked_for)
    assert len(asked_for) < 90


def test_the_first_batch_waits_for_few_other_chunks():
    loaded, lock = [], threading.Lock()

    def load(block_id):
        with lock:
            loaded.append(block_id[0])
        return np.array(block_id)

    rows = da.map_blocks(load, chunks=((1,) * ROWS,), meta=np.empty(0, int), name="numbers")
    with dtd.DaskDataset(rows, persist=False) as dataset:
        order = rows_of(dtd.DaskDataLoader(dataset, 4, "block"))
    assert sorted(loaded) == sorted(order) == list(range(ROWS))
    # Threads may overtake each other, so this looks at most of the chunks and not at all.
    assert np.median([loaded.index(row) for row in order[:8]]) < 30
    assert np.median([abs(loaded.index(row) - place) for place, row in enumerate(order)]) < 40


@pytest.mark.usefixtures("_always_in_time")
class TestHeadStart:
    @pytest.fixture
    def dataset(self, storage):
        with dtd.DaskDataset(storage.array(rows=ROWS), persist=False) as dataset:
            yield dataset

    def test_it_is_used_and_each_epoch_loads_anew(self, anywhere, dataset, storage, asked_for):
        loader = dtd.DaskDataLoader(dataset, BATCH, shuffle="block")
        slow_epoch(loader)
        assert sum(map(len, asked_for)) == ROWS  # one epoch may be all that is wanted
        slow_epoch(loader)
        early = list(itertools.chain(*asked_for))[2 * ROWS :]
        assert early and set(early) == set(order_of(dataset, 2)[: len(early)])
        assert loader.state_dict()["epoch"] == 1
        wait_until(lambda: dataset.stats().chunk_loads == 3 * 4)
        iterator._SPARE_SECONDS = 1000
        assert rows_of(slow_epoch(loader)) == order_of(dataset, 2)
        assert sum(map(len, asked_for)) == 3 * ROWS
        assert set(storage.reads().values()) == {3}

    def test_another_epoch_may_be_chosen(self, dataset):
        loader = dtd.DaskDataLoader(dataset, BATCH, shuffle="block")
        slow_epoch(loader), slow_epoch(loader)
        loader.set_epoch(7)
        assert rows_of(slow_epoch(loader)) == order_of(dataset, 7)

    def test_a_peek_stays_a_peek(self, dataset):
        loader = dtd.DaskDataLoader(dataset, BATCH, shuffle="block")
        slow_epoch(loader), slow_epoch(loader)
        state = loader.state_dict()
        assert rows_of([next(iter(loader))]) == order_of(dataset, 2)[:BATCH]
        assert loader.state_dict() == state
        assert rows_of(slow_epoch(loader)) == order_of(dataset, 2)

    def test_a_subset_may_change(self, dataset):
        loader = dtd.DaskDataLoader(subset := Subset(dataset, list(range(200))), BATCH)
        slow_epoch(loader), slow_epoch(loader)
        subset.indices = list(range(200, 400))
        assert rows_of(slow_epoch(loader)) == subset.indices

    def test_one_that_is_not_used_is_freed(self, dataset):
        loader = dtd.DaskDataLoader(dataset, BATCH, shuffle="block")
        slow_epoch(loader)
        batches = iter(loader)
        slow_epoch(itertools.islice(batches, len(loader)))
        assert len(dataset._reader.reading_ahead) == 2
        iterator.IDLE_SECONDS = 0
        assert not list(batches)
        wait_until(lambda: not dataset._reader.reading_ahead)
