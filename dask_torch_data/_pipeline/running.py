"""Starts a prefetcher for an index buffer, and stops it when its work is over."""

from __future__ import annotations

from torch.utils.data import get_worker_info

from dask_torch_data._pipeline.group import ReaderGroup
from dask_torch_data._pipeline.index_buffer import IndexBuffer
from dask_torch_data._pipeline.prefetcher import Claim, Prefetcher
from dask_torch_data._pipeline.reader import DatasetReader, readers_by_id
from dask_torch_data._pipeline.sequential import SequentialBuffer
from dask_torch_data._threads import call_when_idle, cancel_call

_ABANDONED_SECONDS = 4.0  # after which reads that have no sampler are taken to have stopped


def prefetcher_for(buffer: IndexBuffer) -> Prefetcher | None:
    """Return this process's prefetcher for ``buffer``, unless one of its datasets is not open."""
    readers = [one for id in buffer.reader_ids if (one := readers_by_id.get(id)) and not one.closed]
    if len(readers) < len(buffer.reader_ids) or not buffer.end:
        return None
    if known := readers[0].prefetchers.get(buffer.id):
        return known
    worker = get_worker_info()
    workers = worker.num_workers if worker and not buffer.is_own else 1
    return _RunningPrefetcher(buffer, ReaderGroup(readers), workers).register()


def stop_ended(reader: DatasetReader) -> None:
    """Stop the prefetchers whose samplers have ended, which a loader worker is not told of."""
    for prefetcher in reader.prefetchers.copy().values():
        if not prefetcher.buffer.end:
            prefetcher.stop()


class _RunningPrefetcher(Prefetcher):
    """A prefetcher that its datasets know of until it stops."""

    reader: ReaderGroup
    _next: tuple[IndexBuffer, int] | None = None
    _last_position = -1

    def register(self) -> Prefetcher:
        """Return this prefetcher, or the one that another thread has just registered."""
        first, *others = self.reader.readers
        if (known := first.prefetchers.setdefault(self.buffer.id, self)) is self:
            for reader in others:
                reader.prefetchers[self.buffer.id] = self
            self.buffer.on_close = self.stop
            if isinstance(self.buffer, SequentialBuffer):
                call_when_idle(self._stop_if_abandoned, _ABANDONED_SECONDS)
        return known

    def advance(self, claims: list[Claim]) -> None:
        super().advance(claims)
        if self.is_finished:
            self.stop()
            self.buffer.release()
        elif self.cursor.share == 1 and not (self.reader.on_demand or self.reader.takes_rng):
            self.buffer.on_next = self._expect_next
        self._warm_up_next()

    def stop(self, keep_claimed: bool = False) -> None:
        super().stop(keep_claimed)
        self.buffer.on_close = self.buffer.on_next = None
        cancel_call(self._stop_if_abandoned)
        for reader in self.reader.readers:
            if reader.prefetchers.get(self.buffer.id) is self:
                reader.prefetchers.pop(self.buffer.id, None)

    def _stop_if_abandoned(self) -> None:
        before, self._last_position = self._last_position, self.position
        if self._last_position == before and not self.is_awaited:
            self.stop()
        elif not self.stopped:
            call_when_idle(self._stop_if_abandoned, _ABANDONED_SECONDS)

    def _expect_next(self, buffer: IndexBuffer, rows: int) -> None:
        self._next = buffer, rows
        self._warm_up_next()

    def _warm_up_next(self) -> None:
        """Start on the next epoch once this one leaves half of the budget unused."""
        if (coming := self._next) and self.is_nearly_done:
            (buffer, rows), self._next = coming, None
            if rows >= self.cursor.batch and (prefetcher := prefetcher_for(buffer)):
                prefetcher.warm_up(self.cursor.batch, rows)
