"""What a mode is, and the modes that need nothing but the number of rows."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch

from dask_torch_data._order.hashing import Permutations, derive_key, shuffled
from dask_torch_data._threads import DaemonExecutor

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

    def __init__(self, size: int, **facts: Any) -> None:
        self.size = size
        self.facts = facts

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

    def __getstate__(self) -> dict[str, Any]:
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
        super().__init__(size, epoch_size=size, **whole.facts)

    def order(self, seed: int, epoch: int) -> Order:
        return self._whole.order(seed, epoch)
