"""The prefetcher over a fake reader, whose fetches end when and how the test chooses."""

import dataclasses
from concurrent.futures import Future

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from dask_torch_data._pipeline.index_buffer import IndexWriter, Limits
from dask_torch_data._pipeline.prefetcher import Prefetcher


@dataclasses.dataclass
class Row:
    index: int
    handed_over: bool = False


@dataclasses.dataclass
class Rows:
    rows: list
    nbytes: int


class FakeReader:
    on_demand = has_functions = False

    def __init__(self, sizes):
        self._sizes, self.row_bytes = sizes, sizes.mean()

    def __len__(self):
        return len(self._sizes)

    def sizes(self, indices):
        return self._sizes[indices] if np.ptp(self._sizes) else self.row_bytes

    def fetch_ahead(self, indices, pool_bytes, cancelled, seeds):
        return Rows(list(map(Row, indices.tolist())), self._sizes[indices].sum())


class Loader:
    """Reads as a dataset does. It is also the prefetcher's executor."""

    def __init__(self, sizes, workers, budget):
        self.buffer = IndexWriter([1], Limits(1000, budget, 1, 1))
        self.prefetcher = Prefetcher(self.buffer, FakeReader(sizes), workers)
        self.prefetcher._executor = self
        self.order, self.jobs, self.rows_asked_for = [], {}, 0

    def submit(self, function, indices, *arguments):
        self.jobs[future := Future()] = lambda: function(indices, *arguments)
        self.rows_asked_for += len(indices)
        return future

    def run(self, future, outcome="rows"):
        if (job := self.jobs.pop(future, None)) and future.set_running_or_notify_cancel():
            if outcome == "error":
                future.set_exception(TimeoutError())
            else:
                future.set_result(job() if outcome == "rows" else None)

    def write(self, indices):
        self.buffer.write(np.array(indices, np.int64))
        self.order += indices
        self.buffer.hand_out(len(self.order))

    def begin(self, indices):
        """Return a function that ends the read, and tells whether the prefetcher had the rows."""
        prefetcher, array = self.prefetcher, np.array(indices, np.int64)
        if ready := prefetcher.take_ready(array.tobytes()):
            return lambda: hand_over(ready, indices)
        claims = prefetcher.claim(array.tobytes()) or prefetcher.seek(array)
        return lambda: bool(claims) and self._take(claims, indices)

    def _take(self, claims, indices):
        futures = [claim.fetch.future for claim in claims]
        for future in futures:
            self.run(future)
        came = all(not (one.cancelled() or one.exception()) and one.result() for one in futures)
        if came:
            parts = [fetch.future.result().rows[start:stop] for fetch, start, stop in claims]
            hand_over([row for part in parts for row in part], indices)
        self.prefetcher.advance(claims)
        self.prefetcher.make_ready(len(indices), 4, in_batches)
        return came


def in_batches(fetched, start, stop, count):
    size = (stop - start) // count
    return [fetched.rows[at : at + size] for at in range(start, stop, size)]


def hand_over(rows, indices):
    assert [row.index for row in rows] == indices
    for row in rows:
        assert not row.handed_over
        row.handed_over = True
    return True


LARGEST_READ = 12
reads = st.integers(1, LARGEST_READ)


class Prefetchers(RuleBasedStateMachine):
    loader = None

    @initialize(
        sizes=st.lists(st.sampled_from([10, 10, 40]), min_size=1, max_size=30),
        workers=st.sampled_from([1, 1, 2, 3]),
        budget=st.sampled_from([1, 1500, 10**6]),
        batch=st.integers(1, 6),
        seed=st.integers(0, 9),
    )
    def create(self, sizes, workers, budget, batch, seed):
        """With so few rows in the dataset, a read often matches at the wrong position."""
        self.loader = Loader(np.array(sizes), workers, budget)
        self.sizes, self.workers, self.budget, self.batch = sizes, workers, budget, batch
        self.random, self.position, self.unfinished = np.random.default_rng(seed), 0, []
        self.draw(600)

    def teardown(self):
        if self.loader:
            self.loader.buffer.close()

    def next_batch(self, size):
        indices = self.loader.order[self.position : self.position + size]
        self.position += size * self.workers
        return indices or [0]

    @rule(count=st.integers(1, 600))
    def draw(self, count):
        self.loader.write(self.random.integers(len(self.sizes), size=count).tolist())

    @rule(batches=st.integers(1, 60), longer=st.sampled_from([0, 0.1]))
    def read_on(self, batches, longer):
        for extra in self.random.random(batches) < longer:
            self.loader.begin(self.next_batch(self.batch + int(extra)))()
            self.the_budget_holds()

    @rule(size=reads)
    def read_another_size(self, size):
        self.loader.begin(self.next_batch(size))()

    @rule(distance=st.integers(-30, 30))
    def jump(self, distance):
        self.position = max(self.position + distance, 0)

    @rule(size=reads)
    def read_other_rows(self, size):
        self.loader.begin(self.random.integers(len(self.sizes), size=size).tolist())()

    @rule()
    def begin_a_read_in_another_thread(self):
        self.unfinished.append(self.loader.begin(self.next_batch(self.batch)))

    @precondition(lambda self: self.unfinished)
    @rule(which=st.integers(0, 5))
    def end_a_read_in_another_thread(self, which):
        self.unfinished.pop(which % len(self.unfinished))()

    @precondition(lambda self: self.loader.jobs)
    @rule(which=st.integers(1, 4), outcome=st.sampled_from(["rows", "nothing", "error"]))
    def end_a_fetch(self, which, outcome):
        self.loader.run(list(self.loader.jobs)[-which:][0], outcome)

    @rule(rows=st.integers(1, 100))
    def warm_up(self, rows):
        self.loader.prefetcher.warm_up(self.batch, rows)

    @precondition(lambda self: self.position > 300)
    @rule()
    def stop(self):
        self.loader.prefetcher.stop()
        assert all(future.cancelled() for future in self.loader.jobs)
        assert not self.loader.begin(self.next_batch(self.batch))()
        assert all(future.cancelled() for future in self.loader.jobs)

    @invariant()
    def the_budget_holds(self):
        """The next two batches are fetched even so, in a fetch of up to half of the budget."""
        pending = self.loader.prefetcher._pending
        indices = np.frombuffer(b"".join(fetch.index_bytes for fetch in pending), np.int64)
        batch = max(self.loader.prefetcher.cursor.batch, LARGEST_READ)
        most = 1.5 * self.budget / self.workers + 4 * batch * max(self.sizes)
        assert np.take(self.sizes, indices).sum() <= most


TestPrefetchers = Prefetchers.TestCase
TestPrefetchers.settings = settings(max_examples=100, stateful_step_count=25)


@given(st.integers(1, 3), st.integers(0, 2), reads, st.sampled_from([1, 1500, 10**6]))
def test_regular_reads_are_all_fetched_ahead_and_nothing_else_is(workers, worker, batch, budget):
    loader = Loader(np.full(1000, 10), workers, budget)
    try:
        loader.write(np.random.default_rng(0).permutation(1000).tolist())
        starts = range(worker % workers * batch, 1000, workers * batch)
        batches = [loader.order[start : start + batch] for start in starts]
        found = [loader.begin(indices)() for indices in batches]
    finally:
        loader.buffer.close()
    to_learn = int(workers > 1)
    assert found == [False] * to_learn + [True] * (len(batches) - to_learn)
    assert loader.rows_asked_for == sum(map(len, batches[to_learn:]))
