"""The threads that call the functions of ``map_rows``, which all readers share."""

from __future__ import annotations

import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

from dask_torch_data._shipped.chunks.sockets import TICK
from dask_torch_data._threads import DaemonExecutor


class CallFailed(Exception):
    """Its arguments are the number of the call, and the traceback of what that raised."""


class _Job:
    """The calls of one request."""

    def __init__(self, call: Callable[[int], Any], count: int) -> None:
        self.call, self.results = call, [None] * count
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
        call: Callable[[int], Any],
        count: int,
        each_tick: Callable[[], None],
    ) -> list[Any]:
        """Return ``call(i)`` for each ``i`` below ``count``, or raise `CallFailed`.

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
            raise CallFailed(*job.failure)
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
