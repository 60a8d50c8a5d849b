"""Tunable defaults, kept in Dask's configuration under ``torch-data``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import dask
from dask.utils import parse_bytes, parse_timedelta

DEFAULTS: dict[str, Any] = {
    "timeout": "60s",
    "connect-timeout": "5s",
    "read-ahead": "128MiB",
    "prefetch-limit": "256MiB",
    "recipe-limit": "512MiB",
    "shared-memory": True,
    "copies": 2,
    "cache-limit": None,
}

dask.config.update_defaults({"torch-data": DEFAULTS})


def seconds(name: str) -> float:
    """Return the duration ``torch-data.<name>``."""
    return float(_positive(name, parse_timedelta, "duration"))


def nbytes(name: str) -> int:
    """Return the size ``torch-data.<name>``."""
    return int(_positive(name, parse_bytes, "size"))


def nbytes_if_set(name: str) -> int | None:
    """Return the size ``torch-data.<name>``, which may be 0, or ``None`` if it is not set."""
    setting = dask.config.get(f"torch-data.{name}", None)
    return None if setting is None else 0 if setting in (0, "0", "0B") else nbytes(name)


def count(name: str) -> int:
    """Return the number ``torch-data.<name>``."""
    setting = dask.config.get(f"torch-data.{name}", DEFAULTS[name])
    if type(setting) is not int or setting < 1:
        raise ValueError(
            f"torch-data.{name} must be a whole number of 1 or more, but it is {setting!r}. "
            f"Set it to a value such as {DEFAULTS[name]!r}."
        )
    return setting


def flag(name: str) -> bool:
    """Return the switch ``torch-data.<name>``."""
    setting = dask.config.get(f"torch-data.{name}", DEFAULTS[name])
    if isinstance(setting, str):  # from the environment, where Dask parses only Python's spelling
        setting = {"true": True, "false": False}.get(setting, setting)
    if setting not in (True, False):
        raise ValueError(
            f"torch-data.{name} is a switch, but it is {setting!r}. Set it to True or False."
        )
    return bool(setting)


def _positive(name: str, parse: Callable[[Any], float], kind: str) -> float:
    setting = dask.config.get(f"torch-data.{name}", DEFAULTS[name])
    try:
        if (value := parse(setting)) > 0:
            return value
    except (AttributeError, IndexError, KeyError, OverflowError, TypeError, ValueError):
        pass
    raise ValueError(
        f"torch-data.{name} must be a positive, finite {kind}, but it is {setting!r}. "
        f"Set it to a value such as {DEFAULTS[name] or '8GiB'!r}."
    )
