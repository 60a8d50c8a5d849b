"""Where the scheduler has results, and the requests with which its memory manager moves them."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

from distributed.protocol import Serialized

from dask_torch_data._shipped.compat.scheduler import Tasks, is_alive, is_running, unpacked

_FULL = 0.5  # as a share of a worker's memory limit; Dask starts to spill at 0.6
_PAUSED = 0.8  # the share at which Dask pauses a worker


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

    def is_open(self) -> bool:
        return self._scheduler.status.name == "running"

    def alive(self) -> set[str]:
        """Return the workers that have been heard from lately."""
        return {worker.address for worker in filter(is_alive, self._scheduler.workers.values())}

    def answering(self) -> set[str]:
        """Return those of them that are running or paused, rather than closing."""
        workers = self._scheduler.workers
        return {one for one in self.alive() if workers[one].status.name in ("running", "paused")}

    def is_any_starting(self) -> bool:
        """Tell whether a worker has registered, and has yet to say that it is running."""
        workers = self._scheduler.workers
        return any(workers[one].status.name == "init" for one in self.alive())

    def loads(self) -> dict[str, int]:
        """Return the bytes of the results on each worker that is running."""
        running = filter(is_running, self._scheduler.workers.values())
        return {worker.address: worker.nbytes for worker in running}

    def room(self, address: str) -> float:
        """Return how many more bytes a worker can hold, once it has spilled its results."""
        worker = self._scheduler.workers[address]
        return _PAUSED * (worker.memory_limit or float("inf")) - worker.memory.unmanaged

    async def send(self, worker: str, message: dict[str, Any]) -> Any:
        """Call one of a worker's handlers. The scheduler leaves its replies serialized."""
        arguments = dict(message)
        handler = getattr(self._scheduler.rpc(worker), arguments.pop("op"))
        if not isinstance(reply := await handler(**arguments), dict):
            return reply
        return {
            name: unpacked(one) if isinstance(one, Serialized) else one
            for name, one in reply.items()
        }

    async def start_actor(self, key: str, like: str, worker: str, owner: str) -> None:
        """Run the task of the actor ``like`` again, under a new key."""
        graph = {key: self._scheduler.tasks[like].run_spec.substitute({}, key=key)}
        annotations = {"workers": {key: [worker]}, "priority": {key: 1_000_000}}
        await Tasks(self._scheduler).submit(owner, [key], graph, annotations, actors=True)

    def end_actor(self, key: str, owner: str) -> None:
        """Remove an actor from its worker. If others than ``owner`` want it, it has failed."""
        Tasks(self._scheduler).release(owner, [key])
        if getattr(self._scheduler.tasks.get(key), "state", None) == "memory":
            self._scheduler.transitions({key: "released"}, _stimulus())

    def is_restricted(self, key: Any) -> bool:
        task = self._scheduler.tasks[key]
        return any((task.worker_restrictions, task.host_restrictions, task.resource_restrictions))

    def copy(self, keys: list[Any], worker: str) -> None:
        """Ask a worker to get copies. Asking again does no harm."""
        self._scheduler.request_acquire_replicas(worker, keys, stimulus_id=_stimulus())

    def drop(self, key: Any, worker: str) -> None:
        """Ask a worker to drop one of several copies. It keeps one that a task is using."""
        self._scheduler.request_remove_replicas(worker, [key], stimulus_id=_stimulus())


def _stimulus() -> str:
    return f"torch-data-placement-{time.time()}"
