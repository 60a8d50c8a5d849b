"""How to compute the chunks of some collections, so that their rows stay paired.

A shuffle, merge or sort can order its rows differently on every run, so all sources must come from
one run of it.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import dask.local
import dask.threaded
from dask.system import CPU_COUNT
from dask.tokenize import tokenize
from dask.typing import DaskCollection, Key
from distributed.protocol import Serialized
from toolz import dissoc, groupby

from dask_torch_data import _config
from dask_torch_data._compat import graph as graph_compat
from dask_torch_data._compat.graph import (
    Alias,
    Annotations,
    DataNode,
    Frame,
    Graph,
    as_patterns,
    futures_in,
    with_objects_replaced,
)
from dask_torch_data._graph.stores import checked
from dask_torch_data._process import Deadline
from dask_torch_data._shipped.chunks.trouble import passing_cause, showing_trouble
from dask_torch_data._shipped.compat.scheduler import packed
from dask_torch_data._shipped.compat.tasks import (
    PUBLICATION,
    all_keys,
    is_shuffle,
    name_of,
    pattern_rows,
    reads_for,
    renamed,
    reorders,
    shuffles_behind,
    tasks_for,
)
from dask_torch_data._shipping import ByValue

# Given keys that the scheduler holds, returns the names of the shuffles that they depend on.
Lineage = Callable[[list[Key]], Sequence[str]]


def is_array(collection: object) -> bool:
    return hasattr(type(collection), "numblocks")  # a Delayed has every attribute


def is_persisted(collection: DaskCollection) -> bool:
    """Tell whether its chunks are futures, with no step on top."""
    return bool(futures_in([collection])) and not Recipe.of([collection], on_demand=True).graph


@dataclasses.dataclass
class Recipe:
    """A graph, and the keys of each collection's chunks in C order.

    A key that the graph lacks belongs to a future, so a persisted collection has an empty graph.
    In an on-demand recipe, patterns may stand for all chunks of an array but the first and last
    along axis 0, in the graph and in ``outputs``: see `_compat.graph`. ``keys`` has every chunk.
    """

    graph: Graph
    annotations: Annotations
    outputs: list[list[Key]]

    @classmethod
    def of(cls, collections: Sequence[DaskCollection], on_demand: bool = False) -> Recipe:
        """Optimise collections together, so that the steps they have in common stay common.

        Dask would join small files by a rule that depends on the columns selected. That is left
        out ``on_demand``, unless the rows depend on it.
        """
        graph: Graph = {}
        annotations: Annotations = {}
        outputs: dict[int, list[Key]] = {}
        for group in _independent_groups(collections):
            own = [collections[i] for i in group]
            if (arrays := is_array(own[0])) and on_demand and (found := as_patterns(own)):
                (tasks, keys), annotated = found, Annotations()
            else:
                tasks, annotated, keys = graph_compat.optimise(own, arrays or not on_demand)
            graph |= tasks
            outputs.update(zip(group, keys, strict=True))
            for kind, values in annotated.items():
                annotations.setdefault(kind, {}).update(values)
        graph = graph_compat.unfused(graph, reorders)
        resolved = [_past_aliases(outputs[i], graph) for i in range(len(collections))]
        wanted = [key for keys in resolved for key in keys if key in graph]
        return cls(with_objects_replaced(tasks_for(graph, wanted), checked), annotations, resolved)

    @functools.cached_property
    def keys(self) -> list[Key]:
        return all_keys(self.outputs)

    @property
    def ranges(self) -> list[range]:
        """The places in ``keys`` that belong to each collection."""
        counts = (len(keys) // 3 * pattern_rows(keys) or len(keys) for keys in self.outputs)
        borders = itertools.accumulate(counts, initial=0)
        return list(itertools.starmap(range, itertools.pairwise(borders)))

    def for_each_chunk(self, labels: Sequence[str]) -> list[str]:
        """Return a label for each of ``keys``, given one for each collection."""
        return [label for label, own in zip(labels, self.ranges, strict=True) for _ in own]

    @property
    def ends(self) -> list[Key]:
        """The keys in ``outputs``, which may be far fewer than ``keys``."""
        return list(itertools.chain(*self.outputs))

    @functools.cached_property
    def inputs(self) -> list[Key]:
        """The keys of the futures that this recipe starts from."""
        used = {key for task in self.graph.values() for key in task.dependencies}
        return list((used | set(self.ends)) - self.graph.keys())

    @property
    def has_barrier(self) -> bool:
        """Whether workers exchange data in a step that runs only as a whole, under a fixed name."""
        return any(name_of(key).startswith("shuffle-barrier") for key in self.graph)

    def dependencies(self, key: Key) -> Collection[Key]:
        return self.graph[key].dependencies if key in self.graph else ()

    def renewed(self, marks: str | Mapping[str, str]) -> Recipe:
        """Return this recipe under new keys, which results now in memory cannot stand in for.

        ``marks`` is one for all steps, or one for each name of a step that is to change.
        """

        def marked(key: Key) -> Key:
            if not (mark := marks if isinstance(marks, str) else marks.get(name_of(key))):
                return key
            name = f"{name_of(key)}{PUBLICATION}{mark}"
            return (name, *key[1:]) if isinstance(key, tuple) else name

        if self.has_barrier:
            new = {key: marked(key) for key in self.ends}
            aliases = {new[key]: Alias(new[key], key) for key in new if new[key] != key}
            outputs = [list(map(marked, keys)) for keys in self.outputs]
            return Recipe(self.graph | aliases, self.annotations, outputs)
        new = {key: marked(key) for key in self.graph}
        return Recipe(
            {new[key]: renamed(task, new[key], new) for key, task in self.graph.items()},
            {
                kind: {new.get(key, key): value for key, value in values.items()}
                for kind, values in self.annotations.items()
            },
            [[new.get(key, key) for key in keys] for keys in self.outputs],
        )

    def only(self, keys: list[Key], outputs: list[list[Key]] | None = None) -> Recipe:
        """Return the part of this recipe that computes ``keys``."""
        return Recipe(tasks_for(self.graph, keys), self.annotations, outputs or [keys])

    def given(self, keys: list[Key], values: Mapping[Key, object]) -> Recipe:
        """Return this recipe with ``keys`` as their ``values``, or else as inputs."""
        graph = dissoc(self.graph, *keys)
        graph |= {key: DataNode(key, values[key]) for key in keys if key in values}
        return dataclasses.replace(self, graph=graph)

    def count_reads(self, chunks: Collection[int]) -> int:
        """Return how many reads of storage it takes to load these chunks together."""
        return max(len(reads_for(self.graph, [self.keys[chunk] for chunk in chunks])), len(chunks))

    def token(self) -> str:
        return tokenize(repr(self.ends), sorted(map(repr, self.inputs)))

    def packed(self) -> Serialized:
        graph = graph_compat.with_first_steps_through(self.graph, ByValue(showing_trouble))
        return packed((_AllKeys(self.outputs), graph, self.annotations))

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
        graph, deadline = tasks_for(self.graph, keys), Deadline(_config.seconds("timeout"))
        callbacks = after_task and [(None, None, None, after_task, None)]
        while True:
            done: dict[Key, object] = {}
            try:
                return _get(graph, keys, threads, cache=done, callbacks=callbacks)
            except Exception as error:
                if any(not isinstance(graph[key], DataNode) for key in done):
                    deadline.renew()
                if not (patient and passing_cause(error) and deadline.pause()):
                    raise
            graph = tasks_for(graph | {key: DataNode(key, done[key]) for key in done}, keys)


@dataclasses.dataclass
class _AllKeys:
    """Arrives as the list of keys, which may be far longer than what is sent."""

    outputs: list[list[Key]]

    def __reduce__(self) -> tuple[object, ...]:
        return ByValue(all_keys), (self.outputs,)


def _get(graph: Graph, keys: list[Key], threads: bool, **options: object) -> list[Any]:
    if not threads:
        return list(dask.local.get_sync(graph, keys, **options))
    with ThreadPoolExecutor(CPU_COUNT) as pool:  # Dask's own pool does not survive a fork
        return list(dask.threaded.get(graph, keys, pool=pool, **options))


def _past_aliases(keys: list[Key], graph: Graph) -> list[Key]:
    """Return the futures' keys if that is all that ``keys`` stand for, else ``keys``."""
    targets = []
    for key in keys:
        while isinstance(graph.get(key), Alias):
            key = graph[key].target
        if key in graph:
            return keys
        targets.append(key)
    return targets


