"""Hugging Face ``datasets``: a memory-mapped Arrow file, read a batch at a time.

Its Arrow format, made into tensors here, is much faster than its torch and NumPy formats.
"""

import warnings
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from benchmarks.feeds.loading import worker_options
from benchmarks.stores import stored
from benchmarks.timing import Feed, Setting
from benchmarks.workloads import Dense


def arrow(setting: Setting, num_workers: int = 0) -> Feed:
    work = setting.work
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    dataset = datasets.load_from_disk(stored(setting, "arrow", _write)).with_format("arrow")
    batches = BatchSampler(RandomSampler(dataset), work.batch, drop_last=False)

    def to_tensors(batch: pa.Table) -> tuple[torch.Tensor, torch.Tensor]:
        data = torch.from_numpy(batch["data"].combine_chunks().flatten().to_numpy())
        return data.view(-1, *work.shape), torch.from_numpy(batch["labels"].to_numpy())

    options = worker_options(num_workers)
    loader = DataLoader(dataset, None, sampler=batches, collate_fn=to_tensors, **options)
    return Feed(lambda _: loader)


def _write(work: Dense, path: Path) -> None:
    values = work.in_memory().ravel()
    data = pa.FixedSizeListArray.from_arrays(values, len(values) // work.rows)
    table = pa.table({"data": data, "labels": np.arange(work.rows)})
    datasets.Dataset(table, fingerprint="benchmark").save_to_disk(path)
