"""The generator that a transform with an ``rng`` parameter gets."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import random
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

FOR_ROW, FOR_BATCH, _FOR_GLOBALS = range(3)

_takes_rng: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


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


def takes_rng(function: Any) -> bool:
    """Tell whether ``function`` has a required parameter named ``rng``, after its first."""
    with contextlib.suppress(KeyError, TypeError):  # not every callable can be a key
        return _takes_rng[function]
    try:
        called = function.forward if isinstance(function, torch.nn.Module) else function
        _, *others = inspect.signature(called).parameters.values()
    except (TypeError, ValueError):  # it is built in, or takes nothing
        others = []
    found = any(one.name == "rng" and one.default is one.empty for one in others)
    with contextlib.suppress(TypeError):
        _takes_rng[function] = found
    return found
