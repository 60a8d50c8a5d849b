"""The stored rows of one or more batches, and the generator that a function of them gets."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch

from dask_torch_data._order.steps import Steps
from dask_torch_data._read.padding import Padding
from dask_torch_data._read.reader import DatasetReader
from dask_torch_data._read.view import FetchedRows
from dask_torch_data._shipped import batching
from dask_torch_data._sources.source import Nested

INDEX = "index"  # the key of a row's number

Origin = Literal["ahead", "fetch", "staged"]

# For each dataset, the place of each row among the batches that are staged for it.
_staged: contextvars.ContextVar[dict[DatasetReader, tuple[dict[int, int], list[Any]]] | None] = (
    contextvars.ContextVar("staged", default=None)
)

FOR_ROW, FOR_BATCH, _FOR_GLOBALS, _, _FOR_READS = range(5)  # the fourth is `map_rows`


class Rows(dict[DatasetReader, list[Any]]):
    """For each Dask dataset, one batch for each of its sources. They belong to the caller."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin

    def copy(self) -> Rows:
        rows = Rows(self.origin)
        rows.update(self)
        return rows

    @classmethod
    def of(cls, fetched: FetchedRows, start: int, stop: int, origin: Origin) -> Rows:
        """Take consecutive rows of a fetch. Each row may be taken only once."""
        rows = cls(origin)
        for reader, (places, sources) in fetched.items():
            first, last = (start, stop) if places is None else places.searchsorted([start, stop])
            if first < last or start == stop:
                rows[reader] = [source.cut(first, last) for source in sources]
        return rows

    @classmethod
    def joined(cls, parts: Sequence[Rows]) -> Rows:
        rows = cls(parts[0].origin)
        for reader in {reader: None for part in parts for reader in part}:
            own = [part[reader] for part in parts if reader in part]
            rows[reader] = list(map(batching.join, zip(*own, strict=True)))
        return rows

    @classmethod
    def staged(cls, parts: Sequence[tuple[DatasetReader, Any, np.ndarray]]) -> Rows | None:
        """Return these rows if all belong to a batch of an outer dataset that is being made."""
        if not (parts and (staged := _staged.get())):
            return None
        rows = cls("staged")
        with contextlib.suppress(KeyError):
            for reader, _, indices in parts:
                places, batches = staged[reader]
                picks = np.array([places[row] for row in indices.tolist()])
                rows[reader] = [batching.take(batch, picks) for batch in batches]
            return rows
        return None


@contextlib.contextmanager
def staging(rows: dict[DatasetReader, tuple[np.ndarray, list[Any]]]) -> Iterator[None]:
    """Answer this thread's reads of these indices from these batches."""
    staged = {
        reader: ({row: place for place, row in enumerate(indices.tolist())}, batches)
        for reader, (indices, batches) in rows.items()
    }
    token = _staged.set({**(_staged.get() or {}), **staged})
    try:
        yield
    finally:
        _staged.reset(token)


@dataclasses.dataclass
class RowFormat:
    """How a dataset and its subsets arrange their sources.

    Attributes
    ----------
    keys : tuple or None
        Those of a row that is a dict.
    is_table : bool
        Whether a row is the dict of its one source's columns.
    variables : sequence of tuple
        Those of each source, if any is an ``xarray.Dataset`` that is a dict within a row.
    types : frozenset or None
        Each column's type, once a concatenation has needed it.
    """

    keys: tuple[Any, ...] | None
    is_table: bool
    variables: Sequence[tuple[Any, ...]]
    with_index: bool
    padding: Padding = dataclasses.field(default_factory=Padding)
    types: frozenset[Any] | None = None

    def arranged(self, batches: list[Any]) -> Any:
        """Return the sources' batches as a tuple, or as a dict for a mapping or a table."""
        added = (*(() if self.padding.lacks_masks(batches) else self.padding.masks), INDEX)
        if self.variables:
            rest = iter(batches)
            dicts = [_as_dict(names, rest) for names in self.variables]
            batches = [*(own.get(None, own) for own in dicts), *rest]
        if self.is_table:
            return {**batches[0], **dict(zip(added, batches[1:], strict=False))}
        if self.keys is None:
            return tuple(batches)
        return _as_dict((*self.keys, *added), batches)


def _as_dict(keys: Sequence[Any], batches: Iterable[Any]) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    for key, batch in zip(keys, batches, strict=False):
        if type(key) is Nested:
            found.setdefault(key.outer, {})[key.inner] = batch
        else:
            found[key] = batch
    return found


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
