"""Chunks in this process are one array, and many alike members are one dataset."""

import weakref

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
import zarr
from torch.utils.data import ConcatDataset, Subset

import dask_torch_data as dtd
from dask_torch_data._sources.chunked import RowRequest
from dask_torch_data._stores.pool import Slots
from tests.cache.conftest import cache_files, fetched_by
from tests.support import wait_until
from tests.support.oracle import assert_same
from tests.support.rows import held_keys

MEMBERS, ROWS = 20, 30
NUMBERS = np.arange(MEMBERS * ROWS * 3).reshape(-1, 3)


@pytest.fixture
def copied(monkeypatch):
    """The shapes of the arrays that requests have copied rows into."""
    shapes = []

    def begin(self, order, real=RowRequest.begin):
        real(self, order)
        shapes.append(self.arrays[0].shape)

    monkeypatch.setattr(RowRequest, "begin", begin)
    return shapes


@pytest.mark.parametrize("last", [150, 140, 10])
def test_zarr_chunks_are_taken_from_their_slots(tmp_path, copied, last):
    values = np.arange((6000 + last) * 300, dtype="f4").reshape(-1, 300)
    zarr.create_array(tmp_path, data=values, chunks=(150, 300))
    dataset = dtd.DaskDataset(da.from_zarr(tmp_path), persist=False, with_index=True)
    loader = dtd.DaskDataLoader(dataset, 32, shuffle="block", pool_bytes=8 * values[:150].nbytes)
    for _ in range(2):
        kept = list(loader)  # while the slots are used again
        rows, index = map(torch.cat, zip(*kept, strict=True))
        assert sorted(index.tolist()) == list(range(len(values)))
        assert_same(rows.numpy(), values[index])
    assert sum(shape[0] for shape in copied) <= (len(values) if last == 10 else 0)


def test_a_slot_is_used_again_only_when_its_chunk_is_gone():
    slots, dtype = Slots(1 << 20), np.dtype("f8")
    chunks = [slots.empty((100, 301), dtype) for _ in range(3)]
    for number, chunk in enumerate(chunks):
        chunk[:] = number + 1
    whole, starts = slots.as_one(chunks)
    assert whole[starts + 99, -1].tolist() == [1, 2, 3]
    del chunks[1], chunk
    slots.clear()
    assert whole[starts + 50, 0].tolist() == [1, 0, 3]
    assert (chunks[0] == 1).all() and (chunks[1] == 3).all()
    more = [slots.empty((100, 301), dtype) for _ in range(3)]
    assert slots.as_one([chunks[0], more[0]])[1].tolist() == starts[:2].tolist()
    assert slots.as_one([chunks[0], more[-1]]) is None  # there are four


@pytest.mark.parametrize("order", "CF")
def test_an_array_in_memory_is_taken_from_where_it_is(copied, order):
    dataset = dtd.DaskDataset(array := NUMBERS.copy(order))
    (rows,) = dataset[[5, 3, 5]]
    assert_same(rows, NUMBERS[[5, 3, 5]])
    assert not np.shares_memory(rows, array)
    assert bool(copied) == (order == "F")


def parts(data):
    return [data[start : start + ROWS] for start in range(0, data.shape[0], ROWS)]


def lazy(part):
    return da.from_array(part, (17, -1), asarray=False)


def table(part):
    return pd.DataFrame({"n": part[:, 0], "list": [np.arange(n % 4) for n in part[:, 1]]})


def arrays(**options):
    return [dtd.DaskDataset(lazy(part), part[:, 0], **options) for part in parts(NUMBERS)]


def subsets(dataset):
    return [dataset.subset(slice(start, None, -MEMBERS)) for start in range(-MEMBERS, 0)]


ALIKE = {
    "arrays": arrays,
    "sparse": lambda: [
        dtd.DaskDataset(lazy(one)) for one in parts(scipy.sparse.csr_matrix(NUMBERS))
    ],
    "padded": lambda: [
        dtd.DaskDataset.from_table(table(one), padding=-1, mask="mask") for one in parts(NUMBERS)
    ],
    "subsets of one": lambda: subsets(dtd.DaskDataset(lazy(NUMBERS))),
    "subsets of many": lambda: [one.subset([7, 2, 29]) for one in arrays()],
    "torch's subsets": lambda: [Subset(one, [7, 2, 29]) for one in arrays()],
}


