"""Both samplers under torchdata's loader, which calls them in an order of its own."""

import copy
from itertools import islice

import pytest
import torch
from torch.utils.data import BatchSampler, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import dask_torch_data as dtd
from tests.sampling.helpers import MODES, order_of, rows_of, samplers

pytestmark = [
    pytest.mark.filterwarnings("ignore:'set_vital' is deprecated"),
    pytest.mark.filterwarnings("error:Epoch .* is starting again"),
]

LOADERS = {
    "no workers": {},
    "workers": {"num_workers": 1},
    "persistent workers": {"num_workers": 2, "persistent_workers": True},
}


def loader_of(sampler, batch_size=4, **options):
    return StatefulDataLoader(sampler.dataset, batch_size, sampler=sampler, **options)


def state_after(loader, steps):
    """``steps=None`` runs past the last batch, so that the loader knows it has ended."""
    rows_of(islice(loader, steps))
    return copy.deepcopy(loader.state_dict())


def epochs_of(loader, *epochs):
    found = []
    for epoch in epochs:
        loader.sampler.set_epoch(epoch)
        found.append(rows_of(loader))
    return found


def saved_in_epoch_1(make, steps, **options):
    loader = loader_of(make(), **options)
    epochs_of(loader, 0)
    loader.sampler.set_epoch(1)
    return state_after(loader, steps)


def resumed(sampler, state, **options):
    loader = loader_of(sampler, **options)
    loader.load_state_dict(state)
    return loader


@pytest.mark.parametrize("steps", [1, 3, None])
@pytest.mark.parametrize("kind", LOADERS)
def test_it_finishes_the_saved_epoch_and_goes_on(kind, steps):
    make = samplers("shuffled", 10)
    loader = resumed(make(), saved_in_epoch_1(make, steps, **LOADERS[kind]), **LOADERS[kind])
    assert epochs_of(loader, 1, 2) == [order_of(make, 1)[4 * (steps or 3) :], order_of(make, 2)]


@pytest.mark.parametrize(("steps", "drop_last"), [(3, False), (None, False), (None, True)])
@pytest.mark.parametrize("kind", ["no workers", "workers"])
def test_a_finished_epoch_never_costs_the_next(kind, steps, drop_last):
    make, options = samplers("shuffled", 10), {"drop_last": drop_last, **LOADERS[kind]}
    loader = resumed(make(), saved_in_epoch_1(make, steps, **options), **options)
    assert epochs_of(loader, 2) == [order_of(make, 2)[: 8 if drop_last else 10]]


@pytest.mark.parametrize("kind", ["no workers", "workers"])
def test_with_no_set_epoch_an_ended_loader_starts_whole(kind):
    make = samplers("sequential", 10)
    state = state_after(loader_of(make(), **LOADERS[kind]), None)
    assert rows_of(resumed(make(), state, **LOADERS[kind])) == list(range(10))


@pytest.mark.parametrize("kind", ["no workers", "workers"])
def test_a_state_from_before_the_first_batch_loses_nothing(kind):
    make = samplers("shuffled", 10)
    loader = loader_of(make(), **LOADERS[kind])
    epochs_of(loader, 0)
    loader.sampler.set_epoch(1)
    iter(loader)
    loader = resumed(make(), loader.state_dict(), **LOADERS[kind])
    assert epochs_of(loader, 1) == [order_of(make, 1)]


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize(("mode", "workers"), [*((mode, 0) for mode in MODES), ("stateless", 2)])
def test_it_resumes_twice_on_other_numbers_of_ranks(mode, workers, batch_size):
    make, options = samplers(mode, 40), {"num_workers": workers, "batch_size": batch_size}
    first = state_after(loader_of(make(2, 1), **options), 3)
    second = state_after(resumed(make(3, 0), first, **options), 2)
    rest = rows_of(resumed(make(), second, **options))
    assert rest == order_of(make)[(2 * 3 + 3 * 2) * (batch_size or 1) :]


@pytest.mark.parametrize("steps", [1, None])
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("kind", ["no workers", "workers"])
def test_a_prefetch_sampler_resumes(kind, batched, steps):
    dataset = [(row,) for row in range(30)]

    def new_loader():
        inner = RandomSampler(dataset, generator=torch.Generator().manual_seed(1))
        if not batched:
            return loader_of(dtd.PrefetchSampler(inner, dataset), **LOADERS[kind])
        batches = dtd.PrefetchSampler(BatchSampler(inner, 4, drop_last=False), dataset)
        return StatefulDataLoader(dataset, batch_sampler=batches, **LOADERS[kind])

    plain = RandomSampler(dataset, generator=torch.Generator().manual_seed(1))
    epochs = [list(plain) for _ in range(4)]
    loader, again = new_loader(), new_loader()
    assert rows_of(loader) == epochs[0]
    again.load_state_dict(state_after(loader, steps))
    assert [rows_of(again), rows_of(again)] == ([epochs[1][4:], epochs[2]] if steps else epochs[2:])
