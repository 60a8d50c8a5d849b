"""The files of a store: rows as they came, and then Zarr for arrays or Parquet for a table.

While a store of either kind is unfinished, it has two markers: a file that no reader of Zarr
accepts, and one that no reader of Parquet does. `MARKER` comes first and goes last.

A segment is named ``<first row>-<last row>-<count>-<bytes>-<tag><anything>``. It has the rows'
numbers in ascending order as int64, and then the rows as they lie in memory. Rows that hold text
are each a msgpack list of their fields, and ``count + 1`` offsets of those come before them.
"""

from __future__ import annotations

import io
import itertools
import math
import operator
import re
import uuid
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import dask.array as da
import msgpack
import numpy as np
from toolz import partition_all

from dask_torch_data._compat.graph import Task
from dask_torch_data._shipped.chunks.buffers import ExpiringBufferPool, raw
from dask_torch_data._shipped.chunks.results import labelled, read_part, text_type
from dask_torch_data._shipping import ByValue
from dask_torch_data._writer.folder import RUN, WORK, Folder
from dask_torch_data._writer.layout import Layout, Whole
from dask_torch_data._writer.values import Block, describe, fields_of, row_bytes

if TYPE_CHECKING:
    import pandas as pd
    import zarr
    from zarr.abc.buffer import Buffer

GROUP_BYTES = 1 << 24  # of rows that are put in order together
_FAN_OUT = 32  # the most pieces in which an average segment is read

_buffers = ExpiringBufferPool()

MARKER = "zarr.json"
TABLE_MARKER = "0-unfinished.parquet"  # the first, which is where readers look for the columns
# With a valid format and no valid array, zarr.open would put an empty group in its place.
NOTE = b'{"zarr_format": "unfinished; run the program that writes it again", "node_type": "array"}'


class Segment(NamedTuple):
    name: str
    first: int
    last: int
    rows: int

    def numbers(self, folder: Folder) -> np.ndarray:
        return np.frombuffer(folder.read(self.name, 0, 8 * self.rows), "<i8")

    def read(self, folder: Folder, row: np.ndarray, start: int, stop: int) -> Block:
        """Return the segment's rows from one place in it to another."""
        numbers = np.frombuffer(folder.read(self.name, 8 * start, 8 * stop), "<i8")
        body, shape = 8 * self.rows, (stop - start, *row.shape[1:])
        if not row.dtype.hasobject:
            size = row.itemsize * math.prod(shape[1:])
            content = folder.read(self.name, body + size * start, body + size * stop)
            return Block(numbers, np.ndarray(shape, row.dtype, content))
        offsets = np.frombuffer(
            folder.read(self.name, body + 8 * start, body + 8 * stop + 8), "<i8"
        )
        content = folder.read(self.name, *(2 * body + 8 + offsets[[0, -1]]).tolist())
        rows, records = np.empty(shape, row.dtype), msgpack.Unpacker(io.BytesIO(content))
        for field, cells in zip(fields_of(rows).values(), zip(*records, strict=True), strict=True):
            is_text = field.dtype.hasobject
            flat = (
                np.array(cells, object) if is_text else np.frombuffer(b"".join(cells), field.dtype)
            )
            field[...] = flat.reshape(field.shape)
        return Block(numbers, rows)


def segments_in(folder: Folder, place: str, tag: str) -> list[Segment]:
    """Return those with this tag, but none that was cut short, as when its machine lost power."""
    found = []
    for name, nbytes in sorted(folder.entries(place).items()):
        facts = [int(one) for one in name.split("-")[:4] if one.isdecimal()]
        if facts[3:] == [nbytes] and name.rpartition("-")[2].startswith(tag):
            found.append(Segment(f"{place}/{name}", *facts[:3]))
    return found


def write_segment(folder: Folder, place: str, block: Block, tag: str = "") -> Segment:
    numbers, rows = block
    if (numbers[1:] < numbers[:-1]).any():
        order = numbers.argsort()
        numbers, rows = numbers.take(order), rows.take(order, 0, empty(len(rows), rows), "clip")
    parts: list[bytes | memoryview] = [raw(numbers.astype("<i8", copy=False))]
    if rows.dtype.hasobject:
        columns = [
            [one.tolist() if field.dtype.hasobject else one.tobytes() for one in flat]
            for field in fields_of(rows).values()
            for flat in [field.reshape(len(rows), -1)]
        ]
        records = list(map(msgpack.packb, zip(*columns, strict=True)))
        parts += [raw(np.cumsum([0, *map(len, records)], dtype="<i8")), b"".join(records)]
    else:
        parts.append(raw(rows))
    facts = int(numbers[0]), int(numbers[-1]), len(numbers)
    name = "-".join(map(str, (*facts, sum(map(len, parts)), tag + uuid.uuid4().hex[:12])))
    folder.write(f"{place}/{name}", *parts)
    return Segment(f"{place}/{name}", *facts)


