"""How often storage is read, and how much of it is in memory."""

import itertools
import json
import re

import dask
import numpy as np
import pytest
from distributed import Client
from torch.utils.data import DataLoader

import dask_torch_data as dtd
from tests.backends.on_demand.conftest import CHUNK, CHUNK_BYTES, POOL, ROWS, once_each, rows_of
from tests.support import ROOT, local_cluster, run_python, torchrun, wait_until


def loader_of(dataset, *ranks, workers=0, **options):
    options = {"shuffle": "block", "pool_bytes": POOL, **options}
    sampler = dtd.DaskDistributedSampler(dataset, *ranks, **options)
    return DataLoader(dataset, 20, sampler=sampler, num_workers=workers)


def order_of(loader):
    return loader.sampler.generate_indices().tolist()


def chunks_in_memory(cluster):
    tasks = list(cluster.scheduler.tasks.values())
    return sum(task.state == "memory" and task.nbytes >= CHUNK_BYTES for task in tasks)


@pytest.mark.parametrize("workers", [0, 2])
def test_each_chunk_is_read_once_in_each_epoch(anywhere, storage, workers):
    with dtd.DaskDataset(storage.array(), persist=False) as dataset:
        loader = loader_of(dataset, workers=workers)
        assert storage.reads() == {}
        assert rows_of(loader) == order_of(loader)
        assert storage.reads() == once_each()
        wait_until(lambda: dataset.stats(workers=True).chunk_loads == len(once_each()))
        loader.sampler.set_epoch(1)
        assert sorted(rows_of(loader)) == list(range(ROWS))
        assert set(storage.reads().values()) == {1}


def test_the_pool_is_bounded_and_released(client, cluster, storage):
    with dtd.DaskDataset(storage.array(), persist=False) as dataset:
        held = [chunks_in_memory(cluster) for _ in loader_of(dataset)]
        assert POOL // CHUNK_BYTES <= max(held) <= 2 * POOL // CHUNK_BYTES + 1
        wait_until(lambda: not chunks_in_memory(cluster))


