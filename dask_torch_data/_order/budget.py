"""Batches of similar lengths within a budget of tokens, cut from an order and dealt to the ranks.

The order is taken a window at a time. A window's rows are sorted by length and cut into batches,
which are shuffled. Laid end to end, the batches are the window in another order, so a state still
counts rows. Rank ``r`` of ``n`` takes batches ``r, r + n, r + 2n, ...``.

A row costs the part of a batch that it takes among rows of its own length. Cutting needs at most
``1 + ln(largest / smallest batch)`` batches more than the window's cost, and some are halved to
make it just that many. So epochs with the same rows have the same number of batches.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from dask_torch_data._order.hashing import hash64, shuffled
from dask_torch_data._order.modes import Order, Shard
from dask_torch_data._order.steps import Steps, rows_of_batches, spare_distances

_BATCHES, _FEWEST_ROWS, _MOST_ROWS = 512, 2**14, 2**18  # in a window
_WHOLE = 2**32  # the cost of one batch
_HELD_ROUNDS = 4  # that wait for the next window, since the last ones may have to be halved

Tail = Literal["pad", "split", "drop", "keep"]


class Window(NamedTuple):
    """Where a window begins, and the cost that those before it have left over."""

    first: int
    carry: int = 0


class Draws(NamedTuple):
    """What is random in an epoch's batches."""

    key: int
    is_shuffled: bool
    has_spares: bool = False


class _Filled(NamedTuple):
    window: Window
    rows: np.ndarray
    lengths: np.ndarray
    batches: int


