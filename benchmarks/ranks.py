"""What several ranks cost the cluster: bytes on the wire, scheduler messages and tasks."""

import math
import multiprocessing
from collections import Counter
from typing import Any

import dask
import numpy as np
from distributed import Client
from torch.utils.data import DataLoader

from benchmarks import remote
from benchmarks.isolation import loopback_bytes
from benchmarks.timing import Figures, Setting
from benchmarks.workloads import Checker, WrongRows
from dask_torch_data import DaskDataset, DaskDistributedSampler

LATER_EPOCHS = 4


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
        dataset = DaskDataset("data", "labels", client=setting.address)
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
