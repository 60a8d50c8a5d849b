"""The reading state of one dataset in one process, and warnings about orders that reread it."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import logging
import os
import secrets
import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import CancelledError, Future, wait
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import dask
import numpy as np
from dask.utils import format_bytes
from distributed.system import MEMORY_LIMIT
from torch.utils.data import get_worker_info

from dask_torch_data import _config, _indexing, _process, _stats
from dask_torch_data._cluster import bounded
from dask_torch_data._cluster.client import current_client, seceded
from dask_torch_data._context import FetchContext
from dask_torch_data._errors import TooLargeError, redacted
from dask_torch_data._graph.recipe import is_array
from dask_torch_data._process import DaemonExecutor, SharedFile
from dask_torch_data._read import index_buffer
from dask_torch_data._shipped import batching
from dask_torch_data._shipped.batching import Batch
from dask_torch_data._sources import blocks
from dask_torch_data._sources.alike import in_order_of
from dask_torch_data._sources.row_reader import RowReader
from dask_torch_data._sources.source import Fetched, InSlab
from dask_torch_data._stats import Counters

logger = logging.getLogger(__name__)

T = TypeVar("T")

_PREFETCH_THREADS = 4
_BRIEFLY = 0.1  # seconds for which a Dask task may wait without giving up its thread

# A loader worker finds its copy of a dataset by the id that the parent put in an index buffer.
readers_by_id: weakref.WeakValueDictionary[int, DatasetReader] = weakref.WeakValueDictionary()

_AT_RANDOM = (
    "This order takes rows from all chunks at once, but the data is persist=False, so chunks that "
    "do not fit in the pool are re-read from storage many times in each epoch. Pass "
    "shuffle='block', or persist the data."
)


class FetchFailed(Exception):
    """A fetch in the background failed, perhaps for a row that no read needs."""


@dataclasses.dataclass(slots=True, eq=False)
class Fetch(Generic[T]):
    """A fetch in the background."""

    indices: np.ndarray
    future: Future[T]
    cancelled: threading.Event
    nbytes: float  # as estimated
    first: int = 0  # how many rows of an iteration come before it

    def cancel(self) -> None:
        self.cancelled.set()
        self.future.cancel()


class _Running(Protocol):
    def close(self) -> None: ...


class DatasetReader:
    """A dataset's rows, counters and cache, and what reads ahead for it. Any thread may read.

    Attributes
    ----------
    pool_bytes : int
        The pool of on-demand chunks for reads that no block order governs.
    reading_ahead : dict
        Each running `ReadAhead`, with its pool.
    followers : dict
        The `Follower` of each index buffer, by the buffer's id.
    joined : JoinedReader or None
        The latest one that has this dataset's rows. It keeps its cache from epoch to epoch.
    """

    def __init__(self, rows: RowReader, id: int | None = None, *inherited: SharedFile) -> None:
        self.rows, self.id = rows, id or secrets.randbits(63)
        self.pool_bytes = blocks.default_pool_bytes(rows)
        self.closed, self._opened_by = False, None if id else os.getpid()
        self.joined: JoinedReader | None = None
        self.after_fork()
        _process.watch(self)
        readers_by_id[self.id] = self

    def __len__(self) -> int:
        return len(self.rows)

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[object, ...]:
        self.check_open()
        for_a_child = (
            (self.id, index_buffer.shared_file, _stats.shared_file) if _process.spawning() else ()
        )
        return DatasetReader, (self.rows, *for_a_child), {"pool_bytes": self.pool_bytes}

    def after_fork(self) -> None:
        names = [source.name for source in self.rows.sources if source.name]
        is_inherited = self._opened_by != os.getpid()
        self.counters = Counters(self.id, names, self.rows.scheduler_address, is_inherited)
        self.cache = RowCache()
        self.reading_ahead: dict[_Running, int] = {}
        self.followers: dict[Hashable, Any] = {}
        self._rows_at_epoch = -np.inf
        self.misses = 0  # how many of a loader's batches in a row no follower has had
        self._executor = DaemonExecutor(_PREFETCH_THREADS, "prefetch")

    def check_open(self) -> None:
        if self.closed:
            raise ValueError("This dataset is closed, so it cannot be read. Open a new one.")

    def prefetch(self, index: object) -> None:
        self.check_open()
        indices = np.unique(readable(index, len(self), [self], self.rows.row_bytes))
        if self.rows.takes_rng:
            warnings.warn(
                "prefetch does nothing here, since a function of map_rows takes rng, and so each "
                "read gives other rows. Read ahead with DaskDataLoader or a sampler instead.",
                stacklevel=3,
            )
        elif len(indices):
            cancelled, limit = threading.Event(), _config.nbytes("prefetch-limit")
            nbytes = np.broadcast_to(self.rows.sizes(indices), len(indices)).sum()
            future = self._executor.submit(self._prefetch, indices, cancelled)
            self.cache.add(Fetch(indices, future, cancelled, nbytes), limit)

    def fetch(
        self,
        indices: np.ndarray,
        seeds: np.ndarray | None = None,
        pool_bytes: int | None = None,
        cancelled: threading.Event | None = None,
    ) -> list[Fetched]:
        """Return each source's rows. In the background, any error but a time-out is `FetchFailed`.

        Asking again after a time-out would make a read wait twice as long.
        """
        if not (self.cache and len(indices)):
            return self._fetch(indices, seeds, pool_bytes, cancelled)

        def fetch_others(lacking: np.ndarray) -> list[Batch]:
            fetched = self._fetch(lacking, None, pool_bytes, cancelled)
            return [source.cut(0, len(lacking)) for source in fetched]

        batches = self.cache.read(indices, lambda one: self.wait(one, cancelled), fetch_others)
        return list(map(Fetched, batches))

    def begin_epoch(self) -> None:
        """Open the host's cache if it is time to, before any loader worker reads."""
        self._rows_at_epoch = self.counters.totals.rows
        if get_worker_info():
            self.rows.cache.join_the_parent()
        elif self.rows.cache.sources and len(self):
            read = self.counters.snapshot(workers=True).rows * self.rows.row_bytes
            self.rows.cache.open_if_worthwhile(read, lambda: self.rows.bytes_to_cache)

    def wait(self, future: Future[T], stopping: threading.Event | None = None) -> T | None:
        """Wait for a fetch in the background. ``None`` means that a read should ask anew.

        That includes a time-out that passed unseen. A thread that holds nobody up passes the event
        that stops it.
        """
        with contextlib.suppress(CancelledError):
            if future.done():
                return None if future.exception() else future.result()
            while stopping and not wait([future], _BRIEFLY).done:
                if stopping.is_set() or future.cancelled():
                    return None
            with self._waiting(stopping):
                error = _error_of(future)
            if error is None:
                return future.result()
            if not isinstance(error, FetchFailed):
                # A copy, or the fetch would hold the caller's frames, and so its own dataset.
                raise copy.copy(error) from error.__cause__
        return None

    def warn_once(self, message: str) -> None:
        """Warn unless this process, or a loader worker of any epoch, has warned of this dataset."""
        if worker := get_worker_info():
            self.counters.report_to_parent()
        if not (worker and worker.id) and self.counters.is_first_warning():
            warnings.warn(message, stacklevel=2)

    def note_single_row(self) -> None:
        """Note that one row was fetched for ``dataset[index]``, and warn if that goes on."""
        if self.counters.count_single_row() and self.rows.scheduler_address:
            self.warn_once(_stats.ADVICE["single rows"])

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            for running in [*self.followers.copy().values(), *self.reading_ahead.copy()]:
                running.close()
            self.cache.clear()
            self._free()

    def _free(self) -> None:
        joined, self.joined = self.joined, None
        if joined:
            joined.close()
        self.counters.close()
        self.rows.close()

    def _prefetch(self, indices: np.ndarray, cancelled: threading.Event) -> list[Fetched]:
        """Copy rows that are still in their chunks, which they would keep in memory."""
        fetched = self._fetch(indices, None, None, cancelled)
        return [
            Fetched(one.cut(0, len(indices))) if isinstance(one, InSlab) else one for one in fetched
        ]

    def _fetch(
        self,
        indices: np.ndarray,
        seeds: np.ndarray | None,
        pool_bytes: int | None,
        cancelled: threading.Event | None,
    ) -> list[Fetched]:
        pool_bytes = pool_bytes or max(self.reading_ahead.copy().values(), default=self.pool_bytes)
        context = FetchContext(self.counters, pool_bytes, cancelled)
        if get_worker_info():
            self.counters.report_to_parent()
        try:
            self.check_open()
            # A sampler that never ends, or none at all, gives no other sign of a new epoch.
            is_repeating = self.counters.totals.rows - self._rows_at_epoch >= len(self)
            if is_repeating and (cancelled or self.rows.cache.setting != "auto"):
                self.begin_epoch()
            with self._waiting(cancelled):
                return self.rows.read(indices, context, seeds)
        except Exception as error:
            if cancelled is None:
                self.check_open()
                raise
            if not (cancelled.is_set() or self.closed):
                logger.warning(
                    "Reading %d rows ahead failed: %s", len(indices), redacted(repr(error))
                )
            if context.timed_out:
                raise error.with_traceback(None) from error.__cause__
        raise FetchFailed

    def _waiting(self, in_background: object) -> contextlib.AbstractContextManager[None]:
        """Count the time as waiting, unless nobody is held up."""
        return contextlib.nullcontext() if in_background else self.counters.timing("wait_seconds")


