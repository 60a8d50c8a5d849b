"""The chunks of one source laid end to end in a file, so that any of its rows are one ``take``."""

from __future__ import annotations

import itertools
import math
import mmap
import pickle
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dask_torch_data._shipped.batching import Array, Computed
from dask_torch_data._shipped.chunks.buffers import raw
from dask_torch_data._shipped.chunks.columns import Column
from dask_torch_data._shipped.chunks.extension import objects
from dask_torch_data._shipped.chunks.ragged import HAS_ARROW, Ragged, as_ragged
from dask_torch_data._stores.host_file import HostFile

_BYTE, _OFFSET = np.dtype(np.uint8), np.dtype(np.int64)
# Values of varying size get this much more of the file than they are expected to need, since what
# is not written takes no room.
_SPARE_FACTOR, _SPARE_BYTES = 8, 1 << 26
_NONE, _TEXT, _BYTES, _PICKLE = range(4)  # how an object is stored


class DoesNotFit(ValueError):
    """A chunk's values cannot be stored in their column."""


class Grid(NamedTuple):
    """A source's chunks, numbered from 0 in C order.

    Attributes
    ----------
    lengths : array of int
        The rows of each chunk.
    tiles : list of tuple
        For each of the chunks that one row crosses, the shape of its part of that row.
    locate : callable
        Returns each row's chunk along axis 0, and its offset there.
    """

    lengths: np.ndarray
    tiles: list[tuple[int, ...]]
    locate: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
    nbytes: int


class Slab:
    """Where each chunk belongs in a file, and once `attach` has been called, those that are there.

    A part of the file that was never written reads as zeros. So a chunk is marked as present only
    when it is whole, and it never changes after that. Only the holder of the file's lock may write.
    """

    file: HostFile
    present: np.ndarray

    def __init__(self, grid: Grid, columns: list[Column]) -> None:
        self._grid, self._space = grid, _Space()
        self._flags = self._space.region(len(grid.lengths), np.dtype(bool))
        self._columns = [_column(self._space, grid, one) for one in columns]
        self._is_full = False

    @property
    def size(self) -> int:
        return self._space.size

    @staticmethod
    def can_hold(column: Column) -> bool:
        dtype, shape = column.layout
        return not dtype.hasobject or (dtype.kind == "O" and not shape)

    def attach(self, file: HostFile) -> None:
        self.file = self._space.file = file
        self._space.memory = file.mapped(self.size, self._flags.length)
        self.present = self._flags.array

    def columns_with(self, rows: np.ndarray) -> list[np.ndarray | Computed] | None:
        """Return whole columns to index with these rows, if all of the rows are here."""
        if len(self._grid.tiles) > 1:
            return None
        self._is_full = self._is_full or bool(self.present[self._grid.lengths > 0].all())
        if self._is_full or self.present.take(self._grid.locate(rows)[0]).all():
            return [column.whole() for column in self._columns]
        return None

    def lists_with(self, number: int, rows: np.ndarray) -> Ragged | None:
        """Return rows of one column without copying them, if all are here and lengths vary."""
        column = self._columns[number]
        return (
            column.in_place(rows)
            if isinstance(column, _Lists) and self.columns_with(rows)
            else None
        )

    def columns_of(self, chunk: int) -> list[np.ndarray | Ragged | Computed]:
        """Return the columns of a chunk that is present."""
        return [column.of_chunk(chunk) for column in self._columns]

    def write(self, chunk: int, first: int, columns: Sequence[Array]) -> None:
        """Store a chunk's rows from the ``first`` on. The parts of a chunk must come in order."""
        for column, rows in zip(self._columns, columns, strict=True):
            column.write(chunk, first, rows)

    def mark(self, chunk: int) -> None:
        self._flags.write(chunk, np.ones(1, bool))


