"""Forecasts atmospheric CO2 4, 13 and 26 weeks ahead from the last 52, in a record with gaps.

    python examples/forecast_windows.py [--epochs 10]

The weekly Mauna Loa record of 1958 to 2001 is by C. D. Keeling and T. P. Whorf, Scripps Institution
of Oceanography. It is in the public domain and ships in statsmodels. With DASK_SCHEDULER_ADDRESS
set, this uses that cluster.
"""

import argparse

import dask.dataframe as dd
import torch
from statsmodels.datasets import co2
from torch import nn

import dask_torch_data as dtd

PAST, LEADS = range(-51, 1), [4, 13, 26]


def relative_to_the_last_week(batch):
    past, future = batch["inputs"], batch["targets"]
    return past - past[:, -1:], future - past[:, -1:]


def samples(weeks):
    source = dtd.forecast(dd.from_pandas(weeks, chunksize=200), PAST, LEADS)
    return dtd.DaskDataset(source, batch_transform=relative_to_the_last_week)


def main(epochs):
    torch.manual_seed(0)
    weeks = co2.load_pandas().data["co2"].dropna().astype("float32").rename_axis("time")
    model = nn.Linear(len(PAST), len(LEADS))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    with samples(weeks[:"1993"]) as training, samples(weeks["1994":]) as test:
        loader = dtd.DaskDataLoader(training, batch_size=32, shuffle=True)
        for _ in range(epochs):
            for past, future in loader:
                optimizer.zero_grad()
                nn.functional.mse_loss(model(past), future).backward()
                optimizer.step()
        [(past, future)] = dtd.DaskDataLoader(test, batch_size=len(test))
    print(f"repeating the last week: mean error {future.abs().mean():.2f} ppm")
    print(f"model: mean error {(model(past) - future).abs().mean():.2f} ppm")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=10)
    main(parser.parse_args().epochs)
