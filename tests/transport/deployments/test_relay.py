"""Rows come through the scheduler where workers cannot be reached."""

import contextlib
import os
import socket
import subprocess
import sys
import time
import uuid
import warnings

import dask
import dask.array as da
import psutil
import pytest
from distributed import Client

import dask_torch_data as dtd
from tests.support import ROOT, free_port, wait_until
from tests.support.proxy import Proxy
from tests.support.rows import BATCH, ROWS, check, gives_up, numbered, publish_numbered, read_epoch
from tests.support.shell import ShellCluster, frozen, shell_cluster

DETOUR = "cannot be reached from here"


@pytest.fixture(scope="module")
def _shell(tmp_path_factory):
    with shell_cluster(tmp_path_factory.mktemp("relay")) as shell:
        yield shell


@pytest.fixture
def shell(_shell):
    _shell.keep_workers(2)
    publish_numbered(_shell.client)
    yield _shell
    for name in ("features", "labels"):
        _shell.client.unpublish_dataset(name)


@pytest.fixture
def indirect(shell):
    with Client(shell.address, direct_to_workers=False), warnings.catch_warnings():
        warnings.filterwarnings("error", f".*{DETOUR}")
        with dtd.DaskDataset("features", "labels") as dataset:
            yield dataset


def relayed(shell):
    """Return how many messages the scheduler has passed on to workers."""

    def count(dask_scheduler):
        return dask_scheduler.counters["op"].components[0]["proxy"]

    return shell.client.run_on_scheduler(count)


def test_direct_to_workers_false_reads_by_spans(shell, indirect):
    before = relayed(shell)
    with dask.config.set({"torch-data.read-ahead": "64MiB"}):
        read_epoch(indirect)
    assert 0 < indirect.stats().requests <= relayed(shell) - before < ROWS // BATCH / 2


@pytest.mark.slow
def test_the_buffers_leave_the_cluster_while_other_readers_stay(shell, indirect):
    def memory():
        processes = [shell.scheduler, *map(shell.process, shell.workers())]
        return sum(psutil.Process(one.pid).memory_info().rss for one in processes)

    data = da.ones((2, 1 << 20), chunks=(2, -1), dtype="u1")
    with dtd.DaskDataset("labels", client=shell.client) as direct, dtd.DaskDataset(data) as wide:
        assert direct[:][0].sum() and wide[0][0].all()
        before = memory()
        assert wide[[0, 1] * 30][0].all()
        wait_until(lambda: memory() - before < 30e6)


def test_on_demand(indirect):
    read_epoch(dtd.DaskDataset(*numbered(), persist=False), shuffle="block")


@pytest.mark.parametrize("num_workers", [0, 2])
def test_worker_is_killed(shell, indirect, num_workers):
    assert read_epoch(indirect, lambda: shell.kill(shell.busiest()), num_workers=num_workers) > 0


@pytest.mark.slow
def test_worker_freezes(shell, indirect):
    with frozen(shell.process(shell.busiest())), gives_up("may be frozen", timeout=2):
        indirect[:]
    check(indirect[:], range(ROWS))


def translate_for_the_scheduler(shell, contact, real):
    def translate():  # as a NAT would
        import distributed.core

        def connect(address, *args, connect=distributed.core.connect, **kwargs):
            return connect(real if address == contact else address, *args, **kwargs)

        distributed.core.connect = connect

    shell.client.run_on_scheduler(translate)


@pytest.mark.slow
def test_a_worker_that_could_not_be_reached_is_tried_again(tmp_path):
    real = f"tcp://127.0.0.1:{free_port()}"
    with shell_cluster(tmp_path, 0) as shell, Proxy(real) as proxy:
        translate_for_the_scheduler(shell, proxy.address, real)
        shell.add_workers(where=[f"--contact-address={proxy.address}", f"--listen-address={real}"])
        with proxy.cut(), pytest.warns(UserWarning, match=DETOUR):
            dataset = dtd.DaskDataset(*numbered(), client=shell.client)

        def is_read_directly():
            before = relayed(shell)
            check(dataset[:], range(ROWS))
            return relayed(shell) == before

        with dataset:
            wait_until(is_read_directly)


