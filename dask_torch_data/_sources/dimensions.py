"""Compares the dimensions and coordinates of xarray inputs, which are paired by position.

A pair that cannot be meant is an error, and a doubtful one is a warning. Coordinates that merely
differ are accepted, since shifted times and different resolutions are ordinary pairs.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

from dask_torch_data._sources import labelled
from dask_torch_data._sources.inputs import is_a
from dask_torch_data._sources.windows import Windows

_AS_IT_IS = "To pair them as they are, pass the .data of one of them."


class _Variable:
    """An xarray input, and the dimensions after the first along which windows cut it.

    Where windows name dimensions, those stand first in ``dims``, since they decide the rows.
    """

    def __init__(self, label: str, view: Any, data: Any) -> None:
        self.label, self.data = label, data
        self.rule = view._rule if isinstance(view, Windows) else None
        self.named: tuple[Any, ...] = (self.rule and self.rule.dims) or ()
        others = data.sizes if labelled.is_xarray(data) else ()
        self.dims: Any = (*self.named, *(dim for dim in others if dim not in self.named))
        size = self.rule.size if self.rule else ()
        self.tiled = [dim for dim, length in zip(self.dims[1:], size[1:], strict=False) if length]

    def grid(self) -> dict[Any, int]:
        """Return the number of rows along each dimension that has several."""
        if self.rule is None:
            steps = {self.dims[0]: self.data.shape[0]}
        else:
            slides = self.rule.slides_by_name(self.data, self.label)
            steps = {dim: slide.steps for dim, slide in slides.items()}
        return {dim: count for dim, count in steps.items() if count > 1}

    def index(self, dim: Any) -> Any:
        """Return the coordinate of ``dim`` as a pandas index, or ``None``."""
        coords = self.data.coords
        return coords[dim].to_index() if dim in coords and coords[dim].ndim == 1 else None

    @property
    def starts_with_time(self) -> bool:
        index = self.index(self.dims[0])
        times = is_a(index, "pandas", "DatetimeIndex") or is_a(index, "xarray", "CFTimeIndex")
        return times or "time" in str(self.dims[0]).lower()

    @property
    def resize(self) -> str:
        """What else must be done after changing this variable's dimensions."""
        return ", and give its windows a size for the new axes" if self.tiled else ""

    @property
    def repeat(self) -> str:
        """The call that repeats another variable for each row of this one."""
        return f"expand_dims({{{self.dims[0]!r}: {self.data.shape[0]}}})"


def check_sources(given: Sequence[tuple[str, Any, Any]]) -> None:
    """Compare the xarray inputs among sources, each given as a label, its first view and data."""
    variables = []
    for label, view, data in given:
        if view is None and labelled.is_dataset(data):
            check_dataset(data)
            variables += [_Variable(labelled.label_of(k, label), None, v) for k, v in data.items()]
        elif (one := _Variable(label, view, data)).dims:
            variables.append(one)
    for one, other in itertools.permutations(variables, 2):
        if not (one.named or other.named):
            _refuse_rows_on_another_axis(one, other)
    for one, other in itertools.combinations(variables, 2):
        by_name = one.named or other.named
        (_refuse_another_grid if by_name else _refuse_swapped_axes)(one, other)
        for dim in one.dims:
            if dim in other.dims:
                _compare_coordinates(one, other, dim)
        if not by_name and _are_unrelated(one, other) and one.data.shape[0] == other.data.shape[0]:
            warnings.warn(f"{_first_dimensions(one, other)} {_AS_IT_IS}", stacklevel=5)


def check_dataset(dataset: Any) -> None:
    """Refuse an ``xarray.Dataset`` whose variables do not all have the same rows."""
    if not is_a(dataset, "xarray", "Dataset"):
        return
    if not len(dataset):
        raise ValueError("A dataset needs a source, but this Dataset has no variables. Add one.")
    variables = {name: _Variable(f"source {name!r}", None, data) for name, data in dataset.items()}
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
    index = one.index(first)
    same_labels = index is not None and index.equals(other.index(second))
    return not (same_labels or (one.starts_with_time and other.starts_with_time))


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
    shared = [dim for dim in one.dims[1:] if dim in other.dims and one.data.sizes[dim] > 1]
    places = [other.dims.index(dim) for dim in shared]
    if places == sorted(places):
        return
    one_grid = all(one.data.sizes[dim] == other.data.sizes[dim] for dim in shared)
    if one_grid or (one.tiled and other.tiled and one.tiled != other.tiled):
        in_order = iter(shared)
        order = tuple(next(in_order) if dim in shared else dim for dim in other.dims)
        raise ValueError(
            f"Sources on one grid must have its axes in one order, but {one.label} has {one.dims} "
            f"and {other.label} has {other.dims}. Call transpose{order} on {other.label}"
            f"{other.resize}. {_AS_IT_IS}"
        )


def _compare_coordinates(one: _Variable, other: _Variable, dim: Any) -> None:
    own, theirs = one.index(dim), other.index(dim)
    if own is None or theirs is None or own.equals(theirs):
        return
    decides_the_pairs = dim == one.dims[0] or (dim in one.tiled and dim in other.tiled)
    if own.equals(theirs[::-1]) or (decides_the_pairs and _run_opposite(own, theirs)):
        raise ValueError(
            f"Sources pair by position, but {dim!r} runs from {own[0]} to {own[-1]} in {one.label} "
            f"and from {theirs[0]} to {theirs[-1]} in {other.label}. Call "
            f"isel({{{dim!r}: slice(None, None, -1)}}) on {other.label}. {_AS_IT_IS}"
        )
    alike = len(own) == len(theirs) and own.nlevels == theirs.nlevels
    if alike and own.is_unique and own.isin(theirs).all():
        warnings.warn(
            f"Sources pair by position, but {one.label} and {other.label} have the same {dim!r} "
            f"labels in different orders. Call sortby({dim!r}) on both. {_AS_IT_IS}",
            stacklevel=6,
        )


def _run_opposite(own: Any, theirs: Any) -> bool:
    """Tell whether one index ascends and the other descends, over ranges that overlap."""
    for up, down in (own, theirs), (theirs, own):
        if len(up) and len(down) and up.is_monotonic_increasing and down.is_monotonic_decreasing:
            try:
                if max(up[0], down[-1]) < min(up[-1], down[0]):
                    return True
            except TypeError:  # such as times and numbers
                pass
    return False
