import signal
from importlib.metadata import version

import dask
import dask.array as da
import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import Client

import dask_torch_data as dtd
from dask_torch_data._cli.checks import compare_versions
from dask_torch_data._cluster.session import SchedulerSession
from tests.cli.conftest import Shell
from tests.support import free_port, local_cluster, wait_until


def troubles(shell, *names, seconds=0):
    findings = shell.json("check", *names, f"--seconds={seconds}")
    found = [one for one in findings if one["status"] != "ok"]
    assert all(one["advice"] for one in found if one["status"] != "skip")
    return [(one["status"], one["check"], one["message"]) for one in found]


def test_a_healthy_cluster_passes_and_is_measured(shell):
    dtd.publish("x", da.ones((20_000, 8), chunks=(2500, 8)))
    dtd.publish("y", da.arange(20_000, chunks=2500), persist=False)
    findings = shell.json("check", "x", "y", "--seconds=0.2")
    assert {one["status"] for one in findings} == {"ok"}
    assert [one["check"] for one in findings] == [
        *["workers", "workers", "versions", "spilling"],
        *["data", "chunks", "balance", "data", "chunks", "speed"],
    ]
    figures = findings[-1]["figures"]
    assert figures["rows_per_second"] > 0
    assert np.isclose(figures["bytes_per_second"], 72 * figures["rows_per_second"])
    assert " rows/s " in shell("check", "x", "--seconds=0.1").stdout


def test_bad_chunks_are_named(shell):
    dtd.publish("tiny", da.ones(1000, chunks=1), persist=False)
    dtd.publish("huge", da.ones(10**8, chunks=-1), persist=False)
    dtd.publish("tiled", da.ones((10, 80), chunks=(10, 10)))
    messages = [message for _, _, message in troubles(shell, "tiny", "huge", "tiled")]
    assert messages == [
        "'tiny' has 1,000 chunks of only 8 B.",
        "'huge' has a chunk of 762.94 MiB, which is a lot for a worker.",
        "Each row of 'tiled' is pieced together from 8 chunks.",
    ]


def test_imbalance_and_spilling_are_named(shell):
    worker = min(shell.client.nthreads())
    futures = shell.client.scatter([np.ones(50_000)] * 8, workers=[worker], hash=False)
    graph = {("x", number): future for number, future in enumerate(futures)}
    with dask.config.set({"torch-data.copies": 1}):  # or the other worker would get it too
        dtd.publish("x", da.Array(graph, "x", ((50_000,) * 8,), float))
    del futures, graph
    imbalance = ("warn", "balance", f"'x' is on 1 of 2 workers, with 100% on {worker}.")
    assert troubles(shell, "x") == [imbalance]

    def spilled():
        return shell.client.scheduler_info()["workers"][worker]["metrics"]["spilled_bytes"]["disk"]

    shell.client.run(lambda dask_worker: dask_worker.data.evict(), workers=[worker])
    wait_until(spilled)
    (_, check, message), _ = troubles(shell, "x")
    assert check == "spilling" and message.startswith(f"{worker} has spilled")
    dtd.unpublish("x")
    wait_until(lambda: not spilled())


def test_names_that_cannot_be_read_together_or_at_all(shell):
    dtd.publish("x", np.arange(3))
    dtd.publish("gaps", pd.Series([1, None], dtype="Int64"))
    lengths, reading = troubles(shell, "x", "gaps", seconds=0.05)
    assert lengths[:2] == ("warn", "data") and "'x' has 3, 'gaps' has 2" in lengths[2]
    assert reading == ("fail", "speed", "Reading 'gaps' fails.")
    assert shell.error("check", "gaps") == "Error: These checks failed: speed."


def test_lost_data_fails(shell):
    (future,) = shell.client.scatter([np.arange(5)])
    dtd.publish("x", da.from_delayed(future, (5,), int))
    shell.client.cancel([future], force=True)
    wait_until(lambda: shell.json("describe", "x")["state"] == "lost")
    lost, speed = troubles(shell, "x", seconds=1)
    assert lost[:2] == ("fail", "data") and speed[:2] == ("skip", "speed")


@pytest.mark.slow
def test_a_frozen_worker_fails_without_a_hang(shell):
    dtd.publish("x", da.arange(100, chunks=10))
    worker, pid = min(shell.client.run(lambda: psutil.Process().pid).items())
    psutil.Process(pid).send_signal(signal.SIGSTOP)
    try:
        with dask.config.set({"torch-data.connect-timeout": "2s"}):
            frozen, *_, speed = troubles(shell, "x", seconds=1)
    finally:
        psutil.Process(pid).send_signal(signal.SIGCONT)
    assert frozen[:2] == ("fail", "workers") and frozen[2].startswith(f"{worker} does not answer")
    assert speed[0] == "skip"


def test_a_worker_with_another_version_is_named(shell):
    def pretend():
        from distributed import versions

        def lie(packages):
            versions.get_package_info = truth
            return {**truth(packages), "toolz": "0.1"}

        truth, versions.get_package_info = versions.get_package_info, lie

    dtd.publish("x", np.arange(3))
    shell.client.run(pretend, workers=[worker := min(shell.client.nthreads())])
    message = f"toolz is {version('toolz')} here, but 0.1 on {worker}."
    assert troubles(shell, "x") == [("warn", "versions", message)]


@pytest.mark.parametrize(
    ("package", "own", "theirs", "status", "advice"),
    [
        ("python", "3.11.7.final.0", "3.11.7.final.0", "ok", ""),
        ("python", "3.11.7.final.0", "3.11.9.final.0", "warn", "everywhere."),
        ("python", "3.11.7.final.0", "3.12.1.final.0", "warn", "as bytecode are refused."),
        ("pandas", "3.1.2", "2.3.0", "warn", "tables are refused."),
        ("numpy", "2.4.6", "2.0.0", "warn", "everywhere."),
        ("numpy", "2.4.6", "1.26.4", "fail", "everywhere."),
        ("numpy", "2.4.6", None, "fail", "everywhere."),
        ("dask", "2026.11.0", "2026.11.1", "warn", "everywhere."),
        ("dask", "2026.11.0", "2026.12.0", "fail", "everywhere."),
    ],
)
def test_only_versions_that_prevent_all_reading_fail(package, own, theirs, status, advice):
    (finding,) = compare_versions({package: own}, {package: own}, {"w": {package: theirs}})
    assert finding.status == status and finding.advice.endswith(advice)


@pytest.mark.slow
def test_no_workers_and_a_worker_behind_a_firewall(monkeypatch):
    with local_cluster(0) as cluster, Client(cluster) as client:
        shell = Shell(client)
        dtd.publish("x", da.arange(100, chunks=10), persist=False)
        assert troubles(shell, "x") == [("fail", "workers", "The cluster has no workers.")]

        cluster.scale(1)
        client.wait_for_workers(1)
        (worker,), connect, closed = client.nthreads(), SchedulerSession.connect, free_port()

        def firewalled(link, address, timeout):
            return connect(link, address.replace(worker, f"tcp://127.0.0.1:{closed}"), timeout)

        monkeypatch.setattr(SchedulerSession, "connect", firewalled)
        (detour,) = troubles(shell, "x", seconds=0.05)
        assert detour[:2] == ("warn", "workers") and "only through the scheduler" in detour[2]
