"""The source that reads windows. A window's elements are worked out from its number."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dask_torch_data._indexing import ranges
from dask_torch_data._shipped import batching
from dask_torch_data._shipped.chunks.buffers import BufferPool, raw
from dask_torch_data._shipped.chunks.dtypes import exactly_as
from dask_torch_data._shipped.chunks.slide import Placement, Runs, Slide
from dask_torch_data._sources import labelled
from dask_torch_data._sources.chunked import WIDE, Axis, Chunked, Dense
from dask_torch_data._sources.source import Fetched, Plan, Source
from dask_torch_data._sources.sparse import Sparse
from dask_torch_data._sources.window_rule import WindowRule
from dask_torch_data._stores.base import ChunkRequest

_WORTH_A_BOX = 32  # windows with fewer rows than this are quicker to fetch row by row


class ChunkedSlide(NamedTuple):
    """How windows move over the chunks along one axis."""

    axis: Axis
    slide: Placement

    @property
    def steps(self) -> int:
        return self.slide.steps

    def borders(self) -> np.ndarray:
        """Return 0, the steps at which windows begin in another chunk, and the number of steps."""
        return np.unique(np.append(self.slide.steps_before(self.axis.stops), 0))

    def chunks_between(self, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return where the chunks start and stop that the steps between each two cuts read.

        Each array has a line for each stretch that a window reads.
        """
        first, last = self.slide.spans(cuts[:-1])[0].T, self.slide.spans(cuts[1:] - 1)[1].T
        first, last = (self.axis.locate(one.ravel())[0].reshape(one.shape) for one in (first, last))
        return self.axis.starts[first], self.axis.stops[last]


def cut(
    bases: Mapping[Hashable, Source], data: object, rule: WindowRule, label: str
) -> dict[Hashable, Source]:
    """Return the windows of each variable of ``data``, given its source."""
    found: dict[Hashable, Windowed] = {}
    by_name = rule.slides_by_name(data, label) if rule.dims else {}
    variables = labelled.variables(data)
    for name, base in bases.items():
        _refuse_sparse(base)
        fill = _own(rule.fill, name)
        if by_name:  # it is cut along the dimensions that it has
            dims = variables[name].dims
            axes = [dims.index(dim) if dim in dims else None for dim in by_name]
            found[name] = Windowed(base, list(by_name.values()), axes, not dims, fill)
        else:
            slides = rule.slides(base.shape if _has_boxes(base) else base.shape[:1], base.label)
            found[name] = Windowed(base, slides, range(len(slides)), False, fill)
    leader = next(one for one in found.values() if one.axes[0] is not None)
    for one in found.values():
        if one.axes[0] is None:
            one.borders_from = leader
    return dict(found)


