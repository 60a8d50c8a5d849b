"""How often chunks are loaded for windows and the newer orders, and the warnings about that."""

import ast
import math
import re
import warnings

import dask.array as da
import numpy as np
import pytest
import zarr
from torch.utils.data import DataLoader

import dask_torch_data as dtd
from tests.backends.on_demand.conftest import POOL, ROWS, once_each, rows_of

pytestmark = pytest.mark.filterwarnings("error:.*re-read")


class Counted:
    """A lazy array of distinct values, whose loads are counted."""

    def __init__(self, shape, chunks):
        self.values, self._loads = np.arange(math.prod(shape)).reshape(shape), []
        self.chunk_bytes = 8 * math.prod(chunks)
        self.lazy = da.from_array(self.values, chunks).map_blocks(self._load, meta=self.values[:0])

    def _load(self, chunk):
        self._loads.append(None)
        return chunk

    def loads(self, dataset, **options):
        """Read an epoch, check each row's first value, and return the loads of each chunk."""
        sampler = dtd.DaskDistributedSampler(dataset, **options)
        expected = dataset[:][0].reshape(len(dataset), -1)[sampler.generate_indices(), 0]
        dataset._reader.rows.on_demand.reserve("nobody", [], None)  # drops the spare chunks
        self._loads.clear()
        loader = DataLoader(dataset, 16, sampler=sampler)
        found = np.concatenate([batch[0].flatten(1)[:, 0] for batch in loader])
        assert np.array_equal(found, expected)
        assert len(set(found)) == len(dataset)
        return len(self._loads) / self.lazy.npartitions


def opened(*sources):
    return dtd.DaskDataset(*sources, persist=False)


def warning_of(function, *arguments, **options):
    with pytest.warns(UserWarning, match="re-read") as caught:
        result = function(*arguments, **options)
    (warning,) = caught
    return result, str(warning.message)


def test_tiles_inside_chunks_load_each_once():
    x = Counted((8, 32, 32), (4, 4, 4))
    dataset = opened(dtd.windows(x.lazy, (2, 2, 2), stride=2))
    assert x.loads(dataset, shuffle="block", pool_bytes=12 * x.chunk_bytes) == 1


@pytest.mark.parametrize("pool", [20, 50])
def test_inputs_and_targets_that_overlap_along_time(pool):
    x = Counted((150, 8, 8), (10, 2, 2))
    inputs = dtd.windows(x.lazy, (4, 2, 2), stride=(1, 2, 2), stop=-2)
    targets = dtd.windows(x.lazy, (2, 2, 2), stride=(1, 2, 2), start=4)
    assert x.loads(opened(inputs, targets), shuffle="block", pool_bytes=pool * x.chunk_bytes) <= 1.3


def test_crops_across_chunks_keep_to_the_documented_bound():
    x = Counted((80, 80), (4, 4))
    dataset = opened(dtd.windows(x.lazy, (3, 3), stride=2))
    assert x.loads(dataset, shuffle="block", pool_bytes=64 * x.chunk_bytes) <= (1 + 1 / 3) ** 2


def test_a_source_with_larger_chunks_is_followed_too():
    x, y = Counted((64, 64), (4, 4)), Counted((64, 64), (8, 8))
    dataset = opened(*(dtd.windows(one.lazy, (2, 2), stride=2) for one in (x, y)))
    y._loads = x._loads
    assert x.loads(dataset, shuffle="block", pool_bytes=40 * x.chunk_bytes) <= 1.1 * (1 + 1 / 4)


def test_neighbouring_chunks_stay_together():
    x = Counted((2000, 2), (10, 2))
    dataset = opened(dtd.windows(x.lazy, 4, stop=-2), dtd.windows(x.lazy, 2, start=4))
    options = {"shuffle": "block", "pool_bytes": 20 * x.chunk_bytes}
    assert x.loads(dataset, **options, epoch_size=len(dataset)) <= 1.3
    assert x.loads(dataset, **options) <= 1.3


def test_the_default_pool_grows_to_what_the_data_needs(monkeypatch):
    monkeypatch.setattr("dask_torch_data._samplers.options._DEFAULT_POOL_BYTES", 256)
    x = Counted((64, 64), (4, 4))
    assert x.loads(opened(dtd.windows(x.lazy, (3, 3), stride=2)), shuffle="block") <= 2
    rows = Counted((640, 2), (64, 2))
    assert rows.loads(opened(rows.lazy), shuffle="block") == 1


