"""The rows and chunks that a result takes from a dataset, and the Dask collection over them."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Iterator, Sequence, Sized
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import dask.array as da
import numpy as np
from dask.typing import Key
from distributed import Client
from torch.utils.data import ConcatDataset, Subset

from dask_torch_data._cluster import bounded
from dask_torch_data._compat import graph as graph_compat
from dask_torch_data._context import FetchContext
from dask_torch_data._dataset import BatchedConcatDataset, DaskDataset
from dask_torch_data._indexing import Selection, as_array, compose
from dask_torch_data._order.hashing import derive_key
from dask_torch_data._read.view import View, reader_of, walk
from dask_torch_data._shipped import batching
from dask_torch_data._shipped.chunks.meta import Fingerprint
from dask_torch_data._shipped.chunks.results import (
    index_checksum,
    index_summary,
    labelled,
    text_type,
)
from dask_torch_data._shipping import ByValue
from dask_torch_data._sources.chunked import Axis, Chunked
from dask_torch_data._sources.inputs import rows_per_chunk
from dask_torch_data._sources.map_rows import Mapped
from dask_torch_data._sources.row_reader import RowReader
from dask_torch_data._sources.source import Source
from dask_torch_data._sources.table import Table
from dask_torch_data._sources.windowed import Windowed

if TYPE_CHECKING:
    import dask.dataframe as dd
    import pandas as pd

Like: TypeAlias = "DaskDataset | BatchedConcatDataset | Subset[object]"
Whole: TypeAlias = "da.Array | dd.DataFrame | dd.Series"

_SAMPLED_ROWS, _SAMPLED_BYTES = 1024, 1 << 24
_SAMPLED_PATCHES = 16
_NUMBERED_AT_ONCE = 1 << 16  # rows, since looking one up takes several times its number's memory


class Span(NamedTuple):
    """The rows of a chunk of the source that a chunk of the result stands for."""

    chunk: int  # its number in the backend
    start: int
    stop: int


class Layout:
    """It keeps a table's chunks alive until it is closed, since the result needs their index.

    Attributes
    ----------
    axis : Axis
        The result's chunks.
    table : Table or None
        The first source, if the result is a Series or a DataFrame.
    column : str
        The name of a Series. Without one, Dask can neither save it nor join it by its index.
    spans : list of Span
        One for each chunk, if the first source is an array or a table.
    subset : array of bool, or None
        Which of the result's rows the dataset has, unless it has all.
    folders : set of str
        Those from which the dataset loads chunks on demand.
    """

    def __init__(self, like: Like, name: str | None) -> None:
        self.column = name or "result"
        whole, rows = numbered_rows(like)
        self.table: Table | None = None
        self.spans: list[Span] = []
        self._labels_vary = False
        if reader := reader_of(whole):
            reader.check_open()
            first = reader.rows.sources[0]
            sizes = _sizes(first)
            if isinstance(first, Chunked):
                self.table = first if isinstance(first, Table) else None
                chunks = first.chunks[:: first.tiles]
                self.spans = [
                    Span(chunk, 0, size) for chunk, size in zip(chunks, sizes, strict=True)
                ]
        else:
            sizes = walk(whole, _member_sizes, lambda subset, _: _member_sizes(subset), _joined)
        self.axis = Axis(sizes or [0])
        self.subset = _as_mask(rows, self.axis.length)
        self._hold = reader.rows.subset(range(0)) if reader and self.table else None
        readers = View(whole).readers
        pools = filter(None, (one.rows.on_demand for one in readers))
        self.folders = {folder for pool in pools for folder in pool.folders}
        self.scheduler_address = next(
            filter(None, (one.rows.scheduler_address for one in readers)), None
        )

    def check_rows(self, numbers: np.ndarray) -> None:
        """Refuse the numbers of rows that the dataset does not have."""
        if len(numbers) and numbers.view(np.uint64).max() >= self.axis.length:  # or is negative
            raise IndexError(
                f"index must be from 0 to below {self.axis.length:,}, the number of rows in the "
                f"result, but it has {numbers[numbers.view(np.uint64).argmax()]:,}. Pass the "
                "dataset that the index came from as like=."
            )
        if self.subset is not None and not (inside := self.subset[numbers]).all():
            raise IndexError(
                f"index must have only rows of the subset that is like=, but it has "
                f"{numbers[inside.argmin()]:,}. A subset keeps the numbers of its source, so open "
                "that with with_index=True, and pass each batch's index."
            )

    def by_chunk(self, numbers: np.ndarray) -> tuple[dict[int, np.ndarray], np.ndarray]:
        """Return the places of each chunk's rows in ``numbers``, and all their offsets there."""
        chunks, offsets = self.axis.locate(numbers)
        # With keys of 8 or 16 bits, NumPy's stable sort is a radix sort.
        order = chunks.astype(np.min_scalar_type(len(self.axis.sizes))).argsort(kind="stable")
        counts = np.bincount(chunks)
        used = counts.nonzero()[0]
        places = np.split(order, counts[used].cumsum()[:-1])
        return dict(zip(used.tolist(), places, strict=True)), offsets

    def split_joined_files(self, client: Client | None) -> None:
        """Give the result the table's own partitions, where Dask joined them to read it.

        That is done only if they have the labels that were read. A step such as ``reset_index``
        gives others when the files are not joined.
        """
        if not self.table or (frame := self.table.origin.unjoined) is None:
            return
        from dask_torch_data._compat.alignment import untuned  # which imports dask.dataframe

        with bounded.computing(client):
            summaries = frame.map_partitions(ByValue(index_summary), meta=(None, object))
            sizes, checksums = zip(*untuned(summaries).compute(), strict=True)
        parts, joined = Axis(sizes), self.table.axes[0]
        self._labels_vary = True
        if parts.length != joined.length or not np.isin(joined.stops, [0, *parts.stops]).all():
            return
        chunks = joined.stops.searchsorted(parts.stops)
        starts = parts.starts - joined.starts[chunks]
        places = zip(chunks.tolist(), starts.tolist(), parts.sizes.tolist(), strict=True)
        spans = [Span(self.table.chunks[i], start, start + size) for i, start, size in places]
        if tuple(map(index_checksum, self.indexes(spans))) == checksums:
            self.spans, self.axis, self._labels_vary = spans, parts, False

    def keys(self, name: str, row: np.ndarray) -> list[Key]:
        trailing = () if self.table else (0,) * (row.ndim - 1)
        return [(name, chunk, *trailing) for chunk in range(len(self.axis.sizes))]

    def collection(self, name: str, row: np.ndarray, chunks: Sequence[object]) -> Whole:
        """Return an array or a frame over ``chunks``, which are futures, tasks or values."""
        graph = dict(zip(self.keys(name, row), chunks, strict=True))
        if not self.table:
            sizes = tuple(self.axis.sizes.tolist()), *((size,) for size in row.shape[1:])
            return da.Array(graph, name, sizes, meta=np.empty((0,) * row.ndim, row.dtype))
        divisions = self.table.origin.divisions if self._is_lined_up() else None
        return graph_compat.frame_of(
            graph, self.meta(row), divisions or (None,) * (len(chunks) + 1)
        )

    def suffix(self) -> str:
        """Return the end of the chunks' name, which lines a published result up with its table."""
        if not (self.table and (origin := self.table.origin).root_name and self._is_lined_up()):
            return ""
        from dask_torch_data._compat.alignment import LIKE  # which imports dask.dataframe

        return LIKE + origin.root_name if origin.declared == (None,) * (len(self.spans) + 1) else ""

    def for_the_user(self, whole: Whole) -> Whole | dict[str, da.Array]:
        """Return a dict for an array with fields, and a frame that lines up with its table."""
        if isinstance(whole, da.Array) and whole.dtype.names:
            return {key: whole[key] for key in whole.dtype.names}
        if not self.table:
            return whole
        from dask_torch_data._compat import alignment  # which imports dask.dataframe

        origin = self.table.origin
        if origin.root_name is None or origin.declared is None or not self._is_lined_up():
            varies = alignment.Varies.LABELS if self._labels_vary else alignment.Varies.ORDER
            return alignment.by_label(whole, varies)
        return alignment.aligned(whole, origin.root_name, origin.declared)

    def indexes(self, spans: Sequence[Span]) -> Iterator[pd.Index]:
        """Yield the table's index for each span, which is fetched to this process."""
        assert self.table
        for chunk, own in itertools.groupby(spans, lambda span: span.chunk):
            index = self.table.backend.index_of(chunk)
            yield from (index[span.start : span.stop] for span in own)

    def meta(self, row: np.ndarray) -> pd.DataFrame | pd.Series:
        """Return an empty frame from which ``to_parquet`` infers the right schema.

        It takes any column of objects for text, so bytes and vectors are declared with their Arrow
        types. The partitions keep objects, since pandas cannot read a file made from Arrow's lists.
        """
        assert self.table
        meta = labelled(row, self.table.origin.index[:0], self.column)
        if names := row.dtype.names:
            return meta.astype({key: _declared(row[key], meta[key].dtype) for key in names})
        return meta.astype(_declared(row, meta.dtype))

    def close(self) -> None:
        if self._hold is not None:
            self._hold.close()
            self._hold = None

    def _is_lined_up(self) -> bool:
        divisions = self.table and self.table.origin.divisions
        return len(divisions or ()) == len(self.spans) + 1


