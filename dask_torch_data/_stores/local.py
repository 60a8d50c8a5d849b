"""Chunks in this process: those in memory, and those that its threads load on demand.

A loader worker never loads a chunk itself, but asks its parent. It would read storage a second
time, and some storage libraries freeze in a forked child.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import shutil
import socket
import tempfile
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from dask.system import CPU_COUNT
from dask.typing import Key
from distributed.system import MEMORY_LIMIT

from dask_torch_data import _process
from dask_torch_data._cluster.connections import ConnectionFailed
from dask_torch_data._context import FetchContext
from dask_torch_data._errors import DataUnavailableError, without_secrets
from dask_torch_data._graph.recipe import Recipe
from dask_torch_data._process import Deadline, call_when_idle
from dask_torch_data._shipped.chunks.buffers import BufferPool
from dask_torch_data._shipped.chunks.meta import (
    Chunk,
    ChunkMeta,
    describe_chunk,
    opened,
    same_schema,
)
from dask_torch_data._shipped.chunks.protocol import Heartbeat, answer, serve
from dask_torch_data._shipped.chunks.sockets import TICK, MessageSocket
from dask_torch_data._shipped.chunks.take import Result
from dask_torch_data._shipped.chunks.trouble import passing_cause
from dask_torch_data._stats import Counters
from dask_torch_data._stores.base import (
    ChunkBackend,
    ChunkRequest,
    OnDemandBackend,
    StoreTimedOut,
    needed,
)
from dask_torch_data._stores.exchange import (
    Find,
    Peer,
    exchange,
    fetch_here,
    operations_of,
    undivided,
)
from dask_torch_data._stores.pool import Loads, LocalPool, Slots, has_failed

if TYPE_CHECKING:
    import pandas

_THREADS, _THREADS_FOR_A_SERVER = 3, 16  # at least; most of the second only wait for replies
_RESERVE_TIMEOUT = 5.0  # seconds; a reservation is only a hint, so a child soon goes on without


class MemoryBackend(ChunkBackend):
    """Chunks that are all in this process's memory."""

    def __init__(self, keys: Sequence[Key], labels: list[str], chunks: Sequence[Chunk]) -> None:
        super().__init__(keys, labels)
        self._opened = list(map(opened, chunks))
        pairs = zip(chunks, self._opened, strict=True)
        self._metas = [describe_chunk(*pair, fingerprinted=False) for pair in pairs]
        self._indexes = [getattr(chunk, "index", None) for chunk in chunks]

    @property
    def place(self) -> str:
        return "memory"

    def joined(self, chunks: Sequence[tuple[MemoryBackend, int]]) -> MemoryBackend:
        joined = MemoryBackend([""] * len(chunks), [], [])._described_as(chunks)
        joined._opened = [backend._opened[chunk] for backend, chunk in chunks]
        return joined

    def describe(self, chunks: Sequence[int]) -> list[ChunkMeta]:
        return [self._metas[chunk] for chunk in chunks]

    def fetch(self, requests: Sequence[ChunkRequest], context: FetchContext) -> None:
        fetch_here(self, requests, self._find, Slots(0).as_one, context)

    def index_of(self, chunk: int) -> pandas.Index:
        return self._indexes[chunk]

    def close(self) -> None:
        self._opened, self._indexes = [], []

    def _find(self, operation: str, ids: np.ndarray) -> list[object]:
        return [self._opened[chunk] for chunk in ids.tolist()]


