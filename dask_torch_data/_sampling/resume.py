"""Where a sampler's next iteration begins, in whatever order a loader makes its calls."""

from __future__ import annotations

from typing import Generic, NamedTuple, TypeVar

from dask_torch_data._arguments import whole_number

T = TypeVar("T")


class _Loaded(NamedTuple, Generic[T]):
    place: T
    epoch: int
    finished: bool
    by_loader: bool


class ResumeState(Generic[T]):
    """A sampler's epoch, and a loaded place that waits for the next iteration.

    Loaders call ``iter`` more often than they iterate, so the place is used up only when an index
    is asked for. ``StatefulDataLoader`` holds a state back until it is iterated, which is after
    the user's ``set_epoch``. It can be told from a user, since it calls ``iter`` just before
    ``load_state_dict``. If its own iterator had ended, it then opens another at once.
    """

    def __init__(self) -> None:
        self.epoch = 0
        self.epoch_is_fresh = False  # set, and not yet iterated
        self.epoch_was_set = False
        self._opening = False
        self._loaded: _Loaded[T] | None = None
        self._opened_since_load = 0

    @property
    def place(self) -> T | None:
        """Where the next iteration resumes, or ``None`` if it starts whole."""
        loaded = self._loaded
        if loaded is None or loaded.epoch != self.epoch:
            return None
        reopened = loaded.finished and loaded.by_loader and self._opened_since_load > 1
        # Where nobody numbers the epochs, a new iterator is the only sign of the next one.
        return None if reopened and not self.epoch_was_set else loaded.place

    @property
    def epoch_is_chosen(self) -> bool:
        """Whether the next iteration's epoch has been set or loaded."""
        return self.epoch_is_fresh or self.place is not None

    def set_epoch(self, epoch: int) -> None:
        self.epoch = whole_number("epoch", epoch)
        self.epoch_is_fresh = self.epoch_was_set = True
        self._opening = False

    def load(self, place: T, epoch: int, finished: bool) -> None:
        moved_on = self.epoch_is_fresh and (finished or self._opening) and epoch < self.epoch
        if moved_on or (finished and epoch + 1 == self.epoch):
            self._loaded = None
            return
        self.epoch = epoch
        self._loaded = _Loaded(place, epoch, finished, by_loader=self._opening)
        self._opened_since_load = 0

    def open(self) -> None:
        """Note a call of ``iter``."""
        self._opening = True
        self._opened_since_load += 1

    def begin(self) -> T | None:
        """Note that an iteration's first index is asked for, and return its place."""
        place, loaded = self.place, self._loaded
        may_reopen = loaded and loaded.finished and loaded.by_loader and self._opened_since_load < 2
        if not may_reopen:
            self._loaded = None
        self.epoch_is_fresh = self._opening = False
        return place
