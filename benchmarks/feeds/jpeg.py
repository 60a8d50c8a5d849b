"""JPEGs that are decoded on each read: by this package's workers, and by the stock loader."""

import os
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import dask
import numpy as np
import torch

from benchmarks.feeds.loading import through_loader
from benchmarks.feeds.local import Rows
from benchmarks.photos import photo_files, random_crop
from benchmarks.timing import Feed, Figures, Setting
from benchmarks.workloads import WrongRows
from dask_torch_data import DaskDataLoader, DaskDataset, map_rows, read_files


def from_files(setting: Setting, num_workers: int = 0) -> Feed:
    torch.set_num_threads(1)  # as in a loader worker; waiting threads would count as decoding
    paths = list(map(Path, photo_files(setting)))

    def load(index: int) -> Any:
        return random_crop(paths[index].read_bytes(), np.random.default_rng())

    return through_loader(setting, Rows(load, np.arange(len(paths))), num_workers=num_workers)


def mapped(setting: Setting, shared: bool = True) -> Feed:
    dask.config.set({"torch-data.shared-memory": shared})
    loader = _loader(setting, random_crop)
    return Feed(lambda _: loader)


def sleeping(setting: Setting, seconds: float) -> Feed:
    """The function returns a checksum of each file, which every epoch checks."""
    checksums = np.array([zlib.crc32(Path(path).read_bytes()) for path in photo_files(setting)])
    pids = np.zeros(len(checksums), np.int64)

    def function(content: bytes) -> tuple[int, int]:
        time.sleep(seconds)
        return zlib.crc32(content), os.getpid()

    loader = _loader(setting, function)

    def epoch(number: int) -> Iterator[Any]:
        for (found, pid), labels in loader:
            if not np.array_equal(found, checksums[labels]):
                raise WrongRows(f"A batch's files are not those of its labels, {labels}.")
            pids[labels] = pid
            yield None, labels

    def balance(seconds: float) -> Figures:
        rows = np.unique(pids, return_counts=True)[1]
        return {"busiest": float(rows.max() / rows.mean())}

    return Feed(epoch, has_values=False, afterwards=balance)


def _loader(setting: Setting, function: Callable[..., Any]) -> DaskDataLoader:
    files = read_files(Path(photo_files(setting)[0]).with_name("*.jpg"))
    dataset = DaskDataset(map_rows(files["content"], function), "labels", client=setting.address)
    return DaskDataLoader(dataset, setting.work.batch, shuffle=True)
