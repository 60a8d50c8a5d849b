"""Accelerate on two ranks."""

import pytest

from tests.compat.frameworks.ranks import BATCH, ROWS, STEPS
from tests.compat.frameworks.support import (
    Job,
    assert_read_ahead,
    dealt,
    epochs_of_one_process,
    epochs_printed,
    order,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(420)]


@pytest.fixture(scope="module")
def job(cluster, tmp_path_factory):
    return Job("under_accelerate.py", cluster, tmp_path_factory.mktemp("accelerate"))


def shares(*orders):
    return [[dealt(rows, rank) for rows in orders] for rank in (0, 1)]


@pytest.mark.parametrize("scenario", ["prepared", "prepared with a worker", "dispatched"])
def test_every_row_comes_once_in_an_order_for_each_epoch(job, scenario):
    assert [result["seen"] for result in job.results(scenario)] == shares(order(0), order(1))


def test_a_rank_reads_ahead_its_own_rows(job):
    first, second = job.results("prepared")
    assert max(first["requests"], second["requests"]) < 2 * STEPS
    # The first rank begins by guessing that every batch is its own, which covers so small an epoch.
    assert second["bytes_fetched"] < 2 * ROWS * 8


def test_a_loader_that_is_not_prepared_splits_by_itself(job):
    assert job.results("not prepared") == [order(0, rank, 2) for rank in (0, 1)]


@pytest.mark.parametrize(
    "scenario",
    [
        "split twice",
        "split twice with a worker",
        "split twice in a batch sampler",
        "split twice by split_batches",
        "split twice by dispatch",
        "split twice by torch's sampler",
    ],
)
def test_a_second_split_is_refused_on_every_rank(job, scenario):
    message = job.refusal(scenario)
    assert "split between ranks only once" in message and "num_replicas=1" in message


def test_a_random_order_must_be_the_same_on_every_rank(job):
    assert "RandomSampler draws its own" in job.refusal("random")
    first, second = (result["seen"] for result in job.results("seeded"))
    assert [sorted(a + b) for a, b in zip(first, second, strict=True)] == [list(range(ROWS))] * 2


@pytest.mark.parametrize("scenario", ["chosen", "chosen with a worker", "chosen around"])
def test_a_chosen_epoch_is_not_overridden(job, scenario):
    assert job.results(scenario) == shares(order(5), order(6), order(2))


def test_a_loaded_position_is_not_overridden(job):
    assert job.results("loaded") == shares(order(3)[80:], order(4))


def test_skipped_batches_are_those_of_the_right_epoch(job):
    assert job.results("skipped") == [dealt(order(4), rank)[10 * BATCH :] for rank in (0, 1)]


@pytest.mark.parametrize("way", ["prepared", "alone", "dispatched", "skipped"])
def test_dask_data_loader_is_not_replaced_by_a_stock_loader(job, way):
    assert "register_for_checkpointing(loader)" in job.refusal(f"dask loader {way}")


def test_dask_data_loader_resumes_from_accelerates_checkpoint(job):
    expected = [[order(epoch, rank, 2) for epoch in range(3)] for rank in (0, 1)]
    assert job.results("dask loader checkpointed") == expected


def test_the_example_stops_and_resumes_with_the_results_of_one_process(job):
    stopped, resumed = job.results("accelerate example")[0]
    assert epochs_printed(stopped + resumed) == epochs_of_one_process()
    assert_read_ahead(resumed)
