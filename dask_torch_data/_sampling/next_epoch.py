"""Begins the next epoch in the background, so that its first batch comes at once."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Hashable

from dask_torch_data._sampling.lookahead import LookAhead
from dask_torch_data._sampling.publisher import Publisher
from dask_torch_data._threads import DaemonExecutor, call_when_idle, cancel_call

logger = logging.getLogger(__name__)


class NextEpoch:
    """An iteration that was begun on a ``guess`` of what the sampler will be asked for next."""

    def __init__(
        self, guess: Hashable, begin: Callable[[], LookAhead], warm_up: Callable[[Publisher], None]
    ) -> None:
        self._guess, self._pid = guess, os.getpid()
        executor = DaemonExecutor(1, "next-epoch", runs_torch=True)
        self._untaken = [executor.submit(_prepare, begin, warm_up)]

    def claim(self, actual: Hashable) -> LookAhead | None:
        """Return the iteration if the guess was right, and it has not expired."""
        if actual == self._guess:
            return self._take()
        self._discard()
        return None

    def expire_soon(self) -> None:
        """Free the rows unless they are claimed soon, since the next epoch may never come."""
        if self._pid == os.getpid():
            call_when_idle(self._discard)

    def _take(self) -> LookAhead | None:
        cancel_call(self._discard)
        try:
            return self._untaken.pop().result() if self._pid == os.getpid() else None
        except IndexError:
            return None

    def _discard(self) -> None:
        if iteration := self._take():
            iteration.close()


def _prepare(
    begin: Callable[[], LookAhead], warm_up: Callable[[Publisher], None]
) -> LookAhead | None:
    iteration = None
    try:
        iteration = begin()
        iteration.draw_ahead(at_once=True)
        warm_up(iteration.publisher)
        return iteration
    except Exception:  # the iteration itself will meet the cause, if it ever comes
        logger.warning("Reading ahead into the next epoch failed", exc_info=True)
        if iteration:
            iteration.close()
        return None
