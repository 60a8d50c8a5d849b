"""Files of rows as they came, and how they are read back in the order of their numbers.

A segment is named ``<first row>-<last row>-<count>-<bytes>-<tag><anything>``. It has the rows'
numbers in ascending order as int64, and then the rows as they lie in memory. Rows that hold text
are each a msgpack list of their fields, and ``count + 1`` offsets of those come before them.
"""

from __future__ import annotations

import io
import itertools
import math
import uuid
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgpack
import numpy as np
from toolz import partition_all

from dask_torch_data._shipped.chunks.buffers import ExpiringBufferPool, raw
from dask_torch_data._writer.folder import Folder
from dask_torch_data._writer.meeting import RUN

GROUP_BYTES = 1 << 24  # of rows that are put in order together
_FAN_OUT = 32  # the most pieces in which an average segment is read

_buffers = ExpiringBufferPool()

Block = tuple[np.ndarray, np.ndarray]  # the rows' numbers, and the rows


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
            return numbers, np.ndarray(shape, row.dtype, content)
        offsets = np.frombuffer(
            folder.read(self.name, body + 8 * start, body + 8 * stop + 8), "<i8"
        )
        content = folder.read(self.name, *(2 * body + 8 + offsets[[0, -1]]).tolist())
        rows, records = np.empty(shape, row.dtype), msgpack.Unpacker(io.BytesIO(content))
        for field, cells in zip(_fields(rows), zip(*records, strict=True), strict=True):
            is_text = field.dtype.hasobject
            flat = (
                np.array(cells, object) if is_text else np.frombuffer(b"".join(cells), field.dtype)
            )
            field[...] = flat.reshape(field.shape)
        return numbers, rows


def listed(folder: Folder, place: str, tag: str) -> list[Segment]:
    """Return those with this tag, but none that was cut short, as when its machine lost power."""
    found = []
    for name, nbytes in sorted(folder.entries(place).items()):
        facts = [int(one) for one in name.split("-")[:4] if one.isdecimal()]
        if facts[3:] == [nbytes] and name.rpartition("-")[2].startswith(tag):
            found.append(Segment(f"{place}/{name}", *facts[:3]))
    return found


def write(
    folder: Folder, place: str, numbers: np.ndarray, rows: np.ndarray, tag: str = ""
) -> Segment:
    if (numbers[1:] < numbers[:-1]).any():
        order = numbers.argsort()
        numbers, rows = numbers.take(order), rows.take(order, 0, empty(len(rows), rows), "clip")
    parts = [raw(numbers.astype("<i8", copy=False))]
    if rows.dtype.hasobject:
        columns = [
            [one.tolist() if field.dtype.hasobject else one.tobytes() for one in flat]
            for field in _fields(rows)
            for flat in [field.reshape(len(rows), -1)]
        ]
        records = list(map(msgpack.packb, zip(*columns, strict=True)))
        parts += [raw(np.cumsum([0, *map(len, records)], dtype="<i8")), b"".join(records)]  # type: ignore[list-item]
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
        own = [write(folder, place, *block) for block in _joined(read)]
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
            nbytes += len(block[0]) * row_bytes(block[1])
        if held and (not block or nbytes >= GROUP_BYTES // 2):
            numbers = np.concatenate([own for own, _ in held])
            rows = np.concatenate([own for _, own in held], out=empty(len(numbers), held[0][1]))
            held, nbytes = [], 0
            yield numbers, rows


def empty(count: int, like: np.ndarray) -> np.ndarray:
    """Return rows in memory that sorting and saving share. Malloc keeps some for each thread."""
    return _buffers.empty((count, *like.shape[1:]), like.dtype)


def row_bytes(rows: np.ndarray) -> int:
    """Return the memory for one row and its number, with a guess for text."""
    return 8 + rows.itemsize * math.prod(rows.shape[1:]) + 1024 * rows.dtype.hasobject


def _fields(rows: np.ndarray) -> list[np.ndarray]:
    return [rows[key] for key in rows.dtype.names] if rows.dtype.names else [rows]
