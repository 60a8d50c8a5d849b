"""Looks through ``Subset`` and ``ConcatDataset`` to the datasets inside."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from dask_torch_data import _indexing
from dask_torch_data._pipeline.group import ReaderGroup
from dask_torch_data._pipeline.read import Read
from dask_torch_data._pipeline.reader import DatasetReader

T = TypeVar("T")

Lookup = Callable[[np.ndarray], np.ndarray]


def walk(
    dataset: Any,
    member: Callable[[Any], T],
    subset: Callable[[Subset[Any], T], T],
    concat: Callable[[ConcatDataset[Any], list[T]], T],
) -> T:
    """Compute a value for each innermost dataset, and combine those on the way out."""
    if isinstance(dataset, Subset) and hasattr(dataset.dataset, "__len__"):
        return subset(dataset, walk(dataset.dataset, member, subset, concat))
    if isinstance(dataset, ConcatDataset):
        return concat(dataset, [walk(one, member, subset, concat) for one in dataset.datasets])
    return member(dataset)


def members_of(dataset: Any) -> list[Any]:
    """Return the innermost datasets, each once."""
    found = walk(
        dataset,
        lambda one: [one],
        lambda _, inner: inner,
        lambda _, inner: [*itertools.chain(*inner)],
    )
    return list({id(one): one for one in found}.values())


def reader_of(dataset: Any) -> DatasetReader | None:
    """Return the reader of a ``DaskDataset``, unless it is a subclass with indices of its own."""
    reader = getattr(dataset, "__dict__", {}).get("_reader")  # a wrapper may forward attributes
    return (
        reader if isinstance(reader, DatasetReader) and len(dataset) == len(reader.rows) else None
    )


class Nested:
    """A dataset as its innermost members, with their rows laid end to end.

    The Dask datasets come first, so their part of that range is the range of `group`.

    Attributes
    ----------
    is_transparent : bool
        Whether no wrapper or Dask dataset is a subclass that reads in its own way.
    with_index : bool
        Whether any Dask dataset gives its rows' numbers.
    """

    def __init__(self, dataset: Any, *, for_many_rows: bool = True) -> None:
        readers = {id(one): (one, reader_of(one)) for one in members_of(dataset)}.values()
        self.members = [one for one, reader in readers if reader]
        self.members += [one for one, reader in readers if not reader]
        self.group = ReaderGroup([reader for _, reader in readers if reader])
        self.starts = [0, *itertools.accumulate(map(len, self.members))]
        self.dataset, self.is_transparent = dataset, True
        self._for_many_rows = for_many_rows
        self._start_of = dict(zip(map(id, self.members), self.starts, strict=False))
        self.flatten: Lookup = walk(dataset, self._member, self._subset, self._concat)
        self.with_index = any(reader.rows.with_index for reader in self.group.readers)

    @functools.cached_property
    def numbers(self) -> Lookup:
        """Maps indices to places in the outermost concatenation that counts rows, or else to -1.

        Torch's ``ConcatDataset`` counts none, since its members cannot tell that they are in it.
        """

        def in_member(member: Any) -> Lookup:
            return lambda indices: np.full_like(indices, -1)

        def in_concat(concat: ConcatDataset[Any], inner: list[Lookup]) -> Lookup:
            return (
                np.copy if getattr(concat, "_counts_rows", False) else self._concat(concat, inner)
            )

        return walk(self.dataset, in_member, self._subset, in_concat)

    def is_staged(self, flat: np.ndarray) -> bool:
        """Tell whether these rows belong to a batch of an outer dataset, which is being made."""
        if not any(reader.holds_rows for reader in self.group.readers):
            return False
        return all(reader.is_staged(own) for reader, _, own in self.group.split(self.ours(flat)))

    def read(self, flat: np.ndarray, *, by_loader: bool = False) -> Read:
        """Claim the Dask datasets' rows among ``flat``."""
        return Read.of(self.group, self.ours(flat), by_loader=by_loader)

    def ours(self, flat: np.ndarray) -> np.ndarray:
        """Leave out the rows of members that are not Dask datasets."""
        return flat if len(self.group) == self.starts[-1] else flat[flat < len(self.group)]

    def _member(self, member: Any) -> Lookup:
        start = self._start_of[id(member)]
        self.is_transparent &= not reader_of(member) or is_transparent(member)
        return lambda indices: indices + start if start else indices

    def _subset(self, subset: Subset[Any], inner: Lookup) -> Lookup:
        self.is_transparent &= is_transparent(subset)
        length = len(subset.dataset)  # type: ignore[arg-type]

        def look_up(indices: np.ndarray) -> np.ndarray:
            if chosen is None:
                rows = np.array([subset.indices[index] for index in indices.tolist()], np.int64)
            else:
                rows = chosen.take(indices)
            return inner(_indexing.as_array(_indexing.as_indices(rows, length)))

        chosen = indices_of(subset) if self._for_many_rows and self.group.readers else None
        return look_up

    def _concat(self, concat: ConcatDataset[Any], inner: list[Lookup]) -> Lookup:
        self.is_transparent &= is_transparent(concat)
        starts = [0, *concat.cumulative_sizes]

        def look_up(indices: np.ndarray) -> np.ndarray:
            flat = np.empty_like(indices)
            for number, places, own in _indexing.split(starts, indices):
                flat[places] = inner[number](own)
            return flat

        return look_up


_converted: weakref.WeakKeyDictionary[Any, tuple[list[Any], np.ndarray]] = (
    weakref.WeakKeyDictionary()
)


def indices_of(subset: Subset[Any]) -> np.ndarray:
    """Return a subset's indices as an array. A list is converted again only if it has changed."""
    indices = subset.indices
    if not isinstance(indices, list):
        return np.asarray(_indexing.as_array(indices), np.int64)  # type: ignore[arg-type]
    known = _converted.get(subset)
    if known is None or known[0] != indices:
        known = _converted[subset] = indices.copy(), np.asarray(indices, np.int64)
    return known[1]


def is_transparent(dataset: Any) -> bool:
    """Tell whether a dataset's class keeps the ways of reading of torch or of this package."""
    methods = [getattr(type(dataset), name, None) for name in ("__getitem__", "__getitems__")]
    packages = {method.__module__.partition(".")[0] for method in methods if method}
    return packages <= {"torch", "dask_torch_data"}
