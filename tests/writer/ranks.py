"""Ranks in processes of their own, which a test moves one step at a time."""

import multiprocessing
import os
import signal

import dask
import numpy as np

import dask_torch_data as dtd
from dask_torch_data._writer import cluster, values
from tests.writer.support import ROWS, numbers, value_of

_FORKSERVER = multiprocessing.get_context("forkserver")


class Rank:
    """One of a job of two, with no process group. Its calls are the methods of `_Steps`."""

    def __init__(self, rank, scheduler):
        self._pipe, theirs = _FORKSERVER.Pipe()
        self._process = _FORKSERVER.Process(target=_obey, args=(theirs, rank, scheduler))
        self._process.start()
        self.pid = self._process.pid
        theirs.close()

    def start(self, step, *arguments, **options):
        self._pipe.send((step, arguments, options))

    def wait(self):
        """Return what the step returned, or raise what it raised."""
        assert self._pipe.poll(60), "the rank hangs"
        if isinstance(outcome := self._pipe.recv(), Exception):
            raise outcome
        return outcome

    def do(self, step, *arguments, **options):
        self.start(step, *arguments, **options)
        return self.wait()

    def send_signal(self, number):
        os.kill(self.pid, number)

    def is_alive(self):
        return self._process.is_alive()

    def kill(self):
        self._process.kill()
        self._process.join()


class _Steps:
    def __init__(self, rank):
        self.half = np.arange(rank, ROWS, 2)

    def enter(self, timeout="60s", rows=slice(None), **options):
        with dask.config.set({"torch-data.timeout": timeout}), numbers() as dataset:
            self.writer = dtd.Writer("scores", like=dataset.subset(rows), **options).__enter__()

    def write(self, rows=slice(None), columns=2):
        try:
            self.writer.write(self.half[rows], value_of(self.half[rows])[:, :columns])
        except Exception as error:
            self.leave(error)
            raise

    def leave(self, error=None):
        writer, self.writer = self.writer, None
        writer.__exit__(error and type(error), error, None)
        return None if error else writer.result.compute()

    def die_before(self, method):
        setattr(cluster.ClusterDestination, method, lambda *_: signal.raise_signal(signal.SIGKILL))


def _obey(pipe, rank, scheduler):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", DASK_SCHEDULER_ADDRESS=scheduler)
    dask.config.refresh()
    values.BLOCK_BYTES = 200
    steps = _Steps(rank)
    while True:
        step, arguments, options = pipe.recv()
        try:
            pipe.send(getattr(steps, step)(*arguments, **options))
        except Exception as error:
            pipe.send(error)
