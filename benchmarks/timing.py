"""Times a contender's epochs, in the process that reads them.

The first epoch is checked value by value. It warms caches, and gives the cold time to the first
batch. The timed epochs follow back to back, and only count their rows.
"""

import dataclasses
import math
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.isolation import loopback_bytes
from benchmarks.workloads import Checker, Dense, WrongRows

LEAST_SECONDS = 2.0  # short epochs are repeated for this long, at full scale
MOST_SECONDS = 8.0  # long ones stop after this, once two are timed

Figures = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Setting:
    """What a contender is given. ``address`` is its scheduler's, if it asked for one."""

    work: Dense
    address: str | None
    folder: Path
    repeats: int
    scale: float
    cap: float = math.inf


@dataclasses.dataclass
class Feed:
    """A contender, ready to read. ``epoch(number)`` yields batches of features and labels."""

    epoch: Callable[[int], Iterable[Any]]
    rows: int | None = None  # in an epoch, if not the workload's
    may_repeat: bool = False
    watch: Callable[[], None] = lambda: None  # called now and then in the checked epoch
    # Further figures, from the median epoch's seconds, once the timing is over.
    afterwards: Callable[[float], Figures] = lambda seconds: {}


class Epoch(NamedTuple):
    rows: int
    first_seconds: float
    seconds: float  # projected to the whole epoch, if it was cut short


def run_epoch(
    feed: Feed, number: int, rows: int, cap: float, step: Callable[..., None] | None = None
) -> Epoch:
    start = time.perf_counter()
    first, first_rows, count = math.inf, 0, 0
    for features, labels in feed.epoch(number):
        now = time.perf_counter() - start
        count += len(labels)
        if not first_rows:
            first, first_rows = now, count
        if step:
            step(features, labels)
        if now - first > cap and count < rows:
            pace = (now - first) / (count - first_rows)
            return Epoch(count, first, now + pace * (rows - count))
    if count != rows:
        raise WrongRows(f"An epoch delivered {count} rows, not {rows}.")
    return Epoch(count, first, time.perf_counter() - start)


def measure(open_feed: Callable[[], Feed], setting: Setting) -> Figures:
    """Return a contender's figures. Those that vary by epoch are lists."""
    work = setting.work
    checker = Checker(work)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    memory_before = _peak_memory()
    feed = open_feed()
    rows = feed.rows or work.rows
    loader_workers = _LoaderWorkers()
    next_look = 0.0

    def check(features: Any, labels: Any) -> None:
        nonlocal next_look
        checker.check(features, labels)
        if time.monotonic() > next_look:
            loader_workers.weigh()
            feed.watch()
            next_look = time.monotonic() + 0.1

    cold = run_epoch(feed, 0, rows, setting.cap, check)
    if not feed.may_repeat:
        checker.check_no_repeats()

    def counters() -> tuple[float, int]:
        return time.process_time() + loader_workers.cpu_seconds(), loopback_bytes()

    epochs: list[Epoch] = []
    cpu, moved = [], []
    before = counters()
    while not _enough(epochs, setting):
        epochs.append(epoch := run_epoch(feed, len(epochs) + 1, rows, setting.cap))
        after = counters()
        cpu.append((after[0] - before[0]) / epoch.rows * 1e6)
        moved.append((after[1] - before[1]) / epoch.rows / work.row_bytes)
        before = after
    return {
        "rows": rows,
        "rows_checked": checker.delivered,
        "capped": any(epoch.rows < rows for epoch in epochs),
        "rows_per_second": [rows / epoch.seconds for epoch in epochs],
        "cold_first_ms": cold.first_seconds * 1e3,
        "first_ms": [epoch.first_seconds * 1e3 for epoch in epochs],
        "cpu_us_per_row": cpu,
        "memory_mb": (_peak_memory() - memory_before + loader_workers.peak_memory) / 1e6,
        "bytes_moved": moved,
        **feed.afterwards(statistics.median(epoch.seconds for epoch in epochs)),
    }


def _enough(epochs: list[Epoch], setting: Setting) -> bool:
    spent = sum(min(epoch.seconds, epoch.first_seconds + setting.cap) for epoch in epochs)
    if len(epochs) >= 2 and spent > MOST_SECONDS:
        return True
    return len(epochs) >= setting.repeats and spent > LEAST_SECONDS * min(setting.scale, 1)


class _LoaderWorkers:
    """The children that this process starts from now on."""

    def __init__(self) -> None:
        self._others = set(multiprocessing.active_children())
        self.peak_memory = 0

    def weigh(self) -> None:
        own = sum(child.memory_full_info().uss for child in self._processes())
        self.peak_memory = max(self.peak_memory, own)

    def cpu_seconds(self) -> float:
        return sum(sum(child.cpu_times()[:2]) for child in self._processes())

    def _processes(self) -> list[psutil.Process]:
        children = set(multiprocessing.active_children()) - self._others
        return [psutil.Process(child.pid) for child in children]


def _peak_memory() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
