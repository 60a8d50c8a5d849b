"""A store that is not there is an error, however it was opened. An absent chunk is a fill."""

import shutil

import dask.array as da
import fsspec
import h5py
import numpy as np
import pytest
import xarray as xr
import zarr
from distributed import Client

import dask_torch_data as dtd
from tests.support import local_cluster

VALUES = np.arange(1.0, 9.0)
MISSING = (dtd.DataUnavailableError, FileNotFoundError)


def write_zarr(path):
    data = xr.Dataset({"x": ("n", VALUES)})
    data.to_zarr(path, encoding={"x": {"chunks": (2,)}}, consolidated=False)


def array(path):
    return zarr.open_array(path, path="x", mode="r")


ZARR = {
    "array": array,
    "dask": lambda path: da.from_zarr(path, "x") * 1,
    "inline": lambda path: da.from_zarr(array(path), inline_array=True) * 1,
    "keyword": lambda path: da.arange(8, chunks=2).map_blocks(
        lambda rows, source: source[rows], source=array(path), meta=VALUES[:0]
    ),
    "frame": lambda path: da.from_zarr(array(path)).to_dask_dataframe(columns="x"),
    "xarray": lambda path: xr.open_zarr(path, consolidated=False)["x"],
    "no chunks": lambda path: xr.open_zarr(path, consolidated=False, chunks=None)["x"],
}


def read(source, **options):
    with dtd.DaskDataset(source, **options) as dataset:
        return dataset[:][0].tolist()


@pytest.mark.parametrize("persist", [True, False])
@pytest.mark.parametrize("how", ZARR)
def test_a_relative_path_and_then_a_moved_store(anywhere, tmp_path, monkeypatch, how, persist):
    monkeypatch.chdir(tmp_path)
    write_zarr("a.zarr")
    first, second = ZARR[how]("a.zarr"), ZARR[how]("a.zarr")
    with dtd.DaskDataset(first, persist=persist) as dataset:
        monkeypatch.chdir(tmp_path.parent)
        assert dataset[:][0].tolist() == VALUES.tolist()
        monkeypatch.chdir(tmp_path)
        shutil.move("a.zarr", "b.zarr")
        with pytest.raises(MISSING, match=r"finds no array at .*a\.zarr"):
            read(second, persist=persist)


@pytest.mark.parametrize("persist", [True, False])
@pytest.mark.parametrize("how", ["array", "inline", "frame", "xarray"])
def test_a_published_relative_path(client, tmp_path, monkeypatch, how, persist):
    monkeypatch.chdir(tmp_path)
    write_zarr("a.zarr")
    dtd.publish("x", ZARR[how]("a.zarr"), persist=persist)
    monkeypatch.chdir(tmp_path.parent)
    assert read("x") == VALUES.tolist()


@pytest.mark.parametrize("persist", [True, False])
def test_a_store_that_the_workers_do_not_see(client, persist):
    zarr.create_array("memory://only-here", data=VALUES, chunks=(2,), overwrite=True)
    source = zarr.open_array("memory://only-here")
    with pytest.raises(MISSING, match="only-here"):
        read(source, persist=persist)
    with pytest.raises(MISSING, match="only-here"):
        dtd.publish("x", source, persist=persist)
        read("x")


def test_a_store_on_a_server_that_goes_after_the_first_read():
    source = zarr.create_array("memory://going", data=VALUES, chunks=(2,), fill_value=np.nan)
    with dtd.DaskDataset(da.from_zarr(source), persist=False) as dataset:
        assert dataset[0] == (1,)
        fsspec.filesystem("memory").rm("going", recursive=True)
        with pytest.raises(dtd.DataUnavailableError, match="finds no array"):
            dataset[7]


def test_a_lost_chunk_whose_store_has_gone(tmp_path):
    write_zarr(tmp_path / "a")
    with (
        local_cluster(1, processes=False) as cluster,
        Client(cluster) as own,
        dtd.DaskDataset(array(tmp_path / "a")) as dataset,
    ):
        shutil.rmtree(tmp_path / "a")
        cluster.scale(0)
        own.sync(cluster._correct_state)
        cluster.scale(1)
        with pytest.raises(dtd.DataUnavailableError, match="finds no array"):
            dataset[:]


@pytest.mark.parametrize("persist", [True, False])
def test_absent_chunks_are_fills(anywhere, tmp_path, persist):
    source = zarr.create_array(tmp_path, shape=(8,), chunks=(2,), dtype="f8", fill_value=7)
    assert read(da.from_zarr(source), persist=persist) == [7] * 8
    source[:2] = 1
    assert read(da.from_zarr(source), persist=persist) == [1] * 2 + [7] * 6


@pytest.mark.parametrize("other", [{"data": VALUES.astype("i8")}, {"chunks": (4,)}])
def test_an_array_that_was_replaced_by_another_kind(tmp_path, other):
    layout = {"data": VALUES, "chunks": (2,), "overwrite": True}
    with dtd.DaskDataset(zarr.create_array(tmp_path, **layout), persist=False) as dataset:
        zarr.create_array(tmp_path, **layout | other)
        with pytest.raises(dtd.DataUnavailableError):
            dataset[:]


def test_an_array_may_grow_while_it_is_read(tmp_path):
    zarr.create_array(tmp_path, data=VALUES, chunks=(2,))
    with dtd.DaskDataset(zarr.open_array(tmp_path), persist=False) as dataset:
        zarr.open_array(tmp_path).append(VALUES)
        assert dataset[:][0].tolist() == VALUES.tolist()


def write_virtual(folder):
    """Two parts, by a relative and by an absolute path, and then rows that have no part."""
    layout = h5py.VirtualLayout((10,), "f8")
    for start, path in ((0, "first.h5"), (4, str(folder / "second.h5"))):
        with h5py.File(folder / path, "w") as file:
            file["x"] = VALUES[start : start + 4]
        layout[start : start + 4] = h5py.VirtualSource(path, "x", (4,))
    with h5py.File(folder / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout, fillvalue=-1)
    return folder / "all.h5"


def open_virtual(path, how):
    if how in ("array", "dask"):
        file = h5py.File(path)
        return file, file["x"] if how == "array" else da.from_array(file["x"], 4, name=False)
    chunks = 4 if how == "xarray" else None
    file = xr.open_dataset(path, engine="h5netcdf", phony_dims="sort", chunks=chunks)
    return file, file["x"]


@pytest.mark.parametrize("persist", [True, False])
@pytest.mark.parametrize("how", ["array", "dask", "xarray", "no chunks"])
@pytest.mark.parametrize("where", ["cluster", "no cluster"])
def test_the_parts_of_a_virtual_dataset(request, tmp_path, where, how, persist):
    if where == "cluster" and how != "dask":  # Dask cannot send an open file
        request.getfixturevalue("client")
    file, source = open_virtual(write_virtual(tmp_path), how)
    with file:
        assert read(source, persist=persist) == [*VALUES, -1, -1]
    (tmp_path / "first.h5").unlink()
    file, source = open_virtual(tmp_path / "all.h5", how)
    with file, pytest.raises(MISSING, match=r"first\.h5"):
        read(source, persist=persist)


def test_only_the_rows_of_a_missing_part_fail(tmp_path):
    file, source = open_virtual(write_virtual(tmp_path), "dask")
    with h5py.File(tmp_path / "second.h5", "w") as part:
        part["renamed"] = VALUES[4:]
    with file, dtd.DaskDataset(source, persist=False) as dataset:
        assert dataset[[3, 9]][0].tolist() == [4, -1]
        with pytest.raises(dtd.DataUnavailableError, match=r"second\.h5"):
            dataset[4]
