"""Read-ahead for any sampler."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import Sampler

from dask_torch_data._compat import frameworks
from dask_torch_data._indexing import as_bytes
from dask_torch_data._sampling import replay
from dask_torch_data._sampling.base import Iteration, ResumableSampler
from dask_torch_data._sampling.checks import check_consumed, is_dataset
from dask_torch_data._sampling.lookahead import Block, LookAhead
from dask_torch_data._sampling.publisher import Publisher

_STATE_VERSION = 1


class PrefetchSampler(ResumableSampler[Mapping[str, Any]], Sampler[Any]):
    """Give any sampler or batch sampler read-ahead, and leave its order alone.

    The wrapped sampler is drawn ahead of the loader, though never into the next epoch. One that
    adapts to the training as it goes therefore reacts that much later.

    Parameters
    ----------
    sampler : iterable
        Yields indices, or batches of them. It may be endless.
    dataset : dataset
        What the loader reads: a ``DaskDataset``, or a ``Subset`` or ``ConcatDataset`` of them.
    """

    def __init__(self, sampler: Iterable[Any], dataset: Sized) -> None:
        if not isinstance(sampler, Iterable) or not is_dataset(dataset):
            raise TypeError(
                "PrefetchSampler takes an iterable of indices and then a sized dataset, but "
                f"got a {type(sampler).__name__} and a {type(dataset).__name__}. "
                "Call PrefetchSampler(sampler, dataset)."
            )
        super().__init__()
        self.sampler = sampler
        self.dataset = dataset
        self._carried: replay.Snapshot | None = None  # how a loaded, finished epoch left things
        self._spare: Iterator[Any] = iter(())  # drawn from a generator, and not handed out
        self._given_back: list[Any] = []  # what a DaskDataLoader took from it, and did not use

    @property
    def epoch(self) -> int:
        """The epoch last set or loaded."""
        return self._resume.epoch

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch on to the wrapped sampler, or the one inside it, if it takes one."""
        if not frameworks.is_a_loaders_own_count(self):
            self._resume.set_epoch(epoch)
            replay.set_epoch(self.sampler, self.epoch)

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Return how this iteration began, and how much of it has been handed out.

        Parameters
        ----------
        consumed : int, optional
            How many indices (for a batch sampler, batches) were trained on since this iteration
            began. By default all that were handed out, which is too many with loader workers.
        """
        if not (running := self._running):
            if consumed is not None:
                check_consumed(consumed, 0, complete=False)
            place = self._resume.place
            return dict(place) if place else self._state(0, self._between_epochs())
        _, lookahead, (start, origin) = running
        count = lookahead.count
        if consumed is not None:
            count = check_consumed(consumed, count, complete=lookahead.complete)
        if (
            lookahead.complete
            and count == lookahead.count
            and not replay.runs_only_once(self.sampler)
        ):
            return self._state(0, self._between_epochs(), finished=True)
        return self._state(start + count, origin.snapshot_for(start + count))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration resume after what had been handed out.

        The wrapped sampler is put back to the start of the saved iteration and run forward. That
        restores its own state and torch's random generators, but no other source of randomness.
        """
        state = replay.checked_state(state, _STATE_VERSION, self.sampler, self._length())
        if self._previous and replay.runs_only_once(self.sampler):
            raise ValueError(
                f"Resuming runs the wrapped sampler from its start, but this "
                f"{type(self.sampler).__name__} has been drawn from and cannot start again. "
                "Load the state into a PrefetchSampler around a new one."
            )
        self._resume.load(state, state["epoch"] or 0, state["finished"])
        if state["epoch"] is not None:
            replay.set_epoch(self.sampler, self.epoch)
        self._carried = state["snapshot"] if state["finished"] else None
        self._current = None

    def __len__(self) -> int:
        return len(self.sampler)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return self._length() != 0  # the default would raise for an endless sampler

    def __repr__(self) -> str:
        length = "no length" if self._length() is None else f"length {self._length():,}"
        wrapped = type(self.sampler).__name__
        return f"<{type(self).__name__}: {wrapped}, {length}, epoch {self.epoch}>"

    def _length(self) -> int | None:
        try:
            return len(self)
        except (TypeError, NotImplementedError):
            return None

    def _numbered_epoch(self) -> int | None:
        """The epoch, unless the wrapped sampler is left to keep its own."""
        return self.epoch if self._resume.epoch_was_set or self.epoch else None

    def _between_epochs(self) -> replay.Snapshot:
        return self._carried or replay.snapshot(self.sampler)

    def _state(self, count: int, snapshot: Any, finished: bool = False) -> dict[str, Any]:
        return {
            "version": _STATE_VERSION,
            "length": self._length(),
            "epoch": self._numbered_epoch(),
            "count": count,
            "finished": finished,
            "snapshot": snapshot,
        }

    def _begin(self) -> Iteration:
        items: Iterator[Any]
        place, previous, start = self._resume.begin(), self._previous, 0
        if place and place["finished"]:
            items, origin = iter(()), replay.Origin(place["snapshot"])
        elif previous and replay.runs_only_once(self.sampler) and not place:
            # A generator cannot start again: go on with what the last iteration drew ahead.
            unused, self._given_back = self._given_back, []
            self._spare = iter([*unused, *previous.lookahead.take_back(), *self._spare])
            items = chain(self._spare, self.sampler)
            start, origin = previous.origin
            start += previous.lookahead.count - len(unused)
        else:
            start, snapshot = (place["count"], place["snapshot"]) if place else (0, self._carried)
            items, origin = replay.run(self.sampler, snapshot, start, self._numbered_epoch())
            self._carried = None
        source = _Source(items, len(self.dataset))
        lookahead = LookAhead(source.draw, Publisher(self.dataset), source.raise_error)
        return Iteration(self.epoch, lookahead, (start, origin))


class _Source:
    """Cuts a sampler's items into blocks. Its error is kept for when the loader gets that far."""

    def __init__(self, items: Iterator[Any], rows: int) -> None:
        self._items = items
        self._rows = rows
        self._batched: bool | None = None
        self._error: Exception | None = None

    def draw(self, count: int) -> Block | None:
        items: list[Any] = []
        try:
            if self._batched is None:
                items.extend(map(replay.detach, islice(self._items, 1)))
                self._batched = bool(items) and is_batch(items[0])
            if not self._batched:
                items.extend(islice(self._items, count - len(items)))
            else:
                count -= sum(map(len, items))
                while count > 0 and (more := list(islice(self._items, 1))):
                    items.append(replay.detach(more[0]))
                    count -= max(len(more[0]), 1) if is_batch(more[0]) else 1
        except Exception as error:
            self._items, self._error = iter(()), error
        return Block(items, self._rows_of(items)) if items else None

    def raise_error(self) -> None:
        if self._error:
            raise self._error

    def _rows_of(self, items: list[Any]) -> np.ndarray:
        """Return the rows to announce. Whatever is not a row is left for the dataset to judge."""
        try:
            flat = items
            if self._batched:
                flat = []
                for batch in items:
                    flat += (
                        batch.tolist() if isinstance(batch, np.ndarray | torch.Tensor) else batch
                    )
        except TypeError:
            flat = []
        rows = np.frombuffer(as_bytes(flat), dtype=np.int64)
        if not rows.size or 0 <= rows.min() <= rows.max() < self._rows:
            return rows
        rows = np.where(rows < 0, rows + self._rows, rows)
        return rows[(rows >= 0) & (rows < self._rows)]


def is_batch(item: Any) -> bool:
    return isinstance(item, list | tuple | range) or getattr(item, "ndim", 0) > 0
