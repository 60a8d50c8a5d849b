import copy
import itertools
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from torchdata.stateful_dataloader import sampler as torchdata

import dask_torch_data as dtd
from tests.sampling.helpers import through_json

ROWS = range(3000)  # longer than the first piece that is drawn


def seeded():
    return torch.Generator().manual_seed(1)


SAMPLERS = {
    "random": lambda: RandomSampler(ROWS),
    "random with a generator": lambda: RandomSampler(ROWS, generator=seeded()),
    "with replacement": lambda: RandomSampler(ROWS, replacement=True, generator=seeded()),
    "weighted": lambda: WeightedRandomSampler(list(ROWS), 2000),
    "subset": lambda: SubsetRandomSampler(ROWS[::2]),
    "batches": lambda: BatchSampler(RandomSampler(ROWS), 7, drop_last=False),
    "distributed": lambda: DistributedSampler(ROWS, 2, 1),
    "distributed batches": lambda: BatchSampler(DistributedSampler(ROWS, 2, 1), 7, drop_last=True),
    "ours": lambda: dtd.DaskDistributedSampler(ROWS, 2, 1),
    "state on the sampler": lambda: torchdata.StatefulDistributedSampler(ROWS, 2, 1),
    "state on the iterator": lambda: torchdata.RandomSampler(ROWS, generator=seeded()),
    "list": lambda: list(ROWS[::-1]),
}


def plain_epochs(name, count):
    torch.manual_seed(0)
    sampler, epochs = SAMPLERS[name](), []
    for epoch in range(count):
        inner = getattr(sampler, "sampler", sampler)
        if hasattr(inner, "set_epoch"):
            inner.set_epoch(epoch)
        epochs.append(list(sampler))
    return epochs


def wrapped(name):
    return dtd.PrefetchSampler(SAMPLERS[name](), ROWS)


@pytest.mark.parametrize("name", SAMPLERS)
def test_order_length_and_epoch_are_the_wrapped_samplers(name):
    expected = plain_epochs(name, 3)
    torch.manual_seed(0)
    sampler = wrapped(name)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        iter(sampler)  # an unused iterator draws nothing
        assert list(sampler) == expected[epoch]
        assert len(sampler) == len(expected[epoch])


@pytest.mark.parametrize("steps", [0, 1, 50, "all"])
@pytest.mark.parametrize("name", SAMPLERS)
def test_it_resumes_at_what_it_handed_out_twice_over(name, steps):
    expected = plain_epochs(name, 3)
    torch.manual_seed(0)
    sampler = wrapped(name)
    list(sampler)
    sampler.set_epoch(1)
    seen = list(islice(sampler, len(sampler) if steps == "all" else steps))
    for more in [5, None]:
        state, sampler = sampler.state_dict(), wrapped(name)
        sampler.load_state_dict(state if name == "state on the iterator" else through_json(state))
        assert sampler.epoch == 1
        sampler.set_epoch(1)
        seen += islice(sampler, more)
    assert seen == expected[1]
    sampler.set_epoch(2)
    assert list(sampler) == expected[2]


@pytest.mark.parametrize("load_first", [True, False])
@pytest.mark.parametrize("name", SAMPLERS)
def test_a_finished_epoch_never_costs_the_next(name, load_first):
    expected = plain_epochs(name, 2)
    torch.manual_seed(0)
    first, sampler = wrapped(name), wrapped(name)
    first.set_epoch(0)
    list(first)
    calls = [lambda: sampler.load_state_dict(first.state_dict()), lambda: sampler.set_epoch(1)]
    for call in calls if load_first else reversed(calls):
        call()
    assert list(sampler) == expected[1]


def test_resuming_neither_needs_nor_disturbs_the_global_generator():
    sampler = wrapped("random")
    indices = iter(sampler)
    next(indices)
    again = wrapped("random")
    again.load_state_dict(sampler.state_dict())
    random_state = torch.manual_seed(123).get_state()
    assert list(again) == list(indices)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_consumed_undoes_what_loader_workers_drew_ahead():
    sampler, again = wrapped("batches"), wrapped("batches")
    batches = iter(DataLoader(ROWS, batch_sampler=sampler, num_workers=1))
    next(batches)
    again.load_state_dict(sampler.state_dict(consumed=1))
    assert list(islice(again, 4)) == [batch.tolist() for batch in islice(batches, 4)]


def endless():
    random = np.random.default_rng(0)
    while True:
        yield from random.integers(len(ROWS), size=100).tolist()


def test_an_endless_generator_goes_on_where_the_last_iteration_stopped():
    expected = list(islice(endless(), 30_000))
    sampler, again = dtd.PrefetchSampler(endless(), ROWS), dtd.PrefetchSampler(endless(), ROWS)
    seen = [index for steps in [10, 22_000, 1, 1, 2988] for index in islice(sampler, steps)]
    assert seen == expected[:25_000]
    again.load_state_dict(through_json(sampler.state_dict()))
    assert list(islice(again, 5000)) == expected[25_000:]
    with pytest.raises(ValueError, match="cannot start again"):
        sampler.load_state_dict(sampler.state_dict())
    assert sampler
    assert repr(sampler) == "<PrefetchSampler: generator, no length, epoch 0>"
    with pytest.raises(TypeError):
        len(sampler)


def test_endless_empty_batches_do_not_hang():
    assert next(iter(dtd.PrefetchSampler(itertools.repeat([]), ROWS))) == []


def test_a_batch_that_is_refilled_in_place_is_copied():
    def batches():
        batch = []
        for start in range(3):
            batch[:] = [start, start + 1]
            yield batch

    assert list(dtd.PrefetchSampler(batches(), ROWS)) == [[0, 1], [1, 2], [2, 3]]


@pytest.mark.parametrize("items", [[0, -1, 10**30], ["a", "b"], [(1, "x")], [[1], 2], [0.5], []])
def test_whatever_is_yielded_is_left_for_the_dataset_to_judge(items):
    assert list(dtd.PrefetchSampler(items, ROWS)) == items


def test_an_error_comes_after_the_indices_before_it():
    def failing():
        yield from range(5)
        raise OSError("no more")

    indices = iter(dtd.PrefetchSampler(failing(), ROWS))
    assert list(islice(indices, 5)) == list(range(5))
    with pytest.raises(OSError, match="no more"):
        next(indices)


def test_it_is_copied_in_mid_epoch():
    sampler = wrapped("distributed")
    sampler.set_epoch(2)
    indices = iter(sampler)
    first = next(indices)
    assert list(copy.deepcopy(sampler)) == [first, *indices]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (lambda: wrapped("subset"), "length is 1500 in the state and 3000 here"),
        (lambda: wrapped("random with a generator"), "differs in having a generator"),
        (SAMPLERS["ours"], "not a PrefetchSampler's state"),
    ],
)
def test_another_samplers_state_is_refused_and_changes_nothing(saved, message):
    sampler = wrapped("list")
    with pytest.raises(ValueError, match=message):
        sampler.load_state_dict(saved().state_dict())
    assert list(sampler) == list(ROWS[::-1])
