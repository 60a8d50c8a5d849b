"""A dataset, however it is nested, as its innermost members with their rows laid end to end."""

from __future__ import annotations

import dataclasses
import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence, Sized
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from dask_torch_data import _indexing
from dask_torch_data._order.steps import Steps
from dask_torch_data._read.reader import DatasetReader, JoinedReader
from dask_torch_data._read.rows import (
    CommonTypes,
    FetchedRows,
    Member,
    Part,
    Rows,
    Wanted,
    has_transform,
)
from dask_torch_data._sources.packed import lengths_of

T = TypeVar("T")
Lookup = Callable[[np.ndarray], np.ndarray]
Wrapper = Subset[object] | ConcatDataset[object]

_MANY = 16  # members, from which going through them one by one takes most of the time

_plain_methods: set[object] = {
    None,
    Subset.__getitem__,
    Subset.__getitems__,
    ConcatDataset.__getitem__,
}
_converted: weakref.WeakKeyDictionary[Subset[object], tuple[list[int], np.ndarray]] = (
    weakref.WeakKeyDictionary()
)


class OtherPart(NamedTuple):
    """Like a `Part`, for a member that is no Dask dataset."""

    member: Sized
    places: np.ndarray
    indices: np.ndarray


class View:
    """Maps a dataset's indices to *flat* ones, which count through its members, and fetches them.

    Parameters
    ----------
    inside : bool
        Whether one of the dataset's own methods is reading. It then reads as its base class does,
        and looks up only the indices that it needs in a ``Subset``'s list.

    Attributes
    ----------
    members, readers : list
        The innermost Dask datasets, each once, and their readers.
    others : list
        The other innermost datasets, whose flat indices come last.
    starts : list of int
        The first flat index of each of all those, and then the end.
    length : int
        The number of rows of the Dask datasets. No flat index from there on is fetched.
    is_plain : bool
        Whether no wrapper or Dask dataset is a subclass that reads in its own way.
    """

    members: list[Member]
    others: list[Sized]
    on_demand = has_functions = takes_rng = False
    # Not `cached_property`, whose lock a forked loader worker could find taken in Python 3.11.
    _numbers: Lookup | None = None
    _common_types: CommonTypes | None = None

    def __init__(self, dataset: Any, *, inside: bool = False) -> None:
        self.dataset, self.is_plain, self._inside = dataset, True, inside
        self.flatten: Lookup
        self._wrappers: list[tuple[Wrapper, list[object]]] = []  # each with what was in it
        if inside and (reader := vars(dataset).get("_reader")):  # once for each read, so be quick
            self.members, self.readers, self.others = [dataset], [reader], []
            self.starts, self.flatten = [0, len(reader)], np.asarray
        else:
            found: dict[int, Any] = {}
            walk(dataset, lambda one: found.setdefault(id(one), one), self._note, self._note)
            readers = {key: reader for key, one in found.items() if (reader := reader_of(one))}
            innermost = sorted(found.values(), key=lambda one: id(one) not in readers)
            self.members, self.others = innermost[: len(readers)], innermost[len(readers) :]
            self.readers = list(readers.values())
            for member in self.members:
                self._check(member)
            self.starts = [0, *itertools.accumulate(map(len, innermost))]
            shifts: dict[int, Lookup] = {
                id(one): _Shift(start) for one, start in zip(innermost, self.starts, strict=False)
            }
            self.flatten = walk(dataset, lambda one: shifts[id(one)], self._subset, _concat)
        self.length, nbytes = self.starts[len(self.readers)], 0.0
        for rows in (reader.rows for reader in self.readers):
            self.on_demand |= rows.on_demand is not None
            self.has_functions |= bool(rows.mapped)
            self.takes_rng |= rows.takes_rng
            nbytes += len(rows) * rows.row_bytes
        self.row_bytes = nbytes / self.length if self.length else 1.0

    @property
    def is_mixed(self) -> bool:
        """Whether a batch may have rows of several datasets."""
        return len(self.starts) > 2

    @property
    def common_types(self) -> CommonTypes:
        self._common_types = self._common_types or CommonTypes(self.members)
        return self._common_types

    def is_of(self, concat: ConcatDataset[object]) -> bool:
        """Tell whether ``concat`` still has, at any depth, the members that this was made from."""
        *nested, (_, members) = self._wrappers
        return all(
            len(known) == len(now := _inside_of(one)) and all(map(operator.is_, known, now))
            for one, known in [*nested, (concat, members)]
        )

    def numbers(self, indices: np.ndarray) -> np.ndarray:
        """Return the rows' places in the outermost concatenation that counts rows, or else -1.

        Torch's ``ConcatDataset`` counts none, since its members cannot tell that they are in it.
        """

        def in_member(member: Sized) -> Lookup:
            return lambda indices: np.full_like(indices, -1)

        def in_concat(concat: ConcatDataset[object], inner: list[Lookup]) -> Lookup:
            return np.copy if getattr(concat, "_counts_rows", False) else _concat(concat, inner)

        self._numbers = self._numbers or walk(self.dataset, in_member, self._subset, in_concat)
        return self._numbers(indices)

    def join_members(self) -> None:
        """Read many members as one if they differ only in their rows. Flat indices stay."""
        if self.others or len(self.members) < _MANY or not (self.is_plain and self.length):
            return
        forms = list(map(_form_of, self.members))
        if forms[0] and forms.count(forms[0]) == len(forms):
            self.members, self.starts = self.members[:1], [0, self.length]
            self.readers = [JoinedReader.of(self.readers)]

    def begin_epoch(self) -> None:
        for reader in self.readers:
            reader.counters.begin_epoch()
            reader.begin_epoch()

    def split(self, flat: np.ndarray) -> list[Part]:
        """Return the part of each Dask dataset that has any of these rows."""
        return [
            Part(self.members[number], self.readers[number], places, own)
            for number, places, own in _indexing.split(self.starts, flat)
            if number < len(self.members)
        ]

    def split_others(self, flat: np.ndarray) -> list[OtherPart]:
        parts = _indexing.split(self.starts, flat) if self.others else []
        return [
            OtherPart(self.others[number - len(self.members)], places, own)
            for number, places, own in parts
            if number >= len(self.members)
        ]

    def by_reader(self, flat: np.ndarray) -> list[Wanted]:
        """Like `split`, but quicker where there is only one member."""
        if self.readers and not self.is_mixed:
            return [Wanted(self.readers[0], None, flat)] if len(flat) else []
        return [Wanted(*part[1:]) for part in self.split(flat)]

    def ours(self, flat: np.ndarray) -> np.ndarray:
        """Leave out the rows of members that are not Dask datasets."""
        return flat if self.length == self.starts[-1] else flat[flat < self.length]

    def sizes(self, flat: np.ndarray, borders: np.ndarray) -> np.ndarray:
        """Return the bytes that each batch is expected to take."""
        sizes = np.zeros(len(flat))
        for reader, places, own in self.by_reader(flat):
            if np.isscalar(each := reader.rows.sizes(own)) and places is None:
                return np.multiply(np.diff(borders), each)
            sizes[... if places is None else places] = each
        return np.add.reduceat(sizes, borders[:-1])

    def fetch(
        self,
        flat: np.ndarray,
        steps: list[Steps],
        pool_bytes: int | None = None,
        cancelled: threading.Event | None = None,
    ) -> FetchedRows:
        """Fetch the Dask datasets' rows. A fetch in the background has an event that stops it."""
        seeds = _seeds_of(steps) if self.takes_rng else None
        fetched: FetchedRows = {}
        for reader, places, own in self.by_reader(flat):
            own_seeds = seeds if seeds is None or places is None else seeds[places]
            fetched[reader] = places, reader.fetch(own, own_seeds, pool_bytes, cancelled)
        return fetched

    def fetch_now(self, flat: np.ndarray, step: Steps) -> Rows:
        return Rows.of(self.fetch(flat, [step]), 0, len(flat), "fetch")

    def _note(self, wrapper: Wrapper, inner: object) -> None:
        self._wrappers.append((wrapper, list(_inside_of(wrapper))))
        self._check(wrapper)

    def _check(self, dataset: object) -> None:
        is_exempt = isinstance(dataset, DatasetReader) or (self._inside and dataset is self.dataset)
        self.is_plain &= is_exempt or is_plain(dataset)

    def _subset(self, subset: Subset[object], inner: Lookup) -> Lookup:
        length = len(subset.dataset)  # type: ignore[arg-type]
        is_listed = self.readers and not (self._inside or hasattr(subset.indices, "iloc"))
        chosen = indices_of(subset) if is_listed else None

        def look_up(indices: np.ndarray) -> np.ndarray:
            if chosen is None:
                rows = np.array([subset.indices[index] for index in indices.tolist()])
            else:
                rows = chosen.take(indices)
            if rows.dtype == bool:
                raise IndexError(
                    "A Subset's indices must be integers, but they are a mask. Pass "
                    "numpy.flatnonzero(mask), or call dataset.subset(mask)."
                )
            return inner(_indexing.as_array(_indexing.as_indices(rows, length)))

        return look_up


