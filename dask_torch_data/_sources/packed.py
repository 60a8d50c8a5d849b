"""Rows of one length, cut from documents that are laid end to end."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import toolz

from dask_torch_data._arguments import whole_number
from dask_torch_data._context import FetchContext
from dask_torch_data._indexing import inverse, ranges
from dask_torch_data._shipped.chunks.buffers import BufferPool, ExpiringBufferPool, raw
from dask_torch_data._shipped.chunks.ragged import Ragged
from dask_torch_data._sources.chunked import Chunked, InThisProcess
from dask_torch_data._sources.inputs import MadeOnRead
from dask_torch_data._sources.map_rows import MappedRows
from dask_torch_data._sources.source import Deferred, Fetched, Plan, Source
from dask_torch_data._sources.table import TableColumns
from dask_torch_data._sources.windows import Windows
from dask_torch_data._stores.base import ChunkRequest, MetaRequest

_INT64 = np.dtype(np.int64)

# Tokens and positions each take a buffer, of every size through which an epoch's reads grow. The
# common pool keeps too few, and fresh pages would take a fifth of the time.
_row_buffers = ExpiringBufferPool(keep=32)
_known: weakref.WeakKeyDictionary[Source, dict[Hashable, np.ndarray]] = weakref.WeakKeyDictionary()


def pack(lists: object, length: int, *, end: int | None = None, column: Hashable = None) -> Packs:
    """Return a source whose row is the next ``length`` tokens of the documents laid end to end.

    A row is a dict of two int64 arrays: ``input_ids``, and ``position_ids``, which count from 0 at
    the start of each document and of the row. A document may go on in the next row, also across
    partitions, so only the tokens that do not fill the very last row are left out.

    Nothing is copied on the cluster, and only a row's own tokens travel. Opening a dataset fetches
    the documents' lengths, and keeps about 10 bytes for each.

    Parameters
    ----------
    lists
        A name, or a Dask or pandas Series or DataFrame, with a list of integers for each document.
    length : int
        The number of tokens in a row.
    end : int, optional
        A token to put after each document, such as the tokenizer's ``eos_token_id``.
    column : optional
        The column to read, if a DataFrame has several that hold lists of integers.

    Examples
    --------
    >>> documents = pandas.Series([[5, 6], [7, 8, 9, 10]])
    >>> DaskDataset(pack(documents, 4, end=0))[0]
    {'input_ids': array([5, 6, 0, 7]), 'position_ids': array([0, 1, 2, 0])}
    """
    if isinstance(lists, MappedRows | Windows | Packs):
        raise TypeError(
            "pack needs lists that are stored, but got the result of map_rows, windows or pack. "
            "Make the lists with map_partitions, and pass that."
        )
    return Packs(
        lists if column is None else TableColumns(lists, [column]),
        whole_number("length", length, 1),
        None if end is None else whole_number("end", end, -(2**63), 2**63 - 1),
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Packs(MadeOnRead):
    """What `pack` returns. A dataset applies it when it opens the source."""

    made_by = "pack"

    source: object
    length: int
    end: int | None

    def view(self, opened: dict[Hashable, Source], label: str) -> dict[Hashable, Source]:
        found = [
            (source, name)
            for source in opened.values()
            for name, (_, dtype, shape) in source.lists.items()
            if dtype.kind in "iu" and np.can_cast(dtype, _INT64) and len(shape or ()) < 2
        ]
        if len(found) > 1:
            raise ValueError(
                f"pack takes one column of lists, but {label} has {[name for _, name in found]}. "
                f"Choose one, as in column={found[0][1]!r}."
            )
        if not found:
            held = sorted({kind for one in opened.values() for kind in one.dtypes.values()})
            raise TypeError(
                f"pack needs a list of integers for each document, but {label} holds "
                f"{', '.join(held)}. Give the tokens the type pandas.ArrowDtype(pyarrow.list_("
                "pyarrow.int32())), and read Parquet with dtype_backend='pyarrow'. To cut an array "
                f"of tokens, use windows(tokens, {self.length}, stride={self.length})."
            )
        stream = _Stream(*found[0], self.length, self.end)
        if 0 < stream.tokens < self.length:
            raise ValueError(
                f"pack needs tokens for one whole row, but length={self.length} and {label} has "
                f"{stream.tokens}. Pass length={stream.tokens} or less."
            )
        return {"input_ids": _Tokens(stream), "position_ids": _Positions(stream)}


class _Parts(NamedTuple):
    """The parts of documents that make some rows, in order. A document's end token counts too."""

    documents: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    counts: np.ndarray  # of the parts of each row


