"""Every use that launching makes of Dask's non-public interfaces, each pinned by a test."""

from __future__ import annotations

from typing import Any


def is_wanted(worker: Any, key: str) -> bool:
    """Tell whether a client still holds the future of a task that runs on ``worker``."""
    task = worker.state.tasks.get(key)
    return task is not None and task.state in ("executing", "long-running")


def drop_topic(topic: str, dask_scheduler: Any) -> None:
    """The scheduler would keep a topic's last thousand events for ever."""
    dask_scheduler._broker._topics.pop(topic, None)