def test_an_epoch_ends_with_the_default_pool_that_it_began_with(monkeypatch):
    dataset = opened(da.arange(600, chunks=5))
    saved = dtd.DaskDistributedSampler(dataset, shuffle="block", pool_bytes=400)
    sampler, other = (
        dtd.DaskDistributedSampler(dataset, shuffle="block", pool_bytes=pool)
        for pool in (None, 800)
    )
    sampler.load_state_dict(saved.state_dict(consumed=7))
    assert list(sampler) == list(saved)[7:]
    with pytest.raises(ValueError, match="pool_bytes is 400 in the state and 800 here"):
        other.load_state_dict(saved.state_dict())


def test_crops_in_a_small_pool_warn_of_a_pool_that_loads_less():
    x = Counted((64, 64), (4, 4))
    source = dtd.windows(x.lazy, (3, 3), stride=2)
    loads, message = warning_of(x.loads, opened(source), shuffle="block", pool_bytes=2048)
    count, pool = re.search(r"about ([\d.]+) times.*Pass pool_bytes=(\d+)", message).groups()
    assert x.loads(opened(source), shuffle="block", pool_bytes=int(pool)) <= 2 < loads
    assert 0.85 * float(count) <= loads <= float(count)


def test_tiles_in_order_warn_once_with_the_count():
    x = Counted((16, 256), (8, 4))
    datasets = [opened(dtd.windows(x.lazy, (2, 2), stride=2)) for _ in range(2)]
    x.loads(datasets[0], shuffle=False)  # all fits the default pool
    options = {"shuffle": "block", "pool_bytes": 8 * x.chunk_bytes, "pad": False}
    assert x.loads(datasets[1], **options) == 1
    loads, message = warning_of(x.loads, datasets[1], shuffle=False)
    assert re.search("about 4 times.*Pass shuffle='block'", message)
    assert x.loads(datasets[1], shuffle=False) == loads == 4


def test_tiles_in_order_warn_with_no_sampler_too():
    volume = da.zeros((256, 2048, 2048), dtype="f8", chunks=(128, 128, 64))
    loader = DataLoader(opened(dtd.windows(volume, (2, 2, 2), stride=64)), 2)
    assert "about 2 times" in warning_of(lambda: next(iter(loader)))[1]


def test_a_sharded_store_in_small_chunks_warns_of_chunks_that_work(tmp_path):
    store = zarr.create_array(tmp_path, shape=(256, 8), chunks=(2, 8), shards=(64, 8), dtype="i8")
    store[:] = values = np.arange(2048).reshape(256, 8)
    _, message = warning_of(opened, da.from_zarr(tmp_path) + 1)
    assert "about 32 times" in message
    lazy = da.from_zarr(tmp_path, chunks=ast.literal_eval(re.search(r"chunks=(.*\))", message)[1]))
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert np.array_equal(opened(lazy + 1)[:][0], values + 1)
    assert lazy.npartitions == 4


@pytest.mark.parametrize("size", [400, ROWS])
def test_weights_load_each_chunk_at_most_once(anywhere, storage, size):
    weights = np.where(np.arange(ROWS) < 3000, 1, 8) * (np.arange(ROWS) >= 500)
    with opened(storage.array()) as dataset:
        sampler = dtd.DaskDistributedSampler(
            dataset, shuffle="block", pool_bytes=POOL, weights=weights, epoch_size=size
        )
        rows = rows_of(DataLoader(dataset, 10, sampler=sampler))
    assert rows == sampler.generate_indices().tolist()
    assert storage.reads() == {row // 100 * 100: 1 for row in rows}


def test_proportions_load_each_chunk_once_in_a_pass(anywhere, storage):
    with opened(storage.array()) + opened(storage.array("y", rows=1000)) as dataset:
        sampler = dtd.DaskDistributedSampler(
            dataset, shuffle="block", pool_bytes=2 * POOL, proportions=[4, 1]
        )
        assert len(rows_of(DataLoader(dataset, 20, sampler=sampler))) == ROWS + 1000
    assert storage.reads() == once_each()
    assert list(storage.reads("y").values()) == [1] * 10
