"""Learns which positions of an index buffer this process reads."""

from __future__ import annotations

import numpy as np

from dask_torch_data._pipeline.index_buffer import Positions


class Cursor:
    """A pattern of reads: `batch` positions in a row, every `stride` positions.

    A loader with no workers reads every position. Loader workers take turns, and so do the ranks
    under Accelerate. Nobody says which turn is whose, so the cursor learns it from the reads.

    Parameters
    ----------
    workers : int
        How many loader workers share the buffer, or 1.
    """

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self.batch = self.stride = 0  # until there is a pattern
        self._origin = 0
        self._run: range | None = None  # the latest positions that were read in a row
        self._step = 0  # from the run before that

    @property
    def share(self) -> float:
        """The fraction of all positions that this process reads."""
        return self.batch / self.stride

    def likely(self) -> list[int]:
        """Return the positions at which the next read that was not expected may begin."""
        if (run := self._run) is None:
            return [0]
        return [run.stop, run.start + len(run) * self.workers, run.start + self._step]

    def observe(self, position: int, size: int) -> bool:
        """Note a read that was not expected. If it completes a pattern, follow that from now on.

        One stray read is no pattern, so looking at a row in mid-epoch disturbs nothing.
        """
        last, self._run = self._run, range(position, position + size)
        if last is None or last.stop == position:
            if last is not None:
                self._run = range(last.start, position + size)
            in_a_row = self.workers == 1 and (last is not None or position == 0)
            return in_a_row and self.follow(position, size, size)
        step, turn = position - last.start, len(last) * self.workers
        regular = step == turn or (step == self._step and step > 0 and step % turn == 0)
        self._step = step
        return regular and self.follow(position, len(last), step)

    def follow(self, origin: int, batch: int, stride: int) -> bool:
        self._origin, self.batch, self.stride = origin, batch, stride
        return True

    def resize(self, size: int) -> None:
        """Note the size of a read that was expected. Only reads of every position may change it."""
        if self.batch == self.stride:
            self.batch = self.stride = size

    def positions(self, start: int, count: int) -> Positions:
        """Return the first ``count`` positions of the pattern from ``start`` on."""
        if self.batch == self.stride:
            return range(start, start + count)
        turns, within = divmod(start - self._origin, self.stride)
        first = turns * self.batch + min(within, self.batch)
        rows = np.arange(first, first + count)
        return self._origin + rows // self.batch * self.stride + rows % self.batch
