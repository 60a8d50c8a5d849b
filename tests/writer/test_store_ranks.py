"""Ranks write a store with no cluster, are killed, and go on in another number."""

import multiprocessing
import tempfile
from pathlib import Path

import pytest

import dask_torch_data as dtd
from tests.support import ROOT, torchrun
from tests.writer import to_store
from tests.writer.support import ROWS
from tests.writer.test_store import ALL, assert_does_not_open, begin

pytestmark = pytest.mark.slow

_FORKSERVER = multiprocessing.get_context("forkserver")


@pytest.fixture
def store(tmp_path):
    return tmp_path / "scores.zarr"


def predicted(log):
    return sorted(int(row) for path in Path(log).iterdir() for row in path.read_text().split())


def run(store, *ranks, timeout=60, folder=None):
    """Start a rank for each dict of options. Return how each ended, and the predicted rows."""
    log, started, outcomes = tempfile.mkdtemp(dir=folder or store.parent), [], []
    for rank, options in enumerate(ranks):
        ours, theirs = _FORKSERVER.Pipe()
        arguments = theirs, rank, len(ranks), timeout, (store, log), options
        process = _FORKSERVER.Process(target=to_store.as_rank, args=arguments)
        process.start()
        theirs.close()
        started.append((process, ours))
    try:
        assert all(pipe.poll(90) and pipe.recv() for _, pipe in started)
        for _, pipe in started:
            pipe.send("go")  # together, so that a short time-out does not count their imports
        for _, pipe in started:
            assert pipe.poll(90), "the rank hangs"
            try:
                outcomes.append(pipe.recv())
            except EOFError:
                outcomes.append("killed")
    finally:
        for process, _ in started:
            process.kill()
            process.join()
    return outcomes, predicted(log)


@pytest.mark.parametrize(("fault", "victim"), [("killed", 0), ("killed while saving", 1)])
def test_a_killed_job_goes_on_with_other_ranks_and_predicts_nothing_twice(store, fault, victim):
    ranks = [{"fault": fault} if rank == victim else {} for rank in range(2)]
    outcomes, first = run(store, *ranks, timeout=6)
    assert outcomes[victim] == "killed"
    assert isinstance(outcomes[1 - victim], dtd.DataUnavailableError)
    assert f"rank {victim} has been silent" in str(outcomes[1 - victim])
    assert_does_not_open(store)
    outcomes, second = run(store, {}, {}, {})
    assert outcomes == [None] * 3
    assert sorted(first + second) == list(range(ROWS))
    assert not (store / "_unfinished").exists()


def test_an_error_reaches_the_other_ranks(store):
    outcomes, _ = run(store, {}, {"fault": "raises"}, {})
    assert [type(one).__name__ for one in outcomes] == [
        "DataUnavailableError",
        "ZeroDivisionError",
        "DataUnavailableError",
    ]
    assert "rank 1 raised ZeroDivisionError: in the model" in str(outcomes[2])


def test_a_late_rank_has_the_same_remaining_rows_and_a_slow_one_is_waited_for(store):
    assert run(store, {"fault": "slow"}, {"fault": "late"}, timeout=5) == (
        [None, None],
        list(range(ROWS)),
    )


def test_ranks_may_each_have_a_subset_but_no_other_arguments_of_their_own(store):
    outcomes, _ = run(store, {"fill": 0}, {"fill": 1})
    assert all("they differ in fill" in str(one) for one in outcomes)
    assert run(store, {"rows": slice(10)}, {"rows": slice(10, None)})[0] == [None, None]


def test_under_torchrun_one_row_is_left_for_two_ranks(store, tmp_path):
    begin(store, ALL[1:])
    (log := tmp_path / "log").mkdir()
    torchrun(to_store.__file__, store, log, env={"PYTHONPATH": str(ROOT)})
    assert predicted(log) == [0, 0]
