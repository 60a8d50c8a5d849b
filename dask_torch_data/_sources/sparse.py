"""Sparse matrices, whose rows travel and arrive as CSR."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from dask_torch_data._indexing import inverse
from dask_torch_data._shipped.batching import Batch
from dask_torch_data._shipped.chunks.buffers import BufferPool, raw
from dask_torch_data._shipped.chunks.columns import Column
from dask_torch_data._sources.chunked import Chunked
from dask_torch_data._sources.source import Deferred, Fetched, Plan
from dask_torch_data._stores.base import AsOne, ChunkBackend, ChunkRequest
from dask_torch_data._stores.slab import csr_of

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_WORTH_A_SLICE = 1 << 10  # bytes of a row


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
        self.columns = [Column("values", dtype, self.shape[1:])]
        self.dtypes = {None: f"sparse {dtype}"}

    def plan_tile(self, rows: np.ndarray, tile: int, buffers: BufferPool) -> Plan:
        column = self._column_of(tile)
        request = _SparseRows(*self.locate(rows, tile), column, self.subjects, buffers)
        return Plan([request], request.result)

    def _side_by_side(self, tiles: Iterable[Batch], rows: int, buffers: BufferPool) -> csr_array:
        from scipy.sparse import hstack

        return hstack(list(tiles), format="csr")


class _SparseRows(ChunkRequest):
    operation, may_refer = "sparse", True
    _referred: Deferred | None = None

    def __init__(
        self,
        chunks: np.ndarray,
        offsets: np.ndarray,
        column: Column,
        subjects: Sequence[str],
        buffers: BufferPool,
    ) -> None:
        super().__init__(chunks, subjects)
        self._offsets, self._column, self._buffers = offsets, column, buffers

    def refer_to(self, chunks: list[csr_array], as_one: AsOne) -> int:
        dtype, index = self._column.dtype, self._column.index_dtype
        if len(self.aside) or any(
            (one.data.dtype, one.indices.dtype) != (dtype, index) for one in chunks
        ):
            return 0
        values = sum(one.nnz for one in chunks) / sum(one.shape[0] for one in chunks)
        if (size := values * (dtype.itemsize + index.itemsize)) < _WORTH_A_SLICE:
            return 0
        homes, offsets = self.used.searchsorted(self.chunks), self._offsets.astype(np.intp)
        column = self._column
        self._referred = Deferred(
            lambda picks: _rows_of(chunks, homes[picks], offsets[picks], column)
        )
        return round(size * len(homes))

    def begin(self, order: np.ndarray) -> None:
        self._order = order
        self._lengths = np.zeros(len(order) + 1, np.int64)
        self._parts: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def arguments(self, run: slice) -> tuple[np.ndarray, list[Column]]:
        return self._offsets[self._order[run]], [self._column]

    def receive(self, run: slice, answer: np.ndarray) -> list[memoryview]:
        self._lengths[1:][run] = answer
        self._parts[run.start] = self._arrays(int(answer.sum()))
        return list(map(raw, self._parts[run.start]))

    def result(self) -> Fetched:
        if self._referred:
            return self._referred
        parts = [self._parts[start] for start in sorted(self._parts)]
        if len(parts) == 1:
            return Fetched(_matrix(*parts[0], self._lengths, self._column), inverse(self._order))
        data, indices = self._arrays(int(self._lengths.sum()))
        if parts:
            np.concatenate([part[0] for part in parts], out=data)
            np.concatenate([part[1] for part in parts], out=indices)
        return Fetched(_matrix(data, indices, self._lengths, self._column), inverse(self._order))

    def _arrays(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        empty = self._buffers.empty
        return empty((size,), self._column.dtype), empty((size,), self._column.index_dtype)


def _rows_of(
    chunks: list[csr_array], homes: np.ndarray, offsets: np.ndarray, column: Column
) -> csr_array:
    """Copy rows straight from several matrices, which SciPy can do only through a second copy."""
    bounds = np.zeros((2, len(homes)), np.int64)
    for home in np.unique(homes).tolist():
        own = np.flatnonzero(homes == home)
        bounds[:, own] = chunks[home].indptr[offsets[own] + [[0], [1]]]
    lengths = np.append(0, bounds[1] - bounds[0])

    def joined(arrays: list[np.ndarray]) -> np.ndarray:
        """For so many pieces, joining bytes is several times quicker than ``concatenate``."""
        views = list(map(np.ascontiguousarray, arrays))
        rows = [
            views[home][a:b] for home, a, b in zip(homes.tolist(), *bounds.tolist(), strict=True)
        ]
        return np.frombuffer(bytearray().join(rows), arrays[0].dtype)[:]  # SciPy asks for its base

    data, indices = joined([one.data for one in chunks]), joined([one.indices for one in chunks])
    matrix = _matrix(data, indices, lengths, column)
    matrix.has_canonical_format = True  # as the chunks have
    return matrix


def _matrix(
    data: np.ndarray, indices: np.ndarray, lengths: np.ndarray, column: Column
) -> csr_array:
    """``lengths`` begins with a 0."""
    return csr_of(data, indices, lengths.cumsum(), column.layout[1][0])