def walk(
    dataset: object,
    member: Callable[[Any], T],
    subset: Callable[[Subset[object], T], T],
    concat: Callable[[ConcatDataset[object], list[T]], T],
) -> T:
    """Compute a value for each innermost dataset, and combine those on the way out."""
    if isinstance(dataset, Subset) and hasattr(dataset.dataset, "__len__"):
        return subset(dataset, walk(dataset.dataset, member, subset, concat))
    if isinstance(dataset, ConcatDataset):
        return concat(dataset, [walk(one, member, subset, concat) for one in dataset.datasets])
    return member(dataset)


def _inside_of(wrapper: Wrapper) -> Sequence[object]:
    return [wrapper.dataset] if isinstance(wrapper, Subset) else wrapper.datasets


def plain(method: T) -> T:
    """Mark a dataset's way of reading as one that a view may go round."""
    _plain_methods.add(method)
    return method


def is_plain(dataset: object, methods: Iterable[str] = ("__getitem__", "__getitems__")) -> bool:
    """Tell whether a dataset's class keeps the ways of reading of torch or of this package."""
    return all(getattr(type(dataset), name, None) in _plain_methods for name in methods)


def reader_of(dataset: Any) -> DatasetReader | None:
    """Return the reader of a ``DaskDataset``, unless it is a subclass with indices of its own."""
    reader = getattr(dataset, "__dict__", {}).get("_reader", dataset)  # a wrapper may forward names
    return reader if isinstance(reader, DatasetReader) and len(dataset) == len(reader) else None


