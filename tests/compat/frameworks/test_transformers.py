"""transformers' Trainer and collators, and the example that uses them, on two ranks."""

import re

import numpy as np
import pytest

from tests.compat.frameworks.ranks import EXAMPLES, ROWS
from tests.compat.frameworks.support import OFFLINE, Job, assert_read_ahead, dealt, order
from tests.support import run_python

pytestmark = [pytest.mark.slow, pytest.mark.timeout(420)]

BATCH = 16


@pytest.fixture(scope="module")
def job(cluster, tmp_path_factory):
    return Job("under_transformers.py", cluster, tmp_path_factory.mktemp("transformers"))


def seen(job, scenario):
    return [result["seen"] for result in job.results(scenario)]


def test_the_trainer_shuffles_as_torch_does(job):
    rows = order(0, seed=7) + order(1, seed=7)
    assert seen(job, "shuffled") == [dealt(rows, rank, BATCH) for rank in (0, 1)]


@pytest.mark.parametrize("scenario", ["grouped", "as it is"])
def test_each_epoch_has_every_row_once_in_a_new_order(job, scenario):
    first, second = np.hstack([np.reshape(rows, (2, -1)) for rows in seen(job, scenario)]).tolist()
    assert sorted(first) == sorted(second) == list(range(ROWS))
    assert first != second


def test_grouping_puts_like_lengths_together_and_reads_the_lengths_once(job):
    def padding(scenario):
        lengths = np.reshape(seen(job, scenario), (-1, BATCH)) % 10
        return (lengths.max(axis=1, keepdims=True) - lengths).mean()

    assert padding("grouped") < padding("shuffled") / 3
    assert job.results("grouped")[0]["rows"] == ROWS + 2 * (ROWS // 2)


def test_lengths_that_are_given_are_not_read(job):
    resumed = job.results("grouped resumed")[0]
    assert resumed["rows"] == len(resumed["seen"])


def test_the_lengths_of_another_dataset_are_refused(job):
    assert f"each of the {ROWS} rows, but has 100" in job.refusal("too few lengths")


def test_the_trainer_follows_the_training_arguments_or_refuses_them(job):
    assert seen(job, "sequential")[1] == dealt(range(ROWS), 1, BATCH)[: 3 * BATCH]
    assert seen(job, "data seed")[1] == dealt(order(0, seed=0), 1, BATCH)[: 3 * BATCH]
    assert "cannot read ahead with train_sampling_strategy=" in job.refusal("rebalanced")


@pytest.mark.parametrize("scenario", ["shuffled", "grouped"])
def test_training_resumes_in_mid_epoch(job, scenario):
    assert seen(job, f"{scenario} resumed") == [rows[20 * BATCH :] for rows in seen(job, scenario)]


def test_predictions_come_in_the_order_of_the_rows(job):
    assert seen(job, "predicted") == [dealt(range(ROWS), rank, BATCH) for rank in (0, 1)]
    assert job.results("predicted")[0]["labels"] == [0, 1] * (ROWS // 2)


@pytest.mark.parametrize("scenario", ["shuffled", "grouped"])
def test_training_reads_ahead(job, scenario):
    for ours, stock in zip(job.results(scenario), job.results("as it is"), strict=True):
        assert ours["requests"] < 0.75 * stock["requests"]


def test_evaluation_reads_ahead(job):
    for result in job.results("predicted"):
        assert result["requests"] < result["rows"] / BATCH


def test_a_second_split_is_refused(job):
    assert "split between ranks only once" in job.refusal("split twice")


def test_collators_take_the_rows_as_they_take_lists(job):
    pairs = job.results("collated")[0]
    assert len(pairs) == 6
    for name, (ours, of_lists) in pairs.items():
        assert ours == of_lists, name


def test_predictions_are_written_at_their_rows(job):
    for result in job.results("written"):
        expected = np.full(ROWS, np.nan)
        expected[ROWS - 1 : 0 : -7] = result["kept"]
        np.testing.assert_array_equal(np.float32(result["written"]), np.float32(expected))
        assert len(set(result["kept"])) > BATCH
    assert "dataloader_drop_last=True" in job.refusal("written without the last")


def test_the_trainer_example_gives_the_results_of_one_process(job, tmp_path):
    def figures(printed):
        pattern = r"loss (\S+), (\d+) of (\d+) right\n(\d+) written"
        return list(map(float, re.search(pattern, printed).groups()))

    alone = run_python(EXAMPLES / "transformers_trainer.py", tmp_path, env=OFFLINE, timeout=300)
    printed = job.results("trainer example")[0]
    _, right, rows, written = figures(printed)
    assert figures(printed) == pytest.approx(figures(alone.stdout), rel=1e-3)
    assert rows == 1599 and written == right > 0.9 * rows
    training, evaluation = printed.splitlines()[-2:]
    assert_read_ahead(training)
    assert_read_ahead(evaluation)