class Windowed(Source):
    """Windows of ``base``, counted in C order over a grid with one of ``slides`` for each axis.

    Parameters
    ----------
    axes : sequence of int or None
        The axis of ``base`` that each slide moves along, or ``None`` if it has no such axis.
    is_scalar : bool
        Whether ``base`` stands for a 0-d array, whose value is its only row.
    fill
        The value of padding, or for a table a mapping that has one for some columns.
    """

    borders_from: Windowed | None = None  # for a variable that lacks the grid's first axis

    def __init__(
        self,
        base: Source,
        slides: Sequence[Placement],
        axes: Sequence[int | None],
        is_scalar: bool,
        fill: object,
    ) -> None:
        self.backend, self.chunks, self.dtypes = base.backend, base.chunks, base.dtypes
        self.label = f"windows of {base.label}"
        self.axes, self._base = tuple(axes), base
        self.grid = [slide.steps for slide in slides]
        self._per_step = math.prod(self.grid[1:])  # windows at one step along the first axis
        moving = dict(zip(axes, slides, strict=True))
        self._along = [moving.get(axis, Slide.whole(n)) for axis, n in enumerate(base.shape)]
        # The array's axes: those of the grid, and then the others.
        self.order = (*axes, *(axis for axis in range(len(base.shape)) if axis not in axes))
        self._box = tuple(slide.size for slide in self._along)
        self.shape = (math.prod(self.grid), *self._box[is_scalar:])
        if base.dims is not None:
            self.dims = (None, *base.dims)
        cut_later = [axis for axis in axes if axis]
        elements = math.prod(self._box[axis] for axis in (0, *cut_later))
        self._rows_per_window = elements / math.prod(base.shape[axis] for axis in cut_later)
        self.row_bytes = base.row_bytes * self._rows_per_window
        self.is_forecast = isinstance(slides[0], Runs)
        self._fill = fill
        self._padded = {
            n: one for n, one in enumerate(self._along) if isinstance(one, Slide) and one.padding
        }
        # A window is one box, or one for each piece of a forecast's times that is evenly spaced.
        self._pieces = [(0, 0, 0)]
        if isinstance(slides[0], Runs) and axes[0] is not None and _has_boxes(base):
            self._pieces = slides[0].even_pieces()
        is_long = self._box[0] >= _WORTH_A_BOX * len(self._pieces)
        self._as_boxes = _has_boxes(base) and (bool(cut_later) or is_long)

    @property
    def slides(self) -> list[ChunkedSlide]:
        """One for each axis in ``order`` of a dense array or a forecast, and else none."""
        if not ((_has_boxes(self._base) or self.is_forecast) and all(self.shape)):
            return []
        assert isinstance(self._base, Chunked)
        own = list(map(ChunkedSlide, self._base.axes, self._along))
        # An axis that the array lacks is like one of length 1, at which every window lies.
        lacked = [ChunkedSlide(Axis([1]), Slide.whole(1)._replace(steps=n)) for n in self.grid]
        order = [axis for axis in self.order if axis is None or axis < len(own)]
        return [lacked[n] if axis is None else own[axis] for n, axis in enumerate(order)]

    @property
    def stored(self) -> Chunked | None:
        return self._base.stored

    @property
    def places(self) -> list[object]:
        """Plain values that are equal for windows that lie in the same places of their arrays."""
        return [self.axes, *([np.asarray(field).tolist() for field in one] for one in self._along)]

    @property
    def item_bytes(self) -> int:
        """The size of an average element, rounded up."""
        return -(-int(self._nbytes().sum()) // math.prod(one.axis.length for one in self.slides))

    def plan(self, rows: np.ndarray, buffers: BufferPool) -> Plan:
        steps = np.stack([self._steps(rows, axis) for axis in range(len(self._along))])
        where = None
        if None in self.axes:  # many windows have the same values, which travel once
            steps, where = np.unique(steps, axis=1, return_inverse=True)
            where = where.ravel()
        requests, finish = (self._boxes if self._as_boxes else self._rows)(steps, buffers)
        return Plan(requests, lambda: Fetched(self._filled(finish().values, steps), where))

    def sizes(self, rows: np.ndarray) -> np.ndarray | float:
        return (
            self._base.sizes(self._along[0].origins(self._steps(rows, 0))) * self._rows_per_window
        )

    def borders(self) -> np.ndarray:
        if self.borders_from:
            return self.borders_from.borders()
        if self.axes[0] == 0:
            return np.unique(self._along[0].steps_before(self._base.borders())) * self._per_step
        return self._first_slide().borders() * self._per_step

    def chunk_bytes(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        if (axis := self.axes[0]) is None:
            return np.full(len(starts), self._nbytes().sum())
        first = self._along[axis].spans(self._steps(starts, axis))[0][:, 0]
        stop = self._along[axis].spans(self._steps(stops - 1, axis))[1][:, -1] + 1
        if axis == 0:
            return self._base.chunk_bytes(first, stop)
        chunks = self._first_slide().axis
        length = chunks.stops[chunks.locate(stop - 1)[0]] - chunks.starts[chunks.locate(first)[0]]
        return length * -(-int(self._nbytes().sum()) // chunks.length)

    def _first_slide(self) -> ChunkedSlide:
        assert isinstance(self._base, Dense) and self.axes[0] is not None
        return ChunkedSlide(self._base.axes[self.axes[0]], self._along[self.axes[0]])

    def _nbytes(self) -> np.ndarray:
        return self.backend.nbytes[self.chunks.start : self.chunks.stop]

    def _boxes(self, steps: np.ndarray, buffers: BufferPool) -> Plan:
        assert isinstance(self._base, Dense)
        boxes = []
        for element, size, dilation in self._pieces:
            lines = [
                (slide.only([element]).positions(own)[:, 0], size, dilation)
                if isinstance(slide, Runs)
                else (slide.origins(own), slide.size, slide.dilation)
                for slide, own in zip(self._along, steps, strict=True)
            ]
            corners, shape, dilations = zip(*lines, strict=True)
            boxes.append(
                _plan_boxes(self._base, np.stack(corners, axis=1), shape, dilations, buffers)
            )

        if len(boxes) == 1:
            return boxes[0]

        def joined() -> Fetched:
            assert self.axes[0] is not None
            pieces = [np.asarray(one.finish().values) for one in boxes]
            out = buffers.empty((len(pieces[0]), *self._box), pieces[0].dtype)
            return Fetched(np.concatenate(pieces, self.axes[0] + 1, out))

        return Plan([request for one in boxes for request in one.requests], joined)

    def _rows(self, steps: np.ndarray, buffers: BufferPool) -> Plan:
        inner = self._along[0].positions(steps[0])
        if 0 in self._padded:
            inner = np.minimum(inner, self._padded[0].end - 1)
        requests, finish = self._base.plan(inner.ravel(), buffers)

        def fold(column: batching.Array) -> np.ndarray:
            rows = np.asanyarray(column)
            return rows.reshape(len(inner), *self.shape[1:2], *rows.shape[1:])

        return Plan(requests, lambda: Fetched(batching.apply(fold, finish().cut(0, inner.size))))

    def _filled(self, values: Any, steps: np.ndarray) -> batching.Batch:
        for axis, slide in self._padded.items():
            is_outside = slide.positions(steps[axis]) >= slide.end
            for name, column in values.items() if isinstance(values, dict) else [(None, values)]:
                filler = _filler(_own(self._fill, name), column.dtype, self.label)
                np.moveaxis(column, axis + 1, 1)[is_outside] = filler
        return values

    def _steps(self, rows: np.ndarray, axis: int) -> np.ndarray:
        """Return how far these windows have moved along one axis of the base."""
        if axis not in self.axes:
            return np.zeros(len(rows), np.int64)
        if len(self.grid) == 1:
            return rows
        number = self.axes.index(axis)
        return rows // math.prod(self.grid[number + 1 :]) % self.grid[number]


def _own(fill: object, name: Hashable) -> object:
    return fill.get(name) if isinstance(fill, Mapping) and name is not None else fill


def _filler(fill: object, dtype: np.dtype, label: str) -> object:
    """Return what padding of this type holds: by default its missing value, or else zero."""
    if dtype.kind == "O":
        return fill
    if fill is None:
        return np.array(None, dtype) if dtype.kind in "fcmM" else np.zeros((), dtype)
    given = np.asarray(fill)
    found = given if dtype.kind in "fc" and given.dtype.kind == "f" else exactly_as(given, dtype)
    if found is None or found.ndim:
        raise ValueError(
            f"fill must be one value of the source's type, but it is {fill!r:.80}, and {label} "
            f"has {dtype}. Pass such a value, or for several variables a dict with one for each."
        )
    return found


def _has_boxes(base: Source) -> bool:
    return isinstance(base, Dense) and base.column.kind != "lists"


def _refuse_sparse(base: Source) -> None:
    if isinstance(base, Sparse):
        raise TypeError(
            f"A batch of windows has three or more axes, which CSR cannot hold, but {base.label} "
            "is sparse. Make it dense first: with toarray() for SciPy, todense() for pydata sparse "
            "or to_dense() for a tensor. For a Dask array, call that on each chunk with "
            "map_blocks(function, dtype=array.dtype)."
        )


def _plan_boxes(
    array: Dense,
    corners: np.ndarray,
    shape: tuple[int, ...],
    steps: tuple[int, ...],
    buffers: BufferPool,
) -> Plan:
    """Plan to fetch `Boxes`, or to copy them out of the slab if it has all of the array."""
    reach = (np.array(shape) - 1) * steps + 1
    if len(corners) and (slab := array.slab) and (corners + reach <= array.shape).all():
        whole = next(iter(slab.columns_with(array.borders()[:-1]) or ()), None)
        if isinstance(whole, np.ndarray) and all(shape):
            views = sliding_window_view(whole, tuple(reach))
            thinned: Any = (..., *(slice(None, None, step) for step in steps))
            boxes = views[thinned]
            return Plan([], lambda: Fetched(np.ascontiguousarray(boxes[tuple(corners.T)])))
    request = Boxes(array, corners, shape, steps, buffers)
    return Plan([request], request.result)


class Boxes(ChunkRequest):
    """Boxes of one ``shape``, with ``steps`` between their elements, at each of ``corners``.

    An entry is the part of one box that lies in one chunk.
    """

    def __init__(
        self,
        array: Dense,
        corners: np.ndarray,
        shape: tuple[int, ...],
        steps: tuple[int, ...],
        buffers: BufferPool,
    ) -> None:
        self._column, self._steps, self._buffers = array.column, steps, buffers
        self._shape = (len(corners), *shape)
        dtype = array.column.dtype
        is_wide = dtype.itemsize * math.prod(shape) >= WIDE and not dtype.hasobject
        are_rows = all(
            axis.sizes.tolist() == [size]
            for axis, size in zip(array.axes[1:], shape[1:], strict=True)
        )
        self.operation = "wide boxes" if is_wide and are_rows and steps[0] == 1 else "boxes"
        box = np.arange(len(corners) if all(shape) else 0)
        chunks = np.zeros_like(box)
        # For each entry and axis: where it begins in its chunk, its size, and its place in its box.
        parts = np.empty((len(box), 3, 0), np.int64)
        for number, (axis, size, step) in enumerate(zip(array.axes, shape, steps, strict=True)):
            start = corners[box, number]
            end = np.minimum(start + (size - 1) * step, axis.length - 1)  # the rest is padding
            first, last = axis.locate(start)[0], axis.locate(end)[0]
            crossed = last - first + 1
            entry = np.repeat(np.arange(len(box)), crossed)
            chunk = ranges(first, crossed)
            start = start[entry]
            low = np.maximum(-((start - axis.starts[chunk]) // step), 0)
            high = np.minimum(-((start - axis.stops[chunk]) // step), size)
            part = np.stack([start + low * step - axis.starts[chunk], high - low, low], axis=1)
            kept = high > low
            entry = entry[kept]
            box, chunks = box[entry], chunks[entry] * len(axis.sizes) + chunk[kept]
            parts = np.concatenate([parts[entry], part[kept, :, None]], axis=2)
        self._box, self._parts = box, parts
        super().__init__(chunks + array.chunks.start, array.subjects)

    def begin(self, order: np.ndarray) -> None:
        self._order = order
        self._out = self._buffers.empty(self._shape, self._column.dtype)
        self._staged: list[tuple[np.ndarray, np.ndarray]] = []

    def arguments(self, run: slice) -> tuple[object, ...]:
        return self._parts[self._order[run], :2], [self._column], self._steps

    def receive(self, run: slice, answer: list[np.ndarray]) -> list[memoryview]:
        entries = self._order[run]
        sizes, lows = self._parts[entries, 1], self._parts[entries, 2]
        bounds = zip(
            self._box[entries].tolist(), lows.tolist(), (lows + sizes).tolist(), strict=True
        )
        places = [self._out[box, *map(slice, low, high)] for box, low, high in bounds]
        if answer:  # objects come in the answer, not as bytes
            pieces = np.split(answer[0], sizes.prod(axis=1).cumsum()[:-1])
            self._staged += zip(places, pieces, strict=True)
            return []
        views = []
        for place in places:
            if not place.flags.c_contiguous:
                self._staged.append((place, place := np.empty(place.shape, place.dtype)))
            views.append(raw(place))
        return views

    def result(self) -> Fetched:
        for place, piece in self._staged:
            place[...] = piece.reshape(place.shape)
        return Fetched(self._out)
