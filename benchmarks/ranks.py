"""What several ranks cost the cluster: bytes on the wire, scheduler messages and tasks."""

import math
import multiprocessing
import os
import time
from collections import Counter
from pathlib import Path
from typing import Any

import dask
import numpy as np
from distributed import Client
from torch.utils.data import DataLoader

from benchmarks import remote
from benchmarks.isolation import loopback_bytes
from benchmarks.timing import Figures, Setting
from benchmarks.workloads import Checker, WrongRows
from dask_torch_data import DaskDataLoader, DaskDataset, DaskDistributedSampler

LATER_EPOCHS, CACHED_EPOCHS = 4, 6


def traffic(setting: Setting, ranks: int) -> Figures:
    """Count while the ranks open the data and read one checked epoch, then over several more."""
    work = setting.work
    dask.config.set({"torch-data.shared-memory": False})  # so that every byte is counted
    fork = multiprocessing.get_context("fork")
    barrier = fork.Barrier(ranks + 1, timeout=300)
    seen = fork.RawArray("b", work.rows)
    for rank in range(ranks):
        fork.Process(target=_rank, args=(setting, ranks, rank, barrier, seen), daemon=True).start()
    with Client(setting.address) as client:
        client.run_on_scheduler(remote.start_counting)

        def phase() -> tuple[Counter[str], int, int]:
            messages, tasks = client.run_on_scheduler(remote.messages_and_tasks)
            moved = loopback_bytes()
            barrier.wait()
            barrier.wait()
            moved = loopback_bytes() - moved
            messages_now, tasks_now = client.run_on_scheduler(remote.messages_and_tasks)
            return Counter(messages_now) - Counter(messages), tasks_now - tasks, moved

        first, _, first_moved = phase()
        later, tasks, later_moved = phase()
        barrier.wait()
    if not np.all(seen):
        raise WrongRows("The ranks together missed rows of the epoch.")
    delivered = (1 + LATER_EPOCHS) * work.rows * work.row_bytes
    return {
        "bytes_moved": (first_moved + later_moved) / delivered,
        "first_messages": first.total(),
        "later_messages": later.total(),
        "later_batches": LATER_EPOCHS * ranks * math.ceil(work.rows / ranks / work.batch),
        "later_tasks": tasks,
        "messages": {"first": first, "later": later},
    }


def _rank(setting: Setting, ranks: int, rank: int, barrier: Any, seen: Any) -> None:
    try:
        checker = Checker(setting.work)
        barrier.wait()
        dataset = DaskDataset("data", "labels", client=setting.address, cache=False)
        sampler = DaskDistributedSampler(dataset, ranks, rank, pad=False)
        loader = DataLoader(dataset, setting.work.batch, sampler=sampler)
        for features, labels in loader:
            checker.check(features, labels)
            np.asarray(seen)[labels.numpy()] = 1
        checker.check_no_repeats()
        barrier.wait()
        barrier.wait()
        for epoch in range(1, 1 + LATER_EPOCHS):
            sampler.set_epoch(epoch)
            if (count := sum(len(labels) for _, labels in loader)) != len(sampler):
                raise WrongRows(f"A rank delivered {count} rows, not {len(sampler)}.")
        barrier.wait()
        barrier.wait()
    except BaseException:
        barrier.abort()
        raise


def with_a_cache(setting: Setting, ranks: int) -> Figures:
    """Count what crosses the link in each epoch, and the copies of the data that the host holds."""
    work, fork = setting.work, multiprocessing.get_context("fork")
    dask.config.set({"torch-data.shared-memory": False})
    barrier = fork.Barrier(ranks + 1, timeout=300)
    children = [
        fork.Process(target=_cached_rank, args=(setting, ranks, rank, barrier), daemon=True)
        for rank in range(ranks)
    ]
    for child in children:
        child.start()
    moved, seconds = [], []
    for _ in range(CACHED_EPOCHS):
        barrier.wait()
        before, began = loopback_bytes(), time.perf_counter()
        barrier.wait()
        # A byte crosses loopback twice: to the proxy that stands for the link, and from it.
        moved.append((loopback_bytes() - before) / 2 / work.rows / work.row_bytes)
        seconds.append(time.perf_counter() - began)
    paths = [path for child in children for path in Path(f"/proc/{child.pid}/fd").iterdir()]
    files = [path.stat() for path in paths if "torch-data-cache" in str(path.resolve())]
    held = 512 * sum({file.st_ino: file.st_blocks for file in files}.values())
    barrier.wait()
    return {
        "moved_first": moved[0],
        "moved_filling": sum(moved[1:-1]),
        "moved_last": moved[-1],
        "first_seconds": seconds[0],
        "last_seconds": seconds[-1],
        "copies": held / work.rows / work.row_bytes,
    }


def _cached_rank(setting: Setting, ranks: int, rank: int, barrier: Any) -> None:
    try:
        os.environ["LOCAL_WORLD_SIZE"] = str(ranks)  # as torchrun does
        dataset = DaskDataset("data", "labels", client=setting.address)
        loader = DaskDataLoader(dataset, setting.work.batch, True, num_replicas=ranks, rank=rank)
        for _ in range(CACHED_EPOCHS):
            checker = Checker(setting.work)
            barrier.wait()
            for batch in loader:
                checker.check(*batch)
            checker.check_no_repeats()
            barrier.wait()
        barrier.wait()
    except BaseException:
        barrier.abort()
        raise
