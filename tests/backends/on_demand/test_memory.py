"""However its sources are mixed, on-demand data keeps only about two pools of chunks alive."""

import weakref

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client
from torch.utils.data import DataLoader

import dask_torch_data as dtd
from tests.support import local_cluster

CHUNKS, CHUNK, WIDTH, POOL_CHUNKS = 40, 50, 64, 6

loaded = []  # a weak reference to each array that was read from storage


def load(number):
    values = np.full((CHUNK, WIDTH), float(number))
    loaded.append(weakref.ref(values))
    return values


def array():
    blocks = da.arange(CHUNKS, chunks=1)[:, None]
    return blocks.map_blocks(
        lambda one: load(one.item()), chunks=(CHUNK, WIDTH), meta=np.ones((0, 0))
    )


def frame():
    meta = pd.DataFrame(np.ones((0, WIDTH)))
    return dd.from_map(lambda n: pd.DataFrame(load(n), copy=False), range(CHUNKS), meta=meta)


MIXES = {
    "alone": lambda: [array()],
    "lazy labels": lambda: [array(), da.arange(CHUNKS * CHUNK, chunks=CHUNK)],
    "labels in other chunks": lambda: [array(), da.arange(CHUNKS * CHUNK, chunks=3 * CHUNK)],
    "labels in memory": lambda: [array(), np.arange(CHUNKS * CHUNK)],
    "labels that are a view": lambda: [
        x := array(),
        x.map_blocks(lambda b: b[:, 0], drop_axis=1, meta=np.ones(0)),
    ],
    "a column of the frame": lambda: [table := frame(), table[0]],
    "windows": lambda: [dtd.windows(array(), 1), da.arange(CHUNKS * CHUNK, chunks=CHUNK)],
}


@pytest.fixture(scope="module")
def cluster_in_this_process():
    with local_cluster(1, processes=False) as cluster:
        yield cluster


@pytest.fixture(params=["cluster", "no cluster"])
def anywhere(request):
    if request.param == "no cluster":
        yield
        return
    with Client(request.getfixturevalue("cluster_in_this_process")):
        yield


@pytest.mark.slow
@pytest.mark.parametrize("mix", MIXES)
def test_chunks_are_freed_as_the_epoch_moves_on(anywhere, mix):
    with dtd.DaskDataset(*MIXES[mix](), persist=False) as dataset:
        loaded.clear()
        pool_bytes = POOL_CHUNKS * CHUNK * WIDTH * 8
        sampler = dtd.DaskDistributedSampler(dataset, shuffle="block", pool_bytes=pool_bytes)
        batches = DataLoader(dataset, 10, sampler=sampler)
        alive = [sum(chunk() is not None for chunk in loaded) for _ in batches]
    assert len(loaded) >= CHUNKS
    assert max(alive) <= 3 * POOL_CHUNKS
