"""Each test meets an error, does what its message says, and checks the rows that this gives."""

import re
import sys
from pathlib import Path

import dask
import dask.array as da
import dask.bag
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import sparse
import torch
from torch.utils.data import DataLoader

import dask_torch_data as dtd
from dask_torch_data import _config
from dask_torch_data._samplers import options
from dask_torch_data._sources import opener

X = np.arange(12.0).reshape(6, 2)
ROWS = np.arange(6)
TABLE = pd.DataFrame({"id": ROWS, "key": [2, 0, 1, 0, 2, 1]})
HUGE = 10**15


def advice(function, *args, **kwargs):
    with pytest.raises((TypeError, ValueError, IndexError)) as raised:
        function(*args, **kwargs)
    return str(raised.value)


def read(source, **kwargs):
    return dtd.DaskDataset(source, **kwargs)[:][0]


def load(source, **kwargs):
    return next(iter(DataLoader(dtd.DaskDataset(source, **kwargs), 100)))[0]


def windows_of(source):
    return read(dtd.windows(source, 1))[:, 0]


def in_lists():
    return da.from_array(X, 3).map_blocks(np.ndarray.tolist, meta=X)


@pytest.mark.parametrize(
    ("source", "words", "repair"),
    [
        (X.tolist(), "numpy.asarray", np.asarray),
        (memoryview(X), "numpy.asarray", np.asarray),
        (dask.delayed(X), "from_delayed", lambda value: da.from_delayed(value, X.shape, float)),
        (torch.tensor(X).bfloat16(), ".float()", torch.Tensor.float),
        (torch.tensor(X).to_sparse(1), ".to_dense()", torch.Tensor.to_dense),
        (in_lists(), "map_blocks", lambda array: array.map_blocks(np.asarray, meta=X)),
    ],
)
def test_data_of_another_type(source, words, repair):
    assert words in advice(read, source)
    assert np.array_equal(read(repair(source)), X)


@pytest.mark.filterwarnings("ignore:ComplexHalf", "ignore:.*quantize")
def test_a_tensor_keeps_its_values():
    halves = torch.tensor(X * 1j).to(torch.complex32)
    quantized = torch.quantize_per_tensor(torch.tensor(X).float(), 0.5, 0, torch.qint8)
    cube = torch.tensor(X[:, None]).to_sparse()
    for tensor, values in [(halves, X * 1j), (quantized, X), (cube, X[:, None])]:
        method = re.search(r"with \.(\w+)\(\)", advice(read, tensor))[1]
        assert np.array_equal(read(getattr(tensor, method)()), values)


def test_containers(tmp_path):
    assert "each as its own argument" in advice(read, [X, ROWS])
    assert dtd.DaskDataset(X, ROWS)[4][1] == 4
    assert "only argument" in advice(dtd.DaskDataset, {"x": X}, ROWS)
    assert dtd.DaskDataset({"x": X, "y": ROWS})[4]["y"] == 4
    assert "pandas.Series" in advice(read, ragged := [[1], [2, 3]])
    assert [list(row) for row in read(pd.Series(ragged))] == ragged
    assert "to_pandas()" in advice(read, table := pa.table(TABLE))
    assert np.array_equal(read(table.to_pandas())["id"], ROWS)
    assert "to_dataframe()" in advice(read, bag := dask.bag.from_sequence([{"id": 7}]))
    with dask.config.set(scheduler="sync"):
        assert read(bag.to_dataframe())["id"].tolist() == [7]
    TABLE.to_parquet(path := Path(tmp_path, "t.parquet"))
    assert "read_parquet" in advice(read, path)
    assert np.array_equal(read(dd.read_parquet(path))["id"], ROWS)


@pytest.mark.parametrize(
    "scalar",
    [15, np.int64(15), torch.tensor(15), da.arange(6).sum(), dd.from_pandas(TABLE).id.sum()],
    ids=lambda scalar: type(scalar).__name__,
)
def test_a_scalar(scalar):
    assert "numpy.broadcast_to(value, (rows,))" in advice(dtd.DaskDataset, X, scalar)
    assert dtd.DaskDataset(X, np.broadcast_to(scalar, (6,)))[:][1].tolist() == [15] * 6


def test_unequal_lengths():
    assert "broadcast_to(value, (rows, *value.shape))" in advice(dtd.DaskDataset, X, X[1])
    assert dtd.DaskDataset(X, np.broadcast_to(X[1], (6, 2)))[5][1].tolist() == [2, 3]
    assert "Cut or filter them alike" in advice(dtd.DaskDataset, X[2:], ROWS)
    assert dtd.DaskDataset(X[2:], ROWS[2:])[0][1] == 2


