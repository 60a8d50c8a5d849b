"""Where a writer's rows go: what all destinations share, and the one in this process."""

from __future__ import annotations

import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dask_torch_data._shipped.chunks.results import Missing, Needed, Parts, labelled
from dask_torch_data._writer import values
from dask_torch_data._writer.layout import Layout, Whole
from dask_torch_data._writer.values import Block, Fields, Values


class Destination(ABC):
    """It is told the form of a row, is given blocks, and then makes the result."""

    group = 0  # the rows of a block that is quicker to put, if they are in order
    has_begun = False
    row: np.ndarray  # from then on: an array of no rows like those of the result

    def __init__(self, layout: Layout, fill: Values | None) -> None:
        self.layout, self.fill = layout, fill

    def begin(self, row: np.ndarray) -> None:
        """Learn the dtype and the trailing shape of the rows, and refuse them now if at all."""
        if self.fill is not None or self.layout.subset is not None:
            self._filler(row)
        if self.layout.table:
            self.layout.meta(row)
        self.row, self.has_begun = row, True

    def check_values(self, fields: Fields) -> None:  # noqa: B027
        """Refuse values that could not be put, which would fail all the rows of their block."""

    @abstractmethod
    def put(self, block: Block) -> None:
        """Store rows. This runs in the background, and keeps no reference to the arrays."""

    def check(self) -> None:  # noqa: B027
        """Raise if the write is known to have failed."""

    @abstractmethod
    def finish(self) -> Whole:
        """Return the whole result."""

    @abstractmethod
    def close(self, error: BaseException | None) -> None:
        """Free all that is not part of a finished result."""

    def _terms(self, overwrite: bool, ranks: int) -> dict[str, str]:
        """Return those of the arguments in which the ranks of any write must agree."""
        return {"fill": repr(self.fill), "overwrite": str(overwrite), "ranks": str(ranks)}

    @abstractmethod
    def _missing(self, needed: Sequence[Needed]) -> Mapping[int, Missing]:
        """Count the ``needed`` rows of each chunk that nobody wrote."""

    def _subset(self) -> np.ndarray | None:
        """Return a mask of the rows that any rank's dataset has, unless they may have all."""
        return self.layout.subset

    def _filler(self, row: np.ndarray) -> np.ndarray | None:
        """Return the row for those that need not be written, if there are any."""
        if self.fill is None and self._subset() is None:
            return None
        return values.filler(self.fill, row)

    def _row_if_none_came(self) -> np.ndarray:
        """With no values to go by, the rows are like ``fill``."""
        fill = np.nan if self.fill is None else self.fill
        return values.row_like(values.as_batch(0, fill)[1])

    def _complete(self) -> np.ndarray | None:
        """Refuse a result that lacks rows. Return the `_filler` for those that it may lack."""
        axis, filler = self.layout.axis, self._filler(self.row)
        needed: Sequence[Needed] = [self.fill is None] * len(axis.sizes)
        subset = self._subset() if self.fill is None else None
        if subset is not None:
            needed = np.split(subset, axis.stops[:-1])
        if missing := {chunk: own for chunk, own in self._missing(needed).items() if own.rows}:
            count = sum(own.rows for own in missing.values())
            total = axis.length if subset is None else subset.sum()
            raise ValueError(
                f"Every row needs a value, but {count:,} of {total:,} rows were not written, "
                f"starting with row {axis.starts[min(missing)] + missing[min(missing)].first:,}. "
                "Write every row, with no drop_last in the loader or its sampler, or pass fill=."
            )
        return filler


class LocalDestination(Destination):
    """Keeps the chunks in this process's memory."""

    def begin(self, row: np.ndarray) -> None:
        super().begin(row)
        self._name = f"written-{uuid.uuid4().hex}"
        self._parts = Parts(self._name, self.layout.axis.sizes.tolist(), row, {})

    def put(self, block: Block) -> None:
        by_chunk, offsets = self.layout.by_chunk(block.numbers)
        for chunk, places in by_chunk.items():
            self._parts.put(chunk, offsets[places], block.rows.take(places, 0))

    def finish(self) -> Whole:
        if not self.has_begun:
            self.begin(self._row_if_none_came())
        layout, filler = self.layout, self._complete()
        chunks: list[Any] = [self._parts.take(n, filler) for n in range(len(layout.axis.sizes))]
        if layout.table:
            pairs = zip(chunks, layout.indexes(layout.spans), strict=True)
            chunks = [labelled(rows, index, layout.column) for rows, index in pairs]
        return layout.collection(self._name, self.row, chunks)

    def close(self, error: BaseException | None) -> None:
        if self.has_begun:
            self._parts.clear()

    def _missing(self, needed: Sequence[Needed]) -> Mapping[int, Missing]:
        return {chunk: self._parts.missing(chunk, own) for chunk, own in enumerate(needed)}
