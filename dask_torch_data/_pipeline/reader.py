"""One dataset's reads."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from dask.utils import format_bytes
from distributed.system import MEMORY_LIMIT

from dask_torch_data import _batches, _config, _forking, _indexing
from dask_torch_data._context import Cancelled, Counters, FetchContext
from dask_torch_data._errors import TooLargeError
from dask_torch_data._indexing import Selection
from dask_torch_data._pipeline import row_cache
from dask_torch_data._pipeline.collate import is_plain
from dask_torch_data._pipeline.cursor import Part
from dask_torch_data._pipeline.fetch import Span
from dask_torch_data._pipeline.prefetcher import ReadAhead, as_key
from dask_torch_data._sources.row_reader import RowReader
from dask_torch_data._sources.source import Fetched

# Turns each source's rows for some equal batches into those batches, as the caller wants them.
Serve = Callable[[list[Any], int], Iterable[Any]]

# A tray should stay in the processor's cache, and be too few objects to set off garbage collection.
_TRAY_BYTES, _TRAY_BATCHES = 1 << 21, 64


def closed_error() -> ValueError:
    return ValueError("This dataset is closed, so it cannot be read. Open a new one.")


class Reader:
    """Reads ``rows`` of a store, by their position in ``rows``. Any thread may call it.

    A read returns one batch for each source, which belongs to the caller.
    """

    def __init__(self, store: RowReader, rows: Selection, ahead: ReadAhead | None = None) -> None:
        self.store, self.rows = store, rows
        self.ahead = ahead or ReadAhead(store, len(rows))
        self.closed = False
        self.after_fork()
        _forking.watch(self)
        store.join(id(self))

    def __reduce__(self) -> tuple[Any, ...]:
        if self.closed:
            raise closed_error()
        return Reader, (self.store, self.rows, self.ahead if _forking.spawning() else None)

    def after_fork(self) -> None:
        self.counters = Counters()
        self._lots: tuple[row_cache.Lot, ...] = ()

    def read_list(self, indices: Any, serve: Serve | None = None) -> tuple[list[Any], int]:
        """Like `read`, but quickest for a sampler's next batch, which needs no checking.

        With ``serve``, the batches after it are made ready for `ReadAhead.take_ready`.
        """
        if not (parts := self.ahead.claim(as_key(indices))):
            return self.read(list(indices) if isinstance(indices, tuple) else indices)
        if not (batches := self._cut(parts)):
            return self._read_now(self.select(indices)), len(indices)
        if serve and all(map(is_plain, batches)):
            self._fill_tray(parts[-1][0], len(indices), serve)
        return batches, len(indices)

    def read(self, index: Any) -> tuple[list[Any], int]:
        """Return the batches, and their length."""
        indices = self.select(index)
        return self._read_ahead(indices) or self._read_now(indices), len(indices)

    def select(self, index: Any) -> np.ndarray:
        """Return the indices that ``index`` means, if their rows can be held."""
        if self.closed:
            raise closed_error()
        selection = _indexing.as_indices(index, len(self.rows))
        if (nbytes := int(len(selection) * self.store.row_bytes)) > MEMORY_LIMIT // 2:
            raise TooLargeError(
                f"Rows are held twice while they are put in order, but these {len(selection):,} "
                f"take {format_bytes(nbytes)}, and this machine has {format_bytes(MEMORY_LIMIT)}. "
                "Read fewer rows at a time, as a DataLoader does."
            )
        return _indexing.as_array(selection)

    def prefetch(self, index: Any) -> None:
        if len(indices := np.unique(self.select(index))):
            lots = (*self._lots, row_cache.Lot(indices, self.start(indices)))
            limit = _config.nbytes("prefetch-limit") / self.store.row_bytes
            self._lots = row_cache.newest(lots, limit)

    @contextlib.contextmanager
    def staged(self, index: Any) -> Iterator[None]:
        """Read a batch, and meanwhile answer reads of its single rows from that."""
        indices = self.select(index)
        unique, first = np.unique(indices, return_index=True)
        ready = [Fetched(batch, first) for batch in self.read(indices)[0]]
        lot = row_cache.Lot(unique, row_cache.Ready(ready))
        self._lots = (*self._lots, lot)
        try:
            yield
        finally:
            self._lots = tuple(other for other in self._lots if other is not lot)

    def start(self, indices: np.ndarray) -> Span:
        context = FetchContext(self.counters, self.ahead.pool_bytes, ahead=True)
        return Span(indices, self._fetch_guess, context)

    def pool_chunks(self, guess: np.ndarray) -> np.ndarray:
        return self.store.pool_chunks(self._rows_at(guess % len(self.rows)))

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.ahead.close()
            lots, self._lots = self._lots, ()
            for lot in lots:
                lot.span.cancel()
            self.store.leave(id(self))

    def _read_ahead(self, indices: np.ndarray) -> list[Any] | None:
        if not len(indices):
            return None
        if self._lots and (batches := row_cache.gather(self._lots, indices, self._read_now)):
            return batches
        parts = self.ahead.claim(indices.tobytes()) or self.ahead.seek(indices, self)
        return self._cut(parts) if parts else None

    def _cut(self, parts: list[Part]) -> list[Any] | None:
        pieces = []
        for span, start, stop, follower in parts:
            fetched = span.result()
            if fetched:
                pieces.append([source.cut(start, stop) for source in fetched])
            if follower:
                self.ahead.top_up(follower)
        if len(pieces) < len(parts):
            return None
        return (
            pieces[0] if len(pieces) == 1 else list(map(_batches.join, zip(*pieces, strict=True)))
        )

    def _fill_tray(self, span: Span, size: int, serve: Serve) -> None:
        def make(start: int, size: int, count: int) -> Iterable[Any]:
            stop = start + size * count
            return serve([source.cut(start, stop) for source in span.result() or ()], count)

        most = min(int(_TRAY_BYTES / self.store.row_bytes) // size, _TRAY_BATCHES)
        self.ahead.fill_tray(span, most, make)

    def _read_now(self, indices: np.ndarray) -> list[Any]:
        began = time.perf_counter()
        context = FetchContext(self.counters, self.ahead.pool_bytes)
        try:
            fetched = self.store.fetch(self._rows_at(indices), context)
        except Exception as error:
            if self.closed or isinstance(error, Cancelled):
                raise closed_error() from None
            raise
        finally:
            self.counters.add(wait_seconds=time.perf_counter() - began)
        return [source.cut(0, len(indices)) for source in fetched]

    def _fetch_guess(self, guess: np.ndarray, context: FetchContext) -> list[Fetched]:
        indices = _indexing.as_array(_indexing.as_indices(guess, len(self.rows)))
        return self.store.fetch(self._rows_at(indices), context)

    def _rows_at(self, indices: np.ndarray) -> np.ndarray:
        return _indexing.as_array(_indexing.compose(self.rows, indices))
