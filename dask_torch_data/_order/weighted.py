"""Draws with replacement, in proportion to weights."""

from __future__ import annotations

import math

import numpy as np

from dask_torch_data._order.hashing import below, derive_key, digest, hash64
from dask_torch_data._order.modes import Mode, Order


class Weighted(Mode):
    """Each position is an independent draw of a ticket, and a row owns a run of tickets."""

    name = "weighted"

    def __init__(self, weights: np.ndarray, rows: int, size: int) -> None:
        tickets = _tickets(_checked(weights, rows))
        self._ends = np.cumsum(tickets, out=tickets)
        super().__init__(size, epoch_size=size, weights=digest(self._ends))

    def order(self, seed: int, epoch: int) -> Order:
        key, ends = derive_key("weighted", seed, epoch), self._ends

        def draw(positions: np.ndarray) -> np.ndarray:
            tickets = below(hash64(positions, key), int(ends[-1]))
            ascending = np.argsort(tickets)  # a search for sorted values stays in the cache
            rows = np.empty_like(tickets)
            rows[ascending] = ends.searchsorted(tickets[ascending], side="right")
            return rows

        return draw


def check_shape(shape: tuple[int, ...], rows: int) -> None:
    if shape != (rows,):
        remedy = "To weight classes, pass class_weights[labels]. For a subset, pass weights[rows]."
        if math.prod(shape) == rows:
            remedy = "Flatten them with numpy.ravel."
        raise ValueError(
            f"weights must hold one value per row, but their shape is {shape} and the dataset has "
            f"{rows} rows. {remedy}"
        )


def _checked(weights: np.ndarray, rows: int) -> np.ndarray:
    if weights.dtype.kind not in "biuf":
        raise TypeError(
            f"weights must be real numbers, but their dtype is {weights.dtype}. "
            "Convert them to floats."
        )
    check_shape(weights.shape, rows)
    weights = np.ma.filled(weights.astype(np.float64, copy=False), np.nan)
    valid = np.isfinite(weights) & (weights >= 0)
    if not valid.all():
        row = int(valid.argmin())
        raise ValueError(
            f"weights must be finite and not negative, but row {row} has {weights[row]}. "
            "Give 0 to a row that should never be drawn."
        )
    if not weights.any():
        raise ValueError(
            "At least one weight must be positive, but all weights are zero. "
            "Give a positive weight to the rows that should be drawn."
        )
    return weights


def _tickets(weights: np.ndarray) -> np.ndarray:
    """Turn weights into integers in the same proportions, whose sum is just under 2**62.

    A floating-point sum depends on how it is vectorised. Scaling by a power of two is exact.
    """

    def scaled(exponent: int) -> np.ndarray:
        values = np.ldexp(weights, exponent)
        return np.ceil(values, out=values).astype(np.int64)

    safe = 62 - len(weights).bit_length() - int(np.frexp(weights.max())[1])
    return scaled(safe + 62 - int(scaled(safe).sum()).bit_length())
