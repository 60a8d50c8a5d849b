"""Zarr arrays, HDF5 datasets and lazy xarray variables, passed as they were opened."""

import functools
import io

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from distributed import Client

import dask_torch_data as dtd
from dask_torch_data._compat.readers import is_in_memory
from dask_torch_data._sources.inputs import as_data
from tests.support import local_cluster

VALUES = np.arange(600 * 8 * 16, dtype="float32").reshape(600, 8, 16)
ROWS = [599, 0, 311, 0]


@pytest.fixture
def path(tmp_path):
    with h5py.File(tmp_path / "values.h5", "w") as file:
        file["plain"] = VALUES
        file.create_dataset("group/packed", data=VALUES, chunks=(50, 4, 16), compression="gzip")
        file["words"] = np.array([f"né {row}" for row in range(600)], h5py.string_dtype())
    return tmp_path / "values.h5"


@pytest.fixture(params=["zarr", "sharded", "plain", "group/packed", "netcdf"])
def source(request, path, tmp_path):
    if request.param in ("zarr", "sharded"):
        shards = (100, 8, 16) if request.param == "sharded" else None
        layout = {"shape": VALUES.shape, "chunks": (10, 8, 16), "shards": shards}
        array = zarr.create_array(tmp_path / "zarr", dtype=VALUES.dtype, **layout)
        array[:] = VALUES  # with data=, zarr 3.0.8 corrupts the shards
        yield array
    elif request.param == "netcdf":
        xr.DataArray(VALUES).to_netcdf(tmp_path / "values.nc", engine="h5netcdf")
        with xr.open_dataarray(tmp_path / "values.nc", engine="h5netcdf") as variable:
            yield variable
    else:
        with h5py.File(path) as file:
            yield file[request.param]


@pytest.mark.parametrize("persist", [None, False])
def test_rows_are_the_stored_ones(anywhere, source, persist):
    with dtd.DaskDataset(source, persist=persist) as dataset:
        np.testing.assert_array_equal(dataset[ROWS][0], VALUES[ROWS])


def test_windows_of_a_published_recipe(client, source):
    assert dtd.publish("stored", source, persist=False).npartitions > 1
    for given in ("stored", source):
        with dtd.DaskDataset(dtd.windows(given, 3), persist=False) as dataset:
            np.testing.assert_array_equal(dataset[127][0], VALUES[127:130])
    if isinstance(source, xr.DataArray):
        assert not is_in_memory(source) and is_in_memory(source.load())


def test_chunks_are_whole_stored_chunks(path):
    with h5py.File(path) as file:
        assert as_data(file["group/packed"], "x").chunksize == (100, 8, 16)


@pytest.mark.parametrize("options", [{}, {"locking": False}, {"locking": True}, {"swmr": True}])
def test_text_from_a_file_that_is_then_closed(anywhere, path, options):
    with h5py.File(path, **options) as file:
        dataset = dtd.DaskDataset(file["words"], file["plain"], persist=False)
        assert dataset[0][0] == "né 0"
    with dataset:
        assert dataset[599][0] == "né 599"
        np.testing.assert_array_equal(dataset[599][1], VALUES[599])


@pytest.mark.parametrize("cause", ["open for writing", "driver", "no longer at"])
def test_a_file_that_cannot_be_reopened_is_loaded_or_refused(path, cause):
    given = io.BytesIO(path.read_bytes()) if cause == "driver" else path
    with h5py.File(given, "r+" if cause == "open for writing" else "r") as file:
        if cause == "no longer at":
            path.unlink()
        with pytest.raises(ValueError, match=cause):
            dtd.DaskDataset(file["plain"], persist=False)
        np.testing.assert_array_equal(dtd.DaskDataset(file["plain"])[ROWS][0], VALUES[ROWS])


def test_a_closed_file_is_refused(path):
    with h5py.File(path) as file:
        dataset = file["plain"]
    with pytest.raises(ValueError, match="is closed"):
        dtd.DaskDataset(dataset)


