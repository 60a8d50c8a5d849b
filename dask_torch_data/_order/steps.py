"""Batches as they are planned, before any row is read."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dask_torch_data._order.hashing import derive_key, shuffled

_FIRST_BLOCK, LARGEST_BLOCK = 2**10, 2**15
_SPARES, _FARTHEST_SPARE = 8, 2**12


@dataclasses.dataclass(slots=True, eq=False)
class Steps:
    """Consecutive batches, with their rows laid end to end.

    They are planned many at a time, since Python would spend longer on a small one than NumPy does.

    Attributes
    ----------
    indices : array of int
        The rows, or -1 throughout if only the dataset can tell what the sampler meant.
    positions : array of int
        The rows' places in the global order.
    borders : array of int
        Where each batch begins, from 0 on, and where the last ends. No batch is empty.
    key : int
        Stands for the seed and the epoch. A row's randomness follows from it and the position.
    items : list, optional
        What the sampler gave for each batch, where the dataset has to be asked with just that.
    spares : array of int, optional
        A line for each row, of the rows to try in its place if it fails. -1 stands for none.
    """

    indices: np.ndarray
    positions: np.ndarray
    borders: np.ndarray
    key: int = 0
    items: list[Any] | None = None
    spares: np.ndarray | None = None

    @classmethod
    def of_size(cls, size: int, indices: np.ndarray, first: int = 0, key: int = 0) -> Steps:
        """Return equal batches that belong to no order. Their positions count from ``first``."""
        positions = np.arange(first, first + len(indices))
        return cls(indices, positions, np.arange(0, len(indices) + 1, size), key)

    def __len__(self) -> int:
        return len(self.borders) - 1

    def __getitem__(self, batches: slice) -> Steps:
        start, stop, step = batches.indices(len(self))
        if step == 1:
            rows: slice | np.ndarray = slice(self.borders[start], self.borders[stop])
            borders = self.borders[start : stop + 1] - self.borders[start]
        else:
            rows, borders = rows_of_batches(self.borders, batches)
        items = self.items and self.items[batches]
        spares = None if self.spares is None else self.spares[rows]
        return Steps(self.indices[rows], self.positions[rows], borders, self.key, items, spares)

    @property
    def size(self) -> int:
        """The number of rows in the first batch."""
        return int(self.borders[1])

    @property
    def sizes(self) -> list[int]:
        return (self.borders[1:] - self.borders[:-1]).tolist()

    @property
    def are_rows(self) -> bool:
        return self.items is None or self.indices[0] >= 0

    def each(self) -> Iterator[Steps]:
        return (self[number : number + 1] for number in range(len(self)))

    def left_to_the_dataset(self) -> Steps:
        """Return this one batch with no indices."""
        items = self.items or [self.indices.tolist()]
        return dataclasses.replace(self, indices=np.full_like(self.indices, -1), items=items)


class Batching(NamedTuple):
    """How a loader makes batches of what its sampler gives.

    Attributes
    ----------
    size : int or None
        The number of indices in a batch, or ``None`` if each item of the sampler is one.
    is_even : bool
        Whether ranks with unequal numbers of rows must still make equal numbers of batches.
    keeps_items : bool
        Whether the dataset may need a sampler's items as they are, such as -1 for its last row.
    has_spares : bool
        Whether rows may fail, so that a shuffled order should say what replaces them.
    """

    size: int | None = None
    drop_last: bool = False
    is_even: bool = False
    keeps_items: bool = False
    has_spares: bool = False


def rows_of_batches(
    borders: np.ndarray, batches: slice | np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the places of some batches' rows, and the borders of those laid end to end."""
    sizes = np.diff(borders)[batches]
    own = np.append(0, sizes.cumsum())
    return (borders[:-1][batches] - own[:-1]).repeat(sizes) + np.arange(own[-1]), own


def transforms_key(seed: int, epoch: int) -> int:
    return int(derive_key("transforms", seed, epoch))


def spare_distances(size: int, key: int) -> np.ndarray:
    """Return how far after a row its spares stand, among ``size`` rows."""
    return 1 + shuffled(min(size - 1, _FARTHEST_SPARE), np.uint64(key))[:_SPARES]


def block_sizes(largest: int = LARGEST_BLOCK) -> Iterator[int]:
    """Yield how many indices to draw at a time. It begins with few, so the first comes soon."""
    size = min(_FIRST_BLOCK, largest)
    while True:
        yield size
        size = min(4 * size, largest)


def is_batch(item: object) -> bool:
    return isinstance(item, list | tuple | range) or getattr(item, "ndim", 0) > 0


def as_rows(batches: list[Any], length: int) -> np.ndarray | None:
    """Return the batches' indices end to end, unless one is empty or holds anything else."""
    with contextlib.suppress(TypeError, ValueError, OverflowError, IndexError):
        lists = [one.tolist() if hasattr(one, "tolist") else one for one in batches]
        is_mask = not {type(one[0]) for one in lists}.isdisjoint((bool, np.bool_))
        rows = np.array(lists[0] if len(lists) == 1 else list(itertools.chain(*lists)))
        are_integers = rows.dtype.kind in "iu" and rows.ndim == 1 and not is_mask
        if are_integers and -length <= rows.min() <= rows.max() < length:
            return rows.astype(np.int64, copy=False) % length
    return None


def in_runs(batches: list[Any], length: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the indices and the borders of batches, as `Steps` hold them."""
    if (rows := as_rows(batches, length)) is not None:
        yield rows, np.cumsum([0, *map(len, batches)])
    elif len(batches) == 1:
        size = max(len(batches[0]), 1)
        yield np.full(size, -1), np.array([0, size])
    else:
        for batch in batches:
            yield from in_runs([batch], length)
