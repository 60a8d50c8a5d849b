"""Clusters of a real Dask Gateway server, which runs them as processes on this machine."""

import contextlib
import json
import os
import pickle
import subprocess
import sys
import time

import dask
import pytest
from distributed import Client

import dask_torch_data as dtd
from tests.support import free_port, kill_tree, wait_until
from tests.support.rows import ROWS, check, publish_numbered, read_epoch

dask_gateway = pytest.importorskip("dask_gateway")
pytestmark = pytest.mark.slow


def settings(address, directory):
    environment = {name: value for name, value in os.environ.items() if name.startswith("DASK_")}
    return {
        "DaskGateway": {
            "address": f"127.0.0.1:{free_port()}",
            "backend_class": "dask_gateway_server.backends.local.UnsafeLocalBackend",
        },
        "Proxy": {"address": address},
        "LocalBackend": {"clusters_directory": str(directory)},
        "ClusterConfig": {
            "scheduler_cmd": [sys.executable, "-m", "dask", "scheduler"],
            "worker_cmd": [
                sys.executable,
                "-m",
                "dask",
                "worker",
                "--no-nanny",
                "--host=127.0.0.1",
            ],
            "environment": {**environment, "TESTS_WITHOUT_PYDATA_SPARSE": "1"},
            "idle_timeout": 3600,
        },
    }


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    def answers():
        assert server.poll() is None, (directory / "log").read_text()
        with contextlib.suppress(OSError, ValueError, dask_gateway.GatewayServerError):
            return gateway.get_versions()

    directory, address = tmp_path_factory.mktemp("gateway"), f"127.0.0.1:{free_port()}"
    (file := directory / "config.json").write_text(json.dumps(settings(address, directory)))
    command = [sys.executable, "-m", "dask_gateway_server", "--config", file]
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(open(directory / "log", "w"))
        server = subprocess.Popen(command, cwd=directory, stdout=log, stderr=log)
        stack.callback(kill_tree, server)
        stack.enter_context(dask.config.set({"gateway.http-client.proxy": False}))
        gateway = stack.enter_context(dask_gateway.Gateway(f"http://{address}", auth="basic"))
        wait_until(answers, 90)
        yield gateway


@contextlib.contextmanager
def cluster_with_data(gateway):
    with gateway.new_cluster() as cluster:
        cluster.scale(1)
        with cluster.get_client() as client:
            client.wait_for_workers(1, timeout=90)
            publish_numbered(client)
        yield cluster


@pytest.fixture(scope="module")
def cluster(gateway):
    with cluster_with_data(gateway) as cluster:
        yield cluster


@pytest.mark.parametrize(
    ("start", "direct"), [(None, None), ("fork", None), ("fork", False), ("spawn", False)]
)
def test_an_epoch(cluster, start, direct):
    """Outside Kubernetes the workers cannot be reached, as with ``direct_to_workers=False``."""
    options = {"num_workers": 1, "multiprocessing_context": start} if start else {}
    with Client(cluster, direct_to_workers=direct) as client:
        assert client.scheduler.address.startswith("gateway://127.0.0.1:")
        with dtd.DaskDataset("features", "labels") as dataset:
            read_epoch(dataset, **options)


def test_a_pickle_has_no_key_and_its_copy_borrows_that_of_a_client(cluster):
    with cluster.get_client() as client, dtd.DaskDataset("features", "labels") as dataset:
        stored = pickle.dumps(dataset)
        check(client.submit(lambda copy: copy[[7, 3]], dataset).result(90), [7, 3])
    assert not any(line.encode() in stored for line in cluster.security.tls_key.splitlines())
    with pytest.raises(dtd.DataUnavailableError, match="needs a TLS certificate"):
        pickle.loads(stored)[0]
    with cluster.get_client(set_as_default=False):
        with pickle.loads(stored) as copy:
            read_epoch(copy, num_workers=1, multiprocessing_context="fork")
        with pickle.loads(stored) as copy:
            check(copy[:], range(ROWS))


def test_a_rank_reads_a_dataset_that_is_passed_to_it(cluster):
    with dtd.DaskDataset("features", "labels", client=cluster) as dataset:
        (batch,) = dtd.launch(lambda copy: copy[[7, 3]], args=[dataset], client=cluster)
    check(batch, [7, 3])


def test_the_idle_timeout_waits_for_a_slow_reader_but_not_for_an_idle_one(gateway):
    def shorten(dask_scheduler):  # only now, so that it does not strike while the cluster starts
        import asyncio

        service = dask_scheduler.services["gateway"]
        service.idle_timeout = 3
        service.check_idle_task.cancel()
        service.check_idle_task = asyncio.ensure_future(service.check_idle())

    def is_running():
        return gateway.get_cluster(cluster.name).status.name == "RUNNING"

    with cluster_with_data(gateway) as cluster, cluster.get_client() as client:
        client.submit(abs, -1).result()  # from which the time counts
        client.run_on_scheduler(shorten)
        with dtd.DaskDataset("features", "labels") as dataset:
            dataset.prefetch(slice(None))  # so no read below needs the cluster
            for row in range(60):
                check(dataset[[row]], [row])
                time.sleep(0.1)
            assert is_running()
            wait_until(lambda: not is_running())
