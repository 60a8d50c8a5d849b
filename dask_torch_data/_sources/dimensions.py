"""Compares the dimensions and coordinates of xarray inputs, which are paired by position.

A pair that cannot be meant is refused. `_sources.alike` decides that for the labels of one axis.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Sequence

import dask.array as da
import numpy as np
import toolz

from dask_torch_data._shipped.chunks.slide import Placement
from dask_torch_data._sources import alike, labelled
from dask_torch_data._sources.labelled import Labelled
from dask_torch_data._sources.windows import Windows

_AS_IT_IS = "To pair them as they are, pass the .data of one of them."


def check_sources(given: Sequence[tuple[str, object, Labelled | da.Array]]) -> list[alike.Labels]:
    """Compare xarray sources, each given as a label, its first view and its data.

    Return the labels of their rows.
    """
    variables: list[_Variable] = []
    known: dict[int, np.ndarray] = {}
    for label, view, data in given:
        if view is None and labelled.is_dataset(data):
            check_dataset(data, known)
            for name, variable in labelled.variables(data).items():
                variables.append(_Variable(labelled.label_of(name, label), None, variable, known))
        elif data.sizes if labelled.is_dataset(data) else labelled.dims_of(data):
            variables.append(_Variable(label, view, data, known))
    # The variables of a Dataset are of few kinds, and those of one kind pair in the same way.
    if len(variables) > 2:
        variables = list(toolz.unique(variables, key=_Variable.kind))
    for one, other in itertools.permutations(variables, 2):
        if not (one.named or other.named):
            _refuse_rows_on_another_axis(one, other)
    for one, other in itertools.combinations(variables, 2):
        if one.named or other.named:
            _refuse_another_grid(one, other)
        else:
            _refuse_swapped_axes(one, other)
            _refuse_unrelated_rows(one, other)
        _compare_coordinates(one, other)
    return [labels for one in variables for labels in one.row_labels()]


def check_dataset(dataset: Labelled, known: dict[int, np.ndarray] | None = None) -> None:
    """Refuse an ``xarray.Dataset`` whose variables do not all have the same rows."""
    if not labelled.is_dataset(dataset):
        return
    if not len(dataset):
        raise ValueError("A dataset needs a source, but this Dataset has no variables. Add one.")
    known = {} if known is None else known
    variables = {
        name: _Variable(f"source {name!r}", None, data, known)
        for name, data in labelled.variables(dataset).items()
    }
    # The rows are those of a variable along time, or else of the one with the most dimensions.
    with_rows = [one for one in variables.values() if one.dims]
    main = max(with_rows, key=lambda one: (one.starts_with_time, len(one.dims)), default=None)
    for name, one in variables.items():
        if main is None or one is main:
            continue
        remedy = (
            f"Leave it out with drop_vars({name!r}), or call {main.repeat} on it to repeat it, or "
            f"read windows(dataset, {{{main.dims[0]!r}: 1}}), each of which comes with it."
        )
        if not one.dims:
            raise ValueError(
                f"Rows run along the first dimension, but {one.label} is 0-d. {remedy}"
            )
        if _are_unrelated(main, one):
            raise ValueError(
                f"{_first_dimensions(main, one)} If {name!r} is the same for every row: {remedy} "
                "If the two dimensions do correspond, give them one name."
            )


class _Variable:
    """An xarray input, and the dimensions after the first along which windows cut it.

    ``data`` may also be an array that was published as one. Where windows name dimensions, those
    stand first in ``dims``, since they decide the rows.
    """

    def __init__(
        self, label: str, view: object, data: Labelled | da.Array, known: dict[int, np.ndarray]
    ) -> None:
        self.label, self.data, self._known = label, data, known
        self.rule = view._rule if isinstance(view, Windows) else None
        self.named: tuple[Hashable, ...] = (self.rule and self.rule.dims) or ()
        if labelled.is_dataset(data):
            self.sizes = dict(data.sizes)
        else:
            self.sizes = dict(zip(labelled.dims_of(data) or (), data.shape, strict=True))
        self.dims = (*self.named, *(dim for dim in self.sizes if dim not in self.named))
        size = self.rule.size if self.rule else ()
        self.tiled = [dim for dim, length in zip(self.dims[1:], size[1:], strict=False) if length]

    @functools.cached_property
    def slides(self) -> dict[Hashable, Placement]:
        if self.rule is None:
            return {}
        slides = self.rule.slides([self.sizes[dim] for dim in self.dims], self.label)
        return dict(zip(self.dims, slides, strict=False))

    @functools.cached_property
    def coords(self) -> labelled.AxisLabels:
        return labelled.axis_labels(self.data, self._known)

    def kind(self) -> Hashable:
        """Return a value that is equal only for variables with the same axes and labels."""
        coords = [
            (dim, name, id(one)) for dim, own in self.coords.items() for name, one in own.items()
        ]
        return id(self.rule), tuple(self.sizes.items()), tuple(coords)

    def grid(self) -> dict[Hashable, int]:
        """Return the number of rows along each dimension that has several."""
        steps = {dim: slide.steps for dim, slide in self.slides.items()}
        steps = steps or {self.dims[0]: self.sizes[self.dims[0]]}
        return {dim: count for dim, count in steps.items() if count > 1}

    def index(self, dim: Hashable) -> np.ndarray | None:
        return self.coords.get(dim, {}).get(dim)

    def labels(self, dim: Hashable, name: Hashable) -> alike.Labels:
        """Return the coordinate ``name``, which lies along ``dim``."""
        return alike.Labels(
            self.label, name, lambda: self.coords.get(dim, {}).get(name), self.slides.get(dim)
        )

    def row_labels(self) -> list[alike.Labels]:
        """Return the labels of the rows, if those lie along one dimension."""
        dims = list(self.grid())
        return [self.labels(dims[0], dims[0])] if len(dims) == 1 else []

    @property
    def starts_with_time(self) -> bool:
        return alike.are_times(self.dims[0], self.index(self.dims[0]))

    @property
    def resize(self) -> str:
        """What else must be done after changing this variable's dimensions."""
        return ", and give its windows a size for the new axes" if self.tiled else ""

    @property
    def repeat(self) -> str:
        """The call that repeats another variable for each row of this one."""
        return f"expand_dims({{{self.dims[0]!r}: {self.sizes[self.dims[0]]}}})"


