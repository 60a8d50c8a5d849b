"""The samplers over a real cluster: what is fetched, and when."""

from itertools import islice

import dask
import dask.array as da
import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from torchdata.stateful_dataloader import StatefulDataLoader

import dask_torch_data as dtd
from dask_torch_data._order.modes import TorchShuffle
from tests.sampling.helpers import rows_of
from tests.support import wait_until

ROWS, BATCH = 20_000, 50
ROW_BYTES = 8
FEW_REQUESTS = ROWS // BATCH // 4  # with no read-ahead, each batch takes one or two

OURS = {
    "sequential": {"shuffle": False},
    "shuffled": {},
    "stateless": {"shuffle": "stateless"},
    "block": {"shuffle": "block", "pool_bytes": 8000 * ROW_BYTES},
    "weighted": {"weights": np.arange(ROWS) % 3},
}


@pytest.fixture
def dataset(client):
    """It has no cache, so every epoch fetches its rows and nothing else."""
    with dtd.DaskDataset(da.arange(ROWS, chunks=1000, dtype="int64"), cache=False) as dataset:
        yield dataset


def endless():
    while True:
        yield from torch.randint(ROWS, (100,)).tolist()


@pytest.mark.parametrize("mode", OURS)
def test_every_mode_reads_ahead_epoch_after_epoch(dataset, mode):
    sampler = dtd.DaskDistributedSampler(dataset, **OURS[mode])
    loader = DataLoader(dataset, BATCH, sampler=sampler)
    for count, epoch in enumerate([0, 1, 5], start=1):  # the last is not the one it expects
        sampler.set_epoch(epoch)
        assert rows_of(loader) == sampler.generate_indices().tolist()
        assert dataset.stats().requests < count * FEW_REQUESTS


def test_a_later_epoch_begins_with_large_fetches(dataset, asked_for, monkeypatch):
    monkeypatch.setattr("dask_torch_data._read.read_ahead._QUICK_SECONDS", 1000)
    monkeypatch.setattr("dask_torch_data._loader.iterator.IDLE_SECONDS", 1000)
    monkeypatch.setattr("dask_torch_data._loader.iterator._SPARE_SECONDS", 1000)
    loader = dtd.DaskDataLoader(dataset, BATCH)
    assert rows_of(loader) == list(range(ROWS))
    assert min(asked_for) == list(range(2 * BATCH))
    asked_for.clear()
    assert rows_of(loader) == list(range(ROWS))
    assert len(min(asked_for)) >= ROWS // 8


def test_the_next_epochs_permutation_is_drawn_before_it_is_needed(dataset, monkeypatch):
    def noting(self, seed, draw=TorchShuffle._permutation):
        drawn.append(seed)
        return draw(self, seed)

    drawn = []
    monkeypatch.setattr(TorchShuffle, "_permutation", noting)
    loader = dtd.DaskDataLoader(dataset, BATCH, shuffle=True)
    for epoch in range(2):
        rows_of(loader)
        wait_until(lambda last=epoch + 1: drawn == list(range(last + 1)))


def test_that_permutation_is_not_used_for_another_order(dataset):
    sampler = dtd.DaskDistributedSampler(dataset, 2, 0)
    loader = DataLoader(dataset, BATCH, sampler=sampler)
    for epoch, (name, value) in enumerate([("seed", 0), ("seed", 9), ("rank", 1)]):
        setattr(sampler, name, value)
        sampler.set_epoch(epoch)
        assert rows_of(loader) == sampler.generate_indices().tolist()
    sampler.set_epoch(3)
    sampler.load_state_dict(sampler.state_dict(consumed=9000))
    assert rows_of(loader) == sampler.generate_indices()[9000:].tolist()


