"""Rows that a worker on this host writes into the reader's memory, which is used many times."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
from torch.utils.data import DataLoader

import dask_torch_data as dtd
from dask_torch_data._cluster import shared_memory
from dask_torch_data._shipped.chunks.buffers import can_open
from tests.support import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory is shared only on Linux")

BATCH_BYTES = 1 << 20
WIDE, NARROW = 1 << 13, 1 << 7  # int64 values in a row


@pytest.fixture(autouse=True)
def _spans_of_one_batch(_little_read_ahead):
    with dask.config.set({"torch-data.read-ahead": 4 * BATCH_BYTES}):
        yield


def opened(client, width=WIDE, batches=48):
    rows = batches * BATCH_BYTES // (8 * width)
    labels = da.arange(rows, chunks=rows // 8)
    features = labels[:, None].map_blocks(
        lambda rows: rows * width + np.arange(width), chunks=(rows // 8, width), dtype=np.int64
    )
    return dtd.DaskDataset(features, labels, client=client)


def loader_of(dataset, **options):
    size = BATCH_BYTES // dataset[0][0].nbytes
    return DataLoader(dataset, size, sampler=dtd.DaskDistributedSampler(dataset), **options)


def checked(batches):
    rows = []
    for features, labels in batches:
        width = features.shape[1]
        assert np.array_equal(features, labels.numpy()[:, None] * width + np.arange(width))
        rows += labels.tolist()
    return rows


def check_epoch(loader, batches=None):
    assert checked(batches or loader) == loader.sampler.generate_indices().tolist()


def shared_files():
    """Return the files that this process or its loader workers have mapped."""
    maps = ""
    for process in [multiprocessing.current_process(), *multiprocessing.active_children()]:
        with contextlib.suppress(OSError):  # it has just ended
            maps += Path(f"/proc/{process.pid}/maps").read_text()
    return set(re.findall(r"memfd:torch-data-\w+", maps))


def written_to_files(shell):
    """Count what the workers have written other than to sockets."""
    return sum(
        psutil.Process(shell.process(w).pid).io_counters().write_chars for w in shell.workers()
    )


@pytest.mark.parametrize("width", [WIDE, NARROW])
@pytest.mark.parametrize("shared", [True, False])
def test_rows_come_through_shared_memory_unless_it_is_switched_off(shell, width, shared):
    with dask.config.set({"torch-data.shared-memory": shared}), opened(shell.client, width) as data:
        before = written_to_files(shell)
        check_epoch(loader_of(data))
        assert (written_to_files(shell) - before > 40 * BATCH_BYTES) == shared
        assert 48 < data.stats().bytes_fetched / BATCH_BYTES < 53


@pytest.mark.parametrize("width", [WIDE, NARROW])
def test_closing_frees_the_memory(shell, width):
    wait_until(lambda: gc.collect() >= 0 and not shared_files())  # of earlier tests
    with opened(shell.client, width) as dataset:
        check_epoch(loader_of(dataset))
        assert shared_files()
    wait_until(lambda: not shared_files())


def test_memory_that_a_fetch_takes_just_after_closing_is_freed_too(shell, monkeypatch):
    def late(shape, dtype, empty=shared_memory.shared_buffers.empty):
        began.set()
        closed.wait(60)
        array = empty(shape, dtype)
        files.update(shared_files())
        return array

    wait_until(lambda: gc.collect() >= 0 and not shared_files())
    began, closed, files = threading.Event(), threading.Event(), set()
    with opened(shell.client, batches=8) as dataset:
        assert dataset[:][0].size  # which finds the workers to be on this host
        monkeypatch.setattr(shared_memory.shared_buffers, "empty", late)
        dataset.prefetch(slice(32))
        assert began.wait(60)
    closed.set()
    wait_until(lambda: files and not shared_files())


@pytest.mark.parametrize("num_workers", [0, 2])
def test_batches_that_are_kept_stay_as_they_were(shell, num_workers):
    with opened(shell.client) as dataset:
        loader = loader_of(dataset, num_workers=num_workers, persistent_workers=num_workers > 0)
        kept = list(loader)
        assert 0 < len(shared_files()) <= 32 * max(num_workers, 1)
    check_epoch(loader, kept)


def test_threads_that_allocate_at_once_keep_to_the_limit(monkeypatch):
    def together(nbytes, new_segment=shared_memory.new_segment):
        barrier.wait(60)
        return new_segment(nbytes)

    wait_until(lambda: gc.collect() >= 0 and not shared_files())
    barrier, pool = threading.Barrier(40), shared_memory._SharedPool()
    monkeypatch.setattr(shared_memory, "new_segment", together)
    with ThreadPoolExecutor(40) as threads:
        arrays = list(threads.map(pool.empty, [(BATCH_BYTES,)] * 40, [np.dtype("u1")] * 40))
    assert [array.nbytes for array in arrays] == [BATCH_BYTES] * 40
    assert len(shared_files()) <= 32


@pytest.mark.parametrize("num_workers", [0, 2])
def test_memory_is_used_again_whatever_was_done_to_its_batches(shell, num_workers):
    files, others = set(), shared_files()
    with opened(shell.client) as dataset:
        for batch in loader_of(dataset, num_workers=num_workers):
            assert checked([batch])
            batch[0].fill_(-1)
            files |= shared_files()
    assert 0 < len(files - others) < 30


def test_a_forked_child_keeps_a_batch_that_its_parent_drops(shell):
    fork = multiprocessing.get_context("fork")
    read_on = fork.Event()
    with opened(shell.client) as dataset:
        batches = iter(loader_of(dataset))
        kept = list(itertools.islice(batches, 3))
        child = fork.Process(target=lambda: read_on.wait(60) and checked(kept), daemon=True)
        child.start()
        kept.clear()
        assert checked(batches)
        read_on.set()
        child.join(60)
    assert child.exitcode == 0


@pytest.mark.slow
def test_a_worker_that_wakes_after_it_was_given_up_on_spoils_no_batch(shell):
    def stop_before_the_next_write():
        write = os.pwritev

        def pwritev(*arguments):
            os.pwritev = write
            signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)  # so this thread stops first
            return write(*arguments)

        os.pwritev = pwritev

    def serving(dask_worker):
        handlers = dask_worker.handlers
        return sum(
            len(handlers[op].__self__.connections) for op in handlers if op.endswith("_upgrade")
        )

    client, worker = shell.client, shell.busiest()
    process = psutil.Process(shell.process(worker).pid)
    with dask.config.set({"torch-data.timeout": 4}), opened(client, batches=24) as dataset:
        keys = {key for held in client.has_what().values() for key in held}
        client.sync(client.scheduler.replicate, keys=list(keys), n=2)
        backend = dataset._reader.rows.backends[0]
        backend.locations.update(np.arange(16), [[worker]] * 16)
        # More connections than the reads will use, so some are idle when the worker stops.
        with contextlib.ExitStack() as stack:
            for _ in range(8):
                stack.enter_context(backend.cluster.connect().borrowed([worker]))[worker].result(60)
        client.run(stop_before_the_next_write, workers=[worker])
        loader = loader_of(dataset)
        try:
            kept = list(loader)
            assert process.status() == psutil.STATUS_STOPPED and dataset.stats().retries
        finally:
            process.resume()
        wait_until(lambda: not client.run(serving, workers=[worker])[worker])
    check_epoch(loader, kept)


def test_rows_come_through_the_socket_when_they_cannot_be_written(shell):
    def fail_on_every_third_write():
        write, count = os.pwritev, itertools.count()
        os.pwritev = lambda *arguments: write(*arguments) if next(count) % 3 else 0

    shell.client.run(fail_on_every_third_write)
    try:
        with opened(shell.client) as dataset:
            check_epoch(loader_of(dataset))
            assert dataset.stats().retries == 0
    finally:
        shell.keep_workers(0)


def test_a_worker_opens_no_other_file(tmp_path):
    segment = shared_memory.new_segment()
    with open(tmp_path / "private", "w") as file:
        assert not can_open((f"/proc/{os.getpid()}/fd/{file.fileno()}", segment.handle[1]))
    assert can_open(handle := segment.handle)
    del segment
    assert not can_open(handle)


def test_a_bad_switch_is_named():
    named = pytest.raises(ValueError, match=r"shared-memory.*'sometimes'.*True or False")
    with dask.config.set({"torch-data.shared-memory": "sometimes"}), named:
        shared_memory.new_segment()
