"""Workers come and go, and what Dask cannot compute again stays."""

import collections
import contextlib
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from distributed import Client, futures_of
from numpy.testing import assert_array_equal

import dask_torch_data as dtd
from dask_torch_data._writer import values
from dask_torch_data.embedding import ShardedTable
from tests.support import kill_tree, local_cluster, wait_until
from tests.support.shell import frozen, shell_cluster

pytestmark = pytest.mark.slow

ROWS = np.arange(40_000)  # five chunks, when it is published
IDS = np.arange(12)


@pytest.fixture(scope="module")
def _shell(tmp_path_factory):
    with shell_cluster(tmp_path_factory.mktemp("departures"), 3) as cluster:
        yield cluster


@pytest.fixture
def shell(_shell):
    _shell.keep_workers(3)
    with dask.config.set(scheduler=_shell.client):
        yield _shell
    for name in _shell.client.list_datasets():
        _shell.client.unpublish_dataset(name)


@pytest.fixture(autouse=True)
def _little_is_much(monkeypatch):
    monkeypatch.setattr(values, "BLOCK_BYTES", 50_000)
    with dask.config.set({"torch-data.recipe-limit": 1}):
        yield


def writer_of(name, client):
    """Return a writer of 20 chunks, whose dataset puts nothing on the cluster."""
    like = dtd.DaskDataset(da.zeros(len(ROWS), chunks=2000), persist=False, client=client)
    return dtd.Writer(name, like=like, client=client)


def read(name, client):
    with dtd.DaskDataset(name, client=client) as dataset:
        return np.asarray(dataset[:][0])


def copies(collection, client):
    return {len(workers) for workers in client.who_has(futures_of(collection)).values()}


def parts(client):
    """Return the keys of the unfinished chunks on each worker."""
    keys = client.run(lambda dask_worker: list(map(str, dask_worker.data)), on_error="ignore")
    return {worker: [key for key in own if "-part-" in key] for worker, own in keys.items()}


def has_parts_twice(client):
    counts = collections.Counter(key for own in parts(client).values() for key in own)
    return list(counts.values()) == [2] * 20


@contextlib.contextmanager
def everything(client):
    """Run a block while there is a result, published data, a write, and a table in training."""
    dtd.publish("published", ROWS, client=client)
    with writer_of("finished", client) as writer:
        writer.write(ROWS, 2 * ROWS)
    table = ShardedTable.create("table", len(IDS), 1, init="zeros", lr=1, client=client)
    lazy, done = table.to_dask_array(), threading.Event()

    def train():
        steps = 0
        while not done.wait(0.005):
            table.push(IDS, np.full((len(IDS), 1), -1))
            assert_array_equal(table.pull(IDS), steps := steps + 1)
        return steps

    with ThreadPoolExecutor(1) as thread, writer_of("running", client) as writer:
        training = thread.submit(train)
        try:
            writer.write(ROWS[::2], 3 * ROWS[::2])
            yield
            writer.write(ROWS[1::2], 3 * ROWS[1::2])
        finally:
            done.set()
    for factor, name in enumerate(["published", "finished", "running"], 1):
        assert_array_equal(read(name, client), factor * ROWS)
    assert training.result() > 0
    assert_array_equal(ShardedTable.open("table", client=client).pull(IDS), training.result())
    assert_array_equal(client.compute(lazy).result(60), training.result())
    table.drop()
    wait_until(
        lambda: not any(client.run(lambda dask_worker: len(dask_worker.state.actors)).values())
    )


@pytest.mark.parametrize("count", [1, 2])
def test_all_workers_are_replaced_at_once(shell, count):
    with dask.config.set({"torch-data.copies": count}), everything(shell.client):
        old = list(shell.workers())
        assert shell.client.retire_workers(old) == {}  # with nowhere to go
        shell.add_workers(1)
        assert shell.client.retire_workers(old).keys() == set(old)


