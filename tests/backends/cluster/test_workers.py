"""Workers come and go in mid-epoch, and the epoch has the same rows in the same order."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import psutil
import pytest

import dask_torch_data as dtd
from tests.support import wait_until
from tests.support.faults import with_and_without_a_cache
from tests.support.rows import ROWS, check, gives_up, held_keys, numbered, read_epoch
from tests.support.shell import freeze, frozen


@pytest.mark.parametrize("num_workers", [0, 2])
@with_and_without_a_cache
def test_worker_is_killed(shell, dataset, num_workers):
    assert read_epoch(dataset, lambda: shell.kill(shell.busiest()), num_workers=num_workers) > 0


def test_worker_is_killed_under_data_on_demand(shell):
    def strike():  # each request would find the new place of its chunks by itself, so catch one
        freeze(shell.process(worker := shell.busiest()))
        threading.Timer(1, shell.kill, [worker]).start()

    with dtd.DaskDataset(*numbered(), client=shell.client, persist=False) as dataset:
        assert read_epoch(dataset, strike, shuffle="block") > 0


@with_and_without_a_cache
def test_worker_is_killed_with_a_request_in_flight(shell, dataset):
    check(dataset[:], range(ROWS))
    worker, requests = shell.busiest(), dataset.stats().requests
    freeze(shell.process(worker))
    with ThreadPoolExecutor() as threads:
        read = threads.submit(dataset.__getitem__, slice(None))
        wait_until(lambda: dataset.stats().requests > requests)
        shell.kill(worker)
        check(read.result(60), range(ROWS))
    assert dataset.stats().retries > 0


@pytest.mark.parametrize("num_workers", [0, 2])
@with_and_without_a_cache
def test_worker_is_retired(shell, dataset, num_workers):
    def retire():
        worker = shell.busiest()
        assert shell.client.retire_workers([worker])
        shell.process(worker).wait(60)

    assert read_epoch(dataset, retire, num_workers=num_workers) > 0


@with_and_without_a_cache
def test_worker_is_added_and_chunks_move_to_it(shell, dataset):
    async def move(dask_scheduler, to):  # Client.rebalance leaves such small chunks alone
        new, tasks = dask_scheduler.workers[to], dask_scheduler.tasks.values()
        moves = [(next(iter(task.who_has)), new, task) for task in tasks if task.who_has]
        return await dask_scheduler._rebalance_move_data(moves[::2], "test")

    def strike():
        (new,) = shell.add_workers(1)
        assert shell.client.run_on_scheduler(move, to=new) == {"status": "OK"}
        assert shell.client.has_what()[new]

    assert read_epoch(dataset, strike) > 0


@pytest.mark.parametrize("num_workers", [0, 2])
def test_chunks_are_spilled_to_disk(shell, dataset, num_workers, recwarn):
    def spill(dask_worker, limit):
        fast = dask_worker.data.fast
        before, fast.n = fast.n, limit
        fast.evict_until_below_target()
        return before

    def reads_from_disk():
        metrics = shell.client.run(lambda dask_worker: dask_worker.data.cumulative_metrics)
        return sum(one.get(("disk-read", "count"), 0) for one in metrics.values())

    def has_warned():
        return any("spilled chunks to disk" in str(warning.message) for warning in recwarn)

    def strike():
        assert not has_warned()
        limits.update(shell.client.run(spill, limit=0))

    before, limits = reads_from_disk(), {}
    read_epoch(dataset, strike, num_workers=num_workers)
    shell.client.run(spill, limit=max(limits.values()))
    assert reads_from_disk() > before
    assert has_warned() or num_workers  # loader workers warn in their own processes


@pytest.mark.slow
def test_every_worker_dies_and_a_new_one_takes_an_old_address(shell, dataset):
    def strike():
        port = shell.busiest().rpartition(":")[2]
        for worker in shell.workers():
            shell.kill(worker)
        shell.start_worker(f"--worker-port={port}")

    assert read_epoch(dataset, strike) > 0


@pytest.mark.slow
def test_every_worker_dies_and_none_joins(shell, dataset):
    for worker in shell.workers():
        shell.kill(worker)
    with gives_up("of 'features' is not in memory.*running workers"):
        read_epoch(dataset)
    shell.start_worker()
    read_epoch(dataset)


@pytest.mark.slow
@pytest.mark.parametrize("num_workers", [0, 2])
def test_frozen_workers_chunks_are_read_from_their_copies(shell, dataset, num_workers):
    client, worker = shell.client, shell.busiest()
    keys = [key for key, holders in client.who_has().items() if holders]
    client.sync(client.scheduler.replicate, keys=keys, n=2)
    try:
        assert read_epoch(dataset, lambda: freeze(shell.process(worker)), num_workers=num_workers)
    finally:
        shell.kill(worker)


@pytest.mark.slow
@pytest.mark.parametrize("num_workers", [0, 1])
def test_frozen_worker_with_the_only_copy(shell, dataset, num_workers):
    worker = shell.busiest()
    with frozen(shell.process(worker)), gives_up(f"'features'.*{worker} for 3 s.*frozen.*Restart"):
        read_epoch(dataset, num_workers=num_workers)
    read_epoch(dataset)


@pytest.mark.slow
def test_frozen_worker_is_dropped_by_the_scheduler(shell, dataset):
    async def expire(dask_scheduler, address):  # as worker-ttl does, after minutes
        await dask_scheduler.remove_worker(address, stimulus_id="test")

    def strike():
        freeze(shell.process(worker))
        shell.client.run_on_scheduler(expire, address=worker)

    worker = shell.busiest()
    try:
        assert read_epoch(dataset, strike) > 0
    finally:
        shell.kill(worker)


@pytest.mark.slow
def test_recomputation_may_take_longer_than_the_timeout(shell, tmp_path):
    def slow_once_marked(block, marker=tmp_path / "slow"):
        if marker.exists():
            time.sleep(5)
        return block

    data = da.arange(10, chunks=10).map_blocks(slow_once_marked, dtype=np.int64)
    with dtd.DaskDataset(data, client=shell.client) as dataset:
        (tmp_path / "slow").touch()
        shell.kill(shell.busiest())
        with dask.config.set({"torch-data.timeout": "3s"}):
            assert dataset[:][0].tolist() == list(range(10))
        assert dataset.stats().wait_seconds > 3


def test_lines_to_departed_workers_are_closed(shell):
    def half_closed():
        return [one for one in psutil.Process().net_connections() if one.status == "CLOSE_WAIT"]

    wait_until(lambda: not held_keys(shell.client))
    with dtd.DaskDataset(*numbered(), client=shell.client, persist=False) as dataset:
        check(dataset[:], range(ROWS))
        before = half_closed()
        for worker in shell.workers():
            shell.kill(worker)
        shell.add_workers(1)
        assert len(half_closed()) > len(before)
        check(dataset[:], range(ROWS))
        assert len(half_closed()) <= len(before)
