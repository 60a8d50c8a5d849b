"""Chooses the columns of a table that `DaskDataset.from_table` reads."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Set
from typing import Any

import dask

from dask_torch_data._graph.recipe import Recipe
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
