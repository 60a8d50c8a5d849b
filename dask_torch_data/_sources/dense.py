"""Dense arrays, chunked along any axes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dask_torch_data._shipped.chunks.buffers import BufferPool
from dask_torch_data._shipped.chunks.columns import Column
from dask_torch_data._sources.chunked import Chunked, RowRequest, describe
from dask_torch_data._sources.source import Fetched, Plan
from dask_torch_data._stores.base import ChunkBackend


class Dense(Chunked):
    def __init__(
        self,
        backend: ChunkBackend,
        label: str,
        first: int,
        sizes: Sequence[Sequence[int]],
        column: Column,
    ) -> None:
        super().__init__(backend, label, first, sizes)
        self.column, self.columns = column, [column]
        self.dtypes = {None: describe(column)}

    @property
    def subjects(self) -> list[str]:
        return [f"The array {self.label}"]

    @property
    def lists(self) -> dict[Any, Column]:
        return {None: self.column} if self.column[0] == "lists" else {}

    def plan_tile(self, rows: np.ndarray, tile: int, buffers: BufferPool) -> Plan:
        column = self.column if self.tiles == 1 else (*self.column[:2], self.tile_shapes[tile])
        request = RowRequest(
            *self.locate(rows, tile), [column], self.subjects, buffers, from_array=True
        )
        return Plan(
            [request], lambda: request.referred or Fetched(request.result()[0], request.where())
        )

    def _side_by_side(self, tiles: Iterable[Any], rows: int, buffers: BufferPool) -> np.ndarray:
        out = buffers.empty((rows, *self.shape[1:]), self.column[1])
        slices = [map(slice, axis.starts.tolist(), axis.stops.tolist()) for axis in self.axes[1:]]
        for place, tile in zip(itertools.product(*slices), tiles, strict=True):
            out[:, *place] = tile
        return out