class JoinedReader(DatasetReader):
    """Reads datasets that are alike as one, with one request to each worker and one slab.

    The first of them counts for all in its statistics. Closing any of them closes this.
    """

    def __init__(self, parts: list[DatasetReader]) -> None:
        self._first, self._ids = parts[0], [part.id for part in parts]
        super().__init__(RowReader.joined([part.rows for part in parts]))
        self._free = weakref.finalize(self, self.rows.close)  # type: ignore[method-assign]

    @classmethod
    def of(cls, parts: list[DatasetReader]) -> JoinedReader:
        joined = parts[0].joined
        if not joined or joined.closed or joined._ids != [part.id for part in parts]:
            joined = cls(parts)
        for part in parts:
            part.joined = joined
        return joined

    @property
    def counters(self) -> Counters:
        return self._first.counters

    @counters.setter
    def counters(self, unused: Counters) -> None:
        pass


def selection_of(index: Any, length: int, readers: list[DatasetReader]) -> _indexing.Selection:
    """Return the rows that ``index`` means. It may be a Dask collection."""
    if dask.is_dask_collection(index):
        if is_array(index):
            _indexing.refuse_if_too_large(index.size, index.nbytes)
        if getattr(getattr(index, "dtype", None), "kind", "") == "b":
            index = in_order_of((one.rows for one in readers), index, "the mask")
        with bounded.computing(current_client()):
            index = index.compute()
    return _indexing.as_indices(index, length)


