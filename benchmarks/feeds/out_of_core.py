"""A store larger than the cluster's memory: this package's block shuffle, and a plain scan."""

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
import psutil
from distributed import Client

from benchmarks import remote
from benchmarks.feeds.loading import through_loader
from benchmarks.stores import POOL_BYTES, WORKER_MEMORY, stored, write_parquet, write_zarr
from benchmarks.timing import Feed, Figures, Setting
from dask_torch_data import DaskDataset, DaskDistributedSampler

_SCAN_AHEAD = 8  # chunks


def _store(setting: Setting, kind: str) -> str:
    return stored(setting, kind, {"zarr": write_zarr, "parquet": write_parquet}[kind])


def _arrays(path: str) -> list[da.Array]:
    return [da.from_zarr(path, component=name) for name in ("data", "labels")]


def block_shuffle(setting: Setting, kind: str) -> Feed:
    path = _store(setting, kind)
    client = Client(setting.address)
    pids = set(client.run(os.getpid).values())
    if kind == "zarr":
        sources = _arrays(path)
    else:
        frame = dd.read_parquet(path)
        sources = [frame["data"], frame["labels"]]
    dataset = DaskDataset(*sources, client=client, persist=False)
    sampler = DaskDistributedSampler(dataset, shuffle="block", pool_bytes=POOL_BYTES)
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
            "workers_early_mb": max(memory[: half or 1]) / 1e6,
            "workers_late_mb": max(memory[half:]) / 1e6,
        }

    feed = through_loader(setting, dataset, sampler)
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
