"""The generator that a function with an ``rng`` parameter gets."""

from __future__ import annotations

import contextlib
import contextvars
import random
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from dask_torch_data._order.steps import Steps

FOR_ROW, FOR_BATCH, _FOR_GLOBALS, _, _FOR_READS = range(5)  # the fourth is `map_rows`


class BatchSeeds:
    """The randomness of one batch of a `DaskDataLoader`, which is being made.

    Attributes
    ----------
    places : dict
        By the id of a member, where its rows are in the batch.
    holds_up : bool
        Whether the training waits while the batch is made.
    """

    def __init__(self, step: Steps, places: dict[int, np.ndarray], holds_up: bool) -> None:
        self.key, self.positions = step.key, step.positions
        self.places, self.holds_up = places, holds_up
        self._used: Counter[tuple[int, int]] = Counter()

    def next_generator(self, member: Any, purpose: int, rows: int) -> np.random.Generator:
        """Return the generator for a member's next ``rows``, which is that of the first of them."""
        places = self.places.get(id(member), range(len(self.positions)))
        # A subclass may read more rows than the batch has. Those get generators of their own.
        lap, number = divmod(self._used[id(member), purpose], len(places))
        self._used[id(member), purpose] += rows
        return self._generator(purpose, self.positions[places[number]], lap)

    def seed_global_generators(self) -> None:
        seeds = self._generator(_FOR_GLOBALS, self.positions[0], 0).integers(2**32, size=3)
        torch.default_generator.manual_seed(int(seeds[0]))
        np.random.seed(seeds[1])
        random.seed(int(seeds[2]))

    def _generator(self, purpose: int, position: int, lap: int) -> np.random.Generator:
        return np.random.Generator(
            np.random.Philox(counter=[0, lap, purpose, int(position)], key=self.key)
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
    if (seeds := current_seeds.get()) and rows:
        return seeds.next_generator(member, purpose, rows)
    return np.random.default_rng(int(torch.empty((), dtype=torch.int64, device="cpu").random_()))


def unplanned_key(rows: int) -> int:
    """Return a key for a read that is no batch of a `DaskDataLoader`, but may be part of one."""
    return int(generator_for(None, _FOR_READS, rows).integers(2**63))


def seeds_of(steps: list[Steps]) -> np.ndarray:
    """Return each row's key and position, which seed its generator in `map_rows`."""
    positions = np.concatenate([one.positions for one in steps])
    seeds = np.full((len(positions), 2), steps[0].key, np.uint64)
    seeds[:, 1] = positions
    return seeds
