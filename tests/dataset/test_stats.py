"""`stats` counts loader workers too, and says what holds the training up."""

import os
import time
from functools import partial

import pytest
from torch.utils.data import DataLoader, Dataset, default_collate

import dask_torch_data as dtd
from dask_torch_data import _stats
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