def _first_dimensions(one: _Variable, other: _Variable) -> str:
    return (
        f"Rows pair by position along the first dimension, but {one.label} starts with "
        f"{one.dims[0]!r} and {other.label} with {other.dims[0]!r}."
    )


def _are_unrelated(one: _Variable, other: _Variable) -> bool:
    """Tell whether nothing suggests that the first dimensions are the same under two names."""
    first, second = one.dims[0], other.dims[0]
    if first in other.dims or second in one.dims or "dim_0" in (first, second):
        return False
    same_labels = alike.equal(one.index(first), other.index(second))
    return not (same_labels or (one.starts_with_time and other.starts_with_time))


def _refuse_unrelated_rows(one: _Variable, other: _Variable) -> None:
    """Refuse first dimensions that differ in more than name: in their labels, or in being time."""
    lengths = {side.sizes[side.dims[0]] for side in (one, other)}
    if len(lengths) > 1 or not _are_unrelated(one, other):
        return  # such as one label for each window
    have_labels = all(side.index(side.dims[0]) is not None for side in (one, other))
    if have_labels or one.starts_with_time != other.starts_with_time:
        raise ValueError(
            f"{_first_dimensions(one, other)} If those do correspond, call "
            f"rename({{{other.dims[0]!r}: {one.dims[0]!r}}}) on {other.label}. {_AS_IT_IS}"
        )


