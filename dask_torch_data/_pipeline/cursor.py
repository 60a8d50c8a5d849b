"""Follows reads along a tape, and keeps spans in flight ahead of them."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from dask_torch_data._pipeline.fetch import Span
from dask_torch_data._pipeline.index_buffer import Tape
from dask_torch_data._pipeline.reservation import Window

_SPANS = 4
_GROWTH = 16  # rows to be ahead by for each row read, so that a false start wastes little


@dataclasses.dataclass(slots=True)
class _Leg:
    span: Span
    key: bytes  # its indices as int64, which makes checking a batch one memcmp
    position: int
    used: int = 0  # bytes of the key


# A span, the rows to cut from it and, if they are its last, the follower to top up afterwards.
Part = tuple[Span, int, int, "Follower | None"]


class Follower:
    """Reads ahead for one iteration of a sampler, in one process.

    A reader takes ``batch`` indices every ``stride`` positions: loader workers take turns.

    Parameters
    ----------
    least, most : int
        How many rows to be ahead by at the start, and at most.
    """

    def __init__(
        self,
        tape: Tape,
        start: Callable[[np.ndarray], Span],
        least: int,
        most: int,
        readers: int,
        window: Window | None,
    ) -> None:
        self.tape, self.edition = tape, tape.edition
        self.batch = 0  # until a read has been recognised
        self.tray: dict[bytes, Any] = {}  # the next batches, claimed and ready, by their indices
        self._start, self._least, self._most = start, least, most
        self._readers, self._window = readers, window
        self._spans = _SPANS // 2 if window else _SPANS  # each costs a pool's scheduler three calls
        self._legs: deque[_Leg] = deque()
        self._stride = self._planned = self._served = 0
        self._last_seen = self._last_step = -1
        self._steady = True  # until a read has found the tray to be of no use

    def claim(self, key: bytes) -> list[Part] | None:
        """Return where the rows are if ``key`` holds the very next indices, and move past them."""
        if not self._legs or not key:
            return None
        leg = self._legs[0]
        if self.tray:
            self._put_back(leg, key)
        if leg.key.startswith(key, leg.used):
            return [self._use(leg, len(key))]
        sizes, rest = [], memoryview(key)
        for leg in self._legs:
            sizes.append(size := min(len(rest), len(leg.key) - leg.used))
            if not leg.key.startswith(rest[:size], leg.used):
                return None
            if not (rest := rest[size:]):
                return [self._use(self._legs[0], size) for size in sizes]
        return None

    def claim_more(self, span: Span, most: int) -> tuple[int, list[bytes]]:
        """Move past the next batches if they are in ``span``. Return their first row and keys.

        Its last batch is left for `claim`, since that one starts the next span.
        """
        if not (self._steady and self._legs) or (leg := self._legs[0]).span is not span:
            return 0, []
        first, size = leg.used, 8 * self.batch
        keys = [leg.key[at : at + size] for at in range(first, len(leg.key) - size, size)[:most]]
        if len(set(keys)) < len(keys):  # the tray holds one of each
            return 0, []
        leg.used += len(keys) * size
        return first >> 3, keys

    def seek(self, indices: np.ndarray) -> bool:
        """Start again at ``indices``, if they show that reads have moved there for good."""
        size, tape = len(indices), self.tape
        turn = size * self._readers
        if self.batch and tape.has(indices, position := self._position()):
            return self._restart(position, size, self._stride // self.batch * size)
        expected = self._last_seen + turn if self._last_seen >= 0 else 0
        found = expected if tape.has(indices, expected) else tape.find(indices)
        if found is None:
            return False
        first_sight = self._last_seen < 0
        step, self._last_seen = found - self._last_seen, found
        step, before, self._last_step = -1 if first_sight else step, self._last_step, step
        if first_sight and found == 0 and self._readers == 1 and not self.batch:
            return self._restart(0, size, size)
        regular = step == turn or (step == before and step > 0 and step % turn == 0)
        if regular and (self._readers == 1 or tape.dealt_evenly):
            return self._restart(found, size, step)
        if self._window and self._readers > 1 and not self._legs:
            self._window.move(found, 2 * turn)
        return False

    def warm_up(self, batch: int, rows: int) -> None:
        """Fetch the first ``rows`` before any has been read."""
        self.batch = self._stride = batch
        self._least = self._most
        self._plan(min(rows, self._most // 2) // batch * batch, _SPANS // 2)

    def top_up(self) -> None:
        if self._window:
            self._window.move(self._position(), 2 * self._stride)
        self._plan(
            max(min(max(self._least, _GROWTH * self._served), self._most), 2 * self.batch),
            self._spans,
        )

    @property
    def arrived(self) -> bool:
        """Whether everything on the tape has been read."""
        return not self._legs and self._planned >= self.tape.end

    def stop(self) -> None:
        self._drop_legs()
        if self._window:
            self._window.close()

    def _put_back(self, leg: _Leg, key: bytes) -> None:
        """Undo `claim_more` if ``key`` begins as the tray does, but is another kind of read."""
        if leg.key.startswith(key[: 8 * self.batch], leg.used - 8 * self.batch * len(self.tray)):
            self._steady = False
            # Each by a pop, since another thread may be taking it, and no row is handed over twice.
            while self.tray.pop(leg.key[leg.used - 8 * self.batch : leg.used], None):
                leg.used -= 8 * self.batch
            self.tray = {}

    def _use(self, leg: _Leg, nbytes: int) -> Part:
        self.tray = {}  # any batch that was left there has been passed over
        start = leg.used
        leg.used = stop = start + nbytes
        if stop < len(leg.key):
            return leg.span, start >> 3, stop >> 3, None
        self._legs.popleft()
        self._served += stop >> 3
        return leg.span, start >> 3, stop >> 3, self

    def _position(self) -> int:
        if not self._legs:
            return self._planned
        batches, rows = divmod(self._legs[0].used >> 3, self.batch)
        return self._legs[0].position + batches * self._stride + rows

    def _restart(self, position: int, batch: int, stride: int) -> bool:
        if self._legs:  # they were fetched for nothing, so be more careful
            self._least = self._served = 0
        self._drop_legs()
        self._planned, self.batch, self._stride = position, batch, stride
        self.top_up()
        return True

    def _drop_legs(self) -> None:
        self.tray = {}
        while self._legs:
            self._legs.pop().span.cancel()

    def _plan(self, ahead: int, spans: int) -> None:
        """Start spans until about ``ahead`` rows are in flight or waiting to be read."""
        batch, stride = self.batch, self._stride
        wanted = max(ahead // spans // batch, 1)
        room = ahead - sum(len(leg.key) - leg.used for leg in self._legs) // 8
        while room >= wanted * batch:
            position = self._planned
            batches = min(wanted, (self.tape.end - position + stride - batch) // stride)
            if batches > 0:
                indices = self.tape.read(position, position + (batches - 1) * stride + batch)
            else:  # the epoch's last batch may be short
                indices = self.tape.read(position, position + batch)
            if not len(indices):
                return
            self._planned += batches * stride if batches > 0 else len(indices)
            if stride > batch:
                indices = indices[np.arange(len(indices)) % stride < batch]
            self._legs.append(_Leg(self._start(indices), indices.tobytes(), position))
            room -= len(indices)
