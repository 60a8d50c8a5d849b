import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

import dask_torch_data as dtd
from tests.support import wait_until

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
    assert "must be complete" in error("cut.npy")
    assert "cut.parquet" in error("cut.parquet")
    assert "no Python objects" in error("objects.npy")
    assert "0-d" in error("scalar.npy")
    assert "['images']" in error("group.zarr")
    assert "Pass --no-persist" in error("huge.zarr")
    assert "of 'x' failed" in error("broken.zarr")
    assert "only to Parquet" in error("x.npy", "--column=a")
    assert "['n', 'word', 'pair']" in error("x.parquet", "--column=a")
    assert "row groups" in error("x.parquet", "--no-persist", "--chunk-rows=7")
    assert dtd.list_published() == []
    shell("publish", "x", tmp_path / "huge.zarr", "--no-persist")