def test_a_categorical_gives_its_values(client):
    kinds = pd.Categorical(["b", "a", "b"])
    assert dtd.publish("kinds", kinds).compute().dtype == kinds.dtype
    with dtd.DaskDataset(kinds, "kinds") as dataset:
        assert list(dataset) == [("b", "b"), ("a", "a"), ("b", "b")]


@pytest.mark.parametrize("persist", [True, False])
@pytest.mark.parametrize("layout", [{}, {"zarr_format": 2}, {"shards": (4,)}])
def test_a_big_endian_zarr_array_that_was_just_created(anywhere, tmp_path, layout, persist):
    if "zarr_format" not in layout:
        pytest.importorskip("zarr", "3.1", reason="format 3 takes no big-endian type before 3.1")
    array = zarr.create_array(tmp_path, shape=(8,), dtype=">i4", chunks=(2,), **layout)
    array[:] = np.arange(8)
    for given in (array, zarr.open_array(tmp_path)):
        with dtd.DaskDataset(given, persist=persist) as dataset:
            assert dataset[:][0].tolist() == list(range(8))


@pytest.mark.parametrize("persist", [True, False])
def test_ordinary_hdf5_types(anywhere, tmp_path, persist):
    numbers = np.arange(24).reshape(4, 2, 3)
    with h5py.File(tmp_path / "types.h5", "w") as file:
        file["big"] = numbers.astype(">f4")
        file["record"] = np.array([(row, -row) for row in range(4)], ">i2,<f4")
        file.create_dataset("matrix", (4,), np.dtype((">i4", (2, 3))))[...] = numbers
        file.create_dataset("bytes", data=[b"a", b"caf\xe9"] * 2, dtype=h5py.vlen_dtype(bytes))
        for name, dtype in (("lists", "<i4"), ("big lists", ">i4")):
            lists = file.create_dataset(name, (4,), h5py.vlen_dtype(np.dtype(dtype)))
            for row in range(4):
                lists[row] = np.arange(row + 2, dtype=dtype)
    with (
        h5py.File(tmp_path / "types.h5") as file,
        dtd.DaskDataset(dict(file), persist=persist) as dataset,
    ):
        row = dataset[3]
    assert row["big"].tolist() == row["matrix"].tolist() == numbers[3].tolist()
    assert row["record"].tolist() == (3, -3)
    assert row["bytes"].encode(errors="surrogateescape") == b"caf\xe9"
    assert row["lists"].tolist() == row["big lists"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "dtype", [h5py.ref_dtype, h5py.regionref_dtype, [("size", "i4"), ("to", h5py.ref_dtype)]]
)
def test_references_are_refused_by_name(tmp_path, dtype):
    with h5py.File(tmp_path / "links.h5", "w") as file, pytest.raises(TypeError, match="'/links'"):
        dtd.DaskDataset(file.create_dataset("links", (2,), dtype))


@pytest.mark.parametrize("through_xarray", [False, True])
def test_a_filter_that_the_workers_have_not_imported(tmp_path, through_xarray):
    hdf5plugin = pytest.importorskip("hdf5plugin")
    with h5py.File(path := tmp_path / "packed.h5", "w") as file:
        file.create_dataset("x", data=VALUES, **hdf5plugin.Zstd())
    lazily = functools.partial(xr.open_dataset, engine="h5netcdf", phony_dims="sort")
    with (
        local_cluster(1) as cluster,
        Client(cluster),
        (lazily if through_xarray else h5py.File)(path) as file,
        dtd.DaskDataset(file["x"], persist=False) as dataset,
    ):
        np.testing.assert_array_equal(dataset[ROWS][0], VALUES[ROWS])


@pytest.mark.parametrize("persist", [True, False])
def test_zarr_chunks_of_several_sizes(anywhere, tmp_path, persist):
    pytest.importorskip("zarr", "3.2")
    with zarr.config.set({"array.rectilinear_chunks": True}):
        chunks = [[100, 300, 200], [3, 5], [16]]
        array = zarr.create_array(tmp_path, shape=VALUES.shape, dtype="f4", chunks=chunks)
        array[:] = VALUES
    with dtd.DaskDataset(array, persist=persist) as dataset:
        np.testing.assert_array_equal(dataset[ROWS][0], VALUES[ROWS])
