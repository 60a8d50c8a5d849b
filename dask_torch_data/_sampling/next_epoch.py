"""Begins the next epoch in the background, so that its first batch comes at once."""

from __future__ import annotations

import atexit
import logging
import os
import threading
import weakref
from collections.abc import Callable, Hashable

from dask_torch_data._sampling.lookahead import LookAhead
from dask_torch_data._sampling.publisher import Publisher
from dask_torch_data._threads import call_when_idle, cancel_call

logger = logging.getLogger(__name__)

_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class NextEpoch:
    """An iteration that was begun on a ``guess`` of what the sampler will be asked for next."""

    def __init__(
        self, guess: Hashable, begin: Callable[[], LookAhead], warm_up: Callable[[Publisher], None]
    ) -> None:
        self._guess, self._pid = guess, os.getpid()
        self._ready: list[LookAhead] = []
        self._thread = threading.Thread(
            target=self._prepare, args=(begin, warm_up), name="torch-data-next-epoch", daemon=True
        )
        _threads.add(self._thread)
        self._thread.start()

    def claim(self, actual: Hashable) -> LookAhead | None:
        """Return the iteration if the guess was right, and it has not expired."""
        cancel_call(self._discard)
        iteration = self._take() if self._pid == os.getpid() else None
        if iteration and actual != self._guess:
            iteration.close()
            return None
        return iteration

    def expire_soon(self) -> None:
        """Free the rows unless they are claimed soon, since the next epoch may never come."""
        if self._pid == os.getpid():
            call_when_idle(self._discard)

    def _prepare(
        self, begin: Callable[[], LookAhead], warm_up: Callable[[Publisher], None]
    ) -> None:
        try:
            self._ready.append(iteration := begin())
            iteration.draw_ahead(at_once=True)
            warm_up(iteration.publisher)
        except Exception:  # the iteration itself will meet the cause, if it ever comes
            logger.warning("Reading ahead into the next epoch failed", exc_info=True)
            while self._ready:
                self._ready.pop().close()

    def _take(self) -> LookAhead | None:
        self._thread.join()
        try:
            return self._ready.pop()
        except IndexError:
            return None

    def _discard(self) -> None:
        if iteration := self._take():
            iteration.close()


@atexit.register
def _join_threads() -> None:
    # A daemon thread that returns from torch while Python shuts down aborts the process.
    for thread in list(_threads):
        if thread.is_alive():
            thread.join(timeout=30)
