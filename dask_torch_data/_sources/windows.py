"""Sliding windows and patches. A window's elements are worked out from its number."""

from __future__ import annotations

import dataclasses
import math
import sys
from typing import Any, NamedTuple

import numpy as np

from dask_torch_data import _batches
from dask_torch_data._arguments import whole_number
from dask_torch_data._chunks.buffers import BufferPool
from dask_torch_data._sources.axis import Axis
from dask_torch_data._sources.boxes import Boxes
from dask_torch_data._sources.dense import Dense
from dask_torch_data._sources.source import Fetched, Plan, Source
from dask_torch_data._sources.sparse import Sparse

_WORTH_A_BOX = 32  # windows with fewer rows than this are quicker to fetch row by row


@dataclasses.dataclass(frozen=True, eq=False)
class Windows:
    """What `windows` returns. A dataset applies it when it opens the source."""

    source: Any
    size: tuple[int | None, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    start: int | None
    stop: int | None


def windows(
    source: Any,
    size: int | tuple[int | None, ...],
    *,
    stride: int | tuple[int, ...] = 1,
    dilation: int | tuple[int, ...] = 1,
    start: int = 0,
    stop: int | None = None,
) -> Windows:
    """Return a source whose row ``k`` is the k-th window of ``source[start:stop]``.

    Nothing is copied on the cluster, and only a window's own elements travel. Partial windows are
    dropped. Gaps in time are not detected: leave those windows out with ``subset``.

    Parameters
    ----------
    source
        Anything that a `DaskDataset` takes as a source, except a sparse array.
    size : int, or tuple of int or None
        An int slides along axis 0. A tuple slides over that many leading axes of an array, counted
        in C order, and ``None`` takes a whole axis. Size 1 keeps its axis.
    stride : int or tuple of int
        The distance from one window to the next.
    dilation : int or tuple of int
        The distance between the elements of a window.
    start, stop : int
        The part of axis 0 to use, as in a slice.
    """
    sizes = tuple(size) if isinstance(size, tuple | list) else (_positive("size", size),)
    if not sizes:
        raise ValueError("size must cover at least one axis, but it is empty. Pass an int.")
    return Windows(
        source,
        tuple(None if length is None else _positive("size", length) for length in sizes),
        _for_each_axis("stride", stride, len(sizes)),
        _for_each_axis("dilation", dilation, len(sizes)),
        None if start is None else whole_number("start", start),
        None if stop is None else whole_number("stop", stop),
    )


def _positive(name: str, value: Any) -> int:
    return whole_number(name, value, 1, sys.maxsize)


def _for_each_axis(name: str, value: Any, axes: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, tuple | list) else (value,) * axes
    if len(values) != axes:
        raise ValueError(
            f"{name} must have one value for each of the {axes} axes in size, but it is {value!r}. "
            "Pass a tuple as long as size, or one int for all axes."
        )
    return tuple(_positive(name, one) for one in values)


class Slide(NamedTuple):
    """How windows move along one axis of an array."""

    axis: Axis
    start: int
    stride: int
    reach: int  # from a window's first element to past its last
    steps: int

    def borders(self) -> np.ndarray:
        """Return 0, the steps at which windows begin in another chunk, and the number of steps."""
        steps = -((self.start - self.axis.stops) // self.stride)
        return np.unique(np.append(steps.clip(0, self.steps), 0))

    def chunks_between(self, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return where the chunks start and stop that the steps between each two cuts read."""
        first = self.axis.locate(self.start + cuts[:-1] * self.stride)[0]
        last = self.axis.locate(self.start + (cuts[1:] - 1) * self.stride + self.reach - 1)[0]
        return self.axis.starts[first], self.axis.stops[last]


class Windowed(Source):
    def __init__(self, base: Source, view: Windows) -> None:
        _check_kind(base, view)
        self.backend, self.chunks, self.dtypes = base.backend, base.chunks, base.dtypes
        self.label = f"windows of {base.label}"
        self._base, self._stride, self._dilation = base, view.stride, view.dilation
        used = range(base.shape[0])[view.start : view.stop]
        self._start = used.start
        sizes, self._counts = [], []
        for axis, length in enumerate([len(used), *base.shape[1 : len(view.size)]]):
            step = view.dilation[axis]
            sizes.append(size := view.size[axis] or max(-(-length // step), 1))
            if (reach := (size - 1) * step + 1) > length:
                raise ValueError(
                    f"A window must fit in its source, but size={size} with dilation={step} spans "
                    f"{reach} elements, and {base.label} has {length} along axis {axis}. Pass a "
                    "smaller size or dilation, or widen start and stop."
                )
            self._counts.append((length - reach) // view.stride[axis] + 1)
        self.shape = (math.prod(self._counts), *sizes, *base.shape[len(sizes) :])
        self._rows_per_window = math.prod(sizes) / math.prod(base.shape[1 : len(sizes)])
        self.row_bytes = base.row_bytes * self._rows_per_window
        self._per_step = math.prod(self._counts[1:])  # windows that begin at one place on axis 0

    @property
    def slides(self) -> list[Slide]:
        """One for each axis of a dense array, and none for any other source."""
        if not (isinstance(self._base, Dense) and _has_boxes(self._base) and all(self.shape)):
            return []
        axes, moved = self._base.axes, len(self._counts)
        moves = zip(axes, self.shape[1:], self._stride, self._dilation, self._counts, strict=False)
        return [
            Slide(axis, 0 if number else self._start, stride, (size - 1) * dilation + 1, count)
            for number, (axis, size, stride, dilation, count) in enumerate(moves)
        ] + [Slide(axis, 0, 1, axis.length, 1) for axis in axes[moved:]]

    @property
    def item_bytes(self) -> int:
        """The size of an average element, rounded up."""
        nbytes = int(self.backend.nbytes[self.chunks.start : self.chunks.stop].sum())
        return -(-nbytes // math.prod(self._base.shape))

    def plan(self, rows: np.ndarray, memory: BufferPool) -> Plan:
        base, size = self._base, self.shape[1]
        if _has_boxes(base) and (len(self._counts) > 1 or size >= _WORTH_A_BOX):
            assert isinstance(base, Dense)
            corners = np.zeros((len(rows), len(base.shape)), np.int64)
            for axis, steps in enumerate(np.unravel_index(rows, self._counts)):
                corners[:, axis] = steps * self._stride[axis]
            corners[:, 0] += self._start
            dilation = self._dilation + (1,) * (len(base.shape) - len(self._counts))
            boxes = Boxes(base, corners, self.shape[1:], dilation, memory)
            return Plan([boxes], boxes.result)

        inner = self._first(rows)[:, None] + np.arange(size) * self._dilation[0]
        requests, finish = base.plan(inner.ravel(), memory)

        def fold(column: Any) -> np.ndarray:
            return _batches.with_objects(column).reshape(len(rows), size, *column.shape[1:])

        return Plan(requests, lambda: Fetched(_batches.apply(fold, finish().cut(0, inner.size))))

    def sizes(self, rows: np.ndarray) -> np.ndarray | float:
        return self._base.sizes(self._first(rows)) * self._rows_per_window

    def borders(self) -> np.ndarray:
        steps = -((self._start - self._base.borders()) // self._stride[0])
        return np.unique(steps.clip(0, self._counts[0])) * self._per_step

    def chunk_bytes(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        reach = (self.shape[1] - 1) * self._dilation[0] + 1
        return self._base.chunk_bytes(self._first(starts), self._first(stops - 1) + reach)

    def _first(self, rows: np.ndarray) -> np.ndarray:
        return self._start + rows // self._per_step * self._stride[0]


def _has_boxes(base: Source) -> bool:
    return isinstance(base, Dense) and base.column[0] != "lists"


def _check_kind(base: Source, view: Windows) -> None:
    if isinstance(base, Sparse):
        raise TypeError(
            f"A batch of windows has three or more axes, which CSR cannot hold, but {base.label} "
            "is sparse. Make it dense first: with toarray() for SciPy, todense() for pydata sparse "
            "or to_dense() for a tensor. For a Dask array, call that on each chunk with "
            "map_blocks(function, dtype=array.dtype)."
        )
    axes = len(base.shape) if _has_boxes(base) else 1
    if len(view.size) > axes:
        raise ValueError(
            f"size={view.size} slides over {len(view.size)} axes, but windows can slide over only "
            f"{axes} of {base.label}. Pass size={view.size[:axes]}, and cut stride and dilation to "
            "match."
        )
