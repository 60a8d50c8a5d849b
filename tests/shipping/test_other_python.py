"""A cluster on another minor version of Python, which has neither torch nor this package."""

import platform
import re
import subprocess

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client

import dask_torch_data as dtd
from dask_torch_data.embedding import ShardedTable
from dask_torch_data.testing import fake_data
from dask_torch_data.training import partition
from tests.cli.conftest import Shell
from tests.shipping import environment
from tests.support.shell import ShellCluster, shell_cluster

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::distributed.versions.VersionMismatchWarning"),
]

ROWS = np.arange(600.0).reshape(100, 6)
TABLE = pd.DataFrame({"user": np.arange(100) * 37 % 100, "text": list(map(str, range(100)))})


@pytest.fixture(scope="module")
def python():
    return environment.build()


@pytest.fixture(scope="module")
def both(python):
    """A pattern for a message that names both versions."""
    code = "import platform; print(platform.python_version())"
    theirs = subprocess.check_output([python, "-c", code], text=True).strip()
    assert theirs.split(".")[:2] != list(platform.python_version_tuple()[:2])
    return re.escape(f"Python {theirs}, but this process has {platform.python_version()}")


@pytest.fixture(scope="module")
def other(python, tmp_path_factory):
    with shell_cluster(tmp_path_factory.mktemp("other"), 2, prefix=(), python=python) as cluster:
        yield cluster


@pytest.fixture
def client(other):
    workers = other.workers()
    with Client(other.address) as client:
        yield client
        for name in client.list_datasets():
            client.unpublish_dataset(name)
    assert other.scheduler.poll() is None and other.workers() == workers, other.log()


@pytest.mark.parametrize("persist", [True, False])
@pytest.mark.parametrize("direct", [True, False])
def test_arrays_are_published_and_read(client, other, persist, direct):
    dtd.publish("x", da.from_array(ROWS, chunks=(10, 6)) + 1, persist=persist)
    with (
        Client(other.address, direct_to_workers=direct, set_as_default=False) as reader,
        dtd.DaskDataset("x", client=reader) as dataset,
    ):
        np.testing.assert_array_equal(dataset[[93, 7, 41]][0], ROWS[[93, 7, 41]] + 1)


def test_tables_are_published_sorted_and_read(client):
    dtd.publish("t", dd.from_pandas(TABLE, npartitions=4))
    with dtd.DaskDataset(dtd.named_dataframe("t").sort_values("user")) as dataset:
        (rows,) = dataset[:]
    assert rows["user"].tolist() == list(range(100))
    assert list(rows["text"]) == TABLE.sort_values("user")["text"].tolist()


def test_the_command_line_publishes_and_checks(client, tmp_path):
    shell = Shell(client)
    np.save(tmp_path / "x.npy", ROWS)
    TABLE.to_parquet(tmp_path / "t.parquet")
    shell("publish", "x", str(tmp_path / "x.npy"), "--chunk-rows=10", "--no-persist")
    shell("publish", "t", str(tmp_path / "t.parquet"))
    with dtd.DaskDataset("x", "t") as dataset:
        rows, table = dataset[:]
    np.testing.assert_array_equal(rows, ROWS)
    assert table["user"].tolist() == TABLE["user"].tolist()
    findings = shell.json("check", "x", "--seconds=0.05")
    (trouble,) = [one for one in findings if one["status"] != "ok"]
    assert trouble["status"] == "warn" and trouble["message"].startswith("python is")
    assert findings[-1]["figures"]["rows_per_second"] > 0


def test_fake_data_is_the_same_and_can_be_partitioned(client):
    data, labels = fake_data(50, 3, chunk_rows=10)
    with dtd.DaskDataset(data) as dataset:
        np.testing.assert_array_equal(dataset[:][0], data.compute(scheduler="sync"))
    here = partition(labels.compute(scheduler="sync"), 3, scheme="shards")
    np.testing.assert_equal(partition(labels, 3, scheme="shards"), here)


def test_an_embedding_table_is_trained_saved_and_read(client, tmp_path):
    table = ShardedTable.create("items", 10, 2, init="zeros", lr=1.0)
    table.push([1, 8], np.ones((2, 2)))
    table.save(tmp_path)
    loaded = ShardedTable.load(tmp_path, "again")
    assert loaded.pull([0, 1, 8]).tolist() == [[0, 0], [-1, -1], [-1, -1]]
    assert loaded.to_dask_array().sum().compute() == -4


@pytest.mark.parametrize(
    "use",
    [
        dtd.DaskDataset,
        lambda data: dtd.DaskDataset(data, persist=False),
        lambda data: dtd.publish("x", data),
        lambda data: dtd.publish("x", data, persist=False),
        lambda data: partition(data, 2),
    ],
)
def test_a_function_that_would_travel_as_bytecode_is_refused(client, both, use):
    def doubled(block):
        return 2 * block

    with pytest.raises(dtd.DataUnavailableError, match=f"{both}.*doubled would be sent as byte"):
        use(da.arange(10, chunks=5).map_blocks(doubled))
    assert dtd.list_published() == []


def test_a_sort_sends_no_bytecode_to_find_its_quantiles(client, both):
    frame = dd.from_pandas(TABLE, npartitions=4).map_partitions(lambda part: part)
    with pytest.raises(dtd.DataUnavailableError, match=both):
        dtd.DaskDataset(frame.sort_values("user"))


def test_a_name_that_holds_the_clusters_bytecode_is_not_unpickled(client, other, python, both):
    code = (
        "import sys, dask.array, distributed\n"
        "data = dask.array.ones(4).map_blocks(lambda block: abs(block))\n"
        "with distributed.Client(sys.argv[1]) as client:\n"
        "    client.publish_dataset(lazy=data, persisted=data.persist())"
    )
    subprocess.run([python, "-c", code, other.address], check=True)
    for use in (dtd.DaskDataset, dtd.named_array):
        with pytest.raises(dtd.DataUnavailableError, match=f"{both}.*'lazy' holds a function"):
            use("lazy")
    with dtd.DaskDataset("persisted") as dataset:
        assert dataset[:][0].tolist() == [1] * 4


def test_the_remedy_of_an_importable_function_works(client):
    with dtd.DaskDataset(da.arange(4, chunks=2).map_blocks(np.negative)) as dataset:
        assert dataset[:][0].tolist() == [0, -1, -2, -3]


def test_launch_is_refused(client, both):
    with pytest.raises(dtd.LaunchError, match=f"worker at .* has {both}"):
        dtd.launch(lambda: None)


def test_a_worker_that_joins_later_serves_rows_but_gets_no_bytecode(python, both, tmp_path):
    with (
        shell_cluster(tmp_path, 1) as ours,
        ShellCluster(tmp_path, prefix=(), python=python) as late,
    ):
        (first,) = ours.workers()
        with dtd.DaskDataset(da.from_array(ROWS, chunks=(10, 6)), client=ours.client) as dataset:
            late.client = ours.client
            late.add_workers()
            ours.client.retire_workers([first])
            ours.kill(first)  # or it could still answer while it closes
            np.testing.assert_array_equal(dataset[:][0], ROWS)
        with pytest.raises(dtd.DataUnavailableError, match=f"worker at .* has {both}"):
            dtd.DaskDataset(da.ones(4).map_blocks(lambda block: block), client=ours.client)