def test_lifetimes_end_together_and_the_last_worker_waits_for_a_new_one(shell):
    def end_lifetime(dask_worker):
        dask_worker.loop.add_callback(dask_worker.close_gracefully, reason="lifetime")

    with everything(shell.client):
        shell.client.run(end_lifetime)
        wait_until(lambda: len(shell.workers()) == 1 and "beyond its lifetime" in shell.log(), 60)
        new = shell.add_workers(1)
        wait_until(lambda: list(shell.workers()) == new, 60)


def test_a_cluster_is_scaled_down_and_adapts():
    with local_cluster(3) as cluster, Client(cluster) as client:
        with everything(client):
            cluster.scale(1)
            wait_until(lambda: len(cluster.scheduler.workers) == len(cluster.workers) == 1, 60)
            assert client.sync(client.scheduler.workers_to_close, n=1) in ([], ())
        for name in dtd.list_published():
            dtd.unpublish(name)
        cluster.scale(0)
        wait_until(lambda: not cluster.workers, 60)
        cluster.adapt(minimum=0, maximum=2, interval="100ms", wait_count=2)
        with writer_of("woken", client) as writer:
            writer.write(ROWS, ROWS)
        assert_array_equal(read("woken", client), ROWS)


def test_an_adaptive_cluster_keeps_its_last_worker_for_as_long_as_that_has_data():
    with local_cluster(2) as cluster, Client(cluster) as client:
        dtd.publish("x", ROWS)
        adaptive = cluster.adapt(minimum=0, maximum=0, interval="1h", wait_count=1)
        for _ in range(2):
            client.sync(adaptive.adapt)
        assert len(cluster.workers) == 1
        assert_array_equal(read("x", client), ROWS)
        dtd.unpublish("x")
        wait_until(lambda: client.sync(adaptive.adapt) or not cluster.workers, 60)


def test_what_scaling_to_no_workers_has_lost_is_reported_at_once(caplog):
    scheduler_log = logging.getLogger("distributed.scheduler.torch_data")
    with local_cluster(1) as cluster, Client(cluster) as client:
        scheduler_log.addHandler(caplog.handler)
        dtd.publish("x", ROWS)
        table = ShardedTable.create("table", len(IDS), 1)
        lost = pytest.raises(dtd.DataUnavailableError, match="last copy")
        with dtd.DaskDataset("x") as dataset:
            with lost, writer_of("running", client) as writer:
                cluster.scale(0)
                wait_until(lambda: not cluster.workers, 60)
                writer.write(ROWS, ROWS)
            with pytest.raises(dtd.DataUnavailableError, match=r"[Pp]ublish"):
                dataset[:]
        with pytest.raises(dtd.DataUnavailableError, match="was lost"):
            table.pull(IDS)
        wait_until(lambda: "cluster.scale closes workers even so" in caplog.text)
        scheduler_log.removeHandler(caplog.handler)


def test_workers_are_killed_in_turn_and_copies_are_made_again(shell):
    client = shell.client
    kept = dtd.publish({"array": ROWS, "series": pd.Series(ROWS)}, client=client)
    kept["lazy"] = dtd.publish("lazy", ROWS, client=client, persist=False)
    with writer_of("finished", client) as writer:
        writer.write(ROWS, ROWS)
    kept["finished"] = writer.result
    assert copies(list(kept.values()), client) == {2}
    with writer_of("running", client) as writer:
        writer.write(ROWS[::2], ROWS[::2])
        for worker, rows in zip(shell.workers(), np.array_split(ROWS[1::2], 3), strict=True):
            wait_until(
                lambda: has_parts_twice(client) and copies(list(kept.values()), client) == {2}
            )
            shell.kill(worker)
            writer.write(rows, rows)
            shell.keep_workers(3)
    for name in [*kept, "running"]:
        assert_array_equal(read(name, client), ROWS)


