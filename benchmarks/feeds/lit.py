"""LitData over its own files on the local disk.

LitData has no shuffle buffer: it shuffles the chunks, and the rows within each. Shuffled across a
whole chunk, rows are read far faster as blocks of tokens than as items. So each is stored as one
block: its label's bytes, and then its features.
"""

import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
from litdata.streaming import Cache

from benchmarks.feeds.loading import worker_options
from benchmarks.stores import stored
from benchmarks.timing import Feed, Setting
from benchmarks.workloads import Dense


def streaming(setting: Setting, chunk_bytes: int, num_workers: int = 0) -> Feed:
    work = setting.work
    path = stored(setting, "litdata", functools.partial(_write, chunk_bytes=chunk_bytes))
    label_width = 8 // np.dtype(work.dtype).itemsize
    rows = TokensLoader(block_size=label_width + math.prod(work.shape))
    dataset = StreamingDataset(path, item_loader=rows, shuffle=True, item_shuffle_window="full")
    loader = StreamingDataLoader(dataset, batch_size=work.batch, **worker_options(num_workers))

    def epoch(number: int) -> Iterator[Any]:
        for batch in loader:
            labels = batch[:, :label_width].view(torch.int64)[:, 0]
            yield batch[:, label_width:].unflatten(1, work.shape), labels

    return Feed(epoch)


def _write(work: Dense, path: Path, chunk_bytes: int) -> None:
    cache = Cache(str(path), chunk_bytes=chunk_bytes, item_loader=TokensLoader())
    step = max(2**22 // work.row_bytes, 1)
    for number, start in enumerate(range(0, work.rows, step)):
        ids = np.arange(start, min(start + step, work.rows))
        rows = np.hstack([ids[:, None].view(work.dtype), work.features(ids).reshape(len(ids), -1)])
        cache[number] = torch.from_numpy(rows.ravel())
    cache.done()
    cache.merge()
