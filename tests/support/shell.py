"""A cluster started as from a shell, whose processes a test may kill or freeze."""

import contextlib
import itertools
import json
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys

import dask
import psutil
from distributed import Client

from tests.support import kill_tree, wait_until

_NO_DASHBOARD = ["--no-dashboard", "--dashboard-address=127.0.0.1:0"]

_NUMBERS = itertools.count()  # shared, since workers may join another object's scheduler

_FORKSERVER = multiprocessing.get_context("forkserver")


class _Forked(_FORKSERVER.Process):
    """``python -m dask``, forked from a process that has done the imports. Used like a `Popen`."""

    def __init__(self, arguments, env, directory):
        super().__init__(daemon=True)
        self._command = arguments, env, directory
        self.start()

    def run(self):
        sys.argv[1:], env, directory = self._command
        os.chdir(directory)
        os.environ.update(env)
        dask.config.refresh()
        with open("log", "a") as log:
            for descriptor in (1, 2):
                os.dup2(log.fileno(), descriptor)
        runpy.run_module("dask", run_name="__main__")

    def poll(self):
        return self.exitcode

    def wait(self, timeout=60):
        wait_until(lambda: self.exitcode is not None, timeout)

    def send_signal(self, number):
        os.kill(self.pid, number)


class ShellCluster:
    """``dask scheduler`` and ``dask worker`` processes, which work and log in ``directory``.

    ``flags`` go to all of them. With a ``prefix`` for the command, even an empty one, each starts
    in a new interpreter, which takes much longer.
    """

    def __init__(self, directory, *, env=None, flags=(), prefix=None, python=sys.executable):
        self._python = python
        self.directory, self.file = directory, directory / "scheduler.json"
        self._env, self._flags, self._prefix = env or {}, flags, prefix
        self._processes, self._names = {}, {}
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def start_scheduler(self, *flags, host="127.0.0.1", port=0):
        self.file.unlink(missing_ok=True)
        self.scheduler = self._start("scheduler", f"--host={host}", f"--port={port}", *flags)
        self.address = wait_until(self._written_address, 60)

    def connect(self, **options):
        """Connect the client through which the methods below watch the cluster."""
        self.client = Client(self.address, set_as_default=False, **options)
        self._stack.callback(self.client.close)

    def start_worker(self, *flags, where=("--host=127.0.0.1",)):
        """Start a worker without a nanny, and return its name at once."""
        name = f"worker-{next(_NUMBERS)}"
        flags = ["--no-nanny", "--nthreads=1", f"--name={name}", *where, *flags]
        self._processes[name] = self._start("worker", *flags)
        return name

    def add_workers(self, count=1, *flags, **options):
        """Start workers, and return their addresses once they have joined."""
        names = [self.start_worker(*flags, **options) for _ in range(count)]
        wait_until(lambda: set(names) <= set(self.workers().values()), 90)
        return [address for address, name in self.workers().items() if name in names]

    def keep_workers(self, count):
        """Bring the cluster back to ``count`` live workers."""
        wait_until(lambda: set(self.workers().values()) == self._alive(), 90)
        for worker in list(self.workers())[count:]:
            self.kill(worker)
        self.add_workers(count - min(count, len(self.workers())))
        wait_until(lambda: len(self.workers()) == count)

    def workers(self):
        """Return each worker's name by its address."""
        workers = self.client.scheduler_info(n_workers=-1)["workers"]
        names = {address: worker["name"] for address, worker in workers.items()}
        self._names.update(names)
        return names

    def busiest(self):
        """Return the worker that holds the most chunks."""
        held = self.client.has_what()
        return max(self.workers(), key=lambda worker: len(held.get(worker, ())))

    def process(self, worker):
        return self._processes[self._names[worker]]

    def kill(self, worker):
        kill_tree(self.process(worker))

    def log(self):
        return (self.directory / "log").read_text()

    def _alive(self):
        return {name for name, process in self._processes.items() if process.poll() is None}

    def _start(self, role, *flags):
        arguments = [role, *_NO_DASHBOARD, f"--scheduler-file={self.file}", *self._flags, *flags]
        if self._prefix is None:
            process = _Forked(arguments, self._env, self.directory)
        else:
            command = [*self._prefix, self._python, "-m", "dask", *arguments]
            options = {"env": {**os.environ, **self._env}, "cwd": self.directory}
            with open(self.directory / "log", "a") as log:
                process = subprocess.Popen(command, stdout=log, stderr=log, **options)
        self._stack.callback(lambda: process.poll() is None and kill_tree(process))
        return process

    def _written_address(self):
        assert self.scheduler.poll() is None, self.log()
        with contextlib.suppress(FileNotFoundError, ValueError):
            return json.loads(self.file.read_text())["address"]


@contextlib.contextmanager
def shell_cluster(directory, workers=2, *, scheduler_flags=(), security=None, **options):
    with ShellCluster(directory, **options) as cluster:
        cluster.start_scheduler(*scheduler_flags)
        cluster.connect(security=security)
        cluster.add_workers(workers)
        yield cluster


def freeze(process):
    process.send_signal(signal.SIGSTOP)
    wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)


@contextlib.contextmanager
def frozen(process):
    freeze(process)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)
