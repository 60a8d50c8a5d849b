"""Uses the layers of Dask's arrays, which are not public, without making a task for each chunk."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import dask.array as da
from dask._task_spec import Alias, DataNode, GraphNode, Task, TaskRef, convert_legacy_graph
from dask.array.chunk import getitem
from dask.base import is_dask_collection
from dask.blockwise import Blockwise, optimize_blockwise
from dask.highlevelgraph import HighLevelGraph, Layer
from dask.layers import ArrayBlockIdDep, ArrayChunkShapeDep, ArraySliceDep
from dask.typing import Key
from distributed import Future, futures_of

from dask_torch_data._shipped.compat.tasks import (
    EACH_ROW,
    ROW,
    Graph,
    is_pattern,
    is_row,
    key_at,
    renamed,
)

_MANY_CHUNKS = 1000  # along axis 0, from which patterns are quicker
_BY_POSITION = (ArraySliceDep, ArrayChunkShapeDep, ArrayBlockIdDep)


class _Irregular(Exception):
    """The tasks of a layer differ in more than their position."""


def futures_in(collections: Sequence[Any]) -> list[Future]:
    """Return what ``futures_of`` does, which makes every task first."""
    values: list[Any] = [one for one in collections if not is_dask_collection(one)]
    for graph in (one.__dask_graph__() for one in filter(is_dask_collection, collections)):
        for layer in graph.layers.values() if isinstance(graph, HighLevelGraph) else [graph]:
            if not isinstance(layer, Blockwise):
                own = getattr(layer, "mapping", layer).values()
                values += (value for value in own if not isinstance(value, GraphNode))
    return list(futures_of(values))


def as_patterns(arrays: Sequence[da.Array]) -> tuple[Graph, list[list[Key]]] | None:
    """Return a graph and each array's keys, if some have many chunks that are all made alike.

    Of those it has the first and last chunks along axis 0, and patterns for the others: see
    `_shipped.compat.tasks`. That covers reading, slicing, and steps that go chunk by chunk.
    """
    lengths = {one.name: one.numblocks[0] for one in arrays if one.ndim}
    lengths = {name: length for name, length in lengths.items() if length >= _MANY_CHUNKS}
    if not lengths:
        return None
    whole = HighLevelGraph.merge(*(one.dask for one in arrays))
    if any(layer.annotations for layer in whole.layers.values()):
        return None
    whole = optimize_blockwise(whole, keys=[one.name for one in arrays])
    patterns: Graph = {}
    ends: Graph = {}
    outputs = []
    try:
        for array in arrays:
            places: list[Any] = list(map(range, array.numblocks))
            if length := lengths.get(array.name):
                middle = range(1, length - 1)
                for key in itertools.product([array.name], [EACH_ROW], *places[1:]):
                    own = _patterns_of(whole, key, middle)
                    patterns |= own
                    for row in 0, length - 1:
                        ends |= _tasks_at(whole, own, row)
                places[0] = [0, EACH_ROW, length - 1]
            outputs.append(list(itertools.product([array.name], *places)))
    except _Irregular:
        return None
    keys = {*itertools.chain(*outputs)}
    keys = keys.union(*(task.dependencies for task in patterns.values())) - patterns.keys()
    others = keys.union(*(task.dependencies for task in ends.values())) - ends.keys()
    names = {key[0] if isinstance(key, tuple) else key for key in others}
    if not names <= whole.layers.keys():
        return None
    graph = dict(da.optimize(whole.cull_layers(names), list(others))) if others else {}
    ends = dict(da.optimize(ends, list(keys & ends.keys())))
    return convert_legacy_graph(graph) | ends | patterns, outputs


def _patterns_of(whole: HighLevelGraph, output: Key, rows: range) -> Graph:
    found: Graph = {}
    pending: list[Any] = [output]
    while pending:
        if (key := pending.pop()) in found:
            continue
        if isinstance(layer := whole.layers.get(key[0]), Blockwise):
            found[key] = task = _task_of(layer, key, io_deps={})
            for used in task.dependencies:
                if isinstance(used, tuple) and (values := layer.io_deps.get(used[0])) is not None:
                    if type(values) not in _BY_POSITION or not is_pattern(used):
                        raise _Irregular
                    found[used] = DataNode(used, values)
        else:
            found[key] = task = _slicing_pattern(getattr(layer, "mapping", {}), key, rows)
        pending += filter(is_pattern, task.dependencies)
    return found


def _tasks_at(whole: HighLevelGraph, patterns: Graph, row: int) -> Graph:
    """Return Dask's own tasks for one place, since a slice may cut the first and last chunk."""
    tasks: Graph = {}
    for pattern, task in patterns.items():
        if not isinstance(task, DataNode):
            key = key_at(pattern, row)
            layer: Layer = whole.layers[key[0]]
            own = (
                _task_of(layer, key, layer.io_deps) if isinstance(layer, Blockwise) else layer[key]
            )
            if not isinstance(own, GraphNode):
                raise _Irregular
            tasks[key] = own
    return tasks


def _task_of(layer: Blockwise, key: Any, io_deps: Any) -> GraphNode:
    """Dask only passes a position on, so it may be that of a pattern."""
    part = layer._cull({key[1:]})
    part.io_deps = io_deps
    return part[key]


def _slicing_pattern(tasks: dict[Any, Any], key: Key, rows: range) -> GraphNode:
    first: Any = tasks.get(key_at(key, rows[0]))
    second: Any = tasks.get(key_at(key, rows[1]))
    if (kind := _slicing(first)) is None or _slicing(second) is None:
        raise _Irregular
    (one,), (other,) = first.dependencies, second.dependencies
    if type(one) is not tuple or len(one) != len(other) or one[0] != other[0]:
        raise _Irregular
    pairs = zip(one, other, strict=True)
    used = tuple(a if a == b else (ROW, a - (b - a) * rows[0], b - a) for a, b in pairs)
    for own, source in zip(_keys(key, rows), _keys(used, rows), strict=False):
        if _slicing(tasks.get(own)) != kind or source not in tasks[own].dependencies:
            raise _Irregular
    if not is_pattern(used):
        raise _Irregular
    return renamed(first, key, {one: used})


def _slicing(task: Any) -> tuple[Any, ...] | None:
    """Return the slices and integers by which a task indexes another's result."""
    if type(task) is Alias:
        return ()
    if type(task) is not Task or task.func is not getitem:
        return None
    source, index = task.args
    is_plain = type(index) is tuple and {*map(type, index)} <= {slice, int, type(None)}
    return index if is_plain and type(source) is TaskRef else None


def _keys(pattern: Any, rows: range) -> Iterator[Key]:
    def along(part: Any) -> Any:
        if not is_row(part):
            return itertools.repeat(part, len(rows))
        return range(part[1] + part[2] * rows.start, part[1] + part[2] * rows.stop, part[2])

    return zip(*map(along, pattern), strict=True)