def indices_of(subset: Subset[object]) -> np.ndarray:
    """Return a subset's indices as an array. A list is converted again only if it has changed."""
    indices = subset.indices
    if not isinstance(indices, list):
        return np.asarray(_indexing.as_array(indices))  # type: ignore[arg-type]
    known = _converted.get(subset)
    if known is None or known[0] != indices:
        known = _converted[subset] = indices.copy(), np.asarray(indices or np.empty(0, np.int64))
    return known[1]


def row_lengths(dataset: object, column: Hashable = None) -> np.ndarray:
    """Return the stored length of each row's list in ``column``, or in the first column of lists.

    A column goes by its name in ``padding``. The type is small and unsigned, and the array may be
    shared, so do not change it.
    """
    return walk(
        dataset,
        lambda member: _member_lengths(member, column),
        lambda subset, lengths: lengths[indices_of(subset)],
        lambda _, parts: np.concatenate(parts),
    )


def _member_lengths(member: Any, column: Hashable) -> np.ndarray:
    if (reader := reader_of(member)) is None:
        raise TypeError(
            f"Lengths can be measured only in a DaskDataset, but this has rows of a "
            f"{type(member).__name__}. Pass lengths= an array with each row's length."
        )
    reader.check_open()
    known = []
    for key, source in zip(member._labels(), reader.rows.sources, strict=True):
        for label in source.lists:
            known.append(name := key if label is None else label)
            if column is None or name == column:
                lengths, rows = lengths_of(source, label), reader.rows.selection
                if not isinstance(rows, range):
                    return lengths[rows]
                return lengths[rows.start :: rows.step][: len(rows)]
    raise ValueError(
        "Lengths are measured in a column that holds lists of numbers, but "
        + (f"{column!r} is not one. Choose from {known}, or" if known else "there is none. So")
        + " pass lengths= an array with each row's length."
    )


def _concat(concat: ConcatDataset[object], inner: list[Lookup]) -> Lookup:
    starts = [0, *concat.cumulative_sizes]
    shifts = {
        one.by - start if isinstance(one, _Shift) else None
        for one, start in zip(inner, starts, strict=False)
    }
    if len(shifts) == 1 and (shift := shifts.pop()) is not None:
        return _Shift(shift)

    def look_up(indices: np.ndarray) -> np.ndarray:
        flat = np.empty_like(indices)
        for number, places, own in _indexing.split(starts, indices):
            flat[places] = inner[number](own)
        return flat

    return look_up


@dataclasses.dataclass
class _Shift:
    by: int

    def __call__(self, indices: np.ndarray) -> np.ndarray:
        return indices + self.by if self.by else indices


def _form_of(member: Member) -> object:
    """Return what must be equal for members to be read as one, or ``None`` if this cannot be."""
    reader, own = member._reader, member._format
    if reader.closed or has_transform(member):
        return None
    padding = repr((own.padding, own.padding.masks))
    return (form := reader.rows.form) and (form, own.keys, own.is_table, own.variables, padding)


def _seeds_of(steps: list[Steps]) -> np.ndarray:
    """Return each row's key and position, which seed its generator in `map_rows`."""
    positions = np.concatenate([one.positions for one in steps])
    seeds = np.full((len(positions), 2), steps[0].key, np.uint64)
    seeds[:, 1] = positions
    return seeds
