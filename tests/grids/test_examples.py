"""The examples run on a cluster, and what they save is compared with the files that they read."""

import re

import h5py
import numpy as np
import pytest
import scipy.sparse
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

from tests.support import run_python

pytestmark = pytest.mark.slow


@pytest.fixture
def run(cluster, tmp_path):
    env = {"DASK_SCHEDULER_ADDRESS": cluster.scheduler_address, "OMP_NUM_THREADS": "1"}
    env["DASK_ARRAY__CHUNK_SIZE"] = "600kB"  # so that results have several chunks, as real ones do
    return lambda *args: run_python(*args, "--output", tmp_path, env=env).stdout


def test_weather(run, tmp_path):
    run("examples/weather.py", "--epochs=2")
    sst = xr.concat([xr.load_dataarray(path) for path in sorted(tmp_path.glob("*.nc"))], "time")
    saved = xr.open_zarr(tmp_path / "forecast.zarr", consolidated=False).sst
    assert saved.dims == ("time", "step", "lat", "lon")
    assert (saved.units, saved.time.dt.calendar) == ("K", "360_day")
    days = [day for day in range(2, 27) if 16 - day not in (-1, 0, 1, 2, 4)]  # the 16th is missing
    assert saved.time.dt.day.values.tolist() == days
    assert_array_equal(saved.valid_time.dt.day, np.add.outer(days, [1, 2, 4]))
    truth, now = sst.sel(time=saved.valid_time).values, sst.sel(time=saved.time).values[:, None]
    assert_array_equal(np.isnan(saved), np.isnan(truth))
    error, change = (np.nanmean(abs(one - truth), (0, 2, 3)) for one in (saved.values, now))
    assert (error < change / 2).all()


def test_volume(run, tmp_path):
    run("examples/volume.py", "--steps=80")
    saved = zarr.open_array(tmp_path / "segmentation.zarr")[:]
    with h5py.File(tmp_path / "scans.h5") as file:
        truth = file["test/mask"][:] > 0
    assert saved.shape == truth.shape
    assert (saved & truth).sum() / (saved | truth).sum() > 0.75


def test_single_cell(run, tmp_path):
    printed = run("examples/single_cell.py", "--steps=40")
    assert_allclose(np.array(re.findall(r"(\S+)% of draws", printed), float), [100 / 6] * 6, atol=3)
    assert float(re.search(r"recall (\S+)", printed)[1]) > 0.9

    with h5py.File(tmp_path / "cells.h5ad") as file:
        parts = tuple(file["X"][name][:] for name in ("data", "indices", "indptr"))
        counts = scipy.sparse.csr_array(parts, tuple(file["X"].attrs["shape"])).toarray()
        embedding = file["obsm/X_embedding"][:]
    is_cell, is_gene = (counts > 0).sum(axis=1) >= 30, (counts > 0).sum(axis=0) >= 20
    assert not is_cell.all() and not is_gene.all()
    assert_array_equal(np.isnan(embedding).any(axis=1), ~is_cell)

    # The encoder is linear, so one matrix explains all rows only if each is at its own cell.
    kept = counts[is_cell][:, is_gene].astype(float)
    inputs = np.c_[np.log1p(100 * kept / kept.sum(axis=1, keepdims=True)), np.ones(len(kept))]
    encoder = np.linalg.solve(inputs.T @ inputs, inputs.T @ embedding[is_cell])
    assert_allclose(inputs @ encoder, embedding[is_cell], atol=1e-3)
