"""Notices when an object arrives in a child process, which has none of its parent's threads."""

from __future__ import annotations

import multiprocessing.context
import os
import weakref
from typing import Protocol


class Forkable(Protocol):
    def after_fork(self) -> None: ...


_watched: weakref.WeakSet[Forkable] = weakref.WeakSet()


def watch(instance: Forkable) -> None:
    """Call ``instance.after_fork()`` in every forked child, for as long as the instance lives."""
    _watched.add(instance)


def spawning() -> bool:
    """Tell whether the pickle being made goes to a process that this one is starting."""
    return multiprocessing.context.get_spawning_popen() is not None


def _tell_the_watched() -> None:
    for instance in list(_watched):
        instance.after_fork()


os.register_at_fork(after_in_child=_tell_the_watched)
