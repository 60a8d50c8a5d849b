"""The sampler of a loader with ``max_tokens``, whose items are batches."""

from __future__ import annotations

import bisect
from collections import deque
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler

from dask_torch_data._arguments import whole_number
from dask_torch_data._order.budget import Budget, Draws, Tail, Window
from dask_torch_data._order.mixture import Mixture
from dask_torch_data._order.position import Facts, Progress, Saved
from dask_torch_data._order.steps import Batching, Steps
from dask_torch_data._read.view import row_lengths
from dask_torch_data._samplers.distributed import DaskDistributedSampler, Part, Split
from dask_torch_data._samplers.options import Vector, load_vector, rows_in_the_pool

_MOST_COUNTED = 2**31  # rows; more would take minutes


class TokenSampler(DaskDistributedSampler):
    """Cuts the global order into batches within a `Budget`, and gives this rank's."""

    def __init__(
        self,
        dataset: Sized,
        max_tokens: int,
        lengths: Vector | None,
        pad: bool | None,
        **options: Any,
    ) -> None:
        self._max_tokens = whole_number("max_tokens", max_tokens, 1, 2**40)
        if options["shuffle"] == 1 and options["weights"] is None:  # torch's order takes memory
            options["shuffle"] = "stateless"
        super().__init__(dataset, pad=pad is not False or options["drop_last"], **options)
        self._lengths, self._may_repeat = lengths, bool(self.shuffle if pad is None else pad)
        self._counted_batches: tuple[object, int] = None, 0
        self._budget_for: object = None
        self._cutting()

    def __len__(self) -> int:
        """Return this rank's steps in the epoch that is running, or else in the next."""
        mode, shard = self._next_mode(), self.shard()
        if mode.size > _MOST_COUNTED:
            raise TypeError(
                f"With max_tokens, len() goes through the lengths of a whole epoch, but this has "
                f"{mode.size:,} rows. Count the steps yourself, or pass a smaller epoch_size."
            )
        epoch = self.epoch + (self.position.has_begun and not self.position.is_running)
        if self._counted_batches[0] != (key := (mode, self.seed, epoch, self.budget)):
            count = self.budget.count(mode.order(self.seed, epoch), mode.size)
            self._counted_batches = key, count
        first = {"keep": shard.rank, "drop": shard.ranks - 1, "pad": 0}[shard.tail]
        return len(range(first, self._counted_batches[1], shard.ranks))

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_counted_batches": (None, 0)}

    @property
    def budget(self) -> Budget:
        if self._budget_for != (key := (len(self.dataset), self._mode.facts.get("pool_bytes"))):
            lengths = _checked(self._lengths, self.dataset)
            # A window is read in any order, so the pool has to hold its chunks.
            pool = rows_in_the_pool(self.dataset, key[1])
            self._budget = Budget(lengths, self._max_tokens, pool and max(pool // 3, 1))
            self._budget_for = key
        return self._budget

    def _cutting(self) -> Facts:
        return {"budget": self.budget.facts}

    def _split(self, *, resumed: bool = True) -> _Cut:
        part = self._part(resumed=resumed)
        tail: Tail = (
            "split" if part.shard.tail == "pad" and not self._may_repeat else part.shard.tail
        )
        return _Cut(part, self.budget, tail, self._next_start.window if resumed else None)


class _Cut(Split):
    """One rank's batches of an epoch, from inside a ``window`` if one has been begun."""

    def __init__(self, part: Part, budget: Budget, tail: Tail, window: Window | None) -> None:
        super().__init__(part)
        self._budget, self._tail = budget, tail
        self._windows = [window or Window(part.shard.start)]
        self._ends = deque([part.shard.start])  # the position after each step, from about this one
        self._coming: Iterator[Steps] | None = None

    def indices(self) -> np.ndarray:
        runs = self.open().steps(Batching(), 0, 0)
        return np.concatenate([np.empty(0, np.int64), *(steps.indices for steps in runs)])

    def count_batches(self, batching: Batching) -> int:
        return sum(map(len, self.open().steps(batching, 0, 0)))

    def draw(self, count: int) -> tuple[list[list[int]], np.ndarray]:
        self._coming = self._coming or self.steps(Batching(), 0, 0)
        if (steps := next(self._coming, None)) is None:
            return [], np.empty(0, np.int64)
        return [one.tolist() for one in np.split(steps.indices, steps.borders[1:-1])], steps.indices

    def steps(self, batching: Batching, length: int, seed: int) -> Iterator[Steps]:
        assert self._order
        draws = Draws(self._key, self.part.is_shuffled, batching.has_spares)
        for window, steps, ends in self._budget.deal(
            self._order, self._shard, self._tail, self._windows[0], draws
        ):
            self._windows.append(window)
            while len(self._ends) > self.drawn - self.count + 1:
                self._ends.popleft()
            self._ends.extend(ends.tolist())
            self.drawn += len(steps)
            if self.agreement:
                self.agreement.check()
            if len(steps):
                yield steps
        self.is_drawn = True

    def state_after(self, count: int) -> Saved:
        if count != self.count:
            raise ValueError(
                f"With max_tokens a state is that after the last batch, but consumed={count} and "
                f"{self.count} have been handed out. Call the loader's state_dict()."
            )
        size = self._shard.size
        position = size if self.is_exhausted else self._ends[count - self.drawn - 1]
        window = self._windows[
            bisect.bisect(self._windows, position, key=lambda one: one.first) - 1
        ]
        if position == size or window == Window(position):
            return Saved(self.epoch, position, self.part.facts)
        done = Progress(position)
        # A mixture's members may change from here on.
        if isinstance(mode := self.part.mode, Mixture) and mode.members:
            draws = Draws(self._key, self.part.is_shuffled)
            positions = self._budget.positions(self.part.order(), size, window, draws)
            done = Progress.of(window.first + len(positions), positions[position - window.first :])
        return Saved(self.epoch, position, {**self.part.facts, "window": [*window, *done]})

    def close(self, is_undone: bool) -> None:
        super().close(is_undone)
        self._coming = None

    def _successor(self) -> _Cut:
        return _Cut(self.part.following(), self._budget, self._tail, None)


class TokenBatches(BatchSampler):
    """Shows a `TokenSampler` as torch and Lightning expect a batch sampler."""

    sampler: TokenSampler

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self.sampler)

    def __len__(self) -> int:
        return len(self.sampler)

    @property
    def batching(self) -> Batching:
        return Batching()


def _checked(lengths: Vector | None, dataset: Sized) -> np.ndarray:
    if lengths is None or isinstance(lengths, str | int):
        return row_lengths(dataset, lengths)
    lengths = load_vector(lengths, dataset, "lengths")
    if not len(lengths):
        return np.empty(0, np.int64)
    if lengths.dtype.kind not in "iu" or np.ma.is_masked(lengths):
        raise TypeError(
            f"lengths must be integers, with none missing, but their dtype is {lengths.dtype}. "
            "Round them up, and convert them with astype(int)."
        )
    if lengths.min() < 0:
        raise ValueError(
            f"lengths cannot be negative, but row {lengths.argmin()} has {lengths.min()}. "
            "Give 0 to a row that has no list."
        )
    return np.asarray(lengths)
