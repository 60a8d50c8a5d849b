"""The companions and the command line give up on a scheduler or worker that is frozen."""

from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import futures_of

import dask_torch_data as dtd
from dask_torch_data._cli import facts
from dask_torch_data._cluster import bounded
from dask_torch_data.embedding import ShardedTable
from dask_torch_data.training import partition
from tests.launch.support import write
from tests.support import wait_until
from tests.support.shell import frozen, shell_cluster

pytestmark = pytest.mark.slow

IMPATIENT = {"torch-data.timeout": "1s", "torch-data.connect-timeout": "1s"}


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    with shell_cluster(tmp_path_factory.mktemp("frozen"), 1) as cluster:
        yield cluster


@pytest.mark.parametrize(
    "call",
    [
        bounded.worker_info,
        lambda client: bounded.ask_each(client, 1, print),
        lambda client: facts.of_all(client, ["x"]),
        lambda client: partition(da.ones(4), 2, client=client),
        lambda client: ShardedTable.open("items", client=client),
    ],
)
def test_a_frozen_scheduler_is_an_error(shell, call):
    silent = pytest.raises(dtd.DataUnavailableError, match="does not answer")
    with frozen(shell.scheduler), dask.config.set(IMPATIENT), silent:
        call(shell.client)


def test_labels_on_a_frozen_worker_are_an_error(shell):
    labels = shell.client.persist(da.arange(4))
    wait_until(futures_of(labels)[0].done)
    (worker,) = shell.workers()
    silent = pytest.raises(dtd.DataUnavailableError, match="no worker has worked towards it")
    with frozen(shell.process(worker)), dask.config.set(IMPATIENT), silent:
        partition(labels, 2, client=shell.client)


def test_labels_may_take_longer_than_the_time_out(shell):
    def slow(block):
        import time

        time.sleep(3)
        return block

    with dask.config.set(IMPATIENT):
        labels = da.arange(4).map_blocks(slow, meta=np.empty(0, int))
        assert partition(labels, 1, client=shell.client)[0].tolist() == [0, 1, 2, 3]


def test_a_launch_ends_when_its_scheduler_freezes(shell, tmp_path):
    started = tmp_path / "started"
    script = write(
        tmp_path / "wait.py", f"open({str(started)!r}, 'w'); __import__('time').sleep(99)"
    )
    with ThreadPoolExecutor(1) as thread:
        launch = thread.submit(dtd.launch, script, client=shell.client)
        wait_until(started.exists, 90)
        with dask.config.set(IMPATIENT), frozen(shell.scheduler):
            error = launch.exception(100)
    assert isinstance(error, dtd.DataUnavailableError) and "frozen" in str(error)
