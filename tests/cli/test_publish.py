import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
import zarr

import dask_torch_data as dtd
from dask_torch_data._shipped.server import reading
from tests.support import wait_until
from tests.support.oracle import assert_same

X = np.arange(6000, dtype="float32").reshape(500, 3, 4)
TABLE = {"n": list(range(500)), "word": [f"é{n}" for n in range(500)], "pair": [[7, 8]] * 500}


def write(path, x=X):
    suffix = path.suffix.lower()
    if suffix == ".npy":
        with path.open("wb") as file:
            np.save(file, x)
    elif suffix == ".zarr":
        zarr.create_array(path, data=x, chunks=(50, *[2] * (x.ndim - 1)), overwrite=True)
    else:
        pq.write_table(pa.table({**TABLE, "n": x[:, 0, 0]}), path, row_group_size=100)
    return path


def assert_holds(name, x=X):
    with dtd.DaskDataset(name) as dataset:
        (rows,) = dataset[:]
    if isinstance(rows, dict):
        assert rows["word"].tolist() == TABLE["word"] and rows["pair"].tolist() == TABLE["pair"]
        rows, x = rows["n"], x[:, 0, 0]
    np.testing.assert_array_equal(rows, x, strict=True)


@pytest.fixture
def stale_copies(shell):
    """On the workers, every file seems to have been written at another time."""

    def shift():
        os.path.true_getmtime = os.path.getmtime
        os.path.getmtime = lambda path: os.path.true_getmtime(path) - 3600

    shell.client.run(shift)
    yield
    shell.client.run(lambda: setattr(os.path, "getmtime", os.path.true_getmtime))


@pytest.mark.parametrize("persist", ["--persist", "--no-persist"])
@pytest.mark.parametrize("suffix", [".NPY", ".Zarr", ".PARQUET"])
def test_awkward_relative_paths(shell, tmp_path, monkeypatch, suffix, persist):
    path = write(tmp_path / f"mes données [1] *:: $HOME{suffix}")
    monkeypatch.chdir(tmp_path)
    result = shell("publish", "x", path.name, persist)
    assert result.stdout.startswith("Published 'x': ") and " of 500 x " in result.stdout
    assert ("on demand" in result.stdout) == (persist == "--no-persist")
    assert result.stderr == ""
    assert_holds("x")


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".npy", ".zarr", ".parquet"])
def test_lost_chunks_are_read_again(shell, tmp_path, suffix):
    shell("publish", "x", write(tmp_path / f"x{suffix}"), "--chunk-rows=50")
    facts = shell.json("describe", "x")
    assert facts["chunks"] == 10
    shell.client.restart_workers([next(iter(facts["workers"]))])
    assert_holds("x")


@pytest.mark.parametrize("suffix", [".npy", ".zarr", ".parquet"])
def test_overwrite_serves_the_rewritten_file(shell, tmp_path, suffix):
    shell("publish", "x", path := write(tmp_path / f"x{suffix}"))
    write(path, -X)
    assert "Pass --overwrite" in shell.error("publish", "x", path)
    assert_holds("x")
    shell("publish", "x", path, "--overwrite")
    assert_holds("x", -X)


@pytest.mark.parametrize("suffix", [".npy", ".zarr", ".parquet"])
def test_data_is_sent_if_workers_see_another_file(shell, tmp_path, stale_copies, suffix):
    path = write(tmp_path / f"x{suffix}")
    assert "storage that all workers share" in shell.error("publish", "x", path, "--no-persist")
    assert "from this machine" in shell("publish", "x", path, "--chunk-rows=50").stderr
    assert_holds("x")
    assert len(shell.json("describe", "x")["workers"]) == 2

    def recipes(dask_scheduler):
        return [task.key for task in dask_scheduler.tasks.values() if task.run_spec]

    wait_until(lambda: not shell.client.run_on_scheduler(recipes))


def test_data_that_can_be_neither_sent_nor_read_by_the_workers(shell, tmp_path, stale_copies):
    zarr.create_array(tmp_path / "x", shape=(10**7, 1000), dtype="f4")
    assert "storage that all workers share" in shell.error("publish", "x", tmp_path / "x")


@pytest.mark.parametrize(
    "x",
    [np.asfortranarray(X), X.astype(">i4"), X[:0], np.array(["a", "é"]), np.ones(3, "i1,f8")],
    ids=["fortran", "big-endian", "empty", "text", "structured"],
)
def test_npy_layouts(shell, tmp_path, x):
    shell("publish", "x", write(tmp_path / "x.npy", x))
    np.testing.assert_array_equal(dtd.named_array("x").compute(), x)


def test_chunks_hold_whole_rows_and_whole_stored_chunks(shell, tmp_path):
    zarr.create_array(tmp_path / "x", shape=(10**6, 1000), chunks=(300, 100), dtype="f4")
    shell("publish", "x", tmp_path / "x", "--no-persist")
    rows, columns = dtd.named_array("x").chunksize
    assert columns == 1000 and rows % 300 == 0 and 2**24 < rows * 4000 <= 2**25


def test_a_parquet_folder_keeps_its_order_and_its_partitions(shell, tmp_path):
    (folder := tmp_path / "table [2]" / "year=2020").mkdir(parents=True)
    (folder.parent / "_SUCCESS").touch()
    for part in range(12):
        pd.DataFrame({"n": [part], "other": [0]}).to_parquet(folder / f"part.{part}.PARQUET")
    shell("publish", "t", folder.parent, "--column=year", "--column=n")
    with dtd.DaskDataset("t") as dataset:
        columns = {name: values.tolist() for name, values in dataset[:][0].items()}
    assert columns == {"year": [2020] * 12, "n": list(range(12))}


