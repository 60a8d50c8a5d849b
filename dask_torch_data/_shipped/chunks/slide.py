"""Where windows lie along one axis."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np


class Slide(NamedTuple):
    """Windows at ``steps`` places between ``start`` and ``stop``.

    A window's *origin* is the position of its first element. Origins are ``stride`` apart, except
    that a last window which would pass ``stop`` is moved back to end there.
    """

    start: int
    stop: int
    size: int
    stride: int
    dilation: int
    steps: int

    @classmethod
    def whole(cls, length: int) -> Slide:
        """Return one window that is the whole axis."""
        return cls(0, length, length, 1, 1, 1)

    @property
    def reach(self) -> int:
        """The distance from a window's first element to past its last."""
        return (self.size - 1) * self.dilation + 1

    def origins(self, steps: Any) -> Any:
        return np.minimum(self.start + steps * self.stride, self.stop - self.reach)

    def positions(self, steps: Any) -> np.ndarray:
        """Return the positions of these windows' elements, along a new last axis."""
        return self.origins(steps)[..., None] + np.arange(self.size) * self.dilation

    def steps_before(self, positions: Any) -> Any:
        """Return how many windows have their origin before each position."""
        steps = np.clip(-((self.start - positions) // self.stride), 0, self.steps)
        return np.where(positions > self.stop - self.reach, self.steps, steps)

    def steps_over(self, start: int, stop: int) -> range:
        """Return the windows that begin before ``stop`` and end after ``start``."""
        return range(*self.steps_before(np.array([start - self.reach + 1, stop])).tolist())
