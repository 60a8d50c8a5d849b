"""DataFrames and Series, read by position."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_torch_data._backends.base import ChunkBackend
from dask_torch_data._chunks.buffers import BufferPool
from dask_torch_data._chunks.columns import Column
from dask_torch_data._sources.chunked import Chunked, RowRequest, describe
from dask_torch_data._sources.source import Fetched, Plan


class Table(Chunked):
    """A DataFrame with these column ``labels``, or a Series if they are ``None``."""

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
        self._columns, self._labels = columns, labels
        self.dtypes = dict(zip(labels or [None], map(describe, columns), strict=False))
        if labels is None:
            self._subjects = [f"The series {label}"]
            return
        if not labels or len(self.dtypes) < len(labels):
            raise ValueError(
                f"A DataFrame's row is a dict, so it needs columns with distinct labels, but "
                f"{label} has {list(labels)}. Select or rename its columns."
            )
        self._subjects = [f"Column {name!r} of {label}" for name in labels]

    def plan(self, rows: np.ndarray, buffers: BufferPool) -> Plan:
        request = RowRequest(
            *self.locate(rows), self._columns, self._subjects, buffers, from_array=False
        )

        def finish() -> Fetched:
            if self._labels is None:
                return Fetched(request.arrays[0], request.where())
            return Fetched(dict(zip(self._labels, request.arrays, strict=True)), request.where())

        return Plan([request], finish)
