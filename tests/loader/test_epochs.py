"""The loader against a plain model of epochs, with the stock loader's batches for each."""

import json
from itertools import islice

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch.utils import data

import dask_torch_data as dtd
from tests.loader.support import X, Y, plain
from tests.loader.test_against_stock import Decorated, Negated, Wrapper

ROWS, BATCH, BATCHES = 22, 4, 6

DATASETS = {
    "plain": lambda: dtd.DaskDataset(X, Y),
    "subclass": lambda: Decorated(X, Y),
    "wrapper": lambda: Wrapper(dtd.DaskDataset(X, Y)),
    "mask": lambda: dtd.DaskDataset(X, Y).subset(Y % 3 == 0),
    "joined": lambda: dtd.DaskDataset(X[:9], Y[:9]) + Negated(dtd.DaskDataset(X, Y), range(99)),
}
ORDERS = {
    "ours": lambda dataset: {"batch_size": BATCH, "shuffle": True},
    "torch's": lambda dataset: {
        "batch_size": BATCH,
        "sampler": data.DistributedSampler(dataset, 1, 0),
    },
    "ours in batches": lambda dataset: {
        "batch_sampler": OwnBatches(dtd.DaskDistributedSampler(dataset), BATCH, False)
    },
}


class OwnBatches(data.BatchSampler):
    pass


class Epochs(RuleBasedStateMachine):
    """A place is an epoch and a number of batches.

    ``coming`` is where the next iteration starts, and ``state`` where a saved one would.
    """

    order = None

    @initialize(kind=st.sampled_from(list(DATASETS)), threads=st.sampled_from([None, 2]))
    def open(self, kind, threads):
        self.dataset, self.threads = data.Subset(DATASETS[kind](), list(range(ROWS))), threads
        self.saved = []
        self.restart()

    def restart(self):
        options = ORDERS[self.order](self.dataset)
        self.loader = dtd.DaskDataLoader(self.dataset, threads=self.threads, **options)
        self.coming = self.state = (0, 0)
        self.loaded, self.may_peek = {}, True

    def expected(self):
        epoch, start = self.coming
        sampler = data.DistributedSampler(self.dataset, 1, 0)
        sampler.set_epoch(epoch)
        return plain(list(data.DataLoader(self.dataset, BATCH, sampler=sampler))[start:])[1]

    def begin(self):
        expected, (epoch, start) = self.expected(), self.coming
        self.coming, self.loaded = (epoch + 1, 0), {}
        return epoch, start, expected

    @precondition(lambda self: self.coming[1] < BATCHES)
    @rule()
    def peek(self, in_a_loop=False):
        assert plain(next(iter(self.loader))) == self.expected()[0]
        if not self.may_peek:
            epoch, start, _ = self.begin()
            self.state = self.state if in_a_loop else (epoch, start + 1)
        self.may_peek = False

    @rule(steps=st.integers(2, BATCHES + 1), peeks=st.integers(0, 3), saves=st.booleans())
    def iterate(self, steps, peeks, saves):
        epoch, start, expected = self.begin()
        batches = iter(self.loader)
        for step, batch in enumerate(islice(batches, steps), start=1):
            assert plain(batch) == expected[step - 1]
            self.state = epoch, start + step
            if step == 2:
                self.may_peek = True
                for _ in range(peeks):
                    self.peek(in_a_loop=True)
                if saves:
                    self.save()
        if steps > len(expected):
            assert self.state[1] == BATCHES or not expected
            self.state, self.may_peek = (epoch + 1, 0), True

    @rule(epoch=st.integers(0, 3))
    def set_epoch(self, epoch):
        self.loader.set_epoch(epoch)
        self.coming = self.state = epoch, self.loaded.get(epoch, 0)

    @rule()
    def save(self):
        self.saved.append((json.dumps(self.loader.state_dict()), self.state))

    @precondition(lambda self: self.saved)
    @rule(drawn=st.data())
    def load(self, drawn):
        text, place = drawn.draw(st.sampled_from(self.saved))
        state = json.loads(text)
        is_finished = state["exhausted"] or place[1] == BATCHES
        if is_finished or drawn.draw(st.booleans()):  # which does not undo a later set_epoch
            self.restart()
        self.loader.load_state_dict(state)
        self.coming = self.state = place
        self.loaded = {place[0] - 1: BATCHES} if state["exhausted"] else dict([place])

    @rule(first=st.integers(0, 60), in_place=st.booleans())
    def change_the_subset(self, first, in_place):
        indices = list(range(first, first + ROWS))
        if in_place:
            self.dataset.indices[:] = indices
        else:
            self.dataset.indices = indices


@pytest.mark.parametrize("order", ORDERS)
def test_any_sequence_of_iterating_peeking_saving_and_loading(order):
    machine = type("Machine", (Epochs,), {"order": order})
    run_state_machine_as_test(machine, settings=settings(max_examples=30, stateful_step_count=14))
