"""Remembers which worker to ask for each chunk. It is only a hint: workers check for themselves."""

from __future__ import annotations

import random
import time
from collections.abc import Sequence

import numpy as np

NOWHERE = -1

_SUSPECT_SECONDS = 60.0
_chance = random.SystemRandom()  # spreads readers over the copies, and leaves users' seeds alone


class ChunkLocations:
    """``worker_of[chunk]`` is a position in ``workers``, or `NOWHERE`."""

    def __init__(self, chunks: int) -> None:
        self.worker_of = np.full(chunks, NOWHERE, np.int32)
        self.workers: list[str] = []
        self._numbers: dict[str, int] = {}
        self._suspects: dict[str, float] = {}

    def update(self, chunks: np.ndarray, copies: Sequence[Sequence[str]]) -> np.ndarray:
        """Choose among each chunk's copies, and return a `worker_of` that no thread will change."""
        worker_of = self.worker_of.copy()
        worker_of[chunks] = self.worker_of[chunks] = list(map(self._choose, copies))
        return worker_of

    def forget(self, worker: str) -> None:
        self.worker_of[self.worker_of == self.number(worker)] = NOWHERE

    def suspect(self, worker: str) -> None:
        """Prefer other copies for a while."""
        self._suspects[worker] = time.time() + _SUSPECT_SECONDS

    def has_other(self, worker: str, copies: Sequence[str]) -> bool:
        return any(other != worker and self._trusted(other) for other in copies)

    def _choose(self, copies: Sequence[str]) -> int:
        if len(copies) < 2:
            return self.number(copies[0]) if copies else NOWHERE
        trusted = list(filter(self._trusted, copies))
        if not trusted:
            return self.number(min(copies, key=self._suspects.__getitem__))
        return self.number(_chance.choice(trusted))

    def _trusted(self, worker: str) -> bool:
        return self._suspects.get(worker, 0.0) < time.time()

    def number(self, worker: str) -> int:
        if worker not in self._numbers:
            self.workers.append(worker)  # twice in a race, which does no harm
            self._numbers[worker] = self.workers.index(worker)
        return self._numbers[worker]