def read(dataset, **options):
    return list(dtd.DaskDataLoader(dataset, 50, shuffle=True, seed=0, **options))


@pytest.mark.parametrize("kind", ALIKE)
def test_alike_members_give_the_same_batches_with_few_requests(client, monkeypatch, kind):
    members = ALIKE[kind]()
    dataset = dtd.concat([*members, members[3]])
    joined = read(dataset)
    requests, rows = dataset.stats().requests, dataset.stats().rows
    monkeypatch.setattr("dask_torch_data._read.view._MANY", 1000)
    assert_same(joined, read(dataset))
    assert rows == len(dataset)
    assert 3 * requests < dataset.stats().requests - requests


@pytest.mark.parametrize(
    "odd", [{"batch_transform": lambda batch: (-batch[0], batch[1])}, {"cache": False}, None]
)
def test_a_member_that_differs_keeps_its_own_rows(client, monkeypatch, odd):
    part = NUMBERS[:ROWS] if odd else NUMBERS[:ROWS] + 0.5
    dataset = dtd.concat([*arrays(), dtd.DaskDataset(lazy(part), part[:, 0], **(odd or {}))])
    got = read(dataset)
    monkeypatch.setattr("dask_torch_data._read.view._MANY", 1000)
    assert_same(got, read(dataset))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("cache", ["auto", True])
def test_they_share_a_slab_and_closing_one_frees_it(client, cache, workers):
    before, members = held_keys(client), arrays(cache=cache)
    dataset = ConcatDataset(members)
    expected = read(dataset)

    def comes_from_the_cache():
        got, _, cached = fetched_by(members[0], lambda: read(dataset, num_workers=workers))
        assert_same(got, expected)
        return cached == NUMBERS.nbytes

    wait_until(comes_from_the_cache)
    assert len(cache_files()) == 1
    members[5].close()
    wait_until(lambda: not cache_files())
    with pytest.raises(ValueError, match="closed"), dask.config.set({"torch-data.timeout": 5}):
        read(dataset)
    dtd.concat(members).close()
    wait_until(lambda: held_keys(client) <= before)


@pytest.mark.parametrize("persist", [True, False])
def test_long_strings_are_whole_rows(anywhere, persist):
    words = np.array(["x" * (number % 5) for number in range(15)], "U3000")
    dataset = dtd.DaskDataset(da.from_array(words, 5).map_blocks(np.copy), persist=persist)
    for _ in range(2):
        assert dataset[[1, 7, 14]][0].tolist() == ["x", "xx", "xxxx"]


def test_prefetched_rows_do_not_keep_their_chunk():
    made = []

    def make(block):
        made.append(weakref.ref(chunk := block + 1))
        return chunk

    dataset = dtd.DaskDataset(da.zeros((40, 8), chunks=(10, 8)).map_blocks(make), persist=False)
    dataset[0]
    dataset.prefetch([1])
    wait_until(lambda: made and not any(chunk() is not None for chunk in made))
    requests = dataset.stats().requests
    assert dataset[1][0].tolist() == [1] * 8 and dataset.stats().requests == requests


@pytest.mark.parametrize("persist", [True, False])
def test_long_sparse_rows_are_copied_once_from_their_chunks(monkeypatch, persist):
    matrix = scipy.sparse.random(120, 900, 0.3, "lil", "float32", 0)
    matrix[[0, 7, 119]] = 0
    dataset = dtd.DaskDataset(lazy(matrix := matrix.tocsr()), persist=persist, with_index=True)
    loader = dtd.DaskDataLoader(dataset, 16, shuffle="block")
    len(loader)
    monkeypatch.setattr("dask_torch_data._sources.sparse._SparseRows.begin", None)
    rows, index = zip(*loader, strict=True)
    assert_same(
        torch.cat([one.to_dense() for one in rows]).numpy(),
        matrix[torch.cat(index).numpy()].toarray(),
    )
