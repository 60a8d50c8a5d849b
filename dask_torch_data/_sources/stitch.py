"""Builds the Dask graphs that give the values of windows their places, and that average each.

Each chunk of values gives a weighted sum to each chunk of the result that it reaches, and each
chunk of the result adds up its sums. So no task needs more than its neighbourhood.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import dask
import dask.array as da
import numpy as np
import toolz
from dask.array.core import normalize_chunks
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.utils import parse_bytes

from dask_torch_data._shipped.chunks.slide import (
    Placement,
    Runs,
    Slide,
    weighted_mean,
    weighted_sum,
    window_sums,
)
from dask_torch_data._shipped.chunks.times import labelled_values
from dask_torch_data._shipping import ByValue
from dask_torch_data._sources import inputs, labelled
from dask_torch_data._sources.chunked import Axis
from dask_torch_data._sources.timeline import Timeline
from dask_torch_data._sources.windowed import ChunkedSlide

if TYPE_CHECKING:
    import dask.dataframe as dd
    import xarray as xr
    from dask.typing import Key
    from numpy.typing import ArrayLike

Values: TypeAlias = "ArrayLike | Mapping[Any, ArrayLike]"

BLENDS = ("mean", "hann")
STEP, VALID = "step", "valid_time"  # the labels of a forecast's offsets and predicted times


def by_position(
    given: ArrayLike, shape: tuple[int, ...], slides: Sequence[Placement], blend: str
) -> da.Array:
    """Stitch windows that moved along the leading axes of an array of ``shape``."""
    values = _as_rows(given, math.prod(slide.steps for slide in slides))
    own, window = values.shape[1:], (*(slide.size for slide in slides), *shape[len(slides) :])
    if own[-len(window) :] != window:
        raise ValueError(
            f"Values must end with a window's shape, {window}, but each has {own}. Move other axes "
            "to the front, or stitch with the same windows of an array that has the result's shape."
        )
    extra = len(own) - len(window)
    return _stitched(values, (*own[:extra], *shape), dict(enumerate(slides, extra)), blend)


class Leads(NamedTuple):
    """For ``along``, a value has ``size`` offsets, and the result has ``time`` and `STEP`."""

    along: Hashable
    time: Hashable
    size: int


class Grid(NamedTuple):
    """The windows of xarray ``data``, and the coordinates that results take where they fit."""

    data: labelled.Labelled
    coords: xr.Dataset
    slides: Mapping[Hashable, Placement]
    leads: Leads | None = None

    def stitch(
        self, values: Values, dims: Sequence[Hashable] | None, blend: str
    ) -> labelled.Labelled:
        """Return a ``DataArray``, or for a mapping of values a ``Dataset``."""
        import xarray as xr

        like = labelled.variables(self.data)
        if not isinstance(values, Mapping):
            return self._variable(None, values, like, dims, blend)
        variables = {
            name: self._variable(name, one, like, dims, blend) for name, one in values.items()
        }
        attrs = self.data.attrs if labelled.is_dataset(self.data) else None
        return xr.Dataset(variables, attrs=attrs)

    def _variable(
        self,
        name: Hashable,
        given: ArrayLike,
        like: Mapping[Hashable, xr.DataArray],
        dims: Sequence[Hashable] | None,
        blend: str,
    ) -> xr.DataArray:
        import xarray as xr

        slides, leads = dict(self.slides), self.leads
        values = _as_rows(given, math.prod(slide.steps for slide in slides.values()))
        lengths, lacked = dict(self.data.sizes), []
        if name in like:
            lacked = [dim for dim in slides if dim not in like[name].dims and dims is None]
            like = {name: like[name].expand_dims(lacked).transpose(..., *lacked)}
        for dim in lacked:  # each window gets a place of its own there, and those are averaged
            values, lengths[dim] = values[..., None], slides[dim].steps
            slides[dim] = Slide.singles(lengths[dim])
        own, cut = values.shape[1:], {dim: slide.size for dim, slide in slides.items()}
        renamed = {leads.along: STEP} if leads else {}
        if leads:
            cut = {STEP: leads.size, **toolz.dissoc(cut, leads.along)}
        windows = {
            key: {(new := renamed.get(dim, dim)): cut.get(new, n) for dim, n in one.sizes.items()}
            for key, one in like.items()
            if slides.keys() <= set(one.dims)
        }
        if dims is None:
            names, fitting = _dims_of_the_window(own, windows, cut, self.data.sizes)
        else:
            names, fitting = [dims] if isinstance(dims, str) else list(dims), list(windows)
        sizes = dict(zip(names, own, strict=False))
        if not (len(names) == len(sizes) == len(own) and cut.items() <= sizes.items()):
            raise ValueError(
                f"dims must name each axis of a value once, and among them {cut}, but it is "
                f"{names} and a value has shape {own}. Leave out only the first axis, that of the "
                "rows."
            )
        sizes |= {dim: lengths[dim] for dim in slides}
        if leads:
            at = names.index(STEP)
            values, names = da.expand_dims(values, at + 1), [*names[:at], leads.time, *names[at:]]
            slides = {leads.time: slides.pop(leads.along), **slides}
            sizes[leads.time] = slides[leads.time].steps
        by_axis = {names.index(dim): slide for dim, slide in slides.items()}
        grid = _stitched(values, [sizes[dim] for dim in names], by_axis, blend)
        others = [dim for dim, length in self.coords.sizes.items() if sizes.get(dim) != length]
        result = xr.DataArray(grid, self.coords.drop_dims(others).coords, names)
        result = result.mean(lacked) if lacked else result
        result.name = None  # or it would be the graph's
        if len(fitting) == 1 and (name is None or fitting[0] in (name, None)):
            result.name, result.attrs = like[fitting[0]].name, like[fitting[0]].attrs
        return result


def _dims_of_the_window(
    shape: tuple[int, ...],
    windows: Mapping[Hashable, dict[Hashable, int]],
    cut: Mapping[Hashable, int],
    taken: Mapping[Hashable, int],
) -> tuple[list[Hashable], list[Hashable]]:
    """Name the axes of ``shape`` after the variables whose windows it ends with. List those too."""
    shapes = {tuple(one): tuple(one.values()) for one in windows.values()}
    fitting = [dims for dims, window in shapes.items() if shape[-len(dims) :] == window]
    longest = [dims for dims in fitting if len(dims) == max(map(len, fitting))]
    if len(longest) != 1:
        raise ValueError(
            f"Values must end with the shape of one kind of window, but each has {shape}, and the "
            f"windows have {shapes}. Name the axes of a value, as in dims={tuple(cut)}."
        )
    unused = (name for n in itertools.count() if (name := f"dim_{n}") not in taken)
    dims = [*itertools.islice(unused, len(shape) - len(longest[0])), *longest[0]]
    return dims, [name for name, one in windows.items() if tuple(one) == longest[0]]


def as_table(
    values: Mapping[Hashable, ArrayLike], timeline: Timeline, runs: Runs, leads: np.ndarray
) -> dd.DataFrame:
    """Return a row for each value of a table's forecast, with its series, times and lead."""
    import dask.dataframe as dd

    labels = [*timeline.by, timeline.along]
    arrays = {name: _as_rows(one, runs.steps) for name, one in values.items()}
    columns = [*labels, STEP, VALID, *arrays]
    if not arrays or len(set(columns)) < len(columns):
        raise ValueError(
            f"The result needs values, and distinct columns, but those would be {columns}. "
            "Pass a dict of values with other names, or rename the source's columns."
        )
    for name, one in arrays.items():
        if one.shape[1:] != (runs.size,):
            raise ValueError(
                f"A row has one value for each of its {runs.size} targets, but {name!r} has "
                f"shape {one.shape}. Pass several outputs, such as quantiles, as a dict."
            )
    lengths = tuple(filter(None, next(iter(arrays.values())).chunks[0]))
    arrays = {name: one.rechunk((lengths, -1)) for name, one in arrays.items()}
    keys, borders = timeline.keys, timeline.borders
    is_lazy = inputs.is_dask_frame(keys)
    name = f"stitch-{tokenize(list(arrays.items()), keys, tuple(runs), leads)}"
    graph: dict[Key, object] = dict(keys.__dask_graph__()) if is_lazy else {}
    task = functools.partial(ByValue(labelled_values), labels=labels, leads=leads)
    for number, (start, stop) in enumerate(itertools.pairwise(np.cumsum([0, *lengths]))):
        own, ends = runs.part(start, stop), np.array([start, stop - 1])
        reached = np.append(runs.positions(ends), runs.origins(ends))
        first, last = int(reached.min()), int(reached.max())
        if is_lazy:
            low, high = borders.searchsorted([first, last], "right").tolist()
            parts, first = keys.__dask_keys__()[low - 1 : high], int(borders[low - 1])
        else:
            parts = [keys.iloc[first : last + 1]]
        call = functools.partial(task, names=list(arrays), first=first, fields=tuple(own))
        graph[name, number] = call, [(one.name, number, 0) for one in arrays.values()], parts
    layers = HighLevelGraph.from_collections(name, graph, dependencies=list(arrays.values()))
    meta = timeline.like.assign(**{STEP: leads[:0]})
    meta[VALID] = meta[timeline.along]
    for column, one in arrays.items():
        meta[column] = np.empty(0, one.dtype)
    outputs = [(name, number) for number in range(len(lengths))]
    return dd.from_graph(dict(layers), meta, [None] * (len(outputs) + 1), outputs, "stitch")


