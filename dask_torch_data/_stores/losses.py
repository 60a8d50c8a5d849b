"""Keeps a function that crashes its worker from crashing one worker after another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import dask
import numpy as np

from dask_torch_data._stores.request import ChunkRequest, needed


class Losses:
    """The workers that one fetch has lost while they may have been running a user's function."""

    def __init__(self, requests: Sequence[ChunkRequest]) -> None:
        self._requests = requests
        self._workers: set[str] = set()
        self._by_chunk: Counter[int] = Counter()

    def add(self, worker: str, has_chunk: np.ndarray) -> bool:
        """Note that a worker did not deliver, and tell whether that is a new loss."""
        requests = [request for request in self._requests if request.runs_user_code]
        if not requests or worker in self._workers:
            return False
        self._workers.add(worker)
        chunks = needed(requests)
        self._by_chunk.update(chunks[has_chunk[chunks]].tolist())
        return True

    def to_blame(self) -> int | None:
        """Return a chunk that has been on more lost workers than Dask allows a task to be."""
        allowed = dask.config.get("distributed.scheduler.allowed-failures")
        return next((chunk for chunk, lost in self._by_chunk.items() if lost > allowed), None)
