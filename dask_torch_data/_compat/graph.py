"""Every use of Dask's task specification and expressions, which are not public interfaces."""

from __future__ import annotations

import copy
import functools
import operator
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from dask._task_spec import (
    Alias,
    DataNode,
    GraphNode,
    Task,
    TaskRef,
    _execute_subgraph,
    convert_legacy_graph,
)
from dask.base import collections_to_expr
from dask.core import flatten
from dask.tokenize import tokenize
from dask.typing import DaskCollection, Key

from dask_torch_data._shipped.compat.tasks import Graph

__all__ = ["Alias", "DataNode", "Graph", "GraphNode", "Task", "TaskRef"]

Annotations = dict[str, dict[Any, Any]]

# The label of a `from_map` whose second iterable holds the lengths of its partitions.
WITH_LENGTHS = "read-row-groups"

_sharing = threading.Lock()


def optimise(
    collections: Sequence[DaskCollection], tuned: bool = True
) -> tuple[Graph, Annotations, list[list[Key]]]:
    """Optimise arrays together, or frames together. Also return each one's keys.

    Tuning is the stage that joins a frame's small files, and that merges the graphs of arrays.
    """
    whole = collections_to_expr(list(collections))
    expression = (
        whole.optimize() if tuned else whole.simplify().lower_completely().simplify().fuse()
    )
    graph = convert_legacy_graph(expression.__dask_graph__())
    keys = [list(flatten(keys)) for keys in expression.__dask_keys__()]
    return graph, expression.__dask_annotations__(), keys


def unfused(graph: Graph, must_show: Callable[[Any], bool]) -> Graph:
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


def _steps(key: Any, task: Any) -> Graph:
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


def with_objects_replaced(graph: Graph, replace: Callable[[Any], Any]) -> Graph:
    """Apply ``replace`` once to each function, argument and value, also inside fused tasks."""
    replaced: dict[int, Any] = {}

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
            replaced[id(node)] = replace(node)
        return replaced[id(node)]

    def visit_steps(part: Any) -> Any:
        """The parts of a fused task are its steps, then keys, and then its inputs."""
        if type(part) is not dict:
            return part if isinstance(part, str | tuple) else visit(part)
        steps = {key: visit(step) for key, step in part.items()}
        return part if all(map(operator.is_, steps.values(), part.values())) else steps

    return {key: visit(task) for key, task in graph.items()}


def with_first_steps_through(graph: Graph, run: Callable[..., Any]) -> Graph:
    """Have each task that needs no other call ``run(function, *args, **kwargs)`` instead."""
    graph = dict(graph)
    for key, task in graph.items():
        if type(task) is Task and not task.dependencies:
            graph[key] = task = copy.copy(task)
            task.func = functools.partial(run, task.func)
    return graph


def inlined(graph: Graph, keys: set[Any]) -> Graph:
    """Put those of ``keys`` that are plain values into the tasks that use them."""
    values = {key: graph[key] for key in keys if isinstance(graph[key], DataNode)}
    return {
        key: task if type(task) is not Task else task.substitute(values)
        for key, task in graph.items()
    }


def frame_from_pandas(data: Any, rows: int) -> Any:
    """Like ``from_pandas`` with no sorting, but columns of objects stay as they are."""
    from dask.dataframe.dask_expr import new_collection
    from dask.dataframe.dask_expr._util import _BackendData
    from dask.dataframe.dask_expr.io import FromPandas

    options = {"chunksize": rows, "sort": False, "pyarrow_strings_enabled": False}
    return new_collection(FromPandas(_BackendData(data.copy()), **options))


def with_objects_kept(frame: Any) -> Any:
    """Take off the step by which ``from_map`` and ``from_delayed`` turn all objects into text.

    Dask's setting for that is global, so changing it would affect other threads.
    """
    from dask.dataframe.dask_expr import new_collection
    from dask.dataframe.dask_expr._expr import ArrowStringConversion

    is_converted = isinstance(frame.expr, ArrowStringConversion)
    return new_collection(frame.expr.frame) if is_converted else frame


def frame_over(futures: dict[Any, Any], like: Any) -> Any:
    """Return a frame like ``like`` whose partitions are these futures, in this order.

    Its name depends on their keys and not on their client, so what is derived from it has the same
    keys in every process.
    """
    divisions = like.divisions if like.npartitions == len(futures) else (None,) * (len(futures) + 1)
    return frame_of(futures, like._meta, divisions)


def frame_of(partitions: dict[Any, Any], meta: Any, divisions: tuple[Any, ...]) -> Any:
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


class _SharedFutures(Mapping[Any, Any]):
    """Keeps each client's futures for the same keys alive, and shows those of a running client."""

    def __init__(self, futures: dict[Any, Any], earlier: Mapping[Any, Any]) -> None:
        others = earlier._by_client if isinstance(earlier, _SharedFutures) else {}
        running = {client: own for client, own in others.items() if client.status == "running"}
        self._by_client: dict[Any, Any] = {**running, next(iter(futures.values())).client: futures}

    def _shown(self) -> dict[Any, Any]:
        return max(self._by_client.items(), key=lambda item: item[0].status == "running")[1]

    def __getitem__(self, key: Any) -> Any:
        return self._shown()[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._shown())

    def __len__(self) -> int:
        return len(self._shown())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._shown(),)


def with_lasting_tokens(frame: Any) -> Any:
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


def has_lasting_token(file_system: Any) -> bool:
    return bool(file_system._fs_token == _lasting_token(file_system))


def _lasting_token(file_system: Any) -> str:
    return tokenize(type(file_system), file_system.storage_args, file_system.storage_options)


def meta_of(collection: Any) -> Any:
    return collection._meta


def name_of(collection: Any) -> str:
    return collection._name


def stored_lengths(frame: Any) -> list[int] | None:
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


def share_steps(frames: Sequence[Any], worth_it: Callable[[Graph], bool]) -> list[Any]:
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
