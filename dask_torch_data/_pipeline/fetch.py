"""Rows that are being fetched in the background."""

from __future__ import annotations

import functools
import logging
import threading
import time
from collections.abc import Callable

import numpy as np

from dask_torch_data import _threads
from dask_torch_data._context import FetchContext
from dask_torch_data._sources.source import Fetched
from dask_torch_data._transport.connect import seceded

logger = logging.getLogger(__name__)

Fetch = Callable[[np.ndarray, FetchContext], list[Fetched]]


class Span:
    """One fetch on a thread of its own."""

    def __init__(self, indices: np.ndarray, fetch: Fetch, context: FetchContext) -> None:
        self._context = context
        self._fetched: list[Fetched] | None = None
        self._timeout: Exception | None = None
        self._done = threading.Event()
        _threads.run(functools.partial(self._run, indices, fetch))

    def result(self) -> list[Fetched] | None:
        """Wait for the rows. ``None`` means that they did not come, and should be asked for anew.

        The cause may be a row that this read does not need. Only a time-out is raised, since
        asking again would make the caller wait twice as long.
        """
        if self._fetched is None and not self._done.is_set():
            began = time.perf_counter()
            if not self._done.wait(0.1):
                with seceded():
                    self._done.wait()
            self._context.counters.add(wait_seconds=time.perf_counter() - began)
            if self._timeout:
                raise self._timeout
        return self._fetched

    def cancel(self) -> None:
        self._context.cancelled = True

    def _run(self, indices: np.ndarray, fetch: Fetch) -> None:
        try:
            self._fetched = fetch(indices, self._context)
        except Exception as error:
            if not self._context.cancelled:
                logger.warning("Reading %d rows ahead failed: %s", len(indices), repr(error))
            if self._context.timed_out:
                self._timeout = error.with_traceback(None)
        finally:
            self._done.set()
