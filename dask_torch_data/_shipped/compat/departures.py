"""Learns from a scheduler that workers are about to go, and has a say in that.

Dask's hook comes only after a worker has gone, and its cluster managers close a worker even if
retiring it was refused. So this also wraps three of the scheduler's methods and a policy.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from distributed import SchedulerPlugin
from distributed.active_memory_manager import ReduceReplicas

_OF_ITS_OWN_ACCORD = "worker-close-gracefully"  # how a worker's request to be retired is marked


class Listener(Protocol):
    def copies_of(self, key: Any) -> int:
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

    def valid_workers_downscaling(self, scheduler: Any, workers: list[Any]) -> list[Any]:
        spared = self._listener.spared()
        return [worker for worker in workers if worker.address not in spared]

    def remove_worker(self, scheduler: Any, worker: str, **_: Any) -> None:
        self._listener.after_leaving(worker)


def listen(scheduler: Any, name: str, listener: Listener) -> None:
    """Consult ``listener`` from now on. Nothing of this runs on a worker."""
    if name in scheduler.plugins:
        return
    scheduler.add_plugin(_Plugin(listener), name=name)
    retire, target = scheduler.retire_workers, scheduler.adaptive_target
    to_close = scheduler.workers_to_close

    async def retire_workers(workers: Any = None, **options: Any) -> Any:
        can_wait = (options.get("stimulus_id") or "").startswith(_OF_ITS_OWN_ACCORD)
        if workers is None and options.get("names") is None:  # choose now, and only once
            how = {"close_workers", "remove", "stimulus_id", "names"}
            choice = {key: options.pop(key) for key in options.keys() - how}
            workers = scheduler.workers_to_close(**choice)
        leaving = _addresses(scheduler, options["names"] if workers is None else workers)
        may_go = await listener.before_leaving(leaving, can_wait=can_wait)
        return await retire(workers, **options) if may_go else {}

    def adaptive_target(*arguments: Any, **options: Any) -> int:
        least = len(scheduler.workers) + 1 if listener.needs_worker() else 0
        return max(target(*arguments, **options), least)

    def workers_to_close(*arguments: Any, minimum: int | None = None, **options: Any) -> Any:
        return to_close(*arguments, minimum=minimum or int(listener.has_anything()), **options)

    for method in (retire_workers, adaptive_target, workers_to_close):
        setattr(scheduler, method.__name__, method)
        scheduler.handlers[method.__name__] = method
    for policy in getattr(scheduler.extensions.get("amm"), "policies", ()):
        if isinstance(policy, ReduceReplicas):
            vars(policy)["run"] = functools.partial(_leaving_copies, policy.run, listener)


def _addresses(scheduler: Any, workers: Any) -> set[str]:
    """``cluster.scale`` gives names, and the workers of one job have its name and a suffix."""
    given = set(map(str, workers))
    names = {address: str(worker.name) for address, worker in scheduler.workers.items()}
    jobs = given - set(names.values())
    return {
        address
        for address, name in names.items()
        if address in given or name in given or name.rpartition("-")[0] in jobs
    }


def _leaving_copies(run: Callable[[], Iterator[Any]], listener: Listener) -> Iterator[Any]:
    drops: Counter[Any] = Counter()
    for drop in run():
        drops[drop.ts] += 1
        if len(drop.ts.who_has) - drops[drop.ts] >= listener.copies_of(drop.ts.key):
            yield drop
