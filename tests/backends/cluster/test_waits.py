"""Publishing and opening give up when the cluster makes no progress, and only then."""

import time
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import pytest

import dask_torch_data as dtd
from dask_torch_data._cluster import client
from dask_torch_data._cluster.session import SchedulerSession
from dask_torch_data._stores import cluster
from dask_torch_data.training import partition
from tests.support import wait_until
from tests.support.rows import gives_up
from tests.support.shell import frozen

pytestmark = pytest.mark.slow


def unsorted():
    values = np.random.default_rng().permutation(40)  # new keys, since Dask remembers quantiles
    return dd.from_pandas(pd.DataFrame({"x": values}), npartitions=4)


@pytest.mark.parametrize("kind", [np.asarray, pd.DataFrame])
def test_large_data_is_not_sent_to_a_frozen_worker_for_ever(shell, kind):
    with (
        dask.config.set({"torch-data.recipe-limit": 1}),
        frozen(shell.process(shell.busiest())),
        gives_up("no worker took it.*frozen", timeout=1),
    ):
        dtd.publish("x", kind(np.zeros((100_000, 2))), client=shell.client)
    assert dtd.list_published(client=shell.client) == []


COMPUTING = {
    "publish": lambda: dtd.publish("x", unsorted().sort_values("x")),
    "publish a recipe": lambda: dtd.publish("x", unsorted().set_index("x"), persist=False),
    "open": lambda: dtd.DaskDataset(unsorted().sort_values("x")),
    "open on demand": lambda: dtd.DaskDataset(
        unsorted().repartition(partition_size=100), persist=False
    ),
    "index": lambda: dtd.DaskDataset(np.arange(5))[da.arange(3)],
    "partition": lambda: partition(da.arange(10) % 2, 2),
}


@pytest.mark.parametrize("call", COMPUTING.values(), ids=COMPUTING)
def test_a_computation_on_the_way_gives_up_without_workers(_shell, call):
    _shell.keep_workers(0)
    with _shell.client.as_current(), gives_up("Dask must compute.*running workers", timeout=1.5):
        call()
    wait_until(lambda: not _shell.client.futures)


WAITING = {
    "publish": lambda: dtd.publish("x", da.ones(4)),
    "send": lambda: dtd.publish("x", np.ones(1000)),
    "sort": COMPUTING["publish"],
    "read on demand": lambda: dtd.DaskDataset(da.ones(4, chunks=1), persist=False)[:],
    "launch": lambda: dtd.launch(print),
}


@pytest.mark.parametrize("call", WAITING.values(), ids=WAITING)
def test_a_wait_for_a_first_worker_says_so_once(_shell, call, caplog, monkeypatch):
    _shell.keep_workers(0)
    monkeypatch.setattr(client, "_last_report", {})
    with (
        _shell.client.as_current(),
        dask.config.set({"torch-data.timeout": 1.5, "torch-data.recipe-limit": 5000}),
        pytest.raises(dtd.DaskTorchDataError),
    ):
        call()
    (message,) = [one.message for one in caplog.records if one.name == client.__name__]
    assert f"{_shell.address} has no workers. Waiting up to 1.5 s" in message


def test_the_wait_goes_on_and_ends_when_a_worker_joins(_shell, caplog, monkeypatch):
    _shell.keep_workers(0)
    monkeypatch.setattr(client, "_last_report", {})
    with ThreadPoolExecutor(1) as thread:
        publishing = thread.submit(dtd.publish, "late", da.arange(4), client=_shell.client)
        wait_until(lambda: "has no workers" in caplog.text)
        _shell.add_workers(1)
        assert len(publishing.result()) == 4
    dtd.unpublish("late", client=_shell.client)


def test_a_computation_on_the_way_gives_up_inside_a_task_too(_shell):
    def index_by(resources):
        own = distributed.get_client()
        future = own.submit(np.arange, 3, resources=resources, pure=False)
        index = da.from_delayed(future, (3,), int)
        try:
            with dask.config.set({"torch-data.timeout": 2}):
                return dtd.DaskDataset(np.arange(5))[index][0].tolist()
        finally:
            assert distributed.get_client() is own

    _shell.keep_workers(1)  # whose only thread the task must give up
    assert _shell.client.submit(index_by, {}).result(60) == [0, 1, 2]
    with pytest.raises(dtd.DataUnavailableError, match="Dask must compute"):
        _shell.client.submit(index_by, {"absent": 1}).result(60)


def test_a_computation_on_the_way_may_take_longer_than_the_timeout(shell):
    def slow(part):
        time.sleep(3 if part.index[0] == 0 and not marker.exists() else 0)
        marker.touch() if part.index[0] == 0 else None
        return part

    marker = shell.directory / "slept"
    frame = unsorted()
    frame = frame.map_partitions(slow, meta=frame._meta).sort_values("x")
    with dask.config.set({"torch-data.timeout": 1.5}):
        dtd.publish("x", frame, client=shell.client)
    with dtd.DaskDataset("x", client=shell.client) as dataset:
        assert dataset[:][0]["x"].tolist() == list(range(40))


def test_a_task_that_waits_for_a_frozen_workers_chunk_is_no_progress(shell):
    client, (first, second) = shell.client, shell.workers()
    (chunk,) = client.scatter([np.arange(4)], workers=[first], hash=False)
    with dask.annotate(workers=[second]), dask.config.set({"optimization.fuse.active": False}):
        derived = da.from_delayed(chunk, (4,), int) + 1
        with (
            frozen(shell.process(first)),
            dask.config.set({"torch-data.timeout": 1}),
            pytest.raises(dtd.DataUnavailableError, match="no worker has worked towards it"),
        ):
            dtd.publish("x", derived, client=client)


def test_waiting_asks_about_a_bounded_number_of_chunks(shell, monkeypatch):
    def call(self, method, **arguments):
        if method == "locate":
            asked.append(len(arguments["keys"]))
        return real(self, method, **arguments)

    asked, real = [], SchedulerSession.call
    monkeypatch.setattr(SchedulerSession, "call", call)
    monkeypatch.setattr(cluster, "_LOCATED_AT_ONCE", 7)
    with dtd.DaskDataset(da.arange(100, chunks=2), client=shell.client) as dataset:
        assert max(asked) == 7
        assert dataset[:][0].tolist() == list(range(100))
