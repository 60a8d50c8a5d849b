"""Reads rows of a dataset's sources together."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from dask_torch_data import _config, _indexing
from dask_torch_data._cluster.shared_memory import private_buffers, shared_buffers
from dask_torch_data._context import FetchContext
from dask_torch_data._indexing import Selection
from dask_torch_data._shipped import batching
from dask_torch_data._shipped.batching import Batch
from dask_torch_data._shipped.chunks.buffers import BufferPool
from dask_torch_data._sources.cache import Cache
from dask_torch_data._sources.chunked import Chunked
from dask_torch_data._sources.map_rows import Mapped, stacked
from dask_torch_data._sources.source import Fetched, Plan, Source
from dask_torch_data._stores.base import ChunkBackend, ChunkRequest, OnDemandBackend, needed

_LARGEST_FETCH = 1 << 28  # a worker has to copy its part of this
# So many rows stand for a subset in telling its chunks, or fewer if they are large.
_SAMPLE, _SAMPLE_BYTES, _SAMPLE_PLANS = 1 << 13, 1 << 22, 256
_BOOKKEEPING = 32  # bytes for each row


class _Users(set[int]):
    """The open readers of some sources. Those that are pickled together share one copy of it."""

    def __reduce__(self) -> tuple[object, ...]:
        return _Users, ()


class RowReader:
    """Reads a ``selection`` of the rows of sources of one length.

    A dataset shares its sources with its subsets, and the last to be closed frees the chunks.
    With ``with_index``, the rows' numbers in the sources follow as if they were one more source.
    """

    def __init__(
        self,
        sources: list[Source],
        selection: Selection | None = None,
        users: _Users | None = None,
        with_index: bool = False,
        cache: Cache | None = None,
    ) -> None:
        self.cache = cache or Cache(sources, False)
        self.with_index = with_index
        self.sources, self.source_rows = sources, sources[0].shape[0]
        self.selection = range(self.source_rows) if selection is None else selection
        self.backends = list(dict.fromkeys(source.backend for source in sources))
        self._links = [backend.cluster for backend in self.backends if backend.cluster]
        self.on_demand = next(
            (one for one in self.backends if isinstance(one, OnDemandBackend)), None
        )
        self.mapped = [source for source in sources if isinstance(source, Mapped)]
        self.takes_rng = any(source.takes_rng for source in self.mapped)
        self.row_bytes = max(sum(source.row_bytes for source in sources), _BOOKKEEPING)
        self._users = _Users() if users is None else users
        self._users.add(id(self))
        if users is None:
            self._refuse_if_unreadable()

    def __len__(self) -> int:
        return len(self.selection)

    def __reduce__(self) -> tuple[object, ...]:
        return RowReader, (self.sources, self.selection, self._users, self.with_index, self.cache)

    def subset(self, indices: Selection) -> RowReader:
        selection = _indexing.compose(self.selection, indices)
        return RowReader(self.sources, selection, self._users, self.with_index, self.cache)

    @property
    def form(self) -> object:
        """Equal for readers that can be `joined`, or ``None`` if this one cannot."""
        stored = [one for one in self.sources if isinstance(one, Chunked) and one.backend.place]
        if self.with_index or len(stored) < len(self.sources):
            return None
        return [source.form for source in stored], self.cache.setting

    @staticmethod
    def joined(readers: list[RowReader]) -> RowReader:
        """Return readers of one `form` laid end to end."""
        distinct = {id(one.sources): one for one in readers}
        ends = itertools.accumulate(one.source_rows for one in distinct.values())
        starts = dict(zip(distinct, [0, *ends], strict=False))
        selection = None
        if len(distinct) < len(readers) or not all(one._is_whole for one in readers):
            selection = np.concatenate(
                [_indexing.as_array(one.selection) + starts[id(one.sources)] for one in readers]
            )
        first = readers[0]
        if len(distinct) == 1:
            return RowReader(first.sources, selection, first._users, cache=first.cache)
        by_place: Iterable[Any] = zip(*(one.sources for one in distinct.values()), strict=True)
        sources: list[Source] = list(map(Chunked.joined, by_place))
        for reader in distinct.values():
            reader.cache.release()
        return RowReader(sources, selection, cache=Cache(sources, first.cache.setting))

    def read(
        self, indices: np.ndarray, context: FetchContext, seeds: np.ndarray | None = None
    ) -> list[Fetched]:
        """Return each source's rows at ``indices``, which are in range and not negative.

        If this reader `takes_rng`, ``seeds`` holds each row's key and position.
        """
        if not len(indices) and len(self) and not all(one.has_results for one in self.mapped):
            self.read(np.zeros(1, np.int64), context, np.zeros((1, 2), np.uint64))  # for its types
        rows = self._rows_at(indices)
        numbers = [Fetched(rows.astype(np.int64))] if self.with_index else []
        if plans := self._plan_unless_too_large(rows, seeds, context):
            return self._carry_out(plans, rows, context) + numbers
        order = rows.argsort(kind="stable")
        parts = zip(*self._read_in_halves(rows, seeds, order, context), strict=True)
        return [Fetched(batching.join(part), _indexing.inverse(order)) for part in parts] + numbers

    def stacked(self, batches: list[Batch]) -> list[Batch]:
        """Give the results of `map_rows` in one read their final form."""
        pairs = itertools.zip_longest(self.sources, batches)
        return [stacked(batch) if source in self.mapped else batch for source, batch in pairs]

    def sizes(self, indices: np.ndarray) -> np.ndarray | float:
        """Return the memory that each row is expected to take, or one number for all."""
        is_even = all(np.isscalar(source.sizes(indices[:0])) for source in self.sources)
        rows = indices[:0] if is_even else self._rows_at(indices)
        return np.maximum(sum(source.sizes(rows) for source in self.sources), _BOOKKEEPING)

    def chunks(self, indices: np.ndarray) -> np.ndarray:
        """Return the on-demand chunks that these rows come from."""
        return self._on_demand_chunks(self._rows_at(indices))

    @functools.cached_property
    def bytes_to_cache(self) -> int:
        """About the size of the cache's chunks that these rows come from."""
        if self._is_whole:
            return sum(one.bytes_of(np.arange(len(one.chunks))) for one in self.cache.sources)
        sample = self._rows_at(np.random.default_rng(0).integers(0, len(self), _SAMPLE))
        step = max(int(_SAMPLE_BYTES / self.row_bytes), 1)  # a plan of windows grows with them
        used = {stored: np.zeros(len(stored.chunks), bool) for stored in self.cache.sources}
        for source in (source for source in self.sources if source.stored in used):
            for start in range(0, len(sample), step)[:_SAMPLE_PLANS]:
                requests = source.plan(sample[start : start + step], private_buffers).requests
                used[source.stored][needed(requests) - source.chunks.start] = True
        return sum(stored.bytes_of(own.nonzero()[0]) for stored, own in used.items())

    @property
    def scheduler_address(self) -> str | None:
        return next((link.endpoint.address for link in self._links), None)

    def close(self) -> None:
        self._users.discard(id(self))
        if not self._users:
            self.cache.close()
            private_buffers.clear()
            shared_buffers.clear()
            for backend in self.backends:
                backend.close()

    def _refuse_if_unreadable(self) -> None:
        for source in self.sources:
            stored = source.base if isinstance(source, Mapped) else source
            for name, held in stored.dtypes.items():
                if held.startswith("unreadable"):
                    self.close()
                    subject = "the series" if name is None else f"column {name!r} of"
                    raise TypeError(
                        f"A column's values must have an exact form in NumPy or Python, but "
                        f"{subject} {source.label} has {held}. Convert it "
                        "with astype, or leave it out."
                    )

    @property
    def _is_whole(self) -> bool:
        return isinstance(self.selection, range) and self.selection == range(self.source_rows)

    def _rows_at(self, indices: np.ndarray) -> np.ndarray:
        if isinstance(self.selection, range) and self.selection == range(len(self)):
            return indices
        return _indexing.as_array(_indexing.compose(self.selection, indices))

    def _on_demand_chunks(self, rows: np.ndarray) -> np.ndarray:
        sources = [source for source in self.sources if source.backend is self.on_demand]
        plans = [self._plan(source, rows, private_buffers) for source in sources]
        return needed([request for plan in plans for request in plan.requests])

    def _plan(self, source: Source, rows: np.ndarray, buffers: BufferPool) -> Plan:
        self.cache.set_aside(source, plan := source.plan(rows, buffers))
        return plan

    def _plan_unless_too_large(
        self, rows: np.ndarray, seeds: np.ndarray | None, context: FetchContext
    ) -> list[Plan] | None:
        if len(rows) > 1 and len(rows) * self.row_bytes > _LARGEST_FETCH:
            return None
        # What the user reads directly stays private, as a forked child would expect.
        is_near = any(link.endpoint.reachability.any_on_same_host for link in self._links)
        shared = context.in_background and is_near
        buffers = shared_buffers if shared and _config.flag("shared-memory") else private_buffers
        plans = [
            source.plan_calls(rows, buffers, context, seeds, self.mapped.index(source))
            if isinstance(source, Mapped)
            else self._plan(source, rows, buffers)
            for source in self.sources
        ]
        if (pool := self.on_demand) and len(rows) > 1:
            nbytes = pool.nbytes[needed(self._requests(plans, pool))].sum()
            if nbytes > 2 * context.pool_bytes:
                least = pool.nbytes[self._on_demand_chunks(rows[:1])].sum()
                if nbytes > 2 * least:  # or halving would not help
                    return None
        return plans

    def _read_in_halves(
        self, rows: np.ndarray, seeds: np.ndarray | None, places: np.ndarray, context: FetchContext
    ) -> Iterator[list[Batch]]:
        for half in np.array_split(places, 2):
            own_seeds = None if seeds is None else seeds[half]
            if plans := self._plan_unless_too_large(rows[half], own_seeds, context):
                fetched = self._carry_out(plans, rows[half], context)
                yield [source.cut(0, len(half)) for source in fetched]
            else:
                yield from self._read_in_halves(rows, seeds, half, context)

    def _carry_out(
        self, plans: list[Plan], rows: np.ndarray, context: FetchContext
    ) -> list[Fetched]:
        pairs = list(zip(self.sources, plans, strict=True))
        for backend in self.backends:
            context.check()
            self.cache.note_misses([one for one in pairs if one[0].backend is backend], context)
            if requests := self._requests(plans, backend):
                backend.fetch(requests, context)
        for source, plan in pairs:
            self.cache.answer(source, plan, rows, context)
        return [plan.finish() for plan in plans]

    def _requests(self, plans: list[Plan], backend: ChunkBackend) -> list[ChunkRequest]:
        pairs = zip(self.sources, plans, strict=True)
        return [one for source, plan in pairs if source.backend is backend for one in plan.requests]
