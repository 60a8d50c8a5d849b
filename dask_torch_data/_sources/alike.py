"""Refuses sources whose labels, dimensions, lineage or grids show that their rows do not pair.

Labels that merely differ are accepted, since shifted times and other resolutions are ordinary
pairs.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import dask.array as da
import numpy as np
import toolz

from dask_torch_data._cluster import bounded
from dask_torch_data._cluster.client import current_client
from dask_torch_data._compat.graph import needs_tuning
from dask_torch_data._graph.recipe import Lineage, Recipe, shuffles_of, starts_of
from dask_torch_data._shipped.chunks import meta
from dask_torch_data._shipped.chunks.slide import Placement
from dask_torch_data._shipped.compat.tasks import mixes_rows, shuffles_behind
from dask_torch_data._sources import labelled
from dask_torch_data._sources.inputs import is_dask_frame
from dask_torch_data._sources.labelled import Labelled
from dask_torch_data._sources.opener import Input
from dask_torch_data._sources.row_reader import RowReader
from dask_torch_data._sources.source import Source
from dask_torch_data._sources.table import Table
from dask_torch_data._sources.windows import Windows
from dask_torch_data._stores.base import OnDemandBackend

_BY_POSITION = (
    "To pair them by position, pass the bare values of one of them: .data for xarray, .to_numpy() "
    "for pandas, or .to_dask_array() for a Dask frame."
)
_AS_IT_IS = "To pair them as they are, pass the .data of one of them."
_GAP = 1.5  # a step that is this many times the shortest has left something out


@dataclasses.dataclass
class Labels:
    """The labels along one axis of a source.

    Attributes
    ----------
    source : str
        What to call the source in an error.
    name
        The name of the coordinate or the index.
    load : callable
        Returns them in the form of `as_labels`, or ``None`` if that would load the data.
    slide : Placement or None
        How windows move along them.
    summary : Summary or None
        For a table, sums of their hashes, which can be compared without loading them.
    """

    source: str
    name: Hashable
    load: Callable[[], np.ndarray | None]
    slide: Placement | None = None
    summary: meta.Summary | None = None

    @classmethod
    def of_table(cls, table: Source, name: Hashable, slide: Placement | None) -> Labels | None:
        """Return the index of a table, unless its chunks have not been seen."""
        summaries = [table.backend.row_labels[chunk] for chunk in table.chunks]
        if None in summaries:
            return None

        def load() -> np.ndarray | None:
            if isinstance(table.backend, OnDemandBackend):
                return None
            filled = [chunk for chunk, own in zip(table.chunks, summaries, strict=True) if own[0]]
            parts = [meta.as_labels(table.backend.index_of(chunk)) for chunk in filled]
            return np.concatenate(parts) if len(set(map(_kind, parts))) == 1 else None

        return cls(table.label, name, load, slide, meta.joined(summaries))

    @functools.cached_property
    def values(self) -> np.ndarray | None:
        return self.load()

    def of_rows(self, values: np.ndarray) -> np.ndarray:
        """Return each row's value, which for a window is that of its first element."""
        return values[self.slide.origins(np.arange(self.slide.steps))] if self.slide else values


def check_tables(tables: Sequence[Labels], others: Sequence[Labels]) -> None:
    """Compare the indexes of tables with each other, and with the rows of xarray sources."""
    for one, other in (*itertools.combinations(tables, 2), *itertools.product(tables, others)):
        own, theirs = one.summary, other.summary
        if own and theirs:  # which usually saves fetching the labels
            counters = sum(ends is not None and ends[0] == 0 for ends in (own[3], theirs[3]))
            same_labels = own[:2] == theirs[:2]
            if own == theirs or counters == 2 or (counters and not same_labels):
                continue
            if same_labels and (one.values is None or other.values is None):
                raise _in_another_order(one, other)
        _compare(one, other)


