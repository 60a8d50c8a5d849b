"""Sparse matrices, whose rows travel and arrive as CSR."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dask_torch_data._indexing import inverse
from dask_torch_data._shipped.chunks.buffers import BufferPool, raw
from dask_torch_data._shipped.chunks.columns import Column
from dask_torch_data._shipped.chunks.take import index_dtype
from dask_torch_data._sources.chunked import Chunked
from dask_torch_data._sources.source import Fetched, Plan
from dask_torch_data._stores.base import ChunkBackend
from dask_torch_data._stores.request import ChunkRequest


class Sparse(Chunked):
    is_sparse = True

    def __init__(
        self,
        backend: ChunkBackend,
        label: str,
        first: int,
        sizes: Sequence[Sequence[int]],
        dtype: np.dtype,
    ) -> None:
        super().__init__(backend, label, first, sizes)
        self.columns = [("values", dtype, self.shape[1:])]
        self.dtypes = {None: f"sparse {dtype}"}

    def plan_tile(self, rows: np.ndarray, tile: int, buffers: BufferPool) -> Plan:
        column = (*self.columns[0][:2], self.tile_shapes[tile])
        request = _SparseRows(*self.locate(rows, tile), column, f"The array {self.label}", buffers)
        return Plan([request], request.result)

    def _side_by_side(self, tiles: Iterable[Any], rows: int, buffers: BufferPool) -> Any:
        from scipy.sparse import hstack

        return hstack(list(tiles), format="csr")


class _SparseRows(ChunkRequest):
    operation = "sparse"

    def __init__(
        self,
        chunks: np.ndarray,
        offsets: np.ndarray,
        column: Column,
        subject: str,
        buffers: BufferPool,
    ) -> None:
        super().__init__(chunks, [subject])
        self._offsets, self._column, self._buffers = offsets, column, buffers

    def begin(self, order: np.ndarray) -> None:
        self._order = order
        self._lengths = np.zeros(len(order) + 1, np.int64)
        self._parts: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def arguments(self, run: slice) -> tuple[Any, ...]:
        return self._offsets[self._order[run]], [self._column]

    def receive(self, run: slice, answer: Any) -> list[memoryview]:
        self._lengths[1:][run] = answer
        self._parts[run.start] = self._arrays(int(answer.sum()))
        return list(map(raw, self._parts[run.start]))

    def result(self) -> Fetched:
        from scipy.sparse import csr_array

        starts = self._lengths.cumsum()
        parts = [self._parts[start] for start in sorted(self._parts)]
        data, indices = parts[0] if len(parts) == 1 else self._arrays(int(starts[-1]))
        if len(parts) > 1:
            np.concatenate([part[0] for part in parts], out=data)
            np.concatenate([part[1] for part in parts], out=indices)
        if starts[-1] < 2**31:
            starts = starts.astype(indices.dtype)  # or SciPy would widen the indices
        shape = (len(self._order), *(self._column[2] or ()))
        return Fetched(csr_array((data, indices, starts), shape), inverse(self._order))

    def _arrays(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        empty = self._buffers.empty
        return empty((size,), self._column[1]), empty((size,), index_dtype(self._column))
