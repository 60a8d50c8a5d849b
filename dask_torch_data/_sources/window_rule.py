"""The arguments of `windows`, checked, where they put windows, and whether those span gaps."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from dask_torch_data._arguments import one_of, whole_number
from dask_torch_data._compat import graph as graph_compat
from dask_torch_data._shipped.chunks.slide import Placement, Runs, Slide
from dask_torch_data._sources import inputs, labelled
from dask_torch_data._sources.source import Source
from dask_torch_data._sources.timeline import Timed, Timeline

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")
ByAxis: TypeAlias = T | Sequence[T] | Mapping[Any, T]  # for all axes, for each, or by dimension

_EDGES = ("drop", "shift", "pad")


@dataclasses.dataclass(frozen=True)
class WindowRule:
    """Each tuple has one value for each axis of the grid of windows."""

    size: tuple[int | None, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    used: tuple[slice, ...]
    edge: str
    dims: tuple[Hashable, ...] | None  # if size names them
    cuts_axis_0: bool  # whether start or stop is given with no name
    fill: object
    gaps: str
    runs: Runs | None = None  # in place of the first axis's slide

    @classmethod
    def of(
        cls,
        source: object,
        size: ByAxis[int | None],
        stride: ByAxis[int],
        dilation: ByAxis[int],
        start: object,
        stop: object,
        edge: str,
        fill: object,
        gaps: str,
    ) -> WindowRule:
        if fill is not None and edge != "pad":
            raise ValueError(
                f"fill applies only to edge='pad', but edge={edge!r}. Pass that, or leave fill out."
            )
        dims = None
        if isinstance(size, Mapping):
            dims, size = tuple(size), tuple(size.values())
        sizes = tuple(size) if isinstance(size, tuple | list) else (_positive("size", size),)
        if not (axes := len(sizes)):
            raise ValueError("size must cover at least one axis, but it is empty. Pass an int.")
        known = dims or (labelled.dims_of(source) or ())[:axes]
        starts, stops = _bounds("start", start, known, axes), _bounds("stop", stop, known, axes)
        return cls(
            tuple(None if length is None else _positive("size", length) for length in sizes),
            _distances("stride", stride, known, axes),
            _distances("dilation", dilation, known, axes),
            tuple(map(slice, starts, stops)),
            one_of("edge", edge, _EDGES),
            dims,
            any(one and not isinstance(one, Mapping) for one in (start, stop)),
            fill,
            one_of("gaps", gaps, ("refuse", "ignore")),
        )

    def slides(self, shape: Sequence[int], label: str) -> list[Placement]:
        """Return how the windows move along the leading axes of ``shape``."""
        if len(self.size) > len(shape):
            raise ValueError(
                f"size={self.size} slides over {len(self.size)} axes, but windows can slide over "
                f"only {len(shape)} of {label}. Pass size={self.size[: len(shape)]}, and cut "
                "stride and dilation to match."
            )
        first = self.runs or self._slide(0, shape[0], label)
        return [first, *(self._slide(n, shape[n], label) for n in range(1, len(self.size)))]

    def slides_by_name(self, data: labelled.Labelled, label: str) -> dict[Hashable, Placement]:
        """Return how the windows move along the dimensions of an xarray object."""
        self.check_dims(data, label)
        dims = self.dims or data.dims
        slides = self.slides([data.sizes[dim] for dim in dims], label)
        return dict(zip(dims, slides, strict=False))

    def check_dims(self, data: Timed, label: str) -> None:
        """Refuse a size that does not say which of the axes of ``data`` it means."""
        if self.dims is None:
            if labelled.is_dataset(data):
                raise TypeError(
                    f"A size with no names counts the axes of one array, but {label} is a Dataset. "
                    f"Pass a dict that names some of {list(data.sizes)} as size, or take windows "
                    "of one of its values."
                )
            return
        if not labelled.is_xarray(data):
            raise TypeError(
                f"Only xarray has dimension names, but size names {list(self.dims)} and {label} "
                f"is a {type(data).__name__}. Pass a tuple, with None for an axis to take whole."
            )
        variables = list(labelled.variables(data).values())
        known = list(dict.fromkeys(dim for variable in variables for dim in variable.dims))
        if unknown := [dim for dim in self.dims if dim not in known]:
            raise ValueError(
                f"size must name dimensions of {label}, which are {known}, but it has "
                f"{unknown[0]!r}. Pass some of those."
            )
        first = self.dims[0]
        if self.cuts_axis_0 and any(first in variable.dims[1:] for variable in variables):
            raise ValueError(
                f"An int as start or stop cuts axis 0, but size begins with {first!r}, which is a "
                f"later axis of {label}. Name the dimension, as in stop={{{first!r}: -1}}."
            )

    def check_fill(self, sources: Mapping[Hashable, Source]) -> None:
        """Refuse a fill for a variable or a column that these sources lack."""
        names = [*sources[None].dtypes] if None in sources else [*sources]
        if isinstance(self.fill, Mapping) and (others := self.fill.keys() - set(names)):
            raise ValueError(
                f"fill may name only {[name for name in names if name is not None]}, but it has "
                f"{others.pop()!r}. Correct the name, or pass one value for all."
            )

    def refuse_gaps(self, data: Timed, label: str) -> None:
        """Refuse windows along a coordinate or an index of times that are not evenly spaced."""
        if inputs.is_pandas(data) or inputs.is_dask_frame(data):
            index = (graph_compat.meta_of(data) if inputs.is_dask_frame(data) else data).index
            levels = getattr(index, "levels", [index])
            dated = [number for number, level in enumerate(levels) if _has_times(level)]
            if self._minds_gaps(0) and len(dated) == 1:
                along = index.names[dated[0]]
                along = dated[0] if along is None and len(levels) > 1 else along
                frame = data if data.ndim > 1 else data.to_frame()
                self._refuse_gaps_in(Timeline(frame[[]], along), 0, label)  # no column of that name
            return
        dims = (self.dims or labelled.dims_of(data) or ())[: len(self.size)]
        coords = labelled.axis_labels(data, {})
        for axis, dim in enumerate(dims):
            found = [name for name, own in coords.get(dim, {}).items() if own.dtype.kind in "mM"]
            if self._minds_gaps(axis) and len(found) == 1:
                steps = np.diff(coords[dim][found[0]])
                if len(steps) and not (steps[0] and (steps == steps[0]).all()):
                    self._refuse_gaps_in(Timeline(labelled.restored(data), found[0]), axis, label)

    def axis_name(self, axis: int) -> str:
        return repr(self.dims[axis]) if self.dims else f"axis {axis}"

    def _minds_gaps(self, axis: int) -> bool:
        size = self.size[axis]
        return self.gaps == "refuse" and size is not None and (size > 1 or self._is_cut(axis))

    def _is_cut(self, axis: int) -> bool:
        return bool(self.used[axis].start) or self.used[axis].stop is not None

    def _refuse_gaps_in(self, timeline: Timeline, axis: int, label: str) -> None:
        flaws = ("missing", "repeats", *["falls"] * ("rises" in timeline.flaws))
        if flaw := next((flaw for flaw in flaws if flaw in timeline.flaws), None):
            found = timeline.show(flaw)
        else:
            gaps, _ = timeline.gaps(timeline.calendar())
            slide = self._slide(axis, timeline.length, label)
            if self._is_cut(axis):  # they may pair with others by a shift, so any gap counts
                gaps = gaps[(slide.start < gaps) & (gaps < slide.end)]
            else:
                gaps = gaps[slide.steps_before(gaps) > slide.steps_before(gaps - slide.reach + 1)]
            if not len(gaps):
                return
            found = f"{len(gaps):,} {'gaps, the first' if gaps[1:].size else 'gap,'} before "
            found += f"position {gaps[0]:,}"
            if inputs.is_pandas(timeline.keys):
                found += " (from {} to {})".format(*timeline.keys.index[gaps[0] - 1 : gaps[0] + 1])
        along = "the index" if timeline.along is None else repr(timeline.along)
        raise ValueError(
            f"Windows count positions, so their times must be evenly spaced, but {along} of "
            f"{label} has {found}. Use forecast, which leaves out the windows that lack a time, or "
            "pass gaps='ignore' to go by position."
        )

    def _slide(self, axis: int, length: int, label: str) -> Slide:
        used, dilation = range(length)[self.used[axis]], self.dilation[axis]
        size = self.size[axis] or max(-(-len(used) // dilation), 1)
        reach, is_padded = (size - 1) * dilation + 1, self.edge == "pad"
        if reach > len(used) and not (is_padded and used):
            raise ValueError(
                f"A window must fit in its source, but size={size} with dilation={dilation} spans "
                f"{reach} elements, and {label} has {len(used)} along {self.axis_name(axis)}. Pass "
                "a smaller size or dilation, or edge='pad', or widen start and stop."
            )
        stride = min(self.stride[axis], length)  # which keeps origins within 64 bits
        if is_padded:  # until the end is covered, as long as a window begins before it
            strides = min(max(-((reach - len(used)) // stride), 0), (len(used) - 1) // stride)
            padding = max(strides * stride + reach - len(used), 0)
            stop = used.stop + padding
            return Slide(used.start, stop, size, stride, dilation, strides + 1, padding)
        strides, rest = divmod(len(used) - reach, stride)
        is_shifted = self.edge == "shift" and rest > 0
        return Slide(used.start, used.stop, size, stride, dilation, strides + 1 + is_shifted)


def _has_times(index: pd.Index) -> bool:
    return index.dtype.kind in "mM" or index.inferred_type in ("date", "period")


def _positive(name: str, value: object) -> int:
    return whole_number(name, value, 1, sys.maxsize)


def _distances(name: str, value: object, dims: Sequence[Hashable], axes: int) -> tuple[int, ...]:
    if isinstance(value, Mapping):
        value = _in_order(name, value, dims, default=1)
    values = tuple(value) if isinstance(value, tuple | list) else (value,) * axes
    if len(values) != axes:
        raise ValueError(
            f"{name} must have one value for each of the {axes} axes in size, but it is {value!r}. "
            "Pass a tuple as long as size, or one int for all axes."
        )
    return tuple(_positive(name, one) for one in values)


def _bounds(name: str, value: object, dims: Sequence[Hashable], axes: int) -> list[int | None]:
    values = _in_order(name, value, dims, default=None) if isinstance(value, Mapping) else [value]
    values += [None] * (axes - len(values))
    return [None if one is None else whole_number(name, one) for one in values]


def _in_order(
    name: str, values: Mapping[Hashable, object], dims: Sequence[Hashable], default: object
) -> list[object]:
    if not dims:
        raise TypeError(
            f"{name} can name dimensions only if size does, but it is {values!r}. Pass a dict as "
            f"size too, or no dict as {name}."
        )
    if others := [dim for dim in values if dim not in dims]:
        raise ValueError(
            f"{name} may name only the dimensions in size, {list(dims)}, but it has {others[0]!r}. "
            "Add that to size, or leave it out."
        )
    return [values.get(dim, default) for dim in dims]
