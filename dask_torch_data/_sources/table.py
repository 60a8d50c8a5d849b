"""DataFrames and Series, read by position."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_torch_data._shipped.chunks.buffers import BufferPool
from dask_torch_data._shipped.chunks.columns import Column, layout
from dask_torch_data._sources.chunked import Chunked, RowRequest, describe
from dask_torch_data._sources.origin import Origin
from dask_torch_data._sources.source import Fetched, Plan
from dask_torch_data._stores.base import ChunkBackend


class Table(Chunked):
    """A DataFrame with these column ``labels``, or a Series if they are ``None``."""

    origin: Origin
    _places: list[int] | None = None  # of its columns among those of a chunk, if it has only some

    def __init__(
        self,
        backend: ChunkBackend,
        label: str,
        first: int,
        sizes: Sequence[Sequence[int]],
        columns: list[Column],
        labels: tuple[Any, ...] | None,
    ) -> None:
        super().__init__(backend, label, first, sizes)
        self.columns, self._labels = columns, labels
        self.dtypes = dict(zip(labels or [None], map(describe, columns), strict=False))
        if labels is not None and (not labels or len(self.dtypes) < len(labels)):
            raise ValueError(
                f"A DataFrame's row is a dict, so it needs columns with distinct labels, but "
                f"{label} has {list(labels)}. Select or rename its columns."
            )

    @property
    def _subjects(self) -> list[str]:
        if self._labels is None:
            return [f"The series {self.label}"]
        return [f"Column {name!r} of {self.label}" for name in self._labels]

    @property
    def form(self) -> Any:
        return super().form, self._places

    @property
    def lists(self) -> dict[Any, Column]:
        columns = zip(self.dtypes, self.columns, strict=True)
        return {name: column for name, column in columns if column[0] == "lists"}

    def select(self, labels: Sequence[Any]) -> Table:
        """Return a table of some of the columns, in this order, that reads the same chunks."""
        assert self._labels is not None and self._places is None
        if tuple(labels) == self._labels:
            return self
        places = [self._labels.index(label) for label in labels]
        table = copy.copy(self)
        table._places, table._labels = places, tuple(labels)
        table.columns = [self.columns[place] for place in places]
        table.dtypes = {label: self.dtypes[label] for label in labels}
        # The sizes of rows are known only for all columns together, so this is an upper bound.
        left_out = _least_bytes(self.columns) - _least_bytes(table.columns)
        table.row_bytes = max(self.row_bytes - left_out, 0)
        table._usual_size = max(self._usual_size - left_out, 0)
        if not any(layout(column)[0].hasobject for column in table.columns):
            table.row_bytes = table._usual_size = _least_bytes(table.columns)
            table._uneven_sizes = None
        return table

    def places_of(self, label: Any) -> list[int] | None:
        place = list(self.dtypes).index(label)
        return [self._places[place] if self._places else place]

    def plan_tile(self, rows: np.ndarray, tile: int, buffers: BufferPool) -> Plan:
        request = RowRequest(
            *self.locate(rows), self.columns, self._subjects, buffers, from_array=False
        )
        request.places = self._places
        return Plan([request], lambda: Fetched(self._batch_of(request.result()), request.where()))

    def columns_in(self, batch: Any) -> list[Any]:
        return [batch] if self._labels is None else list(batch.values())

    def contents(self) -> Any:
        return super().contents(), self._places

    def _batch_of(self, columns: list[Any]) -> Any:
        return columns[0] if self._labels is None else dict(zip(self._labels, columns, strict=True))

    def _chunk_of(self, columns: list[Any]) -> Any:
        return columns if self._places is None else dict(zip(self._places, columns, strict=True))


def _least_bytes(columns: list[Column]) -> int:
    """Return the size of a row, without the objects that it refers to."""
    return sum(dtype.itemsize * math.prod(shape) for dtype, shape in map(layout, columns))
