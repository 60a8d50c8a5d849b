"""The block order over every kind of source, and what is refused."""

import copy
import pickle
import re

import cloudpickle
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from distributed import Client
from torch.utils.data import DataLoader, Subset

import dask_torch_data as dtd
from tests.backends.on_demand.conftest import CHUNK, CHUNK_BYTES, POOL, ROWS, once_each, rows_of
from tests.support import local_cluster


def epoch(dataset, pool_bytes=POOL, **options):
    sampler = dtd.DaskDistributedSampler(dataset, shuffle="block", pool_bytes=pool_bytes)
    order = sampler.generate_indices()
    assert sorted(order) == list(range(len(dataset)))
    assert abs(np.diff(order)).mean() > len(dataset) / 10
    return order, list(DataLoader(dataset, 50, sampler=sampler, **options))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_zarr_with_loader_workers_after_the_parent_has_read_it(tmp_path, method):
    da.arange(ROWS, chunks=CHUNK).to_zarr(tmp_path / "x.zarr")
    x = da.from_zarr(tmp_path / "x.zarr")
    assert x.sum().compute() == sum(range(ROWS))
    with dtd.DaskDataset(x, persist=False) as dataset:
        assert dataset[5] == (5,)
        order, batches = epoch(dataset, 6400, num_workers=1, multiprocessing_context=method)
    assert rows_of(batches) == order.tolist()


def test_parquet_files_of_uneven_length(anywhere, tmp_path):
    frame = pd.DataFrame({"n": range(ROWS), "text": list(map(str, range(ROWS)))})
    for number, rows in enumerate(np.array_split(np.arange(ROWS), np.arange(1, 30) ** 2 * 4)):
        frame.iloc[rows].to_parquet(tmp_path / f"{number:02}.parquet")
    table = dd.read_parquet(tmp_path / "*.parquet")
    for rows, lazy in ((frame, table), (frame[frame.n % 3 > 0], table[table.n % 3 > 0])):
        with dtd.DaskDataset(lazy[["text"]], lazy.n, persist=False) as dataset:
            order, batches = epoch(dataset, 60_000)
        assert torch.cat([n for _, n in batches]).tolist() == rows.n.iloc[order].tolist()
        assert [t for x, _ in batches for t in x["text"]] == rows.text.iloc[order].tolist()


def test_sparse_rows(anywhere, storage):
    meta = scipy.sparse.csr_array((0, 0), dtype=int)
    sparse = storage.array().map_blocks(scipy.sparse.csr_array, meta=meta)
    with dtd.DaskDataset(sparse, persist=False) as dataset:
        order, batches = epoch(dataset, 2 * POOL)
    assert rows_of([batch.to_dense()] for (batch,) in batches) == order.tolist()
    assert sum(storage.reads().values()) <= ROWS // CHUNK + 1  # one tells the density


def test_windows(anywhere, storage):
    x = storage.array()
    past, future = dtd.windows(x, 8, stop=-1), dtd.windows(x, 1, start=8)
    with dtd.DaskDataset(past, future, persist=False) as dataset:
        order, batches = epoch(dataset, 2 * POOL)
    assert rows_of((past, future - 8) for past, future in batches) == order.tolist()
    assert max(storage.reads().values()) <= 2  # for its own windows, and its neighbour's


SPLITS = {
    "slice": lambda whole: (whole.subset(slice(250, None, 2)), np.arange(250, ROWS, 2)),
    "torch": lambda whole: (
        Subset(whole, rows := np.random.default_rng(0).permutation(ROWS)[:3000].tolist()),
        np.array(rows),
    ),
    "added": lambda whole: (
        whole.subset(slice(2000, None)) + whole.subset(np.arange(2000)[::-1]),
        np.r_[2000:ROWS, 1999:-1:-1],
    ),
}


@pytest.mark.parametrize("kind", SPLITS)
def test_splits(client, storage, kind):
    split, rows = SPLITS[kind](dtd.DaskDataset(storage.array(), persist=False))
    order, batches = epoch(split)
    assert rows_of(batches) == rows[order].tolist()
    assert set(storage.reads().values()) == {1}


def test_the_order_is_the_same_wherever_the_chunks_are(client, storage):
    orders = [epoch(dtd.DaskDataset(storage.array(), persist=keep))[0] for keep in (True, False)]
    assert orders[0].tolist() == orders[1].tolist()


