"""A file through which a process and its loader workers share state."""

from __future__ import annotations

import os
import tempfile
from multiprocessing.reduction import DupFd
from typing import Any

from dask_torch_data import _forking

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
        _forking.on_fork(self._after_fork, before=lambda: self.own)

    @property
    def own(self) -> int:
        """The descriptor of this process's file."""
        if not self._own:
            self._own.append(_anonymous_file(self._name))  # if threads race, all use the first
        return self._own[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (self._name, DupFd(self.own))

    def _after_fork(self) -> None:
        if self.parent is not None:
            os.close(self.parent)
        self.parent, self._own = self.own, []


def _inherit(name: str, duplicate: Any) -> None:
    _by_name[name].parent = duplicate.detach()


def _anonymous_file(name: str) -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(f"dask-torch-data-{name}")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
