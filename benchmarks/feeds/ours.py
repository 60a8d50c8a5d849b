"""This package, on data that the cluster holds in memory."""

import copy
import dataclasses
import itertools
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import dask
import numpy as np
import torch
from distributed import Client, LocalCluster
from torch.utils import data

from benchmarks.cluster import publish
from benchmarks.feeds.loading import through_loader, with_a_full_cache
from benchmarks.timing import Feed, Figures, Setting, run_epoch
from benchmarks.workloads import Weather
from dask_torch_data import (
    DaskDataLoader,
    DaskDataset,
    DaskDistributedSampler,
    PrefetchSampler,
    concat,
    named_array,
    windows,
)


def _open(setting: Setting, client: Any = None, shared: bool = True, **options: Any) -> Any:
    """Without ``shared``, read as from workers on other hosts, with no shared memory or cache."""
    dask.config.set({"torch-data.shared-memory": shared})
    options.setdefault("cache", "auto" if shared else False)
    work = setting.work
    source = windows("data", work.PATCH, stride=work.STRIDE) if type(work) is Weather else "data"
    dataset: Any = DaskDataset(source, "labels", client=client or setting.address, **options)
    dataset.is_cached = bool(options["cache"])
    return dataset


def _shuffled(setting: Setting, dataset: Any, **options: Any) -> Feed:
    return through_loader(setting, dataset, DaskDistributedSampler(dataset), **options)


def _dask_loader(setting: Setting, dataset: Any, **options: Any) -> Feed:
    loader = DaskDataLoader(dataset, setting.work.batch, shuffle=True, **options)
    return with_a_full_cache(Feed(lambda _: loader, rows=len(dataset)), dataset, setting)


def _split(dataset: DaskDataset) -> data.Subset:
    return data.random_split(dataset, [0.9, 0.1], torch.Generator().manual_seed(0))[0]


def direct(setting: Setting, num_workers: int = 0, **options: Any) -> Feed:
    return _shuffled(setting, _open(setting, **options), num_workers=num_workers)


def dask_loader(setting: Setting, split: bool = False, **options: Any) -> Feed:
    dataset = _open(setting, **options)
    return _dask_loader(setting, _split(dataset) if split else dataset)


def first_epochs(setting: Setting) -> Feed:
    """Every epoch is the first of a new dataset. Its connections are open already."""
    dataset = _open(setting)
    return Feed(lambda n: DaskDataLoader(copy.copy(dataset), setting.work.batch, True, seed=n))


def members(setting: Setting, count: int, cache: Any = "auto") -> Feed:
    """Read the same rows from a concatenation, whose members each have chunks of their own."""
    client, work = Client(setting.address), setting.work
    sizes = tuple(map(len, np.array_split(range(work.rows), count)))
    whole = [named_array(name).rechunk({0: sizes}).persist() for name in ("data", "labels")]
    parts = [[array.blocks[number] for array in whole] for number in range(count)]
    dataset: Any = concat([DaskDataset(*own, client=client, cache=cache) for own in parts])
    dataset.is_cached = bool(cache)
    return _dask_loader(setting, dataset)


def filling(setting: Setting, step_seconds: float) -> Feed:
    """Sleep after each batch. Every epoch is that of a new dataset, which fills a new cache."""
    figures: Figures = {"in_loader": [], "step_ms": [], "from_cache": []}

    def epoch(number: int) -> Iterator[Any]:
        with _open(setting, cache=True) as dataset:
            loader = DaskDataLoader(dataset, setting.work.batch, shuffle=True, seed=number)
            if not number:
                yield from loader
                return
            yield from _stepping(loader, step_seconds, figures)
            share = dataset.stats().bytes_from_cache / len(dataset) / setting.work.row_bytes
            figures["from_cache"].append(100 * share)

    return Feed(epoch, afterwards=lambda _: figures)


def _stepping(batches: Any, step_seconds: float, figures: Figures) -> Iterator[Any]:
    start, steps = time.perf_counter(), []
    for batch in batches:
        before = time.perf_counter()
        yield batch
        time.sleep(step_seconds)
        steps.append(time.perf_counter() - before)
    figures["in_loader"].append(100 * (1 - sum(steps) / (time.perf_counter() - start)))
    figures["step_ms"].append(1e3 * sum(steps) / len(steps))


def padded(setting: Setting, stock: bool = False) -> Feed:
    return (_shuffled if stock else _dask_loader)(setting, _open(setting, padding=0))