def test_the_blocks_of_a_dataset_never_change(storage):
    x, y = storage.array(), storage.array("y", 150, 4)
    with dtd.DaskDataset(x, y, persist=False) as dataset:
        firsts = [
            dtd.DaskDistributedSampler(dataset, shuffle="block", pool_bytes=pool).generate_indices()
            for pool in (POOL, 2 * POOL, 16 * POOL)
        ]
    frozen = [[3857, 2312, 3827, 2327], [2124, 3636, 2214, 2147], [3460, 3689, 766, 2919]]
    assert [order[:4].tolist() for order in firsts] == frozen


def test_persist_true_loads_a_lazy_name_and_false_leaves_a_persisted_one(client, storage):
    dtd.publish("lazy", storage.array(), persist=False)
    with dtd.DaskDataset("lazy", persist=True):
        assert storage.reads() == once_each()
    dtd.publish("held", storage.array())
    storage.reads()
    assert rows_of([dtd.DaskDataset("held", persist=False)[:]]) == list(range(ROWS))
    assert storage.reads() == {}


def test_copies_read_too(anywhere, storage):
    with dtd.DaskDataset(storage.array(), persist=False) as dataset:
        for duplicate in (copy.deepcopy, lambda one: pickle.loads(cloudpickle.dumps(one))):
            with duplicate(dataset) as twin:
                assert rows_of([twin[[3999, 5]]]) == [3999, 5]
        assert rows_of([dataset[[7]]]) == [7]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_corrupt_chunk_is_named_with_its_cause_and_can_be_repaired(anywhere, storage, workers):
    (broken := storage.folder / "broken-1200").touch()
    with dtd.DaskDataset({"images": storage.array()}, persist=False) as dataset:
        message = r"Chunk \('read-.*', 12, 0\) of source 'images'.*bad checksum at row 1200"
        with pytest.raises(dtd.DataUnavailableError, match=message) as caught:
            epoch(dataset, num_workers=workers)
        assert workers or isinstance(caught.value.__cause__, OSError)
        del caught
        assert dataset[0]["images"][0] == 0
        broken.unlink()
        assert dataset[1200]["images"][0] == 1200


def test_a_chunk_of_another_shape_than_declared_is_an_error(anywhere):
    short = da.arange(10, chunks=5).map_blocks(lambda block: block[1:], dtype=int)
    with pytest.raises(dtd.DataUnavailableError, match=r"\(5,\).*loaded as.*\(4,\)"):
        dtd.DaskDataset(short, persist=False)[0]


def test_a_pool_too_small_to_mix_names_one_that_works(storage):
    dataset = dtd.DaskDataset(storage.array(), persist=False)
    with pytest.raises(ValueError, match=r"Pass pool_bytes=\d+") as caught:
        dtd.DaskDistributedSampler(dataset, shuffle="block", pool_bytes=CHUNK_BYTES)
    epoch(dataset, int(re.search(r"Pass pool_bytes=(\d+)", str(caught.value))[1]))


def test_what_does_not_fit_is_refused_before_anything_is_read(storage):
    huge = storage.array(rows=10**9, chunk=10**6)
    with pytest.raises(ValueError, match=r"119.21 GiB.*this machine has.*persist=False"):
        dtd.DaskDataset(huge)
    options = {"processes": False, "memory_limit": "4GiB"}
    with local_cluster(1, **options) as cluster, Client(cluster):
        with pytest.raises(ValueError, match=r"119.21 GiB.*cluster has 4.00 GiB.*persist=False"):
            dtd.DaskDataset(huge)
        dataset = dtd.DaskDataset(huge, persist=False)
        with pytest.raises(ValueError, match=r"3.00 GiB.*4.00 GiB. Pass pool_bytes=858993459"):
            dtd.DaskDistributedSampler(dataset, shuffle="block", pool_bytes="3GiB")
        dtd.DaskDistributedSampler(dataset, shuffle="block", pool_bytes=858993459)
    assert storage.reads() == {}


def test_arrays_that_are_loaded_together_run_their_common_step_once(anywhere):
    mixed = da.arange(400, chunks=100).map_blocks(lambda one: np.random.permutation(one), dtype=int)
    with dtd.DaskDataset(mixed + 0, mixed * 2, persist=False) as dataset:
        first, second = dataset[:]
    assert (first * 2).tolist() == second.tolist()
