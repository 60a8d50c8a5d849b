"""The background threads of a process."""

import threading

import pytest

from dask_torch_data._process import DaemonExecutor


def test_a_thread_that_could_not_start_keeps_no_later_job_waiting(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    executor, ran = DaemonExecutor(1, "test"), []
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="can't start"):
        patch.setattr(threading.Thread, "start", refuse)
        executor.submit(ran.append, "refused")
    executor.submit(ran.append, "later").result(timeout=30)
    assert ran == ["later"]
