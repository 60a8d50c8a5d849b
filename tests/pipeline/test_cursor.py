"""The cursor against the patterns in which loader workers and ranks read."""

import itertools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from dask_torch_data._pipeline.cursor import Cursor

positions, sizes = st.integers(0, 200), st.integers(1, 8)


class Cursors(RuleBasedStateMachine):
    pattern = None  # origin, batch and stride

    @initialize(workers=st.integers(1, 4))
    def create(self, workers):
        self.cursor = Cursor(workers)

    @rule(position=positions, size=sizes)
    def read_anywhere(self, position, size):
        cursor = self.cursor
        before = cursor.batch, cursor.stride
        if cursor.observe(position, size):
            assert 0 < cursor.batch <= cursor.stride
            self.pattern = position, cursor.batch, cursor.stride
        else:
            assert (cursor.batch, cursor.stride) == before

    @rule(origin=positions, batch=sizes, ranks=st.integers(1, 3))
    def take_turns(self, origin, batch, ranks):
        """Whatever was read before, four turns are enough to learn the pattern."""
        stride = batch * self.cursor.workers * ranks
        for turn in range(3):
            self.cursor.observe(origin + turn * stride, batch)
        assert origin + 3 * stride in self.cursor.likely()
        assert self.cursor.observe(origin + 3 * stride, batch)
        self.pattern = origin, batch, stride

    @precondition(lambda self: self.pattern)
    @rule(size=sizes)
    def read_once_far_away(self, size):
        self.far = 3 * getattr(self, "far", 10_000)
        assert not self.cursor.observe(self.far + size, size)

    @precondition(lambda self: self.pattern)
    @rule(offset=positions, count=st.integers(1, 30))
    def predict(self, offset, count):
        origin, batch, stride = self.pattern
        ours = (at for at in itertools.count(origin + offset) if (at - origin) % stride < batch)
        assert list(self.cursor.positions(origin + offset, count)) == [
            *itertools.islice(ours, count)
        ]
        assert self.cursor.share == batch / stride


TestCursors = Cursors.TestCase
TestCursors.settings = settings(stateful_step_count=25)


def test_only_a_loader_with_no_workers_is_followed_from_its_first_read():
    assert Cursor(1).observe(0, 8)
    assert not Cursor(2).observe(0, 8) and not Cursor(1).observe(8, 8)
