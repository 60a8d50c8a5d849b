"""`stats` counts loader workers too, and says what holds the training up."""

import os
import time
from functools import partial
from types import SimpleNamespace

import dask.array as da
import numpy as np
import pytest
from distributed import Client
from torch.utils.data import DataLoader, Dataset, default_collate

import dask_torch_data as dtd
from dask_torch_data import _stats
from dask_torch_data._sources import blocks
from tests.support import local_cluster
from tests.support.pairs import X, Y, rows_of


def stock(dataset, **options):
    return DataLoader(dataset, 50, sampler=dtd.DaskDistributedSampler(dataset), **options)


def slowly(batch):
    time.sleep(0.005)
    return batch


@pytest.mark.parametrize("method", ["fork", "forkserver"])
@pytest.mark.parametrize("make", [stock, lambda data, **kw: dtd.DaskDataLoader(data, 50, **kw)])
def test_loader_workers_are_added_in(dataset, make, method):
    other = dataset.subset(slice(100))
    loader = make(dataset, num_workers=2, multiprocessing_context=method)
    assert len(rows_of(loader)) == len(Y)
    dataset[:10]
    assert dataset.stats().rows == 10
    stats = dataset.stats(workers=True)
    assert stats.rows == len(Y) + 10
    assert stats.bytes_fetched > X.nbytes and stats.requests > 2
    assert "stats(workers=True)" in str(other.stats(workers=True))


def test_the_counters_file_does_not_grow_with_the_epochs_or_with_closed_datasets():
    def epochs(count):
        for _ in range(count):
            rows_of(stock(kept, num_workers=2))
            with kept.subset(slice(100)) as subset:
                rows_of(stock(subset, num_workers=2))
            assert subset.stats(workers=True).rows == 100
        return os.fstat(_stats.shared_file.own).st_size

    kept = dtd.DaskDataset(X[:200], Y[:200])
    assert epochs(1) == epochs(3)
    assert kept.stats(workers=True).rows == 4 * 200


def test_rows_that_a_wrapper_reads_are_counted_once():
    class Wrapper(Dataset):
        def __len__(self):
            return len(dataset)

        def __getitem__(self, index):
            return dataset[index]

    dataset = dtd.DaskDataset(X[:8], Y[:8])
    rows_of(dtd.DaskDataLoader(Wrapper(), 4))
    assert dataset.stats().rows == 8


def test_whole_batches_that_are_read_ahead_are_not_slow(dataset):
    rows_of(stock(dataset))
    assert (dataset.stats().slow_batches, dataset.stats().transform_seconds) == (0, 0)


def test_collating_row_by_row_is_named(dataset):
    rows_of(stock(dataset, collate_fn=lambda rows: default_collate(rows)))
    assert dataset.stats().slow_batches == 80
    assert "80 batches were collated row by row" in str(dataset.stats())


@pytest.mark.filterwarnings("ignore:This loader reads")
def test_reading_with_no_read_ahead_is_named(dataset):
    rows_of(DataLoader(dataset, 100, shuffle=True))
    assert "40 batches were read with no read-ahead" in str(dataset.stats())


@pytest.mark.parametrize(
    "make", [stock, *(partial(dtd.DaskDataLoader, batch_size=50, threads=n) for n in (None, 1))]
)
def test_a_slow_transform_is_named(make):
    dataset = dtd.DaskDataset(X, Y, batch_transform=slowly)
    rows_of(make(dataset))
    assert dataset.stats().transform_seconds >= 80 * 0.005
    assert "Training waited for transforms" in str(dataset.stats())


def test_a_slow_training_step_is_not_blamed_on_reading():
    dataset = dtd.DaskDataset(X, Y)
    for _ in dtd.DaskDataLoader(dataset, 400):
        time.sleep(0.1)
    assert str(dataset.stats()).endswith("Reading is not the bottleneck.")


def advice(dataset, batch_size=50, **options):
    """Read an epoch, and return what the report says after its figures."""
    for _ in dtd.DaskDataLoader(dataset, batch_size, **options):
        pass
    return "\n".join(str(dataset.stats(workers=True)).splitlines()[2:])


def slow_to_load(seconds=0.1, rows=400):
    def load(chunk):
        time.sleep(seconds)
        return chunk

    return da.arange(rows, chunks=40).map_blocks(load, meta=np.empty(0, int))


def test_a_pause_between_epochs_does_not_dilute_the_time(monkeypatch):
    dataset, clock = dtd.DaskDataset(X, Y, batch_transform=slowly), time.monotonic
    advice(dataset)
    monkeypatch.setattr(_stats, "time", SimpleNamespace(monotonic=lambda: clock() + 3600))
    assert "Training waited for transforms" in advice(dataset)


