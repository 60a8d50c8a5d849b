"""Every use of Dask's task specification, layers and expressions, which are not public."""

from __future__ import annotations

import copy
import functools
import itertools
import operator
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import dask.array as da
from dask._task_spec import (
    Alias,
    DataNode,
    GraphNode,
    Task,
    TaskRef,
    _execute_subgraph,
    convert_legacy_graph,
)
from dask.array.chunk import getitem
from dask.base import collections_to_expr, is_dask_collection
from dask.blockwise import Blockwise, optimize_blockwise
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph, Layer
from dask.layers import ArrayBlockIdDep, ArrayChunkShapeDep, ArraySliceDep
from dask.tokenize import tokenize
from dask.typing import DaskCollection, Key
from distributed import Client, Future, futures_of
from fsspec import AbstractFileSystem

from dask_torch_data._compat.readers import Replace, with_contents_replaced
from dask_torch_data._shipped.compat.tasks import (
    EACH_ROW,
    ROW,
    Graph,
    is_pattern,
    is_row,
    key_at,
    renamed,
)

if TYPE_CHECKING:
    import dask.dataframe as dd
    import pandas as pd
    from dask._expr import Expr

__all__ = ["Alias", "DataNode", "Graph", "GraphNode", "Task", "TaskRef"]

Frame: TypeAlias = "dd.DataFrame | dd.Series"
Partition: TypeAlias = "pd.DataFrame | pd.Series"
Annotations = dict[str, dict[Key, object]]

# The label of a `from_map` whose second iterable holds the lengths of its partitions.
WITH_LENGTHS = "read-row-groups"

_sharing = threading.Lock()

_MANY_CHUNKS = 1000  # along axis 0, from which patterns are quicker
_BY_POSITION = (ArraySliceDep, ArrayChunkShapeDep, ArrayBlockIdDep)


def meta_of(collection: DaskCollection) -> Any:
    return collection._meta


def name_of(collection: DaskCollection) -> str:
    return collection._name


def futures_in(collections: Sequence[DaskCollection | object]) -> list[Future]:
    """Return what ``futures_of`` does, which makes every task first."""
    values = [one for one in collections if not is_dask_collection(one)]
    for graph in (one.__dask_graph__() for one in filter(is_dask_collection, collections)):
        for layer in graph.layers.values() if isinstance(graph, HighLevelGraph) else [graph]:
            if not isinstance(layer, Blockwise):
                own = getattr(layer, "mapping", layer).values()
                values += (value for value in own if not isinstance(value, GraphNode))
    return list(futures_of(values))


def optimise(
    collections: Sequence[DaskCollection], tuned: bool = True
) -> tuple[Graph, Annotations, list[list[Key]]]:
    """Optimise arrays together, or frames together. Also return each one's keys.

    Tuning is the stage that joins a frame's small files, and that merges the graphs of arrays.
    It is never left out for a frame that needs it.
    """
    whole = collections_to_expr(list(collections))
    tuned = tuned or needs_tuning(whole)
    expression = (
        whole.optimize() if tuned else whole.simplify().lower_completely().simplify().fuse()
    )
    graph = convert_legacy_graph(expression.__dask_graph__())
    keys = [list(flatten(keys)) for keys in expression.__dask_keys__()]
    return graph, expression.__dask_annotations__(), keys


def needs_tuning(frames: Expr) -> bool:
    """Tell whether frames would have other rows, or lose some, if their files were not joined.

    Some steps draw rows from each partition. Others measure the partitions first, and Dask joins
    the files for that.
    """
    from dask.dataframe.dask_expr._expr import ResolveOverlappingDivisions, Sample, Split
    from dask.dataframe.dask_expr._merge_asof import MergeAsof
    from dask.dataframe.dask_expr._repartition import Repartition
    from dask.dataframe.dask_expr._shuffle import BaseSetIndexSortValues

    draws, measures = (
        Sample | Split,
        ResolveOverlappingDivisions | MergeAsof | BaseSetIndexSortValues,
    )
    return any(
        isinstance(step, draws | measures)
        or (isinstance(step, Repartition) and getattr(step, "partition_size", None))
        for step in frames.walk()
    )


