"""Measures the lists in a chunk's column, and cuts parts out of them without copying the rest."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from dask_torch_data._shipped.chunks.buffers import raw
from dask_torch_data._shipped.chunks.columns import Column, Unrepresentable, conform, fits
from dask_torch_data._shipped.chunks.extension import as_numpy
from dask_torch_data._shipped.chunks.ragged import InPieces, Ragged


def lengths_in(lists: Any) -> np.ndarray:
    """Return the length of each list in an opened column. A missing one has none."""
    if isinstance(lists, Ragged | InPieces):
        pieces = lists.pieces if isinstance(lists, InPieces) else [lists]
        lengths = np.concatenate([piece.lengths for piece in pieces])
    else:
        sizes = (len(row) if hasattr(row, "__len__") else 0 for row in as_numpy(lists).tolist())
        lengths = np.fromiter(sizes, int)
    return lengths.astype(np.min_scalar_type(lengths.max(initial=0)))


def copy_spans(
    runs: Iterable[tuple[Any, slice]], spans: np.ndarray, column: Column, out: np.ndarray
) -> None:
    """Fill ``out`` with parts of lists. Each run of ``spans`` comes with its opened column.

    ``spans`` has four lines: each list's row, the length that it must have, and a start and a stop
    within it. The rows of a run do not fall.
    """
    rows, size = spans[0], out.itemsize
    lengths, starts, stops = spans[1:] * size  # in bytes, as offsets are
    places = np.append(0, (stops - starts).cumsum())
    # Consecutive lists lie end to end, so their spans are copied as one.
    is_head = np.ones(len(rows), bool)
    is_head[1:] = (rows[1:] != rows[:-1] + 1) | (starts[1:] > 0) | (stops[:-1] < lengths[:-1])
    # NumPy would let go of the GIL for each small copy, and then wait for it.
    target = out.view(np.uint8).data
    for lists, own, run in _by_piece(runs, rows):
        if not fits(lists, column):
            whole = conform(lists[own], column)
            _check(np.fromiter(map(len, whole), int) * size, lengths[run], size)
            parts = map(operator.getitem, whole, map(slice, *spans[2:, run].tolist()))
            np.concatenate(
                list(parts), out=out[places[run.start] // size : places[run.stop] // size]
            )
            continue
        begins, source = lists.offsets.take(own), raw(lists.values)
        _check(lists.offsets[1:].take(own) - begins, lengths[run], size)
        is_head[run.start] = True
        heads = is_head[run]
        cuts = itertools.pairwise([*places[run][heads].tolist(), places.item(run.stop)])
        for begin, (start, stop) in zip((begins + starts[run])[heads].tolist(), cuts, strict=True):
            target[start:stop] = source[begin : begin + stop - start]


def _by_piece(
    runs: Iterable[tuple[Any, slice]], rows: np.ndarray
) -> Iterator[tuple[Any, np.ndarray, slice]]:
    """Yield each piece of a column that has any of the rows, their numbers in it, and their run."""
    for lists, run in runs:
        if not isinstance(lists, InPieces):
            yield lists, rows[run], run
            continue
        cuts = itertools.pairwise((rows[run].searchsorted(lists.starts) + run.start).tolist())
        for piece, first, (start, stop) in zip(lists.pieces, lists.starts, cuts, strict=False):
            if start < stop:
                yield piece, rows[start:stop] - first, slice(start, stop)


def _check(lengths: np.ndarray, expected: np.ndarray, size: int) -> None:
    if (differs := lengths != expected).any():
        raise Unrepresentable(
            f"had a list of {expected[differs][0] // size} values when it was measured, which now "
            f"has {lengths[differs][0] // size}. Make its computation deterministic. If its files "
            "have changed, publish and open them again."
        )
