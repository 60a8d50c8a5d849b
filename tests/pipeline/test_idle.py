"""Datasets and samplers that are not being read hold no buffers and no descriptors."""

import contextlib
import gc
import itertools
import sys
import threading
import tracemalloc
import weakref

import dask.array as da
import numpy as np
import pytest
from torch.utils.data import ConcatDataset, DataLoader

import dask_torch_data as dtd
from dask_torch_data._read import reader
from dask_torch_data._shipped.chunks.buffers import BufferPool
from tests.support import wait_until
from tests.support.processes import (
    bytes_in_memory_files,
    descriptors,
    in_a_fork,
    limit_descriptors,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it looks into /proc")

MIB = 1 << 20


@pytest.fixture
def memory(monkeypatch):
    """A function that tells how many more bytes are held than when the test began."""
    mapped, allocate = [], BufferPool._allocate  # tracemalloc does not see these

    def noting(pool, nbytes):
        buffer = allocate(pool, nbytes)
        mapped.append((weakref.ref(buffer.memory), nbytes))
        return buffer

    def held():
        in_buffers = sum(nbytes for memory, nbytes in mapped.copy() if memory() is not None)
        return tracemalloc.get_traced_memory()[0] + bytes_in_memory_files() + in_buffers

    monkeypatch.setattr(BufferPool, "_allocate", noting)
    wait_until(lambda: gc.collect() >= 0 and bytes_in_memory_files() < MIB)  # of earlier tests
    tracemalloc.start()
    yield held
    tracemalloc.stop()


def loader_of(dataset, batch):
    return DataLoader(dataset, batch, sampler=dtd.DaskDistributedSampler(dataset))


def test_a_sampler_costs_nothing_before_it_is_read(memory):
    """In a fork, since the threads of a cluster in this process open files now and then."""

    def make_samplers():
        whole = dtd.DaskDataset(np.broadcast_to(np.int8(0), 10**6))
        loader_of(whole, 8)  # which imports modules
        files, held = descriptors(), memory()
        datasets = [whole.subset(slice(start, None)) for start in range(100)]
        samplers = [*map(dtd.DaskDistributedSampler, datasets)]
        samplers += [dtd.PrefetchSampler(range(len(one)), one) for one in datasets]
        assert descriptors() <= files
        assert memory() - held < 10_000 * len(samplers)

    in_a_fork(make_samplers)


def test_an_iterator_whose_fetch_failed_while_it_waited_is_freed(monkeypatch):
    def fail(*arguments):
        assert is_waiting.wait(30)
        raise KeyError("the cause")

    def noting(future):
        is_waiting.set()
        return error_of(future)

    def read():
        dataset = dtd.DaskDataset(np.arange(400))
        dataset._reader.rows.read = fail
        batches = iter(loader_of(dataset, 2))
        with pytest.raises(KeyError, match="the cause"):
            next(batches)
        return weakref.ref(dataset)

    is_waiting, error_of = threading.Event(), reader._error_of
    monkeypatch.setattr(reader, "_error_of", noting)
    dataset = read()
    wait_until(lambda: gc.collect() >= 0 and dataset() is None, 10)


@pytest.mark.slow
@pytest.mark.parametrize("batches", [None, 40], ids=["whole epoch", "left early"])
def test_memory_is_freed_soon_after_the_last_read(anywhere, memory, batches):
    with dtd.DaskDataset(da.ones((4096, 1 << 14), dtype="u1", chunks=(512, -1))) as dataset:
        loader, held = loader_of(dataset, 64), memory()
        assert max(memory() for _ in itertools.islice(loader, batches)) > held + 8 * MIB
        with contextlib.suppress(AssertionError):  # the next line says how much is left
            wait_until(lambda: memory() < held + MIB)
        assert memory() < held + MIB


@pytest.mark.slow
def test_a_thousand_datasets_with_samplers_need_few_descriptors(anywhere):
    def read_all():
        limit_descriptors(1024)
        before, running = descriptors(), []
        datasets = [whole.subset(slice(start, start + 4)) for start in range(0, 4000, 4)]
        for dataset in datasets:
            running.append(batches := iter(loader_of(dataset, 2)))
            next(batches)
        assert descriptors() < before + 50
        assert [next(batches)[0].max() // 4 for batches in running] == list(range(1000))
        rows = [
            row for (batch,) in loader_of(ConcatDataset(datasets), 64) for row in batch.tolist()
        ]
        assert sorted(rows) == list(range(4000))

    with dtd.DaskDataset(da.arange(4000, chunks=1000)) as whole:
        in_a_fork(read_all)


@pytest.mark.slow
def test_a_thousand_datasets_that_were_opened_one_by_one_share_their_connections(client):
    dtd.publish("rows", da.arange(8, chunks=4))
    before, loaders = descriptors(), []
    for _ in range(1000):
        loaders.append(loader_of(dtd.DaskDataset("rows"), 4))
        assert sorted(row for (batch,) in loaders[-1] for row in batch.tolist()) == [*range(8)]
        assert descriptors() < before + 50