class LocalOnDemandBackend(OnDemandBackend):
    """Loads chunks in this process or, if ``parent`` is set, reads them from that `LocalServer`."""

    id: str
    parent: str | None  # the path of its socket

    def __init__(self, recipe: Recipe, labels: list[str], is_remote: bool = False) -> None:
        super().__init__(recipe.keys, labels)
        self.threads = max(CPU_COUNT, _THREADS_FOR_A_SERVER if is_remote else _THREADS)
        self._recipe = recipe
        self._load_here()

    def __getstate__(self) -> dict[str, object]:
        state = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        if _process.spawning():
            return {**state, "parent": self.parent or _server.start()}
        return {**state, "parent": None, "_recipe": self._recipe}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if self.parent is None:
            self._load_here()

    def fetch(self, requests: Sequence[ChunkRequest], context: FetchContext) -> None:
        try:
            if self.parent is None:
                self._fetch_here(requests, context)
            else:
                self._fetch_from(self.parent, requests, context)
        except StoreTimedOut:
            context.timed_out = True
            raise

    def reserve(
        self, owner: str, chunks: Sequence[int], spare: int | None, counters: Counters | None = None
    ) -> None:
        reads = 0
        if self.parent is None:
            reads = self._pool.lease(owner, self.sizes(chunks), spare).reads
        else:
            context = FetchContext()
            context.timeout = min(context.timeout, _RESERVE_TIMEOUT)
            on_silence = functools.partial(_check_parent, context)
            with contextlib.suppress(DataUnavailableError), _connection_to(self.parent) as parent:
                parent.send((self.id, "reserve", owner, self.sizes(chunks), spare), on_silence)
                reads = parent.receive(on_silence)
        if counters:
            counters.add(chunk_loads=reads)

    def respond(self, message: Any, heartbeat: Heartbeat) -> Result:
        """Answer a child's message."""
        _, method, *arguments = message
        if method == "reserve":
            return self._pool.lease(*arguments).reads, []
        operations, spare, timeout = arguments
        chunks = sorted({chunk for _, ids, _, _ in operations for chunk in ids.tolist()})
        try:
            with self._leased(chunks, spare, timeout, heartbeat) as (loads, reads):
                find = self._finder(loads)
                return answer(operations, find, BufferPool(keep=0), chunk_loads=reads)
        except Exception as error:
            return ("raised", 0, without_secrets(error)), []

    def index_of(self, chunk: int) -> pandas.Index:
        return self._recipe.compute_here([chunk], threads=False)[0].index

    def close(self) -> None:
        if self.parent is None:
            self._pool.close()
            _server.remove(self)

    def _load_here(self) -> None:
        self.id, self.parent = uuid.uuid4().hex, None
        self._note_capacity(self.threads, MEMORY_LIMIT)
        self._pool = LocalPool(self._recipe, self.threads, self.memory)
        _server.add(self)

    def _fetch_here(self, requests: Sequence[ChunkRequest], context: FetchContext) -> None:
        chunks, spare = needed(requests).tolist(), context.pool_bytes // 2
        if (kept := self._pool.if_kept(chunks, context.check)) is not None:
            # They stay in memory anyway, so referring to their rows costs nothing.
            return fetch_here(self, requests, self._finder(kept), self._pool.slots.as_one, context)
        with self._leased(chunks, spare, context.timeout, context.check) as (loads, reads):
            fetch_here(self, requests, self._finder(loads), None, context)
            context.counters.add(chunk_loads=reads)

    def _fetch_from(
        self, path: str, requests: Sequence[ChunkRequest], context: FetchContext
    ) -> None:
        if parts := undivided(self, requests):
            spare = context.pool_bytes // 2
            message = self.id, "fetch", operations_of(parts), spare, context.timeout
            on_silence = functools.partial(_check_parent, context)
            with _connection_to(path) as parent:
                exchange(self, [Peer(path, parent, parts, lambda _: message, on_silence)], context)

    @contextlib.contextmanager
    def _leased(
        self, chunks: list[int], spare: int, timeout: float, each_tick: Callable[[], None]
    ) -> Iterator[tuple[Loads, int]]:
        """Yield the chunks' loads once all have succeeded, and how many reads this has started."""
        owner, deadline = uuid.uuid4().hex, Deadline(timeout)
        reads, fewest = 0, len(chunks) + 1
        try:
            for attempt in itertools.count():
                loads, started, more = self._pool.lease(owner, self.sizes(chunks), spare)
                reads += more
                self._pool.wait(owner, loads, each_tick)
                if not attempt and any(has_failed(loads[i]) for i in loads.keys() - started):
                    continue  # it began before this read, and its file may have been repaired
                errors = {chunk: error for chunk in chunks if (error := loads[chunk].exception())}
                if not errors:
                    break
                for chunk, error in errors.items():
                    if not passing_cause(error):
                        raise self.failed_error(chunk, repr(error)) from error
                if len(errors) < fewest:
                    fewest = len(errors)
                    deadline.renew()
                if not deadline.pause(each_tick):
                    cause = errors[chunk := min(errors)]
                    raise self.trouble_error(chunk, repr(cause), timeout) from cause
            yield loads, reads
        finally:
            self._pool.lease(owner, {}, spare)

    def _finder(self, loads: Loads) -> Find:
        """Return a way to these chunks, or raise if one is not what it is expected to be."""
        found = {chunk: load.result() for chunk, load in loads.items()}
        for chunk, one in found.items():
            if (expected := self.schemas[chunk]) and not same_schema(one.schema, expected):
                raise self.changed_error(chunk, one.schema)

        def find(operation: str, ids: np.ndarray) -> list[object]:
            chunks = map(found.__getitem__, ids.tolist())
            if operation != "describe":
                return [one.opened for one in chunks]
            return [describe_chunk(one.value, one.opened, fingerprinted=False) for one in chunks]

        return find


