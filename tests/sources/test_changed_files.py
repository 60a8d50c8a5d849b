"""A dataset reads its files as they are when it opens, and shares them while they are the same."""

import os

import dask
import dask.array as da
import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import dask_torch_data as dtd
from dask_torch_data._graph import stamps
from dask_torch_data._graph.recipe import Recipe
from dask_torch_data._samplers.options import describe
from tests.cache.conftest import filled
from tests.support import run_python

VALUES = np.arange(1.0, 9.0)


def write(folder, values):
    """Write the values in every format. The Zarr array keeps its metadata file."""
    if not (folder / "zarr").exists():
        layout = {"shape": (8,), "chunks": (2,), "dtype": "f8", "dimension_names": ["n"]}
        zarr.open_group(folder / "zarr").create_array("x", **layout)
        virtual = h5py.VirtualLayout((8,), "f8")
        virtual[:] = h5py.VirtualSource("x.h5", "x", (8,))
        with h5py.File(folder / "virtual.h5", "w") as file:
            file.create_virtual_dataset("x", virtual)
    zarr.open_array(folder / "zarr/x")[:] = values
    pd.DataFrame({"x": values}).to_parquet(folder / "x.parquet")
    pd.DataFrame({"x": values}).to_csv(folder / "x.csv")
    np.save(folder / "x.npy", values)
    xr.Dataset({"x": ("n", values)}).to_netcdf(folder / "new.nc", engine="h5netcdf")
    os.replace(folder / "new.nc", folder / "x.nc")
    with h5py.File(folder / "new.h5", "w") as file:
        file["x"] = values
    os.replace(folder / "new.h5", folder / "x.h5")


def load(path):
    return da.from_delayed(dask.delayed(np.load, pure=True)(path), (8,), "f8")


OPEN = {
    "zarr": lambda at: zarr.open_array(at / "zarr/x"),
    "from_zarr": lambda at: da.from_zarr(at / "zarr/x") * 1,
    "open_zarr": lambda at: xr.open_zarr(at / "zarr", consolidated=False)["x"],
    "zarr, no chunks": lambda at: xr.open_zarr(at / "zarr", consolidated=False, chunks=None)["x"],
    "netcdf": lambda at: xr.open_dataset(at / "x.nc", engine="h5netcdf", chunks=2)["x"],
    "netcdf, no chunks": lambda at: xr.open_dataset(at / "x.nc", engine="h5netcdf")["x"],
    "hdf5": lambda at: h5py.File(at / "x.h5")["x"],
    "virtual": lambda at: h5py.File(at / "virtual.h5")["x"],
    "virtual, xarray": lambda at: xr.open_dataset(
        at / "virtual.h5", engine="h5netcdf", phony_dims="sort", chunks=2
    )["x"],
    "parquet": lambda at: dd.read_parquet(at / "x.parquet")["x"],
    "csv": lambda at: dd.read_csv(at / "x.csv")["x"],
    "path": lambda at: load(at / "x.npy"),
}


def rows(dataset):
    return dataset[:][0].tolist()


@pytest.mark.parametrize("persist", [True, False])
@pytest.mark.parametrize("how", OPEN)
def test_files_are_rewritten_while_an_older_dataset_is_open(client, tmp_path, how, persist):
    write(tmp_path, VALUES)
    with dtd.DaskDataset(OPEN[how](tmp_path), persist=persist) as old:
        assert rows(old) == VALUES.tolist()
        write(tmp_path, VALUES[::-1])
        with dtd.DaskDataset(OPEN[how](tmp_path), persist=persist) as new:
            assert rows(new) == VALUES[::-1].tolist()
        assert not persist or rows(old) == VALUES.tolist()


@pytest.mark.parametrize("how", ["from_zarr", "netcdf", "parquet", "csv", "path"])
@pytest.mark.parametrize("by_name", [False, True])
def test_one_collection_is_opened_again(client, tmp_path, how, by_name):
    write(tmp_path, VALUES)
    source = (lazy := OPEN[how](tmp_path)) - lazy.mean()
    if by_name:
        dtd.publish("x", source, persist=False)
    with dtd.DaskDataset("x" if by_name else source):
        write(tmp_path, VALUES[::-1] + 1)
        with dtd.DaskDataset("x" if by_name else source) as new:
            assert rows(new) == (VALUES[::-1] - VALUES.mean()).tolist()


def test_a_variable_whose_older_file_the_workers_have_open(client, tmp_path):
    write(tmp_path, VALUES)
    source = OPEN["netcdf, no chunks"](tmp_path)

    def keep_open(dask_worker):
        dask_worker.kept = source, source[0].item()

    client.run(keep_open)
    write(tmp_path, -VALUES)
    with dtd.DaskDataset(source, persist=False) as new:
        assert rows(new) == (-VALUES).tolist()
    client.run(lambda dask_worker: delattr(dask_worker, "kept"))


