"""Rows that the user asked to have ready, for reading in any order and any number of times."""

from __future__ import annotations

import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from dask_torch_data._indexing import inverse
from dask_torch_data._shipped import batching


class _Entry(NamedTuple):
    indices: np.ndarray  # ascending
    future: Future[Any]  # gives one `Fetched` for each source
    cancelled: threading.Event
    nbytes: float


class RowCache:
    """Fetches, and an index from each row to the newest fetch that has it.

    The index is a few sorted arrays, each over twice as long as the next. Adding rows merges only
    the short ones, so it costs about the same however many fetches are kept.
    """

    def __init__(self) -> None:
        self._entries: OrderedDict[int, _Entry] = OrderedDict()  # by number, the oldest first
        self._levels: list[tuple[np.ndarray, np.ndarray]] = []  # rows, and their entries' numbers
        self._numbers = itertools.count()
        self._nbytes = 0.0
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._entries)

    def add(
        self,
        indices: np.ndarray,
        future: Future[Any],
        cancelled: threading.Event,
        nbytes: float,
        limit: float,
    ) -> None:
        """Keep a fetch of ascending, distinct ``indices``, and drop old ones beyond ``limit``."""
        with self._lock:
            entries, number = self._entries, next(self._numbers)
            entries[number] = _Entry(indices, future, cancelled, nbytes)
            self._nbytes += nbytes
            while len(entries) > 2 and self._nbytes > limit:  # one to read, and one to come
                self._nbytes -= _cancel(entries.popitem(last=False)[1])
            levels, oldest = (
                [*self._levels, (indices, np.full(len(indices), number))],
                next(iter(entries)),
            )
            while len(levels) > 1 and 2 * len(levels[-1][0]) >= len(levels[-2][0]):
                levels[-2:] = [_merged(levels[-1], levels[-2], oldest)]
            self._levels = levels

    def has_all(self, indices: np.ndarray) -> bool:
        return all(number in self._entries for number in np.unique(self._find(indices)).tolist())

    def read(
        self,
        indices: np.ndarray,
        wait: Callable[[Future[Any]], Any],
        fetch: Callable[[np.ndarray], list[Any]],
    ) -> list[Any]:
        """Return a copy of the rows for each source, using ``fetch`` for those not here."""
        numbers = self._find(indices)
        order = numbers.argsort(kind="stable")
        places, parts, lacking = [], [], []
        for own in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
            entry = self._entries.get(int(numbers[own[0]]))
            if entry and (fetched := wait(entry.future)):
                rows = entry.indices.searchsorted(indices[own])
                parts.append([source.pick(rows) for source in fetched])
                places.append(own)
            else:
                lacking.append(own)
        if lacking:
            places.append(np.sort(np.concatenate(lacking)))
            parts.append(fetch(indices[places[-1]]))
        if len(parts) == 1:
            return parts[0]
        where = inverse(np.concatenate(places))
        return [batching.take(batching.join(source), where) for source in zip(*parts, strict=True)]

    def clear(self) -> None:
        """Drop all rows. This waits for no lock, so a finalizer may call it."""
        entries, self._entries, self._levels = self._entries, OrderedDict(), []
        for entry in list(entries.values()):
            _cancel(entry)

    def _find(self, indices: np.ndarray) -> np.ndarray:
        """Return the number of the newest entry that had each row, or -1."""
        found = np.full(len(indices), -1)
        for rows, numbers in self._levels:
            places = np.minimum(rows.searchsorted(indices), len(rows) - 1)
            found = np.where(rows[places] == indices, numbers[places], found)
        return found


def _merged(newer: Any, older: Any, oldest: int) -> tuple[np.ndarray, np.ndarray]:
    rows, numbers = (np.concatenate(pair) for pair in zip(newer, older, strict=True))
    kept = np.flatnonzero(numbers >= oldest)
    kept = kept[np.unique(rows[kept], return_index=True)[1]]
    return rows[kept], numbers[kept]


def _cancel(entry: _Entry) -> float:
    entry.cancelled.set()
    entry.future.cancel()
    return entry.nbytes