class _Stream:
    """One column's documents, laid end to end."""

    def __init__(self, base: Source, label: Hashable, length: int, end: int | None) -> None:
        assert isinstance(base, Chunked)
        self.base, self.label, self.length, self.end = base, label, length, end
        self.lengths = lengths_of(base, label)
        self.borders = np.zeros(len(self.lengths) + 1, np.int64)  # where each document begins
        np.add(self.lengths, end is not None, out=self.borders[1:], dtype=np.int64)
        self.tokens = int(self.borders.cumsum(out=self.borders)[-1])

    def document_at(self, tokens: np.ndarray) -> np.ndarray:
        return self.borders.searchsorted(tokens, "right") - 1

    def parts(self, rows: np.ndarray) -> _Parts:
        starts = rows.astype(np.int64) * self.length
        first, last = self.document_at(np.stack([starts, starts + self.length - 1], axis=1)).T
        counts = last - first + 1
        documents = ranges(first, counts)
        begins = self.borders.take(documents)
        starts, sizes = starts.repeat(counts) - begins, self.borders.take(documents + 1) - begins
        return _Parts(
            documents, np.maximum(starts, 0), np.minimum(starts + self.length, sizes), counts
        )

    def laid_out(self, tokens: np.ndarray, sizes: np.ndarray, is_ended: np.ndarray) -> np.ndarray:
        """Return the rows of these parts' tokens, with the end token after the marked ones."""
        ends = (sizes + is_ended).cumsum()[is_ended] - 1
        out = _row_buffers.empty((len(tokens) + len(ends),), _INT64)
        is_stored = np.ones(len(out), bool)
        is_stored[ends] = False
        out[is_stored], out[ends] = tokens, self.end or 0
        return out.reshape(-1, self.length)

    def positions(self, rows: np.ndarray) -> np.ndarray:
        _, starts, stops, _ = self.parts(rows)
        sizes, small = stops - starts, np.min_scalar_type(self.length)
        begins = ((sizes.cumsum() - sizes) % self.length).astype(small).repeat(sizes)
        begins = begins.reshape(-1, self.length)
        out = _row_buffers.empty(begins.shape, _INT64)
        out[:] = np.subtract(np.arange(self.length, dtype=small), begins, out=begins)
        return out