def test_rows_that_a_wrapper_fetches_one_by_one_are_named(client, monkeypatch):
    class Wrapper(Dataset):
        def __len__(self):
            return len(dataset)

        def __getitem__(self, index):
            return dataset[index]

    monkeypatch.setattr(_stats, "_MANY_SINGLE_ROWS", 100)
    with dtd.DaskDataset(da.arange(200, chunks=50), cache=False) as dataset:
        with pytest.warns(UserWarning, match="fetched one by one"):
            list(DataLoader(Wrapper(), 50, shuffle=True))
        assert str(dataset.stats()).endswith(_stats.ADVICE["single rows"])


def test_each_member_of_a_concatenation_does_not_dilute_the_time():
    members = [dtd.DaskDataset(X[:100], Y[:100]) for _ in range(20)]
    said = advice(dtd.concat(members), shuffle=True, after_collate=slowly)
    assert "Training waited for transforms" in said


@pytest.mark.parametrize("make", [stock, partial(dtd.DaskDataLoader, batch_size=50)])
def test_loader_workers_are_blamed_only_if_they_are_busy(make):
    def slower(batch):
        time.sleep(0.05)
        return batch

    dataset = dtd.DaskDataset(X[:500], Y[:500], batch_transform=slower)
    rows_of(make(dataset, num_workers=1))
    said = str(dataset.stats(workers=True))
    assert "raise num_workers" in said and "Training waited" not in said

    dataset = dtd.DaskDataset(X[:500], Y[:500], batch_transform=slower)
    for _ in make(dataset, num_workers=1):
        time.sleep(0.25)
    assert str(dataset.stats(workers=True)).endswith("Reading is not the bottleneck.")


def test_a_slow_function_of_map_rows_is_named(client):
    def function(row):
        time.sleep(0.01)
        return row

    there, here = (dtd.map_rows(one, function) for one in (da.arange(200, chunks=50), Y[:100]))
    with dtd.DaskDataset(there) as dataset:
        assert advice(dataset) == _stats.ADVICE["map_rows"]
    assert advice(dtd.DaskDataset(here)) == _stats.ADVICE["local map_rows"]


@pytest.mark.parametrize("shuffle", [False, "block"])
def test_slow_loading_is_not_blamed_on_an_order_that_loads_each_chunk_once(
    anywhere, request, shuffle
):
    cause = "loading" if request.node.callspec.params["anywhere"] == "cluster" else "local loading"
    with dtd.DaskDataset(slow_to_load(), persist=False) as dataset:
        assert advice(dataset, shuffle=shuffle) == _stats.ADVICE[cause]


@pytest.mark.filterwarnings("ignore:This order takes rows")
def test_an_order_that_loads_chunks_again_is_named_and_the_advice_helps(monkeypatch):
    monkeypatch.setattr(blocks, "_MODEST_POOL", 4 * 40 * 8)
    at_random, in_blocks = (
        dtd.DaskDataset(slow_to_load(0.01, 1600), persist=False) for _ in range(2)
    )
    assert advice(at_random, 10, shuffle=True) == _stats.ADVICE["reloading"]
    assert "block" not in advice(in_blocks, 10, shuffle="block")
    assert in_blocks.stats().chunk_loads == 40 < at_random.stats().chunk_loads / 2


@pytest.mark.filterwarnings("ignore:This order takes rows")
def test_a_shuffled_subset_that_fits_in_the_pool_is_not_said_to_reload(monkeypatch):
    monkeypatch.setattr(blocks, "_MODEST_POOL", 4 * 40 * 8)
    subset = dtd.DaskDataset(slow_to_load(0.2, 1600), persist=False).subset(slice(80))
    assert advice(subset, 10, shuffle=True) == _stats.ADVICE["local loading"]


def test_large_rows_are_blamed_on_the_way_that_they_come(client):
    wide = da.ones((400, 1 << 17), chunks=(100, -1), dtype="uint8")
    dtd.publish("wide", wide)
    with dtd.DaskDataset("wide") as dataset:
        assert advice(dataset, 200) == _stats.ADVICE["fetching"]
    with (
        Client(client.scheduler.address, direct_to_workers=False) as relayed,
        dtd.DaskDataset("wide", client=relayed) as dataset,
    ):
        assert advice(dataset, 200) == _stats.ADVICE["scheduler"]
    here = dtd.DaskDataset(np.ones((1600, 1 << 17), "uint8"))  # for enough batches to tell
    assert advice(here, shuffle=True) == _stats.ADVICE["copying"]


@pytest.mark.slow
def test_waiting_for_a_lost_worker_is_named():
    with local_cluster(1) as cluster, Client(cluster) as client:
        dataset = dtd.DaskDataset(slow_to_load())
        client.restart_workers(list(client.nthreads()))
        with dataset:
            assert advice(dataset) == _stats.ADVICE["recovering"]
