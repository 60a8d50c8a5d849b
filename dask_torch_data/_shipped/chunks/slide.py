"""Where windows lie along an axis, as a `Slide` or in `Runs`, and the tasks that add them up.

A window's weights are a product of one factor for each axis. So windows are added up one axis at a
time. A window that is wholly NaN was skipped, and has no weight.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

Ints = np.ndarray | np.integer | int

# For one axis: its number in the result, a `Slide` as a plain tuple, and a range of positions.
Along = tuple[int, tuple[int, ...], range]
# Some windows added up, their steps along each axis, and which of them were not skipped.
Sum = tuple[np.ndarray, list[np.ndarray], np.ndarray]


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


def weighted_sum(
    values: np.ndarray, first: int, steps: Sequence[range], axes: Sequence[Along], blend: str
) -> Sum:
    """Add up a box of windows over the positions in ``axes``.

    The windows are those at ``steps`` along each axis, and begin at row ``first`` of ``values``.
    """
    counts = list(map(len, steps))
    total = values[first : first + math.prod(counts)]
    if np.ma.isMaskedArray(total):
        total = np.ma.filled(total.astype(_wide(total.dtype)), np.nan)
    total = total.reshape(*counts, *values.shape[1:])

    slides = [Slide(*slide) for _, slide, _ in axes]
    wanted, picks = [], []
    for own, slide, (_, _, positions) in zip(steps, slides, axes, strict=True):
        over = slide.steps_over(positions.start, positions.stop)
        low = max(over.start, own.start)
        high = max(min(over.stop, own.stop), low)
        wanted.append(np.arange(low, high))
        picks.append(slice(low - own.start, high - own.start))
    total = total[tuple(picks)]
    within = tuple(range(len(counts), total.ndim))
    skipped = np.isnan(total).all(within)
    if skipped.any():
        total = np.where(np.expand_dims(skipped, within), 0, total)

    for number, (axis, _, positions) in enumerate(axes):
        later = len(axes) - number - 1  # the axes of steps that are still to be added up
        windows = np.moveaxis(total, 1 + later + axis, 1)
        added = _overlap_add(windows, slides[number], wanted[number], positions, blend)
        total = np.moveaxis(added, 0, later + axis)
    return total, wanted, ~skipped


def weighted_mean(
    sums: Sequence[Sum],
    places: Sequence[tuple[slice, ...]],
    shape: tuple[int, ...],
    dtype: np.dtype,
    axes: Sequence[Along],
    blend: str,
) -> np.ndarray:
    """Return a chunk of the result, from the weighted sums that belong at ``places`` in it."""
    total = np.zeros(shape, _wide(dtype))
    over = [Slide(*slide).steps_over(own.start, own.stop) for _, slide, own in axes]
    weights = np.zeros(list(map(len, over)))  # of each window, and in the end of each position
    with np.errstate(invalid="ignore"):
        for place, (part, steps, counted) in zip(places, sums, strict=True):
            total[place] += part
            box = (own - every.start for own, every in zip(steps, over, strict=True))
            weights[np.ix_(*box)] = counted
        for (_, fields, positions), every in zip(axes, over, strict=True):
            slide = Slide(*fields)
            windows = np.broadcast_to(
                weights[:, None], (len(every), slide.size, *weights.shape[1:])
            )
            added = _overlap_add(windows, slide, np.array(every, np.int64), positions, blend)
            weights = np.moveaxis(added, 0, -1)
        weights[weights == 0] = np.nan
        moving = [axis for axis, _, _ in axes]
        np.moveaxis(total, moving, range(-len(axes), 0))[...] /= weights
    return total.astype(dtype, copy=False)


def window_sums(
    chunks: Sequence[np.ndarray], axis: int, first: int, fields: tuple[object, ...]
) -> np.ndarray:
    """Add up each window along one axis of consecutive chunks, which begin at ``first``."""
    slide = restored(fields)
    if any(map(np.ma.isMaskedArray, chunks)):
        chunks = [np.ma.filled(one.astype(_wide(one.dtype)), np.nan) for one in chunks]
    values = np.moveaxis(np.concatenate(chunks, axis) if chunks[1:] else chunks[0], axis, 0)
    length = slide.end - first if isinstance(slide, Slide) else len(values)
    total = np.zeros((slide.steps, *values.shape[1:]), _wide(values.dtype))
    places = slide.positions(np.arange(slide.steps)) - first
    with np.errstate(invalid="ignore"):
        if slide.steps > slide.size:  # loop over the fewer
            for own in places.T:
                own = own[own < length]
                total[: len(own)] += values[own]
        else:
            for step, own in enumerate(places):
                total[step] = values[own[own < length]].sum(0, total.dtype)
    return np.moveaxis(total, 0, axis)


def _overlap_add(
    windows: np.ndarray, slide: Slide, steps: np.ndarray, positions: range, blend: str
) -> np.ndarray:
    """Merge the first two axes, which count windows and their elements, into one of positions."""
    total = np.zeros((len(positions), *windows.shape[2:]), _wide(windows.dtype))
    targets = slide.positions(steps) - positions.start
    length = max(min(len(positions), slide.end - positions.start), 0)
    weights = np.broadcast_to(_weights(slide.size, blend), targets.shape)
    if len(steps) > slide.size:  # no row or column repeats a target, so loop over the fewer
        windows, targets, weights = windows.swapaxes(0, 1), targets.T, weights.T
    with np.errstate(invalid="ignore"):
        for line, target, weight in zip(windows, targets, weights, strict=True):
            inside = slice(*target.searchsorted([0, length]))
            total[target[inside]] += line[inside] * weight[inside].reshape(
                -1, *[1] * (line.ndim - 1)
            )
    return total


def _weights(size: int, blend: str) -> np.ndarray:
    if blend == "mean":
        return np.ones(size)
    # Taken at the middle of each element, so that none is zero and the grid's edges keep a value.
    return np.sin(np.pi * (np.arange(size) + 0.5) / size) ** 2


def _wide(dtype: np.dtype) -> np.dtype:
    """Return the type to add in, so that single precision comes back with no rounding error."""
    return np.result_type(dtype, np.float64)
