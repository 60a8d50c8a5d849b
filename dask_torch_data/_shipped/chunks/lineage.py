"""Finds the steps that a chunk depends on and that can order its rows differently on each run.

They are recognised by the names of Dask's tasks, which are not public.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

# Marks the keys made for one call of `publish`.
PUBLICATION = "-published-"

_SHUFFLES = (
    "shuffle-transfer",
    "hash-join-transfer",
    "zpartd",
    "split-taskshuffle",
    "split-simpleshuffle",
)
# The row order of these steps depends on how the frame is partitioned, and Dask chooses the
# partitions according to the columns that are selected.
_BY_PARTITION = (
    "blockwisemerge",
    "broadcastjoin",
    "split-broadcastjoin",
    "drop_duplicates",
    "sort_index",
    "sort_values",
)


def name_of(key: Any) -> str:
    return str(key[0] if isinstance(key, tuple) else key)


def is_shuffle(key: Any) -> bool:
    return name_of(key).startswith(_SHUFFLES)


def reorders(key: Any) -> bool:
    return name_of(key).startswith(_SHUFFLES + _BY_PARTITION)


def mixes_rows(step: str) -> bool:
    """Tell whether one of `shuffles_behind` always moves rows. The others may not."""
    return step.startswith((*_SHUFFLES, "broadcastjoin", "split-broadcastjoin"))


def shuffles_behind(keys: Iterable[Any], dependencies: Callable[[Any], Iterable[Any]]) -> set[str]:
    """Return names for what decides the row order of ``keys``. Equal sets mean an equal order.

    The names are those of the nearest shuffles that the keys depend on. A shuffle that was
    published twice has run twice, and gets two names. If there is no shuffle, the names give the
    number of partitions in each merge or sort.
    """
    found, seen, stack = set(), set(), [(key, "") for key in keys]
    partitions: dict[str, int] = {}
    while stack:
        key, publication = stack.pop()
        if key in seen:
            continue
        seen.add(key)
        name = name_of(key)
        if PUBLICATION in name:
            publication = name.rpartition(PUBLICATION)[2]
        if is_shuffle(key):
            found.add(name + publication)
            continue
        if name.startswith(_BY_PARTITION) and isinstance(key, tuple) and len(key) > 1:
            step = next(filter(name.startswith, _BY_PARTITION))
            partitions[step] = max(partitions.get(step, 0), key[1] + 1)
        stack += [(dependency, publication) for dependency in dependencies(key)]
    return found or {f"{step} of {count}" for step, count in partitions.items()}
