"""What several ranks cost the cluster: bytes on the wire, scheduler messages and tasks."""

import math
import multiprocessing
from collections import Counter
from typing import Any

import numpy as np
from distributed import Client
from torch.utils.data import DataLoader

from benchmarks.isolation import loopback_bytes
from benchmarks.timing import Figures, Setting
from benchmarks.workloads import Checker, WrongRows
from dask_torch_data import DaskDataset, DaskDistributedSampler

LATER_EPOCHS = 4
# Dask's own, which follow the clock, and the message that reads the counts.
_UNCOUNTED = {"heartbeat_worker", "heartbeat-client", "keep-alive", "run_function"}


def traffic(setting: Setting, ranks: int) -> Figures:
    """Count while the ranks open the data and read one checked epoch, then over several more."""
    work = setting.work
    fork = multiprocessing.get_context("fork")
    barrier = fork.Barrier(ranks + 1, timeout=300)
    seen = fork.RawArray("b", work.rows)
    for rank in range(ranks):
        fork.Process(target=_rank, args=(setting, ranks, rank, barrier, seen), daemon=True).start()
    with Client(setting.address) as client:
        client.run_on_scheduler(_start_counting)

        def phase() -> tuple[Counter[str], int, int]:
            messages, tasks = client.run_on_scheduler(_counts)
            moved = loopback_bytes()
            barrier.wait()
            barrier.wait()
            moved = loopback_bytes() - moved
            messages_now, tasks_now = client.run_on_scheduler(_counts)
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


def _on_scheduler() -> tuple[Any, Any]:
    """Return local functions, which travel by value, so that the scheduler imports no torch."""
    uncounted = _UNCOUNTED

    def start_counting(dask_scheduler: Any) -> None:
        counts = dask_scheduler.benchmark_counts = Counter()

        class Counting(dict):
            def __getitem__(self, op: str) -> Any:
                counts[op] += op not in uncounted
                return super().__getitem__(op)

        dask_scheduler.handlers = Counting(dask_scheduler.handlers)
        dask_scheduler.stream_handlers = Counting(dask_scheduler.stream_handlers)

    def counts(dask_scheduler: Any) -> tuple[dict[str, int], int]:
        return dict(dask_scheduler.benchmark_counts), dask_scheduler.n_tasks

    return start_counting, counts


_start_counting, _counts = _on_scheduler()
