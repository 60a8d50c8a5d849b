"""What `publish` advises is followed here, and its lines of Python are run."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
import zarr

import dask_torch_data as dtd
from tests.support.oracle import assert_same

pytestmark = pytest.mark.slow

AWKWARD = """it's "a" {0} [1] \\ overwrite=True, persist=False\n\x1b  é"""
BIG = 2**53 + 1
X = np.arange(6.0).reshape(3, 2)
FRAME = pd.DataFrame({"id": pd.array([BIG, None], "Int64"), "word": ["é", "a,b"]})

TABLES = {
    ".csv": lambda path: FRAME.to_csv(path, index=False),
    ".CSV": lambda path: FRAME.to_csv(
        path, index=False, encoding="utf-8-sig", lineterminator="\r\n"
    ),
    ".csv.gz": lambda path: FRAME.to_csv(path, index=False),
    ".tsv": lambda path: FRAME.to_csv(path, index=False, sep="\t"),
    ".jsonl": lambda path: path.write_text(f'{{"id": {BIG}, "word": "é"}}\n{{"word": "a,b"}}\n'),
    ".feather": FRAME.to_feather,
    ".orc": FRAME.to_orc,
}
ARRAYS = {
    ".npz": lambda path: np.savez(path, x=X),
    ".nc": lambda path: xr.Dataset({"x": (("a", "b"), X)}).to_netcdf(path),
    ".pt": lambda path: torch.save(torch.tensor(X), path),
}


def follow(message, name="x", **variables):
    exec(message[message.index(": import ") + 2 :].replace("VARIABLE", "x"), variables)
    return dtd.DaskDataset(name)


@pytest.mark.parametrize("suffix", TABLES)
def test_the_line_for_a_table(shell, tmp_path, monkeypatch, suffix):
    TABLES[suffix](path := tmp_path / f"{AWKWARD}{suffix}")
    dtd.publish(AWKWARD, X)
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        error = shell.error("publish", AWKWARD, path.name, "--overwrite")
    with follow(error, AWKWARD) as dataset:
        assert len(dataset) == 2
        assert_same(dataset[0], ({"id": np.int64(BIG), "word": "é"},))


@pytest.mark.parametrize("suffix", ARRAYS)
def test_the_line_for_an_array(shell, tmp_path, suffix):
    ARRAYS[suffix](path := tmp_path / f"{AWKWARD}{suffix}")
    with follow(shell.error("publish", "x", path)) as dataset:
        assert_same(dataset[:], (X,))


def test_the_lines_for_urls(shell, tmp_path):
    FRAME.to_parquet(tmp_path / "t.parquet")
    with follow(shell.error("publish", "t", f"file://{tmp_path}/t.parquet"), "t") as dataset:
        assert dataset[0][0]["id"] == BIG
    da.from_array(X).to_zarr(tmp_path / "x.zarr")
    with follow(shell.error("publish", "x", f"file://{tmp_path}/x.zarr/", "--no-persist")) as rows:
        assert_same(rows[:], (X,))
    assert shell.json("describe", "x")["state"] == "on demand"


def test_the_line_for_anything_else(shell, tmp_path):
    (tmp_path / "x.bin").write_bytes(X.tobytes())
    for path in (tmp_path, tmp_path / "x.bin"):
        with follow(shell.error("publish", "x", path, "--overwrite"), data=X) as dataset:
            assert_same(dataset[:], (X,))


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("version", [2, 3])
def test_encoded_zarr_values_come_with_a_warning(shell, tmp_path, version):
    variables = {
        "scale_factor": ([1.5, np.nan], {"dtype": "i2", "scale_factor": 0.25, "_FillValue": -9}),
        "add_offset": ([1.0, 2.0], {"add_offset": 273.0}),
        "_FillValue": ([1.0, np.nan], {"_FillValue": -9.0}),
        "units": (np.array(["2020-01-01", "2020-01-03"], "M8[ns]"), {}),
        "dtype": (np.array([1, 2], "m8[s]"), {}),
        "plain": ([1.0, np.nan], {}),
        "whole": ([0, 1], {}),
    }
    group = xr.Dataset({name: ("time", values) for name, (values, _) in variables.items()})
    encoding = {name: how for name, (_, how) in variables.items()}
    group.to_zarr(tmp_path / "made", encoding=encoding, zarr_format=version)
    path = (tmp_path / "made").rename(tmp_path / "it's *:: persist=False")
    for name, (values, _) in variables.items():
        warning = shell("publish", name, path / name).stderr
        if name in ("plain", "whole"):
            assert warning == ""
            continue
        assert f"{name!r}: " in warning
        with dtd.DaskDataset(name) as dataset:
            assert_same(dataset[:], (zarr.open_array(path / name)[:],))
        with follow(warning, name) as dataset:
            assert_same(dataset[:], (np.array(values),))


def test_a_packed_array_that_xarray_cannot_open(shell, tmp_path):
    zarr.create_array(tmp_path / "x", data=X, attributes={"scale_factor": 2})
    warning = shell("publish", "x", tmp_path / "x").stderr
    assert "{'scale_factor': 2}" in warning and "batch_transform" in warning


def test_an_array_of_a_group(shell, tmp_path):
    zarr.open_group(tmp_path).create_array("train/images", data=X)
    assert "['train/images']" in shell.error("publish", "x", tmp_path)
    shell("publish", "x", tmp_path / "train/images")
    assert_same(dtd.named_array("x").compute(), X)


def test_keywords_in_names_and_paths_are_not_made_options(shell, tmp_path):
    assert repr(AWKWARD) in shell.error("publish", "x", AWKWARD)
    assert repr(AWKWARD) in shell.error("describe", AWKWARD)
