"""Refuses sources whose row labels, lineage or grids show that their rows do not belong together.

Labels that merely differ are accepted, since shifted times and other resolutions are ordinary
pairs. `_sources.dimensions` applies the same rules to the other axes of xarray sources.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from dask_torch_data._graph.recipe import Lineage, Recipe, shuffles_of, starts_of
from dask_torch_data._shipped.chunks import meta
from dask_torch_data._shipped.chunks.slide import Placement
from dask_torch_data._shipped.compat.tasks import mixes_rows
from dask_torch_data._sources.opener import Input
from dask_torch_data._sources.source import Source
from dask_torch_data._stores.base import OnDemandBackend

_BY_POSITION = (
    "To pair them by position, pass the bare values of one of them: .data for xarray, .to_numpy() "
    "for pandas, or .to_dask_array() for a Dask frame."
)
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
        compare(one, other)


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

    for frame, one in itertools.product([one for one in lazy if one in tables], lazy):
        if one is frame or _have_one_index(tables.get(one), tables[frame]):
            continue
        if not is_shuffled(one) or is_shuffled(frame):
            continue
        shows_its_origin = one in tables and not (recipe(one).inputs or recipe(frame).inputs)
        if not shows_its_origin or starts_of(one.data) & starts_of(frame.data):
            raise ValueError(
                f"Sources pair by position, but {one.label} comes from a shuffle, merge or sort, "
                f"and {frame.label} does not. Take both from the frame that comes out of that step "
                "(if there are two frames, merge them on a key). If the rows are in one order all "
                f"the same, pass the .to_dask_array() of {frame.label}."
            )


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


def compare(one: Labels, other: Labels, decides_rows: bool = True) -> None:
    """Refuse the same labels in another order and, if they decide the rows, different gaps."""
    own, theirs = one.values, other.values
    if own is None or theirs is None or _kind(own) != _kind(theirs) or equal(own, theirs):
        return
    if min(len(own), len(theirs)) < 2:
        return
    if _are_reordered(*_as_numbers(own, theirs)):
        raise _in_another_order(one, other)
    is_time = all(are_times(side.name, side.values) for side in (one, other))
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


def are_times(name: Hashable, labels: np.ndarray | None) -> bool:
    return (labels is not None and labels.dtype.kind in "mM") or "time" in str(name).lower()


def run_opposite(own: np.ndarray, theirs: np.ndarray) -> bool:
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


def equal(own: np.ndarray | None, theirs: np.ndarray | None) -> bool:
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
    if len(own) != len(theirs) or not equal(ordered := np.sort(own), np.sort(theirs)):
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
