"""Dask alone: one ``compute`` for each batch."""

from collections.abc import Iterator
from typing import Any

import dask
import numpy as np
from distributed import Client

from benchmarks.timing import Feed, Setting


def compute(setting: Setting) -> Feed:
    work = setting.work
    client = Client(setting.address, direct_to_workers=True)
    data, labels = client.get_dataset("data"), client.get_dataset("labels")

    def epoch(number: int) -> Iterator[Any]:
        order = np.random.default_rng(number).permutation(work.rows)
        for start in range(0, work.rows, work.batch):
            ids = order[start : start + work.batch]
            yield dask.compute(data[ids], labels[ids], scheduler=client)

    return Feed(epoch)
