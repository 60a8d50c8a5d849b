"""Walks a graph of tasks: those that some chunks need, and those that can reorder their rows.

One task may stand for those of many chunks. Such a *pattern* has ``(ROW, start, step)`` in its key,
in place of a position. For the chunks at place ``i`` along axis 0, that means ``start + step * i``.

Neither Dask's task specification nor the names by which shuffles are recognised are public.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable

import numpy as np
from dask._task_spec import Alias, DataNode, GraphNode, cull
from dask.typing import Key

Graph = dict[Key, GraphNode]

ROW = "torch-data-row"
EACH_ROW = (ROW, 0, 1)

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


def tasks_for(graph: Graph, keys: Iterable[Key], fused: bool = True) -> Graph:
    """Return the tasks that ``keys`` need. A key with neither task nor pattern is a future's."""
    keys, made = set(keys), Graph()
    for key in keys:
        if key not in graph and type(key) is tuple:
            pattern = (key[0], EACH_ROW, *key[2:])
            if pattern in graph:
                _make(graph, pattern, key[1], made)
    if made and fused:
        import dask.array

        # It also joins a slice to the read before it, so that less is read.
        made = dict(dask.array.optimize(made, list(keys & made.keys())))
    if made:
        keys = keys.union(*(task.dependencies for task in made.values())) - made.keys()
    # Dask's `cull` takes a graph with as many tasks as there are keys to be needed whole.
    return cull(graph, [*keys, *[None] * (len(keys) == len(graph))]) | made


def _make(graph: Graph, pattern: Key, row: int, made: Graph) -> None:
    pending = [pattern]
    while pending:
        task, new = graph[pattern := pending.pop()], {}
        if (key := key_at(pattern, row)) in made:
            continue
        for used in filter(is_pattern, task.dependencies):
            new[used] = key_at(used, row)
            if isinstance(node := graph[used], DataNode):  # it gives each chunk's slices or shape
                new[used] = DataNode(None, node.value[new[used][1:]])
            else:
                pending.append(used)
        made[key] = renamed(task, key, new)


def all_keys(outputs: list[list[Key]]) -> list[Key]:
    """Return the key of every chunk of some collections, in C order."""
    found: list[Key] = []
    for keys in outputs:
        if pattern_rows(keys):
            name, *last = keys[-1]
            found += itertools.product([name], *(range(place + 1) for place in last))
        else:
            found += keys
    return found


def is_row(part: object) -> bool:
    return type(part) is tuple and part[:1] == (ROW,)


def is_pattern(key: Key) -> bool:
    return type(key) is tuple and any(map(is_row, key))


def key_at(key: Key, row: int) -> Key:
    return tuple(part[1] + part[2] * row if is_row(part) else part for part in key)


def pattern_rows(keys: list[Key]) -> int:
    """Return how many places along axis 0 an array's keys stand for, or 0 with no patterns."""
    return keys[-1][1] + 1 if keys and is_pattern(keys[len(keys) // 2]) else 0


def is_read(task: GraphNode, graph: Graph) -> bool:
    """Tell whether a task needs no other, or takes a value that is not in memory, as a store is."""
    if isinstance(task, Alias | DataNode):
        return False
    values = [one.value for key in task.dependencies if isinstance(one := graph.get(key), DataNode)]
    return not task.dependencies or any(
        not (isinstance(one, np.ndarray | tuple | list) or np.isscalar(one) or hasattr(one, "iloc"))
        for one in values
    )


def reads_for(graph: Graph, keys: Iterable[Key]) -> list[Key]:
    """Return the reads of storage that computing ``keys`` takes, as far as the graph shows them."""
    tasks = tasks_for(graph, keys, fused=False)
    return [key for key, task in tasks.items() if is_read(task, tasks)]


def renamed(task: GraphNode, key: Key, new: dict[Key, Key | DataNode]) -> GraphNode:
    """Return ``task`` under ``key``, with ``new`` keys or values for its dependencies."""
    if isinstance(task, Alias):
        return Alias(key, new.get(task.target, task.target))
    return task.substitute({old: new[old] for old in task.dependencies if old in new}, key=key)


def name_of(key: Key) -> str:
    return str(key[0] if isinstance(key, tuple) else key)


def is_shuffle(key: Key) -> bool:
    return name_of(key).startswith(_SHUFFLES)


def reorders(key: Key) -> bool:
    return name_of(key).startswith(_SHUFFLES + _BY_PARTITION)


def mixes_rows(step: str) -> bool:
    """Tell whether one of `shuffles_behind` always moves rows. The others may not."""
    return step.startswith((*_SHUFFLES, "broadcastjoin", "split-broadcastjoin"))


def shuffles_behind(keys: Iterable[Key], dependencies: Callable[[Key], Iterable[Key]]) -> set[str]:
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
