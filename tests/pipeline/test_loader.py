"""Right rows through the stock DataLoader, whether or not the read-ahead guesses right."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, Subset, random_split

import dask_torch_data as dtd
from tests.support.pairs import X, Y, rows_of

ROW_BYTES = X[0].nbytes + 8


@pytest.fixture(autouse=True)
def _several_spans():
    with dask.config.set({"torch-data.read-ahead": 2000 * ROW_BYTES}):
        yield


def loader_of(dataset, batch_size=10, seed=0, **options):
    sampler = dtd.DaskDistributedSampler(dataset, seed=seed)
    return DataLoader(dataset, batch_size, sampler=sampler, **options)


def order_of(loader):
    return loader.sampler.generate_indices().tolist()


def assert_read_ahead(dataset, epochs=1):
    stats = dataset.stats()
    assert stats.requests < 40 * epochs
    assert stats.bytes_fetched < 1.1 * stats.rows * ROW_BYTES


def test_epochs_cost_few_requests_no_extra_bytes_and_no_task(dataset, cluster):
    transitions = cluster.scheduler.transition_counter
    loader = loader_of(dataset)
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        assert rows_of(loader) == order_of(loader)
    assert_read_ahead(dataset, epochs=3)
    assert cluster.scheduler.transition_counter == transitions


def test_a_stalled_consumer_is_fetched_for_only_up_to_the_budget(dataset):
    batches = iter(loader_of(dataset))
    next(batches)
    assert rows_of(itertools.islice(batches, 60))
    assert dataset.stats().bytes_fetched < (610 + 2000 + 100) * ROW_BYTES


def test_batches_that_were_made_ready_are_counted_only_when_they_are_read(dataset):
    batches = iter(loader_of(dataset))
    assert len(rows_of(itertools.islice(batches, 3))) == dataset.stats().rows == 30
    dataset.close()
    with pytest.raises(ValueError, match="closed"):
        next(batches)


def test_a_transform_set_in_mid_epoch_applies_to_the_next_batch(dataset):
    loader = loader_of(dataset)
    batches = iter(loader)
    first = rows_of(itertools.islice(batches, 3))
    dataset.batch_transform = lambda batch: -batch[1]
    assert first + (-torch.cat(list(batches))).tolist() == order_of(loader)


def test_equal_batches_are_read_ahead_and_share_no_memory(dataset):
    sampler = dtd.PrefetchSampler([7, 8] * 500, dataset)
    for x, y in DataLoader(dataset, 2, sampler=sampler):
        assert rows_of([(x, y)]) == [7, 8]
        x.zero_()
    assert dataset.stats().requests < 40


def test_a_sampler_that_is_only_listed_fetches_nothing(dataset):
    assert len(list(dtd.DaskDistributedSampler(dataset))) == len(dataset)
    assert dataset.stats().requests == 0


def test_an_epoch_left_early(dataset):
    loader = loader_of(dataset)
    assert rows_of(itertools.islice(loader, 3)) == order_of(loader)[:30]
    loader.sampler.set_epoch(1)
    assert rows_of(loader) == order_of(loader)
    assert dataset.stats().requests < 60


@pytest.mark.parametrize("seed", [0, 1])
def test_two_loaders_on_one_dataset(dataset, seed):
    one, other = loader_of(dataset), loader_of(dataset, seed=seed)
    batches = list(zip(one, other, strict=True))
    assert rows_of(pair[0] for pair in batches) == order_of(one)
    assert rows_of(pair[1] for pair in batches) == order_of(other)
    assert_read_ahead(dataset, epochs=2)


def test_single_reads_in_mid_epoch_leave_the_read_ahead_alone(dataset):
    loader, seen = loader_of(dataset), []
    order = order_of(loader)
    for step, batch in enumerate(loader):
        seen += rows_of([batch])
        if step in (5, 50, 51, 200):
            for row in (17, order[len(seen) + 100]):
                assert rows_of([dataset[row]]) == [row]
    assert seen == order
    assert dataset.stats().requests < 60


def test_reading_the_very_next_row_in_mid_epoch(dataset):
    loader, seen = loader_of(dataset), []
    order = order_of(loader)
    for step, batch in enumerate(loader):
        seen += rows_of([batch])
        if step == 5:
            assert rows_of([dataset[order[60]]]) == [order[60]]
    assert seen == order
    assert dataset.stats().requests < 100


def test_a_loader_with_its_own_shuffle(dataset):
    unused = iter(dtd.DaskDistributedSampler(dataset))
    next(unused)
    assert sorted(rows_of(DataLoader(dataset, 100, shuffle=True))) == Y.tolist()


def test_no_batching(dataset):
    loader = loader_of(dataset, batch_size=None)
    assert rows_of(loader) == order_of(loader)
    assert_read_ahead(dataset)


def test_batches_of_changing_size(dataset):
    cuts = np.cumsum(random.Random(0).choices(range(1, 60), k=120))
    batches = [part.tolist() for part in np.split(Y[::-1], cuts) if len(part)]
    loader = DataLoader(dataset, batch_sampler=dtd.PrefetchSampler(batches, dataset))
    assert rows_of(loader) == Y[::-1].tolist()
    assert dataset.stats().requests < 60


def test_a_batch_larger_than_the_read_ahead(dataset):
    loader = loader_of(dataset, batch_size=2500)
    assert rows_of(loader) == order_of(loader)
    assert_read_ahead(dataset)


def test_a_consumer_that_reads_every_third_batch(dataset):
    batches = BatchSampler(dtd.DaskDistributedSampler(dataset), 10, drop_last=False)
    for indices in itertools.islice(batches, 1, None, 3):
        assert rows_of([dataset[indices]]) == indices
    assert dataset.stats().requests < 60


def test_a_users_collate_fn_gets_an_ordinary_list(dataset):
    def collate(rows):
        assert type(rows) is list
        rows.sort(key=lambda row: row[1])
        del rows[0]
        rows[0] = tuple(rows[0])
        return torch.utils.data.default_collate(rows)

    loader = loader_of(dataset, collate_fn=collate)
    assert (
        rows_of(loader) == np.sort(np.reshape(order_of(loader), (-1, 10)))[:, 1:].ravel().tolist()
    )
    assert_read_ahead(dataset)


class WithIndex(dtd.DaskDataset):
    def __getitem__(self, index):
        return *super().__getitem__(index), index


class Twice(dtd.DaskDataset):
    def __len__(self):
        return 2 * super().__len__()

    def __getitem__(self, index):
        return super().__getitem__(index // 2)


def test_a_subclasses_getitem_is_honoured(client):
    dataset = WithIndex(da.from_array(X, 500), da.from_array(Y, 500))
    loader = loader_of(dataset)
    batches = list(loader)
    assert rows_of((x, index) for x, _, index in batches) == order_of(loader)
    assert rows_of((x, y) for x, y, _ in batches) == order_of(loader)
    assert_read_ahead(dataset)


def test_a_subclass_may_have_indices_of_its_own():
    loader = loader_of(Twice(X[:50], Y[:50]))
    assert rows_of(loader) == [index // 2 for index in order_of(loader)]


@pytest.mark.parametrize("width", [6, 20_000])
def test_batches_may_be_changed_and_kept(client, width):
    x = np.arange(200, dtype="float32")[:, None].repeat(width, axis=1)
    dataset = dtd.DaskDataset(da.from_array(x, (30, -1)))
    sampler = dtd.DaskDistributedSampler(dataset, weights=np.ones(200), epoch_size=600)
    kept = [batch.neg_() for (batch,) in DataLoader(dataset, 8, sampler=sampler)]
    np.testing.assert_array_equal(torch.cat(kept), -x[sampler.generate_indices()])
    np.testing.assert_array_equal(dataset[:][0], x)


def test_an_index_out_of_range_fails_only_its_own_batch(dataset):
    batches = iter(DataLoader(dataset, 2, sampler=dtd.PrefetchSampler([1, -1, 2, 4000], dataset)))
    assert rows_of([next(batches)]) == [1, 3999]
    with pytest.raises(IndexError, match="4000"):
        next(batches)


def test_several_threads_read_one_dataset(dataset):
    def read(seed):
        if seed % 2:
            loader = loader_of(dataset, seed=seed // 4)
            return rows_of(loader) == order_of(loader)
        rows = np.random.default_rng(seed).integers(0, 4000, (20, 5)).tolist()
        dataset.prefetch(rows[seed])
        return all(rows_of([dataset[some]]) == some for some in rows)

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(read, range(8)))
    assert dataset.stats().rows == 4 * 4000 + 4 * 100


SPLITS = {
    "subset": lambda whole: (Subset(whole, list(range(3999, 0, -2))), Y[:0:-2]),
    "tensor": lambda whole: (Subset(whole, torch.arange(2000)), Y[:2000]),
    "nested": lambda whole: (Subset(Subset(whole, range(1000, 4000)), Y[:2000]), Y[1000:3000]),
    "random": lambda whole: (part := random_split(whole, [0.8, 0.2])[0], Y[part.indices]),
    "concat": lambda whole: (
        ConcatDataset([Subset(whole, range(3000, 4000)), Subset(whole, range(2000))]),
        np.r_[3000:4000, :2000],
    ),
    "added": lambda whole: (whole + Subset(whole, range(999)), np.r_[:4000, :999]),
}


@pytest.mark.parametrize("kind", SPLITS)
def test_splits_keep_the_read_ahead(dataset, kind):
    split, rows = SPLITS[kind](dataset)
    loader = loader_of(split)
    assert rows_of(loader) == rows[order_of(loader)].tolist()
    assert dataset.stats().requests < 100


def test_added_datasets_read_by_batches(dataset):
    sizes = []

    def note(batch):
        sizes.append(len(batch[1]))
        return batch

    local = torch.utils.data.TensorDataset(torch.from_numpy(X[:5]), torch.from_numpy(Y[:5]))
    whole = dataset.subset(slice(10), batch_transform=note) + dataset.subset(slice(20, 30)) + local
    assert isinstance(whole, ConcatDataset)
    loader = DataLoader(whole, batch_sampler=[[12, 3, 10, 4, 9], [-1, 21]])
    assert rows_of(loader) == [22, 3, 20, 4, 9, 4, 1]
    assert sizes == [3]
