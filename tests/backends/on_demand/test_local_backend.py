"""On-demand chunks with no cluster: what a dataset holds, and how its children reach it."""

import multiprocessing
import os
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
from torch.utils.data import DataLoader

import dask_torch_data as dtd
from tests.support import run_python, wait_until

fork = multiprocessing.get_context("fork")


def one_chunk(load):
    return dtd.DaskDataset(da.from_delayed(dask.delayed(load)(), (3,), int), persist=False)


THOUSAND = """
import pickle, resource, threading, dask.array as da, psutil, dask_torch_data as dtd
from torch.utils.data import ConcatDataset, DataLoader
from tests.support import wait_until

def threads():
    return [one.name for one in threading.enumerate() if one.name.startswith("torch-data")]

resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
first = dtd.DaskDataset(da.arange(2), persist=False)
before = psutil.Process().num_fds()
datasets = [first, *(pickle.loads(pickle.dumps(first)) for _ in range(999))]
assert all(dataset[1] == (1,) for dataset in datasets)
assert psutil.Process().num_fds() == before
wait_until(lambda: not threads())
loader = DataLoader(ConcatDataset(datasets), 500, num_workers=1, multiprocessing_context="fork")
assert [row for (batch,) in loader for row in batch.tolist()] == [0, 1] * 1000
wait_until(lambda: len(threads()) == 1)
print(threads())
"""


@pytest.mark.slow
def test_a_thousand_datasets_share_one_server():
    assert run_python("-c", THOUSAND).stdout.strip() == "['torch-data-server']"


@pytest.mark.slow
def test_the_server_opens_for_a_child_and_closes_with_the_last_dataset(tmp_path):
    code = f"""
import os, tempfile, threading, dask.array as da, dask_torch_data as dtd
tempfile.gettempdir = lambda: "."
os.chdir({str(tmp_path)!r})
one, other = (dtd.DaskDataset(da.arange(n), persist=False) for n in (2, 3))
counts = [len(os.listdir())]
if not os.fork():
    os._exit(int(other[2][0]))
counts += [os.waitstatus_to_exitcode(os.wait()[1]), len(os.listdir())]
for dataset in (one, other):
    dataset.close()
    counts.append(len(os.listdir()))
print(counts)
"""
    assert run_python("-c", code).stdout.strip() == "[0, 2, 1, 1, 0]"


def test_a_process_can_fork_with_more_room_for_chunks_than_the_host_has_memory():
    code = """
import os, numpy as np, psutil
from dask_torch_data._stores.pool import Slots
size = (psutil.virtual_memory().total + psutil.swap_memory().total) // 4
pools = [Slots(size) for _ in range(12)]
chunks = [pool.empty((1024, 1024), np.dtype("u1")) for pool in pools]
if not os.fork():
    os._exit(0)
print(os.wait()[1])
"""
    assert run_python("-c", code).stdout.strip() == "0"


def test_the_server_outlasts_a_moment_with_no_free_descriptor():
    code = """
import errno, os, socket, dask.array as da, dask_torch_data as dtd
accept = socket.socket.accept
def refuse_once(listener):
    socket.socket.accept = accept
    print("refused", flush=True)
    raise OSError(errno.EMFILE, "Too many open files")
socket.socket.accept = refuse_once
dataset = dtd.DaskDataset(da.arange(9), persist=False)
if not os.fork():
    os._exit(int(dataset[7][0]))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert run_python("-c", code).stdout.split() == ["refused", "7"]


def test_spare_chunks_are_dropped_after_the_last_read():
    loaded = []

    def load():
        loaded.append(weakref.ref(chunk := np.arange(3)))
        return chunk

    with one_chunk(load) as dataset:
        assert dataset[0] == (0,) and dataset[1] == (1,)
        assert len(loaded) == 1
        wait_until(lambda: loaded[0]() is None)
        assert dataset[2] == (2,) and dataset.stats().chunk_loads == 2


def test_a_load_that_began_before_a_repair_does_not_fail_a_later_read():
    began, repaired, fail, waiting = (threading.Event() for _ in range(4))

    def load():
        if repaired.is_set():
            return np.arange(3)
        began.set()
        fail.wait(60)
        raise OSError("bad checksum")

    with one_chunk(load) as dataset, ThreadPoolExecutor(1) as thread:
        backend = dataset._reader.rows.on_demand
        backend.reserve("ahead", [0], 0)
        assert began.wait(60)
        repaired.set()
        wait = backend._pool.wait
        backend._pool.wait = lambda *arguments: waiting.set() or wait(*arguments)
        read = thread.submit(dataset.__getitem__, 2)
        assert waiting.wait(60)
        fail.set()
        assert read.result(60) == (2,)


@pytest.mark.slow
def test_a_child_waits_for_a_load_that_takes_longer_than_the_timeout():
    with (
        dask.config.set({"torch-data.timeout": 1.5}),
        one_chunk(lambda: time.sleep(3) or np.arange(3)) as dataset,
    ):
        loader = DataLoader(dataset, 3, num_workers=1, multiprocessing_context="fork")
        assert [batch.tolist() for (batch,) in loader] == [[0, 1, 2]]


def test_a_child_gives_up_on_a_frozen_parent():
    def child():
        os.kill(os.getppid(), signal.SIGSTOP)
        try:
            wait_until(lambda: psutil.Process().parent().status() == psutil.STATUS_STOPPED)
            parent.dataset._reader.rows.on_demand.reserve("ahead", [0], 0)
            with pytest.raises(dtd.DataUnavailableError, match=r"not answered for 1 s.*frozen"):
                parent.dataset[0]
        finally:
            os.kill(os.getppid(), signal.SIGCONT)

    def parent():
        with one_chunk(lambda: np.arange(3)) as parent.dataset:
            (process := fork.Process(target=child)).start()
            process.join()
        assert process.exitcode == 0

    with dask.config.set({"torch-data.timeout": 1}):
        (process := fork.Process(target=parent)).start()
    process.join(60)
    assert process.exitcode == 0


def test_a_child_is_told_when_its_parent_has_closed_the_dataset():
    def child():
        assert closed.wait(60)
        with pytest.raises(dtd.DataUnavailableError, match="Keep the dataset open"):
            dataset[0]

    closed = fork.Event()
    with one_chunk(lambda: np.arange(3)):  # which keeps the server open
        with one_chunk(lambda: np.arange(3)) as dataset:
            (process := fork.Process(target=child)).start()
        closed.set()
        process.join(60)
    assert process.exitcode == 0
