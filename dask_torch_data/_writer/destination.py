"""Where a writer's rows go: what all destinations share, and the one in this process."""

from __future__ import annotations

import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from dask_torch_data._shipped.chunks import results
from dask_torch_data._shipped.chunks.results import labelled
from dask_torch_data._writer import layout, values
from dask_torch_data._writer.layout import Layout


class Destination(ABC):
    group = 0  # the rows of a block that is quicker to put, if they are in order

    def __init__(self, layout: Layout, fill: Any) -> None:
        self.layout, self.fill = layout, fill
        self.row: np.ndarray | None = None

    def begin(self, row: np.ndarray) -> None:
        """Learn the dtype and the trailing shape of the rows, before any is put."""
        if self.fill is not None or self.layout.subset is not None:
            self._filler(row)  # to refuse it now, not after the last row
        layout.check(row, self.layout)
        self.row = row

    @abstractmethod
    def put(self, numbers: np.ndarray, rows: np.ndarray) -> None:
        """Store rows. This runs in the background, and keeps no reference to the arrays."""

    @abstractmethod
    def check(self) -> None:
        """Raise if the write is known to have failed."""

    @abstractmethod
    def finish(self) -> Any:
        """Return the whole result."""

    @abstractmethod
    def close(self, error: BaseException | None) -> None:
        """Free all that is not part of a finished result."""

    def _row_if_none_came(self) -> np.ndarray:
        """With no values to go by, the rows are like ``fill``."""
        fill = np.nan if self.fill is None else self.fill
        return values.row_like(values.as_batch(0, fill)[1])

    @abstractmethod
    def _complete_chunks(self, fill: np.ndarray | None, needed: list[Any]) -> Mapping[int, Any]:
        """Return what `parts.Parts.complete` gives for each chunk."""

    def _subset(self) -> np.ndarray | None:
        """Return a mask of the rows that any rank's dataset has, unless they may have all."""
        return self.layout.subset

    def _filler(self, row: np.ndarray) -> np.ndarray | None:
        """Return the row for those that need not be written, if there are any."""
        if self.fill is not None:
            return values.filler(self.fill, row)
        return None if self._subset() is None else values.missing_row(row)

    def _complete(self) -> None:
        """Fill or refuse the rows that nobody wrote."""
        assert self.row is not None
        axis = self.layout.axis
        needed: list[Any] = [self.fill is None] * len(axis.sizes)
        subset = self._subset() if self.fill is None else None
        if subset is not None:
            needed = np.split(subset, axis.stops[:-1])
        found = self._complete_chunks(self._filler(self.row), needed)
        if missing := {chunk: own for chunk, own in found.items() if own[0]}:
            count = sum(rows for rows, _ in missing.values())
            total = axis.length if subset is None else subset.sum()
            raise ValueError(
                f"Every row needs a value, but {count:,} of {total:,} rows were not written, "
                f"starting with row {axis.starts[min(missing)] + missing[min(missing)][1]:,}. "
                "Write every row, with no drop_last in the loader or its sampler, or pass fill=."
            )


class LocalDestination(Destination):
    """Keeps the chunks in this process's memory."""

    def begin(self, row: np.ndarray) -> None:
        super().begin(row)
        self._store: dict[str, np.ndarray] = {}
        sizes = dict(enumerate(self.layout.axis.sizes.tolist()))
        self._parts = results.Parts(f"written-{uuid.uuid4().hex}", sizes, row, self._store)

    def put(self, numbers: np.ndarray, rows: np.ndarray) -> None:
        chunks, offsets = self.layout.axis.locate(numbers)
        order = chunks.argsort(kind="stable")
        for places in np.split(order, np.diff(chunks[order]).nonzero()[0] + 1):
            self._parts.put(int(chunks[places[0]]), offsets[places], rows.take(places, 0))

    def check(self) -> None:
        """Nothing but `put` can fail."""

    def finish(self) -> Any:
        if self.row is None:
            self.begin(self._row_if_none_came())
        assert self.row is not None
        name, numbers = self._parts.name, self._parts.sizes
        self._complete()
        chunks = [self._store.pop(results.key(name, chunk)) for chunk in numbers]
        if self.layout.table:
            pairs = zip(chunks, layout.local_indexes(self.layout), strict=True)
            chunks = [
                labelled(rows, index, 0, len(rows), self.layout.column) for rows, index in pairs
            ]
        return layout.collection(name, self.layout, self.row, chunks)

    def close(self, error: BaseException | None) -> None:
        if self.row is not None:
            self._parts.clear()

    def _complete_chunks(self, fill: np.ndarray | None, needed: list[Any]) -> Mapping[int, Any]:
        return {chunk: self._parts.complete(chunk, fill, own) for chunk, own in enumerate(needed)}
