"""The sampler of a loader with ``max_tokens``, whose items are batches."""

from __future__ import annotations

import bisect
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler

from dask_torch_data._arguments import whole_number
from dask_torch_data._order.budget import Budget, Draws, Tail, Window
from dask_torch_data._order.mixture import Mixture
from dask_torch_data._order.modes import Mode, Shard
from dask_torch_data._order.position import Progress, State, new_state
from dask_torch_data._order.steps import Batching, Steps
from dask_torch_data._read.view import row_lengths
from dask_torch_data._samplers.distributed import DaskDistributedSampler, Split
from dask_torch_data._samplers.options import load_vector, rows_in_the_pool

_MOST_COUNTED = 2**31  # rows; more would take minutes


class TokenSampler(DaskDistributedSampler):
    """Cuts the global order into batches within a `Budget`, and gives this rank's."""

    def __init__(
        self, dataset: Any, max_tokens: int, lengths: Any, pad: bool | None, **options: Any
    ) -> None:
        self._max_tokens = whole_number("max_tokens", max_tokens, 1, 2**40)
        if options["shuffle"] == 1 and options["weights"] is None:  # torch's order takes memory
            options["shuffle"] = "stateless"
        super().__init__(dataset, pad=pad is not False or options["drop_last"], **options)
        self._lengths, self._may_repeat = lengths, bool(self.shuffle if pad is None else pad)
        self._counted_batches: tuple[Any, int] = None, 0
        self._budget_for: Any = None
        self._cutting()

    def __len__(self) -> int:
        """Return this rank's steps in the epoch that is running, or else in the next."""
        mode, shard, current = self._next_mode(), self.shard(), self.position.current
        if mode.size > _MOST_COUNTED:
            raise TypeError(
                f"With max_tokens, len() goes through the lengths of a whole epoch, but this has "
                f"{mode.size:,} rows. Count the steps yourself, or pass a smaller epoch_size."
            )
        is_running = isinstance(current, _Cut) and current.is_open
        epoch = self.epoch + (self.position.has_begun and not is_running)
        if self._counted_batches[0] != (key := (mode, self.seed, epoch, self.budget)):
            count = self.budget.count(mode.order(self.seed, epoch), mode.size)
            self._counted_batches = key, count
        first = {"keep": shard.rank, "drop": shard.ranks - 1, "pad": 0}[shard.tail]
        return len(range(first, self._counted_batches[1], shard.ranks))

    def __getstate__(self) -> dict[str, Any]:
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

    @property
    def tail(self) -> Tail:
        tail = self.shard().tail
        return "split" if tail == "pad" and not self._may_repeat else tail

    def generate_indices(self) -> np.ndarray:
        parts = self._iteration(self._next_mode(), self.shard(), Window(0)).steps(Batching(), 0, 0)
        return np.concatenate([np.empty(0, np.int64), *(steps.indices for steps in parts)])

    def batches_left(self, batching: Batching) -> int:
        iteration = self._iteration(self._next_mode(), self.shard(resumed=True), self._window())
        return sum(map(len, iteration.steps(batching, 0, 0)))

    def _cutting(self) -> dict[str, Any]:
        return {"budget": self.budget.facts}

    def _iteration(self, mode: Mode, shard: Shard, window: Window) -> _Cut:
        return _Cut(self, mode, shard, window)

    def _next_state(self, consumed: int | None) -> State:
        iteration = _Cut(self, self._next_mode(), self.shard(resumed=True), self._window())
        return iteration.state_after(consumed or 0)


class _Cut(Split):
    """One rank's batches of an epoch."""

    def __init__(self, sampler: TokenSampler, mode: Mode, shard: Shard, window: Window) -> None:
        super().__init__(sampler, mode, shard)
        self._budget, self._tail = sampler.budget, sampler.tail
        self._windows = [window]
        self._ends = deque([shard.start])  # the position after each step, from about this one on
        self._coming: Iterator[Steps] | None = None

    @property
    def is_open(self) -> bool:
        return self._order is not None

    def draw(self, count: int) -> tuple[list[list[int]], np.ndarray]:
        self._coming = self._coming or self.steps(Batching(), 0, 0)
        if (steps := next(self._coming, None)) is None:
            return [], np.empty(0, np.int64)
        return [one.tolist() for one in np.split(steps.indices, steps.borders[1:-1])], steps.indices

    def steps(self, batching: Batching, length: int, seed: int) -> Iterator[Steps]:
        assert self._order
        draws = Draws(self._key, self._is_shuffled, batching.has_spares)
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

    def state_after(self, count: int) -> State:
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
            return new_state(self.epoch, position, self._described)
        done = Progress(position)
        if isinstance(self._mode, Mixture) and self._mode.members:  # which may change from here on
            positions = self._positions_in(window)
            done = Progress.of(window.first + len(positions), positions[position - window.first :])
        return new_state(self.epoch, position, {**self._described, "window": [*window, *done]})

    def close(self, is_undone: bool) -> None:
        super().close(is_undone)
        self._coming = None

    def _positions_in(self, window: Window) -> np.ndarray:
        order, draws = self._mode.order(self._seed, self.epoch), Draws(self._key, self._is_shuffled)
        return self._budget.positions(order, self._shard.size, window, draws)


class TokenBatches(BatchSampler):
    """Shows a `TokenSampler` as torch and Lightning expect a batch sampler."""

    def __iter__(self) -> Iterator[Any]:
        return iter(self.sampler)

    def __len__(self) -> int:
        return len(self.sampler)  # type: ignore[arg-type]

    @property
    def batching(self) -> Batching:
        return Batching()


def _checked(lengths: Any, dataset: Any) -> np.ndarray:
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
