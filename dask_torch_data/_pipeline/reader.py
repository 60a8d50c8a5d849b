"""The reading state of one dataset in one process."""

from __future__ import annotations

import contextlib
import functools
import logging
import secrets
import threading
import time
import warnings
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future, wait
from typing import Any

import dask
import numpy as np
from dask.utils import format_bytes
from distributed.system import MEMORY_LIMIT

from dask_torch_data import _batches, _config, _forking, _indexing, _stats
from dask_torch_data._context import FetchContext
from dask_torch_data._errors import TooLargeError
from dask_torch_data._graph.recipe import is_array
from dask_torch_data._order.layouts import Layout
from dask_torch_data._pipeline import index_buffer
from dask_torch_data._pipeline.row_cache import RowCache
from dask_torch_data._sources import blocks
from dask_torch_data._sources.row_reader import RowReader
from dask_torch_data._sources.source import Fetched
from dask_torch_data._stats import Counters
from dask_torch_data._threads import DaemonExecutor
from dask_torch_data._transport import bounded
from dask_torch_data._transport.connect import current_client, seceded

logger = logging.getLogger(__name__)

_PREFETCH_THREADS = 4
_BRIEFLY = 0.1  # seconds for which a Dask task may wait without giving up its thread

# A loader worker finds its copy of a dataset by the id that the parent put in an index buffer.
readers_by_id: weakref.WeakValueDictionary[int, DatasetReader] = weakref.WeakValueDictionary()


