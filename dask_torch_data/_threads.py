"""Background threads that end when they have no work, and never delay the end of the process.

``ThreadPoolExecutor`` would not do: it keeps idle threads, and Python joins them at exit, so
Ctrl-C would wait for a fetch from a frozen worker.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")

IDLE_SECONDS = 2.0  # how long memory is kept for a read that may follow
_LINGER = 0.25  # seconds for which a thread waits for more work


class DaemonExecutor(Executor):
    """Runs jobs in order on up to ``threads`` daemon threads. It needs no shutting down."""

    def __init__(self, threads: int, name: str) -> None:
        self._most, self._name = threads, f"torch-data-{name}"
        self._jobs: deque[Callable[[], None]] = deque()
        self._changed = threading.Condition()
        self._started = self._idle = 0

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._changed:
            self._jobs.append(functools.partial(_run, future, function, args, kwargs))
            self._changed.notify()
            needs_thread = len(self._jobs) > self._idle and self._started < self._most
            self._started += needs_thread
        if needs_thread:
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
        return future

    def _work(self) -> None:
        while job := self._next_job():
            job()
            del job  # which refers to its result

    def _next_job(self) -> Callable[[], None] | None:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._jobs, _LINGER)
            self._idle -= 1
            if self._jobs:
                return self._jobs.popleft()
            self._started -= 1
            return None


def _run(future: Future[T], function: Callable[..., T], args: Any, kwargs: Any) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)
            del future  # or the error's traceback would form a cycle with it


_deadlines: dict[Callable[[], Any], float] = {}
_timer_is_running = threading.Lock()


def call_when_idle(callback: Callable[[], Any], seconds: float = IDLE_SECONDS) -> None:
    """Call ``callback`` once ``seconds`` have passed since this was last called with it.

    This waits for no lock, so a finalizer may call it.
    """
    _deadlines[callback] = time.monotonic() + seconds
    if _timer_is_running.acquire(blocking=False):
        with contextlib.suppress(RuntimeError):  # Python is shutting down
            threading.Thread(target=_run_timer, name="torch-data-timer", daemon=True).start()


def cancel_call(callback: Callable[[], Any]) -> None:
    _deadlines.pop(callback, None)


def _run_timer() -> None:
    while True:
        while _deadlines:
            time.sleep(_LINGER)
            _call_those_due()
        _timer_is_running.release()
        if not (_deadlines and _timer_is_running.acquire(blocking=False)):
            return


def _call_those_due() -> None:
    for callback, deadline in _deadlines.copy().items():
        if deadline <= time.monotonic() and _deadlines.pop(callback, 0.0):
            try:
                callback()
            except Exception:
                logger.warning("Freeing idle memory failed", exc_info=True)


def _after_fork() -> None:
    global _timer_is_running
    _deadlines.clear()
    _timer_is_running = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
