"""Stores that are read on demand: this package's block shuffle, and a plain scan."""

import dataclasses
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import psutil
import zarr
from distributed import Client
from torch.utils.data import DataLoader

from benchmarks import http_store, remote
from benchmarks.feeds.loading import through_loader
from benchmarks.stores import (
    POOL_BYTES,
    WORKER_MEMORY,
    stored,
    write_anndata,
    write_parquet,
    write_zarr,
)
from benchmarks.timing import Feed, Figures, Setting
from dask_torch_data import DaskDataLoader, DaskDataset, DaskDistributedSampler, windows

_SCAN_AHEAD = 8  # chunks


def _store(setting: Setting, kind: str) -> str:
    writers = {"zarr": write_zarr, "parquet": write_parquet, "anndata": write_anndata}
    return stored(setting, kind, writers[kind])


def _arrays(path: str) -> list[da.Array]:
    return [da.from_zarr(path, component=name) for name in ("data", "labels")]


def _block_shuffled(
    setting: Setting, sources: list[Any], stock: bool, client: Any = None, cache: bool = False
) -> Feed:
    dataset = DaskDataset(*sources, client=client, persist=False, cache=cache)
    sampler = DaskDistributedSampler(dataset, shuffle="block", pool_bytes=POOL_BYTES)
    return through_loader(setting, dataset, sampler, DataLoader if stock else DaskDataLoader)


def local(setting: Setting, stock: bool = False) -> Feed:
    return _block_shuffled(setting, _arrays(_store(setting, "zarr")), stock)


def served(setting: Setting, delay: float, stock: bool = False) -> Feed:
    url = http_store.serve(_store(setting, "zarr"), delay)
    return _block_shuffled(setting, _arrays(url), stock)


def sparse(setting: Setting, stock: bool = False) -> Feed:
    from anndata.experimental import read_elem_lazy

    group = zarr.open_group(_store(setting, "anndata"), mode="r")
    matrix = read_elem_lazy(group["X"], chunks=(setting.work.chunk, -1))
    return _block_shuffled(setting, [matrix, group["obs/labels"][:]], stock)


def forecast(setting: Setting, stock: bool = False, cache: bool = False) -> Feed:
    work: Any = setting.work
    field, _ = _arrays(_store(setting, "zarr"))
    inputs, target = (
        windows(field, work.STEPS - 1, stop=-1),
        windows(field, 1, start=work.STEPS - 1),
    )
    feed = _block_shuffled(setting, [inputs, target, np.arange(work.rows)], stock, cache=cache)

    def epoch(number: int) -> Iterator[Any]:
        for x, y, labels in feed.epoch(number):
            yield [*x.unbind(1), *y.unbind(1)], labels

    return Feed(epoch)


def on_cluster(setting: Setting, kind: str, stock: bool = False) -> Feed:
    path = _store(setting, kind)
    client = Client(setting.address)
    pids = set(client.run(os.getpid).values())
    if kind == "zarr":
        sources = _arrays(path)
        client.run(remote.import_zarr)  # so that code is not counted as data
    else:
        frame = dd.read_parquet(path)
        sources = [frame["data"], frame["labels"]]
    memory_before = sum(client.run(remote.reset_peak_memory).values())
    memory: list[int] = []

    def watch() -> None:
        alive = filter(psutil.pid_exists, pids)
        memory.append(sum(psutil.Process(pid).memory_info().rss for pid in alive))

    def health(seconds: float) -> Figures:
        size = sum(file.stat().st_size for file in Path(path).rglob("*") if file.is_file())
        half = len(memory) // 2
        return {
            "store_to_memory": size / (len(pids) * WORKER_MEMORY[kind]),
            "restarts": len(pids - set(client.run(os.getpid).values())),
            "spilled_mb": sum(client.run(remote.spilled_bytes).values()) / 1e6,
            "workers_mb": (sum(client.run(remote.peak_memory).values()) - memory_before) / 1e6,
            "workers_early_mb": max(memory[: half or 1]) / 1e6,
            "workers_late_mb": max(memory[half:]) / 1e6,
        }

    feed = _block_shuffled(setting, sources, stock, client)
    return dataclasses.replace(feed, watch=watch, afterwards=health)


def scan(setting: Setting, kind: str) -> Feed:
    """Bring each chunk to the reader, in order and whole, with the next ones on their way."""
    path = _store(setting, kind)
    client = Client(setting.address, direct_to_workers=True)
    if kind == "zarr":
        data, labels = (array.to_delayed().ravel() for array in _arrays(path))
        chunks = list(map(dask.delayed(lambda *pair: pair), data, labels))
    else:
        chunks = list(map(dask.delayed(remote.as_arrays), dd.read_parquet(path).to_delayed()))
    chunks = dask.optimize(*chunks)

    def epoch(number: int) -> Iterator[Any]:
        with ThreadPoolExecutor(_SCAN_AHEAD) as threads:
            coming: deque[Any] = deque()
            for chunk in chunks:
                coming.append(threads.submit(client.compute(chunk).result))
                if len(coming) == _SCAN_AHEAD:
                    yield coming.popleft().result()
            while coming:
                yield coming.popleft().result()

    return Feed(epoch)
