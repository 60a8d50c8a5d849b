"""Where the scheduler has results, how to move them, and which workers are about to go.

Dask's hook comes only after a worker has gone, and its cluster managers close a worker even if
retiring it was refused. So this also wraps three of the scheduler's methods and a policy.
"""

from __future__ import annotations

import functools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.active_memory_manager import ReduceReplicas, Suggestion
from distributed.protocol import Serialized
from distributed.scheduler import WorkerState

from dask_torch_data._shipped.compat.scheduler import Tasks, is_alive, is_running, unpacked

_FULL = 0.5  # as a share of a worker's memory limit; Dask starts to spill at 0.6
_PAUSED = 0.8  # the share at which Dask pauses a worker

_OF_ITS_OWN_ACCORD = "worker-close-gracefully"  # how a worker's request to be retired is marked


class Capacity(NamedTuple):
    threads: int
    free_bytes: float


class Placement:
    def __init__(self, scheduler: Scheduler) -> None:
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

    async def send(self, worker: str, /, op: str, **arguments: object) -> object:
        """Call one of a worker's handlers. The scheduler leaves its replies serialized."""
        handler = getattr(self._scheduler.rpc(worker), op)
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

    def is_restricted(self, key: Key) -> bool:
        task = self._scheduler.tasks[key]
        return any((task.worker_restrictions, task.host_restrictions, task.resource_restrictions))

    def copy(self, keys: list[Key], worker: str) -> None:
        """Ask a worker to get copies. Asking again does no harm."""
        self._scheduler.request_acquire_replicas(worker, keys, stimulus_id=_stimulus())

    def drop(self, key: Key, worker: str) -> None:
        """Ask a worker to drop one of several copies. It keeps one that a task is using."""
        self._scheduler.request_remove_replicas(worker, [key], stimulus_id=_stimulus())


def _stimulus() -> str:
    return f"torch-data-placement-{time.time()}"


class Listener(Protocol):
    def copies_of(self, key: Key) -> int:
        """Return how many copies of a result Dask's memory manager must leave."""

    def spared(self) -> set[str]:
        """Return the workers that an adaptive cluster must not choose to close."""

    def has_anything(self) -> bool:
        """Tell whether an adaptive cluster must keep a worker."""

    def needs_worker(self) -> bool:
        """Tell whether an adaptive cluster should start one more."""

    async def before_leaving(self, workers: set[str], *, can_wait: bool) -> bool:
        """Get ready for workers to go, and tell whether they may.

        They ``can_wait`` if their lifetime is over, so that nobody waits for the answer.
        """

    def after_leaving(self, worker: str) -> None: ...


class _Plugin(SchedulerPlugin):
    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def valid_workers_downscaling(
        self, scheduler: Scheduler, workers: list[WorkerState]
    ) -> list[WorkerState]:
        spared = self._listener.spared()
        return [worker for worker in workers if worker.address not in spared]

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: object) -> None:
        self._listener.after_leaving(worker)


def listen(scheduler: Scheduler, name: str, listener: Listener) -> None:
    """Consult ``listener`` from now on. Nothing of this runs on a worker."""
    if name in scheduler.plugins:
        return
    scheduler.add_plugin(_Plugin(listener), name=name)
    retire, target = scheduler.retire_workers, scheduler.adaptive_target
    to_close = scheduler.workers_to_close

    async def retire_workers(workers: list[str] | None = None, **options: Any) -> object:
        can_wait = (options.get("stimulus_id") or "").startswith(_OF_ITS_OWN_ACCORD)
        if workers is None and options.get("names") is None:  # choose now, and only once
            how = {"close_workers", "remove", "stimulus_id", "names"}
            choice = {key: options.pop(key) for key in options.keys() - how}
            workers = scheduler.workers_to_close(**choice)
        leaving = _addresses(scheduler, options["names"] if workers is None else workers)
        may_go = await listener.before_leaving(leaving, can_wait=can_wait)
        return await retire(workers, **options) if may_go else {}

    def adaptive_target(*arguments: object, **options: object) -> int:
        least = len(scheduler.workers) + 1 if listener.needs_worker() else 0
        return max(target(*arguments, **options), least)

    def workers_to_close(
        *arguments: object, minimum: int | None = None, **options: object
    ) -> object:
        return to_close(*arguments, minimum=minimum or int(listener.has_anything()), **options)

    for method in (retire_workers, adaptive_target, workers_to_close):
        setattr(scheduler, method.__name__, method)
        scheduler.handlers[method.__name__] = method
    for policy in getattr(scheduler.extensions.get("amm"), "policies", ()):
        if isinstance(policy, ReduceReplicas):
            vars(policy)["run"] = functools.partial(_leaving_copies, policy.run, listener)


def _addresses(scheduler: Scheduler, workers: Iterable[object]) -> set[str]:
    """``cluster.scale`` gives names, and the workers of one job have its name and a suffix."""
    given = set(map(str, workers))
    names = {address: str(worker.name) for address, worker in scheduler.workers.items()}
    jobs = given - set(names.values())
    return {
        address
        for address, name in names.items()
        if address in given or name in given or name.rpartition("-")[0] in jobs
    }


def _leaving_copies(
    run: Callable[[], Iterator[Suggestion]], listener: Listener
) -> Iterator[Suggestion]:
    drops: Counter[Key] = Counter()
    for drop in run():
        drops[drop.ts.key] += 1
        if len(drop.ts.who_has) - drops[drop.ts.key] >= listener.copies_of(drop.ts.key):
            yield drop
