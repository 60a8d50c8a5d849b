"""This package's ``Writer``, which is given a workload's rows in shuffled order."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import dask.array as da
import numpy as np
import torch
from distributed import Client

from benchmarks.remote import peak_memory, reset_peak_memory
from benchmarks.timing import Feed, Figures, Setting
from dask_torch_data import DaskDataset, Writer


def shuffled(setting: Setting) -> Feed:
    """An epoch lasts from entering the block until the result is whole.

    The checked epoch writes the workload's own values, and delivers the result as Dask reads it.
    Timed epochs write some batches over and over, since making values is the model's work.
    """
    work, client = setting.work, Client(setting.address)
    like = DaskDataset(work.lazy_labels(), client=client)
    indices = torch.randperm(work.rows).split(work.batch)
    batches = [torch.from_numpy(work.features(index.numpy())) for index in indices[:-1][:16]]
    last = torch.from_numpy(work.features(indices[-1].numpy()))  # which may be shorter
    figures: Figures = {}

    def write(values_for: Callable[[torch.Tensor], Any]) -> da.Array:
        with Writer(like=like, client=client) as writer:
            for index in indices:
                writer.write(index, values_for(index))
        return writer.result

    def checked() -> Iterator[Any]:
        before = reset_peak_memory()
        result = write(lambda index: work.features(index.numpy()))
        figures["writer_mb"] = (peak_memory() - before) / 1e6
        chunks = sorted(client.futures_of(result), key=lambda chunk: chunk.key)
        for chunk, rows in zip(chunks, work.blocks(), strict=True):
            yield chunk.result(), np.asarray(rows)

    def timed() -> Iterator[Any]:
        ready = itertools.cycle(batches)
        result = write(lambda index: last if index is indices[-1] else next(ready))
        yield None, range(len(result))

    return Feed(lambda number: timed() if number else checked(), afterwards=lambda _: figures)
