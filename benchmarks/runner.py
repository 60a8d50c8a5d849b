"""Runs a section's trials in turns, each in a process of its own.

The machine's speed drifts, so trials that are compared take turns, round after round. During a
turn, the other trials' processes are stopped, and so is every cluster that this one does not use.
"""

import contextlib
import dataclasses
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from benchmarks import cluster
from benchmarks.contenders import CONTENDERS
from benchmarks.tables import Findings
from benchmarks.workloads import WORKLOADS

TURN_SECONDS, PROGRAM_SECONDS = 240, 600
# These peers may need a newer Python than the rest, and then have an environment of their own.
_NEWER_PEERS = ("anndata", "annbatch", "insitubatch")
_NEWER_PYTHON = cluster.ROOT / ".venv-annbatch/bin/python"
# A process that has been stopped must not be taken for dead.
_LONG_TIMEOUTS = {
    "DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": "1h",
    "DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL": "1h",
    "DASK_TORCH_DATA__TIMEOUT": "1h",
}


@dataclasses.dataclass
class _Trial:
    """A process that sends ``None`` when it is ready for a turn, and at last its figures."""

    child: subprocess.Popen
    connection: Connection
    log: Path
    cluster_pids: list[int]
    figures: dict[str, Any] | None = None

    def wait(self) -> None:
        deadline = time.monotonic() + TURN_SECONDS
        while not self.connection.poll(0.5) and self.child.poll() is None:
            if time.monotonic() > deadline:
                return self._fail(f"a turn did not end within {TURN_SECONDS} s")
        with contextlib.suppress(EOFError, ConnectionError):
            if self.connection.poll():
                self.figures = self.connection.recv()
                return
        self._fail(f"it ended with status {self.child.wait()}")

    def take_turn(self) -> None:
        _signal([*self.cluster_pids, self.child.pid], signal.SIGCONT)
        with contextlib.suppress(ConnectionError):
            self.connection.send(None)
        self.wait()
        if self.figures and "version" in self.figures:  # a peer may have files to remove
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.child.wait(30)
        _signal([self.child.pid], signal.SIGSTOP if self.figures is None else signal.SIGKILL)
        _signal(self.cluster_pids, signal.SIGSTOP)

    def _fail(self, reason: str) -> None:
        print(self.log.read_text()[-5000:], file=sys.stderr)
        self.figures = {"failed": reason}


def _signal(pids: list[int], number: int) -> None:
    """Send a signal to these children of ours, and to their descendants."""
    for child in psutil.Process().children():
        if child.pid in pids:
            for process in [child, *child.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)


@dataclasses.dataclass
class Runner:
    data: Path
    scratch: Path
    repeats: int
    scale: float

    def run(self, names: list[str]) -> dict[str, Any]:
        """Return the figures of each trial."""
        os.environ.update(_LONG_TIMEOUTS)
        with contextlib.ExitStack() as stack:
            trials = dict(zip(names, self._start_all(names, stack), strict=True))
            for trial in trials.values():
                trial.wait()
            for trial in trials.values():
                _signal([trial.child.pid, *trial.cluster_pids], signal.SIGSTOP)
            while waiting := [name for name in names if trials[name].figures is None]:
                for name in waiting:
                    start = time.monotonic()
                    trials[name].take_turn()
                    print(f"[{time.monotonic() - start:4.1f} s] {name}", file=sys.stderr)
        return {name: trial.figures for name, trial in trials.items()}

    def run_program(self, name: str) -> Findings | None:
        """Return what a program found, or ``None`` if it failed. It prints that too."""
        path = self.scratch / f"{name}.json"
        command = (sys.executable, "-m", f"benchmarks.{name}", f"--scale={self.scale}")
        with cluster.process(*command, f"--json={path}") as child:
            try:
                child.wait(PROGRAM_SECONDS)
            except subprocess.TimeoutExpired:
                print(f"{name} did not end within {PROGRAM_SECONDS} s.", file=sys.stderr)
            finally:
                _signal([child.pid], signal.SIGKILL)  # its clusters are not in its process group
        return json.loads(path.read_text()) if child.returncode == 0 else None

    def _start_all(self, names: list[str], stack: contextlib.ExitStack) -> Iterator[_Trial]:
        clusters: dict[Any, tuple[str | None, list[int]]] = {}
        for name in names:
            workload, contender = name.split("/")
            wanted = CONTENDERS[contender].cluster
            # Readers of a store share no cluster, or one could use the chunks that another holds.
            key = name if wanted and wanted.memory_limit else (workload, wanted)
            if wanted and key not in clusters:
                others = psutil.Process().children()
                work = WORKLOADS[workload].scaled(self.scale)
                address = stack.enter_context(cluster.running(wanted, work, self.scratch))
                pids = [one.pid for one in psutil.Process().children() if one not in others]
                clusters[key] = address, pids
            yield self._start(workload, contender, *clusters.get(key, (None, [])), stack)

    def _start(
        self,
        workload: str,
        name: str,
        address: str | None,
        cluster_pids: list[int],
        stack: contextlib.ExitStack,
    ) -> _Trial:
        is_newer = CONTENDERS[name].peer in _NEWER_PEERS and _NEWER_PYTHON.exists()
        python = _NEWER_PYTHON if is_newer else sys.executable
        arguments = json.dumps([workload, name, address, str(self.data), self.repeats, self.scale])
        ours, theirs = multiprocessing.Pipe()
        log = self.scratch / f"{workload}-{name}.log"
        with theirs, log.open("w") as output:
            command = (python, "-m", "benchmarks.trial", arguments, theirs.fileno())
            options = {"stdout": output, "stderr": output, "pass_fds": [theirs.fileno()]}
            child = stack.enter_context(cluster.process(*command, **options))
        stack.callback(_signal, [child.pid], signal.SIGKILL)
        return _Trial(child, stack.enter_context(ours), log, cluster_pids)
