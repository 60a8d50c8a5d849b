"""Ranks that split different data or orders are told so, and correct programs are not."""

import json
import re
from pathlib import Path

import pytest

from tests.support import local_cluster, torchrun

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def told(tmp_path_factory):
    folder, script = (
        tmp_path_factory.mktemp("ranks"),
        Path(__file__).with_name("disagreeing_ranks.py"),
    )
    with local_cluster(1) as cluster:
        torchrun(script, folder, scheduler=cluster.scheduler_address)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("seed", "error: .*seed is 0 on rank 0 and 1 on rank 1"),
        ("mode", "error: .*shuffle is 'shuffled' on rank 0 and 'stateless' on rank 1"),
        ("overwritten", "error: .*'t' before and after it was overwritten"),
        ("sample", "warning: .*different data.*same seed"),
        ("in memory", "warning: .*different data"),
        ("on demand", "warning: .*different data"),
        ("split", "warning: .*different subsets.*random_split"),
        ("epoch", "warning: .*epoch is 0 on rank 0 and 1 on rank 1"),
        ("groups", "warning: .*seed is 0"),
    ],
)
def test_the_later_rank_is_told_of_a_difference(told, case, message):
    assert told[0][case] == ""
    assert re.match(message, told[1][case]), told[1][case]


@pytest.mark.parametrize(
    "case",
    ["equal values", "seeded sample", "own data", "own draws", "in order", "one rank looks first"],
)
def test_a_correct_program_is_left_alone(told, case):
    assert [rank[case] for rank in told] == ["", ""]


def test_torchrun_is_enough_without_a_process_group(told):
    assert sorted(rank["no process group"][:5] for rank in told) == ["", "error"]