class Budget:
    """A batch's rows times its longest length are at most ``max_tokens``."""

    def __init__(self, lengths: np.ndarray, max_tokens: int, most_rows: int | None) -> None:
        longest, shortest = int(lengths.max(initial=1)), int(lengths.min()) if len(lengths) else 1
        if longest > max_tokens:
            raise ValueError(
                f"Each row must fit in max_tokens={max_tokens}, but row {lengths.argmax()} has "
                f"length {longest}. Pass max_tokens={longest} or more, or leave the long rows out "
                "with subset. If a transform shortens them, pass the new lengths as an array."
            )
        self.lengths, self.max_tokens = lengths, max_tokens
        self._dtype = np.min_scalar_type(longest)  # NumPy sorts 16 bits much faster than more
        total = checksum = 0
        for start in range(0, len(lengths), _MOST_ROWS):
            part = lengths[start : start + _MOST_ROWS].astype(self._dtype.newbyteorder("<"))
            total, checksum = total + int(part.sum()), zlib.crc32(part.data, checksum)
        rows = _BATCHES * max_tokens * len(lengths) // max(total, 1)
        self._width = min(max(rows, _FEWEST_ROWS), _MOST_ROWS, most_rows or _MOST_ROWS)
        ratio = -(-(max_tokens // max(shortest, 1)) // (max_tokens // longest))
        self._slack = _WHOLE + _WHOLE * (ratio - 1).bit_length() * 7 // 10
        self.facts = {"max_tokens": max_tokens, "lengths": checksum, "window": self._width}

    def count(self, order: Order, size: int) -> int:
        """Return the number of batches in an epoch, before any are added for the ranks."""
        return sum(filled.batches for filled in self._filled(order, size, Window(0)))

    def positions(self, order: Order, size: int, window: Window, draws: Draws) -> np.ndarray:
        """Return a window's positions as its batches have them."""
        return self._batched(next(self._filled(order, size, window)), draws)[0][:, 1]

    def deal(
        self, order: Order, shard: Shard, tail: Tail, window: Window, draws: Draws
    ) -> Iterator[tuple[Window, Steps, np.ndarray]]:
        """For each window, yield more of this rank's batches, and the position after each round."""
        size, start, rank, ranks = shard.size, shard.start, shard.rank, shard.ranks
        held, borders = list[np.ndarray](), np.array([window.first])
        for filled in self._filled(order, size, window) if start < size else ():
            table, cuts = self._batched(filled, draws)
            borders = np.append(borders, filled.window.first + cuts[1:])
            table = np.concatenate([*held, table])
            first = borders[-1] - len(table)
            borders = borders[max(borders.searchsorted(start, "right") - 1, 0) :]
            count = max((len(borders) - 1) // ranks - _HELD_ROUNDS, 0) * ranks
            if is_last := borders[-1] == size:
                borders = _evened(borders, start, ranks, tail)
                again, width = np.arange(size, borders[-1]), table.shape[1]
                rows = order(np.arange(min(len(again) + width, size)))  # and their spares
                repeated = rows.take((again - size)[:, None] + np.arange(width), mode="wrap")
                repeated[:, 1] = again
                table, count = np.concatenate([table, repeated]), len(borders) - 1
            dealt, borders = borders[: count + 1].clip(start), borders[count:]
            picks, own = rows_of_batches(dealt - first, slice(rank, None, ranks))
            ends = dealt[ranks::ranks]
            if is_last and count:
                ends = np.append(ends[: (count - 1) // ranks], size)
            steps = Steps(table[picks, 0], table[picks, 1], own, draws.key, None, table[picks, 2:])
            yield filled.window, steps, ends[: len(steps)]
            held = [table[borders[0] - first :]]

    def _filled(self, order: Order, size: int, window: Window) -> Iterator[_Filled]:
        while (first := window.first) < size:
            end = size if 2 * (size - first) < 3 * self._width else first + self._width
            rows = order(np.arange(first, end))
            lengths = np.maximum(self.lengths[rows].astype(self._dtype), 1)
            cost = -int((-_WHOLE // (self.max_tokens // lengths.astype(np.int64))).sum())
            batches, carry = divmod(window.carry + cost + self._slack, _WHOLE)
            if len(rows) == size:  # one window is the same in every epoch
                batches = len(self._cuts(np.sort(lengths)[::-1])) - 1
            yield _Filled(window, rows, lengths, min(batches, len(rows)))
            window = Window(end, carry)

    def _batched(self, filled: _Filled, draws: Draws) -> tuple[np.ndarray, np.ndarray]:
        """Return a line with each row's index, position and spares, and the batches' borders."""
        by_length = (~filled.lengths).argsort(kind="stable")
        borders = self._cuts(filled.lengths[by_length])
        borders = _halved(borders, filled.batches + 1 - len(borders))
        table = np.column_stack([filled.rows[by_length], by_length + filled.window.first])
        if not draws.is_shuffled:
            return table, borders
        if draws.has_spares:  # from the first row on that is short enough for its batch
            sizes, negated = np.diff(borders), -filled.lengths[by_length].astype(np.int64)
            first = negated.searchsorted(-(self.max_tokens // sizes)).repeat(sizes)[:, None]
            spares = np.arange(len(table))[:, None] + spare_distances(_MOST_ROWS, draws.key)
            table = np.hstack([table, table[(spares - first) % (len(table) - first) + first, 0]])
        own_key = hash64(np.array([filled.window.first]), np.uint64(draws.key))[0]
        picks, borders = rows_of_batches(borders, shuffled(len(borders) - 1, own_key))
        return table.take(picks, 0), borders

    def _cuts(self, descending: np.ndarray) -> np.ndarray:
        borders = [0]
        while (first := borders[-1]) < len(descending):
            borders.append(min(first + self.max_tokens // int(descending[first]), len(descending)))
        return np.array(borders)


def _evened(borders: np.ndarray, start: int, ranks: int, tail: Tail) -> np.ndarray:
    """Make the last round whole. Batches beyond the order's end repeat one row each."""
    if tail == "keep":
        return borders
    if tail == "drop":
        return borders[: (len(borders) - 1) // ranks * ranks + 1]
    borders = _halved(borders, -(len(borders) - 1) % ranks, start)
    if (lacking := -(len(borders) - 1) % ranks) and tail == "split":
        raise ValueError(
            f"Each row should come once, and each rank make as many steps as the others, but the "
            f"last {len(borders) - 1:,} batches have one row each, and there are {ranks} ranks. "
            "Pass pad=True to repeat the first rows, or pad=False if the ranks do not communicate "
            "inside the loop."
        )
    return np.append(borders, borders[-1] + 1 + np.arange(lacking))


def _halved(borders: np.ndarray, count: int, start: int = 0) -> np.ndarray:
    """Make up to ``count`` more cuts after ``start``, by halving batches from the last one on.

    A cut does not depend on ``start``, so a resume among the halves gives the same ones.
    """
    while count and len(middles := ((borders[:-1] + borders[1:]) // 2)[np.diff(borders) > 1]):
        used, new = middles[middles <= start], middles[middles > start][-count:]
        borders, count = np.sort(np.concatenate([borders, used, new])), count - len(new)
        borders = borders[max(borders.searchsorted(start, "right") - 1, 0) :]
    return borders
