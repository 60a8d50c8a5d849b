"""Publishing and opening give up when the cluster makes no progress, and only then."""

import time

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import dask_torch_data as dtd
from dask_torch_data._backends import cluster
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

    asked, real = [], cluster.SchedulerSession.call
    monkeypatch.setattr(cluster.SchedulerSession, "call", call)
    monkeypatch.setattr(cluster, "_LOCATED_AT_ONCE", 7)
    with dtd.DaskDataset(da.arange(100, chunks=2), client=shell.client) as dataset:
        assert max(asked) == 7
        assert dataset[:][0].tolist() == list(range(100))
