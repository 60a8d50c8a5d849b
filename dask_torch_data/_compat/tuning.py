"""Turns off the step of Dask's optimiser that joins small files, also where Dask has no setting."""

from __future__ import annotations

import functools
from typing import Any

import dask
from packaging.version import Version

_SETTING = "optimization.tune.active"


def without_tuning() -> Any:
    """Return a context in which a frame keeps one partition for each file."""
    if Version(dask.__version__).release < (2026, 1):
        _add_the_setting()
    return dask.config.set({_SETTING: False})


@functools.cache
def _add_the_setting() -> None:
    """Have an older Dask obey the setting. While it is not set, nothing changes."""
    from dask._expr import Expr

    rewrite = Expr.rewrite

    def unless_turned_off(self: Any, kind: str, rewritten: dict[str, Any]) -> Any:
        if kind == "tune" and not dask.config.get(_SETTING, True):
            return self
        return rewrite(self, kind, rewritten)

    Expr.rewrite = unless_turned_off
