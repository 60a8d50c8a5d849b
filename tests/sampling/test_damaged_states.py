"""A damaged state is refused when it is loaded, and the sampler stays as it was."""

import copy
from itertools import cycle, islice

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, RandomSampler

import dask_torch_data as dtd

ROWS = range(20)
JUNK = ["text", 1.5, [[]], {"a": 1}, np.arange(3), torch.ones(2), 10**30, -(10**30)]
MAKERS = {
    "shuffled": lambda: dtd.DaskDistributedSampler(ROWS),
    "weighted": lambda: dtd.DaskDistributedSampler(ROWS, weights=np.ones(20)),
    "own generator": lambda: dtd.PrefetchSampler(
        RandomSampler(ROWS, generator=torch.Generator().manual_seed(1)), ROWS
    ),
    "global generator": lambda: dtd.PrefetchSampler(
        BatchSampler(RandomSampler(ROWS), 2, False), ROWS
    ),
    "nested": lambda: dtd.PrefetchSampler(dtd.DaskDistributedSampler(ROWS), ROWS),
}


def damaged(value):
    """Yield copies of a state, each with one fault."""
    yield from JUNK
    if isinstance(value, str) and len(value) > 100:
        yield from (value[:-1], value[:400], "")
    if isinstance(value, list | tuple):
        yield from ([fault] for item in value for fault in damaged(item))
    if isinstance(value, dict):
        for key in value:
            yield {other: value[other] for other in value if other != key}
            if key != "iterator":  # any value may be some iterator's state
                yield from ({**value, key: fault} for fault in damaged(value[key]))


@pytest.mark.parametrize("kind", MAKERS)
def test_every_damaged_field_is_refused(kind):
    first, sampler = MAKERS[kind](), MAKERS[kind]()
    first.set_epoch(2)
    items = iter(first)
    list(islice(items, 3))
    state = first.state_dict()
    sampler.load_state_dict(copy.deepcopy(state))
    for fault in damaged(state):
        with pytest.raises((TypeError, ValueError), match="state") as raised:
            sampler.load_state_dict(fault)
        assert len(str(raised.value)) < 500
        assert sampler.state_dict() == state
    assert list(sampler) == list(items)


class Endless:
    """Has the length of one pass, as endless samplers often do."""

    def __iter__(self):
        return cycle(ROWS)

    def __len__(self):
        return len(ROWS)


def after(count, state):
    return {**state, "position": count, "replay": [{**state["replay"][0], "count": count}]}


def test_a_count_that_would_take_hours_to_reach_is_refused():
    sampler = dtd.PrefetchSampler(Endless(), ROWS)
    with pytest.raises(ValueError, match=f"count must be .* but it is {10**15}"):
        sampler.load_state_dict(after(10**15, sampler.state_dict()))
    assert next(iter(sampler)) == 0


def test_an_endless_sampler_resumes_beyond_its_length():
    first, sampler = (dtd.PrefetchSampler(Endless(), ROWS) for _ in range(2))
    list(islice(first, 45))
    sampler.load_state_dict(first.state_dict())
    assert next(iter(sampler)) == 5


@pytest.mark.parametrize("wrapped", [ROWS, iter(ROWS)])
def test_a_sampler_that_ends_before_the_saved_count_is_an_error(wrapped):
    sampler = dtd.PrefetchSampler(wrapped, ROWS)
    sampler.load_state_dict(after(21, sampler.state_dict()))
    with pytest.raises(ValueError, match="ended before 21 items"):
        list(sampler)
