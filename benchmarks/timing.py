"""Times a contender's epochs, in the process that reads them.

The first epoch is checked value by value. It warms caches, and gives the cold time to the first
batch. Each later turn begins with an epoch that is not timed, and is cut short if it is long. That
uses up whatever was read ahead before the turn, and lets a shared cluster finish others' requests.
Two or more timed epochs follow back to back, and only count their rows. So a contender pays for
starting the next epoch as often as it gains from it. One epoch is enough if it is cut short, since
nothing of the next has been read by then.
"""

import dataclasses
import itertools
import math
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.isolation import loopback_bytes
from benchmarks.remote import peak_memory, reset_peak_memory
from benchmarks.workloads import Checker, Dense, WrongRows

WARM_UP_SECONDS = 0.5  # after its first batch, a turn's untimed epoch is cut short
LEAST_SECONDS = 0.8  # a turn's timed epochs last this long, at full scale
MOST_SECONDS = 12.0  # a contender that has been timed for this long takes no more turns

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
    wait_for_turn: Callable[[], None] = lambda: None


@dataclasses.dataclass
class Feed:
    """A contender, ready to read. ``epoch(number)`` yields batches of features and labels."""

    epoch: Callable[[int], Iterable[Any]]
    rows: int | None = None  # in an epoch, if not the workload's
    may_repeat: bool = False
    has_values: bool = True  # False for a limit that delivers only the number of rows
    settle: Callable[[], None] = lambda: None  # called after the checked epoch, and not timed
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
        if now - first > cap and first_rows < count < rows:
            pace = (now - first) / (count - first_rows)
            return Epoch(count, first, now + pace * (rows - count))
    if count != rows:
        raise WrongRows(f"An epoch delivered {count} rows, not {rows}.")
    return Epoch(count, first, time.perf_counter() - start)


def measure(open_feed: Callable[[], Feed], setting: Setting) -> Figures:
    """Return a contender's figures. Those that vary are lists, with an item for each turn."""
    work = setting.work
    checker = Checker(work)
    memory_before = reset_peak_memory()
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

    cold = run_epoch(feed, 0, rows, setting.cap, check if feed.has_values else None)
    if not feed.may_repeat:
        checker.check_no_repeats()
    feed.settle()

    def counters() -> tuple[float, int]:
        return time.process_time() + loader_workers.cpu_seconds(), loopback_bytes()

    numbers = itertools.count(1)
    epochs: list[Epoch] = []
    turns: list[Figures] = []
    while len(turns) < setting.repeats and _spent(epochs, setting) < MOST_SECONDS:
        setting.wait_for_turn()
        run_epoch(feed, next(numbers), rows, WARM_UP_SECONDS)
        turn: list[Epoch] = []
        before = counters()
        while len(turn) < 2 or _spent(turn, setting) < LEAST_SECONDS * min(setting.scale, 1):
            turn.append(run_epoch(feed, next(numbers), rows, setting.cap))
            if turn[-1].rows < rows:
                break
        after, delivered = counters(), sum(epoch.rows for epoch in turn)
        epochs += turn
        turns.append(
            {
                "rows_per_second": rows / statistics.mean(epoch.seconds for epoch in turn),
                "first_ms": statistics.mean(epoch.first_seconds for epoch in turn) * 1e3,
                "cpu_us_per_row": (after[0] - before[0]) / delivered * 1e6,
                "bytes_moved": (after[1] - before[1]) / delivered / work.row_bytes,
            }
        )
    return {
        "rows": rows,
        "rows_checked": checker.delivered,
        "capped": any(epoch.rows < rows for epoch in epochs),
        "cold_first_ms": cold.first_seconds * 1e3,
        "memory_mb": (peak_memory() - memory_before + loader_workers.peak_memory) / 1e6,
        **{key: [turn[key] for turn in turns] for key in (turns[0] if turns else ())},
        **feed.afterwards(statistics.median(epoch.seconds for epoch in epochs or [cold])),
    }


def _spent(epochs: list[Epoch], setting: Setting) -> float:
    return sum(min(epoch.seconds, epoch.first_seconds + setting.cap) for epoch in epochs)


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