def test_chunks_that_are_not_as_declared():
    array = da.from_array(X, (3, 2))
    assert "chunks=" in advice(read, array.map_blocks(lambda chunk: chunk[:1]))
    assert np.array_equal(read(array.map_blocks(lambda chunk: chunk[:1], chunks=(1, 2))), X[::3])

    parts = [TABLE[:3], TABLE[3:][["id"]]]
    frame = dd.from_map(lambda part: part, parts, meta=TABLE[:0], enforce_metadata=False)
    assert "the same columns" in advice(read, frame)
    assert np.array_equal(read(frame.map_partitions(lambda part: part[["id"]]))["id"], ROWS)


def test_repeated_column_labels():
    frame = TABLE.set_axis(["a", "a"], axis=1)
    assert "rename its columns" in advice(read, frame)
    assert np.array_equal(read(frame.set_axis(["a", "b"], axis=1))["b"], TABLE.key)


def test_data_larger_than_memory(monkeypatch):
    monkeypatch.setattr(opener, "MEMORY_LIMIT", 10)
    array = da.arange(6, chunks=2)
    assert re.search("persist=False.*shuffle='block'", advice(read, array))
    dataset = dtd.DaskDataset(array, persist=False)
    sampler = dtd.DaskDistributedSampler(dataset, shuffle="block")
    assert sorted(row.item() for (row,) in DataLoader(dataset, sampler=sampler)) == list(ROWS)


def test_steps_that_cannot_run_on_demand(tmp_path):
    frame = dd.from_pandas(TABLE, npartitions=2).shuffle("key")
    assert re.search("Parquet.*persist=True", advice(read, frame, persist=False))
    frame.to_parquet(tmp_path)
    assert sorted(read(dd.read_parquet(tmp_path), persist=False)["id"]) == list(ROWS)
    assert sorted(read(frame, persist=True)["id"]) == list(ROWS)

    array = da.from_array(X, (6, 1))
    assert "method='tasks'" in advice(read, array.rechunk((2, 2), method="p2p"), persist=False)
    assert np.array_equal(read(array.rechunk((2, 2), method="tasks"), persist=False), X)


def test_two_frames_that_were_shuffled_apart():
    left = dd.from_pandas(TABLE, npartitions=2).shuffle("key")
    right = dd.from_pandas(pd.DataFrame({"id": ROWS, "y": -ROWS}), npartitions=3).shuffle("id")
    assert "merge them on a key" in advice(dtd.DaskDataset, left.id, right.y)
    both = left.merge(right, on="id").persist()
    ids, labels = dtd.DaskDataset(both.id, both.y)[:]
    assert sorted(ids) == list(ROWS) and np.array_equal(labels, -ids)


@pytest.mark.parametrize(
    ("make", "method"), [(scipy.sparse.csr_matrix, "toarray"), (sparse.COO.from_numpy, "todense")]
)
def test_windows_of_a_sparse_matrix(make, method):
    assert f"{method}()" in advice(windows_of, make(X))
    assert np.array_equal(windows_of(getattr(make(X), method)()), X)
    chunked = da.from_array(X, 3).map_blocks(make)
    assert "map_blocks(function, dtype=array.dtype)" in advice(windows_of, chunked)
    dense = chunked.map_blocks(lambda chunk: getattr(chunk, method)(), dtype=chunked.dtype)
    assert np.array_equal(windows_of(dense), X)


def test_window_sizes():
    assert "Pass size=(2, 2)" in advice(read, dtd.windows(X, (2, 2, 2)))
    assert "one int for all axes" in advice(dtd.windows, X, (2, 2), stride=(2,))
    assert np.array_equal(read(dtd.windows(X, (2, 2), stride=2)), X.reshape(3, 2, 2))
    assert "smaller size" in advice(read, dtd.windows(X, HUGE))
    assert "smaller size or dilation" in advice(read, dtd.windows(X, 2, dilation=HUGE))
    assert np.array_equal(read(dtd.windows(X, 6)), [X])


@pytest.mark.parametrize("name", ["stride", "dilation"])
@pytest.mark.parametrize("size", [1, (1, 1)])
def test_the_largest_window_step(name, size):
    assert f"Pass {sys.maxsize} or less" in advice(dtd.windows, X, size, **{name: 10**30})
    assert read(dtd.windows(X, size, start=1, **{name: sys.maxsize})).flat[0] == 2


