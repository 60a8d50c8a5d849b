"""Ranks that split different data or orders are told so, and correct programs are not."""

import json
import re
from pathlib import Path

import pytest

from tests.support import ROOT, local_cluster, torchrun

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def told(tmp_path_factory):
    folder, script = (
        tmp_path_factory.mktemp("ranks"),
        Path(__file__).with_name("disagreeing_ranks.py"),
    )
    with local_cluster(1) as cluster:
        torchrun(script, folder, scheduler=cluster.scheduler_address, env={"PYTHONPATH": str(ROOT)})
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("seed", "seed is 2. on rank . and 2. on rank"),
        ("no process group", "seed is 3."),
        ("stock loader", "seed is 1."),
        ("mode", "shuffle is '(shuffled|stateless)' on rank"),
        ("overwritten", "different data.*before the job starts"),
        ("sample", "different data.*same seed"),
        ("in memory", "different data"),
        ("split", "different subsets.*random_split"),
        ("epoch", "epoch is . on rank"),
        ("start", "the start is 1?0 on rank"),
    ],
)
def test_both_ranks_are_stopped_by_a_difference(told, case, message):
    for rank in told:
        assert re.match(f"error: .*{message}", rank[case]), rank[case]


@pytest.mark.parametrize(
    "case",
    [
        "equal values",
        "seeded sample",
        "own data",
        "own draws",
        "in order",
        "one rank looks",
        "one rank breaks off",
        "all ranks break off",
        "numbered epochs",
    ],
)
def test_a_correct_program_is_left_alone(told, case):
    assert [rank[case] for rank in told] == ["", ""]


@pytest.mark.parametrize("case", ["longer look", "longer look after set_epoch"])
def test_a_rank_that_is_an_epoch_ahead_is_stopped_in_its_first(told, case):
    assert re.match("error: .*rank 0 ran epoch 1 where rank 1 ran epoch 0.*set_ep", told[0][case])


def test_a_rank_that_is_only_slow_is_waited_for(told):
    assert re.match("warning: .*rank 1 has not begun", told[0]["slow"]) and not told[1]["slow"]


def test_a_long_epoch_warns_long_before_its_end(told):
    assert all(re.match("warning: .*seed is", rank["long epoch"]) for rank in told)


@pytest.mark.parametrize("case", ["on demand", "other chunks"])
def test_data_that_may_be_equal_is_only_warned_of(told, case):
    assert re.fullmatch("warning: .*different chunks or Dask.*", "".join(r[case] for r in told))


def test_an_epoch_on_one_rank_alone_is_an_error_at_the_time_out_or_when_the_others_leave(told):
    assert re.match("error: .*after 2 s rank 1 has not begun.*num_replicas=1", told[0]["time-out"])
    assert re.match("error: .*but rank 1 has not begun.*num_replicas=1", told[0]["left"])
