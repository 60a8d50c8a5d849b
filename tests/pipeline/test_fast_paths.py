"""Each fast path gives the same rows as the slow one, so these tests check that it is taken."""

import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, Subset, default_collate

import dask_torch_data as dtd
from dask_torch_data._read.follower import Follower
from dask_torch_data._shipped import batching
from tests.support.pairs import X, Y, rows_of

SHAPES = {
    "alone": lambda dataset: dataset,
    "subset": lambda dataset: dataset.subset(Y[::-1]),
    "batch_transform": lambda dataset: dataset.subset(Y, batch_transform=tuple),
    "Subset": lambda dataset: Subset(Subset(dataset, Y[::-1]), range(4000)),
    "added": lambda dataset: dataset.subset(slice(1500)) + dataset.subset(slice(1500, None)),
    "Subset of added": lambda dataset: Subset(SHAPES["added"](dataset), Y[::-1]),
}


def loader_of(dataset, batch, **options):
    return DataLoader(dataset, batch, sampler=dtd.DaskDistributedSampler(dataset), **options)


def own_collate(rows):
    return default_collate(rows)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_batch_is_collated_whole(monkeypatch, shape, workers):
    def split(batch):
        raise RuntimeError("single rows were built")

    monkeypatch.setattr(batching, "split", split)
    dataset = SHAPES[shape](dtd.DaskDataset(X, Y))
    assert sorted(rows_of(loader_of(dataset, 200, num_workers=workers))) == Y.tolist()
    with pytest.raises(RuntimeError, match="single rows"):
        next(iter(loader_of(dataset, 200, collate_fn=own_collate)))


@pytest.mark.parametrize(
    "sources", [(X, Y), ({"x": X, "y": Y},), (pd.DataFrame({"x": X[:, 0], "y": Y}),)]
)
def test_most_small_batches_are_ready_before_they_are_asked_for(monkeypatch, sources):
    def noting(self, key, take_ready=Follower.take_ready):
        taken.append(take_ready(self, key))
        return taken[-1]

    taken = []
    monkeypatch.setattr(Follower, "take_ready", noting)
    loader = loader_of(dataset := dtd.DaskDataset(*sources), 4)
    batches = list(loader)
    assert sum(map(bool, taken)) > 0.85 * len(loader)
    order = loader.sampler.generate_indices().tolist()
    expected = list(DataLoader(dataset, 4, sampler=order, collate_fn=own_collate))
    torch.testing.assert_close(batches, expected, rtol=0, atol=0)


@pytest.mark.parametrize("batch", [20, 1000], ids=["through the pipe", "through a file"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_loader_workers_batch_is_packed(shape, batch):
    """A tensor that torch itself sends arrives in shared memory."""
    dataset = SHAPES[shape](dtd.DaskDataset(X, Y))
    batches = list(loader_of(dataset, batch, num_workers=1))
    assert sorted(rows_of(batches)) == Y.tolist()
    assert not any(tensor.is_shared() for batch in batches for tensor in batch)


def test_a_batch_that_is_not_packed_arrives_in_shared_memory():
    ((x, y),) = loader_of(dtd.DaskDataset(X, Y), 4000, num_workers=1, collate_fn=own_collate)
    assert x.is_shared() and y.is_shared()
