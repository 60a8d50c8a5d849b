"""The threads that call the functions of ``map_rows``, which all readers share."""

from __future__ import annotations

import threading
import traceback
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

from dask_torch_data._chunks.sockets import TICK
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


class RowThreads:
    """Makes calls on at most ``count`` threads.

    Readers take turns call by call, so a slow function holds up nobody else's for long. Each
    reader's requests are done in their order, so that its first rows come first.
    """

    def __init__(self, count: int, *, runs_torch: bool = False) -> None:
        self._count = count
        self._executor = DaemonExecutor(count, "map", runs_torch=runs_torch)
        self._lock = threading.Lock()
        self._queues: dict[Hashable, deque[_Job]] = {}  # by reader, in the order of their turns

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
        try:
            with self._lock:
                self._queues.setdefault(reader, deque()).append(job)
            for _ in range(min(count, self._count)):
                self._executor.submit(self._work)
            while count and not job.is_over.wait(TICK / 4):
                each_tick()
        finally:
            with self._lock:
                job.waiting.clear()
        if job.failure:
            raise CallFailed(*job.failure)
        return job.results

    def _work(self) -> None:
        while not self._executor.stopping.is_set() and (turn := self._next_turn()):
            job, number = turn
            try:
                job.results[number] = job.call(number)
            except BaseException:  # even SystemExit, which should end no more than this read
                job.failure = job.failure or (number, traceback.format_exc())
            with self._lock:
                job.unfinished -= 1
                if job.failure or not job.unfinished:
                    job.waiting.clear()
                    job.is_over.set()

    def _next_turn(self) -> tuple[_Job, int] | None:
        with self._lock:
            while self._queues:
                jobs = self._queues.pop(reader := next(iter(self._queues)))
                while jobs and not jobs[0].waiting:
                    jobs.popleft()
                if jobs:
                    self._queues[reader] = jobs
                    return jobs[0], jobs[0].waiting.popleft()
            return None
