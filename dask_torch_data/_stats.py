"""What a dataset has done."""

from __future__ import annotations

import dataclasses
import threading


@dataclasses.dataclass
class Stats:
    """What a dataset has done in this process.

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
    chunk_loads : int
        On-demand chunks that were loaded for it. A chunk that is loaded again counts again.
    """

    rows: int = 0
    bytes_fetched: int = 0
    requests: int = 0
    retries: int = 0
    wait_seconds: float = 0.0
    chunk_loads: int = 0


class Counters:
    """`Stats` that several threads add to."""

    def __init__(self) -> None:
        self.totals = Stats()
        self.lock = threading.RLock()

    def add(self, **amounts: float) -> None:
        with self.lock:
            for name, amount in amounts.items():
                setattr(self.totals, name, getattr(self.totals, name) + amount)

    def count_rows(self, rows: int) -> None:
        with self.lock:
            self.totals.rows += rows

    def snapshot(self) -> Stats:
        with self.lock:
            return dataclasses.replace(self.totals)