def test_a_filtered_variable_whose_older_file_the_workers_have_open(client, tmp_path):
    def write_filtered(values):
        with h5py.File(tmp_path / "new.h5", "w") as file:
            file.create_dataset("x", data=values, compression="lzf")  # which HDF5 itself lacks
        os.replace(tmp_path / "new.h5", tmp_path / "x.h5")

    write_filtered(VALUES)
    source = xr.open_dataset(tmp_path / "x.h5", engine="h5netcdf", phony_dims="sort")["x"]

    def keep_open(dask_worker):
        dask_worker.kept = source, source[0].item()

    client.run(keep_open)
    write_filtered(-VALUES)
    with dtd.DaskDataset(source, persist=False) as new:
        assert rows(new) == (-VALUES).tolist()
    client.run(lambda dask_worker: delattr(dask_worker, "kept"))


def test_a_variable_is_published_again_after_its_file_was_replaced(client, tmp_path):
    write(tmp_path, VALUES)
    source = OPEN["netcdf"](tmp_path)
    dtd.publish("x", source)
    write(tmp_path, -VALUES)
    assert dtd.publish("x", source, overwrite=True).compute().tolist() == (-VALUES).tolist()


def test_an_older_file_that_is_still_open_is_not_cached_as_the_new_one(tmp_path):
    write(tmp_path, VALUES)
    older = OPEN["netcdf, no chunks"](tmp_path)
    write(tmp_path, -VALUES)
    with dtd.DaskDataset(older, persist=False, cache=True) as first:
        filled(first)
        source = OPEN["netcdf, no chunks"](tmp_path)
        with dtd.DaskDataset(source, persist=False, cache=True) as second:
            assert rows(second) == (-VALUES).tolist()


@pytest.mark.parametrize("method", ["tasks", "p2p"])
def test_a_shuffle_of_rewritten_files(client, tmp_path, method):
    def opened():
        values = OPEN["from_zarr"](tmp_path).to_dask_dataframe(columns="x").to_frame()
        return dtd.DaskDataset(values.shuffle("x", shuffle_method=method)["x"])

    write(tmp_path, VALUES)
    with opened():
        write(tmp_path, -VALUES)
        with opened() as new:
            assert sorted(rows(new)) == sorted(-VALUES)


OPEN_ALL = """
import pathlib
import dask_torch_data as dtd
from dask_torch_data._samplers.options import describe
from tests.sources.test_changed_files import OPEN
keys = []
for how in OPEN.values():
    with dtd.DaskDataset(how(pathlib.Path({folder!r})), persist=False, client={address!r}) as one:
        keys.append(one._reader.rows.on_demand.keys)
"""


def test_processes_that_open_the_same_files_have_the_same_chunks(client, tmp_path):
    write(tmp_path, VALUES)
    code = OPEN_ALL.format(folder=str(tmp_path), address=client.scheduler.address)
    exec(code, here := {})
    there = eval(run_python("-c", f"{code}print(keys)").stdout)
    assert dict(zip(OPEN, there, strict=True)) == dict(zip(OPEN, here["keys"], strict=True))


def keys(*collections):
    return stamps.stamped(Recipe.of(collections)).outputs


def test_a_source_keeps_its_keys_beside_any_other(tmp_path):
    write(tmp_path, VALUES)
    stored, plain = OPEN["from_zarr"](tmp_path), da.arange(8)
    assert keys(stored, OPEN["path"](tmp_path), plain)[::2] == keys(stored) + keys(plain)
    assert keys(plain) == Recipe.of([plain]).outputs


def test_a_store_on_a_server_is_listed():
    array = zarr.create_array("memory://listed", data=VALUES, chunks=(2,))
    before = keys(lazy := da.from_zarr(array))
    assert keys(lazy) == before
    array[7] = 0
    assert keys(lazy) != before


def test_a_store_too_large_to_list_is_read_anew_at_each_opening(tmp_path, monkeypatch):
    monkeypatch.setattr(stamps, "_MOST_LISTED", 3)
    lazy = da.from_zarr(zarr.create_array(tmp_path, data=VALUES, chunks=(2,)))
    openings = [keys(lazy), keys(lazy)]
    monkeypatch.setattr(stamps, "_openings", type(stamps._openings)())  # as in another rank
    assert openings[0] != openings[1] and [keys(lazy), keys(lazy)] == openings


def test_ranks_with_copies_of_other_dates_agree(client, tmp_path):
    write(tmp_path, VALUES)
    with dtd.DaskDataset(OPEN["zarr"](tmp_path), persist=False) as first:
        write(tmp_path, VALUES)
        with dtd.DaskDataset(OPEN["zarr"](tmp_path), persist=False) as second:
            assert describe(first) == describe(second)
