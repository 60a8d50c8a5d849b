"""The cursor against the patterns in which loader workers and ranks read."""

import itertools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from dask_torch_data._read.follower import Cursor

positions, sizes = st.integers(0, 200), st.integers(1, 8)


class Cursors(RuleBasedStateMachine):
    pattern = None  # origin, batch and stride

    @initialize(workers=st.integers(1, 4))
    def create(self, workers):
        self.cursor = Cursor(workers, 0)

    def observe(self, position, size):
        if found := self.cursor.observe(position, size):
            assert 0 < found[0] <= found[1]
            self.pattern = self.cursor.origin, self.cursor.batch, self.cursor.stride = (
                position,
                *found,
            )
        return found

    @rule(position=positions, size=sizes)
    def read_anywhere(self, position, size):
        self.observe(position, size)

    @rule(origin=positions, batch=sizes, ranks=st.integers(1, 3))
    def take_turns(self, origin, batch, ranks):
        """Whatever was read before, four turns are enough to learn the pattern."""
        stride = batch * self.cursor.workers * ranks
        for turn in range(3):
            self.observe(origin + turn * stride, batch)
        assert origin + 3 * stride in self.cursor.likely()
        assert self.observe(origin + 3 * stride, batch) == (batch, stride)

    @precondition(lambda self: self.pattern)
    @rule(size=sizes)
    def read_once_far_away(self, size):
        self.far = 3 * getattr(self, "far", 10_000)
        assert not self.cursor.observe(self.far + size, size)

    @precondition(lambda self: self.pattern)
    @rule(offset=positions, count=st.integers(1, 30))
    def predict(self, offset, count):
        origin, batch, stride = self.pattern
        ours = (at for at in itertools.count(origin) if (at - origin) % stride < batch)
        expected = list(itertools.islice(ours, offset, offset + count))
        assert list(self.cursor.positions(offset, count)) == expected
        begins_a_turn = batch == stride or offset % batch == 0
        number = self.cursor.number_of(expected[0], batch, stride)
        assert number == (offset if begins_a_turn else -1)


TestCursors = Cursors.TestCase
TestCursors.settings = settings(stateful_step_count=25)


def test_a_first_read_is_followed_at_once_only_if_it_is_this_workers_first_turn():
    assert Cursor(1, 0).observe(0, 8) == (8, 8) and Cursor(3, 2).observe(16, 8) == (8, 24)
    assert not Cursor(2, 1).observe(0, 8) and not Cursor(1, 0).observe(8, 8)
