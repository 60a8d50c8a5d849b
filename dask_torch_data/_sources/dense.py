"""Dense arrays, chunked along any axes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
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
        self.column = column
        self.dtypes = {None: describe(column)}
        self.subjects = [f"The array {label}"]

    @property
    def lists(self) -> dict[Any, Column]:
        return {None: self.column} if self.column[0] == "lists" else {}

    def plan(self, rows: np.ndarray, buffers: BufferPool) -> Plan:
        chunks, offsets = self.locate(rows)
        if self.tiles == 1:
            whole = RowRequest(
                chunks, offsets, [self.column], self.subjects, buffers, from_array=True
            )
            return Plan([whole], lambda: Fetched(whole.result()[0], whole.where()))

        kind, dtype, _ = self.column
        tiles = []
        slices = [map(slice, axis.starts.tolist(), axis.stops.tolist()) for axis in self.axes[1:]]
        for number, place in enumerate(itertools.product(*slices)):
            column = kind, dtype, tuple(part.stop - part.start for part in place)
            tile = RowRequest(
                chunks + number, offsets, [column], self.subjects, buffers, from_array=True
            )
            tiles.append((place, tile))

        def assemble() -> Fetched:
            out = buffers.empty((len(rows), *self.shape[1:]), dtype)
            for place, tile in tiles:
                (values,), where = tile.result(), tile.where()
                out[:, *place] = values if where is None else values[where]
            return Fetched(out)

        return Plan([tile for _, tile in tiles], assemble)