def in_groups(
    folder: Folder, segments: list[Segment], row: np.ndarray, borders: np.ndarray
) -> Iterator[list[Iterator[Block]]]:
    """Give a lazy reader for the rows between each two ``borders``, some readers at a time.

    Those must be used up before the next are asked for.

    If every segment had rows for every group, the number of reads would grow with the square of the
    size. So such rows are first sorted into a few parts, in files of their own.
    """
    spans = [borders.searchsorted([one.first, one.last], "right") for one in segments]
    if sum(last - first for first, last in spans) <= _FAN_OUT * len(segments):
        yield _readers(folder, segments, row, borders)
        return
    groups = len(borders) - 1
    parts = min(math.ceil(groups / _FAN_OUT), _FAN_OUT)
    cuts = np.arange(parts + 1) * groups // parts
    readers = _readers(folder, segments, row, borders[cuts])
    for read, (first, last) in zip(readers, itertools.pairwise(cuts), strict=True):
        place = f"{RUN}/sorted-{uuid.uuid4().hex}"
        own = [write_segment(folder, place, block) for block in _joined(read)]
        yield from in_groups(folder, own, row, borders[first : last + 1])
        folder.remove(place)


def _readers(
    folder: Folder, segments: list[Segment], row: np.ndarray, borders: np.ndarray
) -> list[Iterator[Block]]:
    def pieces_of(segment: Segment) -> list[tuple[int, int, int]]:
        first, last = borders.searchsorted([segment.first, segment.last], "right").tolist()
        numbers = segment.numbers(folder) if first < last else np.empty(0, np.int64)
        inside = numbers.searchsorted(borders[first:last]).tolist()
        places = itertools.pairwise([0, *inside, segment.rows])
        return [(group, *own) for group, own in enumerate(places, first - 1) if own[0] < own[1]]

    def reader(pieces: list[tuple[Segment, int, int]]) -> Iterator[Block]:
        for some in partition_all(folder.at_once, pieces):
            yield from folder.map(lambda one: one[0].read(folder, row, *one[1:]), some)

    near = [one for one in segments if one.last >= borders[0] and one.first < borders[-1]]
    by_group: dict[int, list[tuple[Segment, int, int]]] = {}
    for segment, pieces in zip(near, folder.map(pieces_of, near), strict=True):
        for group, start, stop in pieces:
            by_group.setdefault(group, []).append((segment, start, stop))
    return [reader(by_group.get(group, [])) for group in range(len(borders) - 1)]