def test_leaving_an_epoch_releases_the_pool(client, cluster, storage):
    with dtd.DaskDataset(storage.array(), persist=False) as dataset:
        assert rows_of(itertools.islice(loader_of(dataset), 30))
        wait_until(lambda: chunks_in_memory(cluster) <= POOL // CHUNK_BYTES // 2)
    wait_until(lambda: not chunks_in_memory(cluster))


def test_the_next_chunks_load_before_they_are_read(anywhere, storage):
    with dtd.DaskDataset(storage.array(), persist=False) as dataset:
        batches = iter(loader_of(dataset))
        touched = {row // CHUNK * CHUNK for row in rows_of(itertools.islice(batches, 60))}
        loaded = set()
        wait_until(lambda: loaded.update(storage.reads()) or len(loaded - touched) >= 2)
        assert len(loaded - touched) <= POOL // CHUNK_BYTES


RANKS = """
import json, sys, dask_torch_data as dtd, torch.distributed as dist
from torch.utils.data import DataLoader
dist.init_process_group("gloo")
dataset = dtd.DaskDataset("x")
pool = int(sys.argv[2])
sampler = dtd.DaskDistributedSampler(dataset, shuffle="block", pool_bytes=pool, pad=False)
rows = []
for (batch,) in DataLoader(dataset, 10, sampler=sampler, num_workers=dist.get_rank()):
    rows += batch[:, 0].tolist()
    dist.barrier()
with open(f"{sys.argv[1]}/{dist.get_rank()}.json", "w") as file:
    json.dump(rows, file)
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_ranks_and_their_loader_workers_share_one_pool(client, storage, tmp_path):
    dtd.publish("x", storage.array(), persist=False)
    (tmp_path / "ranks.py").write_text(RANKS)
    torchrun(tmp_path / "ranks.py", tmp_path, POOL, ranks=3, scheduler=client.scheduler.address)
    order = order_of(loader_of(dtd.DaskDataset("x")))
    for rank in range(3):
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == order[rank::3]
    assert storage.reads() == once_each()


def test_a_stuck_rank_neither_blocks_the_others_nor_keeps_its_chunks(client, cluster, storage):
    with dask.config.set({"torch-data.timeout": "3s"}):  # the pool's patience
        datasets = [dtd.DaskDataset(storage.array(), persist=False) for _ in range(2)]
    slow, fast = (loader_of(dataset, 2, rank) for rank, dataset in enumerate(datasets))
    stuck = iter(slow)
    first = rows_of([next(stuck)])
    held = []
    for _ in fast:
        held.append(chunks_in_memory(cluster))
    assert max(held) <= 4 * POOL // CHUNK_BYTES
    wait_until(lambda: datasets[1][0] and chunks_in_memory(cluster) <= POOL // CHUNK_BYTES // 2)
    assert first + rows_of(stuck) == order_of(slow)


def test_a_job_resumes_on_another_cluster_and_loads_no_finished_chunk(client, storage):
    with dtd.DaskDataset(storage.array(), persist=False) as dataset:
        loader = loader_of(dataset)
        done = rows_of(itertools.islice(loader, 120))
        state, order = loader.sampler.state_dict(consumed=len(done)), order_of(loader)
    rest = order[len(done) :]
    with local_cluster(1, processes=False) as other, Client(other):
        moved = storage.array("moved")
        with dtd.DaskDataset(moved, persist=False) as dataset:
            ranks = [loader_of(dataset, 2, rank) for rank in range(2)]
            for loader in ranks:
                loader.sampler.load_state_dict(state)
            steps = list(zip(*ranks, strict=True))
    assert [rows_of(step[rank] for step in steps) for rank in range(2)] == [rest[::2], rest[1::2]]
    needed = {row // CHUNK * CHUNK for row in rest}
    assert set(storage.reads("moved")) == needed
    assert len(needed) < 25


@pytest.mark.parametrize("chunk", [50, 150, ROWS])
def test_sources_whose_chunks_do_not_line_up_are_read_once_too(anywhere, storage, chunk):
    width = 1 if chunk == ROWS else 4
    pool = 4 * POOL if chunk == ROWS else 2 * POOL
    labels = storage.array("y", chunk, width)
    with dtd.DaskDataset(storage.array(), labels, np.arange(ROWS), persist=False) as dataset:
        loader = loader_of(dataset, pool_bytes=pool)
        assert rows_of(loader) == order_of(loader)
    assert (storage.reads(), storage.reads("y")) == (once_each(), once_each(chunk))


def test_sources_cut_from_one_array_read_it_once(anywhere, storage):
    x = storage.array()
    with dtd.DaskDataset(x[:, 1:] + 0.0, x[:, 0], persist=False) as dataset:
        loader = loader_of(dataset)
        assert rows_of(loader) == order_of(loader)
    assert storage.reads() == once_each()


def test_evaluating_in_order_reads_each_chunk_once(anywhere, storage):
    with dtd.DaskDataset(storage.array(), persist=False) as dataset:
        assert rows_of(loader_of(dataset, shuffle=False, pool_bytes=None)) == list(range(ROWS))
        assert storage.reads() == once_each()


def test_an_exact_shuffle_is_right_and_bounded_and_warns_once(client, cluster, storage):
    with dtd.DaskDataset(storage.array(rows=2500), persist=False) as dataset:
        loader_of(dataset, pool_bytes=POOL // 2)  # sets the pool's size
        loader = loader_of(dataset, shuffle=True, pool_bytes=None)
        with pytest.warns(UserWarning, match="re-read.*shuffle='block'") as caught:
            for epoch in range(2):
                loader.sampler.set_epoch(epoch)
                assert rows_of(itertools.islice(loader, 3)) == order_of(loader)[:60]
        assert len(caught) == 1
        assert rows_of([dataset[::-1]]) == list(range(2500))[::-1]
        wait_until(lambda: chunks_in_memory(cluster) <= POOL // CHUNK_BYTES)


@pytest.mark.slow
def test_the_example_learns_from_data_sorted_by_label():
    output = run_python(ROOT / "examples/zarr_out_of_core.py").stdout
    assert float(re.search(r"held-out accuracy ([\d.]+)%", output)[1]) > 90


@pytest.mark.parametrize("small_first", [True, False])
def test_two_samplers_keep_their_own_pools(client, cluster, storage, small_first):
    sizes = [POOL // 2, 3 * POOL][:: 1 if small_first else -1]
    with dtd.DaskDataset(storage.array(), persist=False) as dataset:
        loaders = [loader_of(dataset, pool_bytes=size) for size in sizes]
        for size, loader in zip(sizes, loaders, strict=True):
            batches, held = zip(*((one, chunks_in_memory(cluster)) for one in loader), strict=True)
            assert rows_of(batches) == order_of(loader)
            assert size // CHUNK_BYTES <= max(held) <= 2 * size // CHUNK_BYTES + 1
            assert storage.reads() == once_each()
            wait_until(lambda: not chunks_in_memory(cluster))