@pytest.mark.parametrize(
    "make",
    [
        lambda: RandomSampler(range(ROWS)),
        lambda: WeightedRandomSampler(torch.arange(ROWS), ROWS),
        lambda: SubsetRandomSampler(torch.arange(-ROWS, 0)),
        endless,
    ],
    ids=["random", "weighted", "subset of negative tensors", "endless"],
)
@pytest.mark.parametrize("batched", [False, True])
def test_prefetch_sampler_reads_ahead(dataset, make, batched):
    torch.manual_seed(0)
    expected = list(islice(DataLoader(range(ROWS), BATCH, sampler=make()), ROWS // BATCH))
    torch.manual_seed(0)
    if batched:
        batches = dtd.PrefetchSampler(BatchSampler(make(), BATCH, drop_last=False), dataset)
        loader = DataLoader(dataset, batch_sampler=batches)
    else:
        loader = DataLoader(dataset, BATCH, sampler=dtd.PrefetchSampler(make(), dataset))
    assert rows_of(islice(loader, ROWS // BATCH)) == torch.cat(expected).tolist()
    assert dataset.stats().requests < FEW_REQUESTS


def assert_reads_only(rest, dataset, sampler):
    assert rows_of(DataLoader(dataset, BATCH, sampler=sampler)) == rest
    assert dataset.stats().rows == len(rest)
    assert dataset.stats().bytes_fetched == pytest.approx(len(rest) * ROW_BYTES, rel=0.2)


@pytest.mark.parametrize("mode", OURS)
def test_resuming_reads_no_skipped_row(dataset, mode):
    saved, sampler = (dtd.DaskDistributedSampler(dataset, **OURS[mode]) for _ in range(2))
    sampler.load_state_dict(saved.state_dict(consumed=ROWS - 500))
    assert_reads_only(saved.generate_indices()[-500:].tolist(), dataset, sampler)


def test_resuming_a_prefetch_sampler_reads_no_skipped_row(dataset):
    saved = dtd.PrefetchSampler(RandomSampler(dataset), range(ROWS))
    indices = iter(saved)
    list(islice(indices, ROWS - 500))
    sampler = dtd.PrefetchSampler(RandomSampler(dataset), dataset)
    sampler.load_state_dict(saved.state_dict())
    assert_reads_only(list(indices), dataset, sampler)


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_resumes_on_the_cluster(dataset, workers):
    def loader(ranks):
        sampler = dtd.DaskDistributedSampler(dataset, ranks, 0, shuffle="stateless")
        return StatefulDataLoader(dataset, 1000, sampler=sampler, num_workers=workers)

    first, second = loader(2), loader(1)
    rows_of(islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert rows_of(second) == second.sampler.generate_indices()[6000:].tolist()


@pytest.mark.parametrize("kind", ["name", "dask array", "tensor", "list"])
def test_weights_come_from_anywhere(dataset, kind):
    values = np.arange(ROWS) % 5 / 4
    dtd.publish("weights", da.from_array(values, chunks=7000))
    weights = {
        "name": "weights",
        "dask array": da.from_array(values, chunks=3000),
        "tensor": torch.from_numpy(values).requires_grad_(),
        "list": values.tolist(),
    }[kind]
    expected = dtd.DaskDistributedSampler(range(ROWS), weights=values).generate_indices()
    found = dtd.DaskDistributedSampler(dataset, weights=weights).generate_indices()
    assert np.array_equal(found, expected)


def test_an_unknown_name_of_weights_is_an_error(dataset):
    with pytest.raises(dtd.NameNotFoundError, match="wieghts"):
        dtd.DaskDistributedSampler(dataset, weights="wieghts")


def test_indices_that_are_not_read_are_not_all_fetched(client):
    source = da.zeros((20_000, 128), chunks=(1000, 128))
    with dask.config.set({"torch-data.read-ahead": "1MiB"}), dtd.DaskDataset(source) as dataset:
        for sampler in [
            dtd.DaskDistributedSampler(dataset),
            dtd.PrefetchSampler(RandomSampler(dataset), dataset),
        ]:
            assert sorted(sampler) == list(range(20_000))
        dataset[0]
        assert dataset.stats().bytes_fetched < source.nbytes / 2