class LocalServer:
    """Passes each message of a child on to the backend whose id comes first in it.

    A process has one. It opens when a child is forked or spawned, and closes with its last backend.
    """

    _backends: weakref.WeakValueDictionary[str, LocalOnDemandBackend]
    _listener: socket.socket | None
    _path: str

    def __init__(self) -> None:
        self._reset()
        _process.on_fork(self._after_fork, before=self.start)

    def add(self, backend: LocalOnDemandBackend) -> None:
        self._backends[backend.id] = backend

    def remove(self, backend: LocalOnDemandBackend) -> None:
        with self._lock:
            self._backends.pop(backend.id, None)
            if self._backends or not self._listener:
                return
            path, self._path, self._listener = self._path, "", None
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as sock:
            sock.connect(path)  # wakes the thread that accepts, which then ends
        shutil.rmtree(os.path.dirname(path), ignore_errors=True)

    def start(self) -> str:
        """Listen if there is anything to serve, and return the socket's path."""
        with self._lock:
            if self._listener or not self._backends:
                return self._path
            # A socket's path has room for about 100 bytes. Only this user can enter the folder.
            folder = tempfile.gettempdir() if len(tempfile.gettempdir()) < 60 else "/tmp"
            path = os.path.join(tempfile.mkdtemp(prefix="torch-data-", dir=folder), "socket")
            listener = socket.create_server(path, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
            self._path, self._listener = path, listener
        _start_thread(self._accept, listener)  # without the lock, which a finalizer there may need
        return path

    def _accept(self, listener: socket.socket) -> None:
        with listener:
            while listener is self._listener:
                try:
                    connection = MessageSocket(listener.accept()[0], ticking=False)
                except OSError:  # no descriptor is free, perhaps only for a moment
                    time.sleep(TICK)
                else:
                    _start_thread(serve, connection, self._respond)

    def _respond(self, message: Any, heartbeat: Heartbeat) -> Result:
        if (backend := self._backends.get(message[0])) is None:
            raise ConnectionError("the dataset is closed")  # which ends the connection
        return backend.respond(message, heartbeat)

    def _reset(self) -> None:
        self._lock = threading.RLock()  # reentrant, since a finalizer may call `remove`
        self._backends = weakref.WeakValueDictionary()
        self._listener, self._path = None, ""

    def _after_fork(self) -> None:
        for backend in self._backends.values():
            backend.parent = self._path
        if self._listener:
            self._listener.close()  # or it would still take connections when the parent has died
        _close_idle()
        self._reset()


_server = LocalServer()

_idle: dict[str, list[MessageSocket]] = {}  # a child's connections, by the path that they lead to


@contextlib.contextmanager
def _connection_to(path: str) -> Iterator[MessageSocket]:
    """Lend a child a connection to its parent's server."""
    with contextlib.ExitStack() as on_error:
        try:
            try:
                connection = _idle[path].pop()
                on_error.callback(connection.close)
            except (KeyError, IndexError):
                sock = on_error.enter_context(socket.socket(socket.AF_UNIX))
                connection = MessageSocket(sock, ticking=True)
                sock.connect(path)
            yield connection
        except (OSError, ConnectionFailed) as error:
            raise DataUnavailableError(
                "The process that opened this dataset loads its chunks, but it cannot be reached: "
                f"{error.__cause__ or error}. Keep the dataset open there while its child "
                "processes read."
            ) from error
        on_error.pop_all()
    _idle.setdefault(path, []).append(connection)
    call_when_idle(_close_idle)


def _check_parent(context: FetchContext, silence: float) -> None:
    """Give up on a silent parent. One that waits for a slow load sends heartbeats."""
    context.check()
    if silence >= context.timeout:
        context.timed_out = True
        raise DataUnavailableError(
            "The process that opened this dataset loads its chunks, but it has not answered for "
            f"{silence:g} s. Check that it is not stopped or frozen, or raise torch-data.timeout."
        )


def _close_idle() -> None:
    for connections in list(_idle.values()):
        with contextlib.suppress(IndexError):
            while True:  # one by one, since another thread may be borrowing from this list
                connections.pop().close()


def _start_thread(target: Callable[..., None], *args: object) -> None:
    threading.Thread(target=target, args=args, name="torch-data-server", daemon=True).start()
