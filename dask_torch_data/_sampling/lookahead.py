"""Hand indices out at the speed of a list, while the read-ahead hears of them well before."""

from __future__ import annotations

import atexit
import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from operator import length_hint
from typing import Any, NamedTuple

import numpy as np

from dask_torch_data._sampling.feed import Feed

logger = logging.getLogger(__name__)

LARGEST_PIECE = 2**15
_FIRST_PIECE = 2**10


class Piece(NamedTuple):
    """Some consecutive things to hand out, and the rows that they will cause to be read."""

    items: np.ndarray | list[Any]
    rows: np.ndarray


class Handout:
    """One iteration of a sampler, drawn in pieces that are announced before they are handed out.

    ``draw(n)`` returns the next piece, of about ``n`` rows, or ``None`` at the end. A sampler may
    keep this object to ask how far it has come: the iterator is not reachable from here, so
    dropping that ends the iteration at once.
    """

    def __init__(self, draw: Callable[[int], Piece | None], feed: Feed) -> None:
        self.feed = feed
        self.all_announced = False
        self.ran_out = False  # the consumer asked for more than there was
        self._draw: Callable[[int], Piece | None] | None = draw
        self._pid = os.getpid()
        self._queue: deque[Piece] = deque()
        self._queued_rows = 0
        self._reach = _FIRST_PIECE  # grows, so that the first index need not wait for many
        self._current: Iterator[Any] = iter(())
        self._released = 0

    @property
    def count(self) -> int:
        """How many items have been handed out."""
        return self._released - length_hint(self._current)

    @property
    def complete(self) -> bool:
        """Whether every item has been handed out."""
        return self.all_announced and not self._queue and not length_hint(self._current)

    def announce(self, *, at_leisure: bool = False) -> None:
        """Draw and announce enough to stay ahead once the next piece has been handed out."""
        lookahead = self.feed.lookahead
        if at_leisure:
            self._reach = max(lookahead, self._reach)
        size = min(
            self._reach, max(lookahead // 4, 1) if lookahead else LARGEST_PIECE, LARGEST_PIECE
        )
        wanted = min(lookahead, 4 * self._reach)
        self._reach = min(4 * self._reach, max(lookahead, LARGEST_PIECE))
        while self._draw and (
            len(self._queue) < 2 or self._queued_rows - _weight(self._queue[0]) < wanted
        ):
            if (piece := self._draw(size)) is None:
                self._draw, self.all_announced = None, True
                return
            if lookahead and piece.rows.size:
                self.feed.announce(piece.rows)
            self._queue.append(piece)
            self._queued_rows += _weight(piece)

    def pieces(self, near_end: Callable[[], None] = lambda: None) -> Iterator[Iterator[Any]]:
        """Yield iterators to chain. ``near_end`` is called between them once all is announced."""
        try:
            while True:
                self.announce()
                if self.all_announced:
                    near_end()
                if not self._queue:
                    self.ran_out = True
                    return
                piece = self._queue.popleft()
                self._queued_rows -= _weight(piece)
                self._current = iter(_as_list(piece))
                self._released += len(piece.items)
                yield self._current
        finally:
            self.close()

    def close(self) -> None:
        self._draw = None
        if os.getpid() != self._pid:
            return  # a forked child collecting its copy of the parent's iterator
        if self.complete:
            self.feed.finish()
        else:
            self.feed.close()

    def take_back(self) -> list[Any]:
        """End the iteration, and return the items that were drawn and not handed out."""
        self._draw = None
        items = list(self._current)
        self._released -= len(items)
        while self._queue:
            items += _as_list(self._queue.popleft())
        self._queued_rows = 0
        return items


def _weight(piece: Piece) -> int:
    return max(len(piece.rows), len(piece.items))


def _as_list(piece: Piece) -> list[Any]:
    return piece.items.tolist() if isinstance(piece.items, np.ndarray) else piece.items


class HeadStart:
    """A guess at the next iteration, begun in the background. Dropping it undoes it."""

    def __init__(self, guess: Hashable, begin: Callable[[], Handout], previous: Feed) -> None:
        self._guess = guess
        self._pid = os.getpid()
        self._ready: list[Handout] = []
        self._thread = threading.Thread(
            target=self._prepare, args=(begin, previous), name="torch-data-next-epoch", daemon=True
        )
        _threads.add(self._thread)
        self._thread.start()

    def _prepare(self, begin: Callable[[], Handout], previous: Feed) -> None:
        try:
            self._ready.append(handout := begin())
            handout.announce(at_leisure=True)
            handout.feed.warm(previous)
        except Exception:  # the iteration itself will meet the cause, if it ever comes
            logger.warning("Could not read ahead into the next epoch", exc_info=True)
            self._discard()

    def claim(self, actual: Hashable) -> Handout | None:
        """Return the iteration if the guess was right."""
        if actual != self._guess or os.getpid() != self._pid:
            return None
        self._thread.join()
        return self._ready.pop() if self._ready else None

    def _discard(self) -> None:
        while self._ready:
            self._ready.pop().close()

    __del__ = _discard  # the thread holds this object, so it has ended by then


_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


@atexit.register
def _join_threads() -> None:
    # A daemon thread that returns from torch while Python shuts down aborts the process.
    for thread in list(_threads):
        if thread.is_alive():
            thread.join(timeout=30)
