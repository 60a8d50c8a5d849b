"""How to compute the chunks of some collections."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import dask.local
import dask.threaded
from dask.system import CPU_COUNT
from dask.tokenize import tokenize
from toolz import dissoc

from dask_torch_data import _config
from dask_torch_data._compat import graph as graph_compat
from dask_torch_data._compat.graph import Alias, Annotations, DataNode, Graph
from dask_torch_data._deadline import Deadline
from dask_torch_data._graph.stores import with_stores_checked
from dask_torch_data._shipped.chunks.lineage import PUBLICATION, name_of, reorders
from dask_torch_data._shipped.chunks.trouble import passing_cause, showing_trouble
from dask_torch_data._shipped.compat.scheduler import packed
from dask_torch_data._shipping import ByValue


def is_array(collection: Any) -> bool:
    return hasattr(type(collection), "numblocks")  # a Delayed has every attribute


@dataclasses.dataclass
class Recipe:
    """A graph, and the keys of each collection's chunks in C order.

    A key that the graph lacks belongs to a future, so a persisted collection has an empty graph.
    """

    graph: Graph
    annotations: Annotations
    outputs: list[list[Any]]

    @classmethod
    def of(cls, collections: Sequence[Any], join_files: bool = True) -> Recipe:
        """Optimise collections together, so that the steps they have in common stay common."""
        graph: Graph = {}
        annotations: Annotations = {}
        outputs: dict[int, list[Any]] = {}
        for arrays in (True, False):
            if group := [i for i, one in enumerate(collections) if is_array(one) == arrays]:
                own = [collections[i] for i in group]
                tasks, annotated, keys = graph_compat.optimise(own, tuned=arrays or join_files)
                graph |= tasks
                outputs.update(zip(group, keys, strict=True))
                for kind, values in annotated.items():
                    annotations.setdefault(kind, {}).update(values)
        graph = graph_compat.unfused(graph, reorders)
        resolved = [_past_aliases(outputs[i], graph) for i in range(len(collections))]
        wanted = [key for keys in resolved for key in keys if key in graph]
        return cls(with_stores_checked(_culled(graph, wanted)), annotations, resolved)

    @functools.cached_property
    def keys(self) -> list[Any]:
        return [key for keys in self.outputs for key in keys]

    @functools.cached_property
    def inputs(self) -> list[Any]:
        """The keys of the futures that this recipe starts from."""
        used = {key for task in self.graph.values() for key in task.dependencies}
        return list((used | set(self.keys)) - self.graph.keys())

    @property
    def has_barrier(self) -> bool:
        """Whether workers exchange data in a step that runs only as a whole, under a fixed name."""
        return any(name_of(key).startswith("shuffle-barrier") for key in self.graph)

    def dependencies(self, key: Any) -> Any:
        return self.graph[key].dependencies if key in self.graph else ()

    def renewed(self, marks: str | Mapping[str, str]) -> Recipe:
        """Return this recipe under new keys, which results now in memory cannot stand in for.

        ``marks`` is one for all steps, or one for each name of a step that is to change.
        """

        def renamed(key: Any) -> Any:
            if not (mark := marks if isinstance(marks, str) else marks.get(name_of(key))):
                return key
            name = f"{name_of(key)}{PUBLICATION}{mark}"
            return (name, *key[1:]) if isinstance(key, tuple) else name

        if self.has_barrier:
            new = {key: renamed(key) for key in self.keys}
            aliases = {new[key]: Alias(new[key], key) for key in new if new[key] != key}
            outputs = [list(map(renamed, keys)) for keys in self.outputs]
            return Recipe(self.graph | aliases, self.annotations, outputs)
        new = {key: renamed(key) for key in self.graph}
        return Recipe(
            {new[key]: _renamed(task, new[key], new) for key, task in self.graph.items()},
            {
                kind: {new.get(key, key): value for key, value in values.items()}
                for kind, values in self.annotations.items()
            },
            [[new.get(key, key) for key in keys] for keys in self.outputs],
        )

    def only(self, keys: list[Any], outputs: list[list[Any]] | None = None) -> Recipe:
        """Return the part of this recipe that computes ``keys``."""
        return Recipe(_culled(self.graph, keys), self.annotations, outputs or [keys])

    def given(self, keys: list[Any], values: Mapping[Any, Any]) -> Recipe:
        """Return this recipe with ``keys`` as their ``values``, or else as inputs."""
        graph = dissoc(self.graph, *keys)
        graph |= {key: DataNode(key, values[key]) for key in keys if key in values}
        return dataclasses.replace(self, graph=graph)

    def token(self) -> str:
        return tokenize(repr(self.keys), sorted(map(repr, self.inputs)))

    def packed(self) -> Any:
        graph = graph_compat.with_first_steps_through(self.graph, ByValue(showing_trouble))
        return packed((self.keys, graph, self.annotations))

    def compute_here(
        self,
        chunks: Sequence[int],
        *,
        threads: bool,
        after_task: Callable[..., None] | None = None,
        patient: bool = True,
    ) -> list[Any]:
        """If ``patient``, wait out a store's passing trouble, and go on from what was done."""
        keys = [self.keys[chunk] for chunk in chunks]
        graph, deadline = _culled(self.graph, keys), Deadline(_config.seconds("timeout"))
        callbacks = after_task and [(None, None, None, after_task, None)]
        while True:
            done: dict[Any, Any] = {}
            try:
                return _get(graph, keys, threads, cache=done, callbacks=callbacks)
            except Exception as error:
                if any(not isinstance(graph[key], DataNode) for key in done):
                    deadline.renew()
                if not (patient and passing_cause(error) and deadline.pause()):
                    raise
            graph = _culled(graph | {key: DataNode(key, done[key]) for key in done}, keys)


def _get(graph: Graph, keys: list[Any], threads: bool, **options: Any) -> list[Any]:
    if not threads:
        return list(dask.local.get_sync(graph, keys, **options))
    with ThreadPoolExecutor(CPU_COUNT) as pool:  # Dask's own pool does not survive a fork
        return list(dask.threaded.get(graph, keys, pool=pool, **options))


def _past_aliases(keys: list[Any], graph: Graph) -> list[Any]:
    """Return the futures' keys if that is all that ``keys`` stand for, else ``keys``."""
    targets = []
    for key in keys:
        while isinstance(graph.get(key), Alias):
            key = graph[key].target
        if key in graph:
            return keys
        targets.append(key)
    return targets


def _culled(graph: Graph, keys: list[Any]) -> Graph:
    return graph_compat.cull(graph, set(keys)) if keys else {}


def _renamed(task: Any, key: Any, new: dict[Any, Any]) -> Any:
    if isinstance(task, Alias):
        return Alias(key, new.get(task.target, task.target))
    return task.substitute({old: new[old] for old in task.dependencies if old in new}, key=key)