@pytest.mark.slow
@pytest.mark.parametrize("port", ["refuses", "is silent"])
def test_contact_address_that_only_the_scheduler_can_reach(tmp_path, port):
    with shell_cluster(tmp_path, 1) as shell, socket.socket() as decoy:  # a cluster warns once
        publish_numbered(shell.client)
        decoy.bind(("127.0.0.1", 0))
        if port == "is silent":
            decoy.listen()
        contact, real = (f"tcp://127.0.0.1:{one}" for one in (decoy.getsockname()[1], free_port()))
        translate_for_the_scheduler(shell, contact, real)
        where = [f"--contact-address={contact}", f"--listen-address={real}"]
        assert shell.add_workers(1, where=where) == [contact]
        with dask.annotate(workers=contact):
            labels = numbered()[1]
        began = time.monotonic()
        with pytest.warns(UserWarning, match=f"{contact} {DETOUR}") as warned:
            with dtd.DaskDataset("features", labels, client=shell.client) as dataset:
                assert time.monotonic() - began < 20  # Dask would try for 30 s
                before = relayed(shell)
                read_epoch(dataset)
                assert 0 < relayed(shell) - before < dataset.stats().requests  # only that worker
            read_epoch(dtd.DaskDataset("features", labels, client=shell.client), num_workers=1)
        assert sum(DETOUR in str(one.message) for one in warned) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("role", "handler", "match"),
    [
        ("scheduler", "proxy", "through the scheduler.*refused.*Open the workers' ports"),
        ("scheduler", "run_function", "scheduler at .* could not load.*Client.run allowed"),
        ("worker", "run", "worker at .* could not load.*Client.run allowed"),
    ],
)
def test_blocked_handler(tmp_path, role, handler, match):
    env = {f"DASK_DISTRIBUTED__{role.upper()}__BLOCKED_HANDLERS": repr([handler])}
    with shell_cluster(tmp_path, 1, env=env) as shell:
        shell.connect(direct_to_workers=handler != "proxy")
        with pytest.raises(dtd.DataUnavailableError, match=match):
            dtd.DaskDataset(*numbered(), client=shell.client)


@pytest.fixture
def two_hosts():
    """Command prefixes for a cluster's host and a trainer's, which reaches only 192.0.2.1."""

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True, capture_output=True)

    inside, outside = (f"dtd-{uuid.uuid4().hex[:8]}" for _ in range(2))
    with contextlib.ExitStack() as stack:
        try:
            for name in (inside, outside):
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
            ip(f"-n {inside} link add wire type veth peer name wire netns {outside}")
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"network namespaces cannot be made here: {error}")
        for name, host in ((inside, 1), (inside, 3), (outside, 2)):
            ip(f"-n {name} address add 192.0.2.{host}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        # Packets for the workers' address vanish, as at a firewall.
        ip(f"-n {outside} neighbour add 192.0.2.3 lladdr 02:00:00:00:00:99 dev wire")
        yield [["ip", "netns", "exec", name] for name in (inside, outside)]


@pytest.mark.slow
def test_only_the_scheduler_is_reachable_across_a_network(two_hosts, tmp_path):
    inside, outside = two_hosts
    with ShellCluster(tmp_path, prefix=inside) as shell:
        shell.start_scheduler(host="192.0.2.1")
        shell.start_worker(where=["--host=192.0.2.3"])
        job = subprocess.run(
            [*outside, sys.executable, "-m", "tests.transport.deployments.job", "publish"],
            env={**os.environ, "DASK_SCHEDULER_ADDRESS": shell.address},
            cwd=ROOT,
            capture_output=True,
            text=True,
            timeout=150,
        )
    assert job.returncode == 0, job.stderr
    assert job.stderr.count(DETOUR) == 1 and "Traceback" not in job.stderr
    assert 0 < int(job.stdout) < ROWS // BATCH / 2
