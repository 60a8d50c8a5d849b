"""Read-ahead for any sampler."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Sampler

from dask_torch_data._compat import frameworks
from dask_torch_data._pipeline.prefetcher import as_key
from dask_torch_data._sampling import replay
from dask_torch_data._sampling.checks import check_consumed, is_dataset
from dask_torch_data._sampling.feed import Feed, prepare
from dask_torch_data._sampling.lookahead import Handout, Piece
from dask_torch_data._sampling.resume import ResumeState

_STATE_VERSION = 1


class _Iteration(NamedTuple):
    epoch: int
    start: int
    origin: replay.Origin
    handout: Handout


class PrefetchSampler(Sampler[Any]):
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
        prepare(dataset)
        self.sampler = sampler
        self.dataset = dataset
        self._resume: ResumeState[Mapping[str, Any]] = ResumeState()
        self._carried: replay.Snapshot | None = None  # how a loaded, finished epoch left things
        self._current: _Iteration | None = None  # the one that state_dict describes
        self._previous: _Iteration | None = None  # the last one begun
        self._spare: Iterator[Any] = iter(())  # drawn from a generator, and not handed out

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
        if not self._current or self._current.epoch != self.epoch:
            if consumed is not None:
                check_consumed(consumed, 0, complete=False)
            place = self._resume.place
            return dict(place) if place else self._state(0, self._between_epochs())
        _, start, origin, handout = self._current
        count = handout.count
        if consumed is not None:
            count = check_consumed(consumed, count, complete=handout.complete)
        if handout.complete and count == handout.count and not isinstance(self.sampler, Iterator):
            return self._state(0, self._between_epochs(), finished=True)
        return self._state(start + count, origin.snapshot_for(start + count))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration resume after what had been handed out.

        The wrapped sampler is put back to the start of the saved iteration and run forward. That
        restores its own state and torch's random generators, but no other source of randomness.
        """
        state = replay.checked_state(state, _STATE_VERSION, self.sampler, self._length())
        if self._previous and isinstance(self.sampler, Iterator):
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

    def __iter__(self) -> Iterator[Any]:
        self._resume.open()
        self._current = None
        return chain.from_iterable(self._pieces())

    def __len__(self) -> int:
        return len(self.sampler)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return self._length() != 0  # the default would raise for an endless sampler

    def __repr__(self) -> str:
        length = "no length" if self._length() is None else f"length {self._length():,}"
        wrapped = type(self.sampler).__name__
        return f"<{type(self).__name__}: {wrapped}, {length}, epoch {self.epoch}>"

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the epoch and a loaded position, and no part in a running iteration."""
        running = dict.fromkeys(["_current", "_previous"])
        return {**vars(self), **running, "_resume": copy.copy(self._resume)}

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

    def _pieces(self) -> Iterator[Iterator[Any]]:
        frameworks.begin(self, epoch_is_chosen=self._resume.epoch_is_chosen)
        source = self._begin(self._resume.begin())
        assert self._current
        yield from self._current.handout.pieces()
        source.raise_error()

    def _begin(self, place: Mapping[str, Any] | None) -> _Source:
        items: Iterator[Any]
        previous, start = self._previous, 0
        if place and place["finished"]:
            items, origin = iter(()), replay.Origin(place["snapshot"])
        elif previous and isinstance(self.sampler, Iterator) and not place:
            # A generator cannot start again: go on with what the last iteration drew ahead.
            self._spare = iter([*previous.handout.take_back(), *self._spare])
            items = chain(self._spare, self.sampler)
            start, origin = previous.start + previous.handout.count, previous.origin
        else:
            start, snapshot = (place["count"], place["snapshot"]) if place else (0, self._carried)
            items, origin = replay.run(self.sampler, snapshot, start, self._numbered_epoch())
            self._carried = None
        source = _Source(items, len(self.dataset))
        handout = Handout(source.draw, Feed(self.dataset))
        self._current = self._previous = _Iteration(self.epoch, start, origin, handout)
        return source


class _Source:
    """Cuts a sampler's items into pieces. Its error is kept for when the loader gets that far."""

    def __init__(self, items: Iterator[Any], rows: int) -> None:
        self._items = items
        self._rows = rows
        self._batched: bool | None = None
        self._error: Exception | None = None

    def draw(self, count: int) -> Piece | None:
        items: list[Any] = []
        try:
            if self._batched is None:
                items.extend(map(replay.detach, islice(self._items, 1)))
                self._batched = bool(items) and _is_batch(items[0])
            if not self._batched:
                items.extend(islice(self._items, count - len(items)))
            else:
                count -= sum(map(len, items))
                while count > 0 and (more := list(islice(self._items, 1))):
                    items.append(replay.detach(more[0]))
                    count -= max(len(more[0]), 1) if _is_batch(more[0]) else 1
        except Exception as error:
            self._items, self._error = iter(()), error
        return Piece(items, self._rows_of(items)) if items else None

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
        rows = np.frombuffer(as_key(flat), dtype=np.int64)
        if not rows.size or 0 <= rows.min() <= rows.max() < self._rows:
            return rows
        rows = np.where(rows < 0, rows + self._rows, rows)
        return rows[(rows >= 0) & (rows < self._rows)]


def _is_batch(item: Any) -> bool:
    return isinstance(item, list | tuple | range) or getattr(item, "ndim", 0) > 0
