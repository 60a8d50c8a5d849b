"""Where windows lie along one axis: evenly, as a `Slide`, or in `Runs` between gaps."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

Ints = np.ndarray | np.integer | int


class Slide(NamedTuple):
    """Windows at ``steps`` places between ``start`` and ``stop``.

    A window's *origin* is the position of its first element. Origins are ``stride`` apart, except
    that a last window which would pass ``stop`` is moved back to end there. The last ``padding``
    positions before ``stop`` are not the source's.
    """

    start: int
    stop: int
    size: int
    stride: int
    dilation: int
    steps: int
    padding: int = 0

    @classmethod
    def whole(cls, length: int) -> Slide:
        """Return one window that is the whole axis."""
        return cls(0, length, length, 1, 1, 1)

    @classmethod
    def singles(cls, length: int) -> Slide:
        """Return a window for each position."""
        return cls(0, length, 1, 1, 1, length)

    @property
    def reach(self) -> int:
        """The distance from a window's first element to past its last."""
        return (self.size - 1) * self.dilation + 1

    @property
    def end(self) -> int:
        """The position at which padding begins."""
        return self.stop - self.padding

    def origins(self, steps: Ints) -> np.ndarray:
        return np.minimum(self.start + steps * self.stride, self.stop - self.reach)

    def positions(self, steps: Ints) -> np.ndarray:
        """Return the positions of these windows' elements, along a new last axis."""
        return self.origins(steps)[..., None] + np.arange(self.size) * self.dilation

    def spans(self, steps: Ints) -> tuple[np.ndarray, np.ndarray]:
        """Return the first and last position of each stretch that is read, on a new last axis."""
        first = self.origins(steps)[..., None]
        return first, np.minimum(first + self.reach, self.end) - 1

    def steps_before(self, positions: np.ndarray) -> np.ndarray:
        """Return how many windows have their origin before each position."""
        steps = np.clip(-((self.start - positions) // self.stride), 0, self.steps)
        return np.where(positions > self.stop - self.reach, self.steps, steps)

    def steps_over(self, start: int, stop: int) -> range:
        """Return the windows that begin before ``stop`` and end after ``start``."""
        return range(*self.steps_before(np.array([start - self.reach + 1, stop])).tolist())

    def part(self, start: int, stop: int) -> Slide:
        """Return the windows from step ``start`` to ``stop``."""
        return self._replace(start=self.start + start * self.stride, steps=stop - start)


class Runs(NamedTuple):
    """Windows whose elements lie at ``offsets`` from their origins, in runs of even ``stride``.

    Attributes
    ----------
    before : array of int
        How many windows come before each run, and then how many there are in all.
    firsts : array of int
        The origin of each run's first window.
    groups : array of int
        The group of each offset. Offsets that follow each other with none between are one group.
    shifts : array of int
        For each run and group, what to add to the offsets where gaps lie between the groups.
    """

    before: np.ndarray
    firsts: np.ndarray
    stride: int
    offsets: np.ndarray
    groups: np.ndarray
    shifts: np.ndarray

    @property
    def steps(self) -> int:
        return int(self.before[-1])

    @property
    def size(self) -> int:
        return len(self.offsets)

    def origins(self, steps: Ints) -> np.ndarray:
        return self._located(steps)[1]

    def positions(self, steps: Ints) -> np.ndarray:
        run, origins = self._located(steps)
        if (shifts := self.shifts.take(run, 0)).any():
            return origins[..., None] + (shifts[..., self.groups] + self.offsets)
        return origins[..., None] + self.offsets

    def spans(self, steps: Ints) -> tuple[np.ndarray, np.ndarray]:
        order = self.offsets.argsort()
        is_last = np.append(np.diff(self.offsets[order]) > 1, True)
        first, last = order[np.roll(is_last, 1)], order[is_last]
        return self.only(first).positions(steps), self.only(last).positions(steps)

    def steps_before(self, positions: np.ndarray) -> np.ndarray:
        run = np.maximum(self.firsts.searchsorted(positions) - 1, 0)
        steps = self.before[run] - (self.firsts[run] - positions) // self.stride
        return np.clip(steps, self.before[run], self.before[run + 1])

    def part(self, start: int, stop: int) -> Runs:
        low, high = self.before.searchsorted([start, stop - 1], "right").tolist()
        before = self.before[low - 1 : high + 1].clip(start, stop)
        firsts, shifts = self.origins(before[:-1]), self.shifts[low - 1 : high]
        return self._replace(before=before - start, firsts=firsts, shifts=shifts)

    def only(self, elements: np.ndarray | list[int]) -> Runs:
        """Return the same windows with only some of their elements."""
        return self._replace(offsets=self.offsets[elements], groups=self.groups[elements])

    def even_pieces(self) -> list[tuple[int, int, int]]:
        """Divide a window into evenly spaced elements. Return each first, size and dilation."""
        pieces: list[tuple[int, int, int]] = []
        for element, distance in enumerate(np.diff(self.offsets, prepend=self.offsets[0]).tolist()):
            if distance > 0 and (pieces[-1][1] == 1 or pieces[-1][2] == distance):
                earlier, own = self.groups[element - 1 : element + 1]
                if earlier == own or np.array_equal(self.shifts[:, earlier], self.shifts[:, own]):
                    pieces[-1] = pieces[-1][0], pieces[-1][1] + 1, distance
                    continue
            pieces.append((element, 1, 1))
        return pieces

    def _located(self, steps: Ints) -> tuple[Ints, np.ndarray]:
        run = self.before.searchsorted(steps, "right") - 1 if len(self.firsts) > 1 else 0
        return run, self.firsts[run] + (steps - self.before[run]) * self.stride


Placement = Slide | Runs  # of the windows along one axis


def restored(fields: tuple[Any, ...]) -> Placement:
    """Undo ``tuple(slide)``, in which form it travels, since workers lack our classes."""
    return Runs(*fields) if isinstance(fields[0], np.ndarray) else Slide(*fields)