def check_shuffles(
    lazy: Sequence[Input], tables: Mapping[Input, Labels | None], lineage: Lineage
) -> None:
    """Refuse a shuffled source beside a Dask frame that may be the same rows before the shuffle.

    Its labels need not show that, since a merge or ``set_index`` replaces them.
    """

    @functools.cache
    def recipe(one: Input) -> Recipe:
        return Recipe.of([one.data], one.on_demand)

    @functools.cache
    def is_shuffled(one: Input) -> bool:
        return any(map(mixes_rows, shuffles_of(recipe(one), recipe(one).ends, lineage)))

    def may_mispair(one: Input, frame: Input) -> bool:
        labels = tables.get(one)
        has_its_index = _have_one_index(labels, tables[frame])
        if labels and has_its_index and labels.name is None:
            return False
        if not is_shuffled(one) or is_shuffled(frame):
            return False
        if labels and has_its_index:  # but equal labels may be in any order after `set_index`
            return _will_be_shuffled(one.data) and _repeats(labels.values)
        shows_its_origin = one in tables and not (recipe(one).inputs or recipe(frame).inputs)
        return not shows_its_origin or bool(starts_of(one.data) & starts_of(frame.data))

    for frame, one in itertools.product([one for one in lazy if one in tables], lazy):
        if one is not frame and may_mispair(one, frame):
            raise ValueError(
                f"Sources pair by position, but {one.label} comes from a shuffle, merge or sort, "
                f"and {frame.label} does not. Take both from the frame that comes out of that step "
                "(if there are two frames, merge them on a key). If the rows are in one order all "
                f"the same, pass the .to_dask_array() of {frame.label}."
            )


def check_row_values(values: Any, name: str) -> None:
    """Refuse a Dask collection with a value for each row, if it may have them in another order."""
    if not _will_be_shuffled(values):
        return
    if is_dask_frame(values):
        with bounded.computing(current_client()):
            index = values.index.compute()
        if index.is_unique and index.is_monotonic_increasing:
            return
    raise ValueError(
        f"Rows get their values by position, but {name} would run a shuffle, merge or sort again, "
        "which can give another order. Call table = table.persist() after that step, and take "
        f"both the dataset and {name} from the result. If that step cannot change the order, pass "
        "the values' .compute()."
    )


def in_order_of(readers: Iterable[RowReader], values: Any, name: str) -> Any:
    """Return a Dask collection with a value for each row, such that it has them in that order.

    Dask joins small files that are read apart on demand, and a function that sorts or shuffles
    each partition then gives another order.
    """
    check_row_values(values, name)
    stored = (one.stored for reader in readers for one in reader.sources)
    is_apart = any(
        isinstance(one, Table) and isinstance(one.backend, OnDemandBackend) for one in stored
    )
    if not (is_apart and is_dask_frame(values)) or needs_tuning(values.expr):
        return values
    from dask_torch_data._compat.alignment import untuned  # which imports dask.dataframe

    return untuned(values)


def _will_be_shuffled(data: Any) -> bool:
    """Tell whether computing a Dask collection runs a shuffle that decides its rows' order."""
    if is_dask_frame(data):
        from dask_torch_data._compat.alignment import rows_from  # which imports dask.dataframe

        data = rows_from(data)
    elif not isinstance(data, da.Array):
        return False
    recipe = Recipe.of([data])
    return any(map(mixes_rows, shuffles_behind(recipe.ends, recipe.dependencies)))


def _repeats(labels: np.ndarray | None) -> bool:
    return labels is not None and bool((labels[1:] == labels[:-1]).any())


def check_grids(grids: Sequence[tuple[str, Sequence[int]]]) -> None:
    """Refuse windows that are equal in number, but lie on grids of different shapes."""
    for (one, own), (other, theirs) in itertools.combinations(grids, 2):
        shapes = [list(own), list(theirs)]
        if len(own) != len(theirs):  # one of them leaves out an axis that has a single window
            shapes = [[steps for steps in grid if steps > 1] for grid in shapes]
        if math.prod(own) == math.prod(theirs) and shapes[0] != shapes[1]:
            raise ValueError(
                f"Sources pair by position, so their windows must form one grid, but {one} has "
                f"{tuple(own)} windows and {other} has {tuple(theirs)}. Give their axes one order, "
                "and choose size, stride, start and stop to give as many windows along each."
            )