def unfused(graph: Graph, must_show: Callable[[Key], bool]) -> Graph:
    """Take apart fused tasks that would repeat another task's step, or hide a step that must show.

    ``to_dask_array`` fuses a frame's steps, so each array would run them anew, random ones too.
    """
    steps = [_steps(key, task) for key, task in graph.items()]
    runs = Counter(key for own in steps for key, task in own.items() if type(task) is not Alias)
    graph = dict(graph)
    for own in steps:
        if len(own) > 1 and any(runs[key] > 1 or must_show(key) for key in own):
            graph |= own
    return graph


def _steps(key: Key, task: GraphNode) -> Graph:
    """Return a graph that computes ``key`` as ``task`` does, with one key for each step."""
    function = getattr(task, "func", None)
    if getattr(function, "__qualname__", None) == "SortValuesBlockwise.operation":
        named = (f"sort_values-{key[0]}", *key[1:])  # its own name is just "operation"
        return {key: Alias(key, named), named: task.substitute({}, key=named)}
    if function is not _execute_subgraph:
        return {key: task}
    inner, last, names, *inputs = task.args
    given = [one.key if isinstance(one, TaskRef) else None for one in inputs]
    if given != list(names) or not all(isinstance(step, tuple) for step in inner):
        return {key: task}  # its steps have placeholders for keys
    steps: Graph = {key: Alias(key, last)}
    for step, inner_task in inner.items():
        steps |= _steps(step, inner_task)
    return steps


def with_objects_replaced(graph: Graph, replace: Replace) -> Graph:
    """Apply ``replace`` to each function, argument and value, and to what those wrap or hold.

    It also reaches inside fused tasks. A task in which nothing is replaced stays the same object.
    """
    replaced: dict[int, object] = {}

    def visit(node: Any) -> Any:
        if isinstance(node, DataNode):
            value = visit(node.value)
            return node if value is node.value else DataNode(node.key, value)
        if isinstance(node, Task):
            old = [node.func, *node.args, *node.kwargs.values()]
            new = list(map(visit_steps if node.func is _execute_subgraph else visit, old))
            if all(map(operator.is_, new, old)):
                return node
            task, end = copy.copy(node), 1 + len(node.args)
            task.func, task.args = new[0], tuple(new[1:end])
            task.kwargs = dict(zip(node.kwargs, new[end:], strict=True))
            return task
        if id(node) not in replaced:
            replaced[id(node)] = with_contents_replaced(node, replace)
        return replaced[id(node)]

    def visit_steps(part: Any) -> Any:
        """The parts of a fused task are its steps, then keys, and then its inputs."""
        if type(part) is not dict:
            return part if isinstance(part, str | tuple) else visit(part)
        steps = {key: visit(step) for key, step in part.items()}
        return part if all(map(operator.is_, steps.values(), part.values())) else steps

    return {key: visit(task) for key, task in graph.items()}


def objects_in(graph: Graph) -> list[object]:
    """Return all that `with_objects_replaced` reaches."""
    found: list[object] = []

    def note(value: object) -> object:
        found.append(value)
        return value

    with_objects_replaced(graph, note)
    return found


def with_first_steps_through(graph: Graph, run: Callable[..., object]) -> Graph:
    """Have each task that needs no other call ``run(function, *args, **kwargs)`` instead."""
    graph = dict(graph)
    for key, task in graph.items():
        if type(task) is Task and not task.dependencies:
            graph[key] = task = copy.copy(task)
            task.func = functools.partial(run, task.func)
    return graph


def inlined(graph: Graph, keys: set[Key]) -> Graph:
    """Put those of ``keys`` that are plain values into the tasks that use them."""
    values = {key: graph[key] for key in keys if isinstance(graph[key], DataNode)}
    return {
        key: task if type(task) is not Task else task.substitute(values)
        for key, task in graph.items()
    }


