import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from distributed import Client
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, Subset

import dask_torch_data as dtd
from dask_torch_data._writer.values import Staging
from tests.support import local_cluster, wait_until
from tests.writer.support import (
    ROWS,
    assert_nothing_stays,
    assert_whole,
    numbers,
    value_of,
    write_all,
)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_shuffled_epoch_gives_the_rows_in_order_under_a_name(client, num_workers):
    with numbers() as dataset, dtd.Writer("scores", like=dataset) as writer:
        for batch, index in dtd.DaskDataLoader(dataset, 7, shuffle=True, num_workers=num_workers):
            writer.write(index, batch[:, None] * torch.tensor([1.0, -2.0], requires_grad=True))
        assert dtd.list_published() == []
    for result in (writer.result, dtd.named_array("scores")):
        assert (result.chunks, result.dtype) == (((25, 0, 5, 30), (2,)), "float32")
        assert_whole(result)
    with dtd.DaskDataset("scores") as scores:
        assert scores[[59, 3]][0].tolist() == [[59, -118], [3, -6]]
    dtd.unpublish("scores")
    del writer, result
    assert_nothing_stays(client)


@given(
    sizes=st.lists(st.integers(0, 9), min_size=1, max_size=5).filter(sum),
    shape=st.sampled_from([(), (0,), (3,), (2, 2)]),
    dtype=st.sampled_from(["bool", ">i4", "float16", "complex64"]),
    data=st.data(),
)
def test_any_batches_give_what_assigning_them_to_an_array_gives(sizes, shape, dtype, data):
    rows = sum(sizes)
    values = np.random.default_rng(0).integers(0, 99, (rows, *shape)).astype(dtype)
    expected = np.ones_like(values)
    dataset = dtd.DaskDataset(da.zeros(rows, chunks=(tuple(sizes),)))
    with dtd.Writer(like=dataset, fill=1) as writer:
        batch = st.lists(st.integers(0, rows - 1), min_size=1, max_size=30)
        for index in data.draw(st.lists(batch, min_size=1, max_size=5)):
            writer.write(index, values[index])
            expected[index] = values[index]
    assert writer.result.chunks[0] == tuple(sizes)
    assert writer.result.dtype == values.dtype.newbyteorder("=")
    np.testing.assert_array_equal(writer.result.compute(scheduler="sync"), expected)


def test_a_row_written_twice_keeps_one_whole_value(anywhere):
    with dtd.Writer(like=numbers()) as writer:
        for value in (1, 2):
            index = np.arange(2 * ROWS) % ROWS
            writer.write(index, np.repeat(value + np.arange(2 * ROWS)[:, None], 3, axis=1))
    result = writer.result.compute() - np.arange(ROWS)[:, None]
    assert {tuple(row) for row in result} <= {(one,) * 3 for one in (1, 2, ROWS + 1, ROWS + 2)}


def test_the_caller_may_use_its_buffers_again_and_write_from_threads(anywhere):
    def write(rows):
        index, values = np.empty(1, int), np.empty((1, 2), "float32")
        for index[0] in rows:
            values[:] = value_of(index)
            writer.write(index, values)

    with dtd.Writer(like=numbers()) as writer, ThreadPoolExecutor(3) as threads:
        list(threads.map(write, np.arange(ROWS).reshape(-1, 3).T))
    assert_whole(writer.result)


def test_a_dict_gives_a_dict_and_its_name_has_a_field_for_each_key(client):
    def values(index):
        half = torch.as_tensor(index).bfloat16()
        return {"pair": value_of(index), "half": half, "label": [f"row {i}" for i in index]}

    with dtd.Writer("outputs", like=numbers()) as writer:
        write_all(writer, values=values)
    assert list(writer.result) == ["pair", "half", "label"]
    for result in (writer.result, dtd.named_array("outputs")):
        assert_whole(result["pair"])
        assert result["half"].dtype == "float32"
        assert result["half"].compute().tolist() == list(range(ROWS))
        assert result["label"].compute().tolist() == [f"row {i}" for i in range(ROWS)]


