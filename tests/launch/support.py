import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil

from tests.support import ROOT, kill_tree, wait_until

# Starts two children, one of them in a session of its own, says so, and never ends.
# Like every script here that does not import torch, it starts quickly.
STUCK = """
    import os, pathlib, signal, subprocess, sys, time
    for new in (False, True):
        subprocess.Popen(["sleep", "600"], start_new_session=new)
    if "deaf" in sys.argv:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pathlib.Path(sys.argv[1], os.environ["RANK"] + ".ready").touch()
    time.sleep(600)
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


class Footprint:
    """The processes and directories of a running launch of ``STUCK``."""

    def __init__(self, client, folder, ranks=2):
        wait_until(lambda: len(list(folder.glob("*.ready"))) == ranks, timeout=60)
        self.supervisors = supervisors(client)
        self.directories = [Path(supervisor.cmdline()[2]).parent for supervisor in self.supervisors]
        self.processes = [p for k in self.supervisors for p in [k, *k.children(recursive=True)]]
        assert len(self.processes) >= 2 + 4 * ranks
        assert all(directory.is_dir() for directory in self.directories)

    def remains(self):
        return [*filter(is_alive, self.processes), *filter(Path.exists, self.directories)]


def worker_pids(client):
    return client.run(os.getpid)


def supervisors(client):
    children = [c for pid in worker_pids(client).values() for c in psutil.Process(pid).children()]
    return [child for child in children if "supervisor.py" in " ".join(child.cmdline())]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def background(*args, python=sys.executable, cwd=ROOT, **options):
    process = subprocess.Popen([python, *map(str, args)], cwd=cwd, **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            kill_tree(process)


def worker(scheduler, python=sys.executable, host="127.0.0.1", threads=1):
    """A Dask worker with no nanny, which is not replaced when it dies."""
    flags = ["--host", host, "--nthreads", threads, "--no-nanny", "--no-dashboard"]
    flags += ["--dashboard-address", f"{host}:0"]
    env = {k: v for k, v in os.environ.items() if k not in ("GLOO_SOCKET_IFNAME", "PYTHONPATH")}
    command = ["-m", "distributed.cli.dask_worker", scheduler, *flags]
    return background(*command, python=python, cwd=Path(python).parent, env=env)
