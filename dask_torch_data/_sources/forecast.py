"""Windows whose elements are chosen by their distance in time, and that never lack one."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import functools
import numbers
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any

import dask
import numpy as np

from dask_torch_data._cluster import bounded, client
from dask_torch_data._compat import graph as graph_compat
from dask_torch_data._graph.recipe import Recipe, refuse_if_not_repeatable, shuffles_of
from dask_torch_data._shipped.chunks.slide import Runs, Slide
from dask_torch_data._sources import inputs as data_inputs
from dask_torch_data._sources import labelled, stitch, windowed
from dask_torch_data._sources.source import Nested, Source
from dask_torch_data._sources.stitch import STEP, VALID
from dask_torch_data._sources.table import Table, refuse_if_changed
from dask_torch_data._sources.timeline import Calendar, Offset, Timed, Timeline
from dask_torch_data._sources.window_rule import WindowRule
from dask_torch_data._sources.windows import SOURCE, Windows
from dask_torch_data._templates import brief

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


def forecast(
    source: Timed | str,
    inputs: Iterable[int | str | datetime.timedelta | np.timedelta64],
    targets: Iterable[int | str | datetime.timedelta | np.timedelta64],
    *,
    along: Hashable = "time",
    by: str | Iterable[Hashable] | None = None,
    variables: Iterable[Hashable] | None = None,
    size: Mapping[Any, int | None] | None = None,
    stride: int | Mapping[Any, int] = 1,
    edge: str = "drop",
    fill: object = None,
) -> Forecast:
    """Return a source whose rows are ``{"inputs": ..., "targets": ...}`` at offsets from a time.

    There is a row for each time of the source at which every offset exists in the same series.
    Only those steps are sent. A value that is NaN exists, so drop such times first.

    Parameters
    ----------
    source
        An xarray object, a pandas or Dask table, or the name of one. Its times must ascend. The
        rows of each series of a table must be together.
    inputs, targets : list
        Offsets from a row's time, in the order wanted: durations, such as ``"-6h"``, or integers.
        Those count steps of the source's calendar, which may also be months or business days.
    along : str, default "time"
        The dimension, column or index that has the times. They may also be integers.
    by : str or list, optional
        The columns that tell a table's series apart.
    variables : list, optional
        The variables or columns of the targets. By default, all that lie along time. The inputs
        always have all, static fields too.
    size : dict, optional
        For xarray, the size of a patch along other dimensions, as for `windows`.
    stride : int or dict, default 1
        The distance from one row to the next. An int is that along the dimensions of ``size``, or
        without ``size`` that in time. A dict may name both.
    edge, fill
        As for `windows`, along the dimensions of ``size``.

    Returns
    -------
    Forecast
        A source for `DaskDataset`, with the methods of `windows`.

    Examples
    --------
    >>> f = forecast(era5, ["-6h", "0h"], ["6h", "1D", "5D"], size={"lat": 64, "lon": 64})
    >>> DaskDataset(f)[0]["targets"]["temperature"].shape
    (3, 64, 64)
    >>> f = forecast(sales, range(-27, 1), range(1, 8), along="day", by="shop")
    """
    if not isinstance(size, Mapping | None) or along in (size or ()):
        raise TypeError(
            f"size must name dimensions other than {along!r}, but it is {size!r}. Pass a dict such "
            "as {'lat': 64, 'lon': 64}, and choose the times with inputs and targets."
        )
    if size and not isinstance(stride, Mapping):
        stride = dict.fromkeys(size, stride)
    rule = WindowRule.of(None, {along: 1, **(size or {})}, stride, 1, 0, None, edge, fill, "ignore")
    wanted = _Wanted(
        _offsets("inputs", inputs),
        _offsets("targets", targets),
        along,
        _labels(by),
        _labels(variables),
    )
    made = Forecast(source, rule, wanted)
    if not (isinstance(source, str) or data_inputs.is_dask_frame(source)):
        made._found  # noqa: B018
    return made


@dataclasses.dataclass(frozen=True)
class _Wanted:
    inputs: list[Offset]
    targets: list[Offset]
    along: Hashable
    by: list[Hashable]
    variables: list[Hashable]


@dataclasses.dataclass(frozen=True)
class _Found:
    """What a forecast is over one value of its source."""

    data: Timed
    timeline: Timeline
    rule: WindowRule
    inputs: Runs
    targets: Runs
    leads: np.ndarray  # the targets' offsets, as labels
    variables: list[Hashable]


class Forecast(Windows):
    """What `forecast` returns. It has the methods of `windows`, with these differences.

    The first axis of `grid` counts the times that have a row. A row's origin along it is the
    position of its own time, which is that of offset 0. `mean` is over inputs and targets together.
    """

    def __init__(self, source: Timed | str, rule: WindowRule, wanted: _Wanted) -> None:
        self.source, self._plain_rule, self._wanted = source, rule, wanted

    def coords(self, rows: ArrayLike | slice) -> dict[Hashable, np.ndarray]:
        """Return the labels of some rows.

        ``"step"`` has the offsets of the targets, and ``"valid_time"`` their times. For xarray,
        the rest is as for `windows`, but what lies along time has only the row's own value. For a
        table, the rest is its series and its own time, which Dask fetches at each call.
        """
        found, along = self._found, self._wanted.along
        steps, *others = self._steps(rows)
        leads: dict[Hashable, np.ndarray] = {STEP: np.tile(found.leads, (*np.shape(steps), 1))}
        if not labelled.is_xarray(self._labelled):
            places = np.insert(found.targets.positions(steps), 0, found.targets.origins(steps), -1)
            with self._computing():
                table = found.timeline.at(places.ravel())
            keys = {name: np.asarray(table[name]).reshape(places.shape) for name in table}
            own = {name: one[..., 0] for name, one in keys.items()}
            return {**own, **leads, VALID: keys[along][..., 1:]}
        self._refuse_a_dimension_of_steps()
        slides = {**self._by_name, along: Slide.singles(found.timeline.length)}
        coords = self._cut_coords(slides, [found.targets.origins(steps), *others])
        for name, coord in self._coords.variables.items():
            if along in coord.dims:
                coords[name] = coords[name].squeeze(coord.dims.index(along) - coord.ndim)
        if along in coords:
            coords[self._issue_time] = coords.pop(along)
            coords[VALID] = self._coord_values[along][found.targets.positions(steps)]
        return coords | leads

    def stitch(
        self, values: stitch.Values, *, blend: str = "mean", dims: Sequence[Hashable] | None = None
    ) -> Any:
        """Give predictions their labels, lazily, and keep their lead times apart.

        Parameters
        ----------
        values : array, tensor, Dask array, or a dict of those
            One value for each row, in order, shaped like its targets.
        blend, dims
            As for `windows`. In ``dims``, the axis of the targets' offsets is ``"step"``.

        Returns
        -------
        xarray.DataArray, xarray.Dataset or dask.dataframe.DataFrame
            For xarray, the dimension of time has the rows' own times, and is followed by ``step``.
            The coordinate ``valid_time`` is the time that is predicted. A table has a row for each
            value, with the columns ``by``, ``along``, ``step`` and ``valid_time``.
        """
        self._check_stitching(blend, dims)
        found, along, data = self._found, self._wanted.along, self._labelled
        if not labelled.is_xarray(data):
            names = [name for name in found.variables if name not in (*self._wanted.by, along)]
            name = names[0] if len(names) == 1 and names != [None] else "value"
            by_name = values if isinstance(values, Mapping) else {name: values}
            return stitch.as_table(by_name, found.timeline, found.targets, found.leads)
        self._refuse_a_dimension_of_steps()
        steps, coords = np.arange(found.targets.steps), self._coords
        labels = coords.isel({along: found.targets.origins(steps)}, missing_dims="ignore")
        labels = labels.drop_vars({STEP, VALID, self._issue_time} - {along}, errors="ignore")
        if along in coords.coords:
            valid = self._coord_values[along][found.targets.positions(steps)]
            labels = labels.rename({along: self._issue_time})
            labels = labels.assign_coords({VALID: ((self._issue_time, STEP), valid)})
        slides = {**self._by_name, along: Slide.singles(len(steps))}
        grid = stitch.Grid(
            data[found.variables] if labelled.is_dataset(data) else data,
            labels.assign_coords({STEP: found.leads}),
            slides,
            stitch.Leads(along, self._issue_time, len(found.leads)),
        )
        return grid.stitch(values, dims, blend)

    def __repr__(self) -> str:
        wanted, grid = self._wanted, self._plain_rule
        size = dict(zip((grid.dims or ())[1:], grid.size[1:], strict=True))
        return (
            f"<Forecast of {self._title}: {len(wanted.inputs)} inputs and {len(wanted.targets)} "
            f"targets along {wanted.along!r}{f', size={size}' if size else ''}>"
        )

    def _settings(self) -> dict[str, str]:
        def text(value: Any) -> str:  # pandas would write -6h as "-1 days +18:00:00"
            is_back = hasattr(value, "total_seconds") and value.total_seconds() < 0
            return f"-{text(-value)}" if is_back else str(value).removeprefix("0 days ")

        lists = {**vars(self._wanted), "along": [self._wanted.along]}
        return {name: brief(", ".join(map(text, own)), 240) for name, own in lists.items() if own}

    def _for_opening(self, data: Timed, label: str, on_demand: bool) -> Forecast:
        opened = Forecast(self.source, self._plain_rule, self._wanted)
        if isinstance(self.source, str):
            opened._found = self._find(labelled.restored(data), label)
        elif data_inputs.is_dask_frame(data):
            if on_demand:
                refuse_if_not_repeatable(Recipe.of([data]), [label])
            opened._found = self._find(self._found.data if "_found" in vars(self) else data, label)
        else:
            opened._found = self._found
        opened._data = opened._labelled = opened._found.data
        return opened

    def _view(self, opened: Mapping[Hashable, Source], label: str) -> dict[Hashable, Source]:
        found, data = self._found, self._found.data
        found.rule.check_fill(opened)
        if not labelled.is_xarray(data) and opened[None].shape[0] != found.timeline.length:
            raise ValueError(
                f"A table must be the same each time that it is computed, but {label} had "
                f"{found.timeline.length:,} rows and then {opened[None].shape[0]:,}. Call "
                "persist() on it, or seed its random steps."
            )
        chosen = dict(opened)
        if labelled.is_dataset(data):
            chosen = {name: opened[name] for name in found.variables}
        elif isinstance(table := opened[None], Table) and self._wanted.variables:
            chosen = {None: table.select(found.variables)}
        halves = [("inputs", opened, found.inputs), ("targets", chosen, found.targets)]
        return {
            half if name is None else Nested(half, name): source
            for half, bases, runs in halves
            for name, source in windowed.cut(
                bases, data, dataclasses.replace(found.rule, runs=runs), label
            ).items()
        }

    @property
    def _rule(self) -> WindowRule:  # type: ignore[override]
        return self._found.rule

    @property
    def _issue_time(self) -> Hashable:
        return "time" if self._wanted.along == VALID else self._wanted.along

    @functools.cached_property
    def _found(self) -> _Found:
        with self._computing():
            return self._find(self._labelled, SOURCE)

    def _computing(self) -> contextlib.AbstractContextManager[object]:
        is_lazy = data_inputs.is_dask_frame(self._labelled)
        return bounded.computing(client.find_client() if is_lazy else None)

    def _refuse_a_dimension_of_steps(self) -> None:
        if STEP in self._labelled.dims:
            raise ValueError(
                f"Lead times are labelled {STEP!r}, but the source has a dimension of that name. "
                "Rename it."
            )

    def _find(self, data: Timed, label: str) -> _Found:
        wanted, rule = self._wanted, self._plain_rule
        variables = _check(data, wanted, rule, label)
        if not data_inputs.is_dask_frame(data):
            data = data.copy(deep=False)  # which a later sort in place leaves alone
        elif shuffles_of(recipe := Recipe.of([data]), recipe.keys, lambda keys: ()):
            # It cannot be read on demand, and another run might put its series in another order.
            refuse_if_changed(data, label)
            data = data.persist()
        timeline = Timeline(data, wanted.along, wanted.by)
        timeline.refuse_flaws(label)
        calendar, offsets = timeline.in_steps([*wanted.inputs, *wanted.targets], label)
        every = np.unique(offsets)
        runs = timeline.runs(calendar, every, rule.stride[0])
        if not runs.steps:
            raise _no_rows(timeline, calendar, every, label)
        inputs, targets = map(
            runs.only, np.split(every.searchsorted(offsets), [len(wanted.inputs)])
        )
        leads = np.array(wanted.targets)
        if leads.dtype == object:
            leads = (targets.offsets * calendar.step).astype(f"m8[{timeline.unit}]")
            if (leads.astype("m8[ns]").astype(leads.dtype) == leads).all():
                leads = leads.astype("m8[ns]")  # the only unit of xarray before 2025.1.2
        rule = dataclasses.replace(
            rule, runs=runs, dims=rule.dims if labelled.is_xarray(data) else None
        )
        return _Found(data, timeline, rule, inputs, targets, leads, variables)


def _labels(labels: object) -> list[Hashable]:
    return [] if labels is None else list(dict.fromkeys(_as_list(labels)))


def _as_list(given: object) -> list[object]:
    return [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)


def _offsets(name: str, given: object) -> list[Offset]:
    import pandas

    def parsed(offset: Any) -> Offset:
        offset = offset.item() if data_inputs.is_a(offset, "torch", "Tensor") else offset
        if isinstance(offset, numbers.Integral) and not isinstance(offset, bool | np.timedelta64):
            return int(offset)
        has_unit = isinstance(offset, str) and not offset.lstrip(" +-0").isdigit()
        if has_unit or isinstance(offset, datetime.timedelta | np.timedelta64):
            try:
                # To pandas, "1MS" is a month as a frequency and a millisecond as a duration.
                if (
                    "MS" not in str(offset)
                    and (found := pandas.Timedelta(offset)) is not pandas.NaT
                ):
                    return found
            except ValueError:
                pass
        raise ValueError(
            f"An offset is a duration such as '-6h' or '5D', or an int, but {name} has {offset!r}. "
            "For months, years or business days, pass ints, which count the source's steps."
        )

    if isinstance(given, numbers.Integral | Set) and not isinstance(given, np.timedelta64):
        raise TypeError(
            f"{name} lists offsets in order, but it is {given!r}. Pass a list or a range, such as "
            "range(-27, 1) for the last 28 steps, or [1] for the next."
        )
    if not (offsets := list(map(parsed, _as_list(given)))):
        raise ValueError(f"{name} needs an offset, but it is {given!r}. Pass one such as [0].")
    return offsets


def _check(data: Timed, wanted: _Wanted, rule: WindowRule, label: str) -> list[Hashable]:
    """Refuse names that the source lacks. Return the variables of the targets."""
    named = {"variables": wanted.variables}
    if labelled.is_xarray(data):
        if wanted.by:
            raise TypeError(
                f"by tells a table's series apart, but {label} is xarray. For a row for each "
                f"series, pass size={dict.fromkeys(wanted.by, 1)}."
            )
        known = {"along": list(data.dims), "variables": []}
        named["along"] = [wanted.along]
        if labelled.is_dataset(data):
            known["variables"] = [
                name for name in data if wanted.along in data.variables[name].dims
            ]
        elif data.name is not None:
            known["variables"] = [data.name]
    elif data_inputs.is_pandas(data) or data_inputs.is_dask_frame(data):
        if len(rule.size) > 1:
            raise TypeError(f"size cuts patches of xarray, but {label} is a table. Leave it out.")
        like = graph_compat.meta_of(data) if dask.is_dask_collection(data) else data
        columns = list(like.columns) if like.ndim == 2 else [like.name]
        keys = [*(columns if like.ndim == 2 else ()), *like.index.names]
        known = {"along": keys, "variables": columns}
        known["by"] = [key for key in keys if key not in (wanted.along, None)]
        named |= {"along": [wanted.along], "by": wanted.by}
    else:
        raise TypeError(
            f"forecast takes xarray or a table, but {label} is a {type(data).__name__}. Name its "
            "axes with xarray.DataArray(array, dims=['time', ...])."
        )
    for argument in sorted(named):
        if unknown := [one for one in named[argument] if one not in known[argument]]:
            raise ValueError(
                f"{argument} must be among {known[argument]!r:.300} for {label}, but it has "
                f"{unknown[0]!r}. Pass one of those"
                f"{', or name the index with rename_axis' * (None in known[argument])}."
            )
    if labelled.is_xarray(data):
        rule.check_dims(data, label)
        _refuse_other_times(data, wanted.along, label)
    return wanted.variables or known["variables"]


def _refuse_other_times(data: Timed, along: Hashable, label: str) -> None:
    """A dimension with no coordinate goes by position, which would hide the gaps in another."""
    for name, coord in data.coords.items():
        if along not in data.coords and coord.dims == (along,) and hasattr(coord, "dt"):
            raise ValueError(
                f"The times must be the dimension's own coordinate, but those of {along!r} of "
                f"{label} are in {name!r}. Call swap_dims({{{along!r}: {name!r}}}), and pass "
                f"along={name!r}."
            )


def _no_rows(timeline: Timeline, calendar: Calendar, offsets: np.ndarray, label: str) -> ValueError:
    why = "No series has two times. Pass more of the data."
    if "rises" in timeline.flaws:
        why = (
            f"The offsets run from {offsets[0]:,} to {offsets[-1]:,} steps of "
            f"{timeline.show_step(calendar)}, and there are {calendar.gaps:,} gaps. Pass nearer "
            "offsets or, if the step is not the one that you mean, round or resample the times."
        )
    return ValueError(
        f"A row needs a time at every offset within one series, but none of the "
        f"{timeline.length:,} times of {label} has them all. {why}"
    )