def test_missing_rows_are_counted(anywhere):
    with (
        pytest.raises(ValueError, match=r"33 of 60 rows were not written, starting with row 20\."),
        dtd.Writer(like=numbers()) as writer,
    ):
        index = np.r_[:20, 23:30]
        writer.write(index, value_of(index))
    with pytest.raises(ValueError, match="without an error"):
        _ = writer.result


def test_a_subset_writes_to_the_rows_of_its_source(anywhere):
    dataset = numbers()
    for subset in (dataset.subset([40, 2]), Subset(dataset, [40, 2])):
        with dtd.Writer(like=subset, fill={"x": -1, "y": np.nan}) as writer:
            for batch, index in DataLoader(subset):
                writer.write(index, {"x": batch, "y": batch / 2})
        x, y = da.compute(*writer.result.values())
        assert x.tolist() == [row if row in (2, 40) else -1 for row in range(ROWS)]
        np.testing.assert_array_equal(y, np.where(x < 0, np.nan, x / 2))
    with pytest.raises(ValueError, match=r"2 of 2 rows .* with row 2\."), dtd.Writer(like=subset):
        pass
    with dtd.Writer(like=subset, fill=7) as writer:
        pass
    assert writer.result.compute().tolist() == [7] * ROWS


@pytest.mark.parametrize(
    "subset",
    [
        lambda: numbers().subset(slice(40, 1, -38)),
        lambda: numbers().subset(slice(2, None)).subset([38, 0, 0]),
        lambda: Subset(numbers(), (-20, 2)),
        lambda: Subset(
            Subset(numbers().subset(slice(1, None)), range(1, 50)), torch.tensor([38, 0])
        ),
        lambda: (numbers().subset(slice(30, None)) + numbers().subset(slice(30))).subset([40, 2]),
        lambda: Subset(dtd.concat([numbers()]).subset(slice(2, None)), [38, 0]),
    ],
)
def test_a_subset_takes_only_its_own_rows_and_the_others_are_nan(subset):
    like = subset()
    with dtd.Writer(like=like) as writer:
        for _, index in DataLoader(like):
            writer.write(index, value_of(index))
        with pytest.raises(IndexError, match=r"rows of the subset .* it has 1\."):
            writer.write([2, 1], value_of([7, 7]))
    expected = np.full((ROWS, 2), np.nan)
    expected[[2, 40]] = value_of([2, 40])
    np.testing.assert_array_equal(writer.result.compute(), expected)


def test_a_subset_needs_its_own_rows_and_a_fill_for_integers(anywhere):
    like, day = numbers().subset([40, 2]), np.datetime64("2020-01-01")
    with dtd.Writer(like=like) as writer:
        with pytest.raises(ValueError, match=r"'n': int64} has no NaN .* fill="):
            writer.write([2], {"x": [0.5], "n": [1]})
        writer.write([2, 40], {"x": [0.5, 1], "day": [day, day], "name": ["a", "b"]})
    x, days, names = (one[1:3].compute().tolist() for one in writer.result.values())
    assert np.isnan(x[0]) and (x[1], days, names) == (0.5, [None, day.item()], [None, "a"])
    with pytest.raises(ValueError, match=r"1 of 2 .* row 40\."), dtd.Writer(like=like) as writer:
        writer.write([2], [0.5])


def test_a_concatenation_and_windows_have_their_own_rows():
    both = numbers() + numbers().subset([9, 8])
    windows = dtd.DaskDataset(dtd.windows(da.arange(9, chunks=4), 2), with_index=True)
    for like, chunks, expected in [
        (both, (25, 0, 5, 30, 2), [*range(ROWS), 9, 8]),
        (both.subset([61, 1]), (25, 0, 5, 30, 2), [0, 1, *[0] * 59, 8]),
        (windows, (4, 4), [[row, row + 1] for row in range(8)]),
    ]:
        with dtd.Writer(like=like, fill=0) as writer:
            for batch, index in dtd.DaskDataLoader(like, 16, shuffle=True):
                writer.write(index, batch)
        assert (writer.result.chunks[0], writer.result.compute().tolist()) == (chunks, expected)


