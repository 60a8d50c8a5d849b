"""Keeps in memory the on-demand chunks that a sampler's coming rows need."""

from __future__ import annotations

import uuid
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from dask_torch_data._pipeline.index_buffer import IndexBuffer

_STEPS = 8  # in which the reservation moves through one lookahead


class Pool(Protocol):
    def reserve(self, owner: str, chunks: Sequence[int], spare: int | None) -> None: ...


class Chunk(NamedTuple):
    pool: Pool
    number: int
    nbytes: int
    is_kept: bool  # to the end, because it belongs to a small source such as the labels


class Chunks(Protocol):
    on_demand: bool
    row_bytes: float

    def chunks(self, indices: np.ndarray, pool_bytes: int) -> list[Chunk]:
        """Return the on-demand chunks that these rows come from. Others are ignored."""


class ChunkReservation:
    """Holds the chunks of the next stretch of an index buffer, which starts their loading."""

    def __init__(self, buffer: IndexBuffer, reader: Chunks, workers: int) -> None:
        self._buffer, self._reader = buffer, reader
        # Other ranks and loader workers may be a little behind, and need the chunks just passed.
        is_shared = buffer.limits.ranks > 1 or workers > 1
        self._spare = buffer.limits.pool_bytes // 2 if is_shared else 0
        self._owner = uuid.uuid4().hex
        self._steps: deque[tuple[int, list[Chunk]]] = deque()  # where each ends, and its chunks
        self._seen = 0
        self._kept: dict[Chunk, None] = {}
        self._pools: list[Pool] = []

    def move(self, position: int, extra: int) -> None:
        """Reserve what is needed from ``position`` on, for the lookahead and ``extra`` rows."""
        lookahead, _, pool_bytes, _ = self._buffer.limits
        while self._steps and self._steps[0][0] <= position:
            self._steps.popleft()
        if not self._steps:
            self._seen = position
        step = max(lookahead // _STEPS, extra // 2, 1)
        while self._seen < position + lookahead + extra:
            if not len(indices := self._buffer.read(range(self._seen, self._seen + step))):
                break
            self._seen += len(indices)
            self._steps.append((self._seen, self._reader.chunks(indices, pool_bytes)))
        if not self._steps:
            return self.close()
        chunks = list(dict.fromkeys(chunk for _, chunks in self._steps for chunk in chunks))
        self._kept.update((chunk, None) for chunk in chunks if chunk.is_kept)
        # A block order never reaches this limit. An exact shuffle would need every chunk.
        fitting = np.cumsum([chunk.nbytes for chunk in chunks]).searchsorted(
            2 * pool_bytes, "right"
        )
        self._reserve([*chunks[:fitting], *self._kept], self._spare)

    def close(self) -> None:
        self._reserve([], None)

    def _reserve(self, chunks: list[Chunk], spare: int | None) -> None:
        numbers: dict[Pool, list[int]] = {pool: [] for pool in self._pools}
        for chunk in chunks:
            numbers.setdefault(chunk.pool, []).append(chunk.number)
        self._pools = [pool for pool in numbers if numbers[pool]]
        for pool, own in numbers.items():
            pool.reserve(self._owner, own, spare and spare // len(numbers))
