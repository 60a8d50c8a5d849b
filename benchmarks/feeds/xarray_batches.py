"""xbatcher over the cluster's array, behind a ``DataLoader`` as it advises."""

import functools
from typing import Any

import numpy as np
import xarray as xr
import xbatcher
from distributed import Client

from benchmarks.feeds.loading import through_loader
from benchmarks.feeds.local import Rows
from benchmarks.timing import Feed, Setting

DIMS = ("time", "y", "x")


def patches(setting: Setting, num_workers: int = 0) -> Feed:
    work: Any = setting.work

    @functools.cache
    def generator() -> tuple[Client, xbatcher.BatchGenerator]:
        """Connect on first use, so that each loader worker has a client of its own."""
        client = Client(setting.address, direct_to_workers=True)
        return client, xbatcher.BatchGenerator(
            xr.DataArray(client.get_dataset("data"), dims=DIMS),
            input_dims=dict(zip(DIMS, work.PATCH, strict=True)),
            input_overlap={"time": work.PATCH[0] - work.STRIDE[0]},
            preload_batch=False,
        )

    dataset = Rows(lambda index: generator()[1][index].to_numpy(), np.arange(work.rows))
    return through_loader(setting, dataset, num_workers=num_workers)