def test_values_that_make_no_tensor():
    times = np.array(["NaT", "1970-01-01T00:00:01"], "M8[s]")
    assert re.search("fillna.*numpy.where.*subset", advice(load, times))
    assert load(pd.Series(times).fillna(pd.Timestamp(0))).tolist() == [0, 10**9]
    assert load(np.where(np.isnat(times), times[1], times)).tolist() == [10**9] * 2
    (kept,) = next(iter(DataLoader(dtd.DaskDataset(times).subset(~np.isnat(times)))))
    assert kept.tolist() == [10**9]

    years = np.array(["3000"], "M8[Y]")
    assert "batch_transform, with astype('int64')" in advice(load, years)
    assert load(years, batch_transform=lambda batch: (batch[0].astype("int64"),)).item() == 1030


@pytest.mark.skipif(np.finfo(np.longdouble).nmant == 52, reason="long doubles are doubles here")
def test_long_doubles():
    thirds = np.ones(1, np.longdouble) / 3
    assert "astype('float64')" in advice(load, thirds)
    assert load(thirds.astype("float64")).item() == 1 / 3


MASK = np.isin(ROWS, [2, 5])


@pytest.mark.parametrize(
    ("index", "words", "repair"),
    [
        ((2, 5), "a list of rows", list),
        ({2: 0, 5: 0}.keys(), "list()", list),
        (np.argwhere(MASK), "reshape(-1)", lambda index: index.reshape(-1)),
        (np.stack([MASK, MASK], 1), "any(axis=1)", lambda mask: mask.any(axis=1)),
        (np.array([2.0, 5.0]), "row numbers with int() or astype(int)", lambda a: a.astype(int)),
        (MASK * 1.0, "a mask with astype(bool)", lambda mask: mask.astype(bool)),
        (MASK.astype(object), "it with astype(bool)", lambda mask: mask.astype(bool)),
        (
            pd.Series([None, *MASK[1:]], dtype="boolean"),
            "Fill the missing values",
            lambda mask: mask.fillna(False).astype(bool),
        ),
        (MASK[:3], "same length", lambda mask: MASK),
        ([2, 6], "from -6 to 5", lambda rows: [-4, 5]),
    ],
)
def test_an_index(index, words, repair):
    dataset = dtd.DaskDataset(ROWS)
    assert words in advice(dataset.__getitem__, index)
    assert dataset[repair(index)][0].tolist() == [2, 5]


def test_a_column_as_an_index():
    dataset = dtd.DaskDataset({"y": ROWS})
    assert "read rows first" in advice(dataset.__getitem__, "y")
    assert dataset[:2]["y"].tolist() == [0, 1]


@pytest.mark.parametrize("method", ["__getitem__", "subset", "prefetch"])
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: range(HUGE), "out of range"),
        (lambda: range(-(10**30), 3), "out of range"),
        (lambda: [10**30], "out of range"),
        (lambda: np.broadcast_to(0, HUGE), "must fit"),
        (lambda: torch.tensor(0).expand(HUGE), "must fit"),
        (lambda: da.zeros(HUGE, dtype=int, chunks=-1), "must fit"),
    ],
)
def test_an_absurd_index(method, make, words):
    dataset = dtd.DaskDataset(ROWS)
    assert words in advice(getattr(dataset, method), make())
    assert dataset[3] == (3,)


def test_an_absurd_batch():
    loader = DataLoader(dtd.DaskDataset(ROWS), batch_sampler=[range(HUGE)])
    assert "out of range" in advice(list, loader)
    assert "out of range" in advice(loader.dataset.__getitems__, range(10**30))


def test_ranges_and_python_integers_index_as_lists_do():
    dataset = dtd.DaskDataset(ROWS)
    ends, steps = range(-7, 7), [-(10**30), -2, -1, 1, 3, 10**30]
    for rows in (range(start, stop, step) for start in ends for stop in ends for step in steps):
        if all(-6 <= row < 6 for row in rows):
            expected = [row % 6 for row in rows]
            assert dataset[rows][0].tolist() == dataset.subset(rows)[:][0].tolist() == expected
        else:
            assert "out of range" in advice(dataset.__getitem__, rows)
    assert dataset[2 :: 10**30][0].tolist() == [2]
    assert dataset[np.array([2, -1], object)][0].tolist() == [2, 5]


LAST = np.array([0, 0, 0, 0, 0, 1])


