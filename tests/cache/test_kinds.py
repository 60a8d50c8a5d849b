"""The cache gives what a fetch gives, for every kind of data, whether it has all chunks or some."""

import decimal
import os

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

import dask_torch_data as dtd
from dask_torch_data._sources import cache
from tests.cache.conftest import fetched_by, filled, wait_for_filling
from tests.support.oracle import array_of, assert_same, cut, frame_of, objects

ROWS, SIZES = 120, [30, 0, 50, 1, 39]
rng = np.random.default_rng(0)
NUMBERS = rng.normal(size=(ROWS, 12, 6)).astype("float32")
LISTS = [rng.integers(1, 99, row % 7).astype("int32") for row in range(ROWS)]
MATRIX = scipy.sparse.random(ROWS, 40, 0.1, "csr", "float32", 0)
TABLE = pd.DataFrame(
    {
        "number": np.arange(ROWS),
        "time": pd.date_range("2020", periods=ROWS),
        "text": pd.array([None if n % 9 == 0 else "é" * (n % 5) for n in range(ROWS)], "string"),
        "bytes": [bytes(n % 4) for n in range(ROWS)],
        "category": pd.Categorical(["a", "b"] * (ROWS // 2)),
        "gaps": pd.array([None if n % 3 else n / 2 for n in range(ROWS)], "Float32"),
        "objects": [{"n": [n]} if n % 2 else decimal.Decimal(n) for n in range(ROWS)],
        "tokens": pd.arrays.ArrowExtensionArray(pa.array(LISTS, pa.list_(pa.int32()))),
        "pairs": [[n, n] for n in range(ROWS)],
        "boxes": [np.ones((n % 3, 4)) * n for n in range(ROWS)],
    }
)


def table():
    return frame_of(*cut(TABLE, SIZES))


def dense(*later):
    return da.from_array(NUMBERS, (tuple(SIZES), *(later or (-1, -1))))


def sparse(columns):
    return da.from_array(MATRIX, (40, columns), asarray=False)


KINDS = {
    "dense": dense,
    "tiles": lambda: dense(5, 4),
    "wide": lambda: da.from_array(NUMBERS.repeat(40, 2), (25, -1, -1)),
    "swapped": lambda: array_of(*cut(NUMBERS.astype(">f4"), SIZES)),
    "records": lambda: array_of(*cut(np.arange(2 * ROWS).view("i8,i8"), SIZES)),
    "masked": lambda: array_of(*cut(np.ma.masked_less(NUMBERS, 0), SIZES)),
    "lists": lambda: array_of(*cut(objects(*LISTS), SIZES)),
    "table": table,
    "series": lambda: table()["text"],
    "sparse": lambda: sparse(-1),
    "sparse tiles": lambda: sparse(15),
    "short windows": lambda: dtd.windows(dense(), 3),
    "long windows": lambda: dtd.windows(dense(), 35),
    "patches": lambda: dtd.windows(dense(5, 4), (2, 7), stride=(1, 5)),
    "dilated patches": lambda: dtd.windows(dense(), (2, 3), dilation=(3, 2)),
    "padded patches": lambda: dtd.windows(dense(), (7, 5), stride=(7, 5), edge="pad", fill=0),
    "table windows": lambda: dtd.windows(table()[["number", "text"]], 4),
    "text windows": lambda: dtd.windows(array_of(*cut(objects(*map(str, LISTS)), SIZES)), 33),
    "packs": lambda: dtd.pack(table(), 5, end=0, column="tokens"),
}


@pytest.mark.parametrize("persist", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_rows_are_those_of_a_fetch(client, monkeypatch, kind, persist):
    source = KINDS[kind]()
    with (
        dtd.DaskDataset(source, cache=False, persist=persist) as plain,
        dtd.DaskDataset(source, cache=True, persist=persist) as cached,
    ):
        picks = np.random.default_rng(1).integers(0, len(plain), 200)
        expected = plain[picks]
        cached[len(cached) - 1]
        wait_for_filling()
        with monkeypatch.context() as patch:
            patch.setattr(cache.Cache, "note_misses", lambda *_: None)
            got, fetched, from_cache = fetched_by(cached, lambda: cached[picks])
        assert_same(got, expected)
        assert fetched and from_cache

        filled(cached)
        got, fetched, from_cache = fetched_by(cached, lambda: cached[picks])
        assert_same(got, expected)
        assert from_cache and not fetched
        assert_same(cached[7], plain[7])
        assert_same(cached[:0], plain[:0])


@pytest.mark.parametrize("options", [{}, {"padding": {"tokens": -1}}])
def test_batches_of_some_columns_are_those_of_a_fetch(client, options):
    dtd.publish("table", table())
    columns = ["tokens", "text", "number"]
    plain = dtd.DaskDataset.from_table("table", columns, cache=False, **options)
    other = filled(dtd.DaskDataset.from_table("table", columns[::-1], cache=True))
    cached = filled(dtd.DaskDataset.from_table("table", columns, cache=True, **options))
    expected = list(dtd.DaskDataLoader(plain, 16, shuffle=True, seed=0))
    loader = dtd.DaskDataLoader(cached, 16, shuffle=True, seed=0)
    got, fetched, _ = fetched_by(cached, lambda: list(loader))
    assert_same(got, expected)
    assert not fetched
    assert_same(other[:]["number"], np.arange(ROWS))


@pytest.mark.parametrize("kind", ["dense", "table", "sparse"])
def test_a_large_chunk_is_fetched_in_parts(client, monkeypatch, kind):
    monkeypatch.setattr(cache, "_FETCH_BYTES", 300)
    source = KINDS[kind]()
    cached = filled(dtd.DaskDataset(source, cache=True))
    assert cached.stats().requests > 2 + len(SIZES)
    got, fetched, _ = fetched_by(cached, lambda: cached[:])
    assert_same(got, dtd.DaskDataset(source, cache=False)[:])
    assert not fetched


def test_changing_a_batch_does_not_change_the_cache(client):
    cached = filled(dtd.DaskDataset(dense(), table()["tokens"], sparse(-1), cache=True))
    for numbers, lists, matrix in dtd.DaskDataLoader(cached, 8):
        for tensor in (numbers, *lists, matrix.values()):
            tensor.zero_()
    numbers, lists, matrix = cached[:]
    assert_same((numbers, lists), (NUMBERS, objects(*LISTS)))
    assert (matrix != MATRIX).nnz == 0


def test_a_value_that_cannot_be_read_fails_only_its_own_row(client):
    numbers = pd.Series([*range(10), None, *range(11, 20)], dtype="Int64")
    cached = dtd.DaskDataset(frame_of(numbers[:10], numbers[10:]), cache=True)
    for _ in range(2):
        assert cached[[3, 15]][0].tolist() == [3, 15]
        wait_for_filling()
    with pytest.raises(ValueError, match="has a missing value"):
        cached[10]


def test_map_rows_still_runs_on_the_workers(client):

    numbers = dense()
    cached = filled(
        dtd.DaskDataset(dtd.map_rows(numbers, lambda _: os.getpid()), numbers, cache=True)
    )
    (pids, rows), fetched, from_cache = fetched_by(cached, lambda: cached[:])
    assert set(pids.tolist()) <= set(client.run(os.getpid).values())
    assert_same(rows, NUMBERS)
    assert from_cache == NUMBERS.nbytes > 10 * fetched > 0


def test_random_steps_stay_as_they_were_first_computed(anywhere):
    noise = da.zeros((40, 2), chunks=(10, 2)).map_blocks(
        lambda block: block + np.random.default_rng().random(block.shape), dtype=float
    )
    dataset = dtd.DaskDataset(noise[:, 0], noise[:, 1] * 0 + noise[:, 0], persist=False, cache=True)
    first, second = (list(dtd.DaskDataLoader(dataset, 40)).pop() for _ in range(2))
    assert_same(second, first)
    assert_same(first[0], first[1])
    assert dataset.stats().chunk_loads == 8


def test_auto_leaves_on_demand_data_alone(client):
    with dask.config.set({"torch-data.cache-limit": "1GB"}):
        dataset = dtd.DaskDataset(dense(), persist=False)
        for _ in range(3):
            list(dtd.DaskDataLoader(dataset, 40))
    assert not dataset.stats().bytes_from_cache
