"""The on-demand chunks that this process has loaded, and the memory that they are decoded into."""

from __future__ import annotations

import contextlib
import math
import mmap
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import NamedTuple

import numpy as np

from dask_torch_data import _config
from dask_torch_data._context import Cancelled
from dask_torch_data._errors import without_secrets
from dask_torch_data._graph.recipe import Recipe
from dask_torch_data._process import DaemonExecutor, call_when_idle, cancel_call
from dask_torch_data._shipped.chunks.buffers import (
    WORTH_KEEPING,
    Buffer,
    BufferPool,
    ExpiringBufferPool,
    chunk_buffers,
)
from dask_torch_data._shipped.chunks.leases import Leases
from dask_torch_data._shipped.chunks.meta import Chunk, Opened, Schema, opened, schema_of
from dask_torch_data._shipped.chunks.sockets import TICK

_KEEP = 16  # idle slots, since chunks leave the pool several at a time
_MOST_SIZES = 8  # of slots
_MOST_IN_SLOTS = 1 << 33  # bytes of address space for each size of chunk
# Linux merges neighbouring mappings, and refuses to fork if one reserves more than the host has.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


class Loaded(NamedTuple):
    value: Chunk
    schema: Schema
    opened: Opened


# A future for each chunk, so that a chunk that is kept holds on to none that was loaded with it.
Loads = dict[int, Future[Loaded]]


class Lease(NamedTuple):
    loads: Loads
    started: list[int]  # the chunks that were not loaded or loading before
    reads: int  # of storage, which those take


class LocalPool:
    """Loads the chunks that are leased, on threads of its own, and frees the others."""

    def __init__(self, recipe: Recipe, threads: int, memory: int) -> None:
        self.slots = Slots(min(memory // 2, _MOST_IN_SLOTS))
        self._recipe, self._keys = recipe, recipe.keys
        self._lock = threading.RLock()
        self._leases = Leases(_config.seconds("timeout"))
        self._loads: Loads = {}
        self._failed: set[int] = set()  # chunks to load again when they are next asked for
        self._executor = DaemonExecutor(threads, "load")
        self._closed = False

    def lease(self, owner: str, chunks: dict[int, int], spare: int | None) -> Lease:
        """Replace a lease, without waiting for its chunks. See `Leases.update`."""
        with self._lock:
            if self._closed:
                return Lease({}, [], 0)
            kept = self._leases.update(owner, chunks, spare)
            loads = {chunk: self._loads[chunk] for chunk in kept if chunk in self._loads}
            started = [chunk for chunk in chunks if chunk not in loads or chunk in self._failed]
            self._failed.difference_update(started)
            # Sources cut from one stored array have the same chunk positions: read that once.
            together: dict[object, Loads] = {}
            for chunk in started:
                loads[chunk] = together.setdefault(self._keys[chunk][1], {})[chunk] = Future()
            reads = sum(map(self._recipe.count_reads, together.values()))
            for group in together.values():
                self._executor.submit(self._load_unless_cancelled, group)
            for load in set(self._loads.values()) - set(loads.values()):
                load.cancel()
            self._loads = loads
            if loads and not self._leases.owners():
                call_when_idle(self._drop_spare_chunks)
            return Lease({chunk: loads[chunk] for chunk in chunks}, started, reads)

    def if_kept(self, chunks: list[int], each_tick: Callable[[], None]) -> Loads | None:
        """Return the chunks' loads without a lease, if all are in the pool already and succeed."""
        kept = self._loads
        if not kept.keys() >= set(chunks):
            return None
        loads = {chunk: kept[chunk] for chunk in chunks}
        self.wait("", loads, each_tick)
        return None if any(map(has_failed, loads.values())) else loads

    def wait(self, owner: str, loads: Loads, each_tick: Callable[[], None]) -> None:
        """Return when these loads have ended, and keep renewing the owner's lease until then."""
        pending = [load for load in loads.values() if not load.done()]
        while not self._closed and wait(pending, TICK).not_done:
            each_tick()
            with self._lock:
                self._leases.renew(owner)
        if self._closed:
            raise Cancelled

    def close(self) -> None:
        self._closed = True
        cancel_call(self._drop_spare_chunks)
        loads, self._loads = self._loads, {}
        for load in loads.values():
            load.cancel()
        self.slots.clear()

    def _drop_spare_chunks(self) -> None:
        self.lease("", {}, None)

    def _load_unless_cancelled(self, loads: Loads) -> None:
        chunk_buffers.set(self.slots)  # for this thread, which loads nothing else
        if wanted := {i: load for i, load in loads.items() if load.set_running_or_notify_cancel()}:
            self._load(wanted)

    def _load(self, loads: Loads) -> None:
        try:
            values = self._recipe.compute_here(list(loads), threads=False, patient=False)
            results = [Loaded(value, schema_of(value), opened(value)) for value in values]
        except Exception as error:
            for chunk, load in loads.items():
                if len(loads) > 1:  # find the one to blame
                    self._load({chunk: load})
                else:
                    with self._lock:
                        if self._loads.get(chunk) is load:
                            self._failed.add(chunk)
                        load.set_exception(without_secrets(error))
        else:
            for load, result in zip(loads.values(), results, strict=True):
                load.set_result(result)


def has_failed(load: Future[Loaded]) -> bool:
    return load.cancelled() or load.exception() is not None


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
        self._memory = mmap.mmap(-1, size * count, mmap.MAP_PRIVATE | _NO_RESERVE)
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
