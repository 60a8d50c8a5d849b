"""What a source wants from its chunks, and how that is divided between the workers."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dask_torch_data._shipped.chunks.meta import ChunkMeta

# Gives an array that holds some chunks, and the row at which each begins there, if there is one.
AsOne = Callable[[list[np.ndarray]], tuple[np.ndarray, np.ndarray] | None]


class ChunkRequest(ABC):
    """Entries to take, each from one chunk. An entry is usually a row.

    The entries are sorted by worker, so that each worker answers one consecutive run of them.

    Parameters
    ----------
    chunks : array of int
        Each entry's chunk, by its number in the backend.
    subjects : sequence of str
        What to call each column in an error.
    """

    operation: str  # see `_shipped.chunks.take`
    places: list[int] | None = None  # of the columns to take from a table's chunks, if not all
    may_refer = False  # see `refer_to`
    runs_user_code = False  # which may take any time, and may crash a worker
    aside = _aside_counts = np.empty(0, np.intp)  # chunks that no worker is asked for

    def __init__(self, chunks: np.ndarray, subjects: Sequence[str] = ()) -> None:
        self.chunks, self.subjects = chunks, subjects
        counts = np.bincount(chunks)
        self.used = counts.nonzero()[0]
        self.counts = counts[self.used]

    def set_aside(self, chosen: np.ndarray) -> None:
        """Leave those of the ``used`` chunks that a mask chooses to the caller. They come last."""
        self.aside = np.append(self.aside, self.used[chosen])
        self._aside_counts = np.append(self._aside_counts, self.counts[chosen])
        self.used, self.counts = self.used[~chosen], self.counts[~chosen]

    def part_set_aside(self) -> WorkerRequest:
        run = slice(int(self.counts.sum()), len(self.chunks))
        return WorkerRequest(self, run, self.aside, self._aside_counts)

    def message(
        self, ids: np.ndarray, counts: np.ndarray, run: slice, with_specs: bool = False
    ) -> tuple[Any, ...]:
        """Return one run as an operation of `_shipped.chunks.protocol`, given its chunks' ids.

        ``with_specs``, it holds also what a worker is expected to remember.
        """
        if self.places is None:
            return self.operation, ids, counts, self.arguments(run)
        return "some columns", ids, counts, (self.places, self.operation, self.arguments(run))

    @abstractmethod
    def begin(self, order: np.ndarray) -> None:
        """Get ready for the entries to come in this order. A retry begins again."""

    @abstractmethod
    def arguments(self, run: slice) -> tuple[Any, ...]:
        """Return the operation's arguments for one run of that order."""

    @abstractmethod
    def receive(self, run: slice, answer: Any) -> list[memoryview]:
        """Take a run's answer, and return where the bytes that follow it belong."""

    def refer_to(self, chunks: list[Any], as_one: AsOne) -> int:
        """Note where the entries are in the ``used`` chunks, in place of copying them from there.

        Return their bytes, or 0 if they must be copied.
        """
        return 0

    def error_for(self, run: slice, reason: str, *details: Any) -> Exception | None:
        """Return the error for a refusal that only this kind of request meets."""
        return None


class MetaRequest(ChunkRequest):
    """Asks for the `ChunkMeta` of each chunk."""

    operation = "describe"

    def begin(self, order: np.ndarray) -> None:
        self._order = order
        self.metas: dict[int, ChunkMeta] = {}

    def arguments(self, run: slice) -> tuple[Any, ...]:
        return ()

    def receive(self, run: slice, answer: Any) -> list[memoryview]:
        self.metas.update(zip(self.chunks[self._order[run]].tolist(), answer, strict=True))
        return []


class WorkerRequest(NamedTuple):
    """The part of a request that one worker answers: ``counts[i]`` entries of ``chunks[i]``."""

    request: ChunkRequest
    run: slice
    chunks: np.ndarray
    counts: np.ndarray


def divide(
    requests: Sequence[ChunkRequest], worker_of: np.ndarray
) -> dict[int, list[WorkerRequest]]:
    """Sort each request's entries by worker and then by chunk, and return each worker's parts."""
    parts: dict[int, list[WorkerRequest]] = {}
    for request in requests:
        by_worker = worker_of[request.used].argsort(kind="stable")
        used, counts = request.used[by_worker], request.counts[by_worker]
        # With keys of 8 or 16 bits, NumPy's stable sort is a radix sort.
        ranked = np.append(used, request.aside)
        rank = np.empty(len(worker_of), np.min_scalar_type(len(ranked)))
        rank[ranked] = np.arange(len(ranked))
        request.begin(rank.take(request.chunks).argsort(kind="stable"))
        workers = worker_of[used]
        cuts = (workers[1:] != workers[:-1]).nonzero()[0] + 1
        start = 0
        for first, last in itertools.pairwise([0, *cuts.tolist(), len(used)] if len(used) else []):
            run = slice(start, start := start + int(counts[first:last].sum()))
            part = WorkerRequest(request, run, used[first:last], counts[first:last])
            parts.setdefault(int(workers[first]), []).append(part)
    return parts


def needed(requests: Sequence[ChunkRequest]) -> np.ndarray:
    """Return the chunks that these requests take from."""
    return np.unique(np.concatenate([np.empty(0, np.intp), *(one.used for one in requests)]))
