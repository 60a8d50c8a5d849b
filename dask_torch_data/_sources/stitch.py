"""Builds the Dask graph that puts the values of windows back on their grid.

Each chunk of values gives a weighted sum to each chunk of the result that it reaches, and each
chunk of the result adds up its sums. So no task needs more than its neighbourhood.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.utils import parse_bytes

from dask_torch_data._shipped.chunks.blend import weighted_mean, weighted_sum
from dask_torch_data._shipped.chunks.slide import Slide
from dask_torch_data._shipping import ByValue
from dask_torch_data._sources import inputs, labelled

BLENDS = ("mean", "hann")


def as_values(values: Any, windows: int) -> da.Array:
    """Return a Dask array of numbers with a row for each window, chunked only along its rows."""
    if isinstance(values, Mapping):
        raise TypeError(
            f"stitch takes one array, but values is a mapping of {list(values)!r:.80}. "
            "Stitch them one at a time."
        )
    values = inputs.as_data(values, "values")
    if inputs.is_sparse(values) or not isinstance(values, np.ndarray | da.Array):
        raise TypeError(
            f"stitch takes a dense array, but values is a {type(values).__name__}. "
            "Convert it to a NumPy or Dask array."
        )
    if values.dtype.kind not in "biufc":
        raise TypeError(
            f"Only numbers can be blended, but values holds {values.dtype}. Convert it with astype."
        )
    if math.isnan(values.size):
        raise ValueError(
            "stitch must know which windows each chunk holds, but values has chunks of unknown "
            "size. Call compute_chunk_sizes() on it."
        )
    if values.shape[:1] != (windows,):
        raise ValueError(
            f"stitch takes one value for each of the {windows} windows, but values has shape "
            f"{values.shape}. Predict every window, and keep them in the order of their rows."
        )
    by_rows = ("auto", *[-1] * (values.ndim - 1))
    if isinstance(values, np.ndarray):
        return da.from_array(values, by_rows)
    return values.rechunk(by_rows) if math.prod(values.numblocks[1:]) > 1 else values


def by_position(
    values: da.Array, shape: tuple[int, ...], slides: Sequence[Slide], blend: str
) -> da.Array:
    """Stitch windows that moved along the leading axes of an array of ``shape``."""
    own, window = values.shape[1:], (*(slide.size for slide in slides), *shape[len(slides) :])
    if own[-len(window) :] != window:
        raise ValueError(
            f"Values must end with a window's shape, {window}, but each has {own}. Move other axes "
            "to the front, or stitch with the same windows of an array that has the result's shape."
        )
    extra = len(own) - len(window)
    return _stitched(values, (*own[:extra], *shape), dict(enumerate(slides, extra)), blend)


def by_name(
    values: da.Array,
    data: Any,
    coords: Any,
    slides: Mapping[Hashable, Slide],
    dims: Sequence[Hashable] | None,
    blend: str,
) -> Any:
    """Stitch windows of an xarray object into a ``DataArray`` with those ``coords`` that fit it."""
    import xarray

    own, cut = values.shape[1:], {dim: slide.size for dim, slide in slides.items()}
    if dims is None:
        dims = _dims_of_the_window(own, data, cut)
    dims = [dims] if isinstance(dims, str) else list(dims)
    sizes = dict(zip(dims, own, strict=False))
    if not (len(dims) == len(sizes) == len(own) and cut.items() <= sizes.items()):
        raise ValueError(
            f"dims must name each axis of a value once, and among them {cut}, but it is {dims} "
            f"and a value has shape {own}. Leave out only the first axis, that of the rows."
        )
    sizes |= {dim: data.sizes[dim] for dim in slides}
    by_axis = {list(sizes).index(dim): slide for dim, slide in slides.items()}
    grid = _stitched(values, list(sizes.values()), by_axis, blend)
    others = [dim for dim, length in coords.sizes.items() if sizes.get(dim) != length]
    result = xarray.DataArray(grid, coords.drop_dims(others).coords, dims)
    result.name = None  # or it would be the graph's
    return result


def _dims_of_the_window(
    shape: tuple[int, ...], data: Any, cut: Mapping[Hashable, int]
) -> list[Hashable]:
    """Name the axes of ``shape`` after the variable whose windows it ends with."""
    shapes = {
        one.dims: tuple(cut.get(dim, length) for dim, length in one.sizes.items())
        for one in labelled.variables(data).values()
        if cut.keys() <= set(one.dims)
    }
    fitting = [dims for dims, window in shapes.items() if shape[-len(dims) :] == window]
    longest = [dims for dims in fitting if len(dims) == max(map(len, fitting))]
    if len(longest) != 1:
        raise ValueError(
            f"Values must end with the shape of one kind of window, but each has {shape}, and the "
            f"windows have {shapes}. Name the axes of a value, as in dims={tuple(cut)}."
        )
    unused = (name for n in itertools.count() if (name := f"dim_{n}") not in data.sizes)
    return [*itertools.islice(unused, len(shape) - len(longest[0])), *longest[0]]


def _stitched(
    values: da.Array, shape: Sequence[int], slides: Mapping[int, Slide], blend: str
) -> da.Array:
    """Return an array of ``shape``, along whose axes windows moved by ``slides``, in that order."""
    dtype = np.result_type(values.dtype, np.float32)
    lengths = _chunk_shape(shape, slides, dtype.itemsize)
    chunks = normalize_chunks(lengths, tuple(shape))
    token = tokenize(values.name, chunks, [(axis, *one) for axis, one in slides.items()], blend)
    name, add, average = f"stitch-{token}", ByValue(weighted_sum), ByValue(weighted_mean)
    plain = {axis: tuple(slide) for axis, slide in slides.items()}  # workers lack our classes

    graph: dict[Any, Any] = {}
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
    firsts, lasts = slide.positions(np.array([steps[0], steps[-1]]))
    spans = set(zip((firsts // length).tolist(), (lasts // length + 1).tolist(), strict=True))
    chunks = sorted(set().union(*itertools.starmap(range, spans)))
    start, stop = int(firsts[0]), int(lasts[-1]) + 1
    return [range(max(start, one * length), min(stop, (one + 1) * length)) for one in chunks]
