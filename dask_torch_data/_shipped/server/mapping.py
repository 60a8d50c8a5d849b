"""Runs the function of ``map_rows`` on threads that readers share, and joins its results."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import gc
import pickle
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from dask_torch_data._process import DaemonExecutor
from dask_torch_data._shipped import batching
from dask_torch_data._shipped.chunks.buffers import raw
from dask_torch_data._shipped.chunks.columns import Column
from dask_torch_data._shipped.chunks.extension import objects
from dask_torch_data._shipped.chunks.protocol import Heartbeat
from dask_torch_data._shipped.chunks.sockets import TICK
from dask_torch_data._shipped.chunks.take import Refused, Result, conformed
from dask_torch_data._shipped.compat.comm import has_stopped, threads_of
from dask_torch_data._shipped.server import CALL

if TYPE_CHECKING:
    from distributed import Worker

T = TypeVar("T")
Function = Callable[..., object]  # of a row, and of ``rng`` if it asks for that

_WIDE = 1 << 13  # bytes from which a row is worth moving on its own
_ASK_SECONDS = 1.0  # between questions to the scheduler about functions that are not in use


@dataclasses.dataclass
class _Kept:
    """A function, which stays while it is in use or the scheduler knows one of its holders."""

    function: Function
    holders: set[str] = dataclasses.field(default_factory=set)
    was_used: bool = True


class MapService:
    """Answers the operation ``"map"`` on a Dask worker.

    The answer has the structure of a result. In place of each array stands the whole column, or a
    list of its dtype and shape if its rows follow as bytes.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker, self._loop = worker, asyncio.get_running_loop()
        self._threads = RowThreads(threads_of(worker))
        self._functions: dict[str, _Kept] = {}
        self._watching = asyncio.Lock()

    def perform(
        self, heartbeat: Heartbeat, chunks: Iterable[object], counts: np.ndarray, args: Any
    ) -> Result:
        (holder, token, pickled), offsets, columns, labels, seeds = args
        function = self._function(holder, token, pickled, heartbeat)
        rows = []
        for chunk, picks in zip(chunks, np.split(offsets, counts.cumsum()[:-1]), strict=True):
            rows += _rows_of(chunk, picks.astype(np.intp), columns, labels)
        results = results_of(function, rows, seeds, self._threads, token, heartbeat)
        bulk: list[memoryview] = []

        def column(*values: np.ndarray) -> np.ndarray | list[object]:
            if not (_are_alike(values) and values[0].nbytes >= _WIDE):
                return as_column(*values)
            bulk.extend(map(raw, values))
            return [values[0].dtype, values[0].shape]

        return batching.apply(column, *results), bulk

    def _function(
        self, holder: str, token: str, pickled: bytes | None, heartbeat: Heartbeat
    ) -> Function:
        if (kept := self._functions.get(token)) is None:
            if pickled is None:
                raise Refused("send specs")
            try:  # its imports may take long, so the reader needs heartbeats
                (function,) = self._threads.run(
                    token, lambda _: pickle.loads(pickled), 1, heartbeat
                )
            except Refused as refusal:
                raise Refused("loading failed", *refusal.args[1:]) from None
            kept = self._functions.setdefault(token, _Kept(function))
            asyncio.run_coroutine_threadsafe(self._watch(), self._loop)
        kept.holders.add(holder)
        kept.was_used = True
        return kept.function

    async def _watch(self) -> None:
        """Drop each function once its datasets have closed, however their processes ended."""
        if self._watching.locked():
            return
        async with self._watching:
            while self._functions and not has_stopped(self._worker):
                await asyncio.sleep(_ASK_SECONDS)
                with contextlib.suppress(OSError, RuntimeError):  # the scheduler is out of reach
                    if await self._drop_closed():
                        gc.collect()  # a function is often in a cycle with its globals

    async def _drop_closed(self) -> bool:
        idle = {}
        for token, kept in self._functions.copy().items():
            if not kept.was_used:
                idle[token] = kept
            kept.was_used = False
        if not idle:
            return False
        holders = list(set().union(*(kept.holders for kept in idle.values())))
        call = getattr(self._worker.scheduler, CALL)
        gone = (await call(method="gone", arguments={"owners": holders}))["result"]
        for token, kept in idle.items():
            kept.holders.difference_update(gone)
            if not (kept.holders or kept.was_used):
                del self._functions[token]
        return not idle.keys() <= self._functions.keys()


def results_of(
    function: Function,
    rows: Sequence[object],
    seeds: np.ndarray | None,
    threads: RowThreads,
    reader: Hashable,
    each_tick: Callable[[], None],
) -> list[object]:
    """Return a result for each row, all of one structure. See `RowThreads.run`.

    For each row, ``seeds`` has the key and then the counter of its generator, if the function takes
    one. A refusal gives the number of a row, and the cause.
    """

    def call(number: int) -> object:
        if seeds is None:
            return _as_arrays(function(rows[number]))
        bits = np.random.Philox(counter=seeds[number, 1:], key=int(seeds[number, 0]))
        return _as_arrays(function(rows[number], rng=np.random.Generator(bits)))

    results = threads.run(reader, call, len(rows), each_tick)
    expected = structure_of(results[0])
    for number, result in enumerate(results):
        if (found := structure_of(result)) != expected:
            raise Refused("structures differ", number, structures_differ(found, expected))
    return results


def structure_of(result: object) -> object:
    """Return the tuples and dicts of a result, with ``...`` for each array."""
    return batching.apply(lambda _: ..., result)