def _independent_groups(collections: Sequence[DaskCollection]) -> list[list[int]]:
    """Return the positions of all frames, and of each set of arrays that have steps in common.

    Dask's time to optimise arrays together grows with the square of their number.
    """
    frames = [number for number, one in enumerate(collections) if not is_array(one)]
    leader = list(range(len(collections)))
    first_user: dict[str, int] = {}

    def leader_of(number: int) -> int:
        while leader[number] != number:
            leader[number] = number = leader[leader[number]]
        return number

    arrays = [number for number, one in enumerate(collections) if is_array(one)]
    for number in arrays:
        for step in collections[number].dask.layers:
            leader[leader_of(number)] = leader_of(first_user.setdefault(step, number))
    return [group for group in (*groupby(leader_of, arrays).values(), frames) if group]


def paired_recipe(
    collections: Sequence[DaskCollection], labels: Sequence[str], lineage: Lineage
) -> Recipe:
    """Return a recipe in which all shuffled sources come from one run of the same shuffles."""
    recipe = Recipe.of(collections)
    if len(collections) < 2 or not _unpaired(recipe, lineage):
        return recipe
    recipe = Recipe.of(with_shared_shuffles(collections))
    refuse_if_unpaired([recipe], labels, lineage)
    return recipe


def with_shared_shuffles(collections: Sequence[DaskCollection]) -> list[DaskCollection]:
    """Return equal collections, in which a shuffle that several frames come from runs once."""
    frames = [one for one in collections if not is_array(one)]
    if len(frames) < 2:
        return list(collections)
    shared = iter(graph_compat.share_steps(frames, lambda graph: any(map(reorders, graph))))
    return [one if is_array(one) else next(shared) for one in collections]


