"""A transform's generator depends only on the seed, the epoch and the position in the order."""

import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import dask_torch_data as dtd
from tests.loader.support import ROWS, Y


def per_row(row, rng):
    return row[0], rng.random()


def per_batch(batch, *, rng):
    return batch[0], rng.random(len(batch[0]))


def with_globals(batch):
    return batch[0], torch.rand(len(batch[0])) + np.random.random() + random.random()


class Subclass(dtd.DaskDataset):
    def __getitem__(self, index):
        return super().__getitem__(index)


def noise(loader):
    return {int(y): float(value) for batch in loader for y, value in zip(*batch, strict=True)}


def loader_of(dataset, size=10, ranks=1, rank=0, seed=0, **options):
    sampler = dtd.DaskDistributedSampler(dataset, ranks, rank, seed=seed)
    return dtd.DaskDataLoader(dataset, size, sampler=sampler, **options)


@pytest.mark.parametrize("kind", ["plain", "joined", "subclass"])
def test_a_rows_generator_is_the_same_however_it_is_read(kind):
    dataset = (Subclass if kind == "subclass" else dtd.DaskDataset)(Y, transform=per_row)
    if kind == "joined":
        dataset = dataset.subset(slice(200)) + dataset.subset(slice(200, None))
    expected = noise(loader_of(dtd.DaskDataset(Y, transform=per_row), threads=0))
    assert len(set(expected.values())) == ROWS
    for options in (
        {"size": 7, "threads": 3},
        {"num_workers": 2},
        {"collate_fn": lambda r: [*zip(*r, strict=True)]},
    ):
        assert noise(loader_of(dataset, **options)) == expected
    ranks = [noise(loader_of(dataset, 16, 3, rank)) for rank in range(3)]
    assert ranks[0] | ranks[1] | ranks[2] == expected


@pytest.mark.parametrize(
    ("transforms", "options"),
    [
        ({"transform": per_row}, {}),
        ({"batch_transform": per_batch}, {}),
        ({"batch_transform": with_globals}, {"num_workers": 2}),
    ],
)
def test_a_resumed_run_repeats_the_augmentation_and_the_next_epoch_does_not(transforms, options):
    dataset = dtd.DaskDataset(Y, **transforms)
    first, resumed = (dtd.DaskDataLoader(dataset, 50, **options) for _ in range(2))
    batches = iter(first)
    list(islice(batches, 3))
    resumed.load_state_dict(first.state_dict())
    rest = noise(batches)
    assert noise(resumed) == rest
    assert len(set(rest.values())) == ROWS - 150
    for other in (resumed, dtd.DaskDataLoader(dataset, 50, seed=1, **options)):
        assert not set(noise(other).values()) & set(rest.values())


def test_elsewhere_it_follows_torchs_generator():
    dataset = dtd.DaskDataset(Y[:20], transform=per_row)
    epochs = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        epochs.append(noise(DataLoader(dataset, 5)))
    assert epochs[0] == epochs[1] != epochs[2]
    assert len(set(noise(DataLoader(dataset, 5, num_workers=2)).values())) == 20


def test_only_a_required_parameter_gets_one():
    class Module(torch.nn.Module):
        def forward(self, row, rng):
            return type(rng)

    assert dtd.DaskDataset(Y, transform=lambda row, rng=None: rng)[0] is None
    assert dtd.DaskDataset(Y, transform=lambda rng: rng)[0] == (0,)
    assert dtd.DaskDataset(Y, transform=Module())[0] is np.random.Generator


def test_the_generators_are_frozen():
    """A run that is resumed with a later release repeats its augmentation."""
    loader = dtd.DaskDataLoader(dtd.DaskDataset(Y[:2], transform=per_row), 2, seed=7)
    assert noise(loader) == {0: 0.670276915928708, 1: 0.2971742249923848}
