"""What both samplers do alike: epochs, a loaded position, and running one iteration."""

from __future__ import annotations

import copy
from collections.abc import Generator, Iterator
from itertools import chain
from typing import Any, Generic, NamedTuple, TypeVar

from dask_torch_data._compat import frameworks
from dask_torch_data._sampling.lookahead import LookAhead
from dask_torch_data._sampling.resume import ResumeState

Place = TypeVar("Place")


class Iteration(NamedTuple):
    epoch: int
    lookahead: LookAhead
    origin: Any  # what the sampler's state needs to know about how it began


class ResumableSampler(Generic[Place]):
    """A sampler that publishes its indices ahead, and can resume at a ``Place`` in an epoch."""

    def __init__(self) -> None:
        self._resume: ResumeState[Place] = ResumeState()
        self._current: Iteration | None = None  # the one that state_dict describes
        self._previous: Iteration | None = None  # the last one begun

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self._blocks(whole=False))

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the epoch and a loaded position, and no part in a running iteration."""
        return {
            **vars(self),
            "_current": None,
            "_previous": None,
            "_resume": copy.copy(self._resume),
        }

    @property
    def _running(self) -> Iteration | None:
        """The iteration under way or just ended, unless another epoch has been chosen since."""
        current = self._current
        return current if current and current.epoch == self._resume.epoch else None

    def _blocks(self, *, whole: bool) -> Generator[Any, None, None]:
        self._resume.open()
        self._current = None
        return self._run(whole)

    def _run(self, whole: bool) -> Generator[Any, None, None]:
        """Run one iteration. Being a generator, it reads epoch and rank at the first ``next``."""
        frameworks.begin(self, epoch_is_chosen=self._resume.epoch_is_chosen)
        self._current = self._previous = iteration = self._begin()
        try:
            yield from iteration.lookahead.blocks(lambda: self._near_end(iteration), whole=whole)
        finally:
            self._ended()

    def _begin(self) -> Iteration:
        raise NotImplementedError

    def _near_end(self, iteration: Iteration) -> None:
        """Called now and then, once every index has been drawn."""

    def _ended(self) -> None:
        """Called when an iteration has run out or was dropped."""
