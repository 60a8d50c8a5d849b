"""One iteration of the loader."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any, Protocol, Self

from dask_torch_data._loader.device import Transfer
from dask_torch_data._loader.maker import Failure, Sizes
from dask_torch_data._loader.order import Progress
from dask_torch_data._loader.producers import Result


class Producer(Protocol):
    progress: Progress
    transfer: Transfer

    def next(self) -> Result | None:
        """Wait for the next batches. ``None`` means that there are no more."""

    def close(self) -> None: ...


class LoaderIterator:
    """Hands out batches in order, and counts them. Dropping it stops the work in the background.

    It starts at the first ``next``, since frameworks set the epoch after they have called ``iter``.
    After an error at one batch it goes on with the next, as torch's does.
    """

    def __init__(self, start: Callable[[], Producer], length: Callable[[], int]) -> None:
        self._start: Callable[[], Producer] | None = start
        self._length, self._pid = length, os.getpid()
        self._producer: Producer | None = None
        self._ready: Iterator[tuple[int, Any, Sizes]] = iter(())
        self._rows = self._batches = 0  # with those that failed

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return self._length()

    def __next__(self) -> Any:
        size, batch, sizes = next(self._ready, None) or self._wait()
        self._rows += size
        self._batches += 1
        if type(batch) is Failure:
            try:
                raise batch.error
            finally:
                del self  # or the traceback would keep this iterator, and its threads, going
        producer = self._producer
        assert producer
        if producer.transfer.must_finish:
            batch = producer.transfer.finish(batch)
        # A state that is saved right after an error still has the failed batch to come.
        producer.progress.rows, producer.progress.batches = self._rows, self._batches
        for reader, rows in sizes:
            reader.counters.count_batch(rows)
        return batch

    def __del__(self) -> None:
        self._close()

    def _wait(self) -> tuple[int, Any, Sizes]:
        if start := self._start:
            self._start = None
            self._producer = start()
        if (producer := self._producer) is None:
            raise StopIteration
        if (result := producer.next()) is None:
            self._close()
            producer.progress.end()
            raise StopIteration
        lengths, made = result
        self._ready = zip(lengths, made.batches, made.sizes, strict=True)
        return next(self._ready)

    def _close(self) -> None:
        producer, self._producer, self._ready = self._producer, None, iter(())
        if producer and self._pid == os.getpid():  # a forked child must leave its copy alone
            producer.close()
            producer.progress.close()