class _Packed(Source):
    def __init__(self, stream: _Stream) -> None:
        self._stream, base = stream, stream.base
        self.backend, self.chunks, self.label = base.backend, base.chunks, f"pack of {base.label}"
        self.shape = (stream.tokens // stream.length, stream.length)
        self.dtypes, self.row_bytes = {None: str(_INT64)}, stream.length * _INT64.itemsize

    def sizes(self, rows: np.ndarray) -> np.ndarray | float:
        return self.row_bytes

    def borders(self) -> np.ndarray:
        rows, length = self.shape
        return np.unique(
            np.minimum(-(-self._stream.borders[self._stream.base.borders()] // length), rows)
        )

    def chunk_bytes(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        stream = self._stream
        first, last = map(stream.document_at, [starts * stream.length, stops * stream.length - 1])
        return stream.base.chunk_bytes(first, last + 1)


class _Tokens(_Packed):
    @property
    def stored(self) -> Chunked:
        return self._stream.base

    def plan(self, rows: np.ndarray, buffers: BufferPool) -> Plan:
        stream = self._stream
        documents, starts, stops, counts = stream.parts(rows)
        lengths = stream.lengths[documents]
        is_ended, stops = stops > lengths, np.minimum(stops, lengths)
        sizes, firsts = stops - starts, counts.cumsum() - counts

        def rows_in(values: np.ndarray, begins: np.ndarray) -> Fetched:
            def make(picks: np.ndarray) -> np.ndarray:
                own = ranges(firsts[picks], counts[picks])
                return stream.laid_out(
                    _joined(values, begins[own], sizes[own]), sizes[own], is_ended[own]
                )

            return Deferred(make)

        cached = stream.base.cached_lists(stream.label, documents)
        if cached is not None and np.array_equal(cached.lengths, lengths):
            return Plan([], lambda: rows_in(cached.values, cached.starts + starts))
        spans = _Spans(stream, documents, lengths, starts, stops, buffers)
        return Plan([spans], lambda: rows_in(*spans.result()))


class _Positions(_Packed):
    def plan(self, rows: np.ndarray, buffers: BufferPool) -> Plan:
        return Plan([], lambda: Deferred(lambda picks: self._stream.positions(rows[picks])))


class _Spans(ChunkRequest):
    """Asks for parts of documents. An entry is one part."""

    operation = "spans"

    def __init__(
        self,
        stream: _Stream,
        documents: np.ndarray,
        lengths: np.ndarray,
        starts: np.ndarray,
        stops: np.ndarray,
        buffers: BufferPool,
    ) -> None:
        base, label = stream.base, stream.label
        chunks, offsets = base.locate(documents)
        subject = "The column" if label is None else f"Column {label!r}"
        super().__init__(chunks, [f"{subject} of {base.label}"])
        self.places, self._column, self._buffers = base.places_of(label), base.lists[label], buffers
        self._spans = np.stack([offsets, lengths, starts, stops], dtype=np.int64)

    def begin(self, order: np.ndarray) -> None:
        runs = (np.diff(self.chunks[order], prepend=0) != 0).cumsum()
        self._order = order[(runs << 40 | self._spans[0, order]).argsort(kind="stable")]
        self._sorted = self._spans.take(self._order, 1)
        sizes = self._sorted[3] - self._sorted[2]
        values = self._buffers.empty((int(sizes.sum()),), self._column.dtype)
        self._parts = Ragged.of_lengths(values, sizes)

    def arguments(self, run: slice) -> tuple[object, ...]:
        return self._sorted[:, run], self._column, InThisProcess([self._place(run)])

    def receive(self, run: slice, answer: object) -> list[memoryview]:
        return [raw(self._place(run))]

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens as they came, and where each part begins among them."""
        return self._parts.values, self._parts.starts[inverse(self._order)]

    def _place(self, run: slice) -> np.ndarray:
        values, offsets = self._parts.values, self._parts.offsets
        return values[offsets[run.start] // values.itemsize : offsets[run.stop] // values.itemsize]


def _joined(values: np.ndarray, begins: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return these parts of ``values`` in one array. Those that lie end to end are one copy."""
    starts, stops = begins * values.itemsize, (begins + sizes) * values.itemsize
    is_cut = np.ones(len(starts) + 1, bool)
    is_cut[1:-1] = starts[1:] != stops[:-1]
    slices = map(slice, starts[is_cut[:-1]].tolist(), stops[is_cut[1:]].tolist())
    return np.frombuffer(b"".join(map(raw(values).__getitem__, slices)), values.dtype)


class _LengthsRequest(MetaRequest):
    operation = "lengths"


def lengths_of(source: Source, label: Hashable) -> np.ndarray:
    """Return the length of each row in one of ``source.lists``, in a small unsigned type.

    The array is shared, and cannot be changed. A missing list has length 0.
    """
    known = _known.setdefault(source, {})
    if label not in known:
        assert isinstance(source, Chunked)
        width = (source.lists[label].shape or [None])[0]
        if width is None:
            lengths = _measured(source, source.places_of(label))
        else:
            lengths = np.array(width, np.min_scalar_type(width))
        known[label] = np.broadcast_to(lengths, source.shape[:1])
    return known[label]


def _measured(source: Chunked, places: list[int] | None) -> np.ndarray:
    def measure(chunks: Sequence[int]) -> list[Any]:
        request = _LengthsRequest(np.array(chunks, np.intp))
        request.places = places
        backend.fetch([request], FetchContext())
        return [request.metas[chunk] for chunk in chunks]

    backend, parts = source.backend, [np.empty(0, np.uint8)]
    with_rows = (source.axes[0].sizes.nonzero()[0] + source.chunks.start).tolist()
    for chunks in toolz.partition_all(backend.described_at_once, with_rows):
        parts += backend.remembered(f"lengths {places}", chunks, measure)
    return np.concatenate(parts)
