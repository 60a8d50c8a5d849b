"""Read-ahead for any sampler."""

from __future__ import annotations

import copy
import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler, Sampler

from dask_torch_data._compat import frameworks
from dask_torch_data._order import position, ranks, replay
from dask_torch_data._order.position import Facts, Iteration, Saved, State
from dask_torch_data._order.ranks import rank_and_size
from dask_torch_data._order.steps import (
    Batching,
    Steps,
    block_sizes,
    in_runs,
    is_batch,
    transforms_key,
)
from dask_torch_data._samplers.base import ResumableSampler
from dask_torch_data._samplers.options import is_dataset


class _Used(NamedTuple):
    """How many of the wrapped sampler's items have been handed out, and their rows."""

    items: int = 0
    rows: int = 0


_NOTHING = _Used()


class PrefetchSampler(ResumableSampler[replay.Place], Sampler[Any]):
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

    def __init__(self, sampler: Iterable[object], dataset: Sized) -> None:
        if not isinstance(sampler, Iterable) or not is_dataset(dataset):
            raise TypeError(
                "PrefetchSampler takes an iterable of indices and then a sized dataset, but "
                f"got a {type(sampler).__name__} and a {type(dataset).__name__}. "
                "Call PrefetchSampler(sampler, dataset)."
            )
        super().__init__()
        self.sampler = sampler
        self.dataset = dataset
        self._carried: replay.Snapshot | None = None  # what the next iteration starts from
        self._last: _Replay | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_last": None}

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch on to the wrapped sampler, or the one inside it, if it takes one."""
        super().set_epoch(epoch)
        if self.position.is_set:
            replay.set_epoch(self.sampler, self.epoch)

    def skip_epoch(self) -> None:
        super().skip_epoch()
        replay.set_epoch(self.sampler, self.epoch)

    def begin(self, loader: int | None = None) -> Iteration:
        if loader is not None:
            self._take_the_wrapped_samplers_epoch()
        iteration = super().begin(loader)
        assert isinstance(iteration, _Replay)
        iteration.counts_epochs = loader is not None
        return iteration

    def state_between_epochs(self) -> State:
        """Return the state from which the next epoch starts, however far the last one came."""
        epoch = self.epoch + self.position.has_begun
        if last := self._unfinished:
            return self._state(epoch, last.used()).as_state()
        return self._state(epoch - 1, finished=True)._replace(exhausted=True).as_state()

    def state_before_the_last_batch(self) -> State | None:
        """Return the state before a loader handed out its last batch, if one is iterating."""
        if self._last and self.position.current:
            return self._last.state_before_the_last_batch().as_state()
        return None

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

    @property
    def _unfinished(self) -> _Replay | None:
        """The last iteration, if the wrapped sampler cannot start again and so goes on from it."""
        return self._last if self._last and self._last.unused else None

    def _innermost(self) -> Any:
        """Return the innermost sampler with an epoch, which also has the seed and the rank."""
        found = [one for one in replay.layers(self.sampler) if hasattr(one, "set_epoch")]
        return found[-1] if found else None

    def _take_the_wrapped_samplers_epoch(self) -> None:
        if self._last:
            self._last.pass_on_the_next_epoch()
        place, inner = self.position.place, self._innermost()
        if inner is not None and frameworks.counted_epoch() is not None:
            # Fabric has set its own count on the wrapped sampler.
            self.position.follow(self.epoch + self.position.has_begun)
            inner.set_epoch(self.epoch)
        elif hasattr(inner, "epoch") and not (place and not place["is_numbered"]):
            self.position.follow(inner.epoch)

    def _move_on(self, epoch: int) -> None:
        self.position.follow(epoch)  # the wrapped sampler has been given it already

    def _is_numbered(self) -> bool:
        return self.position.is_numbered or self.epoch != 0

    def _saved_by(self, snapshot: replay.Snapshot) -> list[int]:
        split = (one for one in replay.layers(self.sampler) if isinstance(one, DistributedSampler))
        ranks = next(((one.rank, one.num_replicas) for one in split), None) or rank_and_size()
        return [*ranks, *replay.seeds(self.sampler, snapshot)]

    def _state(
        self,
        epoch: int,
        used: _Used = _NOTHING,
        snapshot: replay.Snapshot | None = None,
        *,
        finished: bool = False,
    ) -> Saved:
        snapshot = snapshot or self._carried or replay.snapshot(self.sampler)
        place = replay.Place(
            count=used.items,
            rows_before=used.rows,
            finished=finished,
            is_numbered=self._is_numbered(),
            snapshot=snapshot,
            saved_by=self._saved_by(snapshot),
        )
        return Saved(epoch, used.items, self._facts(), place)

    def _facts(self) -> Facts:
        return {"mode": "replay", "length": self._length()}

    def _next_state(self, consumed: int | None) -> Saved:
        if consumed is not None:
            position.check_consumed(consumed, 0, complete=False)
        if place := self.position.place:
            return Saved(self.epoch, place["count"], self._facts(), place.copy())
        return self._state(self.epoch, last.used() if (last := self._unfinished) else _NOTHING)

    def _place_in(self, saved: Saved) -> tuple[replay.Place, bool]:
        if saved.replay is None:
            raise ValueError(
                "This is not a PrefetchSampler's state, but that of a DaskDistributedSampler. "
                "Load it into one, or into a loader that has one."
            )
        if found := saved.differences(self._facts()):
            raise ValueError(
                f"A state resumes only the sampler that it was saved from, but the "
                f"{'; '.join(found)}. Wrap the same sampler, on the same number of ranks."
            )
        place = replay.checked_place(saved, self.sampler)
        snapshot = place["snapshot"]
        if (last := self._unfinished) and (last.used().items or snapshot["default_generator"]):
            raise ValueError(
                f"Resuming runs the wrapped sampler from its start, but this "
                f"{type(self.sampler).__name__} has been drawn from and cannot start again. "
                "Load the state into a PrefetchSampler or a loader around a new one."
            )
        if isinstance(self.sampler, ResumableSampler):  # a copy of another may share its state
            replay.load(copy.copy(self.sampler), snapshot["sampler"])
        if place["saved_by"] is not None:
            self._check_rank(place["saved_by"], snapshot)
        return place, place["finished"]

    def _resume_at(self, epoch: int, place: replay.Place, is_finished: bool) -> None:
        super()._resume_at(epoch, place, is_finished)
        self._last = self._unfinished
        self._carried = place["snapshot"] if is_finished else None
        if place["is_numbered"]:
            replay.set_epoch(self.sampler, self.epoch)

    def _check_rank(self, saved_by: object, snapshot: replay.Snapshot) -> None:
        """Another rank's state does if this rank's own order follows from it."""
        mine = self._saved_by(snapshot)
        if not isinstance(saved_by, list | tuple) or list(map(type, saved_by)) != [int] * len(mine):
            raise ValueError(
                position.damaged("saved_by", f"must be {len(mine)} integers", saved_by)
            )
        has_state = snapshot["sampler"] is not None or snapshot["iterator"] is not None
        suits_all = not has_state or isinstance(self._innermost(), DistributedSampler)
        if list(saved_by[:2]) != mine[:2] and not (suits_all and list(saved_by[1:]) == mine[1:]):
            raise ValueError(
                f"A {type(self.sampler).__name__} resumes only where it would give the same "
                f"indices, but the state is that of rank {saved_by[0]} of {saved_by[1]}, and this "
                f"is rank {mine[0]} of {mine[1]}. Load each rank's own state on as many ranks, or "
                "use a DaskDistributedSampler, whose state resumes on any."
            )

    def _start(self) -> Iteration:
        place = self.position.place
        used = _Used(place["count"], place["rows_before"]) if place else _NOTHING
        items: Iterator[object]
        if place and place["finished"]:
            items, origin = iter(()), replay.Origin(place["snapshot"])
        elif (last := self._last) and last.unused:  # it goes on after what has been used
            earlier, origin = last.used(), last.origin
            used = used if place else earlier
            replay.skip_items(last.unused, used.items - earlier.items)
            last.unused, items = itertools.tee(last.unused)
        else:
            snapshot, self._carried = place["snapshot"] if place else self._carried, None
            epoch = self.epoch if self._is_numbered() else None
            items, origin = replay.run(self.sampler, snapshot, used.items, epoch)
        self._last = _Replay(self, items, origin, used)
        return self._last


class _Replay(Iteration):
    """One iteration of the wrapped sampler. Its error is kept for when the loader gets that far.

    Attributes
    ----------
    unused : iterator or None
        For a sampler that runs only once, its items from about the last that was handed out.
    """

    counts_epochs = False
    unused: Iterator[object] | None = None
    _rows = _last_size = 0

    def __init__(
        self, owner: PrefetchSampler, items: Iterator[Any], origin: replay.Origin, start: _Used
    ) -> None:
        super().__init__(owner.epoch)
        self._owner, self._items, self.origin = owner, items, origin
        self._start = start
        self._is_batched: bool | None = None
        self._error: Exception | None = None
        self._agreements: list[ranks.Agreement] = []
        self._forgotten = 0  # items that have been dropped from `unused`
        if replay.runs_only_once(owner.sampler):
            self._items, self.unused = itertools.tee(items)

    @property
    def rows(self) -> int:
        return self._rows

    @rows.setter
    def rows(self, rows: int) -> None:
        self._last_size, self._rows = rows - self._rows, rows

    def draw(self, count: int) -> tuple[Sequence[object], np.ndarray]:
        items, length = self._items_for(count), len(self._owner.dataset)
        batches = (
            [one if is_batch(one) else [one] for one in items] if self._is_batched else [items]
        )
        runs = [rows for rows, _ in in_runs(batches, length) if rows[0] >= 0]
        return items, np.concatenate([np.empty(0, np.int64), *runs])

    def steps(self, batching: Batching, length: int, seed: int) -> Iterator[Steps]:
        inner, size = self._owner._innermost(), batching.size
        own_seed, ranks = getattr(inner, "seed", None), getattr(inner, "num_replicas", 1)
        key = transforms_key(seed if own_seed is None else own_seed, self.epoch)
        if size:
            self._start = self._start._replace(rows=self._start.items)
        done, blocks = self._start.rows, block_sizes()
        while not self.is_drawn:
            items = self._batches(next(blocks), batching)
            first, batches = 0, [one if is_batch(one) else [one] for one in items]
            for rows, borders in in_runs(batches, length):
                positions = np.arange(done, done + len(rows)) * ranks + getattr(inner, "rank", 0)
                done, last = done + len(rows), first + len(borders) - 1
                own = items[first:last] if batching.keeps_items or rows[0] < 0 else None
                yield Steps(rows, positions, borders, key, own)
                first = last

    def used(self) -> _Used:
        """Move `unused` past the items that have been handed out, and count all such items."""
        if self.unused:
            surplus = self.count - self._forgotten
            next(islice(self.unused, surplus, surplus), None)
            self._forgotten += surplus
        return _Used(self._start.items + self.count, self._start.rows + self.rows)

    def state_after(self, count: int) -> Saved:
        is_over = count == self.count and (self.is_complete or self.is_exhausted)
        if is_over and not self.unused:
            return self._owner._state(self.epoch, finished=True)
        return self._state(count, self.rows)

    def state_before_the_last_batch(self) -> Saved:
        count = self.count - (1 if self._is_batched else self._last_size)
        return self._state(count, self.rows - self._last_size)

    def end(self) -> None:
        error, self._error = self._error, None
        if error:
            raise error
        for one in self._agreements:
            one.finish()
        super().end()

    def close(self, is_undone: bool) -> None:
        if is_undone:
            self.counts_epochs, self.released, self.rows = False, 0, 0
            if not (self._start.items or self.unused):
                self._owner._carried = self.origin.before
        self.pass_on_the_next_epoch()
        self._items = iter(())
        if type(self._owner) is not weakref.ProxyType:  # a cycle would keep the dataset open
            self._owner = weakref.proxy(self._owner)

    def pass_on_the_next_epoch(self) -> None:
        """Give the wrapped sampler its next epoch, unless it has been given another.

        Such a sampler cannot say whether ``set_epoch`` was called on it. So the loader's call comes
        right after an iteration, and a later one by the user replaces it.
        """
        counts, self.counts_epochs, inner = self.counts_epochs, False, self._owner._innermost()
        position = self._owner.position
        is_unchanged = position.has_begun and position.epoch == self.epoch
        if (
            counts
            and is_unchanged
            and inner is not None
            and getattr(inner, "epoch", self.epoch) == self.epoch
        ):
            inner.set_epoch(self.epoch + 1)

    def _state(self, count: int, rows: int) -> Saved:
        used = _Used(self._start.items + count, self._start.rows + rows)
        return self._owner._state(self.epoch, used, self.origin.snapshot_for(used.items))

    def _batches(self, rows: int, batching: Batching) -> list[Any]:
        if not (size := batching.size):
            return self._items_for(rows)
        self._is_batched = False
        items = self._items_for(max(rows // size, 1) * size)
        stop = len(items) // size * size if batching.drop_last or self._error else len(items)
        return [items[start : start + size] for start in range(0, stop, size)]

    def _items_for(self, rows: int) -> list[Any]:
        """Draw items for about so many rows."""
        self.used()
        items: list[Any] = []
        try:
            with ranks.put_off(self._agreements):
                if self._is_batched is None:
                    items.extend(islice(self._items, 1))
                    self._is_batched = bool(items) and is_batch(items[0])
                if self._is_batched:
                    rows -= sum(map(len, items))
                    while rows > 0 and (more := list(islice(self._items, 1))):
                        items += more
                        rows -= max(len(more[0]), 1) if is_batch(more[0]) else 1
                else:
                    items.extend(islice(self._items, rows - len(items)))
                    rows -= len(items)
        except Exception as error:
            self._error = error
        self.drawn, self.is_drawn = self.drawn + len(items), rows > 0 or bool(self._error)
        return items
