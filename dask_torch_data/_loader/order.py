"""The loader's order: its epochs, its state, and the indices of its coming batches."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import BatchSampler, DataLoader

from dask_torch_data import _indexing
from dask_torch_data._compat import frameworks
from dask_torch_data._order.hashing import derive_key
from dask_torch_data._sampling import replay
from dask_torch_data._sampling.base import ResumableSampler
from dask_torch_data._sampling.checks import state_number
from dask_torch_data._sampling.distributed_sampler import DaskDistributedSampler
from dask_torch_data._sampling.prefetch_sampler import PrefetchSampler, is_batch


class Draw(NamedTuple):
    """Consecutive batches of a sampler.

    Attributes
    ----------
    indices : array of int, or None
        The rows of all of them. A batch that holds anything else is drawn alone, with ``None``
        here, and the dataset decides what it means.
    items : list or None
        Each batch as the sampler gave it, unless it gave arrays.
    key, positions
        What the batches' randomness depends on: see `BatchSeeds`.
    """

    indices: np.ndarray | None
    sizes: list[int]
    items: list[Any] | None
    key: int
    positions: range


class Order:
    """A loader's sampler, wrapped for read-ahead if need be, and how far the loader has come."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        given: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._batch_sampler = given if type(given) is BatchSampler else None
        if self._batch_sampler is not None:
            given = given.sampler
        dataset: Any = loader.dataset
        self.length = len(dataset)
        is_ours = getattr(type(given), "__iter__", None) is ResumableSampler.__iter__
        self.sampler: Any = given if is_ours else PrefetchSampler(given, dataset)
        # The innermost sampler with an epoch also has the seed and the rank.
        self.innermost = [one for one in replay.layers(self.sampler) if hasattr(one, "set_epoch")][
            -1
        ]
        self.seed = seed
        self._last_epoch: int | None = None  # the last that this loader began
        self._progress: Progress | None = None
        self._loaded_rows = 0
        self._set_by_load: int | None = None  # the epoch that the last loaded state moved on to

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_progress": None}

    @property
    def batch_size(self) -> int | None:
        """``None`` if each item of the sampler is a whole batch."""
        return getattr(self._batch_sampler, "batch_size", None)

    @property
    def drop_last(self) -> bool:
        return getattr(self._batch_sampler, "drop_last", False)

    def begin(self) -> Progress:
        """Start an iteration, in the next epoch unless one has been chosen since the last."""
        sampler, inner = self.sampler, self.innermost
        if self._progress:
            self._progress.count_on()
        is_ours, place = isinstance(inner, ResumableSampler), sampler._resume.place
        inner_is_chosen = is_ours and inner._resume.epoch_is_chosen
        if (
            sampler._resume.epoch_is_chosen
            and not inner_is_chosen
            and frameworks.is_in_a_counting_loader()
        ):
            sampler.set_epoch(sampler.epoch)  # Fabric has set its own count on the wrapped sampler
        elif isinstance(place, Mapping) and place["epoch"] is None:
            pass  # the state left the wrapped sampler's epoch to the user
        elif not is_ours and not hasattr(inner, "epoch"):
            if sampler.epoch == self._last_epoch and not sampler._resume.epoch_is_chosen:
                sampler._resume.set_epoch(sampler.epoch + 1)  # see `Progress.count_on`
        elif inner is not sampler and (
            inner_is_chosen or not is_ours or inner.epoch != sampler.epoch
        ):
            sampler.set_epoch(inner.epoch)
        elif sampler.epoch == self._last_epoch and not sampler._resume.epoch_is_chosen:
            sampler.set_epoch(sampler.epoch + 1)
        if self._progress and (unused := self._progress.unused()):
            sampler._given_back = list(unused)
        self._progress = Progress(self, self._loaded_rows if sampler._resume.place else 0)
        self._last_epoch, self._set_by_load = sampler.epoch, None
        return self._progress

    def state_dict(self) -> dict[str, Any]:
        """Return the sampler's state after the batches handed out, with a few more keys."""
        progress, sampler = self._progress, self.sampler
        if progress and progress.is_closed and sampler._resume.epoch_is_fresh:
            sampler._current = None  # the epoch was set again, so it will start again
        if progress and progress.iteration is sampler._running:
            if progress.is_exhausted:
                return {**sampler.state_dict(), "exhausted": True}
            state = sampler.state_dict(progress.rows if self.batch_size else progress.batches)
            rows = progress.rows_before + progress.rows
        else:
            state, rows = sampler.state_dict(), self._loaded_rows if sampler._resume.place else 0
        counts_batches = isinstance(sampler, PrefetchSampler) and not self.batch_size
        return {**state, "rows_before": rows} if counts_batches else state

    def load_state_dict(self, state: Mapping[str, Any]) -> int | None:
        """Load a state. If it suits any number of ranks, return the batches left in its epoch."""
        rows = state.get("rows_before", 0) if isinstance(state, Mapping) else 0
        rows = state_number("rows_before", rows, 0)
        if self._set_by_load == self.sampler.epoch:  # so that epoch was not the user's choice
            self.sampler._resume.epoch_is_fresh = False
        self.sampler.load_state_dict(state)
        self._loaded_rows, self._progress, self._last_epoch = rows, None, None
        left = self._batches_left()
        is_over = state.get("exhausted") is True and state.get("finished", True)
        if is_over and self.sampler.epoch == (state["epoch"] or 0):
            self.sampler.set_epoch(self.sampler.epoch + 1)  # as the saved loader would have done
            self._set_by_load = self.sampler.epoch
        return left

    def _batches_left(self) -> int | None:
        if not isinstance(self.sampler, DaskDistributedSampler):
            return None
        rows = len(self.sampler._shard(self.sampler._resume.place or 0))
        whole, short = divmod(rows, self.batch_size or 1)
        return whole + bool(short and not self.drop_last)


