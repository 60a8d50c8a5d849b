"""What a dataset has done, and where its time went."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import itertools
import os
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from dask.utils import format_bytes, format_time

from dask_torch_data._shared_file import SharedFile

_NOTABLE = 0.1  # the share of the time, or of the batches, from which advice is given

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
        On-demand chunks that were loaded from storage.
    slow_batches : int
        A loader's batches that were read with no read-ahead, or collated row by row.
    """

    rows: int = 0
    bytes_fetched: int = 0
    requests: int = 0
    retries: int = 0
    wait_seconds: float = 0.0
    transform_seconds: float = 0.0
    chunk_loads: int = 0
    slow_batches: int = 0

    def __post_init__(self) -> None:
        self._details = dict.fromkeys(_DETAILS, 0.0)

    @classmethod
    def total(cls, parts: Iterable[Stats]) -> Stats:
        """Add up the statistics of several datasets or processes."""
        return _from_values(sum((_values(one) for one in parts), _values(cls())))

    def __str__(self) -> str:
        if not self.rows:
            return "No rows were read here. To count loader workers too, use stats(workers=True)."
        seconds = max(self._details["seconds"], self.wait_seconds, 1e-6)
        return "\n".join(
            [
                f"{self.rows:,} rows in {format_time(seconds)}: {self.requests:,} requests for "
                f"{format_bytes(self.bytes_fetched)}, {self.retries:,} retries, "
                f"{self.chunk_loads:,} chunk loads.",
                f"Waiting for rows took {self.wait_seconds / seconds:.0%} of that time. Transforms "
                f"ran for {format_time(self.transform_seconds)}, over all threads.",
                *(list(self._advice(seconds)) or ["Reading is not the bottleneck."]),
            ]
        )

    def _advice(self, seconds: float) -> Iterator[str]:
        not_ahead, few = int(self._details["not_read_ahead"]), _NOTABLE * self._details["batches"]
        if not_ahead > few:
            yield (
                f"{not_ahead:,} batches were read with no read-ahead. Use DaskDataLoader, or give "
                "the loader a DaskDistributedSampler or a PrefetchSampler."
            )
        elif self.wait_seconds > _NOTABLE * seconds and self.chunk_loads:
            yield "Loading chunks is the limit. Use shuffle='block', add workers, or persist."
        elif self.wait_seconds > _NOTABLE * seconds:
            yield "Fetching is the limit. Add workers, or store the data in a smaller dtype."
        if self.slow_batches - not_ahead > few:
            yield (
                f"{self.slow_batches - not_ahead:,} batches were collated row by row. Use "
                "batch_transform in place of transform, and after_collate in place of collate_fn."
            )
        if self._details["held_up_seconds"] > _NOTABLE * seconds:
            yield (
                "Training waited for transforms. To run them ahead, give DaskDataLoader threads, "
                "or num_workers if they hold the GIL."
            )


# What the advice needs beyond the public fields. `seconds` runs from the first read to the last.
_DETAILS = ("seconds", "batches", "not_read_ahead", "held_up_seconds", "warnings")
_FIELDS: dict[str, Any] = {field.name: type(field.default) for field in dataclasses.fields(Stats)}
_RECORD = np.dtype([("reader", np.int64), ("values", np.float64, len(_FIELDS) + len(_DETAILS))])


def _values(stats: Stats) -> np.ndarray:
    return np.array([*(getattr(stats, name) for name in _FIELDS), *stats._details.values()])


def _from_values(values: np.ndarray) -> Stats:
    stats = Stats(*(kind(value) for kind, value in zip(_FIELDS.values(), values, strict=False)))
    stats._details = dict(zip(_DETAILS, values[len(_FIELDS) :].tolist(), strict=True))
    return stats


class Counters:
    """The `Stats` of one dataset in one process, which several threads add to."""

    def __init__(self, reader_id: int = 0) -> None:
        self.totals = Stats()
        self._reader_id = reader_id
        self._lock = threading.RLock()
        self._began = 0.0
        self._record: int | None = None  # its offset in the parent's file
        self._earlier: Any = 0  # what that record held before
        self._of_workers: Any = 0  # once this is closed

    def add(self, **amounts: float) -> None:
        totals = self.totals
        with self._lock:
            for name, amount in amounts.items():
                (vars(totals) if name in _FIELDS else totals._details)[name] += amount
            self._began = self._began or time.monotonic() - amounts.get("wait_seconds", 0)
            if self._record is not None:
                self._write_record()

    def count_batch(self, rows: int) -> None:
        now, totals = time.monotonic(), self.totals
        with self._lock:
            self._began = self._began or now
            totals.rows += rows
            totals._details["batches"] += 1
            totals._details["seconds"] = now - self._began
            if self._record is not None:
                self._write_record()

    def report_to_parent(self) -> None:
        """From now on, let the parent of this loader worker see these counters."""
        if self._record is None and (file := shared_file.parent) is not None:
            with self._lock, _choosing:
                for offset in itertools.count(0, _RECORD.itemsize):
                    if self._record is not None or self._take_record(file, offset):
                        break

    def close(self) -> None:
        """Take over what loader workers have counted, and free their records for other datasets."""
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
                    self._record = offset
                    self._write_record()
        return self._record is not None

    def _write_record(self) -> None:
        assert shared_file.parent is not None and self._record is not None
        record = np.array((self._reader_id, self._earlier + _values(self.totals)), _RECORD)
        os.pwrite(shared_file.parent, record.tobytes(), self._record)

    def _reported_in(self, file: int) -> np.ndarray:
        records = _records(file)
        return records["values"][records["reader"] == self._reader_id].sum(axis=0)


def _records(file: int) -> np.ndarray:
    size = os.fstat(file).st_size // _RECORD.itemsize * _RECORD.itemsize
    return np.frombuffer(os.pread(file, size, 0), _RECORD)


_choosing = threading.Lock()  # a file lock does not keep this process's threads apart
