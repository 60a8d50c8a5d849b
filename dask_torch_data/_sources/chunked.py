"""What arrays, tables and sparse matrices share: a grid of chunks, and taking whole rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_torch_data._indexing import inverse
from dask_torch_data._shipped.chunks.buffers import BufferPool, raw
from dask_torch_data._shipped.chunks.columns import Column, layout
from dask_torch_data._shipped.chunks.ragged import Ragged, Room, can_join
from dask_torch_data._shipped.chunks.sizes import EVEN
from dask_torch_data._sources.axis import Axis
from dask_torch_data._sources.source import Source
from dask_torch_data._stores.base import ChunkBackend
from dask_torch_data._stores.request import ChunkRequest

WIDE = 1 << 13  # bytes from which a row is worth moving on its own


class Chunked(Source):
    """A source whose chunks are numbered in C order from ``first``."""

    def __init__(
        self, backend: ChunkBackend, label: str, first: int, sizes: Sequence[Sequence[int]]
    ) -> None:
        self.backend, self.label = backend, label
        self.axes = list(map(Axis, sizes))
        self.shape = tuple(axis.length for axis in self.axes)
        self.tiles = math.prod(map(len, sizes[1:]))  # the chunks that one row crosses
        self.chunks = range(first, first + len(sizes[0]) * self.tiles)
        self._offset_type = np.min_scalar_type(-max(*sizes[0], 1))  # to keep requests small
        self.row_bytes = float(self._bytes_before()[-1]) / max(self.shape[0], 1)
        self._usual_size = self.row_bytes
        self._uneven_sizes: tuple[Axis, np.ndarray] | None = None

    def expect_sizes(self, by_chunk: list[list[tuple[int, float]]]) -> None:
        """Record how much memory the rows take, given each chunk's runs of rows and their bytes."""
        if self.tiles == 1:
            lengths, nbytes = np.array([run for runs in by_chunk for run in runs]).T
        else:
            totals = np.array([sum(nbytes for _, nbytes in runs) for runs in by_chunk])
            lengths, nbytes = self.axes[0].sizes, totals.reshape(-1, self.tiles).sum(axis=1)
        self._usual_size = float(nbytes.sum()) / max(self.shape[0], 1)
        sizes = nbytes / np.maximum(lengths, 1)
        if sizes.max() > EVEN * self._usual_size > 0:
            self._uneven_sizes = Axis(lengths.astype(int).tolist()), sizes

    def sizes(self, rows: np.ndarray) -> np.ndarray | float:
        if self._uneven_sizes is None:
            return self._usual_size
        runs, sizes = self._uneven_sizes
        return sizes.take(runs.locate(rows)[0])

    def borders(self) -> np.ndarray:
        return np.unique(np.append(self.axes[0].stops, 0))

    def chunk_bytes(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        before, locate = self._bytes_before(), self.axes[0].locate
        return before[locate(stops - 1)[0] + 1] - before[locate(starts)[0]]

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's first chunk by its number in the backend, and its offset there."""
        chunks, offsets = self.axes[0].locate(rows)
        if self.tiles > 1:
            chunks *= self.tiles
        chunks += self.chunks.start
        return chunks, offsets.astype(self._offset_type)

    def places_of(self, label: Any) -> list[int] | None:
        """Return the ``places`` of a request for this one column."""
        return None

    def _bytes_before(self) -> np.ndarray:
        nbytes = self.backend.nbytes[self.chunks.start : self.chunks.stop]
        return np.append(0, nbytes.reshape(-1, self.tiles).sum(axis=1).cumsum())


class InThisProcess(list[np.ndarray]):
    """A list that is empty when it arrives in another process."""

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()


class RowRequest(ChunkRequest):
    """Asks for rows, which arrive in one array for each column."""

    def __init__(
        self,
        chunks: np.ndarray,
        offsets: np.ndarray,
        columns: list[Column],
        subjects: Sequence[str],
        buffers: BufferPool,
        *,
        from_array: bool,
    ) -> None:
        super().__init__(chunks, subjects)
        self._offsets, self._columns, self._buffers = offsets, columns, buffers
        kind, dtype, shape = columns[0]
        plain = from_array and kind == "values" and not dtype.hasobject
        self._wide = plain and dtype.itemsize * math.prod(shape or ()) >= WIDE
        self.operation = "wide rows" if self._wide else "rows"

    def begin(self, order: np.ndarray) -> None:
        self._order, self._sorted = order, self._offsets.take(order)
        self.arrays = [
            self._buffers.empty((len(order), *shape), dtype)
            for dtype, shape in map(layout, self._columns)
        ]
        self._ragged: dict[int, dict[int, Ragged]] = {}  # by column, and by the start of a run
        self._rooms: dict[int, Room] = {}

    def arguments(self, run: slice) -> tuple[Any, ...]:
        is_whole = run.stop - run.start == len(self._order) and not self._wide
        return self._sorted[run], self._columns, InThisProcess(self.arrays if is_whole else ())

    def receive(self, run: slice, answer: Any) -> list[memoryview]:
        if self._wide:  # each goes straight to its place
            whole, size = raw(self.arrays[0]), self.arrays[0][0].nbytes
            return [whole[row * size : (row + 1) * size] for row in self._order[run].tolist()]
        answers, destinations = iter(answer), []
        for number, array in enumerate(self.arrays):
            if not array.dtype.hasobject:
                destinations.append(raw(array[run]))
            elif isinstance(objects := next(answers), np.ndarray):
                array[run] = objects
            else:
                dtype, lengths, *details = objects
                if number not in self._rooms:
                    self._rooms[number] = Room(lengths, len(array), dtype, self._buffers)
                values = self._rooms[number].for_run(run, int(lengths.sum()), dtype)
                rows = Ragged.of_lengths(values, lengths, *details)
                self._ragged.setdefault(number, {})[run.start] = rows
                destinations.append(raw(values))
        return destinations

    def result(self) -> list[Any]:
        """Return the columns, once they have come. Lists stay `Ragged` if all of them came so."""
        columns: list[Any] = list(self.arrays)
        for number, by_start in self._ragged.items():
            parts = [by_start[start] for start in sorted(by_start)]
            is_whole = sum(map(len, parts)) == len(self._order) and can_join(parts)
            if is_whole and not parts[0].is_text:
                columns[number] = self._rooms[number].joined(parts)
                continue
            for start, part in by_start.items():
                columns[number][start : start + len(part)] = np.asarray(part)
        return columns

    def where(self) -> np.ndarray | None:
        """Return where each row is in `result`, unless they are in the order asked."""
        return None if self._wide else inverse(self._order)


def describe(column: Column) -> str:
    kind, dtype, shape = column
    if kind == "lists":
        return f"lists of {dtype}" + (f", shape {shape}" if shape else "")
    return str(dtype) if kind in ("values", "widened") else kind
