"""Dask samples the stacks of all threads, and that does not freeze a process which serves rows."""

import _thread
import gc

import dask.array as da
import pytest

import dask_torch_data as dtd
from tests.support.shell import shell_cluster

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("is_collecting", [True, False])
def test_a_worker_starts_threads_while_its_stacks_are_sampled(tmp_path, is_collecting):
    def sample(dask_worker):
        def start_a_thread(*_):
            _thread.start_new_thread(int, ())

        gc.callbacks.append(start_a_thread)
        gc.set_threshold(1)
        gc.enable() if is_collecting else gc.disable()
        for _ in range(20):
            dask_worker.get_call_stack()
        gc.callbacks.remove(start_a_thread)
        gc.set_threshold(700)
        return gc.isenabled()

    with shell_cluster(tmp_path, 1, prefix=[]) as shell:  # which has not imported this package
        with dtd.DaskDataset(da.arange(4), client=shell.client) as dataset:
            assert dataset[:][0].tolist() == [0, 1, 2, 3]
        answers = shell.client.sync(shell.client.run, sample, callback_timeout=20)
        assert list(answers.values()) == [is_collecting]