@pytest.mark.parametrize(
    ("wrong", "words", "right", "rows"),
    [
        ({"rank": 2, "num_replicas": 2}, "count from 0", {"rank": 1, "num_replicas": 2}, 3),
        ({"rank": 1}, "Pass both", {"rank": 1, "num_replicas": 2}, 3),
        ({"num_replicas": HUGE}, "2147483647 or less", {"num_replicas": 2**31 - 1}, 1),
        ({"seed": 2**64}, "smaller seed", {"seed": 2**64 - 1}, 6),
        ({"pool_bytes": 10**30}, "shuffle='block'", {"pool_bytes": 10**30, "shuffle": "block"}, 6),
        (
            {"shuffle": "block", "pool_bytes": "x"},
            "'512MB'",
            {"shuffle": "block", "pool_bytes": "512MB"},
            6,
        ),
    ],
)
def test_sampler_options(wrong, words, right, rows):
    dataset = dtd.DaskDataset(da.arange(6, chunks=2))
    assert words in advice(lambda: list(dtd.DaskDistributedSampler(dataset, **wrong)))
    drawn = list(dtd.DaskDistributedSampler(dataset, **right))
    assert len(drawn) == len(set(drawn) & set(ROWS)) == rows


@pytest.mark.parametrize(
    ("weights", "words", "repaired"),
    [
        (LAST[:, None], "numpy.ravel", np.ravel(LAST[:, None])),
        (np.array([0, 3]), "class_weights[labels]", np.array([0, 3])[LAST]),
        (np.r_[1, LAST], "weights[rows]", np.r_[1, LAST][1:]),
        (LAST.astype(object), "floats", LAST.astype(object).astype(float)),
        (np.where(LAST, 1, np.nan), "Give 0", LAST),
        (0 * LAST, "positive weight", LAST),
        (range(HUGE), "one value per row", LAST),
        (da.ones(HUGE, chunks=-1), "one value per row", LAST),
    ],
    ids=range(8),
)
def test_weights(weights, words, repaired):
    assert words in advice(dtd.DaskDistributedSampler, ROWS, weights=weights)
    assert list(dtd.DaskDistributedSampler(ROWS, weights=repaired)) == [5] * 6


def test_epoch_size():
    assert "all ones" in advice(dtd.DaskDistributedSampler, ROWS, epoch_size=99)
    assert set(dtd.DaskDistributedSampler(ROWS, weights=np.ones(6), epoch_size=99)) == set(ROWS)
    message = advice(dtd.DaskDistributedSampler, ROWS, weights=LAST, epoch_size=10**30)
    assert f"Pass {sys.maxsize} or less" in message
    endless = dtd.DaskDistributedSampler(ROWS, 2, 1, weights=LAST, epoch_size=sys.maxsize)
    assert next(iter(endless)) == 5


def test_a_permutation_larger_than_memory(monkeypatch):
    monkeypatch.setattr(options, "MEMORY_LIMIT", 10)
    assert "shuffle='stateless'" in advice(dtd.DaskDistributedSampler, ROWS)
    assert sorted(dtd.DaskDistributedSampler(ROWS, shuffle="stateless")) == list(ROWS)


@pytest.mark.parametrize("label_chunks", [7, 10, 35, 200])
def test_a_pool_that_is_too_small(label_chunks):
    sources = da.ones((200, 3), chunks=(10, 3)), da.arange(200, chunks=label_chunks)
    dataset = dtd.DaskDataset(*sources, persist=False)
    message = advice(dtd.DaskDistributedSampler, dataset, shuffle="block", pool_bytes=100)
    least = int(re.search(r"Pass pool_bytes=(\d+) or more", message)[1])
    for pool in (least, least + 1, 2 * least):
        sampler = dtd.DaskDistributedSampler(dataset, shuffle="block", pool_bytes=pool)
        assert sorted(sampler.generate_indices()) == list(range(200))


def test_a_state_of_another_order():
    saved, sampler = dtd.DaskDistributedSampler(ROWS[:5]), dtd.DaskDistributedSampler(ROWS)
    saved.set_epoch(3)
    state = saved.state_dict(consumed=2)
    assert "set_epoch(state['epoch'])" in advice(sampler.load_state_dict, state)
    sampler.set_epoch(state["epoch"])
    assert list(sampler) == torch.randperm(6, generator=torch.Generator().manual_seed(3)).tolist()


@pytest.mark.parametrize("name", _config.DEFAULTS)
@pytest.mark.parametrize("value", ["lots", -1, float("nan"), float("inf"), [1]])
def test_a_setting(name, value):
    get = _config.seconds if "timeout" in name else _config.nbytes
    get = {"shared-memory": _config.flag, "copies": _config.count}.get(name, get)
    with dask.config.set({f"torch-data.{name}": value}):
        advised = re.search(r"Set it to (?:a value such as )?('.*'|True|\d+)", advice(get, name))[1]
    with dask.config.set({f"torch-data.{name}": eval(advised)}):
        assert get(name) > 0
