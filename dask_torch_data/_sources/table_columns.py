"""Chooses the columns of a table that are read, and checks that Dask keeps their values."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Set
from typing import Any

import dask
import numpy as np

from dask_torch_data._compat import frame_sources
from dask_torch_data._graph.recipe import Recipe
from dask_torch_data._shipped.chunks.extension import ARROW_ERRORS, arrow_type, unwrapped
from dask_torch_data._sources import inputs
from dask_torch_data._sources.source import Source
from dask_torch_data._sources.table import Table


class TableColumns:
    """A DataFrame or its name, and the ``labels`` of the columns to read, or ``None`` for all."""

    def __init__(self, table: Any, labels: Iterable[Any] | None) -> None:
        if isinstance(labels, str | bytes | Set) or not isinstance(labels, Iterable | None):
            raise TypeError(
                f"columns must be a list of labels, but it is {labels!r:.80}. "
                "Pass a list, such as ['text'], even for one column."
            )
        self.source, self.labels = table, None if labels is None else list(labels)
        if self.labels is not None and not 0 < len(self.labels) == len(set(self.labels)):
            raise ValueError(
                f"columns must name one or more columns, each once, but it is {self.labels}. "
                "To read all of them, leave it out."
            )

    def to_open(self, data: Any, label: str) -> Any:
        """Return the table, without the other columns if that saves work and makes no copy.

        A table that is on the cluster already is opened whole, and `view` then selects from it.
        """
        if not ((inputs.is_pandas(data) or inputs.is_dask_frame(data)) and data.ndim == 2):
            raise TypeError(
                f"from_table needs a DataFrame, but {label} is a {type(data).__name__}. To get "
                "dicts from arrays or Series, pass a mapping, as in DaskDataset({'x': source})."
            )
        if self.labels is None:
            return data
        known = list(data.columns)
        for one in self.labels:
            if one not in known:
                nearest = difflib.get_close_matches(repr(one), list(map(repr, known)), 8, 0)
                raise ValueError(
                    f"columns must be among the table's, but {label} has no column {one!r}. "
                    f"Choose one that it has, such as {', '.join(nearest)}."
                )
        is_persisted = dask.is_dask_collection(data) and not Recipe.of([data]).graph
        return data if is_persisted else data[self.labels]

    def view(self, table: Source) -> Source:
        assert isinstance(table, Table)
        return table if self.labels is None else table.select(self.labels)


def refuse_if_changed(data: Any, label: str) -> None:
    """Raise if this is a Dask frame that would not have the values that it is made from."""
    if inputs.is_dask_frame(data):
        frame_sources.refuse_if_changed(data, label)


def to_publish(data: Any, label: str) -> Any:
    """Return equal data that Dask can hold. It fails on Arrow's views and runs, for example."""
    refuse_if_changed(data, label)
    if not inputs.is_pandas(data):
        return data
    if data.ndim == 1:
        return _held_by_dask(data, label)
    table = data.copy(deep=False)
    for number, (name, column) in enumerate(data.items()):
        if (held := _held_by_dask(column, f"column {name!r} of {label}")) is not column:
            table.isetitem(number, held.array)
    return table


def _held_by_dask(column: Any, label: str) -> Any:
    if _dask_can_hold(column):
        return column
    plain = type(column)(unwrapped(column), index=column.index, name=column.name)
    if not _dask_can_hold(plain):
        raise TypeError(
            f"Dask can hold only types that pandas supports, but {label} has {column.dtype}. "
            "Convert it to objects, or leave it out."
        )
    return plain


def _dask_can_hold(column: Any) -> bool:
    if arrow_type(column) is None:
        return True
    try:  # Dask does both
        column.memory_usage(deep=True)
        column.array.__arrow_array__()[:1].take(np.arange(0))
    except ARROW_ERRORS:
        return False
    return True
