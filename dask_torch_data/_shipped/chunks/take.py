"""Takes rows out of chunks.

Each operation gets opened chunks one at a time, so that spilled ones need not be in memory
together. It returns a small picklable answer and the bulk bytes that follow it.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeGuard, TypeVar

import numpy as np

from dask_torch_data._shipped.chunks.buffers import BufferPool, raw
from dask_torch_data._shipped.chunks.columns import Column, PlainColumn, Unrepresentable, conform
from dask_torch_data._shipped.chunks.extension import Given, Kept, as_numpy
from dask_torch_data._shipped.chunks.meta import Opened, columns_in
from dask_torch_data._shipped.chunks.ragged import InPieces, Ragged, as_ragged, can_join, missing_in

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_C = TypeVar("_C")

Runs = Iterator[tuple[_C, slice]]  # each chunk, and which of the entries concern it
Columns = Sequence[PlainColumn]
Result = tuple[Any, list[memoryview]]
# A `Ragged` without its values: their dtype, and the rows' lengths, type, and which are missing.
RaggedHead = tuple[np.dtype, np.ndarray, type, np.ndarray | None]

_TINY = 1 << 13  # bytes
_MOST_JOINED = 1 << 11


class Refused(Exception):
    """A request that cannot be answered. Its arguments are the reply."""


def perform(
    operation: str,
    chunks: Iterable[Opened],
    counts: np.ndarray,
    args: tuple[Any, ...],
    buffers: BufferPool,
) -> Result:
    """Run one operation, in which ``counts[i]`` consecutive entries concern the i-th chunk."""
    if operation == "rows" and (joined := _joined_if_tiny(chunks)) is not None:
        lengths = np.fromiter(map(len, chunks), np.intp)
        offsets = args[0] + (lengths.cumsum() - lengths).repeat(counts)
        chunks, counts, args = [joined], counts.sum(keepdims=True), (offsets, *args[1:])
    stops = np.cumsum(counts).tolist()
    runs = zip(chunks, map(slice, [0, *stops], stops), strict=False)
    takes: dict[str, Callable[..., Result]] = {
        "rows": _rows,
        "wide rows": _wide_rows,
        "sparse": _sparse,
        "boxes": _boxes,
        "wide boxes": _wide_boxes,
        "lengths": _lengths,
        "spans": _spans,
    }
    return takes[operation](runs, buffers, *args)


def _joined_if_tiny(chunks: Iterable[Any]) -> np.ndarray | None:
    """Return one array for chunks that are quicker to copy whole than to take from one by one."""
    if not isinstance(chunks, list) or getattr(chunks[0], "nbytes", _TINY + 1) > _TINY:
        return None
    if set(map(type, chunks)) != {np.ndarray} or len(set(map(attrgetter("dtype"), chunks))) > 1:
        return None
    if sum(map(attrgetter("nbytes"), chunks)) > _TINY * min(len(chunks), _MOST_JOINED):
        return None
    return np.concatenate(chunks, dtype=chunks[0].dtype)


def _rows(
    runs: Runs[Opened],
    buffers: BufferPool,
    offsets: np.ndarray,
    described: Columns,
    outs: Sequence[np.ndarray] = (),
) -> Result:
    """Answer with the columns that hold objects, and send the others as bytes.

    For a `Ragged` column the answer is a `RaggedHead`, and its values follow in the column's turn.
    A reader in this process passes its own arrays as ``outs``, which leaves nothing to be copied.
    """
    offsets = offsets.astype(np.intp)
    columns = list(map(Column._make, described))
    outs = outs or empty_rows(len(offsets), columns, buffers)
    out, dtype = outs[0], outs[0].dtype
    plain = not dtype.hasobject
    ragged: list[list[tuple[slice, Ragged]]] = [[] for _ in columns]
    for chunk, run in runs:
        if plain and is_contiguous(chunk, dtype):
            # The chunk's shape has been verified, so "clip" only skips a buffered copy.
            chunk.take(offsets[run], 0, out[run], "clip")
            continue
        picks = offsets[run]
        for number, values in enumerate(columns_in(chunk)):
            rows, destination = values[picks], outs[number][run]
            if destination.dtype.hasobject and (packed := _packed(rows, columns[number])):
                ragged[number].append((run, packed))
            else:
                destination[...] = conformed(rows, columns, number, destination)
    answer: list[np.ndarray | RaggedHead] = []
    bulk = []
    for number, out in enumerate(outs):
        parts = [part for _, part in ragged[number]]
        if not out.dtype.hasobject:
            bulk.append(raw(out))
        elif can_join(parts) and sum(map(len, parts)) == len(out):
            answer.append(_head_of(parts))
            bulk += [raw(part.values) for part in parts]
        else:
            for run, part in ragged[number]:
                out[run] = np.asarray(part)
            answer.append(out)
    return answer, bulk


def conformed(
    values: Given | Ragged, columns: Columns, number: int = 0, destination: np.ndarray | None = None
) -> np.ndarray:
    """`conform` rows to one of the ``columns``, or refuse the request."""
    kind, dtype, shape = columns[number]
    if type(values) is np.ndarray and values.dtype == dtype and kind == "values":
        return values
    try:
        return conform(values, Column(kind, dtype, shape), destination)
    except Unrepresentable as error:
        raise Refused("unrepresentable", number, str(error)) from None


def is_contiguous(chunk: object, dtype: np.dtype) -> TypeGuard[np.ndarray]:
    """Tell whether this is such an array. ``take`` would first copy all of any other."""
    if type(chunk) is not np.ndarray or chunk.dtype != dtype:
        return False
    return (flags := chunk.flags).c_contiguous and flags.aligned


def empty_rows(count: int, columns: Sequence[Column], buffers: BufferPool) -> list[np.ndarray]:
    """Return an array for so many rows of each column."""
    layouts = map(attrgetter("layout"), columns)
    return [buffers.empty((count, *shape), dtype) for dtype, shape in layouts]


def _packed(rows: Given | Ragged, column: Column) -> Ragged | None:
    """Return rows as values with offsets, if they can be sent so.

    Strings that are objects already are not: pickling those takes less time than encoding them.
    """
    if column.kind != "lists":
        return rows.packed() if column.fits(rows) else None
    if (ragged := as_ragged(rows)) is None or not column.fits(ragged):
        return None
    ragged = ragged.packed()
    return dataclasses.replace(ragged, row_type=np.ndarray) if ragged.row_type is list else ragged


def _head_of(parts: list[Ragged]) -> RaggedHead:
    lengths = np.concatenate([part.lengths for part in parts])
    lengths = lengths.astype(np.min_scalar_type(lengths.max()))
    return parts[0].values.dtype, lengths, parts[0].row_type, missing_in(parts)


def _wide_rows(
    runs: Runs[np.ndarray],
    buffers: BufferPool,
    offsets: np.ndarray,
    columns: Columns,
    outs: object = (),
) -> Result:
    """Send each row straight from its chunk."""
    rows = []
    for chunk, run in runs:
        if is_contiguous(chunk, columns[0][1]):
            whole, size = raw(chunk), chunk[:1].nbytes
            rows += [whole[row * size : (row + 1) * size] for row in offsets[run].tolist()]
        else:
            rows.append(raw(np.ascontiguousarray(conformed(chunk[offsets[run]], columns))))
    return [], rows


def _sparse(
    runs: Runs[csr_array], buffers: BufferPool, offsets: np.ndarray, columns: Columns, outs: object
) -> Result:
    """Answer as `_rows` would for two columns of lists: the rows' values, and their columns."""
    index, data, indices = Column(*columns[0]).index_dtype, [], []
    for chunk, run in runs:
        rows = chunk[offsets[run].astype(np.intp)]
        lengths = np.diff(rows.indptr)
        data.append(Ragged.of_lengths(conformed(rows.data, columns), lengths))
        indices.append(Ragged.of_lengths(rows.indices.astype(index, copy=False), lengths))
    return [_head_of(data), _head_of(indices)], [raw(part.values) for part in data + indices]