class DatasetReader:
    """A dataset's rows, counters and cache, and the prefetchers that are running for it.

    A read gives one batch for each source, which belongs to the caller. Any thread may read.

    Attributes
    ----------
    pool_bytes : int
        The pool of on-demand chunks for reads that no block order governs.
    """

    def __init__(self, rows: RowReader, id: int | None = None, *inherited: Any) -> None:
        self.rows, self.id = rows, id or secrets.randbits(63)
        self.pool_bytes = blocks.default_pool_bytes(rows)
        self.closed = False
        self.after_fork()
        _forking.watch(self)
        readers_by_id[self.id] = self

    def __reduce__(self) -> tuple[Any, ...]:
        self.check_open()
        for_a_child = (
            (self.id, index_buffer.shared_file, _stats.shared_file) if _forking.spawning() else ()
        )
        return DatasetReader, (self.rows, *for_a_child), {"pool_bytes": self.pool_bytes}

    def after_fork(self) -> None:
        self.counters = Counters(self.id)
        self.random_batches = 0  # that a loader has read with no sampler of ours
        self.cache = RowCache()
        self.prefetchers: dict[Any, Any] = {}  # by the id of their index buffer
        self._staged: dict[int, tuple[dict[int, int], list[Any]]] = {}  # by thread
        self._executor = DaemonExecutor(_PREFETCH_THREADS, "prefetch")

    def check_open(self) -> None:
        if self.closed:
            raise ValueError("This dataset is closed, so it cannot be read. Open a new one.")

    def selection(self, index: Any) -> _indexing.Selection:
        """Return the rows that ``index`` means. It may be a Dask collection."""
        self.check_open()
        return selection_of(index, len(self.rows))

    def select(self, index: Any) -> np.ndarray:
        """Return the indices that ``index`` means, if their rows can be held."""
        return listed(self.selection(index), self.rows.row_bytes)

    def slabs(self, pool_bytes: int) -> Layout:
        return blocks.slabs(self.rows, pool_bytes)

    def blocks(self, pool_bytes: int, keep_slabs: bool) -> Layout:
        return blocks.layout(self.rows, pool_bytes, keep_slabs)

    def limit_pool(self, pool_bytes: int) -> None:
        """Keep every read within a block order's pool, which says how much memory there is."""
        blocks.check_pool_fits(self.rows, pool_bytes)
        self.pool_bytes = min(self.pool_bytes, pool_bytes)

    def reserve(self, owner: str, chunks: Sequence[int], spare: int | None) -> None:
        """Replace the on-demand chunks that ``owner`` keeps in memory for this dataset."""
        assert self.rows.on_demand
        self.rows.on_demand.reserve(f"{owner}-{self.id}", chunks, spare, self.counters)

    def prefetch(self, index: Any) -> None:
        indices = np.unique(self.select(index))
        if self.rows.takes_rng:
            warnings.warn(
                "prefetch does nothing here, since a function of map_rows takes rng, and so each "
                "read gives other rows. Read ahead with DaskDataLoader or a sampler instead.",
                stacklevel=3,
            )
        elif len(indices):
            cancelled, limit = threading.Event(), _config.nbytes("prefetch-limit")
            nbytes = np.broadcast_to(self.rows.sizes(indices), len(indices)).sum()
            future = self._executor.submit(self.fetch_ahead, indices, self.pool_bytes, cancelled)
            self.cache.add(indices, future, cancelled, nbytes, limit)

    def fetch_ahead(
        self,
        indices: np.ndarray,
        pool_bytes: int,
        cancelled: threading.Event,
        seeds: np.ndarray | None = None,
    ) -> list[Fetched] | None:
        """Fetch in the background. ``None`` means that a read should ask for its rows anew.

        The cause may be a row that no read needs. Only a time-out is raised, since asking again
        would make the read wait twice as long.
        """
        context = FetchContext(self.counters, pool_bytes, cancelled)
        try:
            return self.rows.read(indices, context, seeds)
        except Exception as error:
            if not (cancelled.is_set() or self.closed):
                logger.warning("Reading %d rows ahead failed: %s", len(indices), repr(error))
            if context.timed_out:
                raise error.with_traceback(None) from error.__cause__
            return None

    def wait(self, future: Future[Any], cancelled: threading.Event | None = None) -> Any:
        """Return the result of `fetch_ahead`. A time-out that passed unseen counts as ``None``."""
        with contextlib.suppress(CancelledError):
            if future.done():
                return None if future.exception() else future.result()
            while cancelled and not wait([future], _BRIEFLY).done:
                if cancelled.is_set() or future.cancelled():
                    return None
            with self._waiting(cancelled):
                return wait_for(future)
        return None

    @contextlib.contextmanager
    def staged(self, indices: np.ndarray, batches: list[Any]) -> Iterator[None]:
        """Answer this thread's reads of these rows from ``batches``, as for a subclass's batch."""
        thread = threading.get_ident()
        outer = self._staged.get(thread)
        self._staged[thread] = {row: place for place, row in enumerate(indices.tolist())}, batches
        try:
            yield
        finally:
            del self._staged[thread]
            if outer:
                self._staged[thread] = outer

    @property
    def holds_rows(self) -> bool:
        return bool(self._staged or self.cache)

    def is_staged(self, indices: np.ndarray) -> bool:
        return bool(self._staged_places(indices))

    def has_all(self, indices: np.ndarray) -> bool:
        """Tell whether `read_now` can do without a fetch."""
        return bool(self._staged_places(indices) or (self.cache and self.cache.has_all(indices)))

    def read_now(
        self, indices: np.ndarray, cancelled: threading.Event | None, seeds: np.ndarray | None
    ) -> list[Any]:
        """Read rows that no prefetcher has, and fetch those that are not here."""
        if places := self._staged_places(indices):
            batches = self._staged[threading.get_ident()][1]
            return [_batches.take(batch, np.array(places)) for batch in batches]
        fetch = functools.partial(self._fetch, cancelled=cancelled, seeds=seeds)
        if self.cache and len(indices):
            return self.cache.read(
                indices, functools.partial(self.wait, cancelled=cancelled), fetch
            )
        return fetch(indices)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            for prefetcher in self.prefetchers.copy().values():
                prefetcher.stop()
            self.cache.clear()
            self.rows.close()

    def _staged_places(self, indices: np.ndarray) -> list[int] | None:
        if staged := self._staged.get(threading.get_ident()):
            with contextlib.suppress(KeyError):
                return [staged[0][row] for row in indices.tolist()]
        return None

    def _fetch(
        self, indices: np.ndarray, cancelled: threading.Event | None, seeds: np.ndarray | None
    ) -> list[Any]:
        running = [one.buffer.limits.pool_bytes for one in self.prefetchers.copy().values()]
        context = FetchContext(self.counters, max(running, default=self.pool_bytes), cancelled)
        self.check_open()
        try:
            with self._waiting(cancelled):
                fetched = self.rows.read(indices, context, seeds)
        except Exception:
            self.check_open()
            raise
        return [source.cut(0, len(indices)) for source in fetched]

    @contextlib.contextmanager
    def _waiting(self, in_background: object) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            if not in_background:  # where nobody is held up
                self.counters.add(wait_seconds=time.perf_counter() - began)


def selection_of(index: Any, length: int) -> _indexing.Selection:
    if dask.is_dask_collection(index):
        if is_array(index):
            _indexing.refuse_if_too_large(index.size, index.nbytes)
        with bounded.computing(current_client()):
            index = index.compute()
    return _indexing.as_indices(index, length)


def listed(selection: _indexing.Selection, row_bytes: float) -> np.ndarray:
    if (nbytes := int(len(selection) * row_bytes)) > MEMORY_LIMIT // 2:
        raise TooLargeError(
            f"Rows are held twice while they are put in order, but these {len(selection):,} "
            f"take {format_bytes(nbytes)}, and this machine has {format_bytes(MEMORY_LIMIT)}. "
            "Read fewer rows at a time, as a DataLoader does."
        )
    return _indexing.as_array(selection)


def wait_for(future: Future[Any]) -> Any:
    """Return a future's result. In a Dask task, let other tasks use the thread meanwhile."""
    if not future.done() and not wait([future], _BRIEFLY).done:
        with seceded():
            return future.result()
    return future.result()
