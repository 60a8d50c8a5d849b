"""Writes a sampler's indices to an index buffer, as rows of the Dask datasets under it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from dask_torch_data._pipeline.index_buffer import IndexWriter, Limits
from dask_torch_data._pipeline.nested import Nested

# An epoch that may never come is fetched up to this fraction of the run of epochs before it.
_WARM_SHARE = 32


class Publisher:
    """Publishes one iteration of a sampler.

    Attributes
    ----------
    lookahead : int
        How many indices to publish before they are handed out. With 0, nobody reads ahead.
    """

    def __init__(
        self,
        dataset: Any,
        ranks: int = 1,
        pool_bytes: int | None = None,
        loaded_per_row: float | None = None,
    ) -> None:
        self._nested = Nested(dataset)
        self._buffer: IndexWriter | None = None
        self.lookahead = self._earlier = 0  # the second counts the epochs that led up to this one
        self.limits: Limits | None = None
        if len(group := self._nested.group):
            self.limits = limits = group.limits(ranks, pool_bytes, loaded_per_row)
            self._buffer = IndexWriter([reader.id for reader in group.readers], limits)
            self.lookahead = limits.lookahead

    def publish(self, indices: np.ndarray) -> int:
        """Write the next indices, and return the buffer's position after them."""
        if self._buffer is None:
            return 0
        # An index that a Subset cannot resolve is left for the read to raise.
        with contextlib.suppress(IndexError):
            self._buffer.write(self._nested.ours(self._nested.flatten(indices)))
        return self._buffer.end

    def hand_out(self, position: int) -> None:
        if self._buffer:
            self._buffer.hand_out(position)

    def end(self, *, is_complete: bool) -> None:
        """Say that no more will be handed out. A finalizer may call this."""
        if self._buffer:
            (self._buffer.finish if is_complete else self._buffer.close)()

    def successor(self) -> Callable[[Publisher], None] | None:
        """Return a function that starts on the next iteration's rows, if that would pay."""
        if not (self._buffer and (on_next := self._buffer.on_next)):
            return None
        published = self._earlier + self._buffer.end

        def begin(coming: Publisher) -> None:
            coming._earlier = published
            if coming._buffer:
                on_next(coming._buffer, published // _WARM_SHARE)

        return begin
