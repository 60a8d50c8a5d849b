"""The rows and chunks that a result takes from a dataset, and the Dask collection over them."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from distributed import Client
from torch.utils.data import ConcatDataset, Subset

from dask_torch_data._cluster import bounded
from dask_torch_data._compat import graph as graph_compat
from dask_torch_data._context import FetchContext
from dask_torch_data._dataset import BatchedConcatDataset
from dask_torch_data._indexing import Selection, as_array, as_indices, compose
from dask_torch_data._read.view import View, reader_of, walk
from dask_torch_data._shipped import batching
from dask_torch_data._shipped.chunks.meta import Fingerprint
from dask_torch_data._shipped.chunks.results import labelled, text_type
from dask_torch_data._sources.chunked import Axis, Chunked
from dask_torch_data._sources.inputs import rows_per_chunk
from dask_torch_data._sources.map_rows import Mapped
from dask_torch_data._sources.row_reader import RowReader
from dask_torch_data._sources.source import Source
from dask_torch_data._sources.table import Table
from dask_torch_data._sources.windowed import Windowed

_SAMPLED_ROWS, _SAMPLED_BYTES = 1024, 1 << 24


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

    def __init__(self, like: Any, name: str | None) -> None:
        self.column = name or "result"
        whole, rows = numbered_rows(like)
        self.table: Table | None = None
        self.spans: list[Span] = []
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

    def index_of(self, chunk: int) -> Any:
        """Return the index of one of the table's chunks."""
        assert self.table
        return self.table.backend.index_of(chunk)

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

    def split_joined_files(self, client: Client | None) -> None:
        """Give the result the table's own partitions, where Dask joined them to read it."""
        if not self.table or (frame := self.table.origin.unjoined) is None:
            return
        from dask_torch_data._compat.alignment import untuned  # which imports dask.dataframe

        with bounded.computing(client):
            parts = Axis(untuned(frame.map_partitions(len)).compute().tolist())
        joined = self.table.axes[0]
        if parts.length != joined.length or not np.isin(joined.stops, [0, *parts.stops]).all():
            return  # it has other rows each time that it is computed
        chunks = joined.stops.searchsorted(parts.stops)
        starts = parts.starts - joined.starts[chunks]
        places = zip(chunks.tolist(), starts.tolist(), parts.sizes.tolist(), strict=True)
        self.spans = [Span(self.table.chunks[i], start, start + size) for i, start, size in places]
        self.axis = parts

    def close(self) -> None:
        if self._hold is not None:
            self._hold.close()
            self._hold = None


def numbered_rows(like: Any) -> tuple[Any, Selection]:
    """Return the dataset or concatenation that numbers the rows of ``like``, and their numbers."""
    if isinstance(like, Subset):
        whole, rows = numbered_rows(like.dataset)
        chosen = list(like.indices) if isinstance(like.indices, tuple) else like.indices
        return whole, compose(rows, as_indices(chosen, len(rows)))
    if isinstance(like, BatchedConcatDataset):
        return (like, range(len(like))) if like._counts_rows else numbered_rows(like.datasets[0])
    if reader := reader_of(like):
        return like, reader.rows.selection
    remedy = "Pass the dataset that the loader reads."
    if isinstance(like, ConcatDataset):
        remedy = "Join its members with dask_torch_data.concat, which numbers their rows."
    raise TypeError(
        "like must be a DaskDataset, or a subset or a concatenation of some, but it is a "
        f"{type(like).__name__}. {remedy}"
    )


def without_rows(like: Any, written: np.ndarray, ranks: int) -> Any:
    """Return the subset of ``like`` whose numbers are not in a mask.

    If that is fewer rows than ranks, some are repeated, so that every rank has a step to make.
    """
    places: Any = range(len(like))
    if written.any():
        places = np.flatnonzero(~written[as_array(numbered_rows(like)[1])])
    if 0 < len(places) < ranks:
        places = np.resize(places, ranks)
    return Subset(like, places) if isinstance(like, Subset) else like.subset(places)