def frame_from_pandas(data: Partition, rows: int) -> Frame:
    """Like ``from_pandas`` with no sorting, but columns of objects stay as they are."""
    from dask.dataframe.dask_expr import new_collection
    from dask.dataframe.dask_expr._util import _BackendData
    from dask.dataframe.dask_expr.io import FromPandas

    options = {"chunksize": rows, "sort": False, "pyarrow_strings_enabled": False}
    return new_collection(FromPandas(_BackendData(data.copy()), **options))


def with_objects_kept(frame: Frame) -> Frame:
    """Take off the step by which ``from_map`` and ``from_delayed`` turn all objects into text.

    Dask's setting for that is global, so changing it would affect other threads.
    """
    from dask.dataframe.dask_expr import new_collection
    from dask.dataframe.dask_expr._expr import ArrowStringConversion

    is_converted = isinstance(frame.expr, ArrowStringConversion)
    return new_collection(frame.expr.frame) if is_converted else frame


def frame_over(futures: Mapping[Key, Future], like: Frame) -> Frame:
    """Return a frame like ``like`` whose partitions are these futures, in this order.

    Its name depends on their keys and not on their client, so what is derived from it has the same
    keys in every process.
    """
    divisions = like.divisions if like.npartitions == len(futures) else (None,) * (len(futures) + 1)
    return frame_of(futures, like._meta, divisions)


def frame_of(
    partitions: Mapping[Key, Future | Partition], meta: Partition, divisions: tuple[object, ...]
) -> Frame:
    """Like `frame_over`, for futures or pandas objects, with no frame to copy the rest from."""
    from dask.dataframe.dask_expr import new_collection
    from dask.dataframe.dask_expr.io import FromGraph

    token = tokenize(repr((list(partitions), divisions)), meta)
    operands = partitions, meta, divisions, list(partitions), "published"
    with _sharing:
        # A process has one expression for each name, so this may be one that another client made.
        frame = FromGraph(*operands, _determ_token=token)
        if isinstance(next(iter(partitions.values())), TaskRef):  # as a future is
            frame.operands[0] = _SharedFutures(partitions, frame.operand("layer"))
    return new_collection(frame)


class _SharedFutures(Mapping[Key, Future]):
    """Keeps each client's futures for the same keys alive, and shows those of a running client."""

    def __init__(self, futures: Mapping[Key, Future], earlier: Mapping[Key, object]) -> None:
        others = earlier._by_client if isinstance(earlier, _SharedFutures) else {}
        running = {client: own for client, own in others.items() if client.status == "running"}
        self._by_client: dict[Client, Mapping[Key, Future]] = running
        self._by_client[next(iter(futures.values())).client] = futures

    def _shown(self) -> Mapping[Key, Future]:
        return max(self._by_client.items(), key=lambda item: item[0].status == "running")[1]

    def __getitem__(self, key: Key) -> Future:
        return self._shown()[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self._shown())

    def __len__(self) -> int:
        return len(self._shown())

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (self._shown(),)


def with_lasting_tokens(frame: Frame) -> Frame:
    """Return an equal frame, which has the same keys in every process that makes it.

    The name of ``read_parquet`` depends on its file system's token, which holds the process id.
    """
    from dask.dataframe.dask_expr import new_collection
    from dask.dataframe.dask_expr.io.parquet import ReadParquetFSSpec

    expression = frame.expr
    for step in list(expression.find_operations(ReadParquetFSSpec)):
        old = step._dataset_info["fs"]
        vars(new := object.__new__(type(old))).update(vars(old))
        new._fs_token_ = _lasting_token(old)
        changes = {"_dataset_info_cache": step._dataset_info | {"fs": new}}
        if step.operand("filesystem") is old:
            changes["filesystem"] = new
        expression = expression.substitute(step, step.substitute_parameters(changes))
    return frame if expression is frame.expr else new_collection(expression)


def has_lasting_token(file_system: AbstractFileSystem) -> bool:
    return bool(file_system._fs_token == _lasting_token(file_system))


