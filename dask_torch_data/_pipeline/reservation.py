"""Keeps in memory the on-demand chunks that a reader's coming rows need."""

from __future__ import annotations

import uuid
from collections import deque
from collections.abc import Callable

import numpy as np

from dask_torch_data._backends.base import OnDemandBackend
from dask_torch_data._pipeline.index_buffer import Tape

_STEPS = 8


class Window:
    """A lease on the chunks of the next stretch of a tape.

    Parameters
    ----------
    chunks_of : callable
        Gives the chunks that some of the tape's indices need.
    lasting : set of int
        Chunks to keep to the end once they have been needed.
    shared : bool
        Whether other readers, which may be a little behind, need the same chunks.
    """

    def __init__(
        self,
        tape: Tape,
        pool: OnDemandBackend,
        pool_bytes: int,
        chunks_of: Callable[[np.ndarray], np.ndarray],
        lasting: set[int],
        shared: bool,
    ) -> None:
        self._tape, self._pool, self._pool_bytes = tape, pool, pool_bytes
        self._chunks_of, self._lasting = chunks_of, lasting
        self._spare = pool_bytes // 2 if shared else 0
        self._holder = uuid.uuid4().hex
        self._steps: deque[tuple[int, list[int]]] = deque()  # where each ends, and its chunks
        self._kept: dict[int, None] = {}
        self._seen = 0
        self._leased = False

    def move(self, position: int, at_least: int) -> None:
        """Lease what is needed from ``position`` on, for ``at_least`` that many rows."""
        while self._steps and self._steps[0][0] <= position:
            self._steps.popleft()
        if not self._steps:
            self._seen = position
        reach = self._tape.lookahead + at_least
        step = max(self._tape.lookahead // _STEPS, at_least // 2, 1)
        while self._seen < position + reach:
            if not len(indices := self._tape.read(self._seen, self._seen + step)):
                break
            self._seen += len(indices)
            self._steps.append((self._seen, self._chunks_of(indices).tolist()))
        if not self._steps:
            return self.close()
        chunks = list(dict.fromkeys(chunk for _, chunks in self._steps for chunk in chunks))
        # A block order never reaches this limit. An exact shuffle would need every chunk.
        fitting = self._pool.nbytes[chunks].cumsum().searchsorted(2 * self._pool_bytes, "right")
        self._kept.update(dict.fromkeys(self._lasting.intersection(chunks)))
        self._leased = True
        self._pool.lease(self._holder, [*chunks[:fitting], *self._kept], self._spare)

    def close(self) -> None:
        if self._leased:
            self._leased = False
            self._pool.lease(self._holder, [], None)
