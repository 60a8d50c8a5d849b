"""Keeps a dataset's chunks on the trainer's host: when to begin, how much to keep, and filling.

Each source has a `Slab` in a `HostFile`, which is named by what its chunks hold. Every process that
reads takes part in filling it. Nothing that goes wrong here fails a read, which fetches its rows as
it would with no cache.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import logging
import multiprocessing
import os
import resource
import shutil
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import numpy as np

from dask_torch_data import _config, _process
from dask_torch_data._cluster.shared_memory import private_buffers
from dask_torch_data._context import Cancelled, FetchContext
from dask_torch_data._errors import DataUnavailableError, redacted
from dask_torch_data._process import DaemonExecutor, Deadline
from dask_torch_data._shipped.batching import Batch
from dask_torch_data._sources.chunked import Chunked
from dask_torch_data._sources.map_rows import Mapped
from dask_torch_data._sources.source import Plan, Source
from dask_torch_data._stats import Counters
from dask_torch_data._stores import host_file
from dask_torch_data._stores.base import ChunkBackend, ChunkRequest, OnDemandBackend
from dask_torch_data._stores.exchange import answer_here
from dask_torch_data._stores.local import MemoryBackend
from dask_torch_data._stores.slab import Slab

logger = logging.getLogger(__name__)

Setting = Literal["auto"] | bool | str  # a string is a folder's absolute path
Wanted = list[tuple[Chunked, int]]  # chunks, by their numbers in their sources

_FORMAT = 1  # of a slab. It is in a file's name, so that other releases leave the file alone.
_FEW_EPOCHS = 4
# Filling has as many fetches under way as reading, so on a full link it takes about half of it.
_THREADS, _FETCH_BYTES = 4, 1 << 23
_DESCRIPTORS = 8  # of which slabs, with two each, take a quarter at most

_open: weakref.WeakKeyDictionary[Slab, str | None] = weakref.WeakKeyDictionary()  # and its folder


def checked_setting(cache: object) -> Setting:
    if isinstance(cache, bool | np.bool_):
        return bool(cache)
    if not isinstance(cache, str | os.PathLike) or not str(cache) or "://" in str(cache):
        raise TypeError(
            f"cache must be 'auto', True, False or a directory on a local disk, but it is "
            f"{redacted(repr(cache))}. Pass one of those."
        )
    if cache == "auto":
        return "auto"
    os.makedirs(folder := os.path.abspath(os.path.expanduser(cache)), exist_ok=True)
    return folder


class Cache:
    """The cache of some sources, which a dataset shares with its subsets."""

    def __init__(self, sources: Sequence[Source], setting: Setting) -> None:
        self.setting, self._given = setting, sources
        self._folder = setting if isinstance(setting, str) and setting != "auto" else None
        self.sources = _to_cache(sources, setting)
        self.is_open = self._has_stopped = False
        self._limit = 0.0
        self._refused: set[tuple[Chunked, int]] = set()
        self.after_fork()
        _process.watch(self)

    def __reduce__(self) -> tuple[object, ...]:
        return Cache, (self._given, self.setting)

    def after_fork(self) -> None:
        self._executor = DaemonExecutor(_THREADS, "cache")
        self._queued: set[tuple[Chunked, int]] = set()
        self._closed = threading.Event()

    def open_if_worthwhile(self, read: float, needed: Callable[[], int]) -> None:
        """Note that an epoch begins, after this process has ``read`` so many bytes.

        ``needed`` gives the size of the chunks that its rows come from.
        """
        self._has_stopped = False
        if self.is_open or not self.sources:
            return
        with self._optional():
            if self.setting == "auto":
                ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
                if not read or needed() > _FEW_EPOCHS * ranks * read:
                    return
            limit = self._usual_limit()
            fits = self.setting != "auto" or self._used() + needed() <= limit
            if limit:
                with host_file.turn():
                    self._attach(limit, may_create=fits)

    def open_early(self) -> None:
        """Open a cache that was asked for, so that it outlasts the loader workers that fill it."""
        if self._has_descriptors:  # or a concatenation may yet read many datasets as one
            self.open_if_worthwhile(0, int)

    def join_the_parent(self) -> None:
        """In a loader worker, use the files that its parent has opened since it started."""
        if self.sources and not self.is_open and (parent := multiprocessing.parent_process()):
            with self._optional():
                self._attach(self._usual_limit(), may_create=False, pid=parent.pid)

    def set_aside(self, source: Source, plan: Plan) -> None:
        """Take the chunks that are here out of what a plan's requests ask of the backend."""
        if (stored := source.stored) and (slab := stored.slab):
            for request in plan.requests:
                request.set_aside(slab.present.take(request.used - stored.chunks.start))

    def note_misses(self, plans: list[tuple[Source, Plan]], context: FetchContext) -> None:
        """Have the chunks stored that these plans of one backend still ask for.

        On-demand chunks are stored at once, while they are loaded, and together, since they may
        come from one random step. The others are fetched in the background.
        """
        if not self.is_open or self._has_stopped:
            return
        wanted = {
            (stored, chunk): None
            for source, plan in plans
            if (stored := source.stored) and stored.slab
            for request in plan.requests
            for chunk in (request.used - stored.chunks.start).tolist()
        }
        new = [one for one in wanted if one not in self._refused and one not in self._queued]
        groups = _groups(new, lambda: min(_FETCH_BYTES, self._limit - self._used()))
        if new and _is_on_demand(new[0][0]):
            for group in groups:
                self._fill(group, context)
            for source, plan in plans:
                self.set_aside(source, plan)
        elif new:
            self._queued.update(new)
            for group in groups:
                self._executor.submit(self._fill_in_background, group, context.counters)

    def answer(self, source: Source, plan: Plan, rows: np.ndarray, context: FetchContext) -> None:
        """Complete what was set aside, once the backend has done the rest."""
        parts = [request.part_set_aside() for request in plan.requests if len(request.aside)]
        if (stored := source.stored) and (parts or not plan.requests):
            share = 1.0
            if parts:
                find = functools.partial(_cached_chunks, stored)
                answer_here(source.backend, parts, find, private_buffers)
                entries = sum(len(request.chunks) for request in plan.requests)
                share = sum(part.counts.sum() for part in parts) / entries
            nbytes = np.mean(source.sizes(rows)) * len(rows) * share
            context.counters.add(bytes_from_cache=round(nbytes))

    def release(self) -> None:
        """Close the files that hold nothing yet. They are opened again if they are needed."""
        if not any(source.slab and source.slab.present.any() for source in self.sources):
            self._detach()

    def close(self) -> None:
        self._closed.set()
        self._detach()
        self.sources = []

    def _detach(self) -> None:
        self.is_open = False
        for source in self.sources:
            source.slab = None

    @property
    def _has_descriptors(self) -> bool:
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _DESCRIPTORS
        return not len(_open) + len(self.sources) > most > 0

    def _attach(self, limit: float, *, may_create: bool, pid: int | None = None) -> None:
        if not self._has_descriptors:
            raise OSError("too many others are open. Raise `ulimit -n`")
        slabs = [source.empty_slab() for source in self.sources]
        # On-demand chunks may come from one random step, so they belong with their partners.
        partners = _hash([one.contents() for one in self.sources if _is_on_demand(one)])
        names = [
            _hash([_FORMAT, self._folder, slab.size, one.contents(), _is_on_demand(one) * partners])
            for one, slab in zip(self.sources, slabs, strict=True)
        ]
        files = host_file.find(names, pid)
        if not (may_create or files.keys() == set(names)):
            return
        for name, slab in zip(names, slabs, strict=True):
            if name not in files:
                files[name] = host_file.HostFile.new(name, self._folder)
            slab.attach(files[name])
        for source, slab in zip(self.sources, slabs, strict=True):
            source.slab, _open[slab] = slab, self._folder
        self._limit, self.is_open = limit, True

    def _usual_limit(self) -> float:
        """Return the most that this process's caches in this place may hold together."""
        if (limit := _config.nbytes_if_set("cache-limit")) is not None:
            return limit
        if self._folder:
            return (shutil.disk_usage(self._folder).free + self._used()) / 2
        return (host_file.free_memory() + self._used()) / 4

    def _used(self) -> int:
        slabs = (one() for one in _open.keyrefs())  # a list, which other threads do not change
        own = (slab for slab in slabs if slab and _open.get(slab) == self._folder)
        return sum(dict(slab.file.usage() for slab in own).values())

    def _fill_in_background(self, group: Wanted, counters: Counters) -> None:
        try:
            self._fill(group, FetchContext(counters, cancelled=self._closed))
        except (Cancelled, DataUnavailableError):
            self._has_stopped = True  # a read will meet the same, and report it
        finally:
            self._queued.difference_update(group)

    def _fill(self, group: Wanted, context: FetchContext) -> None:
        try:
            if not self._has_stopped:
                self._store(group, context)
        except (Cancelled, DataUnavailableError):
            raise
        except OSError as error:
            self._has_stopped = True
            logger.warning("The cache takes no more chunks in this epoch: %s", error)
        except Exception as error:  # such as a value that only a read of its row should refuse
            self._refused.update(group)
            logger.info("%d chunks are not cached: %s", len(group), redacted(repr(error)))

    def _store(self, group: Wanted, context: FetchContext) -> None:
        """Fetch and write chunks, unless that has been done.

        Persisted ones are left to whoever has claimed them, and the files are locked only while
        they are written. A read waits for on-demand ones, which must be computed only once.
        """
        slabs = {source: _slab_of(source) for source, _ in group}
        files = {slab.file.usage()[0]: slab.file for slab in slabs.values()}
        backend, is_on_demand = group[0][0].backend, _is_on_demand(group[0][0])
        with contextlib.ExitStack() as held:

            @functools.cache
            def lock() -> None:  # in one order, so that no two wait for each other
                deadline = Deadline(context.timeout)
                for _, file in sorted(files.items()):
                    held.enter_context(file.locked(deadline, context.check))

            if is_on_demand:
                lock()
            else:
                claim = {one: held.enter_context(slab.file.claims()) for one, slab in slabs.items()}
                group = [(source, chunk) for source, chunk in group if claim[source](chunk)]
            group = [(source, chunk) for source, chunk in group if not slabs[source].present[chunk]]
            nbytes = sum(map(_bytes_of, group))

            def has_room() -> bool:
                self._has_stopped |= self._used() + nbytes > self._limit
                return not self._has_stopped

            parts = 1 if is_on_demand or group[1:] else max(nbytes // _FETCH_BYTES, 1)
            if not (group and has_room()):
                return
            for part in range(parts):
                pieces = _fetched(backend, group, part, parts, context)
                lock()
                if not (part or has_room()):
                    return
                for source, chunk, first, batch in pieces:
                    slabs[source].write(chunk, first, source.columns_in(batch))
            for source, chunk in group:
                slabs[source].mark(chunk)

    @contextlib.contextmanager
    def _optional(self) -> Iterator[None]:
        try:
            yield
        except (OSError, OverflowError) as error:
            report: Callable[[str], None] = logger.info if self.setting == "auto" else warnings.warn
            report(f"A dataset cannot be cached on this host: {error}")
            self.sources = []


def _to_cache(sources: Sequence[Source], setting: Setting) -> list[Chunked]:
    """Return the sources to keep. On-demand ones are kept all or none, so that they stay paired."""
    stored = [
        one
        for one in dict.fromkeys(source.stored for source in sources if setting)
        if one and all(one.shape) and not isinstance(one.backend, MemoryBackend)
    ]
    refused: list[Source] = [one for one in stored if not all(map(Slab.can_hold, one.columns))]
    if setting == "auto":
        return [one for one in stored if one not in refused and not _is_on_demand(one)]
    if stored:
        mapped = (one for one in sources if isinstance(one, Mapped) and not one.stored)
        refused += filter(_is_on_demand, mapped)
    if any(map(_is_on_demand, refused)):
        refused += filter(_is_on_demand, stored)
    if refused:
        warnings.warn(
            f"The cache leaves out {' and '.join(dict.fromkeys(one.label for one in refused))}. It "
            "holds no array with several objects in a row, and on-demand sources only if it can "
            "hold all of them, which it cannot if map_rows runs on one in the cluster.",
            stacklevel=4,
        )
    return [one for one in stored if one not in refused]


def _is_on_demand(source: Source) -> bool:
    return isinstance(source.backend, OnDemandBackend)


def _hash(description: object) -> str:
    return hashlib.sha256(repr(description).encode(errors="backslashreplace")).hexdigest()[:32]


def _groups(wanted: Wanted, most_bytes: Callable[[], float]) -> Iterator[Wanted]:
    """Divide chunks between fetches, in the order of their rows.

    On-demand chunks that begin at one row stay together. A large persisted one is alone.
    """

    def first_row(one: tuple[Chunked, int]) -> int:
        return one[0].rows_of(one[1]).start

    ordered = sorted(wanted, key=first_row)
    units = [[one] for one in ordered]
    if _is_on_demand(wanted[0][0]):
        units = [list(together) for _, together in itertools.groupby(ordered, first_row)]
    group: Wanted = []
    room = most_bytes()
    for unit in units:
        nbytes = sum(map(_bytes_of, unit))
        if group and nbytes > room:
            yield group
            group, room = [], most_bytes()
        group += unit
        room -= nbytes
    yield group


def _fetched(
    backend: ChunkBackend, group: Wanted, part: int, parts: int, context: FetchContext
) -> list[tuple[Chunked, int, int, Batch]]:
    """Fetch one of so many parts of each chunk. Return each with its chunk and its first row."""
    by_tile: dict[tuple[Chunked, int], list[tuple[int, int, range]]] = {}
    for source, chunk in group:
        rows = source.rows_of(chunk)
        first, last = (len(rows) * number // parts for number in (part, part + 1))
        if first < last:
            by_tile.setdefault((source, chunk % source.tiles), []).append(
                (chunk, first, rows[first:last])
            )
    plans = [
        source.plan_tile(
            np.concatenate([np.arange(rows.start, rows.stop) for _, _, rows in pieces]),
            tile,
            private_buffers,
        )
        for (source, tile), pieces in by_tile.items()
    ]
    requests: list[ChunkRequest] = [one for plan in plans for one in plan.requests]
    backend.fetch(requests, context)
    found = []
    for ((source, _), pieces), plan in zip(by_tile.items(), plans, strict=True):
        fetched, start = plan.finish(), 0
        for chunk, first, rows in pieces:
            found.append((source, chunk, first, fetched.cut(start, start := start + len(rows))))
    return found


def _cached_chunks(source: Chunked, operation: str, chunks: np.ndarray) -> list[object]:
    return list(map(source.cached_chunk, chunks.tolist()))


def _bytes_of(wanted: tuple[Chunked, int]) -> int:
    source, chunk = wanted
    return source.bytes_of(np.array([chunk]))


def _slab_of(source: Chunked) -> Slab:
    if source.slab is None:  # its dataset has been closed
        raise Cancelled
    return source.slab