def means(given: object, lengths: Sequence[int], slides: Sequence[Placement]) -> da.Array:
    """Return the mean over each window, for ``slides`` along leading axes of these ``lengths``.

    Along an axis of length 1, ``values`` are the same everywhere. Later axes are taken whole.
    """
    values = _as_numbers(_without_index(given))
    own = values.shape[: len(slides)]
    if len(own) < len(slides) or any(n not in (1, m) for n, m in zip(own, lengths, strict=True)):
        raise ValueError(
            f"values must begin with the axes that the windows slide over, {tuple(lengths)}, but "
            f"it has shape {values.shape}. Give an axis that it lacks the length 1."
        )
    is_mask, values = values.dtype == bool, da.asanyarray(values)
    counts = math.prod(values.shape[len(slides) :])
    for axis in reversed(range(len(slides), values.ndim)):
        values = _summed(values, axis, Slide.whole(values.shape[axis]))
    values = values[(..., *[0] * (values.ndim - len(slides)))]
    for axis, slide in enumerate(slides):
        if own[axis] != lengths[axis]:
            continue
        values = _summed(values, axis, slide)
        if isinstance(slide, Slide) and slide.padding and not is_mask:
            left = slide.end - slide.origins(np.arange(slide.steps))
            inside = np.minimum(-(-left // slide.dilation), slide.size)
            values = values / np.expand_dims(inside, tuple(range(1, len(slides) - axis)))
        else:
            counts *= slide.size
    return da.broadcast_to(values / counts, [slide.steps for slide in slides]).ravel()


def _as_numbers(values: object) -> np.ndarray | da.Array:
    values = inputs.as_data(values, "values")
    if inputs.is_sparse(values) or not isinstance(values, np.ndarray | da.Array):
        raise TypeError(
            f"values must be a dense array, but it is a {type(values).__name__}. "
            "Convert it to a NumPy or Dask array."
        )
    if values.dtype.kind not in "biufc":
        raise TypeError(
            f"Only numbers have a mean, but values holds {values.dtype}. Convert it with astype."
        )
    if math.isnan(values.size):
        raise ValueError(
            "It must be known which windows each chunk holds, but values has chunks of unknown "
            "size. Call compute_chunk_sizes() on it."
        )
    return values


def _as_rows(values: object, windows: int) -> da.Array:
    """Return a Dask array of numbers with a row for each window, chunked only along its rows."""
    values = _as_numbers(values)
    if values.shape[:1] != (windows,):
        raise ValueError(
            f"stitch takes one value for each of the {windows} windows, but values has shape "
            f"{values.shape}. Predict every window, and keep them in the order of their rows."
        )
    by_rows = ("auto", *[-1] * (values.ndim - 1))
    if isinstance(values, np.ndarray):
        return da.from_array(values, by_rows)
    return values.rechunk(by_rows) if math.prod(values.numblocks[1:]) > 1 else values


def _without_index(values: Any) -> object:
    if inputs.is_dask_frame(values):
        return values.optimize().to_dask_array(lengths=True)  # which may join partitions
    return values.to_numpy() if inputs.is_pandas(values) else values


def _summed(values: da.Array, axis: int, slide: Placement) -> da.Array:
    """Add up windows along one axis. The result has a chunk for each in which windows begin."""
    chunks = Axis(values.chunks[axis])
    cuts = ChunkedSlide(chunks, slide).borders()
    first = chunks.locate(slide.spans(cuts[:-1])[0][:, 0])[0].tolist()
    last = chunks.locate(slide.spans(cuts[1:] - 1)[1][:, -1])[0].tolist()
    name, add = f"window-sums-{tokenize(values.name, axis, tuple(slide))}", ByValue(window_sums)
    graph = {}
    for number, (low, high) in enumerate(zip(first, last, strict=True)):
        part = tuple(slide.part(*cuts[number : number + 2].tolist()))
        task = functools.partial(add, axis=axis, first=int(chunks.starts[low]), fields=part)
        for index in np.ndindex(*values.numblocks[:axis], *values.numblocks[axis + 1 :]):
            before, after = index[:axis], index[axis:]
            keys = [(values.name, *before, n, *after) for n in range(low, high + 1)]
            graph[name, *before, number, *after] = task, keys
    sizes = (*values.chunks[:axis], tuple(np.diff(cuts).tolist()), *values.chunks[axis + 1 :])
    meta = np.empty((0,) * values.ndim, np.result_type(values.dtype, np.float64))
    return da.Array(HighLevelGraph.from_collections(name, graph, [values]), name, sizes, meta=meta)


def _stitched(
    values: da.Array, shape: Sequence[int], moves: Mapping[int, Placement], blend: str
) -> da.Array:
    """Return an array of ``shape``, along whose axes windows made ``moves``, in that order."""
    slides = {axis: one for axis, one in moves.items() if isinstance(one, Slide)}
    assert len(slides) == len(moves)  # a forecast gives each of its times a place of its own
    dtype = np.result_type(values.dtype, np.float32)
    lengths = _chunk_shape(shape, slides, dtype.itemsize)
    chunks = normalize_chunks(lengths, tuple(shape))
    token = tokenize(values.name, chunks, [(axis, *one) for axis, one in slides.items()], blend)
    name, add, average = f"stitch-{token}", ByValue(weighted_sum), ByValue(weighted_mean)
    plain = {axis: tuple(slide) for axis, slide in slides.items()}  # workers lack our classes

    graph: dict[Key, object] = {}
    sums, places = defaultdict(list), defaultdict(list)
    grid = [slide.steps for slide in slides.values()]
    reached = functools.cache(_reached)
    borders = itertools.pairwise([0, *itertools.accumulate(values.chunks[0])])
    for number, (start, stop) in enumerate(borders):
        chunk = (values.name, number, *[0] * (values.ndim - 1))
        for first, steps in _boxes(start, stop, grid):
            along = map(reached, slides.values(), steps, (lengths[axis] for axis in slides))
            for regions in itertools.product(*along):
                index, place, axes = [0] * len(shape), [slice(None)] * len(shape), []
                for axis, region in zip(slides, regions, strict=True):
                    index[axis], offset = divmod(region.start, lengths[axis])
                    place[axis] = slice(offset, offset + len(region))
                    axes.append((axis, plain[axis], region))
                key = (f"overlap-add-{token}", len(graph))
                options = {"first": first - start, "steps": steps, "axes": axes, "blend": blend}
                graph[key] = (functools.partial(add, **options), chunk)
                sums[tuple(index)].append(key)
                places[tuple(index)].append(tuple(place))

    for own in np.ndindex(*map(len, chunks)):
        sizes = tuple(axis[number] for axis, number in zip(chunks, own, strict=True))
        axes = [
            (axis, plain[axis], range(low := own[axis] * lengths[axis], low + sizes[axis]))
            for axis in slides
        ]
        options = {"places": places[own], "shape": sizes, "dtype": dtype, "axes": axes}
        graph[name, *own] = (functools.partial(average, blend=blend, **options), sums[own])
    layers = HighLevelGraph.from_collections(name, graph, dependencies=[values])
    return da.Array(layers, name, chunks, meta=np.empty((0,) * len(shape), dtype))


def _chunk_shape(shape: Sequence[int], slides: Mapping[int, Slide], itemsize: int) -> list[int]:
    """Return chunks that consecutive windows fill: from one window, they grow along the last axes.

    The windows of a chunk take a quarter of Dask's usual chunk size, which leaves room for sums in
    double precision.
    """
    lengths = [slides[axis].size if axis in slides else n for axis, n in enumerate(shape)]
    overlap = math.prod(max(one.size / one.stride, 1) for one in slides.values() if one.steps > 1)
    elements = parse_bytes(dask.config.get("array.chunk-size")) / (4 * itemsize * overlap)
    for axis in reversed(list(slides)):
        times = max(int(elements / max(math.prod(lengths), 1)), 1)
        lengths[axis] = min(lengths[axis] * times, shape[axis])
    return lengths


def _boxes(start: int, stop: int, grid: Sequence[int]) -> Iterator[tuple[int, list[range]]]:
    """Divide a range of rows into boxes of the grid. Yield each one's first row, and its steps."""
    while start < stop:
        corner = list(map(int, np.unravel_index(start, grid)))
        steps, rows = [range(step, step + 1) for step in corner], 1
        for axis in reversed(range(len(grid))):
            count = min(grid[axis] - corner[axis], (stop - start) // rows)
            steps[axis], rows = range(corner[axis], corner[axis] + count), rows * count
            if count < grid[axis]:
                break
        yield start, steps
        start += rows


def _reached(slide: Slide, steps: range, length: int) -> list[range]:
    """Return the part that these windows span of each chunk of ``length`` that they reach."""
    # Element by element, since dilated windows may pass over whole chunks.
    firsts, lasts = np.minimum(slide.positions(np.array([steps[0], steps[-1]])), slide.end - 1)
    spans = set(zip((firsts // length).tolist(), (lasts // length + 1).tolist(), strict=True))
    chunks = sorted(set().union(*itertools.starmap(range, spans)))
    start, stop = int(firsts[0]), int(lasts[-1]) + 1
    return [range(max(start, one * length), min(stop, (one + 1) * length)) for one in chunks]