def check_xarray(given: Sequence[tuple[str, object, Labelled | da.Array]]) -> list[Labels]:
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

    def labels(self, dim: Hashable, name: Hashable) -> Labels:
        """Return the coordinate ``name``, which lies along ``dim``."""
        return Labels(
            self.label, name, lambda: self.coords.get(dim, {}).get(name), self.slides.get(dim)
        )

    def row_labels(self) -> list[Labels]:
        """Return the labels of the rows, if those lie along one dimension."""
        dims = list(self.grid())
        return [self.labels(dims[0], dims[0])] if len(dims) == 1 else []

    @property
    def starts_with_time(self) -> bool:
        return _are_times(self.dims[0], self.index(self.dims[0]))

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
    same_labels = _equal(one.index(first), other.index(second))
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
            _compare(one.labels(dim, name), other.labels(dim, name), decides_rows)
    first, second = one.dims[0], other.dims[0]
    if first not in other.dims and second not in one.dims:  # such as "time" and "valid_time"
        for own, theirs in zip(one.row_labels(), other.row_labels(), strict=False):
            _compare(own, theirs)


def _refuse_another_direction(
    one: _Variable, other: _Variable, dim: Hashable, decides_rows: bool
) -> None:
    own, theirs = one.index(dim), other.index(dim)
    if own is None or theirs is None or _equal(own, theirs):
        return
    if _equal(own, theirs[::-1]) or (decides_rows and _run_opposite(own, theirs)):
        ways = ["one way", "the other way"]
        if own.dtype.kind in "iufM":  # other labels are kept in a form that means nothing to users
            ways = [f"from {side[0]} to {side[-1]}" for side in (own, theirs)]
        raise ValueError(
            f"Sources pair by position, but {dim!r} runs {ways[0]} in {one.label} and {ways[1]} in "
            f"{other.label}. Call isel({{{dim!r}: slice(None, None, -1)}}) on {other.label}. "
            f"{_AS_IT_IS}"
        )


def _compare(one: Labels, other: Labels, decides_rows: bool = True) -> None:
    """Refuse the same labels in another order and, if they decide the rows, different gaps."""
    own, theirs = one.values, other.values
    if own is None or theirs is None or _kind(own) != _kind(theirs) or _equal(own, theirs):
        return
    if min(len(own), len(theirs)) < 2:
        return
    if _are_reordered(*_as_numbers(own, theirs)):
        raise _in_another_order(one, other)
    is_time = all(_are_times(side.name, side.values) for side in (one, other))
    is_key = one.name == other.name and "f" not in own.dtype.kind + theirs.dtype.kind
    if not decides_rows or not (is_time or is_key) or _in_step(own, theirs, is_time):
        return
    own, theirs = one.of_rows(own), other.of_rows(theirs)
    if len(own) == len(theirs) > 1 and not _in_step(own, theirs, is_time):
        raise ValueError(
            f"Sources pair by position, but {one.source} and {other.source} have different gaps "
            f"in their {_title(one)}, so some rows would meet the wrong partner. Keep only the "
            "labels that both have, with xarray.align(a, b) or a.align(b, join='inner', axis=0), "
            f"and shift them after that if they should differ. {_BY_POSITION}"
        )


def _are_times(name: Hashable, labels: np.ndarray | None) -> bool:
    return (labels is not None and labels.dtype.kind in "mM") or "time" in str(name).lower()


def _run_opposite(own: np.ndarray, theirs: np.ndarray) -> bool:
    """Tell whether one axis ascends and the other descends, over ranges that overlap."""
    if _kind(own) != _kind(theirs) or _kind(own) == "S" or not (len(own) and len(theirs)):
        return False
    return any(
        _ascends(up) and _ascends(down[::-1]) and max(up[0], down[-1]) < min(up[-1], down[0])
        for up, down in ((own, theirs), (theirs, own))
    )


def _have_one_index(one: Labels | None, other: Labels | None) -> bool:
    return bool(one and other and (one.name, one.summary) == (other.name, other.summary))


def _in_another_order(one: Labels, other: Labels) -> ValueError:
    call = "sort_index()" if one.summary else f"sortby({one.name!r})"
    also = ", or sortby for xarray" if one.summary and not other.summary else ""
    return ValueError(
        f"Sources pair by position, but {one.source} and {other.source} have the same "
        f"{_title(one)} in different orders. Call {call} on both{also}, or take both from one "
        f"table after it has been reordered. {_BY_POSITION}"
    )


