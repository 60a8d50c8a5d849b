"""Finds the shuffles that a chunk comes from, whose row order differs from run to run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

# Marks the keys made for one call of `publish`.
PUBLICATION = "-published-"

_SHUFFLES = ("shuffle-transfer", "hash-join-transfer", "zpartd")


def name_of(key: Any) -> str:
    return str(key[0] if isinstance(key, tuple) else key)


def is_shuffle(key: Any) -> bool:
    return name_of(key).startswith(_SHUFFLES)


def shuffles_behind(keys: Iterable[Any], dependencies: Callable[[Any], Iterable[Any]]) -> set[str]:
    """Name the runs of the nearest shuffles behind ``keys``: two publications are two runs."""
    found, seen, stack = set(), set(), [(key, "") for key in keys]
    while stack:
        key, publication = stack.pop()
        if key in seen:
            continue
        seen.add(key)
        if PUBLICATION in name_of(key):
            publication = name_of(key).rpartition(PUBLICATION)[2]
        if is_shuffle(key):
            found.add(name_of(key) + publication)
        else:
            stack += [(dependency, publication) for dependency in dependencies(key)]
    return found
