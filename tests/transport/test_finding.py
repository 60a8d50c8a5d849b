"""Every way to name a cluster, and prompt errors where there is none."""

import json
import multiprocessing
import pickle
import socket
import time

import dask
import dask.array as da
import distributed
import pytest
from distributed import Client

import dask_torch_data as dtd
from dask_torch_data._cluster.client import current_client
from tests.support.rows import gives_up


@pytest.fixture
def published(cluster):
    """A client that is not the default one, on a cluster that has the name ``"ten"``."""
    with Client(cluster, set_as_default=False) as client:
        dtd.publish("ten", da.arange(10, chunks=4), client=client)
        yield client
        dtd.unpublish("ten", client=client)


@pytest.fixture
def scheduler_file(cluster, tmp_path):
    path = tmp_path / "scheduler.json"
    path.write_text(json.dumps({"address": cluster.scheduler_address}))
    return path


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"tcp://127.0.0.1:{reserved.getsockname()[1]}"


def rows(client=None):
    with dtd.DaskDataset("ten", client=client) as dataset:
        return dataset[:][0].tolist()


@pytest.mark.parametrize("way", ["client", "cluster", "address", "host:port", "path", "path text"])
def test_client_argument(published, cluster, scheduler_file, way):
    ways = {
        "client": published,
        "cluster": cluster,
        "address": cluster.scheduler_address,
        "host:port": cluster.scheduler_address.removeprefix("tcp://"),
        "path": scheduler_file,
        "path text": str(scheduler_file),
    }
    assert rows(ways[way]) == list(range(10))


@pytest.mark.parametrize("key", ["scheduler-address", "scheduler-file"])
def test_configured_cluster_becomes_the_default(published, cluster, scheduler_file, key):
    value = cluster.scheduler_address if key == "scheduler-address" else str(scheduler_file)
    with dask.config.set({key: value}):
        assert rows() == list(range(10))
        assert (dtd.named_array("ten") + 1).sum().compute() == 55


def test_current_client_comes_before_the_configuration(published, cluster, closed_port):
    with Client(cluster) as mine, dask.config.set({"scheduler-address": closed_port}):
        assert rows() == rows(published) == rows(cluster) == list(range(10))
        assert distributed.get_client() is mine


def test_in_a_dask_task(published):
    task = published.submit(lambda: dtd.named_array("ten").sum().compute())
    assert task.result(120) == 45


def test_in_a_forked_child(published, cluster):
    def child():
        copy = pickle.loads(stored)
        results.put([copy[:][0].tolist(), rows(), rows(published)])

    context = multiprocessing.get_context("fork")
    results = context.Queue()
    with Client(cluster), dtd.DaskDataset("ten") as dataset:
        stored = pickle.dumps(dataset)
        (process := context.Process(target=child, daemon=True)).start()
        assert results.get(timeout=60) == [list(range(10))] * 3
        process.join(60)
        assert rows() == dataset[:][0].tolist()


def test_dataset_outlives_its_client(published, cluster):
    with Client(cluster) as client:
        dataset = dtd.DaskDataset(da.arange(10, 20, chunks=4))
    assert dataset[:][0].tolist() == list(range(10, 20))
    with pytest.raises(dtd.DataUnavailableError, match="must be running, but it is closed"):
        rows(client)


def test_no_cluster():
    with pytest.raises(dtd.DataUnavailableError, match=r"'ten'.*DASK_SCHEDULER_ADDRESS"):
        rows()
    assert current_client() is None


def test_nothing_listens_at_the_address(closed_port):
    began = time.monotonic()
    with (
        dask.config.set({"torch-data.connect-timeout": "1s"}),
        pytest.raises(dtd.DataUnavailableError, match=f"{closed_port}.*is running"),
    ):
        rows(closed_port)
    assert time.monotonic() - began < 10  # Dask's own default is 30 s
    assert da.ones(3).sum().compute() == 3  # no half-made default client is left


def test_something_listens_and_never_answers():
    with socket.create_server(("127.0.0.1", 0)) as silent, gives_up("does not answer", timeout=1):
        rows(f"127.0.0.1:{silent.getsockname()[1]}")


def test_address_is_a_workers(published):
    with pytest.raises(dtd.DataUnavailableError, match="address is right") as kept:
        rows(next(iter(published.nthreads())))
    assert kept.tb  # which holds the failed client, as a notebook's last error does
    assert current_client() is None
    assert dask.config.get("scheduler", None) is None


def test_a_client_that_the_package_made_is_the_default_until_it_closes(published):
    rows(published.scheduler.address)
    assert dask.config.get("scheduler") == "dask.distributed"
    current_client().close()
    assert dask.config.get("scheduler", None) is None


@pytest.mark.parametrize("content", [None, "", "[]", '{"type": "Scheduler"}'])
def test_missing_or_broken_scheduler_file(tmp_path, content):
    path = tmp_path / "scheduler.json"
    if content is not None:
        path.write_text(content)
    with pytest.raises(dtd.DataUnavailableError, match=r"scheduler\.json.*Start the scheduler"):
        rows(path)


@pytest.mark.parametrize("address", ["tpc://127.0.0.1:1", "tcp://127.0.0.1:port"])
def test_malformed_address(address):
    with pytest.raises(dtd.DataUnavailableError, match=f"{address}.*address is right"):
        rows(address)


def test_client_of_another_type():
    with pytest.raises(TypeError, match=r"client must be a Client.*8786"):
        rows(8786)
