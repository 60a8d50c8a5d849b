"""Gathers small batches into blocks, which a background thread sends on."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from dask_torch_data._shipped.chunks.buffers import BufferPool
from dask_torch_data._threads import DaemonExecutor
from dask_torch_data._writer.values import Values, fields_of

BLOCK_BYTES = 1 << 23
_IN_FLIGHT = 2  # blocks that may wait or be on their way while the next is filled
_BOOKKEEPING = 40  # bytes for each row: its number, and sorting by it
_EVIDENCE = 16  # rows on each side of a block's first, which show whether they come in order
_STRING_BYTES = 1 << 10  # a guess for a row that holds strings

Block = tuple[np.ndarray, np.ndarray]  # the rows' numbers, and the rows


class Staging:
    """Copies rows like ``row``, and calls ``put`` for each full block. Its memory is bounded.

    With ``at_once``, calls of ``put`` may overlap. With ``group``, a block of rows that come in
    order ends at a multiple of that many rows.
    """

    def __init__(
        self, row: np.ndarray, put: Callable[..., None], *, at_once: bool, group: int = 0
    ) -> None:
        self._row, self._put, self._group = row, put, group
        nbytes = row.itemsize * math.prod(row.shape[1:]) + _STRING_BYTES * row.dtype.hasobject
        self._capacity = self._limit = max(BLOCK_BYTES // (nbytes + _BOOKKEEPING), 1)
        self._executor = DaemonExecutor(_IN_FLIGHT if at_once else 1, "write")
        self._sending: deque[tuple[Future[None], Block]] = deque()
        self._used = 0  # rows of the block that is being filled
        self._use(self._new_block())

    def add(self, numbers: np.ndarray, values: Values) -> None:
        """Copy some rows. This waits only when earlier blocks are still on their way."""
        start = 0
        while start < len(numbers):
            if self._used == self._limit:
                self._send()
            if self._group and not self._used:
                to_border = self._group - int(numbers[start]) % self._group
                near = numbers[max(start - _EVIDENCE, 0) : start + _EVIDENCE]
                is_in_order = len(near) > 1 and is_a_range(near)
                self._limit = to_border if is_in_order else self._capacity
            count = min(len(numbers) - start, self._limit - self._used)
            given, place = slice(start, start + count), slice(self._used, self._used + count)
            self._block[0][place] = numbers[given]
            if isinstance(values, dict):
                for key, field in values.items():
                    self._fields[key][place] = field[given]
            else:
                self._block[1][place] = values[given]
            start, self._used = start + count, self._used + count

    def send_early(self) -> None:
        """Send the rows that wait for their block to fill, unless others are on their way."""
        if self._used and all(future.done() for future, _ in self._sending):
            self._send()

    def flush(self) -> None:
        """Return when every row has been put, or raise what putting one raised."""
        if self._used:
            self._send()
        for future, _ in self._sending:
            future.result()

    def close(self) -> None:
        """Send no more blocks, and wait for those that are on their way."""
        for future, _ in self._sending:
            future.cancel()
        self._executor.shutdown()

    def _send(self) -> None:
        spare = None
        if len(self._sending) >= _IN_FLIGHT:
            self._sending[0][0].result()  # one that failed stays first, and so is raised again
            spare = self._sending.popleft()[1]
        numbers, rows = self._block
        future = self._executor.submit(self._put, numbers[: self._used], rows[: self._used])
        self._sending.append((future, self._block))
        self._use(spare or self._new_block())

    def _new_block(self) -> Block:
        count = max(self._capacity, self._group)
        empty = BufferPool().empty  # once malloc has freed a block, it keeps all that is smaller
        rows = empty((count, *self._row.shape[1:]), self._row.dtype)
        return empty((count,), np.dtype(np.int64)), rows

    def _use(self, block: Block) -> None:
        self._block, self._fields, self._used = block, fields_of(block[1]), 0


def is_a_range(numbers: np.ndarray) -> bool:
    return bool((numbers[1:] == numbers[:-1] + 1).all())
