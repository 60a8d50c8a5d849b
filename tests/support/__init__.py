"""Real clusters and real ranks for the tests."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
from distributed import LocalCluster
from distributed.comm import inproc

ROOT = Path(__file__).parents[2]


def local_cluster(n_workers=2, **options):
    defaults = {"threads_per_worker": 1, "dashboard_address": "127.0.0.1:0", "host": "127.0.0.1"}
    if options.get("processes") is False and "protocol" not in options:
        defaults["host"] = None
        inproc.global_manager._ip = "127.0.0.1"  # or Dask looks for its route to a public address
    return LocalCluster(n_workers=n_workers, **{**defaults, **options})


def wait_until(condition, timeout=30):
    """Poll until ``condition()`` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def kill_tree(process):
    """Kill a process that the test started, and its descendants."""
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        for member in [*parent.children(recursive=True), parent]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


def run_python(*args, env=None, timeout=150, check=True, cwd=ROOT):
    """Run Python to its end, and return the ``CompletedProcess`` with its output as text."""
    command = [sys.executable, *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    env = {**os.environ, "TESTS_WITHOUT_PYDATA_SPARSE": "1", **(env or {})}
    with subprocess.Popen(command, env=env, cwd=cwd, **pipes) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        except BaseException:
            kill_tree(process)
            raise
    assert not check or process.returncode == 0, f"{command} failed:\n{out}\n{err}"
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def torchrun(script, *args, ranks=2, scheduler=None, env=None, **options):
    """Run ``script`` under torchrun on loopback. ``scheduler`` is a Dask scheduler's address."""
    env = {**(env or {}), **({"DASK_SCHEDULER_ADDRESS": scheduler} if scheduler else {})}
    flags = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return run_python("-m", "torch.distributed.run", *flags, script, *args, env=env, **options)
