"""Keeps the rows of several sources paired when they come from a shuffle, merge or sort.

Such a step can order its rows differently on every run, so all sources must come from one run.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from dask.typing import DaskCollection, Key

from dask_torch_data._compat import graph as graph_compat
from dask_torch_data._graph.recipe import Recipe, is_array
from dask_torch_data._shipped.chunks.lineage import is_shuffle, reorders, shuffles_behind

# Given keys that the scheduler holds, returns the names of the shuffles that they depend on.
Lineage = Callable[[list[Key]], Sequence[str]]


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


def starts_of(frame: Any) -> set[str]:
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
