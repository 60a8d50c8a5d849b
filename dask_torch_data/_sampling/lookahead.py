"""Hands out indices at the speed of a list, and publishes them well before."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from operator import length_hint
from typing import Any, NamedTuple

import numpy as np

from dask_torch_data._sampling.publisher import Publisher

LARGEST_BLOCK = 2**15
_FIRST_BLOCK = 2**10


class Block(NamedTuple):
    """Consecutive indices or batches to hand out, and the rows that they will cause to be read."""

    items: np.ndarray | list[Any]
    rows: np.ndarray

    @property
    def size(self) -> int:
        return max(len(self.rows), len(self.items))

    def as_list(self) -> list[Any]:
        return self.items.tolist() if isinstance(self.items, np.ndarray) else self.items


class LookAhead:
    """One iteration of a sampler, drawn in blocks that are published before they are handed out.

    ``draw(n)`` returns the next block, of about ``n`` rows, or ``None`` at the end. A sampler may
    keep this object to ask how far it has come: the iterator is not reachable from here, so
    dropping that ends the iteration at once.
    """

    def __init__(
        self,
        draw: Callable[[int], Block | None],
        publisher: Publisher,
        at_the_end: Callable[[], None] = lambda: None,
    ) -> None:
        self.publisher, self._at_the_end = publisher, at_the_end
        self.all_drawn = False
        self.ran_out = False  # the consumer asked for more than there was
        self._draw: Callable[[int], Block | None] | None = draw
        self._queue: deque[tuple[Block, int]] = deque()  # each with its end in the index buffer
        self._queued_rows = 0
        self._reach = _FIRST_BLOCK  # grows, so that the first index need not wait for many
        self._current: Iterator[Any] = iter(())
        self._released = 0

    @property
    def count(self) -> int:
        """How many items have been handed out."""
        return self._released - length_hint(self._current)

    @property
    def complete(self) -> bool:
        """Whether every item has been handed out."""
        return self.all_drawn and not self._queue and not length_hint(self._current)

    def draw_ahead(self, *, at_once: bool = False) -> None:
        """Draw and publish enough to stay ahead once the next block has been handed out."""
        lookahead, queue = self.publisher.lookahead, self._queue
        if at_once:
            self._reach = max(lookahead, self._reach)
        size = min(
            self._reach, max(lookahead // 4, 1) if lookahead else LARGEST_BLOCK, LARGEST_BLOCK
        )
        wanted = min(lookahead, 4 * self._reach)
        self._reach = min(4 * self._reach, max(lookahead, LARGEST_BLOCK))
        while self._draw and (len(queue) < 2 or self._queued_rows - queue[0][0].size < wanted):
            if (block := self._draw(size)) is None:
                self._draw, self.all_drawn = None, True
                return
            queue.append((block, self.publisher.publish(block.rows)))
            self._queued_rows += block.size

    def blocks(self, near_end: Callable[[], None], *, whole: bool = False) -> Iterator[Any]:
        """Yield iterators to chain, or ``whole`` blocks of items, which count as handed out.

        ``near_end`` is called between them once all is drawn.
        """
        try:
            while True:
                self.draw_ahead()
                if self.all_drawn:
                    near_end()
                if not self._queue:
                    self.ran_out = True
                    return self._at_the_end()
                block, end = self._queue.popleft()
                self._queued_rows -= block.size
                self._current = iter(() if whole else block.as_list())
                self._released += len(block.items)
                self.publisher.hand_out(end)
                yield block.items if whole else self._current
        finally:
            self.close()

    def close(self) -> None:
        self._draw, self._at_the_end = None, lambda: None  # which hold the whole order
        self.publisher.end(is_complete=self.complete)

    def take_back(self) -> list[Any]:
        """End the iteration, and return the items that were drawn and not handed out."""
        self._draw = None
        items = list(self._current)
        self._released -= len(items)
        while self._queue:
            items += self._queue.popleft()[0].as_list()
        self._queued_rows = 0
        return items
