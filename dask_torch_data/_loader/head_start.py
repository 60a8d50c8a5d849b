"""Begins to fetch a loader's next epoch while the end of this one is being trained on."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from dask_torch_data._order.position import Iteration
from dask_torch_data._order.steps import Steps
from dask_torch_data._read.read_ahead import ReadAhead
from dask_torch_data._threads import IDLE_SECONDS, call_when_idle, cancel_call

_SPARE_SECONDS = 0.25  # for which the rows that have come must last, or nothing would be gained


class HeadStart:
    """Passes fetches from one iteration to the next, which uses those that are what it needs.

    Only an epoch that came right after another gives one, since it is wasted after the last.
    """

    def __init__(self) -> None:
        self._coming: ReadAhead | None = None
        self._ended = -math.inf

    def __reduce__(self) -> tuple[Any, ...]:
        return HeadStart, ()

    def begin(self, ahead: ReadAhead) -> bool:
        """Give ``ahead`` what has been fetched. Tell whether it should give a head start too."""
        coming, self._coming = self._coming, None
        if coming:
            cancel_call(coming.close)
            ahead.take_over(coming)
        view = ahead.view
        is_remote = view.on_demand or any(one.rows.scheduler_address for one in view.readers)
        is_repeated = time.monotonic() - self._ended < IDLE_SECONDS
        return is_remote and is_repeated and not view.has_functions

    def consider(self, ahead: ReadAhead, following: Callable[[], Iterator[Steps]]) -> None:
        """Start on the ``following`` steps, if all rows of this epoch have come a while ago."""
        if not self._coming and ahead.idle_seconds() > _SPARE_SECONDS:
            self._coming = ahead.successor(following())

    def end(self, iteration: Iteration) -> None:
        """This waits for no lock, so a finalizer may call it."""
        if iteration.batches > 1:  # so it was no peek
            self._ended = time.monotonic()
        if self._coming:
            call_when_idle(self._coming.close, IDLE_SECONDS)
