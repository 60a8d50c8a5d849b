"""``forecast`` beside the ``windows`` that it replaces: ``python -m benchmarks.forecast``.

Both read the same rows of published data through a ``DaskDataLoader``, in turns, and a sample of
their values is compared. Then each reads a year of 0.25-degree fields on demand, with no cluster
and the default pool.
"""

import tempfile
import time
import warnings
from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client

import dask_torch_data as dtd
from benchmarks.cluster import Cluster, running
from benchmarks.tables import Findings, judged, program

SECONDS, LEAST_ROUNDS = 5, 10  # for each case
LEAST_RATIO, MOST_LOADS = 0.9, 1.3


def field(shape, chunk):
    values = da.random.default_rng(0).random(shape, "float32", chunks=(chunk, *shape[1:]))
    times = pd.date_range("1900", periods=shape[0], freq="h")
    return xr.DataArray(values, {"time": times}, ["time", "lat", "lon"][: len(shape)])


def cases(scale):
    """Yield a title, the data, the numbers of inputs and targets, a patch, and the batch size."""

    def scaled(shape, chunk):
        return field((max(round(shape[0] * scale), chunk), *shape[1:]), chunk)

    yield "sensors, 24 steps and 1", scaled((200_000, 8), 20_000), 24, 1, {}, 256
    yield "sensors, 168 steps and 24", scaled((30_000, 8), 3000), 168, 24, {}, 256
    yield "patches, 2 steps and 3", scaled((200, 256, 256), 10), 2, 3, {"lat": 64, "lon": 64}, 32
    table = field((100_000, 2), 100_000).to_pandas().rename(columns=str)
    yield "a table, 28 steps and 7", dd.from_pandas(table, 10), 28, 7, {}, 256


def contenders(past, coming, patch):
    def windows(steps, **part):
        if not patch:
            return dtd.windows("data", steps, **part)
        return dtd.windows("data", {"time": steps, **patch}, stride=patch, **part)

    options = {"size": patch, "stride": patch} if patch else {}
    made = dtd.forecast("data", range(1 - past, 1), range(1, coming + 1), **options)
    pair = {"inputs": windows(past, stop=-coming), "targets": windows(coming, start=past)}
    return dtd.DaskDataset(made), dtd.DaskDataset(pair)


def seconds_for_an_epoch(loader):
    began = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - began


def speed(seconds, title, data, past, coming, patch, batch_size):
    dtd.publish("data", data, overwrite=True)
    ours, pair = contenders(past, coming, patch)
    with ours, pair:
        np.testing.assert_equal(ours[::97], pair[::97])
        loaders = [dtd.DaskDataLoader(one, batch_size, shuffle=True) for one in (ours, pair)]
        rounds, end = [], time.monotonic() + seconds
        while len(rounds) <= LEAST_ROUNDS or time.monotonic() < end:
            way = (-1) ** len(rounds)  # each goes first in every other round
            rounds.append(list(map(seconds_for_an_epoch, loaders[::way]))[::way])
        del rounds[0]
        rates = len(ours) / np.median(rounds, axis=0)
    return {
        "data": title,
        "`forecast`, rows/s": rates[0],
        "two `windows`, rows/s": rates[1],
        "ratio": [theirs / own for own, theirs in rounds],
    }


def loads(make, scale):
    """Return how often an epoch loads each step of the fields."""
    values = da.ones((max(round(1460 * scale), 64), 721, 1440), chunks=(1, -1, -1), dtype="float32")
    times = pd.date_range("2030", periods=len(values), freq="6h")
    source = xr.DataArray(values, {"time": times}, ["time", "lat", "lon"])
    with dtd.DaskDataset(*make(source), persist=False) as dataset, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        seconds_for_an_epoch(dtd.DaskDataLoader(dataset, 2, shuffle="block"))
        return dataset.stats().chunk_loads / len(values)


def with_forecast(source):
    return [dtd.forecast(source, ["-6h", "0h"], ["6h", "1D", "5D"])]


def with_windows(source):
    yield dtd.windows(source, 2, stop=-20)
    for lead in 1, 4, 20:
        yield dtd.windows(source, 1, start=1 + lead, stop=len(source) - 20 + lead)


def run(scale):
    with (
        tempfile.TemporaryDirectory() as scratch,
        running(Cluster(memory_limit=2 << 30), None, Path(scratch)) as address,
        Client(address),
    ):
        speeds = [speed(SECONDS * scale, *case) for case in cases(scale)]
    each = {"`forecast`": loads(with_forecast, scale), "four `windows`": loads(with_windows, scale)}
    return Findings(
        tables=[speeds, [{"source": name, "loads of each chunk": each[name]} for name in each]],
        targets=[
            *(
                judged(f"{row['data']}: forecast ÷ windows", row["ratio"], "at least", LEAST_RATIO)
                for row in speeds
            ),
            judged("forecast: loads of each chunk", each["`forecast`"], "at most", MOST_LOADS),
        ],
    )


if __name__ == "__main__":
    program(run, __doc__)
