"""Every use of the scheduler's own state, which is not a public interface."""

from __future__ import annotations

import functools
import time
import uuid
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any, TypedDict

from dask._expr import LLGExpr
from dask.typing import Key
from distributed.protocol import Serialized, deserialize, serialize
from distributed.protocol.pickle import dumps
from distributed.protocol.serialize import register_serialization_family
from distributed.scheduler import Scheduler, TaskState, WorkerState

from dask_torch_data._shipped.compat import comm
from dask_torch_data._shipped.compat.tasks import tasks_for

_HEARTBEAT_TIMEOUT = 10.0  # twice Dask's longest interval between heartbeats
_AS_IT_IS = "torch-data-as-it-is"  # a kind of serialization that does nothing
_OURS = "torch_data_"  # how the version of every release begins


class Capacity(TypedDict):
    workers: list[str]
    threads: int
    memory: int  # the total of their limits, or 0 if it is unknown


def packed(value: object) -> Serialized:
    """Pickle a value for the scheduler, without copying the arrays inside it."""
    return Serialized(*serialize(value, ["pickle"], on_error="raise", iterate_collection=False))


def unpacked(value: Serialized) -> Any:
    return deserialize(value.header, value.frames)


class Tasks:
    """The scheduler's tasks. An ``owner`` keeps them alive just as a client does."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        # A graph must come serialized, and unpickling a Zarr array takes as long as a chunk.
        register_serialization_family(_AS_IT_IS, None, lambda header, frames: header["value"])

    async def submit(
        self,
        owner: str,
        keys: list[Key],
        graph: dict[Key, Any],
        annotations: Mapping[str, Any],
        *,
        actors: bool = False,
    ) -> None:
        graph = tasks_for(graph, keys)
        expression = LLGExpr(graph, _determ_token=uuid.uuid4().hex)
        await self.scheduler.update_graph(
            client=owner,
            expr_ser=Serialized({"serializer": _AS_IT_IS, "value": expression}, []),
            keys=set(keys),
            span_metadata={"collections": []},
            internal_priority=None,
            submitting_task=None,
            actors=actors,
            annotations={kind: _by_key(kind, values) for kind, values in annotations.items()},
        )

    def hold(self, owner: str, keys: Iterable[Key]) -> None:
        keys = list(filter(self.known, keys))
        self.scheduler.client_desires_keys(keys, owner)
        # A task that others descend from stays known after its result is freed.
        freed = [key for key in keys if self.scheduler.tasks[key].state == "released"]
        self.scheduler.transitions(dict.fromkeys(freed, "waiting"), f"{owner}-{time.time()}")

    def held(self, owner: str) -> set[Key]:
        client = self.scheduler.clients.get(owner)
        return {task.key for task in client.wants_what} if client else set()

    def release(self, owner: str, keys: Iterable[Key] | None = None) -> None:
        """Let go of some keys, or of all of them and of the owner."""
        if owner not in self.scheduler.clients:
            return
        released = list(self.held(owner) if keys is None else keys)
        self.scheduler.client_releases_keys(released, owner)
        if keys is None:
            del self.scheduler.clients[owner]
            self.scheduler._broker._topics.pop(owner, None)  # its log, which Dask never drops
        for task in filter(None, map(self.scheduler.tasks.get, released)):
            if not task.who_wants:
                for version in self.metas(task.key):
                    del task.metadata[version]

    def retry(self, keys: Iterable[Key]) -> None:
        """Run those of ``keys`` again that have failed, from the step that is to blame."""
        tasks = filter(None, map(self.scheduler.tasks.get, keys))
        if failed := [task.key for task in tasks if task.state == "erred"]:
            self.scheduler.stimulus_retry(failed)

    def restrict(self, key: Key, workers: list[str]) -> None:
        """Let a task run only on these workers, or with none of them, anywhere."""
        task = self.scheduler.tasks.get(key)
        if task is None or (task.worker_restrictions or set()) == set(workers):
            return
        self.scheduler.set_restrictions({key: workers})
        is_misplaced = task.processing_on and task.processing_on.address not in workers
        if task.state == "no-worker" or (workers and is_misplaced):
            self.scheduler.transitions({key: "released"}, f"torch-data-restrict-{time.time()}")

    def is_wanted(self, key: Key) -> bool:
        return bool(getattr(self.scheduler.tasks.get(key), "who_wants", None))

    def made_from(self, keys: list[Key], sources: Container[Key]) -> list[Key]:
        """Return those of ``keys`` that are or descend from ``sources``, or data with no recipe."""
        stack = list(filter(None, map(self.scheduler.tasks.get, keys)))
        ancestors = set(stack)
        while stack:
            stack += (fresh := stack.pop().dependencies - ancestors)
            ancestors |= fresh
        stack = [task for task in ancestors if task.key in sources or not _computable(task)]
        found = set(stack)
        while stack:
            stack += (fresh := (stack.pop().dependents & ancestors) - found)
            found |= fresh
        return [key for key in keys if self.scheduler.tasks.get(key) in found]

    def known(self, key: Key) -> bool:
        """Tell whether a key has a result, or a recipe for one."""
        task = self.scheduler.tasks.get(key)
        return task is not None and (task.state != "released" or _computable(task))

    def dependencies(self, key: Key) -> list[Key]:
        task = self.scheduler.tasks.get(key)
        return [other.key for other in task.dependencies] if task else []

    def metas(self, key: Key) -> dict[str, bytes]:
        """Return the metadata that is attached to a task, by version."""
        attached = getattr(self.scheduler.tasks.get(key), "metadata", None) or {}
        return {name: meta for name, meta in attached.items() if str(name).startswith(_OURS)}

    def meta(self, key: Key, version: str, meta: bytes | None) -> bytes | None:
        """Return a task's first metadata of one version, attaching this if it has none."""
        if meta is not None and (task := self.scheduler.tasks.get(key)):
            task.metadata = task.metadata or {}
            task.metadata.setdefault(version, meta)
        return self.metas(key).get(version, meta)

    def workers_with(self, key: Key) -> list[str]:
        task = self.scheduler.tasks.get(key)
        return sorted(worker.address for worker in task.who_has or ()) if task else []

    def watch(self, keys: list[Key]) -> Callable[[], bool]:
        """Return a quick test of whether all ``keys`` are in memory now, and have not moved since.

        It looks at the keys only if something has changed on the cluster, and runs no Python code
        for each.
        """
        tasks = list(map(self.scheduler.tasks.get, keys))
        if not all(task and task.who_has for task in tasks):
            return lambda: False
        places = attrgetter("who_has")
        distinct: dict[frozenset[WorkerState], frozenset[WorkerState]] = {}
        before = [distinct.setdefault(one, one) for one in map(frozenset, map(places, tasks))]
        state = self._state()
        return lambda: self._state() == state or list(map(places, tasks)) == before

    def on_live_worker(self, key: Key) -> bool:
        task = self.scheduler.tasks.get(key)
        return task is not None and _on_live_worker(task)

    def nbytes(self, key: Key) -> int:
        task = self.scheduler.tasks.get(key)
        return task.get_nbytes() if task else 0

    def failure(self, key: Key) -> tuple[str, bytes | None] | None:
        """Return why a key will never be in memory, as text and as a pickled error."""
        task = self.scheduler.tasks.get(key)
        if task is None or (task.state == "released" and not task.who_wants):
            return "", None
        if task.state != "erred":
            return None
        blamed = task.exception_blame or task
        error = blamed.exception
        try:
            if isinstance(error, Serialized):
                error = unpacked(error)
            error = getattr(error, "data", error)
            if isinstance(error, bytes):
                return blamed.exception_text or "a worker died while computing it", error
            return blamed.exception_text or repr(error), dumps(error)
        except Exception:  # the scheduler need not have the error's class
            return blamed.exception_text, None

    def advancing(self, keys: Iterable[Key]) -> bool:
        """Tell whether a live worker is running a task that these keys wait for or queue behind."""
        working = functools.cache(_working)
        for task in self._unfinished(keys):
            worker = task.processing_on
            if worker and (working(worker) or (task in worker.long_running and is_running(worker))):
                return True
            if task.state == "queued":
                return any(map(working, self.scheduler.workers.values()))
        return False

    def count_unfinished(self, keys: Iterable[Key]) -> int:
        return sum(task.state != "memory" for task in self._unfinished(keys))

    def has_workers(self) -> bool:
        return bool(self.scheduler.workers)

    def capacity(self) -> Capacity:
        workers = self.scheduler.workers
        limits = [worker.memory_limit for worker in workers.values()]
        return {
            "workers": list(workers),
            "threads": sum(worker.nthreads for worker in workers.values()),
            "memory": sum(limits) if all(limits) else 0,
        }

    def idle_timeout(self) -> float | None:
        timeouts = self.scheduler.idle_timeout, comm.idle_timeout(self.scheduler)
        return min(filter(None, timeouts), default=None)

    def stay_awake(self) -> None:
        self.scheduler.idle_since = None
        comm.stay_awake(self.scheduler)

    def _state(self) -> object:
        """Return a value that changes when a task does, or when a result is copied or dropped."""
        held = map(attrgetter("address", "nbytes"), self.scheduler.workers.values())
        return self.scheduler.transition_counter, list(held)

    def _unfinished(self, keys: Iterable[Key]) -> Iterator[TaskState]:
        stack = list(filter(None, map(self.scheduler.tasks.get, keys)))
        seen = set(stack)
        while stack:
            yield (task := stack.pop())
            stack += (fresh := (task.waiting_on or set()) - seen)
            seen |= fresh


def _computable(task: TaskState) -> bool:
    return task.run_spec is not None and not task.has_lost_dependencies


def _working(worker: WorkerState) -> bool:
    """A task that has seceded, or whose input is on a frozen worker, may wait for ever."""
    return is_running(worker) and any(
        task not in worker.long_running and all(map(_on_live_worker, task.dependencies))
        for task in worker.processing
    )


def is_running(worker: WorkerState) -> bool:
    return is_alive(worker) and worker.status.name == "running"


def _on_live_worker(task: TaskState) -> bool:
    return any(map(is_alive, task.who_has or ()))


def is_alive(worker: WorkerState) -> bool:
    return time.time() - worker.last_seen < _HEARTBEAT_TIMEOUT


def _by_key(kind: str, values: Mapping[Key, object]) -> Callable[[Key], object]:
    neutral = {"priority": 0, "retries": 0, "resources": {}, "workers": (), "executor": "default"}
    return lambda key: values.get(key, neutral.get(kind))
