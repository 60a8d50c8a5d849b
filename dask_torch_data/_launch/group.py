"""One attempt, as the caller sees it: start the store and the ranks, follow them, stop them."""

from __future__ import annotations

import contextlib
import math
import queue
import threading
import time
import traceback
import uuid
from concurrent.futures import CancelledError
from typing import Any

from distributed import Client, Future

from dask_torch_data import _config
from dask_torch_data._compat.client import time_limit
from dask_torch_data._launch import internals, job, task
from dask_torch_data._launch.environment import callers_config
from dask_torch_data._launch.failure import Failure, cluster_lost, from_event
from dask_torch_data._launch.output import Console
from dask_torch_data._launch.placement import Slot
from dask_torch_data._shipping import ByValue

STORE = "store"
PRIORITY = 10**9  # ahead of whatever else waits for a worker's thread
EVENT_POLL_SECONDS = 0.1
WORKER_POLL_SECONDS = 0.5
CAUSE_SECONDS = 10  # how long a secondary failure waits for its cause to be reported
STOP_SECONDS = 20  # how long stopping waits for workers to confirm


class Group:
    """The processes of one attempt. Leaving the ``with`` block stops them, and waits for that.

    Whatever could block is done by other threads, which put their events on one queue.
    """

    def __init__(self, client: Client, slots: list[Slot], environment: dict[str, str]) -> None:
        self._client = client
        self._config = callers_config()
        self._environment = environment
        self._id = uuid.uuid4().hex
        self._topic = f"torch-data-launch-{self._id}"
        self._ranks = {f"rank {rank}": rank for rank in range(len(slots))}
        self._slots = {STORE: slots[0], **dict(zip(self._ranks, slots, strict=True))}
        self._console = Console()
        self._events: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._stopping = False
        self._cluster_is_gone = False
        self._futures: dict[str, Future] = {}
        self._queued: dict[str, float] = {}  # since when
        self._running: set[str] = set()
        self._results: dict[str, bytes] = {}
        self._failures: dict[str, Failure] = {}

    def __enter__(self) -> Group:
        events = self._events
        self._client.subscribe_topic(self._topic, lambda event: events.put(event[1]))
        threading.Thread(
            target=self._watch_workers, name="launch-watch-workers", daemon=True
        ).start()
        return self

    def run(self, packed: bytes, deadline: float) -> list[bytes]:
        """Return the ranks' pickled results, or raise a `Failure` or `TimeoutError`."""
        timeout = _config.seconds("timeout")
        raise_at = math.inf
        self._submit(STORE, None, {})
        while len(self._results) < len(self._ranks):
            event = self._next_event()
            if self._cluster_is_gone:
                raise cluster_lost()
            if "port" in event:
                self._start_ranks(packed, event["port"])
            now = time.monotonic()
            if self._failures:
                raise_at = min(raise_at, now + CAUSE_SECONDS, deadline)
                first = min(self._failures.values(), key=lambda failure: failure.secondary)
                all_reported = self._ranks.keys() <= {*self._results, *self._failures}
                if not first.secondary or all_reported or now > raise_at:
                    raise first
            elif now > deadline:
                raise TimeoutError
            for name, since in self._queued.items():
                if now - since > timeout:
                    raise Failure(
                        f"Starting a rank takes one of a Dask worker's threads for a moment, but "
                        f"{self._slots[name].worker.address} had none free for {timeout:g} s. "
                        "Let its tasks finish, or raise torch-data.timeout.",
                        self._ranks.get(name),
                    )
        return [self._results[name] for name in self._ranks]

    def __exit__(self, *exception: object) -> None:
        self._stopping = True
        try:
            for future in self._futures.values():
                future.release()
            deadline = time.monotonic() + STOP_SECONDS
            while time.monotonic() < deadline and not self._cluster_is_gone:
                if not self._next_event() and not self._running:
                    break
        finally:
            self._closed.set()
            self._console.close()
            self._drop_topic()

    def _start_ranks(self, packed: bytes, port: int) -> None:
        rendezvous = {
            "MASTER_ADDR": self._slots[STORE].worker.host,
            "MASTER_PORT": str(port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
        }
        # The job is sent once, to a worker whose versions have been checked, and shared from there.
        where = {"workers": [self._slots[STORE].worker.address], "priority": PRIORITY}
        shared = self._client.submit(bytes, packed, key=f"launch-job-{self._id}", **where)
        for name in self._ranks:
            self._submit(name, shared, rendezvous)
        shared.release()

    def _submit(self, name: str, packed: Future | None, rendezvous: dict[str, str]) -> None:
        slot = self._slots[name]
        key = f"launch-{name.replace(' ', '-')}-{self._id}"
        spec = task.Spec(
            name=name,
            key=key,
            topic=self._topic,
            worker_id=slot.worker.id,
            programs=job.programs("store" if name == STORE else "rank"),
            environment={**self._environment, **rendezvous, **slot.environment},
            config=self._config,
            backend=slot.backend,
            threads=slot.threads,
        )
        where = {"workers": [slot.worker.address], "priority": PRIORITY}
        future = self._client.submit(ByValue(task.run_process), spec, packed, key=key, **where)
        self._futures[name] = future
        self._queued[name] = time.monotonic()
        threading.Thread(target=self._collect, args=(name, future), name=key, daemon=True).start()

    def _next_event(self) -> dict[str, Any]:
        """Record the next event and return it, or return ``{}`` if none comes soon."""
        try:
            event = self._events.get(timeout=EVENT_POLL_SECONDS)
        except queue.Empty:
            event = {}
        name = event.get("name", "")
        match event.get("kind"):
            case "started":
                self._queued.pop(name, None)
                self._running.add(name)
            case "output":
                self._console.write(name, event["stream"], event["data"])
            case "finished":
                self._results[name] = event["result"]
                self._futures[name].release()
            case "ended":
                self._running.discard(name)
            case "cluster-gone":
                self._cluster_is_gone = True
            case "raised" | "exited" | "crashed" | "lost" if name not in self._results:
                address = self._slots[name].worker.address
                self._failures.setdefault(name, from_event(event, self._ranks.get(name), address))
        self._console.refresh()
        return event

    def _collect(self, name: str, future: Future) -> None:
        try:
            if (result := future.result()) is not None:
                self._events.put({"name": name, "kind": "finished", "result": result})
        except (Exception, CancelledError) as error:
            if self._stopping:  # we released the future ourselves
                return
            if isinstance(error, CancelledError) or self._client.status != "running":
                self._events.put({"kind": "cluster-gone"})
            else:
                details = {"error": repr(error), "traceback": traceback.format_exc()}
                self._events.put({"name": name, "kind": "crashed", **details})

    def _watch_workers(self) -> None:
        """Notice lost workers, since Dask would keep their tasks waiting for them to come back."""
        present = {name: self._slots[name].worker.address for name in [*self._ranks, STORE]}
        while not self._closed.wait(WORKER_POLL_SECONDS):
            try:
                workers = self._client.nthreads(**time_limit())
            except Exception:
                self._events.put({"kind": "cluster-gone"})
                return
            for name in [name for name, address in present.items() if address not in workers]:
                del present[name]
                self._events.put({"name": name, "kind": "lost"})
                self._events.put({"name": name, "kind": "ended"})

    def _drop_topic(self) -> None:
        with contextlib.suppress(Exception):  # cleaning up must not hide the launch's outcome
            if not self._cluster_is_gone:
                limit = time_limit(_config.seconds("connect-timeout"))
                self._client.run_on_scheduler(ByValue(internals.drop_topic), self._topic, **limit)