def numbered_rows(like: Like) -> tuple[Sized, Selection]:
    """Return the dataset or concatenation that numbers the rows of ``like``, and their numbers.

    They are those that ``with_index=True`` gives.
    """
    whole = numbering(like)
    reader = reader_of(whole)
    if whole is like:
        return whole, reader.rows.selection if reader else range(len(like))
    view, numbers = View(like), np.empty(len(like), np.int64)
    for start in range(0, len(like), _NUMBERED_AT_ONCE):
        own = np.arange(start, min(start + _NUMBERED_AT_ONCE, len(like)))
        found = compose(reader.rows.selection, view.flatten(own)) if reader else view.numbers(own)
        numbers[own] = found
    return whole, numbers


def numbering(like: object) -> Sized:
    """Return the dataset or concatenation that numbers the rows of ``like``, or refuse it."""

    def of_concat(concat: ConcatDataset[object], members: list[Sized]) -> Sized:
        return concat if getattr(concat, "_counts_rows", True) else members[0]

    whole = walk(like, lambda member: member, lambda _, inner: inner, of_concat)
    if isinstance(whole, BatchedConcatDataset) or reader_of(whole):
        return whole
    remedy = "Pass the dataset that the loader reads."
    if isinstance(whole, ConcatDataset):
        remedy = "Join its members with dask_torch_data.concat, which numbers their rows."
    raise TypeError(
        "like must be a DaskDataset, or a subset or a concatenation of some, but it is a "
        f"{type(whole).__name__}. {remedy}"
    )