class Progress:
    """One iteration of a loader's sampler.

    Attributes
    ----------
    rows, batches : int
        How many the loader has handed out.
    """

    def __init__(self, order: Order, loaded_rows: int) -> None:
        self.rows = self.batches = 0
        self.is_exhausted = self.is_closed = False
        sampler, inner = order.sampler, order.innermost
        self._size, self._drop_last, self._length = order.batch_size, order.drop_last, order.length
        self._in_arrays = isinstance(sampler, DaskDistributedSampler) and bool(self._size)
        self._source = sampler._blocks(whole=self._in_arrays)
        self._blocks = itertools.chain(list(itertools.islice(self._source, 1)), self._source)
        self._items: Iterator[Any] = itertools.chain.from_iterable(self._blocks)
        # A generator cannot give its items again, so they are kept until they have been handed out.
        self._kept: deque[Any] = deque()
        self._released = 0
        if replay.runs_only_once(getattr(sampler, "sampler", None)):
            self._items = _keeping(self._items, self._kept)
        self._rest = np.empty(0, np.int64)  # of the last array
        self._queue: deque[Any] = (
            deque()
        )  # batches that are drawn from the sampler, and not from here
        self._error: Exception | None = None

        self.iteration = sampler._current
        self._sampler, self._to_count_on = (
            sampler,
            None if isinstance(inner, ResumableSampler) else inner,
        )
        seed = getattr(inner, "seed", None)
        self._key = int(
            derive_key("transforms", order.seed if seed is None else seed, sampler.epoch)
        )
        if isinstance(sampler, DaskDistributedSampler):
            shard = self.iteration.origin[1]
            self.rows_before, self._next_position, self._step = (
                0,
                shard.start + shard.rank,
                shard.ranks,
            )
        else:
            self.rows_before = self.iteration.origin[0] if self._size else loaded_rows
            self._step = getattr(inner, "num_replicas", 1)
            self._next_position = self.rows_before * self._step + getattr(inner, "rank", 0)

    def draw(self, count: int) -> Draw | None:
        """Return up to ``count`` batches, or ``None`` at the end."""
        indices, sizes, items = (self._from_arrays if self._in_arrays else self._from_items)(count)
        start, self._next_position = (
            self._next_position,
            self._next_position + self._step * sum(sizes),
        )
        positions = range(start, self._next_position, self._step)
        return Draw(indices, sizes, items, self._key, positions) if sizes else None

    def unused(self) -> deque[Any]:
        """Return a generator's items that were drawn ahead, and forget those handed out."""
        used = self.rows if self._size else self.batches
        for _ in range(min(used - self._released, len(self._kept))):
            self._kept.popleft()
        self._released = used
        return self._kept

    def end(self) -> None:
        """Note that every batch has been handed out. An error of the sampler is raised only now."""
        error, self._error = self._error, None
        if error:
            raise error
        self.is_exhausted = True
        self._kept.clear()

    def close(self) -> None:
        self._source.close()
        self.is_closed = True
        self.count_on()

    def count_on(self) -> None:
        """Give a sampler of another package its next epoch, unless it has been given another.

        Such a sampler cannot say whether ``set_epoch`` was called on it. So the loader's call comes
        right after an iteration, and a later one by the user replaces it.
        """
        inner, self._to_count_on, epoch = self._to_count_on, None, self.iteration.epoch
        is_unchanged = (
            self._sampler._running is self.iteration and getattr(inner, "epoch", epoch) == epoch
        )
        if inner is not None and is_unchanged and not self._sampler._resume.epoch_is_fresh:
            inner.set_epoch(epoch + 1)

    def _from_arrays(self, count: int) -> tuple[np.ndarray, list[int], None]:
        size = self._size or 1
        while len(self._rest) < count * size and (block := next(self._blocks, None)) is not None:
            self._rest = np.concatenate([self._rest, block])
        whole, short = divmod(min(count * size, len(self._rest)), size)
        sizes = [size] * whole + [short] * bool(short and not (whole or self._drop_last))
        indices, self._rest = self._rest[: sum(sizes)], self._rest[sum(sizes) :]
        return indices, sizes, None

    def _from_items(self, count: int) -> tuple[np.ndarray | None, list[int], list[Any]]:
        self.unused()
        try:
            self._queue.extend(itertools.islice(self._batches(), max(count - len(self._queue), 0)))
        except Exception as error:
            self._error = error
        items = list(itertools.islice(self._queue, count))
        rows = [item if is_batch(item) else [item] for item in items]
        if (indices := self._as_indices(rows)) is None:
            items, rows = items[:1], rows[:1]
            indices = self._as_indices(rows)
        for _ in items:
            self._queue.popleft()
        return indices, list(map(len, rows)), items

    def _batches(self) -> Iterator[Any]:
        if self._size is None:
            return self._items
        batches = iter(lambda: list(itertools.islice(self._items, self._size)), [])
        return (batch for batch in batches if len(batch) == self._size or not self._drop_last)

    def _as_indices(self, batches: list[Any]) -> np.ndarray | None:
        lists = (one.tolist() if hasattr(one, "tolist") else one for one in batches)
        indices = np.frombuffer(_indexing.as_bytes([*itertools.chain(*lists)]), np.int64)
        if not (len(indices) and all(map(len, batches))):
            return None
        if not -self._length <= indices.min() <= indices.max() < self._length:
            return None
        return indices % self._length


def _keeping(items: Iterator[Any], kept: deque[Any]) -> Iterator[Any]:
    for item in items:
        kept.append(item)
        yield item