def _boxes(
    runs: Runs[np.ndarray],
    buffers: BufferPool,
    boxes: np.ndarray,
    columns: Columns,
    steps: tuple[int, ...],
) -> Result:
    """Send boxes, each given as its corner and its shape, flattened one after another."""
    corners, shapes = boxes[:, 0], boxes[:, 1]
    ends = corners + (shapes - 1) * np.array(steps) + 1
    out = buffers.empty((int(shapes.prod(axis=1).sum()),), columns[0][1])
    entries = zip(corners.tolist(), ends.tolist(), shapes.tolist(), strict=True)
    position = 0
    for chunk, run in runs:
        plain = type(chunk) is np.ndarray and chunk.dtype == out.dtype
        for corner, end, shape in itertools.islice(entries, run.stop - run.start):
            box = chunk[tuple(map(slice, corner, end, steps))]
            place = out[position : (position := position + math.prod(shape))].reshape(shape)
            place[...] = box if plain and not out.dtype.hasobject else conformed(box, columns)
    return ([out], []) if out.dtype.hasobject else ([], [raw(out)])


def _wide_boxes(
    runs: Runs[np.ndarray], buffers: BufferPool, boxes: np.ndarray, columns: Columns, steps: object
) -> Result:
    """Send boxes of consecutive whole rows straight from their chunks."""
    return [], [
        raw(np.ascontiguousarray(conformed(chunk[start : start + length], columns)))
        for chunk, run in runs
        for start, length in boxes[run, :, 0].tolist()
    ]


