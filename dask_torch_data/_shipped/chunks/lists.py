"""Measures the lists in a chunk's column, and cuts parts out of them without copying the rest."""

from __future__ import annotations

from typing import Any

import numpy as np

from dask_torch_data._shipped.chunks.columns import Column, Unrepresentable, conform, fits
from dask_torch_data._shipped.chunks.extension import as_numpy
from dask_torch_data._shipped.chunks.ragged import InPieces, Ragged


def lengths_in(lists: Any) -> np.ndarray:
    """Return the length of each list in an opened column. A missing one has none."""
    if isinstance(lists, Ragged | InPieces):
        lengths = np.concatenate([piece.lengths for piece in _pieces(lists)])
    else:
        sizes = (len(row) if hasattr(row, "__len__") else 0 for row in as_numpy(lists).tolist())
        lengths = np.fromiter(sizes, int)
    return lengths.astype(np.min_scalar_type(lengths.max(initial=0)))


def spans_in(lists: Any, spans: np.ndarray, column: Column) -> list[np.ndarray]:
    """Return arrays that together hold the values of ``spans``, in their order.

    A span is a list's row, the length that it must have, and a start and a stop within it.
    """
    rows, expected, starts, stops = spans.T.astype(np.int64)
    pieces = _pieces(lists)
    if not all(fits(piece, column) for piece in pieces):
        whole = conform(lists[rows], column)
        _check(np.fromiter(map(len, whole), int), expected)
        return [one[a:b] for one, a, b in zip(whole, starts.tolist(), stops.tolist(), strict=True)]
    homes, bounds, first = np.zeros_like(rows), np.empty((2, len(rows)), np.int64), 0
    for number, piece in enumerate(pieces):
        own = slice(None) if len(pieces) == 1 else (first <= rows) & (rows < first + len(piece))
        homes[own], bounds[:, own] = number, piece.offsets[rows[own] + [[-first], [1 - first]]]
        first += len(piece)
    begins, ends = bounds // column[1].itemsize
    _check(ends - begins, expected)
    starts, stops = begins + starts, begins + stops
    # Consecutive lists lie end to end, so their spans are one slice.
    cuts = np.flatnonzero((starts[1:] != stops[:-1]) | (homes[1:] != homes[:-1]))
    firsts, lasts = np.concatenate([[0], cuts + 1]), np.concatenate([cuts, [-1]])
    slices = zip(
        homes[firsts].tolist(), starts[firsts].tolist(), stops[lasts].tolist(), strict=True
    )
    return [pieces[home].values[start:stop] for home, start, stop in slices]


def _pieces(lists: Any) -> list[Any]:
    return lists.pieces if isinstance(lists, InPieces) else [lists]


def _check(lengths: np.ndarray, expected: np.ndarray) -> None:
    if (differs := lengths != expected).any():
        raise Unrepresentable(
            f"had a list of {expected[differs][0]} values when it was measured, which now has "
            f"{lengths[differs][0]}. Make its computation deterministic. If its files have "
            "changed, publish and open them again."
        )