def test_a_write_goes_on_without_a_frozen_worker(shell):
    with writer_of("scores", shell.client) as writer:
        writer.write(ROWS[::2], ROWS[::2])
        with frozen(shell.process(min(shell.workers()))):
            writer.write(ROWS[1::2], ROWS[1::2])
    assert_array_equal(read("scores", shell.client), ROWS)


def test_only_what_has_no_recipe_is_kept_twice(shell):
    client = shell.client
    kept = dtd.publish("kept", ROWS, client=client)
    computed = dtd.publish("computed", da.ones(10, chunks=2), client=client)
    with dask.config.set({"torch-data.copies": 1}):
        single = dtd.publish("single", ROWS, client=client)
    own = client.scatter([ROWS], hash=False, broadcast=True)
    client.replicate(futures_of(kept), n=3)
    wait_until(lambda: copies([own, computed, single], client) == {1})  # by Dask's memory manager
    wait_until(lambda: copies(kept, client) == {2})
    client.amm.run_once()
    assert copies(kept, client) == {2}


def test_a_write_is_spread_evenly_over_the_workers_that_are_not_paused(shell):
    def set_status(name, dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = False  # or it would resume by itself
        dask_worker.status = type(dask_worker.status)[name]

    def status():
        return shell.client.scheduler_info(-1)["workers"][paused]["status"]

    paused, *others = shell.workers()
    shell.client.run(set_status, "paused", workers=[paused])
    wait_until(lambda: status() == "paused")
    try:
        with dask.config.set({"torch-data.copies": 1}), writer_of(None, shell.client) as writer:
            writer.write(ROWS, ROWS)
    finally:
        shell.client.run(set_status, "running", workers=[paused])
    holders = shell.client.who_has(futures_of(writer.result)).values()
    assert collections.Counter(worker for (worker,) in holders) == dict.fromkeys(others, 10)


def test_a_worker_stays_if_its_shard_fits_nowhere_else(shell):
    def set_limits(limit, dask_scheduler):
        for worker in dask_scheduler.workers.values():
            worker.memory_limit = limit

    table = ShardedTable.create("table", len(IDS), 1, shards=1, client=shell.client)
    before, workers = table.pull(IDS), list(table._entry.workers)
    shell.client.run_on_scheduler(set_limits, 1)
    try:
        assert shell.client.retire_workers(workers) == {}
    finally:
        shell.client.run_on_scheduler(set_limits, 2**32)
    assert "has no room" in shell.log()
    assert_array_equal(table.pull(IDS), before)


@pytest.mark.parametrize("count", [0, 1.5, "two"])
def test_copies_must_be_a_count(shell, count):
    refused = pytest.raises(ValueError, match=r"torch-data\.copies must be a whole number")
    with dask.config.set({"torch-data.copies": count}), refused:
        dtd.publish("x", ROWS, client=shell.client)


def test_the_workers_of_a_job_are_emptied_under_the_jobs_name(shell):
    """A cluster of batch jobs names the job, which Dask ignores, and then cancels it."""

    async def retire_while_the_other_starts(dask_scheduler):
        import asyncio

        from distributed import Status

        (new,) = (one for one in dask_scheduler.workers.values() if one.name == "other")
        while new.status != Status.running:
            await asyncio.sleep(0.01)
        new.status = Status.init  # as it is for a moment after it has registered
        retiring = asyncio.create_task(dask_scheduler.retire_workers(["worker"]))
        await asyncio.sleep(0)
        new.status = Status.running
        return await retiring

    data, job = dtd.publish("x", ROWS, client=shell.client), shell.workers()
    other = shell.start_worker("--name=other")  # the rest are worker-0, worker-1 and so on
    try:
        wait_until(lambda: "other" in shell.workers().values(), 90)
        assert shell.client.run_on_scheduler(retire_while_the_other_starts) == {}
        names = shell.workers()
        holders = shell.client.who_has(futures_of(data)).values()
        assert all("other" in map(names.get, own) for own in holders)
    finally:
        for process in (shell._processes[other], *map(shell.process, job)):
            kill_tree(process)
