"""The tasks that stitch windows together, or add each up. They are sent to the workers as source.

A window's weights are a product of one factor for each axis. So windows are added up one axis at a
time. A window that is wholly NaN was skipped, and has no weight.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dask_torch_data._shipped.chunks.slide import Slide, restored

# For one axis: its number in the result, a `Slide` as a plain tuple, and a range of positions.
Along = tuple[int, tuple[int, ...], range]
# Some windows added up, their steps along each axis, and which of them were not skipped.
Sum = tuple[np.ndarray, list[np.ndarray], np.ndarray]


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
