"""Leases against a model, on a clock that the test moves."""

from types import SimpleNamespace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule

from dask_torch_data._shipped.chunks import leases

PATIENCE = 10
NBYTES = [1, 1, 2, 3, 5, 8, 1, 2]
owners = st.sampled_from("abc")


def nbytes(chunks):
    return sum(NBYTES[chunk] for chunk in chunks)


class Leases(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.now, self.patch = 0, pytest.MonkeyPatch()
        self.patch.setattr(leases, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.leases = leases.Leases(PATIENCE)
        self.chunks, self.renewed = {}, {}  # by owner
        self.last_leased, self.updates = {}, 0  # for each chunk in memory, by which update

    def teardown(self):
        self.patch.undo()

    @rule(seconds=st.integers(1, PATIENCE))
    def wait(self, seconds):
        self.now += seconds

    @rule(owner=owners)
    def renew(self, owner):
        self.leases.renew(owner)
        self.renewed[owner] = self.now

    @rule(owner=owners)
    def leave(self, owner):
        self.update(owner, [], None)

    @rule(
        owner=owners,
        chunks=st.lists(st.integers(0, len(NBYTES) - 1), unique=True, max_size=4),
        spare=st.integers(0, 12),
    )
    def update(self, owner, chunks, spare):
        kept = self.leases.update(owner, {chunk: NBYTES[chunk] for chunk in chunks}, spare)
        self.chunks[owner], self.renewed[owner] = chunks, self.now
        self.chunks = {
            k: v for k, v in self.chunks.items() if self.now - self.renewed[k] < PATIENCE
        }
        leased = set().union(*self.chunks.values())
        assert len(kept) == len(set(kept)) and set(kept[: len(leased)]) == leased
        if leased == set(chunks) and sum(map(bool, self.chunks.values())) == 1:
            assert kept[: len(chunks)] == chunks

        extra, age = kept[len(leased) :], self.last_leased
        dropped = age.keys() - kept
        assert set(extra) <= age.keys()
        assert all(age[gone] <= age[chunk] for gone in dropped for chunk in extra)
        if spare is None:
            assert not (dropped if leased else extra)
        else:
            assert nbytes(extra) <= spare
            assert not dropped or nbytes(extra) + max(NBYTES[chunk] for chunk in dropped) > spare
        self.updates += 1
        self.last_leased = {one: self.updates if one in leased else age[one] for one in kept}


TestLeases = Leases.TestCase
TestLeases.settings = settings(stateful_step_count=30)