def _lasting_token(file_system: AbstractFileSystem) -> str:
    return tokenize(type(file_system), file_system.storage_args, file_system.storage_options)


def stored_lengths(frame: Frame) -> list[int] | None:
    """Return the partitions' lengths if they are known without reading them, as for Parquet."""
    from dask.dataframe.dask_expr._expr import Lengths, Literal, Partitions, PartitionsFiltered
    from dask.dataframe.dask_expr.io import FromMap
    from dask.dataframe.dask_expr.io.parquet import ReadParquetFSSpec, ReadParquetPyarrowFS

    for step in frame.expr.walk():
        chosen = isinstance(step, Partitions) or (
            isinstance(step, PartitionsFiltered) and step._filtered
        )
        if chosen or (isinstance(step, ReadParquetPyarrowFS) and step.calculate_divisions):
            return None  # Dask would give the lengths in the order of the files
        if isinstance(step, ReadParquetFSSpec) and "http" in step._dataset_info["fs"].protocol:
            return None  # Dask would open the files with an option that a web server's do not take
    lengths = Lengths(frame.expr).simplify()
    source = lengths.frame if isinstance(lengths, Lengths) else None
    if isinstance(source, FromMap) and source.label == WITH_LENGTHS:
        return list(source.iterables[1])
    return [int(length) for length in lengths.value] if isinstance(lengths, Literal) else None


def share_steps(frames: Sequence[Frame], worth_it: Callable[[Graph], bool]) -> list[Frame]:
    """Return equal frames in which the optimiser cannot copy the chosen common steps.

    It would otherwise give each frame a step of its own, with only that frame's columns.
    """
    from dask.dataframe.dask_expr import from_graph, new_collection

    expressions, done = [frame.expr for frame in frames], set()
    fixed: Graph = {}
    while True:
        walks = [{step._name: step for step in whole.walk()} for whole in expressions]
        common = [
            step
            for number, walk in enumerate(walks)
            for name, step in walk.items()
            if name not in done and any(name in other for other in walks[:number])
        ]
        if not common:
            return list(map(new_collection, expressions))
        step = min(common, key=lambda step: step._depth())
        done.add(step._name)
        ready = step.optimize()
        graph = convert_legacy_graph(ready.__dask_graph__())
        if worth_it({key: graph[key] for key in graph.keys() - fixed.keys()}):
            fixed |= graph
            keys = ready.__dask_keys__()
            stand_in = from_graph(graph, step._meta, ready.divisions, keys, "shared").expr
            expressions = [whole.substitute(step, stand_in) for whole in expressions]


class _Irregular(Exception):
    """The tasks of a layer differ in more than their position."""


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
            places: list[Sequence[object]] = list(map(range, array.numblocks))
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
    pending = [output]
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


def _task_of(layer: Blockwise, key: Key, io_deps: Mapping[str, object]) -> GraphNode:
    """Dask only passes a position on, so it may be that of a pattern."""
    part = layer._cull({key[1:]})
    part.io_deps = io_deps
    return part[key]


def _slicing_pattern(tasks: Graph, key: Key, rows: range) -> GraphNode:
    first: GraphNode = tasks.get(key_at(key, rows[0]))
    second: GraphNode = tasks.get(key_at(key, rows[1]))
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


def _slicing(task: GraphNode) -> tuple[slice | int | None, ...] | None:
    """Return the slices and integers by which a task indexes another's result."""
    if type(task) is Alias:
        return ()
    if type(task) is not Task or task.func is not getitem:
        return None
    source, index = task.args
    is_plain = type(index) is tuple and {*map(type, index)} <= {slice, int, type(None)}
    return index if is_plain and type(source) is TaskRef else None


def _keys(pattern: Key, rows: range) -> Iterator[Key]:
    def along(part: Any) -> Iterable[object]:
        if not is_row(part):
            return itertools.repeat(part, len(rows))
        return range(part[1] + part[2] * rows.start, part[1] + part[2] * rows.stop, part[2])

    return zip(*map(along, pattern), strict=True)
