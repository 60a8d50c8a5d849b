"""Two ranks share each copy of a model, and two such pairs share the rows."""

import re

import numpy as np
import pytest

from tests.compat.frameworks.ranks import ROWS
from tests.compat.frameworks.support import Job, order

pytestmark = [pytest.mark.slow, pytest.mark.timeout(420)]


@pytest.fixture(scope="module")
def job(cluster, tmp_path_factory):
    return Job("under_meshes.py", cluster, tmp_path_factory.mktemp("meshes"), ranks=4)


def unsplit(job, start=0):
    return pytest.approx(job.results("unsplit")[0][start:], rel=1e-5)


def test_a_split_model_has_the_unsplit_losses_and_resumes_on_another_mesh(job):
    assert job.results("by hand") == [unsplit(job)] * 4


@pytest.mark.parametrize("scenario", ["fabric", "accelerate", "accelerate prepared"])
def test_a_frameworks_mesh_gives_the_unsplit_losses(job, scenario):
    assert job.results(scenario) == [unsplit(job)] * 4


def test_lightnings_strategy_tells_the_loaders(job):
    for rank, (whole, resumed) in enumerate(job.results("lightning")):
        assert whole["losses"] == unsplit(job) and resumed["losses"] == unsplit(job, 7)
        assert whole["estimated"] == resumed["estimated"] == len(whole["losses"])
        assert whole["validated"] == list(range(rank // 2, 9, 2)) * 2


@pytest.mark.parametrize("scenario", ["mesh", "group"])
def test_ranks_with_one_place_get_the_same_rows_and_random_numbers(job, scenario):
    first, second, third, fourth = job.results(scenario)
    assert first == second and third == fourth
    assert [first[0], third[0]] == [order(0, 0, 2), order(0, 1, 2)]
    assert len({*first[1], *third[1]}) == ROWS


def test_a_whole_mesh_splits_between_all_ranks(job):
    assert [rows for rows, _ in job.results("whole mesh")] == [order(0, n, 4) for n in range(4)]


def test_a_loader_that_was_not_told_asks(job):
    assert "mesh=mesh['dp']" in job.refusal("not told")


def losses_and_rows(printed):
    found = re.findall(r"held-out loss (\S+), rank 0 trained on (\d+) rows", printed)
    return np.array(found, float).T


def test_the_language_model_resumes_on_another_mesh_as_if_it_had_not_stopped(job):
    whole, resumed = job.results("text")[0][0], job.results("text resumed")[0][1]
    assert "resuming after step 4" in resumed
    assert losses_and_rows(resumed)[0] == pytest.approx(losses_and_rows(whole)[0], abs=3e-4)
    assert (losses_and_rows(whole)[0] < np.log(257) - 0.3).all()


def test_the_language_model_goes_on_with_a_fourth_corpus(job):
    first, second = job.results("text")[0]
    (before, _), (after, rows) = losses_and_rows(first), losses_and_rows(second)
    assert "resuming after step 10" in second and (after[:3] < before).all()
    assert rows.sum() == 10 * 4 and rows[2] == 0 and rows[3] == rows.max()
