"""Checks that the installed Dask still names its tasks as `pairing` expects.

Shuffles are recognised by the names of their tasks, which are not public. So each kind is built
once on a tiny collection, without computing it, and a warning lists those not recognised.
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import dask

from dask_torch_data._chunks.lineage import is_shuffle, reorders
from dask_torch_data._graph.recipe import Recipe

_SHUFFLES: dict[str, Callable[[], Any]] = {
    "a shuffle on disk": lambda: _frame(2).shuffle("a", shuffle_method="disk"),
    "a shuffle by tasks": lambda: _frame(2).shuffle("a", shuffle_method="tasks"),
    "a simple shuffle": lambda: _frame(2).shuffle("a", shuffle_method="simple"),
    "a P2P shuffle": lambda: _frame(2).shuffle("a", shuffle_method="p2p"),
    "a P2P merge": lambda: _frame(2).merge(_frame(2), shuffle_method="p2p", broadcast=False),
}
_WITHIN_PARTITIONS: dict[str, Callable[[], Any]] = {
    "a merge with one partition": lambda: _frame(1).merge(_frame(2)),
    "a broadcast merge": lambda: _frame(3).merge(_frame(2), shuffle_method="tasks", broadcast=True),
    "drop_duplicates": lambda: _frame(1).drop_duplicates(),
    "set_index": lambda: _frame(1).set_index("a"),
    "sort_values": lambda: _frame(1).sort_values("a"),
}


def warn_if_shuffles_are_hidden() -> None:
    if "dask.dataframe" in sys.modules:  # importing it would slow down programs that use arrays
        _check_shuffles()


def warn_if_rechunks_are_hidden() -> None:
    if "dask.array" in sys.modules:
        _check_rechunks()


@functools.cache
def _check_shuffles() -> None:
    hidden = _hidden(_SHUFFLES, lambda frame: any(map(is_shuffle, _tasks(frame))))
    hidden += _hidden(_WITHIN_PARTITIONS, lambda frame: any(map(_sorts_or_merges, _tasks(frame))))
    _warn(
        hidden,
        "sources that come from such a step can be mispaired without an error. Write the result "
        "of the step to Parquet, and take every source from that",
    )


@functools.cache
def _check_rechunks() -> None:
    import dask.array as da

    steps = {"a P2P rechunk": lambda: da.ones((2, 2), chunks=(1, 2)).rechunk((2, 1), method="p2p")}
    _warn(
        _hidden(steps, lambda array: Recipe.of([array]).has_barrier),
        "reading such an array with persist=False can fail or stall. Rechunk with method='tasks'",
    )


def _sorts_or_merges(key: Any) -> bool:
    return reorders(key) and not is_shuffle(key)


def _frame(partitions: int) -> Any:
    import dask.dataframe as dd

    return dd.from_dict({"a": [3, 1, 2], "b": [0, 1, 2]}, npartitions=partitions)


def _tasks(frame: Any) -> Any:
    return Recipe.of([frame.to_dask_array()]).graph  # as an array, which fuses the frame's tasks


def _hidden(steps: Mapping[str, Callable[[], Any]], is_seen: Callable[[Any], bool]) -> list[str]:
    hidden = []
    for name, build in steps.items():
        try:
            if not is_seen(build()):
                hidden.append(name)
        except Exception as error:  # a failed check must not stop a program that does not shuffle
            hidden.append(f"{name} ({error!r})")
    return hidden


def _warn(hidden: list[str], consequence: str) -> None:
    if hidden:
        warnings.warn(
            f"dask-torch-data cannot recognise {' or '.join(hidden)} in Dask {dask.__version__}, "
            f"so {consequence}, or upgrade dask-torch-data.",
            RuntimeWarning,
            stacklevel=1,
        )
