"""Makes a loader's batches from their indices, in a thread or in a loader worker."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import default_collate

from dask_torch_data import _batches, _config
from dask_torch_data._loader.order import Draw
from dask_torch_data._pipeline import rng, stages
from dask_torch_data._pipeline.collate import collate_several, is_plain, is_text
from dask_torch_data._pipeline.group import Batches
from dask_torch_data._pipeline.nested import Nested
from dask_torch_data._pipeline.read import Read
from dask_torch_data._pipeline.reader import DatasetReader

Function = Callable[[Any], Any]
Sizes = list[tuple[DatasetReader, int]]  # how many rows of a batch each Dask dataset gave


class Failure(NamedTuple):
    """Stands in for a batch that could not be made."""

    error: BaseException


class Made(NamedTuple):
    """The batches of one draw, their `Sizes`, and the time at which their rows had come."""

    batches: Iterable[Any]
    sizes: list[Sizes]
    rows_came: float


class BatchMaker:
    """Reads, transforms and collates, to what the stock loader would give for the same indices."""

    def __init__(
        self, dataset: Any, collate_fn: Function, after_collate: Function | None, is_batched: bool
    ) -> None:
        self.nested = Nested(dataset)
        self._collate_fn, self._after_collate = collate_fn, after_collate
        self._is_batched = is_batched

    @property
    def runs_user_code(self) -> bool:
        nested = self.nested
        if self._after_collate or self._collate_fn is not default_collate or not self._is_batched:
            return True
        if not nested.is_transparent or len(nested.members) > len(nested.group.readers):
            return True
        return any(not (one.transform is one.batch_transform is None) for one in nested.members)

    def claim(self, draw: Draw) -> Callable[[threading.Event | None], Made]:
        """Claim the rows, and return the function that makes the batches. Claim in order.

        That function takes the event that stops it, if it runs in the background.
        """
        with contextlib.suppress(IndexError):  # from a Subset, which will raise it at its batch
            if draw.indices is not None:
                flat = self.nested.flatten(draw.indices)
                read = self._read(draw, flat)
                return lambda stopping: self._make(draw, flat, read, stopping)
        return lambda stopping: self._each(draw, stopping, self._as_torch_would, None)

    def count(self, **amounts: float) -> None:
        """Add to the statistics what belongs to no one dataset."""
        for reader in self.nested.group.readers[:1]:
            reader.counters.add(**amounts)

    def _read(self, draw: Draw, flat: np.ndarray) -> Read:
        group, ours = self.nested.group, self.nested.ours(flat)
        if not group.takes_rng:
            return Read.of(group, ours)
        seeds = rng.RowSeeds(draw.key, draw.positions.start, draw.positions.step)
        if len(group) == self.nested.starts[-1]:
            return Read.of(group, ours, seeds)
        # An index buffer leaves out other datasets' rows, so it does not tell where ours stand.
        read = Read(group, ours, seeds, np.flatnonzero(flat < len(group)))
        read.was_ahead = False
        return read

    def _make(
        self, draw: Draw, flat: np.ndarray, read: Read, stopping: threading.Event | None
    ) -> Made:
        began = time.monotonic()
        try:
            rows = read.result(stopping)
        except Exception as error:
            now = time.monotonic()
            if len(draw.sizes) > 1 and now - began < _config.seconds("timeout"):
                return self._each(draw, stopping, self._as_torch_would, None)  # to find the batch
            return Made([Failure(error)] * len(draw.sizes), [[]] * len(draw.sizes), now)
        if not self.runs_user_code and (made := self._all_at_once(draw, flat, read, rows)):
            return made
        used = Counter[DatasetReader]()

        def cut(reader: DatasetReader, size: int) -> list[Any]:
            used[reader] += size
            next_rows = itemgetter(slice(used[reader] - size, used[reader]))
            return [_batches.apply(next_rows, batch) for batch in rows[reader]]

        def make(item: Any, part: slice, sizes: Sizes) -> Any:
            own = rows if len(draw.sizes) == 1 else {reader: cut(reader, n) for reader, n in sizes}
            assert draw.indices is not None
            batch = stages.NestedBatch(self.nested, draw.indices[part], flat[part], own)
            collated = self._collated(batch, item)
            batch.count_if_slow(read)
            return collated

        return self._each(draw, stopping, make, flat)

    def _all_at_once(self, draw: Draw, flat: np.ndarray, read: Read, rows: Batches) -> Made | None:
        """Collate equal batches of numbers and text together, which is quicker than one by one."""
        came, count = time.monotonic(), len(draw.sizes)
        columns = itertools.chain(*map(_batches.columns, itertools.chain(*rows.values())))
        if len(set(draw.sizes)) > 1 or not all(is_plain(one) or is_text(one) for one in columns):
            return None
        if any(member._padding for member in self.nested.members):
            return None
        assert draw.indices is not None
        if (
            joined := stages.NestedBatch(self.nested, draw.indices, flat, rows).as_stored()
        ) is None:
            return None
        if not read.was_ahead:
            self.count(slow_batches=count, not_read_ahead=count)
        if len(rows) == 1:
            sizes = [[(next(iter(rows)), draw.sizes[0])]] * count
        else:
            sizes = list(map(self._sizes_of, np.split(flat, count)))
        # Each tensor is made when it is asked for. Hundreds at once would set off the collector.
        return Made(collate_several(joined, count), sizes, came)

    def _each(
        self,
        draw: Draw,
        stopping: threading.Event | None,
        make: Callable[[Any, slice, Sizes], Any],
        flat: np.ndarray | None,
    ) -> Made:
        batches: list[Any] = []
        made = Made(batches, [], time.monotonic())
        for item, part in _parts(draw):
            if stopping and stopping.is_set():
                break
            made.sizes.append([])
            try:
                if draw.indices is not None:
                    own = self.nested.flatten(draw.indices[part]) if flat is None else flat[part]
                    made.sizes[-1] = self._sizes_of(own)
                with rng.using(rng.BatchSeeds(draw.key, draw.positions[part])):
                    batch = make(item, part, made.sizes[-1])
                    batches.append(self._timed(self._after_collate, batch))
            except BaseException as error:
                if not (stopping or isinstance(error, Exception)):  # Ctrl-C, on the calling thread
                    raise
                batches.append(Failure(error))
        return made

    def _collated(self, batch: stages.NestedBatch, item: Any) -> Any:
        if not self._is_batched:
            with batch.staged():
                return self._timed(self._collate_fn, self.nested.dataset[item])
        if self._collate_fn is default_collate:
            return batch.collated()
        return self._timed(self._collate_fn, batch.rows())

    def _as_torch_would(self, item: Any, part: slice, sizes: Sizes) -> Any:
        dataset = self.nested.dataset
        rows = stages.get_items(dataset, item) if self._is_batched else dataset[item]
        return self._timed(self._collate_fn, rows)

    def _sizes_of(self, flat: np.ndarray) -> Sizes:
        parts = self.nested.group.split(self.nested.ours(flat))
        return [(reader, len(own)) for reader, _, own in parts if len(own)]

    def _timed(self, function: Function | None, value: Any) -> Any:
        if function is None:
            return value
        began = time.perf_counter()
        result = function(value)
        self.count(transform_seconds=time.perf_counter() - began)
        return result


def _parts(draw: Draw) -> Iterator[tuple[Any, slice]]:
    """Yield each batch as the sampler gave it, and its place among the rows of the draw."""
    bounds = itertools.pairwise([0, *itertools.accumulate(draw.sizes)])
    for number, part in enumerate(itertools.starmap(slice, bounds)):
        yield draw.items[number] if draw.items else draw.indices[part], part  # type: ignore[index]
