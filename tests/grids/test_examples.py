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
    run("examples/weather.py", "--epochs=1")
    months = [xr.load_dataset(path).temperature for path in sorted(tmp_path.glob("*.nc"))]
    weather = xr.concat(months, "time")
    truth = weather[-20:]
    saved = xr.open_zarr(tmp_path / "forecast.zarr", consolidated=False).temperature
    xr.testing.assert_identical(saved.coords.to_dataset(), truth.coords.to_dataset())
    assert (saved.dims, saved.units, saved.time.dt.calendar) == (truth.dims, "K", "360_day")
    error, change = abs(saved.values - truth.values), abs(weather.values[-21:-1] - truth.values)
    assert error.mean() < change.mean() / 2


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