@pytest.mark.parametrize(
    ("index", "values", "error", "match"),
    [
        ([0], np.ones((1, 3), "float32"), ValueError, r"were float32\[2\], .* are float32\[3\]"),
        ([0], np.ones((1, 2)), ValueError, r"these are float64\[2\]"),
        ([0], {"x": np.ones(1)}, ValueError, "these are {'x': float64}"),
        ([0, 1], value_of([7]), ValueError, r"index has 2 rows, and values has shape \(1, 2\)"),
        ([0], 1.5, ValueError, r"shape \(\)"),
        ([0, ROWS], value_of([7, 7]), IndexError, "below 60, .* but it has 60"),
        ([0, -1], value_of([7, 7]), IndexError, "it has -1"),
        ([True], value_of([7]), TypeError, "with_index=True"),
        (value_of([7]), [0], TypeError, "dtype float32"),
        ([0, 1], (torch.ones(2), torch.ones(2)), TypeError, "as a dict"),
        ([0], np.ma.masked_all((1, 2), "float32"), TypeError, "dense array"),
        ([0], [None], TypeError, "numbers, times or strings"),
        ([0, 1], ["a", b"b"], TypeError, "numbers, times or strings"),
        ([0], {0: [1]}, TypeError, "names as its keys"),
    ],
)
def test_a_call_that_is_refused_loses_nothing(index, values, error, match):
    with dtd.Writer(like=numbers()) as writer:
        write_all(writer)
        with pytest.raises(error, match=match):
            writer.write(index, values)
    assert_whole(writer.result)


ODD = 2**53 + 1  # the first integer that float64 rounds


@pytest.mark.parametrize(
    "values",
    [
        [ODD, 0.5],
        [[1, ODD], [0.5, 0.5]],
        [np.int64(ODD), np.uint64(1)],
        [torch.tensor(ODD), torch.tensor(0.5)],
        [2**63 + 1, -1],
        [np.datetime64("9999-01-01"), np.datetime64(1, "ns")],
        pd.Series([ODD, None], dtype="Int64"),
        pd.DataFrame({"id": [ODD, 1], "score": [0.5, 0.5]}),
        pa.array([ODD, None]),
    ],
)
def test_a_batch_that_no_dtype_holds_is_refused(values):
    with dtd.Writer(like=numbers(), fill=np.nan) as writer:
        with pytest.raises(ValueError, match="one dtype that holds all"):
            writer.write([0, 1], values)
        writer.write([0, 1, 2], [ODD - 1, 0.5, np.inf])
    assert writer.result[:3].compute().tolist() == [ODD - 1, 0.5, np.inf]


def test_later_batches_keep_their_byte_order_and_the_length_of_their_text(anywhere):
    with dtd.Writer(like=dtd.DaskDataset(np.zeros(2))) as writer:
        writer.write([0], {"n": np.array([1], ">i4"), "text": np.array(["a"])})
        writer.write([1], {"n": np.array([2], "<i4"), "text": ["longer\0"]})
        for wrong in ({"n": np.array([0.5], "f4")}, {"text": [b"a"]}):
            with pytest.raises(ValueError, match="same keys, dtypes and shape"):
                writer.write([0], {"n": np.array([1], "i4"), "text": ["a"], **wrong})
    n, text = da.compute(*writer.result.values())
    assert (n.dtype, n.tolist(), text.tolist()) == ("=i4", [1, 2], ["a", "longer\0"])


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        *(("uint8", fill) for fill in [np.nan, 0.5, 300, -1, "none", [1, 2], {"x": 0}]),
        *(("float16", fill) for fill in [-9999, 1e20, 1e-20, "5", np.complex64(1j)]),
        ("float64", ODD),
        ("int64", 2.0**63),
        ("M8[D]", "2020-01-01T12"),
        ("M8[ns]", np.datetime64("9999-01-01")),
        ("U1", -1),
        ("S1", "text"),
    ],
)
def test_a_fill_that_does_not_fit_is_refused_at_the_first_row(dtype, fill):
    with dtd.Writer(like=numbers(), fill=fill) as writer, pytest.raises(ValueError, match="fill"):
        writer.write([0], np.ones(1, dtype))


