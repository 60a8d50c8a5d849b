"""What belongs to a process: forks, deadlines, background threads and anonymous files."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import gc
import inspect
import itertools
import logging
import multiprocessing.context
import operator
import os
import sys
import tempfile
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from multiprocessing.reduction import DupFd
from typing import Any, Protocol, TypeVar, cast

logger = logging.getLogger(__name__)

T = TypeVar("T")
Hook = Callable[[], object]

IDLE_SECONDS = 2.0  # how long memory is kept for a read that may follow
_SHORTEST_PAUSE, _LONGEST_SLEEP = 0.01, 0.25  # seconds
_LINGER = 0.25  # seconds for which a thread waits for more work
_EXIT_SECONDS = 10.0  # for which a job may delay the end of the process
_CLOSE_ON_EXEC = 1


class Forkable(Protocol):
    def after_fork(self) -> None: ...


_before: list[Hook] = []
_in_parent: list[Hook] = []
_in_child: list[Hook] = []
_watched: weakref.WeakSet[Forkable] = weakref.WeakSet()


def on_fork(in_child: Hook, *, before: Hook = tuple, in_parent: Hook = tuple) -> None:
    """Have a module's state reset in every forked child, before any instance is told."""
    _before.append(before)
    _in_parent.append(in_parent)
    _in_child.append(in_child)


def watch(instance: Forkable) -> None:
    """Call ``instance.after_fork()`` in every forked child, for as long as the instance lives."""
    _watched.add(instance)


def spawning() -> bool:
    """Tell whether the pickle being made goes to a process that this one is starting."""
    return multiprocessing.context.get_spawning_popen() is not None


def _call_all(hooks: list[Hook]) -> None:
    with contextlib.ExitStack() as stack:  # which goes on after an error
        for hook in reversed(hooks):
            stack.callback(hook)


os.register_at_fork(
    before=lambda: _call_all(_before),
    after_in_parent=lambda: _call_all(_in_parent),
    after_in_child=lambda: _call_all([*_in_child, *(one.after_fork for one in _watched)]),
)


class Deadline:
    """Expires ``seconds`` after it was made or last renewed."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.renew()

    def renew(self, ago: float = 0.0) -> None:
        """Note that there was progress, now or some seconds ``ago``."""
        self._since, self._pause = time.monotonic() - ago, _SHORTEST_PAUSE

    @property
    def left(self) -> float:
        return max(self._since + self.seconds - time.monotonic(), 0.0)

    @property
    def expired(self) -> bool:
        return not self.left

    def pause(self, check: Callable[[], None] = lambda: None, longest: float = 2.0) -> bool:
        """Sleep before another try, twice as long each time. Return False if it is too late.

        ``check`` is called a few times a second, and may raise to end the wait.
        """
        check()
        if self.expired:
            return False
        end = time.monotonic() + min(self._pause, self.left)
        self._pause = min(2 * self._pause, longest)
        while (rest := end - time.monotonic()) > 0:
            time.sleep(min(rest, _LONGEST_SLEEP))
            check()
        return True


class DaemonExecutor(Executor):
    """Runs jobs in order on up to ``threads`` daemon threads. It needs no shutting down.

    ``ThreadPoolExecutor`` would not do: it keeps idle threads, and Python joins them at exit, so
    Ctrl-C would wait for a fetch from a frozen worker.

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

    def submit(self, function: Callable[..., T], /, *args: object, **kwargs: object) -> Future[T]:
        future: Future[T] = Future()
        call = functools.partial(function, *args, **kwargs)
        with self._changed:
            self._jobs.append(functools.partial(_run, future, call))
            self._changed.notify()
            needs_thread = len(self._jobs) > self._idle and self._started < self._most
            self._started += needs_thread
        if needs_thread:
            thread = threading.Thread(target=self._work, name=self._name, daemon=True)
            try:
                thread.start()
            except RuntimeError:  # the system has none to spare, but a later job may get one
                future.cancel()
                with self._changed:
                    self._started -= 1
                raise
            self._threads.add(thread)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Set `stopping`, and let the threads end as soon as the jobs are done."""
        self.stopping.set()
        with self._changed:
            self._changed.notify_all()
        deadline = Deadline(_EXIT_SECONDS)
        for thread in list(self._threads) if wait else ():
            thread.join(deadline.left)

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


def _run(future: Future[T], call: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
            del future  # or the error's traceback would form a cycle with it


_joined_at_exit: weakref.WeakSet[DaemonExecutor] = weakref.WeakSet()


@atexit.register
def _join_at_exit() -> None:
    for wait, executor in itertools.product((False, True), list(_joined_at_exit)):
        executor.shutdown(wait)


_deadlines: dict[Hook, float] = {}
_timer_is_running = threading.Lock()


def call_when_idle(callback: Hook, seconds: float = IDLE_SECONDS) -> None:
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


def cancel_call(callback: Hook) -> None:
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


on_fork(_after_fork)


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


def memory_file(name: str) -> int:
    """Like ``os.memfd_create``, which conda-forge's builds of Python lack. It needs Linux."""
    library = ctypes.CDLL(None, use_errno=True) if hasattr(os, "O_PATH") else None
    if library is None or not hasattr(library, "memfd_create"):  # which came with glibc 2.27
        raise OSError("this system has no anonymous files")
    if (descriptor := library.memfd_create(name.encode(), _CLOSE_ON_EXEC)) < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return int(descriptor)


_by_name: dict[str, SharedFile] = {}


class SharedFile:
    """Gives every process an anonymous file of its own, and access to that of its parent.

    A forked child inherits the parent's file. A spawned child gets it when this object is in the
    pickle that starts the child. Since no process takes its parent's file for its own, ranks that
    were started by one parent stay apart.
    """

    def __init__(self, name: str) -> None:
        self.parent: int | None = None
        self._name = name
        self._own: list[int] = []
        _by_name[name] = self
        on_fork(self._after_fork, before=lambda: self.own)

    @property
    def own(self) -> int:
        """The descriptor of this process's file."""
        if not self._own:
            self._own.append(_anonymous_file(self._name))  # if threads race, all use the first
        return self._own[0]

    def __reduce__(self) -> tuple[object, ...]:
        return _inherit, (self._name, DupFd(self.own))

    def _after_fork(self) -> None:
        if self.parent is not None:
            os.close(self.parent)
        self.parent, self._own = self.own, []


def _inherit(name: str, duplicate: Any) -> None:
    _by_name[name].parent = duplicate.detach()


def _anonymous_file(name: str) -> int:
    with contextlib.suppress(OSError):
        return memory_file(f"dask-torch-data-{name}")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
