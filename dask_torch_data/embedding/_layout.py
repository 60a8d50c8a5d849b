"""What a table is and where its rows are, and how a request is split among its shards."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeGuard

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    import torch

PLANES = {"sgd": 1, "adagrad": 2}  # arrays that each optimiser keeps, the weights included
PIECE_BYTES = 32 << 20


@dataclass(frozen=True)
class Settings:
    """What a save records about a table, besides its rows."""

    rows: int
    dim: int
    optimizer: str
    lr: float

    @property
    def row_bytes(self) -> int:
        return 4 * self.dim * PLANES[self.optimizer]

    def bounds(self, shards: int) -> list[int]:
        """Shard ``i`` holds rows ``bounds[i]`` up to ``bounds[i + 1]``."""
        return [self.rows * i // shards for i in range(shards + 1)]

    def pieces(self, shards: int) -> Iterator[tuple[int, int, int]]:
        """Cut the rows into ``(shard, start, stop)``, each quick to handle in one request."""
        bounds, step = self.bounds(shards), max(1, PIECE_BYTES // self.row_bytes)
        for shard in range(shards):
            for start in range(bounds[shard], bounds[shard + 1], step):
                yield shard, start, min(start + step, bounds[shard + 1])


def is_tensor(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_ids(ids: ArrayLike, rows: int) -> np.ndarray:
    array = ids.numpy(force=True) if is_tensor(ids) else np.asarray(ids)
    if array.size == 0:
        return np.empty(array.shape, np.int64)
    if array.dtype.kind not in "iu":
        raise TypeError(f"ids must be integers, but they are {array.dtype}. Convert them to int64.")
    for extreme in (array.min(), array.max()):
        if not 0 <= extreme < rows:
            raise IndexError(
                f"ids must lie between 0 and {rows - 1}, but one is {extreme}. "
                "Map them into that range, or create a table with more rows."
            )
    return array.astype(np.int64, copy=False)


def as_gradients(gradients: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    if is_tensor(gradients):  # NumPy has no bfloat16
        tensor = gradients.float() if gradients.is_floating_point() else gradients
        gradients = tensor.numpy(force=True)
    array = np.asarray(gradients)
    if array.dtype.kind not in "fiu":
        raise TypeError(
            f"gradients must be real numbers, but they are {array.dtype}. Convert them to float32."
        )
    if array.shape != shape and not (array.shape == (0,) and shape[:-1] == (0,)):
        raise ValueError(
            f"gradients must have one row for each id, so shape {shape}, but theirs is "
            f"{array.shape}. Pass them in the shape that pull gives for the same ids."
        )
    with np.errstate(over="ignore"):
        return array.astype(np.float32, copy=False).reshape(-1, shape[-1])


def sum_repeats(ids: np.ndarray, gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct ids, sorted, and a new array with each one's finite total gradient."""
    order = np.argsort(ids)
    ordered = ids[order]
    first = np.ones(len(ids), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=first[1:])
    distinct, totals = ordered[first], gradients.take(order[first], axis=0)
    if len(distinct) < len(ids):
        dim = gradients.shape[1]
        # ufunc.at is several times faster in one dimension than in two.
        cells = (np.cumsum(first)[~first, None] - 1) * dim + np.arange(dim)
        with np.errstate(over="ignore", invalid="ignore"):
            np.add.at(totals.reshape(-1), cells.reshape(-1), gradients[order[~first]].reshape(-1))
    if not (finite := np.isfinite(totals)).all():
        row, column = np.argwhere(~finite)[0]
        raise ValueError(
            f"gradients must be finite in float32, but id {distinct[row]} has "
            f"{totals[row, column]}. Nothing was pushed: skip this step, or lower lr."
        )
    return distinct, totals


def split(ids: np.ndarray, bounds: list[int]) -> Iterator[tuple[int, slice]]:
    """Yield each shard that holds some of the sorted ``ids``, and which."""
    cuts = np.searchsorted(ids, bounds).tolist()
    for shard in range(len(bounds) - 1):
        if cuts[shard] < cuts[shard + 1]:
            yield shard, slice(cuts[shard], cuts[shard + 1])
