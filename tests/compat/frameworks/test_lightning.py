import pytest

from tests.compat.frameworks.ranks import BATCH, ROWS, STEPS
from tests.compat.frameworks.support import (
    Job,
    assert_read_ahead,
    epochs_of_one_process,
    epochs_printed,
    order,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(420)]


@pytest.fixture(scope="module")
def job(cluster, tmp_path_factory):
    return Job("under_lightning.py", cluster, tmp_path_factory.mktemp("lightning"))


def shares(*epochs):
    return [{str(epoch): order(epoch, rank, 2) for epoch in epochs} for rank in (0, 1)]


def test_every_row_comes_once_in_an_order_for_each_epoch(job):
    assert job.results("whole") == shares(0, 1, 2)
    assert job.results("with a worker") == shares(0, 1)


@pytest.mark.parametrize("scenario", ["mid-epoch", "mid-epoch with a worker"])
def test_a_resume_goes_on_where_it_stopped(job, scenario):
    done = STEPS // 3 * BATCH
    assert job.results(scenario) == [{**seen, "1": seen["1"][done:]} for seen in shares(1, 2)]


@pytest.mark.parametrize(
    "scenario",
    ["last batch", "last batch with a worker", "epoch end", "epoch end with a stock loader"],
)
def test_a_resume_between_epochs_runs_the_next_one_whole(job, scenario):
    assert job.results(scenario) == shares(2)


def test_wrapping_that_would_lose_rows_is_refused(job):
    assert "split between ranks only once" in job.refusal("wrapped split")
    assert "RandomSampler draws its own" in job.refusal("wrapped random")


def test_wrapping_that_only_costs_read_ahead_is_warned_of(job):
    first, second = (result["seen"]["0"] for result in job.results("wrapped sequence"))
    assert sorted(first + second) == list(range(ROWS))
    assert "nothing can be read ahead" in job.warnings("wrapped sequence")


def test_a_sampler_inside_a_batch_sampler_is_not_silently_replaced(job):
    assert "inside batch_sampler=" in job.refusal("replaced")


def test_the_remedy_works(job):
    assert job.results("not replaced") == shares(0, 1)
    results = job.results("not wrapped")
    assert [result["seen"] for result in results] == shares(0, 1)
    assert all(result["requests"] < STEPS for result in results)


def test_fabric_counts_on_from_the_chosen_epoch(job):
    assert job.results("fabric") == [list(seen.values()) for seen in shares(5, 6)]


def test_dask_data_loader_splits_the_rows_and_follows_the_epochs(job):
    assert job.results("dask loader") == shares(0, 1, 2)
    assert job.results("dask loader in fabric") == [list(seen.values()) for seen in shares(0, 1)]


@pytest.mark.parametrize("saved_on", ["1 rank", "4 ranks"])
def test_dask_data_loader_resumes_from_another_number_of_ranks(job, saved_on):
    rest = [{**seen, "1": seen["1"][160 // 2 :]} for seen in shares(1, 2)]
    assert job.results(f"dask loader from {saved_on}") == rest


def test_dask_data_loader_keeps_its_options_when_it_is_rebuilt(job):
    first, second = job.results("dask loader rebuilt")
    for epoch in "01":
        assert sorted(first["seen"][epoch] + second["seen"][epoch]) == list(range(1 - ROWS, 1))
    assert first["seen"]["0"] != first["seen"]["1"]
    assert first["requests"] < STEPS
    assert job.results("dask loader predicts") == [[0, -2, -4, -6], [-1, -3, -5]]


def test_predict_gives_each_row_once(job):
    expected = [[[0, 2, 4], [6]], [[1, 3], [5]]]
    assert job.results("default loader predicts") == [[batches] * 2 for batches in expected]


def test_each_rank_resumes_from_its_own_state(job):
    results = job.results("own seeds")
    assert results[0]["whole"] != results[1]["whole"]
    for result in results:
        assert result["resumed"] == {
            "1": result["whole"]["1"][20 * BATCH :],
            "2": result["whole"]["2"],
        }


def test_a_seeded_sampler_resumes_inside_lightnings_wrapper(job):
    for result in job.results("wrapped seeds"):
        assert result["resumed"] == {
            "1": result["whole"]["1"][20 * BATCH :],
            "2": result["whole"]["2"],
        }


def test_the_example_stops_and_resumes_with_the_results_of_one_process(job):
    stopped, resumed = job.results("example")[0]
    assert epochs_printed(stopped + resumed) == epochs_of_one_process()
    assert_read_ahead(resumed)
