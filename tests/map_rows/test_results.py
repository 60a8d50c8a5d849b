"""What the function gets, what it may return, and what its errors become."""

import os
import pickle
import threading

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from torch.utils.data import DataLoader

import dask_torch_data as dtd
from tests.map_rows.functions import wide

ROWS = 120
NUMBERS = da.arange(ROWS, chunks=10)
ORDER = np.random.default_rng(0).integers(ROWS, size=50)


def mapped(function, source=NUMBERS, **options):
    return dtd.DaskDataset(dtd.map_rows(source, function), **options)


@pytest.mark.parametrize("persist", [True, False])
def test_results_pair_with_other_sources(anywhere, persist):
    def function(row):
        return {"image": wide(row), "more": (row / 2, str(row), [row, row])}

    dataset = dtd.DaskDataset(dtd.map_rows(NUMBERS, function), NUMBERS, persist=persist)
    results, numbers = dataset[ORDER]
    np.testing.assert_array_equal(numbers, ORDER)
    np.testing.assert_array_equal(results["image"], list(map(wide, ORDER)))
    assert results["image"].dtype == np.int32
    assert [field.tolist() for field in results["more"]] == [
        (ORDER / 2).tolist(),
        list(map(str, ORDER)),
        [[row, row] for row in ORDER],
    ]
    assert dataset.subset(slice(5, None))[2][0]["more"][:2] == (3.5, "7")
    assert dataset[[]][0]["image"].shape == (0, 100, 100)


@pytest.mark.parametrize("kind", ["ours", "stock", "workers"])
def test_every_loader_reads_results_ahead(anywhere, kind):
    dataset = dtd.DaskDataset(dtd.map_rows(NUMBERS, wide), NUMBERS)
    sampler = dtd.DaskDistributedSampler(dataset)
    make = dtd.DaskDataLoader if kind == "ours" else DataLoader
    batches = list(make(dataset, 8, sampler=sampler, num_workers=2 * (kind == "workers")))
    images, numbers = map(torch.cat, zip(*batches, strict=True))
    assert numbers.tolist() == list(sampler.generate_indices())
    assert (images == numbers[:, None, None]).all()
    assert dataset.stats(workers=True).slow_batches <= 2 * (kind == "workers")


def test_it_runs_on_every_read_where_the_row_is(client):
    numbers = NUMBERS.persist()
    dataset = mapped(lambda row: (os.getpid(), os.urandom(8)), numbers)
    pids, holders = client.run(os.getpid), client.who_has(numbers)
    expected = [pids[holders[key][0]] for key in numbers.__dask_keys__()]
    assert dataset[::10][0][0].tolist() == expected
    assert dataset[0][0][1] != dataset[0][0][1]


def test_the_function_gets_rows_as_a_dataset_gives_them(anywhere):
    table = pd.DataFrame(
        {"n": [1, 2], "text": ["a", None], "data": [b"\xff", b""], "ids": [[1], [2, 3]]}
    )
    with dask.config.set({"dataframe.convert-string": False}):
        frame = dd.from_pandas(table, npartitions=2)
    matrix = da.eye(2, chunks=(2)).map_blocks(scipy.sparse.csr_array)

    def described(row):
        return repr(row.toarray() if hasattr(row, "toarray") else row)

    for source in (frame, frame["data"], da.ones((2, 2, 3), chunks=(1, 2, 3)), matrix):
        stored = dtd.DaskDataset(source)
        assert mapped(described, source)[:][0].tolist() == [described(stored[i][0]) for i in (0, 1)]


def test_the_function_may_change_its_row_and_reuse_its_result(anywhere):
    buffers = {}

    def function(row):
        row += 1
        buffer = buffers.setdefault(threading.get_ident(), np.empty(5000))
        buffer[:] = row[0]
        return buffer

    dataset = mapped(function, NUMBERS[:, None])
    for _ in range(2):
        np.testing.assert_array_equal(dataset[ORDER][0][:, -1], ORDER + 1)


