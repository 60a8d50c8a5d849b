"""Batches as they are planned, before any row is read."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

_FIRST_BLOCK, LARGEST_BLOCK = 2**10, 2**15


@dataclasses.dataclass(slots=True, eq=False)
class Steps:
    """Batches of one size. Each array has a line for each batch.

    They are planned many at a time, since Python would spend longer on a small one than NumPy does.

    Attributes
    ----------
    indices : array of int
        The rows, or -1 throughout if only the dataset can tell what the sampler meant.
    positions : array of int
        The rows' places in the global order.
    key : int
        Stands for the seed and the epoch. A row's randomness follows from it and the position.
    items : list, optional
        What the sampler gave for each batch, where the dataset has to be asked with just that.
    """

    indices: np.ndarray
    positions: np.ndarray
    key: int = 0
    items: list[Any] | None = None

    @classmethod
    def one(cls, indices: np.ndarray, key: int = 0) -> Steps:
        """Return a batch that belongs to no order."""
        return cls(indices[None], np.arange(len(indices))[None], key)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, batches: slice) -> Steps:
        items = self.items and self.items[batches]
        return Steps(self.indices[batches], self.positions[batches], self.key, items)

    @property
    def size(self) -> int:
        return self.indices.shape[1]

    @property
    def are_rows(self) -> bool:
        return self.items is None or self.indices[0, 0] >= 0

    def each(self) -> Iterator[Steps]:
        return (self[number : number + 1] for number in range(len(self)))

    def left_to_the_dataset(self) -> Steps:
        items = self.items or self.indices.tolist()
        return Steps(np.full_like(self.indices, -1), self.positions, self.key, items)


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
    """

    size: int | None = None
    drop_last: bool = False
    is_even: bool = False
    keeps_items: bool = False


def block_sizes(largest: int = LARGEST_BLOCK) -> Iterator[int]:
    """Yield how many indices to draw at a time. It begins with few, so the first comes soon."""
    size = min(_FIRST_BLOCK, largest)
    while True:
        yield size
        size = min(4 * size, largest)


def is_batch(item: Any) -> bool:
    return isinstance(item, list | tuple | range) or getattr(item, "ndim", 0) > 0


def as_rows(batches: list[Any], length: int) -> np.ndarray | None:
    """Return batches of one size as an array, unless they hold anything but valid indices."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        rows = np.array([one.tolist() if hasattr(one, "tolist") else one for one in batches])
        are_integers = rows.dtype.kind in "iu" and rows.ndim == 2  # which a mask is not
        if are_integers and -length <= rows.min() <= rows.max() < length:
            return rows.astype(np.int64, copy=False) % length
    return None


def in_runs(batches: list[Any], length: int) -> Iterator[tuple[np.ndarray, bool]]:
    """Yield the indices of batches as `Steps` hold them, and whether they are valid."""
    for size, group in itertools.groupby(batches, len):
        run = list(group)
        if (rows := as_rows(run, length)) is not None:
            yield rows, True
        elif len(run) > 1:
            for batch in run:
                yield from in_runs([batch], length)
        else:
            yield np.full((1, max(size, 1)), -1), False