class _Space:
    """Divides a file into regions."""

    file: HostFile
    memory: mmap.mmap
    size = 0

    def region(self, length: int, dtype: np.dtype) -> _Region:
        region = _Region(self, self.size, length, dtype)
        self.size += (length * dtype.itemsize // mmap.PAGESIZE + 1) * mmap.PAGESIZE
        return region


class _Region(NamedTuple):
    space: _Space
    offset: int
    length: int
    dtype: np.dtype

    @property
    def array(self) -> np.ndarray:
        # Through a memoryview, which keeps the file mapped for as long as the array lives.
        return np.ndarray((self.length,), self.dtype, memoryview(self.space.memory), self.offset)

    def read(self, place: int) -> int:
        """Return an integer that may not have been written yet."""
        size = self.dtype.itemsize
        return np.frombuffer(
            self.space.file.read(self.offset + place * size, size), self.dtype
        ).item()

    def write(self, start: int, values: np.ndarray) -> None:
        if values.dtype != self.dtype or start + values.size > self.length:
            raise DoesNotFit(f"there is no place for {values.size} more values of {values.dtype}")
        offset = self.offset + start * self.dtype.itemsize
        self.space.file.write(offset, raw(np.ascontiguousarray(values)))


def _column(space: _Space, grid: Grid, column: Column) -> _Dense | _Lists | _Objects:
    """What its ``whole`` and ``of_chunk`` return gives rows as a fetch does, when indexed."""
    dtype, shape = column.layout
    if not dtype.hasobject:
        return _Dense(space, grid, dtype, grid.tiles if len(grid.tiles) > 1 else [shape])
    if column.kind == "lists" and column.shape is None:
        return _Lists(space, grid, column.dtype)
    return _Objects(space, grid)


class _Dense:
    """Rows of one shape."""

    def __init__(
        self, space: _Space, grid: Grid, dtype: np.dtype, shapes: list[tuple[int, ...]]
    ) -> None:
        self._lengths, self._shapes = grid.lengths, shapes
        widths = np.resize(list(map(math.prod, shapes)), len(grid.lengths))
        self._starts = np.append(0, (grid.lengths * widths).cumsum())
        self._values = space.region(int(self._starts[-1]), dtype)

    def write(self, chunk: int, first: int, rows: Array) -> None:
        rows = np.asarray(rows)
        self._values.write(int(self._starts[chunk]) + first * math.prod(rows.shape[1:]), rows)

    def whole(self) -> np.ndarray:
        return self._values.array.reshape(self._lengths.sum(), *self._shapes[0])

    def of_chunk(self, chunk: int) -> np.ndarray:
        values = self._values.array[self._starts[chunk] : self._starts[chunk + 1]]
        return values.reshape(self._lengths[chunk], *self._shapes[chunk % len(self._shapes)])


class _Lists:
    """Rows of varying length, whose values lie in the order in which their chunks came.

    The offsets are 0, then those of each chunk with the end of its last row, and then the end of
    all values. So they are those of a `Ragged` that has an unused part before each chunk.
    """

    def __init__(self, space: _Space, grid: Grid, dtype: np.dtype) -> None:
        self._grid, self._firsts = grid, np.append(0, (grid.lengths + 1).cumsum()) + 1
        self._offsets = space.region(int(self._firsts[-1]) + 1, _OFFSET)
        room = _SPARE_FACTOR * grid.nbytes + _SPARE_BYTES
        self._values = space.region(room // dtype.itemsize, dtype)

    def write(self, chunk: int, first: int, rows: Array) -> None:
        if (ragged := as_ragged(rows)) is None or ragged.has_missing:
            raise DoesNotFit("its lists are nested")
        ragged, last = ragged.packed(), self._offsets.length - 1
        self._offsets.write(0, np.zeros(1, _OFFSET))
        end = self._offsets.read(last)
        self._values.write(end // self._values.dtype.itemsize, ragged.values)
        self._offsets.write(int(self._firsts[chunk]) + first, ragged.offsets + end)
        self._offsets.write(last, ragged.offsets[-1:] + end)

    def whole(self) -> Computed:
        return Computed(lambda rows: self.in_place(rows).packed())

    def of_chunk(self, chunk: int) -> Ragged:
        offsets = self._offsets.array[self._firsts[chunk] : self._firsts[chunk + 1]]
        return Ragged(self._values.array[: offsets[-1] // self._values.dtype.itemsize], offsets)

    def in_place(self, rows: np.ndarray) -> Ragged:
        parts = rows + self._grid.locate(rows)[0] + 1
        return Ragged(self._values.array, self._offsets.array, picks=parts)


class _Objects:
    """Text, bytes, and pickles of anything else."""

    def __init__(self, space: _Space, grid: Grid) -> None:
        self._forms, self._content = _Dense(space, grid, _BYTE, [()]), _Lists(space, grid, _BYTE)

    def write(self, chunk: int, first: int, rows: Array) -> None:
        rows = np.asarray(rows)
        if HAS_ARROW and (content := as_ragged(rows)) is not None and content.is_text:
            forms = np.full(len(rows), _TEXT if content.row_type is str else _BYTES, _BYTE)
            if content.missing is not None:
                forms[content.missing] = _NONE
            stored = Ragged(content.values, content.offsets)
        else:
            pickles = [pickle.dumps(row, protocol=5) for row in rows]
            forms = np.full(len(rows), _PICKLE, _BYTE)
            lengths = np.fromiter(map(len, pickles), np.int64)
            stored = Ragged.of_lengths(np.frombuffer(b"".join(pickles), _BYTE), lengths)
        self._forms.write(chunk, first, forms)
        self._content.write(chunk, first, stored)

    def whole(self) -> Computed:
        forms, content = self._forms.whole(), self._content.in_place
        return Computed(lambda rows: _decoded(forms[rows], content(rows).packed()))

    def of_chunk(self, chunk: int) -> Computed:
        forms, content = self._forms.of_chunk(chunk), self._content.of_chunk(chunk)
        return Computed(lambda rows: _decoded(forms[rows], content[rows]))


def _decoded(forms: np.ndarray, content: Ragged) -> np.ndarray:
    rows = np.empty(len(forms), object)
    for form in np.bincount(forms).nonzero()[0].tolist():
        places = np.flatnonzero(forms == form)
        own = content[places] if len(places) < len(rows) else content
        if form == _PICKLE:
            own = own.packed()
            bounds = itertools.pairwise(own.offsets.tolist())
            rows[places] = objects([pickle.loads(own.values.data[a:b]) for a, b in bounds])
        elif form != _NONE:
            own.row_type = str if form == _TEXT else bytes
            rows[places] = np.asarray(own)
    return rows