@pytest.mark.parametrize(
    ("dtype", "fill", "expected"),
    [
        ("float32", 0.1, np.float32(0.1)),
        ("float32", torch.tensor(-np.inf), -np.inf),
        ("int8", -1.0, -1),
        ("M8[s]", "2020-01-01", np.datetime64("2020-01-01")),
        ("M8[ns]", pd.Timestamp(1), np.datetime64(1, "ns")),
        ("M8[s]", "NaT", np.datetime64("NaT")),
        ("M8[s]", pd.NaT, np.datetime64("NaT")),
        ("m8[s]", 0, np.timedelta64(0)),
        ("U1", "unknown", "unknown"),
        ("U1", np.nan, None),
    ],
)
def test_a_fill_keeps_its_value(dtype, fill, expected):
    with dtd.Writer(like=numbers(), fill=fill) as writer:
        writer.write([0], np.ones(1, dtype))
    np.testing.assert_array_equal(writer.result[1:2].compute(), [expected])


def test_misuse_is_named():
    dataset = numbers()
    for like, match in [("features", "it is a str"), (ConcatDataset([dataset]), r"\.concat")]:
        with pytest.raises(TypeError, match=match):
            dtd.Writer(like=like)
    with pytest.raises(ValueError, match="ranks must be at least 1"):
        dtd.Writer(like=dataset, ranks=0)
    for options in ({"name": "scores"}, {"ranks": 2}):
        with pytest.raises(dtd.DataUnavailableError, match="needs a Dask cluster"):
            dtd.Writer(like=dataset, **options).__enter__()
    writer = dtd.Writer(like=dataset, fill=0)
    with pytest.raises(ValueError, match="only inside its block"):
        writer.write([0], [0])
    with writer, pytest.raises(ValueError, match="not in a loader worker"):
        list(DataLoader([0], collate_fn=lambda rows: writer.write(rows, rows), num_workers=1))
    with pytest.raises(ValueError, match="used before"), writer:
        pass


def test_writing_waits_for_a_slow_destination_rather_than_keep_its_rows():
    taken, release = [], threading.Event()
    staging = Staging(np.empty((0, 500), "uint8"), lambda block: release.wait(30), at_once=True)

    def write():
        for row in range(20):
            staging.add(np.array([row]), {"": np.zeros((1, 500), "uint8")})
            taken.append(row)

    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(write)
        wait_until(lambda: len(taken) >= 3)
        with pytest.raises(TimeoutError):
            writing.result(0.1)
        assert len(taken) == 3  # two blocks on their way, and one that is full
        release.set()
    assert len(taken) == 20


def test_rows_go_through_the_scheduler_where_workers_are_not_reached(cluster):
    with Client(cluster, direct_to_workers=False):
        with dtd.Writer(like=numbers()) as writer:
            write_all(writer)
        assert_whole(writer.result)


def test_chunks_that_spill_to_disk_keep_their_rows_and_give_a_warning():
    with local_cluster(1, processes=False) as cluster, Client(cluster):
        [worker] = cluster.workers.values()
        worker.data.fast.n = 1  # no chunk fits in memory
        with pytest.warns(match="read back from disk"), dtd.Writer(like=numbers()) as writer:
            write_all(writer)
            wait_until(lambda: any("written-" in str(key) for key in list(worker.data.slow)))
        assert_whole(writer.result)


def test_a_large_subset_is_numbered_in_a_few_words_for_each_row():
    rows, kept = 1_000_000, range(1_999_999, 0, -2)
    with dtd.DaskDataset(np.zeros(rows, np.uint8)) as dataset:
        like = dtd.concat([dataset, dataset]).subset(kept)
        tracemalloc.start()
        try:
            with dtd.Writer(like=like, fill=False) as writer:
                assert tracemalloc.get_traced_memory()[1] < 4 * 8 * len(kept)
                writer.write(np.array(kept), np.ones(len(kept), bool))
        finally:
            tracemalloc.stop()
    assert np.array_equal(writer.result.compute().nonzero()[0], kept[::-1])