def facts_of(like: Any) -> dict[str, Any]:
    """Return what tells the data that numbers these rows from other data, in any later process.

    Dask's keys do not last that long, so this is made of values: those of three rows, of more if
    they are in memory, and of all if the cluster has their checksums. So that data may be held in
    another way next time, a fact's name says all that it depends on.
    """
    whole = numbered_rows(like)[0]
    view, reader = View(whole), reader_of(whole)
    length = reader.rows.source_rows if reader else len(whole)
    is_table = reader and isinstance(reader.rows.sources[0], Table)
    facts: dict[str, Any] = {"kind": "table" if is_table else "array", "number of rows": length}
    most = min(_SAMPLED_BYTES // max(view.row_bytes, 1), _SAMPLED_ROWS)
    for count in (3, 3 if view.on_demand else int(most)):
        numbers = np.unique(np.linspace(0, length - 1, min(count, length), dtype=np.int64))
        parts = (
            [(reader.rows, numbers)]
            if reader
            else [
                (one.rows, as_array(compose(one.rows.selection, own)))
                for one, _, own in view.by_reader(view.flatten(numbers))
            ]
        )
        if len(numbers):
            facts[f"checksum of {len(numbers)} rows"] = [_checksum(*part) for part in parts]
    sources = [one for own in view.readers for one in own.rows.sources]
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


def _joined(_: Any, members: list[list[int]]) -> list[int]:
    return [size for sizes in members for size in sizes]


def _member_sizes(member: Any) -> list[int]:
    rows, reader = len(member), reader_of(member)
    if reader and rows == reader.rows.source_rows:
        return _sizes(reader.rows.sources[0])
    step = rows_per_chunk(rows, round(rows * reader.rows.row_bytes) if reader else 0)
    return np.diff([*range(0, rows, step), rows]).tolist()


def keys_of(name: str, layout: Layout, row: np.ndarray) -> list[Any]:
    trailing = () if layout.table else (0,) * (row.ndim - 1)
    return [(name, chunk, *trailing) for chunk in range(len(layout.axis.sizes))]


def collection(name: str, layout: Layout, row: np.ndarray, chunks: list[Any]) -> Any:
    """Return an array or a frame over ``chunks``, which are futures or the values themselves."""
    graph = dict(zip(keys_of(name, layout, row), chunks, strict=True))
    if not layout.table:
        sizes = tuple(layout.axis.sizes.tolist()), *((size,) for size in row.shape[1:])
        return da.Array(graph, name, sizes, meta=np.empty((0,) * row.ndim, row.dtype))
    meta = meta_for(row, layout)
    divisions = layout.table.origin.divisions if _is_lined_up(layout) else None
    return graph_compat.frame_of(graph, meta, divisions or (None,) * (len(chunks) + 1))


def check(row: np.ndarray, layout: Layout) -> None:
    """Raise now if no collection could be made of such rows."""
    if layout.table:
        meta_for(row, layout)


def suffix(layout: Layout) -> str:
    """Return the end of the chunks' name, by which a published result lines up with its table."""
    origin = layout.table.origin if layout.table else None
    if not (origin and origin.root_name and origin.declared == (None,) * (len(layout.spans) + 1)):
        return ""
    from dask_torch_data._compat.alignment import LIKE  # which imports dask.dataframe

    return LIKE + origin.root_name if _is_lined_up(layout) else ""


def for_the_user(whole: Any, layout: Layout) -> Any:
    """Return a dict for an array of a dict's values, and a frame that lines up with its table."""
    if not layout.table:
        return {key: whole[key] for key in whole.dtype.names} if whole.dtype.names else whole
    origin = layout.table.origin
    if origin.root_name is None or origin.declared is None or not _is_lined_up(layout):
        return whole
    from dask_torch_data._compat.alignment import aligned  # which imports dask.dataframe

    return aligned(whole, origin.root_name, origin.declared)


def local_indexes(layout: Layout) -> Iterator[Any]:
    """Yield the index of each chunk of the result, for a table that is not on a cluster."""
    assert layout.table
    last = index = None
    for chunk, start, stop in layout.spans:
        if chunk != last:
            last, index = chunk, layout.table.backend.index_of(chunk)
        assert index is not None
        yield index[start:stop]


def meta_for(row: np.ndarray, layout: Layout) -> Any:
    """Return an empty frame from which ``to_parquet`` infers the right schema.

    It takes any column of objects for text, so bytes and vectors are declared with their Arrow
    types. The partitions keep objects, since pandas cannot read a file made from Arrow's lists.
    """
    assert layout.table
    meta = labelled(row, layout.table.origin.index, 0, 0, layout.column)
    if row.dtype.names:
        return meta.astype({key: _declared(row[key], meta[key].dtype) for key in row.dtype.names})
    return meta.astype(_declared(row, meta.dtype))


def _declared(values: np.ndarray, dtype: Any) -> Any:
    import pandas as pd
    import pyarrow as pa

    if dtype != np.dtype(object) or values.ndim > 2:
        return dtype
    try:
        item = pa.from_numpy_dtype(np.dtype(text_type(values) or values.dtype))
    except pa.ArrowNotImplementedError:  # as for complex numbers
        return dtype
    return pd.ArrowDtype(pa.list_(item) if values.ndim == 2 else item)


def _is_lined_up(layout: Layout) -> bool:
    divisions = layout.table and layout.table.origin.divisions
    return len(divisions or ()) == len(layout.spans) + 1
