"""Schedulers and workers that report another version of Dask, NumPy or pandas."""

import contextlib
import os
import re
from importlib.metadata import version

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import dask_torch_data as dtd
from dask_torch_data.embedding import ShardedTable
from dask_torch_data.training import partition
from tests.cli.conftest import Shell
from tests.support.shell import ShellCluster, shell_cluster

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::distributed.versions.VersionMismatchWarning"),
]


def reporting(folder, package, number):
    """Return a cluster whose processes find this version in the package's metadata."""
    metadata = folder / "path" / f"{package}-{number}.dist-info" / "METADATA"
    metadata.parent.mkdir(parents=True)
    metadata.write_text(f"Name: {package}\nVersion: {number}\n")
    path = os.pathsep.join([str(folder / "path"), os.environ["PYTHONPATH"]])
    return ShellCluster(folder, env={"PYTHONPATH": path}, prefix=())


@contextlib.contextmanager
def refused(who, package, number, error=dtd.DataUnavailableError):
    both = re.escape(f"has {package} {number}, but this process has {version(package)}")
    with pytest.raises(error, match=f"(?i){who}.* {both}"):
        yield


def test_a_scheduler_with_another_dask_is_sent_nothing(tmp_path):
    with reporting(tmp_path, "dask", "2099.1.0") as odd, ShellCluster(tmp_path) as workers:
        odd.start_scheduler()
        odd.connect()
        client = workers.client = odd.client
        workers.add_workers()
        for use in (
            lambda: dtd.DaskDataset(da.ones(4), client=client),
            lambda: dtd.publish("x", np.ones(4), client=client),
            lambda: partition(da.ones(4), 2, client=client),
            lambda: ShardedTable.create("items", 4, 2, client=client),
        ):
            with refused("The scheduler", "dask", "2099.1.0"):
                use()
        with refused("The scheduler", "dask", "2099.1.0", dtd.LaunchError):
            dtd.launch(print, client=client)
        assert "Run out-of-band function 'install'" not in odd.log()


def test_a_worker_with_another_numpy_is_refused_also_if_it_joins_later(tmp_path):
    with shell_cluster(tmp_path, 1) as ours, reporting(tmp_path, "numpy", "1.26.4") as odd:
        client, (first,) = ours.client, ours.workers()
        odd.client = client
        dtd.publish("x", np.arange(4), client=client)
        with dtd.DaskDataset("x", client=client) as dataset:
            (late,) = odd.add_workers()
            client.retire_workers([first])
            ours.kill(first)  # or it could still answer while it closes
            with refused(late, "numpy", "1.26.4"):
                dataset[:]
        with refused(late, "numpy", "1.26.4"):
            dtd.DaskDataset("x", client=client)
        with refused(late, "numpy", "1.26.4"):
            ShardedTable.create("items", 4, 2, client=client)
        with refused(late, "numpy", "1.26.4", dtd.LaunchError):
            dtd.launch(print, client=client)
        findings = Shell(client).json("check", "x")
        troubles = [(one["status"], one["check"]) for one in findings if one["status"] != "ok"]
        assert troubles == [("fail", "versions"), ("skip", "speed")]


def test_another_pandas_refuses_only_tables(tmp_path):
    table = pd.DataFrame({"a": range(4)})
    with shell_cluster(tmp_path, 0) as ours, reporting(tmp_path, "pandas", "99.0.0") as odd:
        client = odd.client = ours.client
        (worker,) = odd.add_workers()
        with dtd.DaskDataset(da.arange(4), client=client) as dataset:
            assert dataset[:][0].tolist() == [0, 1, 2, 3]
        frame = dd.from_pandas(table, npartitions=2)
        for data in (frame, client.persist(frame), frame.to_dask_array(lengths=[2, 2])):
            with refused(worker, "pandas", "99.0.0"):
                dtd.DaskDataset(data, client=client)
        with refused(worker, "pandas", "99.0.0"):
            dtd.publish("t", table, client=client)
        with refused(worker, "pandas", "99.0.0", dtd.LaunchError):
            dtd.launch(print, args=[table], client=client)
