"""Computes the results that on-demand chunks have in common, once, when a dataset opens."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Callable
from typing import Any

from dask.sizeof import sizeof
from dask.typing import Key
from dask.utils import format_bytes, key_split
from toolz import groupby

from dask_torch_data._cluster.endpoint import Endpoint
from dask_torch_data._errors import DataUnavailableError
from dask_torch_data._graph.common import common_results
from dask_torch_data._graph.recipe import Recipe
from dask_torch_data._progress import progress_bar
from dask_torch_data._shipped.chunks.lineage import name_of
from dask_torch_data._stores.persisted import PersistedBackend

_MOST_BYTES, _MOST_OF_MEMORY = 1 << 30, 0.1

Report = Callable[[int], None]  # takes the number of tasks done


def with_common_results(
    recipe: Recipe, label: str, memory: int, endpoint: Endpoint | None, stack: contextlib.ExitStack
) -> Recipe:
    """Return an equal recipe that starts from the common results, as far as they are small.

    With no cluster they are in its graph. On a cluster they are among its inputs, and are held
    until ``stack`` closes. Other ranks ask for the same keys, and so share them.
    """
    room = min(int(memory * _MOST_OF_MEMORY), _MOST_BYTES) or _MOST_BYTES
    values: dict[Key, object] = {}

    def compute(keys: list[Key]) -> list[int]:
        part = recipe.only(keys)
        try:
            with progress_bar(f"Preparing {label}", len(part.graph), "tasks") as report:
                if endpoint:
                    return _compute_on_cluster(part, label, endpoint, stack, report)
                values.update(zip(keys, _compute_here(part, report), strict=True))
                return [sizeof(values[key]) for key in keys]
        except DataUnavailableError:
            raise
        except Exception as error:
            raise DataUnavailableError(
                f"The chunks of {label} need {key_split(keys[0])!r}, which cannot be computed: "
                f"{error!r}. Repair or restore what it is read from, and open the data again."
            ) from error

    for stage in common_results(recipe):
        # A graph does not tell sizes, so the first result of each step stands for the others.
        steps, kept = list(groupby(name_of, stage).values()), []
        for keys, size in zip(steps, compute([keys[0] for keys in steps]), strict=True):
            if size * len(keys) <= room:
                room -= size * len(keys)
                kept.append(keys)
            else:
                _warn_too_large(label, keys[0], size * len(keys), room)
        recipe = recipe.given([keys[0] for keys in kept], values)
        if others := [key for keys in kept for key in keys[1:]]:
            compute(others)
            recipe = recipe.given(others, values)
    return recipe.only(recipe.ends, recipe.outputs)


def _compute_here(part: Recipe, report: Report) -> list[Any]:
    done = itertools.count(1)
    chunks = range(len(part.keys))
    return part.compute_here(chunks, threads=True, after_task=lambda *_: report(next(done)))


def _compute_on_cluster(
    part: Recipe, label: str, endpoint: Endpoint, stack: contextlib.ExitStack, report: Report
) -> list[int]:
    backend = PersistedBackend(part.keys, [label] * len(part.keys), endpoint)
    stack.callback(backend.close)

    def ask(method: str) -> Any:
        return backend.connections.session.call(method, keys=part.keys)

    backend.compute(part, lambda _: report(max(len(part.graph) - ask("unfinished"), 0)))
    return ask("inspect")["nbytes"]


def _warn_too_large(label: str, key: Key, nbytes: int, room: int) -> None:
    warnings.warn(
        f"Many chunks of {label} depend on {key_split(key)!r}, which takes about "
        f"{format_bytes(nbytes)}. Only {format_bytes(room)} can be kept, so it is computed again "
        "for each of them. Write the result of that step to storage, and read it from there.",
        stacklevel=2,
    )