def without_rows(like: Like, written: np.ndarray, ranks: int) -> Like:
    """Return the subset of ``like`` whose numbers are not in a mask.

    If that is fewer rows than ranks, some are repeated, so that every rank has a step to make.
    """
    places: Any = range(len(like))
    if written.any():
        places = np.flatnonzero(~written[as_array(numbered_rows(like)[1])])
    if 0 < len(places) < ranks:
        places = np.resize(places, ranks)
    return Subset(like, places) if isinstance(like, Subset) else like.subset(places)


def facts_of(like: Like) -> dict[str, object]:
    """Return what tells the data that numbers these rows from other data, in any later process.

    Dask's keys do not last that long, so this is made of values: those of three rows, of more if
    they are in memory, and of all if the cluster has their checksums. So that data may be held in
    another way next time, a fact's name says all that it depends on.
    """
    whole = numbering(like)
    view, reader = View(whole), reader_of(whole)
    length = reader.rows.source_rows if reader else len(whole)
    is_table = reader and isinstance(reader.rows.sources[0], Table)
    kind = "table" if is_table else "array"
    facts: dict[str, object] = {"kind": kind, "number of rows": length}
    most = min(_SAMPLED_BYTES // max(view.row_bytes, 1), _SAMPLED_ROWS)
    samples = {}
    for count in (3, 3 if view.on_demand else int(most)):
        numbers = np.unique(np.linspace(0, length - 1, min(count, length), dtype=np.int64))
        samples[f"checksum of {len(numbers)} rows"] = numbers
    sources = [one for own in view.readers for one in own.rows.sources]
    if windows := [one for one in sources if isinstance(one, Windowed)]:
        facts["places of the windows"] = zlib.crc32(repr([one.places for one in windows]).encode())
        if length and any(math.prod(one.grid[1:]) > 1 for one in windows):
            # Evenly spaced patches may all lie where a map has no values.
            drawn = [int(derive_key("patch", n, 0)) % length for n in range(_SAMPLED_PATCHES)]
            samples["checksum of some patches"] = np.unique(drawn)
    for name, numbers in samples.items():
        parts = (
            [(reader.rows, numbers)]
            if reader
            else [
                (one.rows, as_array(compose(one.rows.selection, own)))
                for one, _, own in view.by_reader(view.flatten(numbers))
            ]
        )
        if len(numbers):
            facts[name] = [_checksum(*part) for part in parts]
    checksums = [one.backend.fingerprints[chunk] for one in sources for chunk in one.chunks]
    if None not in checksums:
        axes = [one.axes if isinstance(one, Chunked) else () for one in sources]
        grids = [[axis.sizes.tolist() for axis in own] for own in axes]
        chunks = f"{len(checksums)} chunks ({zlib.crc32(repr(grids).encode()):08x})"
        facts[f"checksum of {chunks}"] = zlib.crc32(repr(checksums).encode())
    return facts


def _checksum(reader: RowReader, numbers: np.ndarray) -> int:
    """Read the rows as they are stored, since the user's functions may be slow or random."""
    stored = RowReader([one.base if isinstance(one, Mapped) else one for one in reader.sources])
    fingerprint = Fingerprint(with_checksum=True)
    for fetched in stored.read(numbers, FetchContext()):
        for column in batching.columns(fetched.cut(0, len(numbers))):
            is_sparse = batching.is_sparse(column)
            for array in (column.data, column.indices.astype(np.int64)) if is_sparse else [column]:
                fingerprint.add(array)
    return fingerprint.checksum


def _as_mask(rows: Selection, length: int) -> np.ndarray | None:
    if isinstance(rows, range) and len(rows) == length:
        return None
    mask = np.zeros(length, bool)
    mask[as_array(rows)] = True
    return None if mask.all() else mask


def _sizes(source: Source) -> list[int]:
    if isinstance(source, Chunked):
        return source.axes[0].sizes.tolist()
    sizes = np.diff(source.borders())
    if isinstance(source, Windowed):
        # The windows of a whole slab may not fit on a worker, so make a part for each chunk.
        slides = (source.borders_from or source).slides[1:]
        parts = math.prod(len(slide.borders()) - 1 for slide in slides)
        sizes = np.diff(sizes[:, None] * np.arange(parts + 1) // parts).ravel()
    return sizes.tolist()


def _joined(_: object, members: list[list[int]]) -> list[int]:
    return [size for sizes in members for size in sizes]


def _member_sizes(member: Sized) -> list[int]:
    rows, reader = len(member), reader_of(member)
    if reader and rows == reader.rows.source_rows:
        return _sizes(reader.rows.sources[0])
    step = rows_per_chunk(rows, round(rows * reader.rows.row_bytes) if reader else 0)
    return np.diff([*range(0, rows, step), rows]).tolist()


def _declared(values: np.ndarray, dtype: object) -> object:
    import pandas as pd
    import pyarrow as pa

    if dtype != np.dtype(object) or values.ndim > 2:
        return dtype
    try:
        item = pa.from_numpy_dtype(np.dtype(text_type(values) or values.dtype))
    except pa.ArrowNotImplementedError:  # as for complex numbers
        return dtype
    return pd.ArrowDtype(pa.list_(item) if values.ndim == 2 else item)