def refuse_if_unpaired(recipes: Sequence[Recipe], labels: Sequence[str], lineage: Lineage) -> None:
    """Raise if two outputs of these recipes can have their rows in different orders."""
    graph = {key: task for recipe in recipes for key, task in recipe.graph.items()}
    outputs = [keys for recipe in recipes for keys in recipe.outputs]
    if len(outputs) > 1 and (pair := _unpaired(Recipe(graph, {}, outputs), lineage)):
        raise ValueError(
            f"Sources pair by position, but {labels[pair[0]]} and {labels[pair[1]]} come from "
            "separate runs of a shuffle, merge or sort, which can order their rows differently. "
            "Go back to the DataFrame that has the columns of both (if there are two, merge them "
            "on a key), persist or publish that, and take every source from the result."
        )


def refuse_if_not_repeatable(recipe: Recipe, labels: Sequence[str]) -> None:
    """Refuse to load on demand what cannot be computed a few chunks at a time."""
    for label, keys in zip(labels, recipe.outputs, strict=True):
        if any(map(is_shuffle, shuffles_behind(keys, recipe.dependencies))):
            raise ValueError(
                f"With persist=False each chunk is computed alone, but {label} comes from a "
                "shuffle, merge or sort of the whole frame. Write the result to Parquet and read "
                "that, or pass persist=True."
            )
    if recipe.has_barrier:
        raise ValueError(
            f"With persist=False each chunk is computed alone, but {' or '.join(labels)} is "
            "rechunked as a whole. Pass method='tasks' to rechunk, or store the data in the new "
            "chunks."
        )


def shuffles_of(recipe: Recipe, keys: list[Key], lineage: Lineage) -> set[str]:
    """Return `shuffles_behind` some keys, in the recipe and behind the futures that it uses."""
    futures: list[Key] = []

    def dependencies(key: Key) -> Collection[Key]:
        if key not in recipe.graph:
            futures.append(key)
        return recipe.dependencies(key)

    shuffles = shuffles_behind(keys, dependencies)
    return shuffles.union(lineage(futures)) if futures else shuffles


def starts_of(frame: Frame) -> set[str]:
    """Return the names of the steps that a frame begins with, such as reading its files."""
    return {graph_compat.name_of(step) for step in frame.expr.walk() if not step.dependencies()}


def _unpaired(recipe: Recipe, lineage: Lineage) -> tuple[int, int] | None:
    """Return the positions of two sources that depend on different shuffles, if there are any."""
    first: tuple[int, set[str]] | None = None
    for number, keys in enumerate(recipe.outputs):
        shuffles = shuffles_of(recipe, keys, lineage)
        if shuffles and first and shuffles != first[1]:
            return first[0], number
        if shuffles:
            first = number, shuffles
    return None