def readable(
    index: object, length: int, readers: list[DatasetReader], row_bytes: float
) -> np.ndarray:
    """Return the rows that ``index`` means as an array, if they fit in memory."""
    selection = selection_of(index, length, readers)
    if (nbytes := int(len(selection) * row_bytes)) > MEMORY_LIMIT // 2:
        raise TooLargeError(
            f"Rows are held twice while they are put in order, but these {len(selection):,} "
            f"take {format_bytes(nbytes)}, and this machine has {format_bytes(MEMORY_LIMIT)}. "
            "Read fewer rows at a time, as a DataLoader does."
        )
    return _indexing.as_array(selection)


def wait_for(future: Future[T]) -> T:
    """Return a future's result. In a Dask task, let other tasks use the thread meanwhile."""
    _error_of(future)
    return future.result()


def _error_of(future: Future[T]) -> BaseException | None:
    if not future.done() and not wait([future], _BRIEFLY).done:
        with seceded():
            return future.exception()
    return future.exception()


class _Level(NamedTuple):
    rows: np.ndarray  # ascending
    numbers: np.ndarray  # of the fetches that have them


class RowCache:
    """The fetches of ``prefetch``, and an index from each row to the newest fetch that has it.

    The index is a few sorted arrays, each over twice as long as the next. Adding rows merges only
    the short ones, so it costs about the same however many fetches are kept.
    """

    def __init__(self) -> None:
        self._fetches: OrderedDict[int, Fetch[list[Fetched]]] = OrderedDict()  # the oldest first
        self._levels: list[_Level] = []
        self._numbers = itertools.count()
        self._nbytes = 0.0
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._fetches)

    def add(self, fetch: Fetch[list[Fetched]], limit: float) -> None:
        """Keep a fetch of ascending, distinct indices, and drop old ones beyond ``limit``."""
        with self._lock:
            fetches, number = self._fetches, next(self._numbers)
            fetches[number] = fetch
            self._nbytes += fetch.nbytes
            while len(fetches) > 2 and self._nbytes > limit:  # one to read, and one to come
                _, dropped = fetches.popitem(last=False)
                dropped.cancel()
                self._nbytes -= dropped.nbytes
            levels = [*self._levels, _Level(fetch.indices, np.full(len(fetch.indices), number))]
            while len(levels) > 1 and 2 * len(levels[-1].rows) >= len(levels[-2].rows):
                levels[-2:] = [_merged(levels[-1], levels[-2], next(iter(fetches)))]
            self._levels = levels

    def has_all(self, indices: np.ndarray) -> bool:
        return all(number in self._fetches for number in np.unique(self._find(indices)).tolist())

    def read(
        self,
        indices: np.ndarray,
        wait: Callable[[Future[list[Fetched]]], list[Fetched] | None],
        fetch: Callable[[np.ndarray], list[Batch]],
    ) -> list[Batch]:
        """Return a copy of the rows for each source, using ``fetch`` for those not here."""
        numbers = self._find(indices)
        order = numbers.argsort(kind="stable")
        places, parts, lacking = [], [], []
        for own in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
            kept = self._fetches.get(int(numbers[own[0]]))
            if kept and (fetched := wait(kept.future)):
                rows = kept.indices.searchsorted(indices[own])
                parts.append([source.pick(rows) for source in fetched])
                places.append(own)
            else:
                lacking.append(own)
        if lacking:
            places.append(np.sort(np.concatenate(lacking)))
            parts.append(fetch(indices[places[-1]]))
        if len(parts) == 1:
            return parts[0]
        where = _indexing.inverse(np.concatenate(places))
        return [batching.take(batching.join(source), where) for source in zip(*parts, strict=True)]

    def clear(self) -> None:
        """Drop all rows. This waits for no lock, so a finalizer may call it."""
        fetches, self._fetches, self._levels, self._nbytes = self._fetches, OrderedDict(), [], 0
        for fetch in list(fetches.values()):
            fetch.cancel()

    def _find(self, indices: np.ndarray) -> np.ndarray:
        """Return the number of the newest fetch that had each row, or -1."""
        found = np.full(len(indices), -1)
        for rows, numbers in self._levels:
            places = np.minimum(rows.searchsorted(indices), len(rows) - 1)
            found = np.where(rows[places] == indices, numbers[places], found)
        return found


