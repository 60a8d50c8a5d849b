"""A grid of chunks and taking whole rows from it, which arrays, tables and matrices share."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from dask_torch_data._context import Cancelled
from dask_torch_data._indexing import inverse
from dask_torch_data._shipped import batching
from dask_torch_data._shipped.batching import Array, Batch, Computed
from dask_torch_data._shipped.chunks.buffers import BufferPool, raw
from dask_torch_data._shipped.chunks.columns import Column
from dask_torch_data._shipped.chunks.meta import EVEN, Runs
from dask_torch_data._shipped.chunks.ragged import Ragged, Room, can_join
from dask_torch_data._shipped.chunks.take import RaggedHead, empty_rows, is_contiguous
from dask_torch_data._sources.source import Fetched, InSlab, Plan, Source
from dask_torch_data._stores.base import AsOne, ChunkBackend, ChunkRequest
from dask_torch_data._stores.slab import Grid, Slab

_CELLS_PER_CHUNK = 16

WIDE = 1 << 13  # bytes from which a row is worth moving on its own


class Axis:
    """The ``sizes`` of the chunks along one axis."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = np.array(sizes, np.int64)
        self.stops = self.sizes.cumsum()
        self.starts = self.stops - self.sizes
        self.length = int(self.stops[-1])
        even = len(set(sizes[:-1])) < 2 and 0 < sizes[-1] <= sizes[0]
        self._even = int(sizes[0]) if even else 0

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each position's chunk, and its offset there."""
        if self._even:
            chunks = positions // self._even
            return chunks, positions - chunks * self._even
        # Searching is slow for positions in random order, so only those near a border are sought.
        shift, first_of_cell = self._cells
        chunks = first_of_cell.take(positions >> shift)
        late = (positions >= self.stops.take(chunks)).nonzero()[0]
        chunks[late] = self.stops.searchsorted(positions[late], "right")
        return chunks, positions - self.starts.take(chunks)

    def __reduce__(self) -> tuple[type, tuple[list[int]]]:
        return Axis, (self.sizes.tolist(),)

    @functools.cached_property
    def _cells(self) -> tuple[int, np.ndarray]:
        shift = (self.length // (_CELLS_PER_CHUNK * len(self.sizes))).bit_length()
        return shift, self.stops.searchsorted(np.arange(0, self.length, 1 << shift), "right")


class Chunked(Source):
    """A source whose chunks are numbered in C order from ``first``.

    Attributes
    ----------
    columns : list
        Those of a table, which a DataFrame has ``labels`` for, or the one of an array.
    slab : Slab or None
        The chunks that are cached on this host.
    given_lengths : sequence of int
        Those of its chunks along axis 0 as the user made them, if opening has joined some.
    """

    slab: Slab | None = None
    given_lengths: Sequence[int] = ()

    def __init__(
        self,
        backend: ChunkBackend,
        label: str,
        first: int,
        sizes: Sequence[Sequence[int]],
        columns: list[Column],
        labels: tuple[Hashable, ...] | None = None,
    ) -> None:
        self.columns, self._labels = columns, labels
        self.dtypes = dict(zip(labels or [None], map(self._described, columns), strict=False))
        self.lay_out(backend, label, first, sizes)

    def lay_out(
        self, backend: ChunkBackend, label: str, first: int, sizes: Sequence[Sequence[int]]
    ) -> None:
        """Read from chunks of these ``sizes``. A copy of a source may be given others."""
        self.backend, self.label = backend, label
        self.axes = list(map(Axis, sizes))
        self.shape = tuple(axis.length for axis in self.axes)
        self.tiles = math.prod(map(len, sizes[1:]))  # the chunks that one row crosses
        self.chunks = range(first, first + len(sizes[0]) * self.tiles)
        self._offset_type = np.min_scalar_type(-max(*sizes[0], 1))  # to keep requests small
        self.row_bytes = float(self._bytes_before()[-1]) / max(self.shape[0], 1)
        self._usual_size = self._stored_row_bytes = self.row_bytes
        self._uneven_sizes: tuple[Axis, np.ndarray] | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, columns=list(map(Column._make, state["columns"])))

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "slab": None}

    @property
    def subjects(self) -> list[str]:
        """What to call each column in an error."""
        return [f"The array {self.label}"]

    @property
    def lists(self) -> dict[Hashable, Column]:
        columns = zip(self.dtypes, self.columns, strict=True)
        return {name: column for name, column in columns if column.kind == "lists"}

    @property
    def stored(self) -> Chunked:
        return self

    def plan(self, rows: np.ndarray, buffers: BufferPool) -> Plan:
        if (slab := self.slab) and len(rows) and (columns := slab.columns_with(rows)):
            return Plan([], lambda: InSlab(self._batch_of(columns), rows))
        if self.tiles == 1:
            return self.plan_tile(rows, 0, buffers)
        plans = [self.plan_tile(rows, tile, buffers) for tile in range(self.tiles)]
        tiles = (plan.finish().cut(0, len(rows)) for plan in plans)
        requests = [request for plan in plans for request in plan.requests]
        return Plan(requests, lambda: Fetched(self._side_by_side(tiles, len(rows), buffers)))

    @abstractmethod
    def plan_tile(self, rows: np.ndarray, tile: int, buffers: BufferPool) -> Plan:
        """Plan to fetch from the backend these rows' parts in one of the chunks that they cross."""

    def columns_in(self, batch: Batch) -> list[Array]:
        return list(batching.columns(batch))

    def empty_slab(self) -> Slab:
        lengths = self.axes[0].sizes.repeat(self.tiles)
        nbytes = self.bytes_of(np.arange(len(self.chunks)))
        grid = Grid(lengths, self.tile_shapes, self.axes[0].locate, nbytes)
        return Slab(grid, self._cached_columns)

    def cached_chunk(self, number: int) -> object:
        """Return a chunk of the slab as `opened` would, given its number in the backend."""
        if (slab := self.slab) is None:  # its dataset has been closed
            raise Cancelled
        own = number - self.chunks.start
        return self._chunk_of(slab.columns_of(own), own % self.tiles)

    def cached_lists(self, label: Hashable, rows: np.ndarray) -> Ragged | None:
        slab = self.slab
        return slab.lists_with(list(self.dtypes).index(label), rows) if slab else None

    def contents(self) -> object:
        """Return a value that is equal in two processes only if their slabs would be."""
        sizes = [axis.sizes.tolist() for axis in self.axes]
        return self.backend.contents(self.chunks), sizes, list(map(tuple, self.columns))

    @property
    def form(self) -> object:
        """Equal for sources that differ only in their rows."""
        later = [axis.sizes.tolist() for axis in self.axes[1:]]
        return type(self), self.backend.place, later, self.columns, list(self.dtypes)

    @staticmethod
    def joined(parts: Sequence[Chunked]) -> Chunked:
        """Return sources of one `form` laid end to end, with a backend of its own."""
        first, joined = parts[0], copy.copy(parts[0])
        backend = first.backend.joined([(one.backend, n) for one in parts for n in one.chunks])
        lengths = np.concatenate([one.axes[0].sizes for one in parts])
        sizes = [lengths.tolist(), *(axis.sizes.tolist() for axis in first.axes[1:])]
        joined.lay_out(backend, f"{first.label} or another member", 0, sizes)
        nbytes = [one.bytes_of(np.array([n])) for one in parts for n in range(len(one.chunks))]
        runs = zip(lengths.repeat(first.tiles).tolist(), nbytes, strict=True)
        joined.expect_sizes([[run] for run in runs])
        joined.row_bytes = sum(one.row_bytes * one.shape[0] for one in parts) / joined.shape[0]
        return joined

    def rows_of(self, chunk: int) -> range:
        """Return the rows of a chunk, which is counted within this source."""
        axis, number = self.axes[0], chunk // self.tiles
        return range(axis.starts[number], axis.stops[number])

    def bytes_of(self, chunks: np.ndarray) -> int:
        """Return about how much memory some chunks take, which are counted within this source."""
        share = self._usual_size / self._stored_row_bytes if self._stored_row_bytes else 0
        return round(self.backend.nbytes[self.chunks.start + chunks].sum() * share)

    @functools.cached_property
    def tile_shapes(self) -> list[tuple[int, ...]]:
        return list(itertools.product(*(axis.sizes.tolist() for axis in self.axes[1:])))

    def expect_sizes(self, by_chunk: list[Runs]) -> None:
        """Record how much memory the rows take, given each chunk's runs of rows and their bytes."""
        if self.tiles == 1:
            flat = itertools.chain.from_iterable(itertools.chain.from_iterable(by_chunk))
            lengths, nbytes = np.fromiter(flat, float).reshape(-1, 2).T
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

    def locate(self, rows: np.ndarray, tile: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Return one of each row's chunks by its number in the backend, and its offset there."""
        chunks, offsets = self.axes[0].locate(rows)
        if self.tiles > 1:
            chunks *= self.tiles
        chunks += self.chunks.start + tile
        return chunks, offsets.astype(self._offset_type)

    def places_of(self, label: Hashable) -> list[int] | None:
        """Return the ``places`` of a request for this one column."""
        return None

    @property
    def _cached_columns(self) -> list[Column]:
        """Those that `columns_in` gives, and that a slab gives to `_batch_of` and `_chunk_of`."""
        return self.columns

    def _described(self, column: Column) -> str:
        return column.description

    def _column_of(self, tile: int) -> Column:
        """Describe an array's part in one of the chunks that its rows cross."""
        column = self.columns[0]
        return column if self.tiles == 1 else column._replace(shape=self.tile_shapes[tile])

    def _batch_of(self, columns: Sequence[Array | Computed]) -> Batch | Computed:
        return columns[0] if self._labels is None else dict(zip(self._labels, columns, strict=True))

    def _chunk_of(self, columns: Sequence[Array | Computed], tile: int) -> object:
        return columns[0]

    def _side_by_side(self, tiles: Iterable[Batch], rows: int, buffers: BufferPool) -> Array:
        raise NotImplementedError

    def _bytes_before(self) -> np.ndarray:
        nbytes = self.backend.nbytes[self.chunks.start : self.chunks.stop]
        return np.append(0, nbytes.reshape(-1, self.tiles).sum(axis=1).cumsum())


class Dense(Chunked):
    """An array, of any dtype and number of axes."""

    @property
    def column(self) -> Column:
        return self.columns[0]

    def plan_tile(self, rows: np.ndarray, tile: int, buffers: BufferPool) -> Plan:
        place, columns = self.locate(rows, tile), [self._column_of(tile)]
        request = RowRequest(*place, columns, self.subjects, buffers, from_array=True)
        return Plan(
            [request], lambda: request.referred or Fetched(request.result()[0], request.where())
        )

    def _side_by_side(self, tiles: Iterable[Batch], rows: int, buffers: BufferPool) -> np.ndarray:
        out = buffers.empty((rows, *self.shape[1:]), self.column.dtype)
        slices = [map(slice, axis.starts.tolist(), axis.stops.tolist()) for axis in self.axes[1:]]
        for place, tile in zip(itertools.product(*slices), tiles, strict=True):
            out[:, *place] = tile
        return out


class InThisProcess(list[np.ndarray]):
    """A list that is empty when it arrives in another process."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return list, ()


class RowRequest(ChunkRequest):
    """Asks for rows, which arrive in one array for each column."""

    referred: InSlab | None = None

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
        first = columns[0]
        self.may_refer = from_array and first.kind == "values" and not first.dtype.hasobject
        self._wide = self.may_refer and first.row_bytes >= WIDE
        self.operation = "wide rows" if self._wide else "rows"

    def refer_to(self, chunks: list[np.ndarray], as_one: AsOne) -> int:
        dtype = self._columns[0].dtype
        if len(self.aside) or not all(is_contiguous(one, dtype) and one.size for one in chunks):
            return 0
        if (found := as_one(chunks)) is None:
            return 0
        starts = np.empty(self.used[-1] + 1, np.intp)
        starts[self.used] = found[1]
        self.referred = InSlab(found[0], starts.take(self.chunks) + self._offsets, chunks)
        return chunks[0][:1].nbytes * len(self.chunks)

    def begin(self, order: np.ndarray) -> None:
        self._order, self._sorted = order, self._offsets.take(order)
        self.arrays = empty_rows(len(order), self._columns, self._buffers)
        self._ragged: dict[int, dict[int, Ragged]] = {}  # by column, and by the start of a run
        self._rooms: dict[int, Room] = {}

    def arguments(self, run: slice) -> tuple[np.ndarray, list[Column], InThisProcess]:
        is_whole = run.stop - run.start == len(self._order) and not self._wide
        return self._sorted[run], self._columns, InThisProcess(self.arrays if is_whole else ())

    def receive(self, run: slice, answer: list[np.ndarray | RaggedHead]) -> list[memoryview]:
        if self._wide:  # each goes straight to its place
            whole, size = raw(self.arrays[0]), self.arrays[0][:1].nbytes
            return [whole[row * size : (row + 1) * size] for row in self._order[run].tolist()]
        answers, destinations = iter(answer), []
        for number, array in enumerate(self.arrays):
            if not array.dtype.hasobject:
                destinations.append(raw(array[run]))
            elif isinstance(objects := next(answers), np.ndarray):
                array[run] = objects
            else:
                dtype, lengths, row_type, missing = objects
                if number not in self._rooms:
                    self._rooms[number] = Room(lengths, len(array), dtype, self._buffers)
                values = self._rooms[number].for_run(run, int(lengths.sum()), dtype)
                rows = Ragged.of_lengths(values, lengths, row_type, missing)
                self._ragged.setdefault(number, {})[run.start] = rows
                destinations.append(raw(values))
        return destinations

    def result(self) -> list[np.ndarray | Ragged]:
        """Return the columns, once they have come. Lists stay `Ragged` if all of them came so."""
        columns: list[np.ndarray | Ragged] = list(self.arrays)
        for number, by_start in self._ragged.items():
            parts = [by_start[start] for start in sorted(by_start)]
            is_whole = sum(map(len, parts)) == len(self._order) and can_join(parts)
            if is_whole and not parts[0].is_text:
                columns[number] = self._rooms[number].joined(parts)
                continue
            for start, part in by_start.items():
                self.arrays[number][start : start + len(part)] = np.asarray(part)
        return columns

    def where(self) -> np.ndarray | None:
        """Return where each row is in `result`, unless they are in the order asked."""
        return None if self._wide else inverse(self._order)
