"""Notices when an object arrives in a child process, which has none of its parent's threads."""

from __future__ import annotations

import contextlib
import multiprocessing.context
import os
import weakref
from collections.abc import Callable
from typing import Protocol

Hook = Callable[[], object]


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
