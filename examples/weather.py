"""Forecast a field from NetCDF files, patch by patch, and save the forecast as Zarr.

The weather is made up: warm and cold air drifts east, and is cooler over high ground. No step
needs the whole of it in memory. With DASK_SCHEDULER_ADDRESS set, this uses that cluster, whose
workers must see the folder. Otherwise it runs on local threads.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
import xarray as xr
from scipy.ndimage import gaussian_filter
from torch import nn

import dask_torch_data as dtd

PAST, HELD_OUT = 2, 20  # days that the model sees, and days that it is not trained on
PATCH, STRIDE = {"lat": 24, "lon": 24}, {"lat": 16, "lon": 16}


def write_files(folder):
    """Write one file for each month of a model's 360-day calendar."""
    rng = np.random.default_rng(0)
    time = xr.date_range("2030-01-01", periods=120, calendar="360_day", use_cftime=True)
    coords = {"time": time, "lat": np.linspace(60, 38, 45), "lon": np.arange(70) / 2}
    height = 8000 * gaussian_filter(rng.normal(size=(45, 70)), 3).clip(0)
    air = 280 + 50 * gaussian_filter(rng.normal(size=(45, 70 + 2 * len(time))), 3)
    drifting = np.stack([np.roll(air, 2 * day, axis=1)[:, -70:] for day in range(len(time))])
    fields = {
        "temperature": (("time", "lat", "lon"), drifting - 0.0065 * height, {"units": "K"}),
        "height": (("lat", "lon"), height, {"units": "m"}),
    }
    weather = xr.Dataset(fields, coords).astype("float32")
    for month in "2030-01", "2030-02", "2030-03", "2030-04":
        weather.sel(time=month).to_netcdf(folder / f"{month}.nc")


def pairs(weather):
    """Return windows of every variable over the past days, and of the next day's temperature."""
    options = {"stride": STRIDE, "edge": "shift"}
    past = dtd.windows(weather, {"time": PAST, **PATCH}, stop={"time": -1}, **options)
    coming = dtd.windows(weather.temperature, {"time": 1, **PATCH}, start={"time": PAST}, **options)
    return past, coming


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.change = nn.Sequential(
            nn.Conv2d(PAST + 1, 8, 5, padding="same", padding_mode="replicate"),
            nn.GELU(),
            nn.Conv2d(8, 1, 1),
        )

    def forward(self, past):
        channels = torch.cat([past["temperature"], past["height"][:, None]], dim=1)
        return past["temperature"][:, -1:] + self.change(channels)


def train(weather, epochs):
    torch.manual_seed(0)
    model = Forecaster()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    with dtd.DaskDataset(*pairs(weather), persist=False) as dataset:
        loader = dtd.DaskDataLoader(dataset, batch_size=16, shuffle="block")
        for _ in range(epochs):
            for past, coming in loader:
                optimizer.zero_grad()
                nn.functional.mse_loss(model(past), coming).backward()
                optimizer.step()
    return model


@torch.no_grad()
def predict(model, weather, store):
    past, coming = pairs(weather)
    dataset = dtd.DaskDataset(past, persist=False, with_index=True)
    with dataset, dtd.Writer(like=dataset, store=store) as writer:
        for batch in dtd.DaskDataLoader(writer.remaining, batch_size=64):
            writer.write(batch["index"], model(batch))
    # Row k of `coming` is the day and the place that row k of `past` predicts.
    forecast = coming.stitch(writer.result, blend="hann")
    return forecast.isel(time=slice(PAST, None)).chunk(time=1)  # Zarr needs equal chunks


def main(folder, epochs):
    write_files(folder)
    weather = xr.open_mfdataset(
        sorted(folder.glob("2030-*.nc")),
        chunks={"time": 10},
        data_vars="minimal",  # or the height would be repeated for each day
        coords="minimal",
        compat="override",
    )
    training, testing = {"time": slice(-HELD_OUT)}, {"time": slice(-HELD_OUT - PAST, None)}
    mean, std = weather[training].mean().compute(), weather[training].std().compute()
    normalised = (weather - mean) / std

    model = train(normalised[training], epochs)
    patches = folder / "patches.zarr"
    shutil.rmtree(patches, ignore_errors=True)  # which another model predicted
    forecast = predict(model, normalised[testing], patches) * std.temperature + mean.temperature
    forecast = forecast.assign_attrs(units="K").to_dataset(name="temperature")
    forecast.to_zarr(folder / "forecast.zarr", mode="w", consolidated=False)

    saved = xr.open_zarr(folder / "forecast.zarr", consolidated=False).temperature
    truth = weather.temperature.sel(time=saved.time)
    yesterday = weather.temperature.shift(time=1)
    print(saved.coords)
    for name, guess in ("the day before", yesterday), ("the model", saved):
        print(f"{name}: mean error {float(abs(guess - truth).mean(skipna=False)):.3f} K")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--output", type=Path, help="keeps the files and forecast.zarr here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        output = (arguments.output or Path(temporary)).resolve()
        output.mkdir(parents=True, exist_ok=True)
        main(output, arguments.epochs)
