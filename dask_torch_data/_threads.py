"""Background threads that end when they have no work, and never delay the end of the process.

``ThreadPoolExecutor`` would not do: it keeps idle threads, and Python joins them at exit, so
Ctrl-C would wait for a fetch from a frozen worker.
"""

from __future__ import annotations

import atexit
import functools
import gc
import inspect
import itertools
import logging
import operator
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar, cast

from dask_torch_data import _forking

logger = logging.getLogger(__name__)

T = TypeVar("T")

IDLE_SECONDS = 2.0  # how long memory is kept for a read that may follow
_LINGER = 0.25  # seconds for which a thread waits for more work
_EXIT_SECONDS = 10.0  # for which a job may delay the end of the process


class DaemonExecutor(Executor):
    """Runs jobs in order on up to ``threads`` daemon threads. It needs no shutting down.

    A daemon thread that returns from torch while Python exits aborts the process. So an executor
    that ``runs_torch`` is shut down at exit, and waited for. Its jobs should watch `stopping`.
    """

    def __init__(self, threads: int, name: str, *, runs_torch: bool = False) -> None:
        self.stopping = threading.Event()
        self._threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        if runs_torch:
            _joined_at_exit.add(self)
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
            thread = threading.Thread(target=self._work, name=self._name, daemon=True)
            thread.start()
            self._threads.add(thread)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Set `stopping`, and let the threads end as soon as the jobs are done."""
        self.stopping.set()
        with self._changed:
            self._changed.notify_all()
        deadline = time.monotonic() + _EXIT_SECONDS
        for thread in list(self._threads) if wait else ():
            thread.join(max(deadline - time.monotonic(), 0))

    def _work(self) -> None:
        while job := self._next_job():
            job()
            del job  # which refers to its result

    def _next_job(self) -> Callable[[], None] | None:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._jobs or self.stopping.is_set(), _LINGER)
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


_joined_at_exit: weakref.WeakSet[DaemonExecutor] = weakref.WeakSet()


@atexit.register
def _join_at_exit() -> None:
    for wait, executor in itertools.product((False, True), list(_joined_at_exit)):
        executor.shutdown(wait)


_deadlines: dict[Callable[[], Any], float] = {}
_timer_is_running = threading.Lock()


def call_when_idle(callback: Callable[[], Any], seconds: float = IDLE_SECONDS) -> None:
    """Call ``callback`` once ``seconds`` have passed since this was last called with it.

    This waits for no lock, so a finalizer may call it.
    """
    if sys.is_finalizing():  # a thread would never start
        return
    _deadlines[callback] = time.monotonic() + seconds
    if _timer_is_running.acquire(blocking=False):
        try:
            threading.Thread(target=_run_timer, name="torch-data-timer", daemon=True).start()
        except RuntimeError:  # Python is shutting down, or has no thread to spare
            _timer_is_running.release()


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
    _joined_at_exit.clear()
    _timer_is_running = threading.Lock()


_forking.on_fork(_after_fork)


def _without_collecting(function: Callable[[], T]) -> T:
    """Call a built-in function with the garbage collector off. No thread can run in between."""
    was_enabled, _, result = map(operator.call, (gc.isenabled, gc.disable, function))
    if was_enabled:
        gc.enable()
    return cast(T, result)


# These versions freeze for good if a thread starts or ends while a collection interrupts this
# function (CPython's gh-106883). Dask's profiler keeps calling it, and our threads come and go.
if (3, 11) <= sys.version_info < (3, 11, 9) and inspect.isbuiltin(sys._current_frames):
    sys._current_frames = functools.partial(_without_collecting, sys._current_frames)