def _lengths(runs: Runs[Opened], buffers: BufferPool) -> Result:
    """Answer with the lengths of all lists in each chunk's one column."""
    return [_lengths_in(columns_in(chunk)[0]) for chunk, _ in runs], []


def _lengths_in(lists: Kept) -> np.ndarray:
    """Return the length of each list in an opened column. A missing one has none."""
    if isinstance(lists, Ragged | InPieces):
        pieces = lists.pieces if isinstance(lists, InPieces) else [lists]
        lengths = np.concatenate([piece.lengths for piece in pieces])
    else:
        sizes = (len(row) if hasattr(row, "__len__") else 0 for row in as_numpy(lists).tolist())
        lengths = np.fromiter(sizes, int)
    return lengths.astype(np.min_scalar_type(lengths.max(initial=0)))


def _spans(
    runs: Runs[Opened],
    buffers: BufferPool,
    spans: np.ndarray,
    column: PlainColumn,
    outs: Sequence[np.ndarray],
) -> Result:
    """Send parts of the lists in each chunk's one column, end to end. See `_rows` for ``outs``."""
    out = outs[0] if outs else buffers.empty((int((spans[3] - spans[2]).sum()),), column[1])
    try:
        _copy_spans(runs, spans, Column(*column), out)
    except Unrepresentable as error:
        raise Refused("unrepresentable", 0, str(error)) from None
    return [], [raw(out)]


def _copy_spans(runs: Runs[Opened], spans: np.ndarray, column: Column, out: np.ndarray) -> None:
    """Fill ``out`` with parts of lists.

    ``spans`` has four lines: each list's row, the length that it must have, and a start and a stop
    within it. The rows of a run do not fall.
    """
    rows, size = spans[0], out.itemsize
    lengths, starts, stops = spans[1:] * size  # in bytes, as offsets are
    places = np.append(0, (stops - starts).cumsum())
    # Consecutive lists lie end to end, so their spans are copied as one.
    is_head = np.ones(len(rows), bool)
    is_head[1:] = (rows[1:] != rows[:-1] + 1) | (starts[1:] > 0) | (stops[:-1] < lengths[:-1])
    # NumPy would let go of the GIL for each small copy, and then wait for it.
    target = out.view(np.uint8).data
    for lists, own, run in _by_piece(runs, rows):
        if not column.fits(lists):
            whole = conform(lists[own], column)
            _check(np.fromiter(map(len, whole), int) * size, lengths[run], size)
            parts = map(operator.getitem, whole, map(slice, *spans[2:, run].tolist()))
            np.concatenate(
                list(parts), out=out[places[run.start] // size : places[run.stop] // size]
            )
            continue
        begins, source = lists.offsets.take(own), raw(lists.values)
        _check(lists.offsets[1:].take(own) - begins, lengths[run], size)
        is_head[run.start] = True
        heads = is_head[run]
        cuts = itertools.pairwise([*places[run][heads].tolist(), places.item(run.stop)])
        for begin, (start, stop) in zip((begins + starts[run])[heads].tolist(), cuts, strict=True):
            target[start:stop] = source[begin : begin + stop - start]


def _by_piece(
    runs: Runs[Opened], rows: np.ndarray
) -> Iterator[tuple[Given | Ragged, np.ndarray, slice]]:
    """Yield each piece of a column that has any of the rows, their numbers in it, and their run."""
    for chunk, run in runs:
        lists = columns_in(chunk)[0]
        if not isinstance(lists, InPieces):
            yield lists, rows[run], run
            continue
        cuts = itertools.pairwise((rows[run].searchsorted(lists.starts) + run.start).tolist())
        for piece, first, (start, stop) in zip(lists.pieces, lists.starts, cuts, strict=False):
            if start < stop:
                yield piece, rows[start:stop] - first, slice(start, stop)


def _check(lengths: np.ndarray, expected: np.ndarray, size: int) -> None:
    if (differs := lengths != expected).any():
        raise Unrepresentable(
            f"had a list of {expected[differs][0] // size} values when it was measured, which now "
            f"has {lengths[differs][0] // size}. Make its computation deterministic. If its files "
            "have changed, publish and open them again."
        )