@pytest.mark.parametrize("width", [1, 2000])
def test_a_batch_is_stacked_if_its_own_rows_are_alike(anywhere, width):
    dataset = mapped(lambda row: np.full((1 + row // 50, width), row))
    for first, (batch,) in zip(range(0, ROWS, 8), dtd.DaskDataLoader(dataset, 8), strict=True):
        assert isinstance(batch, torch.Tensor) == (first not in (48, 96))
        for row, value in enumerate(batch, first):
            assert value.shape == (1 + row // 50, width) and (value == row).all()


def test_results_of_different_dtypes_keep_their_values(anywhere):
    dataset = mapped(lambda row: np.float32(row) if row < 60 else row + 2**-30)
    values = [value for (batch,) in dtd.DaskDataLoader(dataset, 7) for value in batch.tolist()]
    assert values == [row + 2**-30 * (row >= 60) for row in range(ROWS)]


@pytest.mark.parametrize("kind", [OSError, StopIteration, IndexError, SystemExit])
def test_an_error_names_its_row_and_spoils_only_its_batch(anywhere, kind):
    def fragile(row):
        if row == 43:
            raise kind("a bad file")
        return row

    dataset = mapped(fragile).subset(slice(20, None))
    batches = iter(dtd.DaskDataLoader(dataset, 10))
    for first in range(20, ROWS, 10):
        if first == 40:
            message = f"(?s)row 43 of source 0.*Traceback.*in fragile.*{kind.__name__}: a bad file"
            with pytest.raises(dtd.DaskTorchDataError, match=message):
                next(batches)
        else:
            assert next(batches)[0].tolist() == list(range(first, first + 10))
    assert dataset.stats().retries == 0


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda row: None, "must return arrays.*returned None"),
        (lambda row: np.ma.masked_all(1), "no mask"),
        (lambda row: {"a" if row < 5 else "b": row}, "one structure"),
        (lambda row: (row,) * (1 + row // 60), "one structure"),
    ],
)
def test_a_bad_result_is_refused(anywhere, function, message):
    with pytest.raises(dtd.DaskTorchDataError, match=message):
        mapped(function)[:]


def test_misuse_is_refused_with_a_remedy(client):
    view = dtd.map_rows(NUMBERS, abs)
    lock = threading.Lock()
    for message, call in {
        "Call map_rows": lambda: dtd.map_rows(abs, NUMBERS),
        "both functions": lambda: dtd.map_rows(view, abs),
        "as transform": lambda: dtd.map_rows(dtd.windows(NUMBERS, 2), abs),
        "straight to DaskDataset": lambda: dtd.DaskDataset(dtd.windows(view, 2)),
        "runs on each read": lambda: dtd.publish("results", view),
        "on each read, so": lambda: dtd.DaskDataset.from_table(view),
        "cannot be pickled": lambda: mapped(lambda row: lock),
    }.items():
        with pytest.raises(TypeError, match=message):
            call()
    tiled = da.ones((4, 4, 4), chunks=2)
    with pytest.raises(ValueError, match=r"rechunk\(\('auto', -1, -1\)\)"):
        mapped(abs, tiled)
    assert mapped(np.sum, tiled.rechunk(("auto", -1, -1)))[0] == (16,)


def test_a_dataset_with_a_lambda_can_be_pickled(anywhere):
    dataset = mapped(lambda row: -row)
    assert pickle.loads(pickle.dumps(dataset))[3] == (-3,)


def test_showing_a_dataset_runs_no_function(tmp_path):
    dataset = mapped(lambda row: (tmp_path / "ran").touch())
    assert "results of lambda" in repr(dataset) and "map_rows" in dataset._repr_html_()
    assert not (tmp_path / "ran").exists()


def test_read_ahead_is_sized_by_the_results(anywhere):
    """A stored row has 8 bytes, and its result a million."""
    dataset = mapped(lambda row: np.zeros(10**6, np.uint8), da.arange(5000, chunks=500))
    with dask.config.set({"torch-data.read-ahead": "16MB"}):
        batches = iter(dtd.DaskDataLoader(dataset, 2))
        ahead = []
        for _ in range(20):
            next(batches)
            (reading,) = dataset._reader.reading_ahead
            ahead.append(reading.fetched - reading.taken)
    assert 8 <= max(ahead) <= 16
