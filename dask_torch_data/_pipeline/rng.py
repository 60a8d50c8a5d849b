"""The generator that a function with an ``rng`` parameter gets."""

from __future__ import annotations

import contextlib
import contextvars
import random
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

FOR_ROW, FOR_BATCH, _FOR_GLOBALS, _, _FOR_READS = range(5)  # the fourth is `map_rows`


class RowSeeds(NamedTuple):
    """The randomness of `map_rows` for a sequence of rows. It is needed when they are fetched.

    Row ``i`` of the sequence has the position ``start + i * step`` in the order that ``key`` stands
    for. Unless that ``is_binding``, rows that were fetched with other seeds do as well.
    """

    key: int
    start: int
    step: int
    is_binding: bool = True

    def shifted(self, rows: int) -> RowSeeds:
        """Return the seeds of the sequence that begins so many rows later."""
        return self._replace(start=self.start + rows * self.step)

    def at(self, places: range | np.ndarray) -> np.ndarray:
        """Return the key and the position of each of some rows."""
        seeds = np.full((len(places), 2), self.key, np.uint64)
        seeds[:, 1] = self.start + np.asarray(places, np.int64) * self.step
        return seeds


class BatchSeeds:
    """The randomness of one batch of a `DaskDataLoader`.

    Parameters
    ----------
    key : int
        Stands for the seed and the epoch.
    positions : range
        The rows' positions in the global order.
    """

    def __init__(self, key: int, positions: range) -> None:
        self.key, self.positions = key, positions
        self.places: dict[int, np.ndarray] = {}  # by the id of a member: where its rows are
        self._used: Counter[tuple[int, int]] = Counter()

    def next_generator(self, member: Any, purpose: int, rows: int) -> np.random.Generator:
        """Return the generator for a member's next ``rows``, which is that of the first of them."""
        places = self.places.get(id(member), range(len(self.positions)))
        # A subclass may read more rows than the batch has. Those get generators of their own.
        lap, number = divmod(self._used[id(member), purpose], len(places))
        self._used[id(member), purpose] += rows
        return self._generator(purpose, self.positions[places[number]], lap)

    def seed_global_generators(self) -> None:
        seeds = self._generator(_FOR_GLOBALS, self.positions.start, 0).integers(2**32, size=3)
        torch.default_generator.manual_seed(int(seeds[0]))
        np.random.seed(seeds[1])
        random.seed(int(seeds[2]))

    def _generator(self, purpose: int, position: int, lap: int) -> np.random.Generator:
        return np.random.Generator(
            np.random.Philox(counter=[0, lap, purpose, position], key=self.key)
        )


# Set while a `DaskDataLoader` makes a batch.
current_seeds: contextvars.ContextVar[BatchSeeds | None] = contextvars.ContextVar(
    "seeds", default=None
)


@contextlib.contextmanager
def using(seeds: BatchSeeds) -> Iterator[None]:
    token = current_seeds.set(seeds)
    try:
        yield
    finally:
        current_seeds.reset(token)


def generator_for(member: Any, purpose: int, rows: int) -> np.random.Generator:
    if (seeds := current_seeds.get()) and rows and seeds.positions:
        return seeds.next_generator(member, purpose, rows)
    return np.random.default_rng(int(torch.empty((), dtype=torch.int64, device="cpu").random_()))


def unplanned_seeds(rows: int) -> RowSeeds:
    """Return seeds for a read that is no batch of a `DaskDataLoader`, but may be part of one."""
    key = int(generator_for(None, _FOR_READS, rows).integers(2**63))
    return RowSeeds(key, 0, 1, is_binding=current_seeds.get() is not None)
