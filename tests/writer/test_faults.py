"""A write that meets a fault of the cluster gives the whole result, or an error and nothing."""

import dask
import numpy as np
import pytest

import dask_torch_data as dtd
from dask_torch_data._writer.cluster import ClusterDestination
from tests.support import kill_tree, wait_until
from tests.support.faults import _shell, shell  # noqa: F401
from tests.support.shell import frozen, shell_cluster
from tests.writer.support import (
    ROWS,
    assert_nothing_stays,
    assert_whole,
    has_parts,
    numbers,
    value_of,
    write_all,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def harmed(shell):  # noqa: F811
    with dask.config.set(scheduler=shell.client):
        yield shell


def writer_on(cluster, **options):
    """Its chunks are dealt to all workers, since the dataset is in this process."""
    like = dtd.DaskDataset(np.arange(ROWS // 2)) + dtd.DaskDataset(np.arange(ROWS // 2))
    return dtd.Writer("scores", like=like, client=cluster.client, **options)


def kill_before(step, cluster, monkeypatch):
    """Kill a worker that has rows, when the write comes to ``step``."""
    worker, original = min(cluster.workers()), getattr(ClusterDestination, step)

    def kill_first(*arguments):
        if has_parts(cluster.client) or step == "_claim":
            monkeypatch.setattr(ClusterDestination, step, original)
            cluster.kill(worker)
        return original(*arguments)

    monkeypatch.setattr(ClusterDestination, step, kill_first)
    return worker


@pytest.mark.parametrize("step", ["put", "_missing", "_compute", "_claim"])
def test_a_write_survives_a_worker_that_is_killed_at_any_step(harmed, monkeypatch, step):
    worker = kill_before(step, harmed, monkeypatch)
    with writer_on(harmed, fill=-1) as writer:
        write_all(writer, ROWS - 3)
    assert harmed.process(worker).poll() is not None
    expected = np.r_[value_of(range(ROWS - 3)), np.full((3, 2), -1)]
    np.testing.assert_array_equal(writer.result.compute(), expected)
    dtd.unpublish("scores", client=harmed.client)
    del writer
    assert_nothing_stays(harmed.client)


@pytest.mark.parametrize("step", ["put", "_compute"])
def test_a_worker_that_is_lost_with_the_only_copy_is_named(harmed, monkeypatch, step):
    worker = kill_before(step, harmed, monkeypatch)
    with (
        dask.config.set({"torch-data.copies": 1}),
        pytest.raises(dtd.DataUnavailableError, match=f"worker at {worker} was lost"),
        writer_on(harmed) as writer,
    ):
        write_all(writer)
    assert_nothing_stays(harmed.client)


def test_a_frozen_worker_is_given_up_and_frees_its_rows_when_it_wakes(harmed):
    worker = min(harmed.workers())
    with writer_on(harmed) as first:
        write_all(first)
    with (
        pytest.raises(dtd.DataUnavailableError, match=f"{worker} .* has not answered for 3 s"),
        frozen(harmed.process(worker)),
        dask.config.set({"torch-data.timeout": "3s"}),
        writer_on(harmed, overwrite=True) as writer,
    ):
        write_all(writer, values=np.negative)
    assert_whole(dtd.named_array("scores", client=harmed.client))  # which was not overwritten
    dtd.unpublish("scores", client=harmed.client)
    del first, writer
    assert_nothing_stays(harmed.client)


def test_rows_are_sent_again_after_a_connection_breaks(harmed):
    def break_connections(dask_worker):
        [fetch] = [one for name, one in dask_worker.handlers.items() if name.endswith("_fetch")]
        return len([connection.abort() for connection in list(fetch.__self__.connections)])

    with writer_on(harmed) as writer:
        writer.write(np.arange(25, 50), value_of(range(25, 50)))
        wait_until(lambda: has_parts(harmed.client))
        assert sum(harmed.client.run(break_connections).values()) > 0
        rest = np.r_[:25, 50:ROWS]
        writer.write(rest, value_of(rest))
    assert_whole(writer.result)


def test_a_single_copy_survives_a_retired_worker_and_names_a_killed_one(harmed):
    with dask.config.set({"torch-data.copies": 1}), writer_on(harmed) as writer:
        write_all(writer)
    assert harmed.client.retire_workers([harmed.busiest()], close_workers=True)
    harmed.keep_workers(2)
    result = dtd.named_array("scores", client=harmed.client)
    np.testing.assert_array_equal(harmed.client.compute(result).result(60), value_of(range(ROWS)))

    with dtd.DaskDataset("scores", client=harmed.client) as scores:
        harmed.kill(harmed.busiest())
        with pytest.raises(dtd.DataUnavailableError, match="from a Writer, and were lost"):
            scores[[0, ROWS - 1]]
    with pytest.raises(RuntimeError, match="from a Writer, and were lost"):
        harmed.client.compute(result).result(60)


def test_a_lost_scheduler_is_named(tmp_path):
    with (
        shell_cluster(tmp_path, 1) as cluster,
        dask.config.set({"torch-data.timeout": "3s"}),
        pytest.raises(dtd.DataUnavailableError, match="scheduler"),
        dtd.Writer(like=numbers(client=cluster.client)) as writer,
    ):
        write_all(writer)
        kill_tree(cluster.scheduler)
