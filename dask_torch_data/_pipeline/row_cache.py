"""Rows that the user asked to have ready, for reading in any order and any number of times."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dask_torch_data import _batches
from dask_torch_data._pipeline.fetch import Span
from dask_torch_data._sources.chunked import inverse
from dask_torch_data._sources.source import Fetched


class Ready(NamedTuple):
    """Stands in for a `Span` whose rows are here already."""

    fetched: list[Fetched]

    def result(self) -> list[Fetched]:
        return self.fetched

    def cancel(self) -> None:
        pass


class Lot(NamedTuple):
    indices: np.ndarray  # ascending
    span: Span | Ready


def gather(
    lots: tuple[Lot, ...], indices: np.ndarray, fetch: Callable[[np.ndarray], list[Any]]
) -> list[Any] | None:
    """Return the rows, with ``fetch`` for those that no lot has, or ``None`` if no lot has any."""
    left = np.arange(len(indices))
    places, parts = [], []
    for lot in reversed(lots):
        found = np.minimum(lot.indices.searchsorted(indices[left]), len(lot.indices) - 1)
        has = lot.indices[found] == indices[left]
        if has.any() and (fetched := lot.span.result()):
            parts.append([source.pick(found[has]) for source in fetched])
            places.append(left[has])
            if not len(left := left[~has]):
                break
    if not parts:
        return None
    if len(left):
        parts.append(fetch(indices[left]))
        places.append(left)
    if len(parts) == 1:
        return parts[0]
    where = inverse(np.concatenate(places))
    return [_batches.take(_batches.join(source), where) for source in zip(*parts, strict=True)]


def newest(lots: tuple[Lot, ...], rows: float) -> tuple[Lot, ...]:
    """Drop the oldest lots until ``rows`` are left. Two always stay: one to read, one to come."""
    while len(lots) > 2 and sum(len(lot.indices) for lot in lots) > rows:
        lots[0].span.cancel()
        lots = lots[1:]
    return lots
