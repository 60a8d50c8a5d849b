"""What a dataset has done, and where its time went."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import itertools
import os
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from dask.utils import format_bytes, format_time

from dask_torch_data._process import SharedFile
from dask_torch_data._templates import render

_NOTABLE = 0.1  # the share of the time, or of the batches, from which advice is given
_BUSY = 0.6  # the share for loader workers, which are ahead of the training unless they are busy
_LONGEST_STEP = 1.0  # seconds between two epochs that count as training
_MANY_SINGLE_ROWS = 1000

# What to do about each bottleneck.
ADVICE = {
    "no read-ahead": "",  # which is counted, and so has been said
    "single rows": "Rows are fetched one by one. Read many at once, as in dataset[indices]. In "
    "place of a Dataset that wraps this one, use a transform or a subclass.",
    "fetching": "Fetching is the limit. Add workers, or store the data in a smaller dtype.",
    "scheduler": "Rows come through the scheduler, which is the limit. Open the workers' ports to "
    "this machine, and do not pass direct_to_workers=False.",
    "recovering": "Reads waited for workers or chunks that were lost. See the workers' logs.",
    "copying": "Copying rows on this machine is the limit. Use larger batches, a smaller dtype, "
    "or fewer members in a concatenation.",
    "map_rows": "The function of map_rows is the limit. Make it quicker, or add workers.",
    "local map_rows": "The function of map_rows is the limit. Make it quicker, or publish the data "
    "so that it runs on a cluster.",
    "loading": "Loading chunks is the limit. Add workers, or persist the data.",
    "local loading": "Loading chunks is the limit. Persist the data, or read it through a cluster.",
    "reloading": "This order loads each chunk many times. Use shuffle='block'.",
    "transforms": "Training waited for transforms. Use DaskDataLoader with more threads, or with "
    "num_workers if they hold the GIL.",
    "loader workers": "The loader workers are busy with transforms. If training waits for them, "
    "make the transforms quicker, or raise num_workers.",
}
# The time of fetches, in the background too, is counted under the bottleneck that it would be.
_STAGES = ("fetching", "scheduler", "recovering", "map_rows", "local map_rows", "loading")

# Loader workers keep a copy of their counters in their parent's file. Each locks a record, which a
# later one adds to once the process has ended.
shared_file = SharedFile("counters")


@dataclasses.dataclass
class Stats:
    """What a dataset has done. Printed, it says where the time went and what to change.

    Attributes
    ----------
    rows : int
        Rows delivered.
    bytes_fetched : int
        Bytes received, also for rows that are not delivered yet.
    requests : int
        Requests for rows. One request asks one Dask worker for rows of all sources.
    retries : int
        Fetches that were made again because a chunk had moved or a worker was lost.
    wait_seconds : float
        Time that reads spent waiting for rows.
    transform_seconds : float
        Time in the transforms, and in a `DaskDataLoader`'s ``collate_fn`` and ``after_collate``.
    chunk_loads : int
        Reads of storage for on-demand chunks. A chunk that needs several counts each of them.
    slow_batches : int
        A loader's batches that were read with no read-ahead, or collated row by row.
    bytes_from_cache : int
        Bytes of rows that came from the cache on this host, and so were not fetched.
    """

    rows: int = 0
    bytes_fetched: int = 0
    requests: int = 0
    retries: int = 0
    wait_seconds: float = 0.0
    transform_seconds: float = 0.0
    chunk_loads: int = 0
    slow_batches: int = 0
    bytes_from_cache: int = 0

    def __post_init__(self) -> None:
        self._details = dict.fromkeys(_DETAILS, 0.0)
        self._process = os.getpid()

    @classmethod
    def total(cls, parts: Iterable[Stats]) -> Stats:
        """Add up the statistics of several datasets or processes."""
        parts = list(parts)
        total = _from_values(sum(map(_values, parts), _values(cls())))
        if len({one._process for one in parts}) == 1:  # whose datasets are read at the same time
            total._details |= {name: max(one._details[name] for one in parts) for name in _SPANS}
        return total

    def __str__(self) -> str:
        if not self.rows:
            return "No rows were read here. To count loader workers too, use stats(workers=True)."
        seconds = self._seconds
        return "\n".join(
            [
                f"{self.rows:,} rows in {format_time(seconds)}: {self.requests:,} requests for "
                f"{format_bytes(self.bytes_fetched)}, {format_bytes(self.bytes_from_cache)} from "
                f"the cache, {self.retries:,} retries, {self.chunk_loads:,} chunk loads.",
                f"Waiting for rows took {self.wait_seconds / seconds:.0%} of that time"
                f"{', which is added up over the loader workers' * self._is_of_workers}. "
                f"Transforms ran for {format_time(self.transform_seconds)}, over all threads.",
                *self._advice(),
            ]
        )

    def _repr_html_(self) -> str:
        if not self.rows:
            return render("card", self, str(self))
        seconds = self._seconds
        whose = " of loader workers" * self._is_of_workers
        facts = {"waiting for rows": self.wait_seconds / seconds}
        facts["in transforms"] = self.transform_seconds / seconds
        for name in (name for name, kind in _FIELDS.items() if kind is int and name != "rows"):
            value = getattr(self, name)
            facts[name.replace("_", " ")] = format_bytes(value) if "bytes" in name else value
        summary = f"{self.rows:,} rows in {format_time(seconds)}{whose}"
        return render("card", self, summary, facts=facts, advice=self._advice())

    @property
    def _seconds(self) -> float:
        return max(sum(map(self._details.__getitem__, _SPANS)), self.wait_seconds, 1e-6)

    @property
    def _is_of_workers(self) -> bool:
        return self._details["worker_seconds"] > self._details["seconds"]

    def _is_common(self, batches: float) -> bool:
        return batches > _NOTABLE * self._details["batches"]

    def _advice(self) -> list[str]:
        advice, not_ahead = [], int(self._details["not_read_ahead"])
        if self._is_common(not_ahead):
            advice.append(
                f"{not_ahead:,} batches were read with no read-ahead. Use DaskDataLoader, or give "
                "the loader a DaskDistributedSampler or a PrefetchSampler. Neither sees through a "
                "Dataset of your own that wraps this one."
            )
        if self._is_common(by_row := self.slow_batches - not_ahead):
            advice.append(
                f"{by_row:,} batches were collated row by row. Use batch_transform in place of "
                "transform, and after_collate in place of collate_fn."
            )
        advice += filter(None, map(ADVICE.get, self._bottlenecks()))
        return advice or ["Reading is not the bottleneck."]

    def _bottlenecks(self) -> list[str]:
        """Return what has held the training up, with the worst first."""
        seconds = {self._cause_of_waiting(): self.wait_seconds}
        if self._is_of_workers:
            seconds["loader workers"] = self.transform_seconds
            if sum(seconds.values()) < _BUSY * self._seconds:
                return []
        else:
            seconds["transforms"] = self._details["held_up_seconds"]
        notable = [name for name in seconds if seconds[name] > _NOTABLE * self._seconds]
        return sorted(notable, key=seconds.__getitem__, reverse=True)

    def _cause_of_waiting(self) -> str:
        details, enough = self._details, self.wait_seconds / 2  # to explain the waiting
        cause = (
            "recovering"
            if details["recovering"] > enough
            else max(_STAGES, key=details.__getitem__)
        )
        if sum(map(details.__getitem__, _STAGES)) <= enough:
            cause = "local loading" if self.chunk_loads else "copying"
        if (
            cause.endswith("loading")
            and 0 < 2 * details["loads_per_row"] * self.rows < self.chunk_loads
        ):
            return "reloading"
        if cause in ("fetching", "copying", "scheduler") and self._is_common(
            details["single_rows"]
        ):
            return "single rows"
        if cause in ("fetching", "copying") and self._is_common(details["not_read_ahead"]):
            return "no read-ahead"
        return cause


# What the advice needs beyond the public fields. The spans run from the first read to the last, in
# this process and in each loader worker, without pauses. For `loads_per_row`, see `note_order`.
_SPANS = ("seconds", "worker_seconds")
_DETAILS = (
    *_SPANS,
    *_STAGES,
    "batches",
    "not_read_ahead",
    "single_rows",
    "held_up_seconds",
    "warnings",
    "loads_per_row",
)
_FIELDS: dict[str, type] = {field.name: type(field.default) for field in dataclasses.fields(Stats)}
_RECORD = np.dtype([("reader", np.int64), ("values", np.float64, len(_FIELDS) + len(_DETAILS))])


def _values(stats: Stats) -> np.ndarray:
    return np.array([*(getattr(stats, name) for name in _FIELDS), *stats._details.values()])


def _from_values(values: np.ndarray) -> Stats:
    stats = Stats(*(kind(value) for kind, value in zip(_FIELDS.values(), values, strict=False)))
    stats._details = dict(zip(_DETAILS, values[len(_FIELDS) :].tolist(), strict=True))
    return stats


class Counters:
    """The `Stats` of one dataset in one process, which several threads add to.

    While it is open, it is reported to the ``scheduler`` at this address, as a reader of ``names``.
    It ``is_inherited`` if the dataset was opened by a parent process.
    """

    def __init__(
        self,
        reader_id: int = 0,
        names: Sequence[str] = (),
        scheduler: str | None = None,
        is_inherited: bool = False,
    ) -> None:
        self.totals, self.names, self.scheduler = Stats(), names, scheduler
        if reader_id:
            _open[reader_id] = self
        self._reader_id, self._is_inherited = reader_id, is_inherited
        self._lock = threading.RLock()
        self._began = 0.0
        self._record: int | None = None  # its offset in the parent's file
        self._earlier: np.ndarray | int = 0  # what that record held before
        self._of_workers: np.ndarray | int = 0  # once this is closed

    def add(self, **amounts: float) -> None:
        totals = self.totals
        with self._lock:
            for name, amount in amounts.items():
                (vars(totals) if name in _FIELDS else totals._details)[name] += amount
            self._began = self._began or time.monotonic() - amounts.get("wait_seconds", 0)
            if self._record is not None:
                self._write_record()

    @contextlib.contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self.add(**{stage: time.monotonic() - began})

    def note_order(self, loads_per_row: float) -> None:
        """Say how few loads the block order would need, if this one may need more. Else say 0."""
        self.totals._details["loads_per_row"] = loads_per_row

    def begin_epoch(self) -> None:
        """Leave a pause since the last batch out of the time, but for what may be its step."""
        with self._lock:
            if self._began:
                counted = sum(map(self.totals._details.__getitem__, _SPANS))
                self._began = max(self._began, time.monotonic() - counted - _LONGEST_STEP)

    def count_single_row(self) -> bool:
        """Count a fetch of one row outside a batch, and tell whether it is time to warn."""
        self.add(single_rows=1)
        return self.totals._details["single_rows"] == _MANY_SINGLE_ROWS

    @property
    def is_in_a_worker(self) -> bool:
        return self._record is not None

    def count_batch(self, rows: int) -> None:
        now, totals = time.monotonic(), self.totals
        with self._lock:
            self._began = self._began or now
            totals.rows += rows
            totals._details["batches"] += 1
            totals._details["seconds" if self._record is None else "worker_seconds"] = (
                now - self._began
            )
            if self._record is not None:
                self._write_record()

    def report_to_parent(self) -> None:
        """From now on, let the parent of this loader worker see these counters, if inherited."""
        if self._record is None and self._is_inherited and (file := shared_file.parent) is not None:
            with self._lock, _choosing:
                for offset in itertools.count(0, _RECORD.itemsize):
                    if self._record is not None or self._take_record(file, offset):
                        break

    def close(self) -> None:
        """Take over what loader workers have counted, and free their records for other datasets."""
        _open.pop(self._reader_id, None)
        records = _records(shared_file.own)
        for number in np.flatnonzero(records["reader"] == self._reader_id).tolist():
            self._of_workers = self._of_workers + records["values"][number]
            os.pwrite(shared_file.own, bytes(_RECORD.itemsize), number * _RECORD.itemsize)

    def snapshot(self, *, workers: bool = False) -> Stats:
        with self._lock:
            own = _values(self.totals)
        if workers:
            own = own + self._of_workers + self._reported_in(shared_file.own)
        return _from_values(own)

    def is_first_warning(self) -> bool:
        """Count a warning, and tell whether no loader worker, of any epoch, has given one."""
        file = shared_file.parent if self._record is not None else None
        earlier = self.totals if file is None else _from_values(self._reported_in(file))
        is_first = not earlier._details["warnings"]
        self.add(warnings=1)
        return is_first

    def _take_record(self, file: int, offset: int) -> bool:
        def is_free() -> bool:
            found = os.pread(file, _RECORD.itemsize, offset).ljust(_RECORD.itemsize, b"\0")
            reader, self._earlier = np.frombuffer(found, _RECORD)[0]
            return reader in (0, self._reader_id)

        with contextlib.suppress(BlockingIOError, PermissionError):  # a running process has it
            if is_free():
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, _RECORD.itemsize, offset)
                if is_free():
                    self._record, self.totals._details["seconds"] = offset, 0.0
                    self._write_record()
        return self._record is not None

    def _write_record(self) -> None:
        assert shared_file.parent is not None and self._record is not None
        record = np.array((self._reader_id, self._earlier + _values(self.totals)), _RECORD)
        os.pwrite(shared_file.parent, record.tobytes(), self._record)

    def _reported_in(self, file: int) -> np.ndarray:
        records = _records(file)
        return records["values"][records["reader"] == self._reader_id].sum(axis=0)


class Recent:
    """Tells what this process and its loader workers have lately read from one cluster."""

    def __init__(self, scheduler: str) -> None:
        self._scheduler = scheduler
        self._earlier = [self._now()[1:]]

    def _now(self) -> tuple[list[Counters], float, dict[int, np.ndarray]]:
        readers = (reference() for reference in _open.valuerefs())
        own = [one for one in readers if one and one.scheduler == self._scheduler]
        values = {one._reader_id: _values(one.snapshot(workers=True)) for one in own}
        return own, time.monotonic(), values

    def report(self) -> dict[str, object] | None:
        """Describe the time since the last call but one, if any dataset is open."""
        own, now, values = self._now()
        (began, before), (_, last) = self._earlier[0], self._earlier[-1]
        self._earlier = [self._earlier[-1], (now, values)]
        if not own:
            return None
        stats = Stats.total(_from_values(values[key] - before.get(key, 0)) for key in values)
        stats._details["loads_per_row"] = max(one.totals._details["loads_per_row"] for one in own)
        by_row = stats._is_common(stats.slow_batches - stats._details["not_read_ahead"])
        others = "training or collating" if by_row else "training"
        return {
            "names": sorted({name for one in own for name in one.names}),
            "rows_per_second": stats.rows / (now - began),
            "share_waiting": stats.wait_seconds / stats._seconds if stats.rows else None,
            "bottleneck": [*stats._bottlenecks(), others][0] if stats.rows else None,
            "advice": stats._advice() if stats.rows else [],
            "is_active": any((values[key] != last.get(key, 0)).any() for key in values),
            "is_loader_worker": any(one.is_in_a_worker for one in own),
        }


def _records(file: int) -> np.ndarray:
    size = os.fstat(file).st_size // _RECORD.itemsize * _RECORD.itemsize
    return np.frombuffer(os.pread(file, size, 0), _RECORD)


_open: weakref.WeakValueDictionary[int, Counters] = weakref.WeakValueDictionary()
_choosing = threading.Lock()  # a file lock does not keep this process's threads apart
