"""Forecast the sea's temperature at three lead times from NetCDF files, and save that as Zarr.

The data is made up: warm and cold water drifts east, land is NaN, and some days are missing. With
DASK_SCHEDULER_ADDRESS set, this uses that cluster, whose workers must see the folder.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
import xarray as xr
from scipy.ndimage import gaussian_filter
from torch import nn

import dask_torch_data as dtd

PAST, LEADS = ["-1D", "0D"], ["1D", "2D", "4D"]
PATCHES = {"size": {"lat": 24, "lon": 24}, "stride": 16, "edge": "shift"}


def write_files(folder):
    """Write one file for each month of a model's 360-day calendar."""
    rng = np.random.default_rng(0)
    time = xr.date_range("2030-01-01", periods=120, calendar="360_day", use_cftime=True)
    coords = {"time": time, "lat": np.linspace(60, 38, 45), "lon": np.arange(70) / 2}
    water = 285 + 50 * gaussian_filter(rng.normal(size=(45, 70 + len(time))), 3)
    drifting = np.stack([np.roll(water, day, axis=1)[:, -70:] for day in range(len(time))])
    sst = xr.DataArray(drifting.astype("float32"), coords, name="sst", attrs={"units": "K"})
    sst = sst.where((sst.lat < 49) | (sst.lon > 11)).drop_isel(time=[40, 41, 42, 105])
    for month in "2030-01", "2030-02", "2030-03", "2030-04":
        sst.sel(time=month).to_netcdf(folder / f"{month}.nc")


class Forecaster(nn.Module):
    def __init__(self, mean):
        super().__init__()
        self.mean, self.change = mean, nn.Conv2d(len(PAST), len(LEADS), (1, 9), padding="same")

    def forward(self, past):
        return past[:, -1:] + self.change((past - self.mean).nan_to_num())  # land stays NaN


def train(sst, epochs):
    torch.manual_seed(0)
    model = Forecaster(float(sst.mean()))
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
    samples = dtd.forecast(sst, PAST, LEADS, **PATCHES)
    with dtd.DaskDataset(samples, persist=False) as dataset:
        at_sea = dataset.subset(samples.mean(sst[0].notnull()) >= 0.3)
        loader = dtd.DaskDataLoader(at_sea, batch_size=16, shuffle="block")
        for _ in range(epochs):
            for batch in loader:
                optimizer.zero_grad()
                (model(batch["inputs"]) - batch["targets"]).nan_to_num().abs().mean().backward()
                optimizer.step()
    return model


@torch.no_grad()
def predict(model, sst, store):
    samples = dtd.forecast(sst, PAST, LEADS, **PATCHES)
    dataset = dtd.DaskDataset(samples, persist=False, with_index=True)
    with dataset, dtd.Writer(like=dataset, store=store) as writer:
        for batch in dtd.DaskDataLoader(writer.remaining, batch_size=64):
            writer.write(batch["index"], model(batch["inputs"]))
    return samples.stitch(writer.result, blend="hann")


def main(folder, epochs):
    write_files(folder)
    sst = xr.open_mfdataset(sorted(folder.glob("2030-*.nc")), chunks={"time": 10}).sst
    model = train(sst.sel(time=slice("2030-03")), epochs)
    with tempfile.TemporaryDirectory(dir=folder) as patches:
        forecast = predict(model, sst.sel(time="2030-04"), patches)
        forecast.to_zarr(folder / "forecast.zarr", mode="w", consolidated=False)

    saved = xr.open_zarr(folder / "forecast.zarr", consolidated=False).sst
    truth = sst.sel(time=saved.valid_time).assign_coords(time=saved.time)
    for name, guess in ("no change", sst.sel(time=saved.time)), ("the model", saved):
        errors = abs(guess - truth).mean(["time", "lat", "lon"]).values
        print(f"{name}: mean error {errors.round(2)} K after {LEADS}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--output", type=Path, help="keeps the files and forecast.zarr here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        output = (arguments.output or Path(temporary)).resolve()
        output.mkdir(parents=True, exist_ok=True)
        main(output, arguments.epochs)