def _refuse_rows_on_another_axis(one: _Variable, other: _Variable) -> None:
    own, theirs = one.dims[0], other.dims[0]
    if own == theirs or theirs not in one.dims:
        return
    # Either dimension may be meant as the rows. If just one of them is time, it is that one.
    remedies = []
    for rows, rest in (one, other), (other, one):
        if rows.starts_with_time or not rest.starts_with_time:
            dim = rows.dims[0]
            call = f"transpose({dim!r}, ...)" if dim in rest.dims else rows.repeat
            remedies.append(f"For rows along {dim!r}, call {call} on {rest.label}{rest.resize}.")
    raise ValueError(" ".join([_first_dimensions(one, other), *remedies]))


def _refuse_another_grid(one: _Variable, other: _Variable) -> None:
    """Refuse windows by name whose rows are counted along other dimensions than their partner's."""
    own, theirs = one.grid(), other.grid()
    for side, partner in (one, other), (other, one):
        if side.rule is None and side.dims[0] not in partner.dims:
            return  # one value for each window, such as a label
    pairs = zip(own, theirs, strict=False)
    crossed = any(a != b and (a in other.dims or b in one.dims) for a, b in pairs)
    if crossed or list(own.values()) != list(theirs.values()):
        raise ValueError(
            f"Sources pair by position, so their rows must form one grid, but {one.label} has "
            f"{own} and {other.label} has {theirs}. Name the same dimensions in size, in the same "
            "order, and choose size, stride, start and stop to give as many windows along each."
        )


def _refuse_swapped_axes(one: _Variable, other: _Variable) -> None:
    shared = [dim for dim in one.dims[1:] if dim in other.dims and one.sizes[dim] > 1]
    places = [other.dims.index(dim) for dim in shared]
    if places == sorted(places):
        return
    one_grid = all(one.sizes[dim] == other.sizes[dim] for dim in shared)
    if one_grid or (one.tiled and other.tiled and one.tiled != other.tiled):
        in_order = iter(shared)
        order = tuple(next(in_order) if dim in shared else dim for dim in other.dims)
        raise ValueError(
            f"Sources on one grid must have its axes in one order, but {one.label} has {one.dims} "
            f"and {other.label} has {other.dims}. Call transpose{order} on {other.label}"
            f"{other.resize}. {_AS_IT_IS}"
        )


def _compare_coordinates(one: _Variable, other: _Variable) -> None:
    for dim in (dim for dim in one.dims if dim in other.dims):
        decides_rows = dim == one.dims[0] or (dim in one.tiled and dim in other.tiled)
        _refuse_another_direction(one, other, dim, decides_rows)
        for name in one.coords.get(dim, ()):
            alike.compare(one.labels(dim, name), other.labels(dim, name), decides_rows)
    first, second = one.dims[0], other.dims[0]
    if first not in other.dims and second not in one.dims:  # such as "time" and "valid_time"
        for own, theirs in zip(one.row_labels(), other.row_labels(), strict=False):
            alike.compare(own, theirs)


def _refuse_another_direction(
    one: _Variable, other: _Variable, dim: Hashable, decides_rows: bool
) -> None:
    own, theirs = one.index(dim), other.index(dim)
    if own is None or theirs is None or alike.equal(own, theirs):
        return
    if alike.equal(own, theirs[::-1]) or (decides_rows and alike.run_opposite(own, theirs)):
        ways = ["one way", "the other way"]
        if own.dtype.kind in "iufM":  # other labels are kept in a form that means nothing to users
            ways = [f"from {side[0]} to {side[-1]}" for side in (own, theirs)]
        raise ValueError(
            f"Sources pair by position, but {dim!r} runs {ways[0]} in {one.label} and {ways[1]} in "
            f"{other.label}. Call isel({{{dim!r}: slice(None, None, -1)}}) on {other.label}. "
            f"{_AS_IT_IS}"
        )
