"""What goes along with a fetch: its counters, its limits, and the means to cancel it."""

from __future__ import annotations

import threading

from dask_torch_data import _config
from dask_torch_data._stats import Counters


class Cancelled(Exception):
    """Nobody wants these rows any more."""


class FetchContext:
    """The settings of one fetch.

    Parameters
    ----------
    pool_bytes : int
        Bounds the on-demand chunks that the fetch may keep in memory.
    cancelled : threading.Event, optional
        Given for a fetch in the background, which stops soon after the event is set.

    Attributes
    ----------
    timed_out : bool
        Whether the fetch failed after a whole time-out, so that a second try would be too slow.
    """

    def __init__(
        self,
        counters: Counters | None = None,
        pool_bytes: int = 0,
        cancelled: threading.Event | None = None,
    ) -> None:
        self.counters = counters or Counters()
        self.pool_bytes = pool_bytes
        self.cancelled = cancelled
        self.timeout = _config.seconds("timeout")
        self.timed_out = False

    @property
    def in_background(self) -> bool:
        return self.cancelled is not None

    def check(self) -> None:
        if self.cancelled and self.cancelled.is_set():
            raise Cancelled
