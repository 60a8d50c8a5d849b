"""Where the scheduler has results, and the requests with which its memory manager moves them."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

from dask_torch_data._compat.scheduler import is_running

_FULL = 0.5  # as a share of a worker's memory limit; Dask starts to spill at 0.6


class Capacity(NamedTuple):
    threads: int
    free_bytes: float


class Placement:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def capacities(self) -> dict[str, Capacity]:
        """Return the workers that are running, by address."""
        return {
            worker.address: Capacity(
                worker.nthreads,
                _FULL * (worker.memory_limit or float("inf"))
                - max(worker.memory.process, worker.nbytes),
            )
            for worker in filter(is_running, self._scheduler.workers.values())
        }

    def is_restricted(self, key: Any) -> bool:
        task = self._scheduler.tasks[key]
        return any((task.worker_restrictions, task.host_restrictions, task.resource_restrictions))

    def copy(self, key: Any, worker: str) -> None:
        """Ask a worker to get a copy. Asking again does no harm."""
        self._scheduler.request_acquire_replicas(worker, [key], stimulus_id=_stimulus())

    def drop(self, key: Any, worker: str) -> None:
        """Ask a worker to drop one of several copies. It keeps one that a task is using."""
        self._scheduler.request_remove_replicas(worker, [key], stimulus_id=_stimulus())


def _stimulus() -> str:
    return f"torch-data-spread-{time.time()}"