def _joined(blocks: Iterable[Block]) -> Iterator[Block]:
    held, nbytes = list[Block](), 0
    for block in itertools.chain(blocks, [None]):
        if block:
            held.append(block)
            nbytes += len(block.rows) * row_bytes(block.rows)
        if held and (not block or nbytes >= GROUP_BYTES // 2):
            numbers = np.concatenate([own for own, _ in held])
            rows = np.concatenate([own for _, own in held], out=empty(len(numbers), held[0].rows))
            held, nbytes = [], 0
            yield Block(numbers, rows)


def empty(count: int, like: np.ndarray) -> np.ndarray:
    """Return rows in memory that sorting and saving share. Malloc keeps some for each thread."""
    return _buffers.empty((count, *like.shape[1:]), like.dtype)


class Zarr:
    """An array, or a group with an array for each key.

    Attributes
    ----------
    borders : array of int
        Where each group of rows that is saved at once begins, and where the last ends.
    group : int
        The rows in each but the last.
    grid : list of int
        The rows in a chunk, and in a group.
    """

    def __init__(self, folder: Folder, layout: Layout, row: np.ndarray) -> None:
        self._folder, self._layout, self._row = folder, layout, row
        most = max(GROUP_BYTES // row_bytes(row), 1)
        longest = max(int(layout.axis.sizes.max()), 1)
        chunk = -(-longest // -(-longest // most))  # Zarr's chunks all have one size
        self.group = most // chunk * chunk
        self.grid = [chunk, self.group]
        self.borders = np.array([*range(0, layout.axis.length, self.group), layout.axis.length])
        for key in row.dtype.names or ():
            if "/" in key or "\\" in key or key in (".", "..", MARKER, TABLE_MARKER, WORK):
                raise ValueError(
                    f"Each key of the values names a folder in the store, but {key!r} cannot. "
                    "Rename it."
                )
        self._create()  # to refuse a dtype now

    @staticmethod
    def check_filler(filler: np.ndarray) -> None:
        if any(text_type(one) and None in one for one in fields_of(filler).values()):
            raise ValueError(
                f"Rows that nobody writes need a value, but Zarr has no missing text, and a row is "
                f"{describe(filler)}. Pass fill=, with a text such as '' for that."
            )

    def save(self, group: int, rows: np.ndarray) -> dict[str, int]:
        """Return the size of each file, by its name."""
        files, arrays = self._create()
        start, described = int(self.borders[group]), set(files)
        for key, field in fields_of(rows).items():
            arrays[key][start : start + len(rows)] = field
        chunks = files.keys() - described
        self._folder.map(
            lambda one: self._folder.write(one, raw(files[one].as_numpy_array())), chunks
        )
        return {name: len(files[name]) for name in chunks}

    def load(self, grid: list[int], names: Iterable[str], span: slice) -> np.ndarray:
        """Read back what was saved, perhaps on another grid."""
        files, arrays = self._create(grid)
        buffer = type(files[MARKER])
        files |= {name: buffer.from_bytes(self._folder.read(name)) for name in names}
        rows = np.empty((span.stop - span.start, *self._row.shape[1:]), self._row.dtype)
        for key, field in fields_of(rows).items():
            field[...] = arrays[key][span]
        return rows

    def commit(self) -> None:
        files = self._create()[0]
        for name in sorted(files, key=MARKER.__eq__):
            self._folder.write(name, files[name].to_bytes())

    def open(self) -> da.Array | dict[str, da.Array]:
        url, options, arrays = self._folder.url, self._folder.options or None, {}
        for key, field in fields_of(self._row).items():
            chunks = tuple(self._layout.axis.sizes.tolist()), *field.shape[1:]
            name = f"written-{uuid.uuid4().hex}"  # Dask's own would be that of what it replaced
            arrays[key] = da.from_zarr(url, key or None, options, chunks, name)
        return arrays.get("", arrays)

    def _create(
        self, grid: list[int] | None = None
    ) -> tuple[dict[str, Buffer], dict[str, zarr.Array[Any]]]:
        """Return the files of the result with no rows in it, in memory, and its arrays by key."""
        import zarr

        files: dict[str, Buffer] = {}
        store, arrays = zarr.storage.MemoryStore(files), {}
        if self._row.dtype.names:
            zarr.create_group(store)
        for key, field in fields_of(self._row).items():
            text: Any = text_type(field)
            arrays[key] = zarr.create_array(
                store,
                name=key or None,
                shape=(self._layout.axis.length, *field.shape[1:]),
                chunks=((grid or self.grid)[0], *(max(size, 1) for size in field.shape[1:])),
                dtype="variable_length_bytes" if text is bytes else text or field.dtype,
                dimension_names=["row", *(f"{key or 'dim'}_{n}" for n in range(1, field.ndim))],
                config={"write_empty_chunks": True},
            )
        return files, arrays


class Parquet:
    """A file for each partition of the table that has rows, with their index."""

    group = 0  # none is saved early, since its index may have to come from a cluster

    def __init__(self, folder: Folder, layout: Layout, row: np.ndarray) -> None:
        import pyarrow as pa

        self._folder, self._layout, self._row = folder, layout, row
        self.borders = np.append(0, layout.axis.stops)
        for field in fields_of(row).values():
            if field.ndim > 2 or field.dtype.kind == "c":
                raise ValueError(
                    f"A cell of Parquet holds a real number, a time, text or a list of those, but "
                    f"a value is {describe(field)}. Flatten it, or split it into a dict."
                )
        self._types = pa.Schema.from_pandas(_as_frame(layout.meta(row)), False)

    def save(self, group: int, rows: np.ndarray) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        if name := self._file_of(group):
            [index] = self._layout.indexes([self._layout.spans[group]])
            frame = _as_frame(labelled(rows, index, self._layout.column))
            table = pa.Table.from_pandas(frame, preserve_index=True)
            for place, field in enumerate(self._types):  # or missing values would have no type
                table = table.set_column(place, field, table[place].cast(field.type))
            pq.write_table(table, file := pa.BufferOutputStream())
            self._folder.write(name, file.getvalue())

    def commit(self) -> None:
        self._folder.remove(MARKER)

    def open(self) -> Whole:
        layout, options = self._layout, self._folder.options or None
        name, parts, meta = f"written-{uuid.uuid4().hex}", [], layout.meta(self._row)
        read = ByValue(read_part)
        for group, key in enumerate(layout.keys(name, self._row)):
            if not (file := self._file_of(group)):
                parts.append(meta)
                continue
            part = Task(key, read, f"{self._folder.url}/{file}", options, meta.index)
            is_frame = self._row.dtype.names
            parts.append(part if is_frame else Task(key, operator.getitem, part, layout.column))
        return layout.collection(name, self._row, parts)

    def _file_of(self, group: int) -> str | None:
        """The numbers have one width, since pandas reads the files in the order of their names."""
        axis = self._layout.axis
        has_file = axis.sizes[group] or not (group or axis.length)
        return f"part.{group:0{len(str(len(axis.sizes)))}}.parquet" if has_file else None


def is_a_result(entries: dict[str, int]) -> bool:
    """Tell whether a folder with these names in it is a Zarr store or one Parquet table."""
    if entries.keys() & {MARKER, ".zarray", ".zgroup"}:
        return True
    others = entries.keys() - {WORK, "_metadata", "_common_metadata", "_SUCCESS"}
    return all(map(is_part, others))


def is_part(name: str) -> bool:
    """Tell a table's partition from a file such as ``train.parquet``, which is a table itself."""
    return bool(re.fullmatch(r"part\.\d+\.parquet", name))


def _as_frame(values: pd.DataFrame | pd.Series) -> pd.DataFrame:
    return values.to_frame() if values.ndim == 1 else values
