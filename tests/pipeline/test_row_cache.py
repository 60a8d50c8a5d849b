"""The row cache against a list of fetches."""

import dataclasses
import threading
from concurrent.futures import Future

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from dask_torch_data._read.reader import Fetch as Started
from dask_torch_data._read.reader import RowCache

rows = st.lists(st.integers(0, 30), min_size=1, max_size=16)
READ_NOW = -1


@dataclasses.dataclass
class Fetch:
    """Each row holds its index and the number of the fetch that brought it."""

    number: int
    indices: list
    failed: bool
    cancelled: threading.Event = dataclasses.field(default_factory=threading.Event)

    def pick(self, places):
        return np.array([[self.indices[place], self.number] for place in places])


class RowCaches(RuleBasedStateMachine):
    @initialize(limit=st.sampled_from([1, 20, 1000]))
    def create(self, limit):
        self.cache, self.limit, self.fetches, self.kept = RowCache(), limit, [], []

    @rule(indices=rows, failed=st.sampled_from([False, False, True]))
    def add(self, indices, failed):
        fetch, future = Fetch(len(self.fetches), sorted(set(indices)), failed), Future()
        future.set_result(None if failed else [fetch])
        nbytes = len(fetch.indices)
        self.cache.add(
            Started(np.array(fetch.indices), future, fetch.cancelled, nbytes), self.limit
        )
        self.fetches.append(fetch)
        self.kept.append(fetch)
        while len(self.kept) > 2 and sum(len(one.indices) for one in self.kept) > self.limit:
            del self.kept[0]

    @rule(indices=rows)
    def read(self, indices):
        newest = {index: fetch for fetch in self.kept for index in fetch.indices}
        origins = {index: fetch.number for index, fetch in newest.items() if not fetch.failed}
        asked_for = []

        def read_now(lacking):
            asked_for.append(lacking.tolist())
            return [np.array([[index, READ_NOW] for index in lacking])]

        (batch,) = self.cache.read(np.array(indices), Future.result, read_now)
        assert batch.tolist() == [[index, origins.get(index, READ_NOW)] for index in indices]
        lacking = [index for index in indices if index not in origins]
        assert asked_for == ([lacking] if lacking else [])
        assert self.cache.has_all(np.array(indices)) == (set(indices) <= newest.keys())

    @rule()
    def clear(self):
        self.cache.clear()
        self.kept = []

    @invariant()
    def only_dropped_fetches_are_cancelled(self):
        assert [one for one in self.fetches if not one.cancelled.is_set()] == self.kept
        assert bool(self.cache) == bool(self.kept)


TestRowCaches = RowCaches.TestCase
TestRowCaches.settings = settings(stateful_step_count=40)