def test_one_large_row_group_is_split(shell, tmp_path):
    pd.DataFrame({"n": np.arange(200_000)}).to_parquet(tmp_path / "t.parquet")
    shell("publish", "t", tmp_path / "t.parquet")
    assert shell.json("describe", "t")["chunks"] >= 8
    with dtd.DaskDataset("t") as dataset:
        np.testing.assert_array_equal(dataset[:][0]["n"], np.arange(200_000))


def test_bad_files_and_options_publish_nothing(shell, tmp_path):
    def error(name, *options):
        return shell.error("publish", "x", tmp_path / name, *options)

    (tmp_path / "text.npy").write_text("1,2,3")
    (tmp_path / "cut.npy").write_bytes(write(tmp_path / "x.npy").read_bytes()[:200])
    (tmp_path / "cut.parquet").write_bytes(write(tmp_path / "x.parquet").read_bytes()[:200])
    np.save(tmp_path / "objects.npy", np.array([{}, None]))
    np.save(tmp_path / "scalar.npy", np.float32(1))
    zarr.open_group(tmp_path / "group.zarr").create_array("images", data=X)
    zarr.create_array(tmp_path / "huge.zarr", shape=(10**7, 1000), dtype="f4")
    next(write(tmp_path / "broken.zarr").glob("c/0/0/0")).write_text("no chunk")

    assert "does not exist" in error("absent.npy")
    assert "none of these" in error("text.npy")
    assert "Open it in Python" in shell.error("publish", "x", f"file://{tmp_path}/x.npy")
    assert "must be complete" in error("cut.npy")
    assert "cut.parquet" in error("cut.parquet")
    assert "no Python objects" in error("objects.npy")
    assert "0-d" in error("scalar.npy")
    assert "['images']" in error("group.zarr")
    assert "is --no-persist" in error("huge.zarr")
    assert "of 'x' failed" in error("broken.zarr")
    assert "only to Parquet" in error("x.npy", "--column=a")
    assert "['n', 'word', 'pair']" in error("x.parquet", "--column=a")
    assert "row groups" in error("x.parquet", "--no-persist", "--chunk-rows=7")
    assert dtd.list_published() == []
    shell("publish", "x", tmp_path / "huge.zarr", "--no-persist")


def test_a_copy_that_lacks_only_its_last_file_is_another(tmp_path):
    for number in range(300):
        (tmp_path / f"{number:03}").touch()
    whole = reading.stamp([str(tmp_path)], [])
    (tmp_path / "299").unlink()
    assert reading.stamp([str(tmp_path)], []) != whole


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize(("version", "persist"), [(2, "--persist"), (3, "--no-persist")])
def test_packed_zarr_values_are_decoded(shell, tmp_path, version, persist):
    variables = {
        "scaled": ([1.5, np.nan], {"dtype": "i2", "scale_factor": 0.25, "_FillValue": -9}),
        "shifted": ([1.0, 2.0], {"add_offset": 273.0}),
        "gaps": ([1.0, np.nan], {"_FillValue": -9.0}),
        "time": (np.array(["2020-01-01", "2020-01-03"], "M8[ns]"), {}),
        "spans": (np.array([10**9, 2 * 10**9], "m8[ns]"), {}),
        "flags": ([True, False], {}),
        "plain": ([1.0, np.nan], {}),
        "whole": ([0, 1], {}),
    }
    group = xr.Dataset({name: ("time", values) for name, (values, _) in variables.items()})
    encoding = {name: how for name, (_, how) in variables.items()}
    group.to_zarr(tmp_path / "made", encoding=encoding, zarr_format=version)
    path = (tmp_path / "made").rename(tmp_path / "it's *:: [1]")
    for name, (values, _) in variables.items():
        assert shell("publish", name, path / name, persist, "--chunk-rows=1").stderr == ""
        assert dtd.named_array(name).chunks == ((1, 1),)
        with dtd.DaskDataset(name) as dataset:
            assert_same(dataset[:], (np.array(values),))


def test_packed_values_are_decoded_before_they_are_sent(shell, tmp_path, stale_copies):
    packing = {"x": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}}
    data = xr.Dataset({"x": (("a", "b", "c"), X / 2)})
    data.to_zarr(tmp_path / "g", encoding=packing, consolidated=False)
    assert "from this machine" in shell("publish", "x", tmp_path / "g/x").stderr
    assert_holds("x", X.astype(float) / 2)


@pytest.mark.parametrize("in_a_group", [True, False])
def test_a_packed_array_that_xarray_cannot_open_is_refused(shell, tmp_path, in_a_group):
    if in_a_group:
        zarr.open_group(tmp_path)
    zarr.create_array(tmp_path / "x", data=X, attributes={"scale_factor": 2})
    error = shell.error("publish", "x", tmp_path / "x")
    assert "{'scale_factor': 2}" in error and "from_zarr" in error
    assert dtd.list_published() == []


def test_an_array_of_a_group(shell, tmp_path):
    zarr.create_array(tmp_path, name="train/images", data=X, attributes={"dtype": "f4"})
    assert "['train/images']" in shell.error("publish", "x", tmp_path)
    shell("publish", "x", tmp_path / "train/images")
    assert_holds("x")
