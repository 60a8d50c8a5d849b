"""The source that reads windows. A window's elements are worked out from its number."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dask_torch_data._shipped import batching
from dask_torch_data._shipped.chunks.buffers import BufferPool
from dask_torch_data._shipped.chunks.slide import Slide
from dask_torch_data._sources.axis import Axis
from dask_torch_data._sources.boxes import Boxes
from dask_torch_data._sources.dense import Dense
from dask_torch_data._sources.source import Fetched, Plan, Source
from dask_torch_data._sources.sparse import Sparse
from dask_torch_data._sources.window_rule import WindowRule

_WORTH_A_BOX = 32  # windows with fewer rows than this are quicker to fetch row by row


class ChunkedSlide(NamedTuple):
    """How windows move over the chunks along one axis."""

    axis: Axis
    slide: Slide

    @property
    def steps(self) -> int:
        return self.slide.steps

    def borders(self) -> np.ndarray:
        """Return 0, the steps at which windows begin in another chunk, and the number of steps."""
        return np.unique(np.append(self.slide.steps_before(self.axis.stops), 0))

    def chunks_between(self, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return where the chunks start and stop that the steps between each two cuts read."""
        first = self.axis.locate(self.slide.origins(cuts[:-1]))[0]
        last = self.axis.locate(self.slide.origins(cuts[1:] - 1) + self.slide.reach - 1)[0]
        return self.axis.starts[first], self.axis.stops[last]


def by_position(base: Source, rule: WindowRule) -> Windowed:
    _refuse_sparse(base)
    slides = rule.slides(base.shape if _has_boxes(base) else base.shape[:1], base.label)
    return Windowed(base, slides, range(len(slides)))


def by_name(
    bases: Mapping[Hashable, Source], variables: Mapping[Hashable, Any], slides: Mapping[Any, Slide]
) -> dict[Hashable, Source]:
    """Return the windows of each xarray variable, cut along the dimensions that it has."""
    found = {}
    for name, base in bases.items():
        _refuse_sparse(base)
        dims = variables[name].dims
        axes = [dims.index(dim) if dim in dims else None for dim in slides]
        found[name] = Windowed(base, list(slides.values()), axes, is_scalar=not dims)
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
    """

    borders_from: Windowed | None = None  # for a variable that lacks the grid's first axis

    def __init__(
        self,
        base: Source,
        slides: Sequence[Slide],
        axes: Sequence[int | None],
        is_scalar: bool = False,
    ) -> None:
        self.backend, self.chunks, self.dtypes = base.backend, base.chunks, base.dtypes
        self.label = f"windows of {base.label}"
        self.axes, self._base = tuple(axes), base
        self.grid = [slide.steps for slide in slides]
        self._per_step = math.prod(self.grid[1:])  # windows at one step along the first axis
        cut = dict(zip(axes, slides, strict=True))
        self._along = [cut.get(axis, Slide.whole(n)) for axis, n in enumerate(base.shape)]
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
        self._as_boxes = _has_boxes(base) and (bool(cut_later) or self._box[0] >= _WORTH_A_BOX)

    @property
    def slides(self) -> list[ChunkedSlide]:
        """One for each axis in ``order`` of a dense array, and none for any other source."""
        if not (isinstance(self._base, Dense) and _has_boxes(self._base) and all(self.shape)):
            return []
        own = list(map(ChunkedSlide, self._base.axes, self._along))
        # An axis that the array lacks is like one of length 1, at which every window lies.
        lacked = [ChunkedSlide(Axis([1]), Slide.whole(1)._replace(steps=n)) for n in self.grid]
        return [lacked[n] if axis is None else own[axis] for n, axis in enumerate(self.order)]

    @property
    def item_bytes(self) -> int:
        """The size of an average element, rounded up."""
        return -(-int(self._nbytes().sum()) // math.prod(self._base.shape))

    def plan(self, rows: np.ndarray, memory: BufferPool) -> Plan:
        corners, where = self._corners(rows), None
        if None in self.axes:  # many windows have the same values, which travel once
            corners, where = np.unique(corners, axis=0, return_inverse=True)
            where = where.ravel()
        if self._as_boxes:
            assert isinstance(self._base, Dense)
            dilation = tuple(slide.dilation for slide in self._along)
            boxes = Boxes(self._base, corners, self._box, dilation, memory)
            return Plan([boxes], lambda: Fetched(boxes.result().values, where))

        inner = corners[:, :1] + np.arange(self._box[0]) * self._along[0].dilation
        requests, finish = self._base.plan(inner.ravel(), memory)

        def fold(column: Any) -> np.ndarray:
            column = batching.with_objects(column)
            return column.reshape(len(corners), *self.shape[1:2], *column.shape[1:])

        return Plan(
            requests, lambda: Fetched(batching.apply(fold, finish().cut(0, inner.size)), where)
        )

    def sizes(self, rows: np.ndarray) -> np.ndarray | float:
        return self._base.sizes(self._origins(rows, 0)) * self._rows_per_window

    def borders(self) -> np.ndarray:
        if self.borders_from:
            return self.borders_from.borders()
        if self.axes[0] == 0:
            return np.unique(self._along[0].steps_before(self._base.borders())) * self._per_step
        return self._first_slide().borders() * self._per_step

    def chunk_bytes(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        if (axis := self.axes[0]) is None:
            return np.full(len(starts), self._nbytes().sum())
        first = self._origins(starts, axis)
        stop = self._origins(stops - 1, axis) + self._along[axis].reach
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

    def _corners(self, rows: np.ndarray) -> np.ndarray:
        return np.stack([self._origins(rows, axis) for axis in range(len(self._along))], axis=1)

    def _origins(self, rows: np.ndarray, axis: int) -> np.ndarray:
        """Return where these windows begin along one axis of the base."""
        if axis not in self.axes:
            return np.zeros(len(rows), np.int64)
        if len(self.grid) > 1:
            number = self.axes.index(axis)
            rows = rows // math.prod(self.grid[number + 1 :]) % self.grid[number]
        return self._along[axis].origins(rows)


def _has_boxes(base: Source) -> bool:
    return isinstance(base, Dense) and base.column[0] != "lists"


def _refuse_sparse(base: Source) -> None:
    if isinstance(base, Sparse):
        raise TypeError(
            f"A batch of windows has three or more axes, which CSR cannot hold, but {base.label} "
            "is sparse. Make it dense first: with toarray() for SciPy, todense() for pydata sparse "
            "or to_dense() for a tensor. For a Dask array, call that on each chunk with "
            "map_blocks(function, dtype=array.dtype)."
        )
