"""What a source wants from its chunks, and how that is divided between their holders."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dask_torch_data._chunks.meta import ChunkMeta


class ChunkRequest(ABC):
    """Entries to take, each from one chunk: usually rows.

    Parameters
    ----------
    chunks : array of int
        Each entry's chunk, by its number in the home.
    subjects : sequence of str
        What to call each column in an error.
    """

    operation: str

    def __init__(self, chunks: np.ndarray, subjects: Sequence[str] = ()) -> None:
        self.chunks, self.subjects = chunks, subjects
        counts = np.bincount(chunks)
        self.used = counts.nonzero()[0]
        self.counts = counts[self.used]

    @abstractmethod
    def begin(self, order: np.ndarray) -> None:
        """Get ready for the entries to come in this order. A retry begins again."""

    @abstractmethod
    def arguments(self, run: slice) -> tuple[Any, ...]:
        """Return the operation's arguments for one run of that order."""

    @abstractmethod
    def receive(self, run: slice, answer: Any) -> list[memoryview]:
        """Take a run's answer, and return where the bytes that follow it belong."""


class Describe(ChunkRequest):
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
    """The run of one gather that one holder answers."""

    gather: ChunkRequest
    run: slice
    chunks: np.ndarray
    counts: np.ndarray


def divide(
    requests: Sequence[ChunkRequest], worker_of: np.ndarray
) -> dict[int, list[WorkerRequest]]:
    """Sort each gather's entries by holder and then by chunk, and return each holder's shares."""
    shares: dict[int, list[WorkerRequest]] = {}
    for gather in requests:
        by_holder = worker_of[gather.used].argsort(kind="stable")
        used, counts = gather.used[by_holder], gather.counts[by_holder]
        # With keys of 8 or 16 bits, NumPy's stable sort is a radix sort.
        turn = np.empty(len(worker_of), np.min_scalar_type(len(used)))
        turn[used] = np.arange(len(used))
        gather.begin(turn.take(gather.chunks).argsort(kind="stable"))
        holders = worker_of[used]
        cuts = (holders[1:] != holders[:-1]).nonzero()[0] + 1
        start = 0
        for first, last in itertools.pairwise([0, *cuts.tolist(), len(used)] if len(used) else []):
            run = slice(start, start := start + int(counts[first:last].sum()))
            share = WorkerRequest(gather, run, used[first:last], counts[first:last])
            shares.setdefault(int(holders[first]), []).append(share)
    return shares


def needed(requests: Sequence[ChunkRequest]) -> np.ndarray:
    """Return the chunks that these gathers take from."""
    return np.unique(np.concatenate([gather.used for gather in requests]))


def destinations(shares: list[WorkerRequest], answers: list[Any]) -> list[memoryview]:
    return [
        view
        for share, answer in zip(shares, answers, strict=True)
        for view in share.gather.receive(share.run, answer)
    ]