def in_order(setting: Setting, sampler: bool, shared: bool = True) -> Feed:
    dataset = _open(setting, shared=shared)
    if sampler:
        return through_loader(setting, dataset, DaskDistributedSampler(dataset, shuffle=False))
    loader = data.DataLoader(dataset, setting.work.batch)
    return Feed(lambda _: loader)


def with_transform(setting: Setting, step_seconds: float, shared: bool = True) -> Feed:
    """Sleep after each batch, while a transform spends half as long in NumPy."""
    angles = np.linspace(0, 1, round(step_seconds * 4e6))  # a small part of the transform's time

    def transform(batch: Any) -> Any:
        end = time.thread_time() + step_seconds / 2
        while time.thread_time() < end:
            np.sin(angles)
        return batch

    feed = _dask_loader(
        setting, _open(setting, shared=shared, cache=False, batch_transform=transform), threads=2
    )
    figures: Figures = {"in_loader": [], "step_ms": []}

    def epoch(number: int) -> Any:
        batches = feed.epoch(number)
        return _stepping(batches, step_seconds, figures) if number else batches

    return Feed(epoch, afterwards=lambda _: figures)


def relayed(setting: Setting) -> Feed:
    return _shuffled(
        setting, _open(setting, Client(setting.address, direct_to_workers=False), cache=False)
    )


def beside_local_cluster(setting: Setting) -> Feed:
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    client = Client(LocalCluster(n_workers=2, threads_per_worker=1, **addresses))
    publish(setting.work, client)
    return _shuffled(setting, _open(setting, client))


def subset(setting: Setting, own: bool = False) -> Feed:
    dataset = _open(setting)
    part = _split(dataset)
    return _shuffled(setting, dataset.subset(part.indices) if own else part)


def prefetched(setting: Setting, around: str) -> Feed:
    """Read through a ``PrefetchSampler``, and time the sampler inside it alone too."""
    rows, batch = setting.work.rows, setting.work.batch
    dataset = _open(setting)
    make: Any = {
        "random": lambda: data.RandomSampler(dataset),
        "weighted": lambda: data.WeightedRandomSampler(torch.rand(rows) + 0.5, rows),
        "subset": lambda: data.SubsetRandomSampler(range(rows)),
        "batch": lambda: data.BatchSampler(data.RandomSampler(dataset), batch, drop_last=False),
        "endless": lambda: _endless(rows),
    }[around]
    sampler = PrefetchSampler(make(), dataset)
    if around == "batch":
        loader = data.DataLoader(dataset, batch_sampler=sampler)
    else:
        loader = data.DataLoader(dataset, batch, sampler=sampler)

    def own_cost(seconds: float) -> Figures:
        alone = min(_seconds_to_draw(make(), rows) for _ in range(2))
        return {"net_rows_per_second": rows / (seconds - alone) if seconds > alone else None}

    if around != "endless":
        return Feed(lambda _: loader, may_repeat=around == "weighted", afterwards=own_cost)
    stream, rows = iter(loader), rows // batch * batch
    return Feed(lambda _: itertools.islice(stream, rows // batch), rows, afterwards=own_cost)


def _endless(rows: int) -> Iterator[int]:
    while True:
        yield from torch.randperm(rows).tolist()


def _seconds_to_draw(sampler: Any, count: int) -> float:
    start = time.perf_counter()
    deque(itertools.islice(sampler, count), maxlen=0)
    return time.perf_counter() - start


def with_training_step(setting: Setting, shared: bool = True) -> Feed:
    """After the timed epochs, run more with a step that takes as long as a batch took to load.

    The step sleeps, as a process does while its accelerator works.
    """
    work = setting.work
    dataset = _open(setting, shared=shared, cache=False)
    feed = _shuffled(setting, dataset)

    def paced(seconds: float) -> Figures:
        step_seconds = seconds / work.rows * work.batch
        stepping = 0.0

        def step(features: Any, labels: Any) -> None:
            nonlocal stepping
            start = time.perf_counter()
            time.sleep(step_seconds)
            stepping += time.perf_counter() - start

        in_loader, blocked, steps = [], [], []
        for number in range(1000, 1001 + setting.repeats):
            stepping, waited = 0.0, dataset.stats().wait_seconds
            epoch = run_epoch(feed, number, work.rows, setting.cap, step)
            in_loader.append(100 * (1 - stepping / epoch.seconds))
            blocked.append(100 * (dataset.stats().wait_seconds - waited) / epoch.seconds)
            steps.append(1e3 * stepping / work.rows * work.batch)
        # The first of these epochs did not follow one at this pace.
        return {"step_ms": steps[1:], "in_loader": in_loader[1:], "blocked": blocked[1:]}

    return dataclasses.replace(feed, afterwards=paced)
