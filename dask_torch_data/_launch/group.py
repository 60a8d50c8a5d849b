"""One attempt, as the caller sees it: start the store and the ranks, follow them, stop them."""

from __future__ import annotations

import codecs
import contextlib
import math
import queue
import re
import shutil
import sys
import threading
import time
import traceback
import uuid
from collections import defaultdict
from concurrent.futures import CancelledError
from typing import Any, TextIO

from distributed import Client, Future

from dask_torch_data import _config
from dask_torch_data._compat.client import time_limit
from dask_torch_data._launch import job
from dask_torch_data._launch.placement import Failure, Slot, cluster_lost, from_event
from dask_torch_data._shipped.launch import task
from dask_torch_data._shipping import ByValue

STORE = "store"
PRIORITY = 10**9  # ahead of whatever else waits for a worker's thread
EVENT_POLL_SECONDS = 0.1
WORKER_POLL_SECONDS = 0.5
CAUSE_SECONDS = 10  # how long a secondary failure waits for its cause to be reported
STOP_SECONDS = 20  # how long stopping waits for workers to confirm

LOG_SECONDS = 5  # how often a log gets the state of an unfinished line, such as a progress bar

_CURSOR_UP = re.compile(r"\x1b\[\d*A")


class Group:
    """The processes of one attempt. Leaving the ``with`` block stops them, and waits for that.

    Whatever could block is done by other threads, which put their events on one queue.
    """

    def __init__(self, client: Client, slots: list[Slot], environment: dict[str, str]) -> None:
        self._client = client
        self._config = task.callers_config()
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
                self._client.run_on_scheduler(ByValue(task.drop_topic), self._topic, **limit)


class _Stream:
    """One stream of one process."""

    def __init__(self) -> None:
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.unfinished = ""
        self.shown = ""
        self.since = time.monotonic()


class Console:
    """Keeps lines whole, however they were cut on the way.

    A terminal or notebook shows the latest unfinished line in place, below the finished ones.
    """

    def __init__(self) -> None:
        self._sources: dict[tuple[str, str], _Stream] = defaultdict(_Stream)
        self._drawn: tuple[TextIO, int] | None = None

    def write(self, name: str, stream: str, data: bytes) -> None:
        """Take ``data`` that the process ``name`` wrote to ``"stdout"`` or ``"stderr"``."""
        source = self._sources[name, stream]
        if not source.unfinished:
            source.since = time.monotonic()
        *lines, rest = (source.unfinished + source.decoder.decode(data)).split("\n")
        source.unfinished = _visible(rest) + "\r" * rest.endswith("\r")
        if lines:
            self._print(name, stream, lines)
            source.shown, source.since = "", time.monotonic()

    def refresh(self) -> None:
        """Show the unfinished lines that have changed."""
        for (name, stream), source in self._sources.items():
            text = _visible(source.unfinished)
            if not text or text == source.shown:
                continue
            if _redraws(file := getattr(sys, stream)):
                self._draw(file, f"[{name}] {text}")
            elif time.monotonic() - source.since >= LOG_SECONDS:
                self._print(name, stream, [text])
            else:
                continue
            source.shown, source.since = text, time.monotonic()

    def close(self) -> None:
        for (name, stream), source in self._sources.items():
            if text := _visible(source.unfinished):
                self._print(name, stream, [text])
        self._sources.clear()
        self._erase()

    def _print(self, name: str, stream: str, lines: list[str]) -> None:
        self._erase()
        _emit(getattr(sys, stream), "".join(f"[{name}] {_visible(line)}\n" for line in lines))

    def _draw(self, file: TextIO, text: str) -> None:
        self._erase()
        if file.isatty():  # a line that wraps cannot be erased
            text = text[: shutil.get_terminal_size().columns - 1]
        _emit(file, text)
        self._drawn = file, len(text)

    def _erase(self) -> None:
        if self._drawn:
            file, width = self._drawn
            _emit(file, f"\r{' ' * width}\r")
            self._drawn = None


def _visible(line: str) -> str:
    """Return what the carriage returns in ``line`` leave to be seen."""
    return _CURSOR_UP.sub("", line).rstrip("\r").rpartition("\r")[2]


def _redraws(file: TextIO) -> bool:
    return type(file).__module__.startswith("ipykernel") or file.isatty()


def _emit(file: TextIO, text: str) -> None:
    encoding = getattr(file, "encoding", None) or "utf-8"
    file.write(text.encode(encoding, "replace").decode(encoding))
    file.flush()
