"""What a mode is, the modes that need only the number of rows, and one rank's part of an order."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from dask_torch_data._order.hashing import Permutations, derive_key, shuffled
from dask_torch_data._order.position import Facts
from dask_torch_data._order.steps import Batching
from dask_torch_data._process import DaemonExecutor

Order = Callable[[np.ndarray], np.ndarray]
"""One epoch's global order: given ascending positions, it returns their rows. Both are int64."""


class Mode:
    """A way of ordering ``size`` positions in each epoch.

    ``facts`` holds whatever else decides the order, which a saved state has to match.
    """

    name: str
    is_fixed = False  # whether it is the same for every seed and epoch
    pool_bytes: int | None = None
    loaded_per_row: float | None = None  # bytes of chunks, unless each row comes once

    def __init__(self, size: int, facts: Facts | None = None) -> None:
        self.size = size
        self.facts: Facts = facts or {}

    def order(self, seed: int, epoch: int) -> Order:
        raise NotImplementedError

    def prepare(self, seed: int, epoch: int) -> None:
        """Begin in the background on an order that will probably be asked for next."""


class Sequential(Mode):
    name = "sequential"
    is_fixed = True

    def order(self, seed: int, epoch: int) -> Order:
        return lambda positions: positions


class TorchShuffle(Mode):
    """The permutation that torch's ``DistributedSampler`` draws."""

    name = "shuffled"

    _LARGEST_SERIAL = 2**14  # torch uses no OpenMP threads for so few rows

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._coming: dict[tuple[int, int], Future[np.ndarray]] = {}

    @property
    def dtype(self) -> torch.dtype:
        return torch.int32 if self.size < 2**31 else torch.int64

    def order(self, seed: int, epoch: int) -> Order:
        if not -(2**63) <= seed + epoch < 2**64:
            raise ValueError(
                f"shuffle=True seeds torch with seed + epoch, which must fit in 64 bits, but it is "
                f"{seed + epoch}. Pass a smaller seed or epoch."
            )
        if self.size <= self._LARGEST_SERIAL:
            rows = self._permutation(seed + epoch)
        else:
            self.prepare(seed, epoch)
            rows = self._coming.popitem()[1].result()
        return lambda positions: rows[positions].astype(np.int64, copy=False)

    def prepare(self, seed: int, epoch: int) -> None:
        key = seed + epoch, os.getpid()
        if self.size > self._LARGEST_SERIAL and key not in self._coming:
            # OpenMP keeps a pool for each thread that has used it, and a forked child waits for
            # ever for that pool. A new thread has none, and leaves none behind.
            thread = DaemonExecutor(1, "shuffle", runs_torch=True)
            self._coming = {key: thread.submit(self._permutation, seed + epoch)}
            thread.shutdown(wait=False)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_coming": {}}

    def _permutation(self, seed: int) -> np.ndarray:
        seeded = torch.Generator().manual_seed(seed)
        return torch.randperm(self.size, generator=seeded, dtype=self.dtype, device="cpu").numpy()


class Stateless(Mode):
    """A keyed permutation, evaluated position by position."""

    name = "stateless"

    # A Feistel network over a few bits is measurably uneven, and a table this small is free.
    _LARGEST_TABLE = 2**14

    def order(self, seed: int, epoch: int) -> Order:
        key = derive_key("stateless", seed, epoch)
        if self.size <= self._LARGEST_TABLE:
            return shuffled(self.size, key).take
        return Permutations(np.array([self.size]), np.array([key]), rounds=8).look_up


class Prefix(Mode):
    """The first ``size`` rows of each epoch of another mode."""

    def __init__(self, whole: Mode, size: int) -> None:
        self.name, self._whole = f"{whole.name}-prefix", whole
        self.is_fixed, self.pool_bytes = whole.is_fixed, whole.pool_bytes
        super().__init__(size, {"epoch_size": size, **whole.facts})

    def order(self, seed: int, epoch: int) -> Order:
        return self._whole.order(seed, epoch)


@dataclass(frozen=True)
class Shard:
    """Every ``ranks``-th position of an order of ``size``, from ``start + rank`` on.

    ``tail`` says what becomes of a last round too short for every rank: it is filled from the
    order's beginning, dropped, or kept as it is.
    """

    size: int
    start: int
    rank: int
    ranks: int
    tail: Literal["pad", "drop", "keep"]

    @property
    def total(self) -> int:
        """The number of indices over all ranks."""
        left = self.size - self.start
        return (
            left + {"pad": -left % self.ranks, "drop": -(left % self.ranks), "keep": 0}[self.tail]
        )

    def __len__(self) -> int:
        return len(range(self.rank, self.total, self.ranks))

    def positions(self, first: int, count: int) -> np.ndarray:
        """Return up to ``count`` of this rank's positions, after skipping ``first`` of them."""
        steps = np.arange(first, min(first + count, len(self)), dtype=np.int64)
        return steps * self.ranks + (self.start + self.rank)

    def take(self, order: Order, first: int, count: int) -> np.ndarray:
        """Return the indices at those positions."""
        if not len(positions := self.positions(first, count)):
            return positions
        if positions[-1] < self.size:
            return order(positions)
        padding = order(positions[-1:] % self.size)
        return np.concatenate([order(positions[:-1]), padding]) if len(positions) > 1 else padding

    def batches(self, batching: Batching) -> list[tuple[int, int]]:
        """Return how many of this rank's batches have each size, in their order."""
        size = batching.size or 1
        whole, short = divmod(len(self), size)
        if not self._has_an_extra_round(batching):
            runs = [(whole, size), (int(short and not batching.drop_last), short)]
        elif batching.drop_last:
            runs = [(self.total // self.ranks // size, size)]
        elif size == 1 or self.total < self.ranks:
            raise ValueError(
                f"Each row should come once, and each rank make as many steps as the others, but "
                f"{self.total:,} rows cannot be dealt so to {self.ranks} ranks in batches of "
                f"{size}. Pass pad=True to repeat the first rows, or pad=False if the ranks do not "
                "communicate inside the loop."
            )
        elif short:
            runs = [(whole, size), (1, 1)]
        else:  # its last batch is split so that the last round has the last rows of the order
            runs = [(whole - 1, size), (1, size - 1), (1, 1)]
        return [run for run in runs if run[0]]

    def position_after(self, count: int, batching: Batching) -> int:
        """Return the global position once every rank has taken its first ``count`` indices."""
        if batching.is_even and count and count == len(self):
            return self.size
        if self._has_an_extra_round(batching) and not batching.drop_last and count == len(self) - 1:
            return self.size - self.ranks
        taken = count * self.ranks
        return self.size if taken >= self.total else self.start + taken

    def _has_an_extra_round(self, batching: Batching) -> bool:
        """Tell whether one row more gives some ranks one batch more, which is not to be."""
        fewest, longer = divmod(self.total, self.ranks)
        is_one_more = (fewest + batching.drop_last) % (batching.size or 1) == 0
        return batching.is_even and longer > 0 and is_one_more
