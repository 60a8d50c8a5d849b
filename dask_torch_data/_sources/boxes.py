"""Takes boxes out of a dense array, across the borders of its chunks."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dask_torch_data._shipped.chunks.buffers import BufferPool, raw
from dask_torch_data._sources.chunked import WIDE
from dask_torch_data._sources.dense import Dense
from dask_torch_data._sources.source import Fetched, Plan
from dask_torch_data._stores.request import ChunkRequest


def plan_boxes(
    array: Dense,
    corners: np.ndarray,
    shape: tuple[int, ...],
    steps: tuple[int, ...],
    buffers: BufferPool,
) -> Plan:
    """Plan to fetch `Boxes`, or to copy them out of the slab if it has all of the array."""
    reach = (np.array(shape) - 1) * steps + 1
    if len(corners) and (slab := array.slab) and (corners + reach <= array.shape).all():
        (whole,) = slab.columns_with(array.borders()[:-1]) or [None]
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
        dtype = array.column[1]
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
            chunk = np.arange(len(entry)) + (first - crossed.cumsum() + crossed)[entry]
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
        self._out = self._buffers.empty(self._shape, self._column[1])
        self._staged: list[tuple[np.ndarray, np.ndarray]] = []

    def arguments(self, run: slice) -> tuple[Any, ...]:
        return self._parts[self._order[run], :2], [self._column], self._steps

    def receive(self, run: slice, answer: Any) -> list[memoryview]:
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
