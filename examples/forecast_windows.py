"""Forecasts the next 13 weeks of atmospheric CO2 from the last 52, with sliding windows.

    python examples/forecast_windows.py [--epochs 10]

The weekly Mauna Loa record of 1958 to 2001 is by C. D. Keeling and T. P. Whorf, Scripps Institution
of Oceanography. It is in the public domain and ships in statsmodels. With DASK_SCHEDULER_ADDRESS
set, this uses that cluster.
"""

import argparse
import contextlib
import os

import dask.array as da
import numpy as np
import torch
from distributed import Client, LocalCluster
from statsmodels.datasets import co2
from torch import nn
from torch.utils.data import DataLoader

import dask_torch_data as dtd

PAST, FUTURE, TEST_WEEKS = 52, 13, 400


def relative_to_the_last_week(batch):
    past, future = batch
    return past - past[:, -1:], future - past[:, -1:]


def pairs(series, start, stop):
    """Return the pairs of past and future within some weeks, leaving out those with a gap."""
    gaps = np.isnan(series[start:stop]).compute()
    complete = ~np.lib.stride_tricks.sliding_window_view(gaps, PAST + FUTURE).any(axis=1)
    with dtd.DaskDataset(
        dtd.windows(series, PAST, start=start, stop=stop - FUTURE),
        dtd.windows(series, FUTURE, start=start + PAST, stop=stop),
        batch_transform=relative_to_the_last_week,
    ) as dataset:
        return dataset.subset(complete)


def train(epochs):
    weekly = co2.load_pandas().data["co2"].to_numpy("float32")
    series = da.from_array(weekly, chunks=200).persist()
    split = len(series) - TEST_WEEKS  # by time, so that no window is on both sides
    with pairs(series, 0, split) as training, pairs(series, split, len(series)) as test:
        sampler = dtd.DaskDistributedSampler(training)
        loader = DataLoader(training, batch_size=32, sampler=sampler)
        model = nn.Linear(PAST, FUTURE)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
        for epoch in range(epochs):
            sampler.set_epoch(epoch)
            for past, future in loader:
                loss = nn.functional.mse_loss(model(past), future)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        [(past, future)] = DataLoader(test, batch_size=len(test))
    print(f"repeating the last week: mean error {future.abs().mean():.2f} ppm")
    print(f"model: mean error {(model(past) - future).abs().mean():.2f} ppm")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()
    torch.manual_seed(0)

    with contextlib.ExitStack() as stack:
        cluster = os.environ.get("DASK_SCHEDULER_ADDRESS") or stack.enter_context(
            LocalCluster(n_workers=2, host="127.0.0.1", dashboard_address="127.0.0.1:0")
        )
        stack.enter_context(Client(cluster))
        train(options.epochs)


if __name__ == "__main__":
    main()
