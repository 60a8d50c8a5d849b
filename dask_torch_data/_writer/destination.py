"""Where a writer's rows go: what all destinations share, and the one in this process."""

from __future__ import annotations

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dask_torch_data._chunks import parts
from dask_torch_data._chunks.labels import labelled
from dask_torch_data._writer import result, values
from dask_torch_data._writer.layout import Layout


class Destination(ABC):
    def __init__(self, layout: Layout, fill: Any) -> None:
        self.layout, self.fill = layout, fill
        self.row: np.ndarray | None = None

    def begin(self, row: np.ndarray) -> None:
        """Learn the dtype and the trailing shape of the rows, before any is put."""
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
        return values.row_like(values.as_batch(0, fill, 1)[1])

    def _complete(self, complete: Callable[[np.ndarray | None], Mapping[int, Any]]) -> None:
        """Fill or refuse the missing rows. ``complete`` gives each chunk's `parts.Missing`."""
        assert self.row is not None
        filler = None if self.fill is None else values.filler(self.fill, self.row)
        missing = {chunk: found for chunk, found in complete(filler).items() if found[0]}
        if not missing:
            return
        axis, count = self.layout.axis, sum(rows for rows, _ in missing.values())
        first = axis.starts[min(missing)] + missing[min(missing)][1]
        remedy = "Write every row, with no drop_last in the loader or its sampler, or pass fill=."
        if self.layout.is_subset:
            remedy = "A subset's result has all the rows of its source, so pass fill= for the rest."
        raise ValueError(
            f"Every row needs a value, but {count:,} of {axis.length:,} rows were not written, "
            f"starting with row {first:,}. {remedy}"
        )


class LocalDestination(Destination):
    """Keeps the chunks in this process's memory."""

    def begin(self, row: np.ndarray) -> None:
        super().begin(row)
        self._store: dict[str, np.ndarray] = {}
        sizes = dict(enumerate(self.layout.axis.sizes.tolist()))
        self._parts = parts.Parts(f"written-{uuid.uuid4().hex}", sizes, row, self._store)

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
        self._complete(lambda fill: {chunk: self._parts.complete(chunk, fill) for chunk in numbers})
        chunks = [self._store.pop(parts.key(name, chunk)) for chunk in numbers]
        if self.layout.table:
            pairs = zip(chunks, result.local_indexes(self.layout), strict=True)
            chunks = [labelled(rows, index, 0, len(rows)) for rows, index in pairs]
        return result.collection(name, self.layout, self.row, chunks)

    def close(self, error: BaseException | None) -> None:
        if self.row is not None:
            self._parts.clear()
