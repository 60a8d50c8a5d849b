"""Two ranks end in the same way: both with the whole result, or both with the cause."""

import multiprocessing
import time

import numpy as np
import pytest

import dask_torch_data as dtd
from dask_torch_data._writer.cluster import process_age
from tests.support import wait_until
from tests.support.shell import frozen
from tests.writer.ranks import Rank
from tests.writer.support import ROWS, assert_nothing_stays, has_parts, value_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def _processes():
    ranks = {}
    yield ranks
    for rank in ranks.values():
        rank.kill()


@pytest.fixture
def ranks(client, _processes):
    """Ranks that survive are used again, so each test also shows that the last left no trace."""
    for number in range(2):
        if number not in _processes or not _processes[number].is_alive():
            _processes[number] = Rank(number, client.scheduler.address)
    return _processes[0], _processes[1]


def on_all(ranks, step, **options):
    for rank in ranks:
        rank.start(step, **options)
    return [rank.wait() for rank in ranks]


def assert_all_raise_on_leaving(ranks, error, match):
    for rank in ranks:
        rank.start("leave")
    for rank in ranks:
        with pytest.raises(error, match=match):
            rank.wait()


def has_finished(client):
    """Tell whether a rank waits for the others at the end of its block."""

    def on_scheduler():
        import asyncio

        def awaited(step):
            return (
                [step.cr_code.co_qualname, *awaited(step.cr_await)]
                if hasattr(step, "cr_code")
                else []
            )

        return any("WriteService.finish" in awaited(one.get_coro()) for one in asyncio.all_tasks())

    return client.run_on_scheduler(on_scheduler)


def test_the_name_appears_when_the_last_rank_leaves_even_one_with_no_rows(client, ranks):
    on_all(ranks, "enter", fill=0)
    ranks[0].do("write")
    ranks[0].start("leave")
    wait_until(lambda: has_finished(client))
    assert dtd.list_published() == []
    expected = value_of(np.arange(ROWS) * (np.arange(ROWS) % 2 == 0))
    for result in (ranks[1].do("leave"), ranks[0].wait(), dtd.named_array("scores").compute()):
        np.testing.assert_array_equal(result, expected)
    dtd.unpublish("scores")
    assert_nothing_stays(client)


def test_a_missing_row_is_counted_on_every_rank(client, ranks):
    on_all(ranks, "enter")
    ranks[0].do("write")
    ranks[1].do("write", slice(-1))
    assert_all_raise_on_leaving(ranks, ValueError, r"1 of 60 rows .* starting with row 59\.")
    assert_nothing_stays(client)


def test_ranks_with_subsets_of_their_own_must_write_all_of_them(client, ranks):
    def write(second):
        for number, (rank, count) in enumerate(zip(ranks, (5, second), strict=True)):
            rank.do("enter", rows=slice(number, 10, 2))
            rank.do("write", slice(count))

    write(4)
    assert_all_raise_on_leaving(ranks, ValueError, r"1 of 10 rows .* starting with row 9\.")
    write(5)
    for result in on_all(ranks, "leave"):
        np.testing.assert_array_equal(result[:10], value_of(range(10)))
        assert np.isnan(result[10:]).all()
    dtd.unpublish("scores")
    assert_nothing_stays(client)


def test_a_name_that_is_taken_meanwhile_keeps_its_data(client, ranks):
    on_all(ranks, "enter")
    on_all(ranks, "write")
    dtd.publish("scores", np.arange(3))
    assert_all_raise_on_leaving(ranks, dtd.NameExistsError, "'scores'")
    for rank in ranks:
        with pytest.raises(dtd.NameExistsError, match="overwrite=True"):
            rank.do("enter")
    assert dtd.named_array("scores").compute().tolist() == [0, 1, 2]
    dtd.unpublish("scores")
    assert_nothing_stays(client)


def test_ranks_whose_values_differ_in_shape_are_both_told(client, ranks):
    on_all(ranks, "enter")
    ranks[0].do("write")
    cause = r"rank 0 has float32\[2\], and rank 1 has float32\[1\]"
    with pytest.raises(ValueError, match=cause):
        ranks[1].do("write", columns=1)
    assert_all_raise_on_leaving(ranks[:1], ValueError, cause)
    assert_nothing_stays(client)


def test_values_that_change_shape_on_one_rank_stop_the_other(client, ranks):
    on_all(ranks, "enter")
    on_all(ranks, "write")
    with pytest.raises(ValueError, match=r"these are float32\[1\]"):
        ranks[1].do("write", columns=1)
    cause = r"rank 1 raised ValueError: .* these are float32\[1\]"
    assert_all_raise_on_leaving(ranks[:1], dtd.DataUnavailableError, cause)
    assert_nothing_stays(client)


def test_a_rank_that_comes_after_the_other_has_failed_learns_why(client, ranks):
    ranks[0].do("enter")
    ranks[0].do("leave", KeyError("weights"))
    with pytest.raises(dtd.DataUnavailableError, match="rank 0 raised KeyError: 'weights'"):
        ranks[1].do("enter")
    assert_nothing_stays(client)


def test_a_new_process_does_not_seem_older_than_a_write_that_failed_before_it():
    before = time.monotonic()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        age = pool.apply(process_age)
        assert 0 <= age <= time.monotonic() - before + 0.01  # the kernel counts in hundredths


def test_a_frozen_rank_is_given_up_and_cannot_publish_when_it_wakes(client, ranks):
    on_all(ranks, "enter")
    on_all(ranks, "leave", error=KeyError())  # so both are warm, and a short time-out is enough
    on_all(ranks, "enter", timeout="4s")
    on_all(ranks, "write")
    with frozen(ranks[1]):
        assert_all_raise_on_leaving(ranks[:1], dtd.DataUnavailableError, "rank 1 has been silent")
        assert_nothing_stays(client)
    assert_all_raise_on_leaving(ranks[1:], dtd.DataUnavailableError, "silent")
    assert_nothing_stays(client)


def test_a_rank_that_never_enters_is_not_awaited_for_ever(client, ranks):
    ranks[0].do("enter", timeout="3s")
    assert_all_raise_on_leaving(ranks[:1], dtd.DataUnavailableError, "only 1 of 2 .* ranks=1")
    ranks[0].do("enter", ranks=1, fill=0)
    assert ranks[0].do("leave").tolist() == [0] * ROWS
    ranks[1].kill()  # since it would be taken for the late rank of the first write


def test_a_killed_rank_stops_one_that_still_writes(client, ranks):
    on_all(ranks, "enter")
    on_all(ranks, "write")
    wait_until(lambda: has_parts(client))
    ranks[1].kill()
    with pytest.raises(dtd.DataUnavailableError, match="rank 1 was killed"):
        wait_until(lambda: ranks[0].do("write"))
    assert_nothing_stays(client)


@pytest.mark.parametrize("step", ["finish", "_compute", "_claim"])
def test_the_last_rank_is_killed_while_it_completes_the_result(client, ranks, step):
    on_all(ranks, "enter")
    on_all(ranks, "write")
    ranks[0].start("leave")
    wait_until(lambda: has_finished(client))
    ranks[1].do("die_before", step)
    ranks[1].start("leave")
    with pytest.raises(dtd.DataUnavailableError, match="rank 1 was killed"):
        ranks[0].wait()
    ranks[1].kill()
    assert_nothing_stays(client)


def test_a_job_that_is_killed_whole_leaves_nothing(client, ranks):
    on_all(ranks, "enter")
    on_all(ranks, "write")
    wait_until(lambda: has_parts(client))
    for rank in ranks:
        rank.kill()
    assert_nothing_stays(client)
