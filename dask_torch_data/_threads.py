"""Threads that wait a moment for more work, since starting one makes the caller wait for it."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable

_LINGER = 0.25  # seconds

Inbox = queue.SimpleQueue[Callable[[], None]]

_idle: list[Inbox] = []
os.register_at_fork(after_in_child=_idle.clear)


def run(job: Callable[[], None]) -> None:
    """Start ``job`` now, on a daemon thread that does nothing else meanwhile."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = Inbox()
        inbox.put(job)
        threading.Thread(target=_work, args=(inbox,), name="torch-data-span", daemon=True).start()
    else:
        inbox.put(job)


def _work(inbox: Inbox) -> None:
    while True:
        try:
            job = inbox.get(timeout=_LINGER)
        except queue.Empty:
            try:
                return _idle.remove(inbox)
            except ValueError:  # `run` has just chosen this thread
                continue
        job()
        del job  # which refers to a dataset's rows
        _idle.append(inbox)
