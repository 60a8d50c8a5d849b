"""Chunks in this process: those in memory, and those that its threads load on demand.

A loader worker never loads a chunk itself. It would read storage a second time, and some storage
libraries freeze in a forked child.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import mmap
import threading
import uuid
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any

import numpy as np
from dask.system import CPU_COUNT
from distributed.system import MEMORY_LIMIT

from dask_torch_data import _config, _process
from dask_torch_data._cluster.connections import InProcessConnection, connection_to, server
from dask_torch_data._context import Cancelled, FetchContext
from dask_torch_data._errors import DataUnavailableError, without_secrets
from dask_torch_data._graph.recipe import Recipe
from dask_torch_data._process import DaemonExecutor, Deadline, call_when_idle, cancel_call
from dask_torch_data._shipped.chunks.buffers import (
    WORTH_KEEPING,
    Buffer,
    BufferPool,
    ExpiringBufferPool,
    chunk_buffers,
)
from dask_torch_data._shipped.chunks.leases import Leases
from dask_torch_data._shipped.chunks.meta import (
    ChunkMeta,
    describe_chunk,
    opened,
    same_schema,
    schema_of,
)
from dask_torch_data._shipped.chunks.protocol import Heartbeat, answer
from dask_torch_data._shipped.chunks.sockets import TICK
from dask_torch_data._shipped.chunks.take import Refused, Result
from dask_torch_data._shipped.chunks.trouble import passing_cause
from dask_torch_data._stats import Counters
from dask_torch_data._stores.base import (
    ChunkBackend,
    ChunkRequest,
    MetaRequest,
    OnDemandBackend,
    StoreTimedOut,
    WorkerRequest,
    needed,
)
from dask_torch_data._stores.exchange import exchange_with_one, fetch_here

_KEEP = 16  # idle slots, since chunks leave the pool several at a time
_MOST_SIZES = 8  # of slots

# A future for each chunk, so that a chunk that is kept holds on to none that was loaded with it.
Loads = dict[int, Future[Any]]

_THREADS, _THREADS_FOR_A_SERVER = 3, 16  # at least; most of the second only wait for replies
_MOST_IN_SLOTS = 1 << 33  # bytes of address space for each size of chunk
_RESERVE_TIMEOUT = 5.0  # seconds; a reservation is only a hint, so a child soon goes on without


class Slots(BufferPool):
    """Makes arrays with rows of one size as slots of one array, which may take up to ``nbytes``."""

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes
        self._by_size: dict[tuple[int, int], _EqualSlots] = {}
        self._others = ExpiringBufferPool(_KEEP)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        row = math.prod(shape[1:]) * dtype.itemsize
        size = row, row << (shape[0] - 1).bit_length()  # pages that are not written take no memory
        is_new = size not in self._by_size and len(self._by_size) < _MOST_SIZES
        if is_new and len(shape) > 1 and row * shape[0] in WORTH_KEEPING:
            with contextlib.suppress(OSError):  # as under `ulimit -v`
                self._by_size.setdefault(size, _EqualSlots(size[1], self._nbytes // size[1] + 1))
        return self._by_size.get(size, self._others).empty(shape, dtype)

    def clear(self) -> None:
        for pool in (self._others, *self._by_size.copy().values()):
            pool.clear()

    def as_one(self, chunks: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray] | None:
        """Return an array that holds all of these, and the row at which each begins, if any does.

        They are contiguous, with one dtype and one shape of rows. Their slots are used again as
        soon as nothing refers to the chunks themselves.
        """
        first = chunks[0]
        if len(chunks) == 1:
            return first, np.zeros(1, np.intp)
        addresses = np.array(list(map(_address, chunks)))
        for slots in self._by_size.copy().values():
            starts, rest = np.divmod(addresses - _address(slots.bytes), size := first[:1].nbytes)
            rows = len(slots.bytes) // size
            if not rest.any() and starts.min() >= 0 and starts.max() < rows:
                return np.ndarray((rows, *first.shape[1:]), first.dtype, slots.bytes), starts
        return None


class _EqualSlots(ExpiringBufferPool):
    def __init__(self, size: int, count: int) -> None:
        super().__init__(_KEEP)
        self._size, self._unused = size, list(reversed(range(count)))
        self._memory = mmap.mmap(-1, size * count, mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):  # only some Linux kernels have them
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        self.bytes = np.frombuffer(self._memory, np.uint8)

    def _allocate(self, nbytes: int) -> Buffer:
        try:
            start = self._unused.pop() * self._size
        except IndexError:
            return super()._allocate(nbytes)
        buffer = Buffer(memoryview(self._memory)[start : start + self._size])
        weakref.finalize(
            buffer, _free, self._memory, start, self._size, self._unused
        ).atexit = False
        return buffer


def _free(memory: mmap.mmap, start: int, size: int, unused: list[int]) -> None:
    """Give back the pages that lie wholly in one slot."""
    first, last = start + -start % mmap.PAGESIZE, (start + size) // mmap.PAGESIZE * mmap.PAGESIZE
    memory.madvise(mmap.MADV_DONTNEED, first, last - first)
    unused.append(start // size)


def _address(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])


class MemoryBackend(ChunkBackend):
    def __init__(self, keys: list[Any], labels: list[str], chunks: Sequence[Any]) -> None:
        super().__init__(keys, labels)
        self._opened = list(map(opened, chunks))
        pairs = zip(chunks, self._opened, strict=True)
        self._metas = [describe_chunk(*pair, fingerprinted=False) for pair in pairs]
        self._indexes = [chunk.index if hasattr(chunk, "iloc") else None for chunk in chunks]

    @property
    def place(self) -> str:
        return "memory"

    def joined(self, chunks: Sequence[tuple[Any, int]]) -> MemoryBackend:
        joined = MemoryBackend([None] * len(chunks), [], [])._described_as(chunks)
        joined._opened = [backend._opened[chunk] for backend, chunk in chunks]
        return joined

    def describe(self, chunks: Sequence[int]) -> list[ChunkMeta]:
        return [self._metas[chunk] for chunk in chunks]

    def fetch(self, requests: Sequence[ChunkRequest], context: FetchContext) -> None:
        fetch_here(self, requests, self._find, Slots(0).as_one, context)

    def index_of(self, chunk: int) -> Any:
        return self._indexes[chunk]

    def close(self) -> None:
        self._opened, self._indexes = [], []

    def _find(self, operation: str, ids: np.ndarray) -> list[Any]:
        return [self._opened[chunk] for chunk in ids.tolist()]


class LocalOnDemandBackend(OnDemandBackend):
    """Loads chunks in this process or, if ``parent`` is set, reads them from that `LocalServer`."""

    memory = MEMORY_LIMIT

    id: str
    parent: str | None
    _loads: Loads

    def __init__(self, recipe: Recipe, labels: list[str], is_remote: bool = False) -> None:
        super().__init__(recipe.keys, labels)
        self.threads = max(CPU_COUNT, _THREADS_FOR_A_SERVER if is_remote else _THREADS)
        self._recipe = recipe
        self._load_here()

    def reserve(
        self, owner: str, chunks: Sequence[int], spare: int | None, counters: Counters | None = None
    ) -> None:
        started = 0
        if self.parent is None:
            started = self._update(owner, chunks, spare)[2]
        else:
            context = FetchContext()
            context.timeout = min(context.timeout, _RESERVE_TIMEOUT)
            on_silence = functools.partial(_check_parent, context)
            with contextlib.suppress(DataUnavailableError), connection_to(self.parent) as parent:
                parent.send((self.id, "reserve", owner, list(chunks), spare), on_silence)
                started = parent.receive(on_silence)
        if counters:
            counters.add(chunk_loads=started)

    def fetch(self, requests: Sequence[ChunkRequest], context: FetchContext) -> None:
        try:
            if self.parent is None:
                if found := self._in_the_pool(requests, context):
                    return fetch_here(
                        self,
                        requests,
                        lambda _, chunks: list(map(found.__getitem__, chunks.tolist())),
                        self._slots.as_one,
                        context,
                    )
                here = InProcessConnection(lambda message: self._answer(message, context.check))
                return exchange_with_one(self, requests, here, context)
            with connection_to(self.parent) as parent:
                on_silence = functools.partial(_check_parent, context)
                exchange_with_one(self, requests, parent, context, on_silence)
        except StoreTimedOut:
            context.timed_out = True
            raise

    def message(
        self, parts: list[WorkerRequest], context: FetchContext, with_specs: bool = False
    ) -> Any:
        operations = super().message(parts, context)
        return self.id, "fetch", operations, context.pool_bytes // 2, context.timeout

    def respond(self, message: Any, heartbeat: Heartbeat) -> Result:
        """Answer a child's message."""
        _, method, *arguments = message
        if method == "reserve":
            return self._update(*arguments)[2], []
        try:
            return self._answer(message, heartbeat)
        except Exception as error:
            return ("raised", 0, without_secrets(error)), []

    def index_of(self, chunk: int) -> Any:
        return self._recipe.compute_here([chunk], threads=False)[0].index

    def close(self) -> None:
        if self.parent is None:
            self._closed = True
            server.remove(self)
            cancel_call(self._drop_spare_chunks)
            loads, self._loads = self._loads, {}
            for load in loads.values():
                load.cancel()
            self._slots.clear()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        if _process.spawning():
            return {**state, "parent": self.parent or server.start()}
        return {**state, "parent": None, "_recipe": self._recipe}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.parent is None:
            self._load_here()

    def _load_here(self) -> None:
        self.id, self.parent, self._closed = uuid.uuid4().hex, None, False
        self._lock = threading.RLock()
        self._leases = Leases(_config.seconds("timeout"))
        self._loads, self._slots = {}, Slots(min(self.memory // 2, _MOST_IN_SLOTS))
        self._failed: set[int] = set()  # chunks to load again when they are next asked for
        self._executor = DaemonExecutor(self.threads, "load")
        server.add(self)

    def _in_the_pool(
        self, requests: Sequence[ChunkRequest], context: FetchContext
    ) -> dict[int, Any]:
        """Return the opened chunks if a reservation has them all, so keeping them costs nothing.

        Anything unusual is left to `_answer`, which takes a lease and knows what to raise.
        """
        pool, chunks = self._loads, needed(requests).tolist()
        if any(isinstance(one, MetaRequest) for one in requests) or not pool.keys() >= set(chunks):
            return {}
        self._wait("", [chunk for chunk in chunks if not pool[chunk].done()], pool, context.check)
        with contextlib.suppress(Exception):
            return dict(zip(chunks, self._find(pool, "", np.array(chunks)), strict=True))
        return {}

    def _answer(self, message: Any, each_tick: Callable[[], None]) -> Result:
        """Lease the chunks of one message, wait until they are loaded, and take the rows."""
        _, _, operations, spare, timeout = message
        chunks = sorted({chunk for _, ids, _, _ in operations for chunk in ids.tolist()})
        owner = uuid.uuid4().hex
        try:
            loads, started = self._loaded(owner, chunks, spare, Deadline(timeout), each_tick)
            find = functools.partial(self._find, loads)
            return answer(operations, find, BufferPool(keep=0), chunk_loads=started)
        finally:
            self._update(owner, [], spare)

    def _loaded(
        self,
        owner: str,
        chunks: list[int],
        spare: int,
        deadline: Deadline,
        each_tick: Callable[[], None],
    ) -> tuple[Loads, int]:
        """Return the chunks' loads once all have succeeded, and how many reads this has started."""
        started = 0
        fewest = len(chunks) + 1
        for attempt in itertools.count():
            loads, new, reads = self._update(owner, chunks, spare)
            started += reads
            self._wait(owner, chunks, loads, each_tick)
            if not attempt and any(_has_failed(loads[i]) for i in chunks if i not in new):
                continue  # that load began before this read, and its file may have been repaired
            errors = {chunk: error for chunk in chunks if (error := loads[chunk].exception())}
            if not errors:
                break
            for error in errors.values():
                if not passing_cause(error):
                    raise error
            if len(errors) < fewest:
                fewest = len(errors)
                deadline.renew()
            if not deadline.pause(each_tick):
                cause = errors[chunk := min(errors)].__cause__
                raise self.trouble_error(chunk, repr(cause), deadline.seconds) from cause
        return loads, started

    def _wait(
        self, owner: str, chunks: list[int], loads: Loads, each_tick: Callable[[], None]
    ) -> None:
        while not self._closed and wait([loads[chunk] for chunk in chunks], TICK).not_done:
            each_tick()
            with self._lock:
                self._leases.renew(owner)
        if self._closed:
            raise Cancelled

    def _update(
        self, owner: str, chunks: Sequence[int], spare: int | None
    ) -> tuple[Loads, list[int], int]:
        """Replace a lease. Return its chunks' loads, the chunks that start now, and their reads."""
        with self._lock:
            if self._closed:
                return {}, [], 0
            kept = self._leases.update(owner, self.sizes(chunks), spare)
            loads = {chunk: self._loads[chunk] for chunk in kept if chunk in self._loads}
            started = [i for i in dict.fromkeys(chunks) if i not in loads or i in self._failed]
            self._failed.difference_update(started)
            # Sources cut from one stored array have the same chunk positions: read that once.
            together: dict[Any, Loads] = {}
            for chunk in started:
                loads[chunk] = together.setdefault(self.keys[chunk][1], {})[chunk] = Future()
            reads = sum(map(self._recipe.count_reads, together.values()))
            for group in together.values():
                self._executor.submit(self._load_unless_cancelled, group)
            for load in set(self._loads.values()) - set(loads.values()):
                load.cancel()
            self._loads = loads
            if loads and not self._leases.owners():
                call_when_idle(self._drop_spare_chunks)
            return {chunk: loads[chunk] for chunk in chunks}, started, reads

    def _drop_spare_chunks(self) -> None:
        self._update("", [], None)

    def _load_unless_cancelled(self, loads: Loads) -> None:
        chunk_buffers.set(self._slots)  # for this thread, which loads nothing else
        if wanted := {i: load for i, load in loads.items() if load.set_running_or_notify_cancel()}:
            self._load(wanted)

    def _load(self, loads: Loads) -> None:
        try:
            values = self._recipe.compute_here(list(loads), threads=False, patient=False)
            results = [(value, schema_of(value), opened(value)) for value in values]
        except Exception as error:
            for chunk, load in loads.items():
                if len(loads) > 1:  # find the one to blame
                    self._load({chunk: load})
                else:
                    failure = self.failed_error(chunk, repr(error))
                    failure.__cause__ = without_secrets(error)
                    with self._lock:
                        if self._loads.get(chunk) is load:
                            self._failed.add(chunk)
                        load.set_exception(failure)
        else:
            for load, result in zip(loads.values(), results, strict=True):
                load.set_result(result)

    def _find(self, loads: Loads, operation: str, ids: np.ndarray) -> list[Any]:
        found = []
        for position, chunk in enumerate(ids.tolist()):
            value, schema, content = loads[chunk].result()
            if operation == "describe":
                content = describe_chunk(value, content, fingerprinted=False)
            elif not same_schema(schema, self.schemas[chunk]):
                raise Refused("changed", position, schema)
            found.append(content)
        return found


def _has_failed(load: Future[Any]) -> bool:
    return load.done() and (load.cancelled() or load.exception() is not None)


def _check_parent(context: FetchContext, silence: float) -> None:
    """Give up on a silent parent. One that waits for a slow load sends heartbeats."""
    context.check()
    if silence >= context.timeout:
        context.timed_out = True
        raise DataUnavailableError(
            "The process that opened this dataset loads its chunks, but it has not answered for "
            f"{silence:g} s. Check that it is not stopped or frozen, or raise torch-data.timeout."
        )
