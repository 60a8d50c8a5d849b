"""Finds the results that many chunks have in common, such as the mean in ``x - x.mean()``.

A chunk that is loaded on demand would compute each of them anew, and so read all of the data.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from dask.core import toposort

from dask_torch_data._compat.graph import Alias, DataNode
from dask_torch_data._graph.recipe import Recipe

_MANY = 4


def common_results(recipe: Recipe) -> list[list[Any]]:
    """Return their keys in stages, each of which depends only on the stages before it.

    A result is common if it combines many chunks and is used at many places along axis 0, or if
    it is used at every place. Computing all stages at once would keep the whole of ``x`` in memory
    for ``(x - x.mean()).max()``.
    """
    graph, outputs = recipe.graph, set(recipe.keys)
    everywhere = len(set(map(_place, outputs)))
    used_at = defaultdict(set)
    for key, task in graph.items():
        for dependency in task.dependencies:
            used_at[dependency].add(_place(key))
    if everywhere < 2 or all(len(places) < 2 for places in used_at.values()):
        return []

    stages: defaultdict[int, list[Any]] = defaultdict(list)
    ready_after: dict[Any, int] = {}  # a number of stages
    reads: dict[Any, set[Any]] = {}  # some of the first tasks that it would run again
    dependencies = {key: graph.keys() & task.dependencies for key, task in graph.items()}
    for key in toposort(graph, dependencies):
        stage = ready_after[key] = max(map(ready_after.__getitem__, dependencies[key]), default=0)
        own = reads[key] = set()
        for dependency in dependencies[key]:
            if len(own) < _MANY:
                own |= reads[dependency]
        if not own and not isinstance(graph[key], Alias | DataNode):
            own.add(key)
        enough = min(_MANY, everywhere) if len(own) >= _MANY else max(_MANY, everywhere)
        if own and len(used_at[key]) >= enough and key not in outputs:
            stages[stage].append(key)
            ready_after[key], reads[key] = stage + 1, set()
    return [sorted(stages[stage], key=repr) for stage in sorted(stages)]


def _place(key: Any) -> Any:
    """Return a chunk's position along axis 0."""
    return key[1] if isinstance(key, tuple) and len(key) > 1 else key