def structures_differ(found: object, expected: object) -> str:
    return (
        f"It must return one structure for all rows, but returned {found} for this row and "
        f"{expected} for another. Return the same keys or number of fields each time."
    ).replace("Ellipsis", "array")


def as_column(*values: np.ndarray) -> np.ndarray:
    """Stack arrays of one shape and dtype. Any other values are kept as objects."""
    return batching.stack_arrays(values) if _are_alike(values) else objects(values)


def _are_alike(values: Sequence[np.ndarray]) -> bool:
    if set(map(type, values)) != {np.ndarray}:
        return False
    return len({(value.dtype, value.shape) for value in values}) == 1


def _rows_of(
    chunk: Any, picks: np.ndarray, columns: list[Column], labels: list[Hashable] | None
) -> list[object]:
    """Return rows as a dataset gives them. The function may change them, so they are copies."""
    if batching.is_sparse(chunk):
        rows = chunk[picks]
        rows.data = conformed(rows.data, columns)
        return batching.split(rows)
    fields = [
        batching.take(conformed(values[picks], columns, number), np.arange(len(picks)))
        for number, values in enumerate(chunk if isinstance(chunk, list) else [chunk])
    ]
    return batching.split(dict(zip(labels, fields, strict=True)) if labels else fields[0])


def _as_arrays(result: object) -> object:
    """Return a copy in built-in and NumPy types, since the function may fill its arrays again."""
    if isinstance(result, Mapping) and result:
        return {key: _as_arrays(field) for key, field in result.items()}
    if isinstance(result, tuple) and result:
        return tuple(map(_as_arrays, result))
    if isinstance(result, str | bytes):
        return str(result) if isinstance(result, str) else bytes(result)
    if (array := batching.as_array(result)) is None:
        raise ValueError(
            f"The function returned {result!r:.80}, whose items would be changed to join one "
            "array. Return them as fields of a tuple, or convert them to one type."
        )
    if np.ma.isMaskedArray(result) or array.dtype.hasobject:
        raise TypeError(
            "The function must return arrays, numbers or strings, alone or in a tuple or dict, "
            f"but it returned {result!r:.80}. Return a NumPy array that has no mask and no objects."
        )
    return array.copy()


class _Job:
    """The calls of one request."""

    def __init__(self, call: Callable[[int], object], count: int) -> None:
        self.call = call
        self.results: list[Any] = [None] * count
        self.waiting, self.unfinished = deque(range(count)), count
        self.failure: tuple[int, str] | None = None
        self.is_over = threading.Event()


class _Share:
    """One reader's requests, and the seconds of the threads that it has had."""

    def __init__(self) -> None:
        self.jobs: deque[_Job] = deque()
        self.used = self.last_call = 0.0


class RowThreads:
    """Makes calls on at most ``count`` threads, whose time readers share equally.

    The next call is that of the reader who has had the least time, so a quick function makes many
    calls for each one of a slow function. Each reader's requests are done in their order, so that
    its first rows come first.
    """

    def __init__(
        self, count: int, *, runs_torch: bool = False, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._count, self._clock = count, clock
        self._executor = DaemonExecutor(count, "map", runs_torch=runs_torch)
        self._lock = threading.Lock()
        self._shares: dict[Hashable, _Share] = {}
        self._level = 0.0  # what the reader of the latest call had used. Nobody starts below it

    def run(
        self,
        reader: Hashable,
        call: Callable[[int], T],
        count: int,
        each_tick: Callable[[], None],
    ) -> list[T]:
        """Return ``call(i)`` for each ``i`` below ``count``, or refuse with an ``i`` that raised.

        If ``each_tick`` raises, the calls that have not begun are never made.
        """
        job = _Job(call, count)
        with self._lock:
            share = self._shares.setdefault(reader, _Share())
            share.used = max(share.used, self._level)
            share.jobs.append(job)
        try:
            for _ in range(min(count, self._count)):
                self._executor.submit(self._work)
            while count and not job.is_over.wait(TICK / 4):
                each_tick()
        finally:
            with self._lock:
                share.jobs.remove(job)
                if not any(other.jobs for other in self._shares.values()):
                    self._shares.clear()
        if job.failure:
            raise Refused("call failed", *job.failure)
        return job.results

    def _work(self) -> None:
        while not self._executor.stopping.is_set() and (turn := self._next_turn()):
            share, job, number, expected = turn
            began = self._clock()
            try:
                job.results[number] = job.call(number)
            except BaseException:  # even SystemExit, which should end no more than this read
                job.failure = job.failure or (number, traceback.format_exc())
            with self._lock:
                share.last_call = self._clock() - began
                share.used += share.last_call - expected
                job.unfinished -= 1
                if job.failure or not job.unfinished:
                    job.waiting.clear()
                    job.is_over.set()

    def _next_turn(self) -> tuple[_Share, _Job, int, float] | None:
        """Choose a call, and charge for it at once, or a slow function would take every thread."""
        with self._lock:
            chosen = None
            for reader, share in list(self._shares.items()):
                if job := next((job for job in share.jobs if job.waiting), None):
                    if chosen is None or share.used < chosen[0].used:
                        chosen = share, job
                elif not share.jobs and share.used <= self._level:
                    del self._shares[reader]
            if chosen is None:
                return None
            share, job = chosen
            self._level = max(self._level, share.used)
            share.used += share.last_call
            return share, job, job.waiting.popleft(), share.last_call
