"""The background threads and anonymous files of a process."""

import ctypes
import os
import threading

import pytest

from dask_torch_data._process import DaemonExecutor, _anonymous_file, memory_file


def test_a_thread_that_could_not_start_keeps_no_later_job_waiting(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    executor, ran = DaemonExecutor(1, "test"), []
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="can't start"):
        patch.setattr(threading.Thread, "start", refuse)
        executor.submit(ran.append, "refused")
    executor.submit(ran.append, "later").result(timeout=30)
    assert ran == ["later"]


def test_an_old_c_library_gives_a_temporary_file_in_place_of_one_in_memory(monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", lambda *args, **kwargs: object())
    with pytest.raises(OSError, match="no anonymous files"):
        memory_file("test")
    with os.fdopen(_anonymous_file("test"), "wb") as file:
        assert file.write(b"rows") == 4
