"""Sparse matrices, whose rows arrive as CSR.

They travel and are cached as two columns of lists: each row's values, and the columns of those.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from dask_torch_data._cluster.shared_memory import private_buffers
from dask_torch_data._shipped.batching import Array, Batch, Computed
from dask_torch_data._shipped.chunks.buffers import BufferPool, raw
from dask_torch_data._shipped.chunks.columns import Column
from dask_torch_data._shipped.chunks.ragged import Ragged
from dask_torch_data._sources.chunked import Chunked, InThisProcess, RowRequest
from dask_torch_data._sources.source import Deferred, Fetched, Plan
from dask_torch_data._stores.base import AsOne

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_WORTH_A_SLICE = 1 << 10  # bytes of a row


class Sparse(Chunked):
    """A matrix with two axes, whose one `Column` describes it as if it were dense."""

    def plan_tile(self, rows: np.ndarray, tile: int, buffers: BufferPool) -> Plan:
        column = self._column_of(tile)
        request = _SparseRows(*self.locate(rows, tile), column, self.subjects, buffers)
        return Plan([request], request.fetched)

    def columns_in(self, batch: csr_array) -> list[Array]:
        indices = batch.indices.astype(self.columns[0].index_dtype, copy=False)
        return [Ragged.of_lengths(one, np.diff(batch.indptr)) for one in (batch.data, indices)]

    @property
    def _cached_columns(self) -> list[Column]:
        return _as_lists(self.columns[0])

    def _described(self, column: Column) -> str:
        return f"sparse {column.dtype}"

    def _batch_of(self, columns: Sequence[Array | Computed]) -> Computed:
        return self._chunk_of(columns, 0)

    def _chunk_of(self, columns: Sequence[Array | Computed], tile: int) -> Computed:
        (data, indices), (width,) = columns, self.tile_shapes[tile]
        return Computed(lambda rows: _matrix(data[rows], indices[rows], width))

    def _side_by_side(self, tiles: Iterable[Batch], rows: int, buffers: BufferPool) -> csr_array:
        from scipy.sparse import hstack

        return hstack(list(tiles), format="csr")


class _SparseRows(RowRequest):
    def __init__(
        self,
        chunks: np.ndarray,
        offsets: np.ndarray,
        column: Column,
        subjects: Sequence[str],
        buffers: BufferPool,
    ) -> None:
        super().__init__(chunks, offsets, _as_lists(column), subjects, buffers, from_array=False)
        self.operation, self.may_refer = "sparse", True
        self._column, (self._width,) = column, column.layout[1]

    def refer_to(self, chunks: list[csr_array], as_one: AsOne) -> int:
        dtype, index = (column.dtype for column in self._columns)
        if len(self.aside) or any(
            (one.data.dtype, one.indices.dtype) != (dtype, index) for one in chunks
        ):
            return 0
        values = sum(one.nnz for one in chunks) / sum(one.shape[0] for one in chunks)
        if (size := values * (dtype.itemsize + index.itemsize)) < _WORTH_A_SLICE:
            return 0
        homes, offsets = self.used.searchsorted(self.chunks), self._offsets.astype(np.intp)
        self.referred = Deferred(lambda picks: _rows_of(chunks, homes[picks], offsets[picks]))
        return round(size * len(homes))

    def arguments(self, run: slice) -> tuple[np.ndarray, list[Column], InThisProcess]:
        return self._sorted[run], [self._column], InThisProcess()

    def fetched(self) -> Fetched:
        if self.referred:
            return self.referred
        data, indices = (
            rows
            if isinstance(rows, Ragged)
            else Ragged.of_lengths(np.empty(0, column.dtype), np.empty(0, int))
            for rows, column in zip(self.result(), self._columns, strict=True)
        )
        return Fetched(_matrix(data, indices, self._width), self.where())


def _as_lists(matrix: Column) -> list[Column]:
    return [Column("lists", dtype, None) for dtype in (matrix.dtype, matrix.index_dtype)]


def _rows_of(chunks: list[csr_array], homes: np.ndarray, offsets: np.ndarray) -> csr_array:
    """Copy rows straight from several matrices, which SciPy can do only through a second copy."""
    bounds = np.zeros((2, len(homes)), np.int64)
    for home in np.unique(homes).tolist():
        own = np.flatnonzero(homes == home)
        bounds[:, own] = chunks[home].indptr[offsets[own] + [[0], [1]]]
    lengths = bounds[1] - bounds[0]

    def joined(arrays: list[np.ndarray]) -> Ragged:
        out = private_buffers.empty((int(lengths.sum()),), arrays[0].dtype)
        # NumPy would let go of the GIL for each small copy, and then wait for it.
        sources, target, end = [raw(np.ascontiguousarray(one)) for one in arrays], raw(out), 0
        starts, stops = (bounds * out.itemsize).tolist()
        for home, start, stop in zip(homes.tolist(), starts, stops, strict=True):
            if start < stop:
                target[end : (end := end + stop - start)] = sources[home][start:stop]
        return Ragged.of_lengths(out, lengths)

    data, indices = joined([one.data for one in chunks]), joined([one.indices for one in chunks])
    matrix = _matrix(data, indices, chunks[0].shape[1])
    matrix.has_canonical_format = True  # as the chunks have
    return matrix


def _matrix(data: Array, indices: Array, width: int) -> csr_array:
    from scipy.sparse import csr_array

    assert isinstance(data, Ragged) and isinstance(indices, Ragged)
    data, indices = data.packed(), indices.packed()
    starts = data.offsets // data.values.itemsize
    if starts[-1] < 2**31:
        starts = starts.astype(indices.values.dtype)  # or SciPy would widen the indices
    return csr_array((data.values, indices.values, starts), (len(data), width))
