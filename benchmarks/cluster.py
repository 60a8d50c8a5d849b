"""Processes for the benchmarks: a scheduler and workers, each its own, on 127.0.0.1."""

import contextlib
import dataclasses
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distributed import Client

from benchmarks.delay import Link, delayed
from benchmarks.workloads import Dense

ROOT = Path(__file__).parent.parent


@dataclasses.dataclass(frozen=True)
class Cluster:
    """A cluster to start. With a memory limit, it has nannies and is given no data."""

    workers: int = 2
    delay: float = 0
    memory_limit: int = 0
    rate: float = 0  # bytes a second between all workers and their readers


@contextlib.contextmanager
def process(*command: Any, **options: Any) -> Iterator[subprocess.Popen]:
    """Run a command, and kill what is left of it and its descendants afterwards."""
    options = {"cwd": ROOT, "start_new_session": True, **options}
    with subprocess.Popen(list(map(str, command)), **options) as child:
        try:
            yield child
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


@contextlib.contextmanager
def running(cluster: Cluster, work: Dense, scratch: Path) -> Iterator[str]:
    """Yield the address of a new cluster that holds ``work`` as ``data`` and ``labels``."""
    address = f"tcp://127.0.0.1:{_free_port()}"
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((scratch / "cluster.log").open("a"))

        def dask(*arguments: Any) -> None:
            quiet = ("--no-dashboard", "--dashboard-address=127.0.0.1:0")
            command = (sys.executable, "-m", "dask", *arguments, *quiet)
            stack.enter_context(process(*command, stdout=log, stderr=log))

        dask("scheduler", f"--host={address}")
        link, is_slow = Link(cluster.delay, cluster.rate), cluster.delay or cluster.rate
        for _ in range(cluster.workers):
            port = _free_port()
            contact = stack.enter_context(delayed(port, link)) if is_slow else port
            dask(
                "worker",
                address,
                f"--listen-address=tcp://127.0.0.1:{port}",
                f"--contact-address=tcp://127.0.0.1:{contact}",
                f"--local-directory={scratch}",
                f"--memory-limit={cluster.memory_limit}",
                "--nthreads=1",
                "--nanny" if cluster.memory_limit else "--no-nanny",
            )
        with Client(address, timeout=120) as client:
            client.wait_for_workers(cluster.workers, timeout=120)
            if not cluster.memory_limit:
                publish(work, client)
        yield address


def publish(work: Dense, client: Client) -> None:
    import dask_torch_data as dtd

    dtd.publish("data", work.lazy(), client=client)
    dtd.publish("labels", work.lazy_labels(), client=client)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
