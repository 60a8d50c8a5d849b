import contextlib
import signal
import subprocess

import dask
import distributed
import psutil
import pytest
from distributed import Client

import dask_torch_data as dtd
from tests.launch.support import (
    STUCK,
    Footprint,
    background,
    supervisors,
    worker,
    worker_pids,
    write,
)
from tests.support import free_port, wait_until

pytestmark = pytest.mark.slow

CALLER = """
import signal, sys
import dask_torch_data as dtd
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    dtd.launch(sys.argv[1], args=sys.argv[3:], client=sys.argv[2])
except KeyboardInterrupt:
    print("interrupted", flush=True)
    input()  # a notebook's kernel lives on
"""


@pytest.fixture
def stuck(tmp_path):
    return write(tmp_path / "stuck.py", STUCK)


def test_ctrl_c_returns_once_nothing_is_left(client, stuck, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    address = client.scheduler.address
    with background("-c", CALLER, stuck, address, tmp_path, "deaf", **pipes) as caller:
        footprint = Footprint(client, tmp_path)
        caller.send_signal(signal.SIGINT)
        assert caller.stdout.readline() == "interrupted\n"
        assert footprint.remains() == []


def test_the_callers_death_leaves_nothing(client, stuck, tmp_path):
    with background("-c", CALLER, stuck, client.scheduler.address, tmp_path) as caller:
        footprint = Footprint(client, tmp_path)
        caller.kill()
        wait_until(lambda: not footprint.remains())


def test_a_timeout_leaves_nothing_and_is_not_restarted(client, stuck, tmp_path):
    with pytest.raises(dtd.LaunchError, match="timeout=2 s") as caught:
        dtd.launch(stuck, args=[tmp_path], timeout=2, max_restarts=5)
    assert caught.value.rank is None
    wait_until(lambda: supervisors(client) == [])


def test_workers_with_no_free_thread_are_an_error(client, stuck):
    def occupy(name):
        distributed.Event(name).set()
        distributed.Event("go").wait()

    busy = [client.submit(occupy, name, workers=[name]) for name in client.nthreads()]
    try:
        assert all(distributed.Event(name).wait(30) for name in client.nthreads())
        with (
            dask.config.set({"torch-data.timeout": "2s"}),
            pytest.raises(dtd.LaunchError, match=r"torch-data\.timeout"),
        ):
            dtd.launch(stuck)
    finally:
        distributed.Event("go").set()
    client.gather(busy)


def test_losing_workers_and_then_the_scheduler_leaves_nothing(stuck, tmp_path, threads):
    def start(name, world_size, **options):
        (folder := tmp_path / name).mkdir()
        done = threads.submit(dtd.launch, stuck, args=[folder], client=client, **options)
        return done, Footprint(client, folder, world_size)

    port = free_port()
    address = f"tcp://127.0.0.1:{port}"
    flags = ["--host=127.0.0.1", f"--port={port}", "--dashboard-address=127.0.0.1:0"]
    with contextlib.ExitStack() as stack:
        scheduler = stack.enter_context(background("-m", "distributed.cli.dask_scheduler", *flags))
        for _ in range(3):
            stack.enter_context(worker(address))
        client = stack.enter_context(Client(address))
        client.wait_for_workers(3, timeout=60)
        ways = {"killed": psutil.Process.kill, "closed": psutil.Process.terminate}
        for world_size, (way, strike) in zip((3, 2), ways.items(), strict=True):
            done, footprint = start(way, world_size)
            victim, pid = max(worker_pids(client).items())
            strike(psutil.Process(pid))
            with pytest.raises(dtd.LaunchError, match=f"with its Dask worker {victim}") as caught:
                done.result(timeout=60)
            assert caught.value.rank == world_size - 1
            wait_until(lambda footprint=footprint: not footprint.remains())
            wait_until(lambda victim=victim: victim not in client.nthreads())

        done, footprint = start("last", 1)
        scheduler.kill()
        with pytest.raises(dtd.DataUnavailableError, match="lost its Dask cluster"):
            done.result(timeout=60)
        wait_until(lambda: not footprint.remains())
