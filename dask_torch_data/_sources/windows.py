"""Sliding windows and patches: where each lies, and how their values go back on the grid."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dask_torch_data import _indexing
from dask_torch_data._arguments import one_of
from dask_torch_data._cluster import client
from dask_torch_data._errors import redacted
from dask_torch_data._shipped.chunks.slide import Ints, Placement, Slide
from dask_torch_data._sources import inputs, labelled, stitch, windowed
from dask_torch_data._sources.source import Source
from dask_torch_data._sources.timeline import Timed
from dask_torch_data._sources.window_rule import WindowRule
from dask_torch_data._templates import render

if TYPE_CHECKING:
    import dask.array as da
    import xarray as xr
    from numpy.typing import ArrayLike

SOURCE = "the source"


def windows(
    source: object,
    size: int | tuple[int | None, ...] | Mapping[Any, int | None],
    *,
    stride: int | tuple[int, ...] | Mapping[Any, int] = 1,
    dilation: int | tuple[int, ...] | Mapping[Any, int] = 1,
    start: int | Mapping[Any, int] = 0,
    stop: int | Mapping[Any, int] | None = None,
    edge: str = "drop",
    fill: object = None,
    gaps: str = "refuse",
) -> Windows:
    """Return a source whose row ``k`` is the k-th window of ``source[start:stop]``.

    Nothing is copied on the cluster, and only a window's own elements travel. For inputs and
    targets in time, use `forecast`.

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
    edge : {"drop", "shift", "pad"}, default "drop"
        What to do where the last whole window stops short of the end. ``"shift"`` adds one that
        ends exactly there. ``"pad"`` adds one that runs past it, even if the source is smaller than
        a window.
    fill : value or dict, optional
        What padding holds, or a dict of that by variable or column. By default it is the type's
        missing value, such as NaN, and for integers 0.
    gaps : {"refuse", "ignore"}, default "refuse"
        What to do if windows span a gap in a coordinate or an index of times, or if there is one
        between a given ``start`` and ``stop``. Months and business days have no gaps.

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
    rule = WindowRule.of(source, size, stride, dilation, start, stop, edge, fill, gaps)
    if labelled.is_xarray(source) or inputs.is_pandas(source):
        rule.refuse_gaps(source, SOURCE)
    return Windows(source, rule)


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

    def origins(self, rows: ArrayLike | slice) -> np.ndarray:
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

    def rows_at(self, origins: ArrayLike) -> np.ndarray:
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
                    f"{self._rule.axis_name(axis)}, where origins run from {slide.origins(0)} to "
                    f"{slide.origins(slide.steps - 1)} with stride={slide.stride}"
                    f"{' between gaps' if self._rule.runs and not axis else ''}. Pass one of "
                    "those, or use stride=1."
                )
        return np.asarray(np.ravel_multi_index(steps, self.grid))

    def coords(self, rows: ArrayLike | slice) -> dict[Hashable, np.ndarray]:
        """Return the coordinates of some windows of an xarray source.

        They are cut in this process. Coordinates that are lazy are loaded once, by the first call.

        Parameters
        ----------
        rows : int, slice, mask, or array or tensor of int

        Returns
        -------
        dict of numpy.ndarray
            Each coordinate as ``isel`` would cut it, with a first axis for the rows unless ``rows``
            is an int. Times are ``datetime64``, or ``cftime`` objects for other calendars, or
            ``Timestamp`` objects if they have a zone. Padding is NaN or NaT.
        """
        return self._cut_coords(self._by_name, self._steps(rows))

    def mean(self, values: ArrayLike | xr.DataArray) -> da.Array:
        """Return the mean of a mask or a field over each window, lazily, reading it once.

        Parameters
        ----------
        values : array, Series or xarray.DataArray
            Values on the source's grid. xarray's dimensions go by name, and may be fewer. Any other
            array begins with the axes of `grid`, with length 1 for one that it lacks. A NaN makes
            its windows NaN. Padding is False in a boolean mask, and otherwise is not counted.

        Returns
        -------
        dask.array.Array
            One float for each row, for ``subset`` or ``weights``.

        Examples
        --------
        >>> labelled = dataset.subset(tiles.mean(mask > 0) >= 0.3)
        """
        slides = self._slides
        if not labelled.is_xarray(data := self._labelled):
            return stitch.means(values, self._lengths[: len(slides)], slides)
        dims = list(self._by_name)
        if inputs.is_a(values, "xarray", "DataArray"):
            values = labelled.along(values, data, dims)
        return stitch.means(values, [data.sizes[dim] for dim in dims], slides)

    def stitch(
        self, values: stitch.Values, *, blend: str = "mean", dims: Sequence[Hashable] | None = None
    ) -> Any:
        """Put a value for each window back on the source's grid, lazily.

        The result is an ordinary Dask graph, so it may be larger than memory. Its chunks are
        regular, as ``to_zarr`` needs, and follow Dask's setting ``array.chunk-size``.

        Parameters
        ----------
        values : array, tensor, Dask array, or a dict of those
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
        dask.array.Array, xarray.DataArray, or for a dict a dict or an xarray.Dataset
            Floating-point values, with NaN where no window lies. For xarray they have the source's
            coordinates, and the name and attributes of their variable.
        """
        self._check_stitching(blend, dims)
        if labelled.is_xarray(data := self._labelled):
            return stitch.Grid(data, self._coords, self._by_name).stitch(values, dims, blend)
        if isinstance(values, Mapping):
            return {name: self.stitch(one, blend=blend) for name, one in values.items()}
        return stitch.by_position(values, self._lengths, self._slides, blend)

    def __repr__(self) -> str:
        rule = self._rule
        size = dict(zip(rule.dims, rule.size, strict=True)) if rule.dims else rule.size
        return f"<Windows of {self._title}: size={size}, stride={rule.stride}, edge={rule.edge!r}>"

    def _repr_html_(self) -> str:
        data: object = self
        while isinstance(data, Windows):
            data = vars(data).get("_data", data.source)
        summary, table = f"of {self._title}", []
        with contextlib.suppress(TypeError, ValueError):  # as for chunks of unknown size
            if not (isinstance(data, str) or inputs.is_dask_frame(data)):  # which take the cluster
                axes = self._rule.dims or labelled.dims_of(self._data) or range(len(self.grid))
                table = [("axis", "windows"), *zip(axes, self.grid, strict=False)]
                summary += f", {math.prod(self.grid):,} rows"
        notes = [] if table else ["The grid is not known until the source has been looked at."]
        return render("card", self, summary, facts=self._settings(), table=table, notes=notes)

    def _settings(self) -> dict[str, str]:
        rule = self._rule
        lengths = {"size": rule.size, "stride": rule.stride, "dilation": rule.dilation}
        facts = {
            name: " \N{MULTIPLICATION SIGN} ".join(map(str, own)) for name, own in lengths.items()
        }
        return {**facts, "edge": rule.edge}

    @property
    def _title(self) -> str:
        source = self.source
        return repr(redacted(source)) if isinstance(source, str) else type(source).__name__

    def _for_opening(self, data: object, label: str, on_demand: bool) -> Windows:
        """Return these windows over ``data``, which is the source or the value of its name."""
        opened, is_name = self, isinstance(self.source, str)
        if is_name:
            opened = Windows(self.source, self._rule)
            opened._data = labelled.restored(data) if self._rule.dims else data
        self._rule.check_dims(opened._data, label)
        if is_name or inputs.is_dask_frame(data):  # any other was checked at once
            self._rule.refuse_gaps(opened._data, label)
        return opened

    def _view(self, opened: Mapping[Hashable, Source], label: str) -> dict[Hashable, Source]:
        """Return the windows of each variable, given its source."""
        self._rule.check_fill(opened)
        return windowed.cut(opened, self._data, self._rule, label)

    def _describe(self, opened: Windows) -> None:
        """From now on, describe what a dataset has opened."""
        self.__dict__ = dict(vars(opened))

    def _check_stitching(self, blend: str, dims: Sequence[Hashable] | None) -> None:
        one_of("blend", blend, stitch.BLENDS)
        if dims is not None and not labelled.is_xarray(self._labelled):
            raise TypeError(
                f"Only xarray has dimension names, but dims is {dims!r} and the source is a "
                f"{type(self._labelled).__name__}. Leave dims out."
            )

    def _cut_coords(
        self, slides: Mapping[Hashable, Placement], steps: Sequence[Ints]
    ) -> dict[Hashable, np.ndarray]:
        moves = dict(zip(slides, zip(slides.values(), steps, strict=True), strict=True))
        found = {}
        for name, coord in self._coords.variables.items():
            picks, is_padding = [], np.zeros((), bool)
            for axis, (dim, length) in enumerate(coord.sizes.items()):
                slide, own = moves.get(dim) or (Slide.whole(length), np.zeros_like(steps[0]))
                others = [other - coord.ndim for other in range(coord.ndim) if other != axis]
                picks.append(np.expand_dims(slide.positions(own), tuple(others)))
                if isinstance(slide, Slide) and slide.padding:
                    is_padding = is_padding | (picks[-1] >= slide.end)
                    picks[-1] = np.minimum(picks[-1], slide.end - 1)
            values = self._coord_values[name]
            found[name] = values[tuple(picks)] if picks else np.full(np.shape(steps[0]), values)
            if is_padding.ndim:
                has_nan = values.dtype.kind in "fcmM"
                missing = np.array(np.nan if values.dtype.kind in "iu" else None)
                missing = missing.astype(values.dtype) if has_nan else missing
                found[name] = np.where(is_padding, missing, found[name])
        return found

    def _steps(self, rows: ArrayLike | slice) -> Sequence[Ints]:
        """Return each row's place in the grid, as an array for each axis."""
        indices = _indexing.as_array(_indexing.as_indices(rows, math.prod(self.grid)))
        return np.unravel_index(indices[0] if _indexing.is_single(rows) else indices, self.grid)

    @functools.cached_property
    def _data(self) -> object:
        """The source, or what is published under its name."""
        if not isinstance(name := self.source, str):
            return self.source
        return client.look_up(client.require_client(None, f"Finding the windows of {name!r}"), name)

    @functools.cached_property
    def _labelled(self) -> Timed:
        """The same, with the labels that a published ``DataArray`` had."""
        return labelled.restored(self._data) if isinstance(self.source, str) else self._data

    @functools.cached_property
    def _coords(self) -> xr.Dataset:
        return labelled.loaded_coords(self._labelled)

    @functools.cached_property
    def _coord_values(self) -> dict[Hashable, np.ndarray]:
        return {name: labelled.values_of(one) for name, one in self._coords.variables.items()}

    @functools.cached_property
    def _by_name(self) -> dict[Hashable, Placement]:
        if not labelled.is_xarray(data := self._labelled) and not self._rule.dims:
            raise TypeError(
                f"Only xarray has coordinates, but the source is a {type(data).__name__}. "
                "Use origins for positions."
            )
        return self._rule.slides_by_name(self._labelled, SOURCE)

    @functools.cached_property
    def _slides(self) -> list[Placement]:
        if self._rule.dims or labelled.is_dataset(self._data):
            return list(self._by_name.values())
        return self._rule.slides(self._lengths, SOURCE)

    @functools.cached_property
    def _lengths(self) -> tuple[int, ...]:
        return _shape_of(self._data)


def _shape_of(data: Any) -> tuple[int, ...]:
    """Return the lengths of the axes along which windows of ``data`` can be stitched."""
    if isinstance(data, Windows):
        if data._rule.dims:
            return (math.prod(data.grid),)
        whole = _shape_of(data._data)[len(data.grid) :]
        return math.prod(data.grid), *(slide.size for slide in data._slides), *whole
    if not (hasattr(data, "dtype") and hasattr(data, "shape")):
        data = inputs.as_data(data, SOURCE)
    if inputs.is_pandas(data) or inputs.is_dask_frame(data):
        return (len(data),)
    if math.isnan(math.prod(data.shape)):
        raise ValueError(
            "Where windows lie depends on the source's shape, but it has chunks of unknown size. "
            "Call compute_chunk_sizes() on it."
        )
    return tuple(data.shape)