def _title(labels: Labels) -> str:
    return "index labels" if labels.name is None else f"{labels.name!r} labels"


def _kind(labels: np.ndarray) -> str:
    return "number" if labels.dtype.kind in "iuf" else labels.dtype.kind


def _equal(own: np.ndarray | None, theirs: np.ndarray | None) -> bool:
    if own is None or theirs is None or _kind(own) != _kind(theirs):
        return False
    return own is theirs or np.array_equal(own, theirs, equal_nan=own.dtype.kind != "S")


def _as_numbers(own: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return labels of one kind as int64 in one unit, or as float64."""
    common = np.result_type(own, theirs)
    if common.kind in "iuf":
        common = np.dtype(float if common.kind == "f" else np.int64)
    view = common if common.kind == "f" else np.int64
    return own.astype(common, copy=False).view(view), theirs.astype(common, copy=False).view(view)


def _are_reordered(own: np.ndarray, theirs: np.ndarray) -> bool:
    if len(own) != len(theirs) or not _equal(ordered := np.sort(own), np.sort(theirs)):
        return False
    if _ascends(ordered):
        return True
    # Labels that repeat may count the rows of each file, or go round as the hours of a day do.
    are_counters = all(meta.counted(side) and side[0] == 0 for side in (own, theirs))
    return not (are_counters or _follows(own, theirs) or _follows(theirs, own))


def _follows(own: np.ndarray, theirs: np.ndarray) -> bool:
    """Tell whether ``theirs`` is ``own`` from a place in its first half onwards."""
    whole, later = own.tobytes(), theirs.tobytes()
    start = whole.find(later[: -(-len(theirs) // 2) * theirs.itemsize])
    return start >= 0 and later.startswith(whole[start:])


def _in_step(own: np.ndarray, theirs: np.ndarray, is_time: bool) -> bool:
    """Tell whether two axes may differ only by a shift or in resolution."""
    has_distances = _kind(own) != "S"
    if not is_time and (meta.counted(own) or meta.counted(theirs)):
        return True  # they are positions, as after reset_index
    if has_distances and (np.isnan(own).any() or np.isnan(theirs).any()):
        return True
    own, theirs = _as_numbers(own, theirs)
    if not (_ascends(np.sort(own)) and _ascends(np.sort(theirs))):
        return True  # labels that repeat do not identify rows
    _, here, there = np.intersect1d(own, theirs, assume_unique=True, return_indices=True)
    if len(here):
        shift = there[0] - here[0]
        overlap = min(len(own), len(theirs) - shift) - max(0, -shift)
        if len(here) == overlap and (there - here == shift).all():
            return True
    elif not (is_time and has_distances):
        return True
    return has_distances and _are_spaced_alike(own, theirs)


def _are_spaced_alike(own: np.ndarray, theirs: np.ndarray) -> bool:
    if len(own) == len(theirs):
        order = np.argsort(own)
        own, theirs = own[order], theirs[order]
    elif own[0] > own[-1]:
        own, theirs = own[::-1], theirs[::-1]
    if not (_ascends(own) and _ascends(theirs)):
        return False
    steps = np.diff(own), np.diff(theirs)
    if all(side.max() < _GAP * side.min() for side in steps):
        return True
    if len(own) == len(theirs):
        # A shift in time varies a little, as from the start of a month to its end.
        if np.ptp(theirs - own) < min(side.min() for side in steps) / 2:
            return True
        for first, second in (own, theirs), (theirs, own):
            if (first < second).all() and (second[:-1] <= first[1:]).all():
                return True  # each partner comes by the next row, as the next working day does
    return _interleave(own, theirs) and _interleave(theirs, own)


def _interleave(own: np.ndarray, theirs: np.ndarray) -> bool:
    """Tell whether, where two ascending axes overlap, a step along one is a step along both."""
    inside = own[(theirs[0] <= own) & (own <= theirs[-1])]
    places = np.searchsorted(theirs, inside, "left") + np.searchsorted(theirs, inside, "right")
    return bool((np.diff(places) == 2).all())


def _ascends(values: np.ndarray) -> bool:
    return bool((values[1:] > values[:-1]).all())
