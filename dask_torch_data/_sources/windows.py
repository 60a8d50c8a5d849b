"""Sliding windows and patches: where each lies, and how their values go back on the grid."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from dask_torch_data import _indexing
from dask_torch_data._arguments import one_of
from dask_torch_data._cluster import connect, names
from dask_torch_data._errors import redacted
from dask_torch_data._shipped.chunks.slide import Slide
from dask_torch_data._sources import inputs, labelled, stitch
from dask_torch_data._sources.window_rule import WindowRule

_SOURCE = "the source"


def windows(
    source: Any,
    size: int | tuple[int | None, ...] | Mapping[Any, int | None],
    *,
    stride: int | tuple[int, ...] | Mapping[Any, int] = 1,
    dilation: int | tuple[int, ...] | Mapping[Any, int] = 1,
    start: int | Mapping[Any, int] = 0,
    stop: int | Mapping[Any, int] | None = None,
    edge: str = "drop",
) -> Windows:
    """Return a source whose row ``k`` is the k-th window of ``source[start:stop]``.

    Nothing is copied on the cluster, and only a window's own elements travel. Gaps in time are not
    detected: leave those windows out with ``subset``.

    Parameters
    ----------
    source
        Anything that a `DaskDataset` takes as a source, except a sparse array. The windows of an
        ``xarray.Dataset`` are dicts, in which each variable is cut along the dimensions that it
        has. So a static field comes with every window.
    size : int, tuple or dict
        An int slides along axis 0, and a tuple over that many leading axes of an array. For xarray,
        a dict slides over the dimensions that it names, wherever they are. ``None`` takes a whole
        axis, as are all that ``size`` leaves out. Windows are counted in the order of ``size``, the
        last axis fastest. A window has the axes of its array, in their order, also those of size 1.
    stride : int, tuple or dict, default 1
        The distance from one window to the next. It is 1 for a dimension that a dict leaves out.
    dilation : int, tuple or dict, default 1
        The distance between the elements of a window.
    start, stop : int or dict
        The part of axis 0 to use, as in a slice. A dict gives it for dimensions that are in
        ``size``.
    edge : {"drop", "shift"}, default "drop"
        What to do where the last whole window stops short of the end. ``"shift"`` adds one that
        ends exactly there.

    Returns
    -------
    Windows
        A source for `DaskDataset`, which also tells where each window lies and stitches results.

    Examples
    --------
    >>> size, stride = {"time": 2, "lat": 32, "lon": 32}, {"lat": 16, "lon": 16}
    >>> patches = windows(weather, size, stride=stride, edge="shift")
    >>> DaskDataset(patches)[0]["temperature"].shape
    (2, 32, 32)
    """
    return Windows(source, WindowRule.of(source, size, stride, dilation, start, stop, edge))


class Windows:
    """What `windows` returns: a source for `DaskDataset`, and a map of its rows.

    The axes of `grid`, `origins` and `rows_at` are those of ``size``, in its order. No method reads
    the source's values. If the source is a name, they describe what a dataset last opened through
    these windows, and before that what the current client finds under the name.
    """

    def __init__(self, source: Any, rule: WindowRule) -> None:
        self.source, self._rule = source, rule

    @property
    def grid(self) -> tuple[int, ...]:
        """How many windows there are along each axis. The number of rows is their product."""
        return tuple(slide.steps for slide in self._slides)

    def origins(self, rows: Any) -> np.ndarray:
        """Return the position in the source of each window's first element.

        Parameters
        ----------
        rows : int, slice, mask, or array or tensor of int

        Returns
        -------
        numpy.ndarray
            Integers of shape ``(len(rows), len(grid))``, or ``(len(grid),)`` for one row.
        """
        steps = zip(self._slides, self._steps(rows), strict=True)
        return np.stack([slide.origins(own) for slide, own in steps], axis=-1)

    def rows_at(self, origins: Any) -> np.ndarray:
        """Return the rows of the windows that begin at ``origins``. This undoes `origins`.

        Parameters
        ----------
        origins : array-like of int
            Positions in the source, with one value for each axis of `grid` along the last axis.

        Raises
        ------
        ValueError
            If no window begins at one of them.
        """
        origins = np.asarray(origins)
        if origins.size and origins.dtype.kind not in "iu":
            raise TypeError(
                f"Origins are positions, not coordinates, but these are {origins.dtype}. Pass "
                "integers."
            )
        if origins.shape[-1:] != (len(self.grid),):
            raise ValueError(
                f"An origin has one position for each of the {len(self.grid)} axes in size, but "
                f"origins has shape {origins.shape}. Put the positions along its last axis."
            )
        steps = []
        for axis, slide in enumerate(self._slides):
            positions = origins[..., axis].astype(np.int64)
            steps.append(np.minimum(slide.steps_before(positions), slide.steps - 1))
            if (missed := slide.origins(steps[-1]) != positions).any():
                raise ValueError(
                    f"No window begins at {positions[missed].flat[0]} along "
                    f"{self._rule.axis_name(axis)}, where origins run from {slide.start} to "
                    f"{slide.origins(slide.steps - 1)} with stride={slide.stride}. Pass one of "
                    "those, or use stride=1."
                )
        return np.asarray(np.ravel_multi_index(steps, self.grid))

    def coords(self, rows: Any) -> dict[Hashable, np.ndarray]:
        """Return the coordinates of some windows of an xarray source.

        They are cut in this process. Coordinates that are lazy are loaded once, by the first call.

        Parameters
        ----------
        rows : int, slice, mask, or array or tensor of int

        Returns
        -------
        dict of numpy.ndarray
            Each coordinate as ``isel`` would cut it, with a first axis for the rows unless ``rows``
            is an int. Times are ``datetime64``, or ``cftime`` objects for other calendars.
        """
        if not labelled.is_xarray(data := self._labelled):
            raise TypeError(
                f"Only xarray has coordinates, but the source is a {type(data).__name__}. "
                "Use origins for positions."
            )
        steps = self._steps(rows)
        moves = dict(zip(self._by_name, zip(self._slides, steps, strict=True), strict=True))
        found = {}
        for name, coord in self._coords.variables.items():
            picks = []
            for axis, (dim, length) in enumerate(coord.sizes.items()):
                slide, own = moves.get(dim) or (Slide.whole(length), np.zeros_like(steps[0]))
                others = [other - coord.ndim for other in range(coord.ndim) if other != axis]
                picks.append(np.expand_dims(slide.positions(own), tuple(others)))
            values = coord.values
            found[name] = values[tuple(picks)] if picks else np.full(np.shape(steps[0]), values)
        return found

    def stitch(
        self, values: Any, *, blend: str = "mean", dims: Sequence[Hashable] | None = None
    ) -> Any:
        """Put a value for each window back on the source's grid, lazily.

        The result is an ordinary Dask graph, so it may be larger than memory. Its chunks are
        regular, as ``to_zarr`` needs, and follow Dask's setting ``array.chunk-size``.

        Parameters
        ----------
        values : array, tensor or Dask array
            One value for each row, in order, such as a `Writer`'s result. Its trailing axes are a
            window's. Any before those, such as classes, come first in the result.
        blend : {"mean", "hann"}, default "mean"
            How overlapping windows are averaged. ``"hann"`` gives more weight to their centres,
            which hides the seams. A window that is wholly NaN was skipped, and has no weight. Any
            other NaN stays NaN.
        dims : sequence of str, optional
            For xarray, the names of a value's axes, in any order. They include the dimensions in
            ``size``, and may leave out or add others. By default they are the source's, and for a
            ``Dataset`` those of the variable whose windows have this shape.

        Returns
        -------
        dask.array.Array or xarray.DataArray
            Floating-point values, with NaN where no window lies. For xarray it has the source's
            coordinates.
        """
        one_of("blend", blend, stitch.BLENDS)
        values = stitch.as_values(values, math.prod(self.grid))
        if labelled.is_xarray(data := self._labelled):
            return stitch.by_name(values, data, self._coords, self._by_name, dims, blend)
        if dims is not None:
            raise TypeError(
                f"Only xarray has dimension names, but dims is {dims!r} and the source is a "
                f"{type(data).__name__}. Leave dims out."
            )
        return stitch.by_position(values, _shape_of(data), self._slides, blend)

    def __repr__(self) -> str:
        rule = self._rule
        size = dict(zip(rule.dims, rule.size, strict=True)) if rule.dims else rule.size
        source = self.source
        what = repr(redacted(source)) if isinstance(source, str) else type(source).__name__
        return f"<Windows of {what}: size={size}, stride={rule.stride}, edge={rule.edge!r}>"

    def _describe(self, published: Any) -> None:
        """From now on, describe this value of the name, which a dataset has opened."""
        self.__dict__ = {"source": self.source, "_rule": self._rule, "_data": published}

    def _steps(self, rows: Any) -> tuple[Any, ...]:
        """Return each row's place in the grid, as an array for each axis."""
        indices = _indexing.as_array(_indexing.as_indices(rows, math.prod(self.grid)))
        return np.unravel_index(indices[0] if _indexing.is_single(rows) else indices, self.grid)

    @functools.cached_property
    def _data(self) -> Any:
        """The source, or what is published under its name."""
        if not isinstance(name := self.source, str):
            return self.source
        return names.look_up(connect.require_client(None, f"Finding the windows of {name!r}"), name)

    @functools.cached_property
    def _labelled(self) -> Any:
        return labelled.restored(self._data) if isinstance(self.source, str) else self._data

    @functools.cached_property
    def _coords(self) -> Any:
        return labelled.loaded_coords(self._labelled)

    @functools.cached_property
    def _by_name(self) -> dict[Hashable, Slide]:
        return self._rule.slides_by_name(self._labelled, _SOURCE)

    @functools.cached_property
    def _slides(self) -> list[Slide]:
        if self._rule.dims or labelled.is_dataset(self._data):
            return list(self._by_name.values())
        return self._rule.slides(_shape_of(self._data), _SOURCE)


def _shape_of(data: Any) -> tuple[int, ...]:
    """Return the lengths of the axes along which windows of ``data`` can be stitched."""
    if isinstance(data, Windows):
        if data._rule.dims:
            return (math.prod(data.grid),)
        whole = _shape_of(data._data)[len(data.grid) :]
        return math.prod(data.grid), *(slide.size for slide in data._slides), *whole
    if not (hasattr(data, "dtype") and hasattr(data, "shape")):
        data = inputs.as_data(data, _SOURCE)
    if inputs.is_pandas(data) or inputs.is_dask_frame(data):
        return (len(data),)
    if math.isnan(math.prod(data.shape)):
        raise ValueError(
            "Where windows lie depends on the source's shape, but it has chunks of unknown size. "
            "Call compute_chunk_sizes() on it."
        )
    return tuple(data.shape)