def _merged(newer: _Level, older: _Level, oldest: int) -> _Level:
    rows, numbers = (np.concatenate(pair) for pair in zip(newer, older, strict=True))
    kept = np.flatnonzero(numbers >= oldest)
    kept = kept[np.unique(rows[kept], return_index=True)[1]]
    return _Level(rows[kept], numbers[kept])


def warn_if_rereading(
    readers: Iterable[DatasetReader], is_shuffled: bool = False, pool_bytes: int | None = None
) -> None:
    """Warn once for each dataset. ``pool_bytes`` is that of a block order."""
    for reader in readers:
        if not reader.rows.on_demand:
            continue
        if pool_bytes:
            problem = _in_blocks(reader, pool_bytes)
        else:
            problem = _AT_RANDOM if is_shuffled else _in_order(reader)
        nbytes = reader.rows.on_demand.nbytes
        may_reload = bool(problem and not pool_bytes and nbytes.sum() > reader.pool_bytes)
        reader.counters.note_order(may_reload * len(nbytes) / max(len(reader), 1))
        if problem:
            reader.warn_once(problem)


def pool_for_few_loads(reader: DatasetReader, pool_bytes: int) -> int:
    """Return this pool, or a larger one if each chunk would be loaded many times with it."""
    many, few = blocks.tolerated_loads(reader.rows)
    if blocks.loads(reader.rows, pool_bytes) >= many:
        while blocks.loads(reader.rows, pool_bytes) > few:
            pool_bytes *= 2
    return pool_bytes


def _in_order(reader: DatasetReader) -> str | None:
    tiles = blocks.tiles(reader.rows, reader.pool_bytes)
    if not tiles or (loads := tiles.loads_in_order(2 * reader.pool_bytes)) < 2:
        return None
    return (
        "With shuffle=False these windows pass through more chunks than the pool holds before they "
        f"return to the first, so each is re-read from storage about {loads:.0f} times in an "
        "epoch. Pass shuffle='block', and pad=False to get every window once."
    )


def _in_blocks(reader: DatasetReader, pool_bytes: int) -> str | None:
    if (better := pool_for_few_loads(reader, pool_bytes)) == pool_bytes:
        return None
    also = (
        ""
        if blocks.pool_fits(reader.rows, better)
        else " That needs more memory, or fewer variables."
    )
    return (
        "These windows reach into neighbouring chunks, so each chunk is re-read from storage about "
        f"{blocks.loads(reader.rows, pool_bytes):.1f} times in an epoch. Pass "
        f"pool_bytes={better}, so that more neighbouring chunks stay together.{also}"
    )
