"""Without its scheduler, a read that cannot go on fails within the time-out."""

import contextlib
import signal
import threading

import dask.array as da
import pytest

import dask_torch_data as dtd
from dask_torch_data import _catalog
from tests.support import kill_tree, local_cluster, wait_until
from tests.support.rows import ROWS, check, gives_up, publish_numbered, read_epoch
from tests.support.shell import frozen, shell_cluster


@pytest.mark.slow
@pytest.mark.parametrize("num_workers", [0, 1])
def test_scheduler_dies(tmp_path, num_workers):
    def strike():
        kill_tree(shell.scheduler)
        shell.kill(worker)  # as it would soon do itself

    with shell_cluster(tmp_path, 1) as shell:
        publish_numbered(shell.client)
        (worker,) = shell.workers()
        dataset = dtd.DaskDataset("features", "labels", client=shell.client)
        with dataset, gives_up(f"Cannot reach the Dask scheduler at {shell.address}"):
            read_epoch(dataset, strike, num_workers=num_workers)


@pytest.mark.slow
def test_another_scheduler_takes_its_address(tmp_path):
    with shell_cluster(tmp_path, 1) as shell:
        publish_numbered(shell.client)
        with dtd.DaskDataset("features", "labels", client=shell.client) as dataset:
            (worker,) = shell.workers()
            kill_tree(shell.scheduler)
            shell.kill(worker)
            shell.start_scheduler(port=shell.address.rpartition(":")[2])
            with pytest.raises(dtd.DataUnavailableError, match=r"is lost.*restarted.*Publish"):
                read_epoch(dataset)
        shell.connect()
        shell.add_workers(1)
        publish_numbered(shell.client)
        read_epoch(dtd.DaskDataset("features", "labels", client=shell.client))


def test_reads_that_need_no_scheduler_go_on_while_it_is_frozen(shell, dataset):
    with frozen(shell.scheduler):
        check(dataset[:], range(ROWS))


@pytest.mark.slow
def test_a_slow_worker_is_waited_for_while_the_scheduler_is_frozen(shell, dataset):
    worker = shell.process(shell.busiest())
    with frozen(worker), frozen(shell.scheduler):
        threading.Timer(1.5, worker.send_signal, [signal.SIGCONT]).start()
        check(dataset[:], range(ROWS))
    assert dataset.stats().wait_seconds > 1


@pytest.mark.slow
def test_scheduler_and_worker_freeze(shell, dataset):
    with (
        frozen(shell.process(shell.busiest())),
        frozen(shell.scheduler),
        gives_up("does not answer|has not answered"),
    ):
        read_epoch(dataset)
    read_epoch(dataset)


@pytest.mark.parametrize("by", ["client", "address"])
def test_opening_a_name_on_a_frozen_scheduler(shell, by):
    client = shell.client if by == "client" else shell.address
    with frozen(shell.scheduler), gives_up(f"{shell.address}.*does not answer", timeout=1.5):
        dtd.DaskDataset("features", client=client)


@pytest.mark.slow
@pytest.mark.parametrize("change", ["publish", "unpublish"])
def test_the_scheduler_freezes_while_a_name_changes(shell, monkeypatch, change):
    def listed_then_frozen(client):
        found = listed(client)
        stack.enter_context(frozen(shell.scheduler))
        return found

    dtd.publish("old", da.ones(4), client=shell.client, persist=False)
    listed = _catalog.listed_names
    monkeypatch.setattr(_catalog, "listed_names", listed_then_frozen)
    with contextlib.ExitStack() as stack, gives_up("does not answer", timeout=1.5):
        if change == "publish":
            dtd.publish("new", da.ones(4), client=shell.client, persist=False)
        else:
            dtd.unpublish("old", client=shell.client)


def test_the_connection_drops_and_the_hold_is_taken_again(shell, dataset):
    def drop_sessions(dask_scheduler):
        sessions = [comm for comm, op in dask_scheduler._comms.items() if "_attach" in str(op)]
        for comm in sessions:
            comm.abort()
        return len(sessions)

    def holders(dask_scheduler):
        return [name for name in dask_scheduler.clients if name.startswith("torch-data")]

    def strike():
        assert shell.client.run_on_scheduler(drop_sessions) == 1
        wait_until(lambda: not shell.client.run_on_scheduler(holders))

    read_epoch(dataset, strike)
    dtd.unpublish("features", client=shell.client)
    check(dataset[:], range(ROWS))


@pytest.mark.slow
def test_workers_are_restarted_and_then_the_whole_cluster():
    with local_cluster(1) as cluster, cluster.get_client() as client:
        publish_numbered(client)
        with dtd.DaskDataset("features", "labels", cache=False) as dataset:
            assert read_epoch(dataset, lambda: client.restart_workers(list(client.nthreads()))) > 0
            with pytest.raises(dtd.DataUnavailableError, match=r"is lost.*restarted.*Publish"):
                read_epoch(dataset, lambda: client.restart(wait_for_workers=False))
        with pytest.raises(dtd.DataUnavailableError, match=r"'labels'.*restarted"):
            dtd.DaskDataset("labels")
