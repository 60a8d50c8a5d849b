"""Where a sampler stands: the epoch and start of its next iteration, and how far the last came."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from operator import length_hint
from typing import Any, NamedTuple

import numpy as np

from dask_torch_data._arguments import whole_number
from dask_torch_data._order.state import State
from dask_torch_data._order.steps import Batching, Steps


class Iteration(ABC):
    """One pass over a sampler. Whoever runs it draws ahead, and says what has been handed out.

    Attributes
    ----------
    released : int
        The sampler's items that have been handed out, or are in ``waiting``.
    batches, rows : int
        How many batches a `DaskDataLoader` has been asked for, and how many rows it has handed out.
    ranks, pool_bytes, loaded_per_row
        What decides how far ahead on-demand chunks are loaded: see `Mode`.
    """

    ranks = 1
    pool_bytes: int | None = None
    loaded_per_row: float | None = None

    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self.released = self.drawn = self.batches = self.rows = 0
        self.waiting: Iterator[Any] = iter(())
        self.is_drawn = self.is_exhausted = False

    @property
    def count(self) -> int:
        """How many items have been handed out."""
        return self.released - length_hint(self.waiting)

    @property
    def is_complete(self) -> bool:
        return self.is_drawn and self.count == self.drawn

    @abstractmethod
    def draw(self, count: int) -> tuple[np.ndarray | list[Any], np.ndarray]:
        """Return items for about ``count`` rows, none at the end, and the rows that they read."""

    @abstractmethod
    def steps(self, batching: Batching, length: int, seed: int) -> Iterator[Steps]:
        """Draw the items as batches of a dataset of ``length`` rows."""

    def following(self, batching: Batching, length: int, seed: int) -> Iterator[Steps]:
        """Return the likely steps of the next epoch, if they can be known. This changes nothing."""
        return iter(())

    @abstractmethod
    def state_after(self, count: int) -> State:
        """Return the state once ``count`` items have been used."""

    def end(self) -> None:
        """Note that more was asked for than there is. An error that had to wait is raised now."""
        self.is_exhausted = True

    @abstractmethod
    def close(self, is_undone: bool) -> None:
        """Free the order. If the iteration ``is_undone``, the next one must repeat it."""


class _Next(NamedTuple):
    epoch: int = 0
    loaded: tuple[int, Any] | None = None  # an epoch, and the place in it at which to resume
    is_set: bool = False  # by `set_epoch`, since an iteration last began
    begun_by: frozenset[int | None] = frozenset()  # the loaders that go on to the following epoch


class _Undo(NamedTuple):
    previous: Iteration | None
    before: _Next
    after: _Next


class Position:
    """The one holder of a sampler's epoch and place, which its `DaskDataLoader` uses too.

    Attributes
    ----------
    current : Iteration or None
        The one that a state describes. Without one, a state is the start of the next.
    is_numbered : bool
        Whether ``set_epoch`` was ever called.
    """

    def __init__(self) -> None:
        self.current: Iteration | None = None
        self.is_numbered = False
        self._next = _Next()
        self._open: dict[Iteration, _Undo] = {}  # those that no later choice has replaced
        self._may_peek = True

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the epoch and a loaded place, and no part in a running iteration."""
        return {**vars(self), "current": None, "_open": {}}

    @property
    def epoch(self) -> int:
        return self._next.epoch

    @property
    def is_set(self) -> bool:
        return self._next.is_set

    @property
    def has_begun(self) -> bool:
        return bool(self._next.begun_by)

    @property
    def place(self) -> Any:
        """Where the next iteration resumes, or ``None`` if it starts whole."""
        loaded = self._next.loaded
        return loaded[1] if loaded and loaded[0] == self.epoch else None

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch. A loaded place in that epoch is kept."""
        epoch = whole_number("epoch", epoch)
        self._next, self.is_numbered = _Next(epoch, self._next.loaded, is_set=True), True
        self._open = {one: it for one, it in self._open.copy().items() if one.epoch == epoch}
        if self.current not in self._open:
            self.current = None

    def follow(self, epoch: int) -> None:
        """Take the epoch from a wrapped sampler. Unlike `set_epoch`, this replaces no iteration."""
        self._next, self.is_numbered = _Next(epoch, self._next.loaded), True

    def load(self, epoch: int, place: Any, is_finished: bool) -> None:
        """Resume at ``place``, unless the epoch is finished and a later one has been chosen."""
        if is_finished and epoch < self.epoch and (self.is_set or epoch + 1 == self.epoch):
            self._next = _Next(self.epoch, (epoch, place), self.is_set)
        else:
            self._next = _Next(epoch, (epoch, place), self.is_set)
        self.current, self._open = None, {}

    def skip_epoch(self) -> None:
        """Go on to the following epoch. ``set_epoch`` can still return to a loaded place."""
        self._next = _Next(self.epoch + 1, self._next.loaded)

    def forget_place(self) -> None:
        self._next = self._next._replace(loaded=None)

    def begin(
        self, start: Callable[[], Iteration], loader: int | None, move_on: Callable[[int], None]
    ) -> Iteration:
        """Call ``start``. If this loader has begun the present epoch, ``move_on`` first."""
        before, previous, running = self._next, self.current, self._open
        try:
            if loader is not None and loader in before.begun_by:
                move_on(before.epoch + 1)
            self.current = iteration = start()
        except BaseException:
            self._next, self.current = before, previous
            raise
        finally:
            self._open = running  # since moving on is no choice that replaces them
        self._next = _Next(iteration.epoch, begun_by=self._next.begun_by | {loader})
        self._open[iteration] = _Undo(previous if loader else None, before, self._next)
        return iteration

    def go_on_with(self, iteration: Iteration) -> None:
        """Note that an iteration, which may not be the newest, has been asked for more."""
        if undo := self._open.get(iteration):
            self.current = iteration
        if iteration.batches == 2:
            self._may_peek = True
            if undo:  # or all earlier iterations would stay alive
                self._open[iteration] = undo._replace(previous=None)

    def close(self, iteration: Iteration, *, may_be_a_peek: bool = False) -> None:
        """End an iteration. One that was dropped after one batch is undone, but not twice running.

        This waits for no lock, so a finalizer may call it.
        """
        undo, is_undone = self._open.pop(iteration, None), False
        if may_be_a_peek and iteration.batches == 1 and not iteration.is_exhausted and undo:
            if is_undone := self._may_peek and self._next is undo.after:
                self._next = undo.before
            self._may_peek = False
            is_in_a_loop = (
                undo.previous and undo.previous.batches > 1 and undo.previous in self._open
            )
            if self.current is iteration and (is_undone or is_in_a_loop):
                self.current = undo.previous
        self._may_peek |= iteration.is_exhausted
        iteration.close(is_undone)
