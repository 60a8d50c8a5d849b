"""The indices that a sampler is about to hand out, in memory that loader workers share."""

from __future__ import annotations

import multiprocessing
from typing import Any

import numpy as np

_SLACK = 1 << 17  # room for what the loader has drawn and not yet read
_FIELDS = _EDITION, _END, _OPEN, _LOOKAHEAD, _SHARED, _DEALT = range(6)


class Tape:
    """A ring of indices, at positions counted from the start of an iteration.

    Only the sampler writes, and nobody locks: a torn read is just one more wrong guess.
    """

    def __init__(self, room: int, shared: Any = None) -> None:
        self.room = room  # the largest lookahead that fits
        if shared is None:
            shared = multiprocessing.RawArray("q", len(_FIELDS) + 2 * room + _SLACK)
        self._shared = shared
        self._head = memoryview(shared).cast("B").cast("q")
        self._ring = np.frombuffer(shared, np.int64)[len(_FIELDS) :]

    def __reduce__(self) -> tuple[Any, ...]:
        return Tape, (self.room, self._shared)

    @property
    def edition(self) -> int:
        """A number that is new for each iteration, and 0 when there is none."""
        return self._head[_EDITION] * self._head[_OPEN]

    @property
    def end(self) -> int:
        return self._head[_END]

    @property
    def lookahead(self) -> int:
        """How far the sampler writes ahead of what it has handed out."""
        return self._head[_LOOKAHEAD]

    @property
    def shared(self) -> bool:
        """Whether other ranks are going through the same chunks."""
        return bool(self._head[_SHARED])

    @property
    def dealt_evenly(self) -> bool:
        """Whether loader workers get equal runs of it in turn, so each can foresee its own."""
        return bool(self._head[_DEALT])

    def open(self, lookahead: int, *, shared: bool, dealt_evenly: bool) -> None:
        head = self._head
        head[_END], head[_LOOKAHEAD] = 0, lookahead
        head[_SHARED], head[_DEALT] = shared, dealt_evenly
        head[_EDITION] += 1
        head[_OPEN] = 1

    def close(self) -> None:
        self._head[_OPEN] = 0

    def write(self, indices: np.ndarray) -> None:
        end, size = self.end + len(indices), len(self._ring)
        indices = indices[-size:]
        start = (end - len(indices)) % size
        fits = min(len(indices), size - start)
        self._ring[start : start + fits] = indices[:fits]
        self._ring[: len(indices) - fits] = indices[fits:]
        self._head[_END] = end

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return a copy of the indices from ``start``, or none if they have been overwritten."""
        size, stop = len(self._ring), min(stop, self.end)
        if not max(self.end - size, 0) <= start < stop:
            return self._ring[:0]
        first = self._ring[start % size : start % size + stop - start]
        return np.concatenate([first, self._ring[: stop - start - len(first)]])

    def has(self, indices: np.ndarray, position: int) -> bool:
        return np.array_equal(self.read(position, position + len(indices)), indices)

    def find(self, indices: np.ndarray) -> int | None:
        end, size = self.end, len(self._ring)
        slots = (self._ring[: min(end, size)] == indices[0]).nonzero()[0][:16]
        positions = np.sort(end - 1 - (end - 1 - slots) % size).tolist()
        return next((position for position in positions if self.has(indices, position)), None)
