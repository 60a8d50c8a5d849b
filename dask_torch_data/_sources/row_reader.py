"""A dataset's sources, fetched together."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from dask_torch_data import _batches
from dask_torch_data._backends.base import ChunkBackend, OnDemandBackend
from dask_torch_data._backends.request import ChunkRequest, needed
from dask_torch_data._chunks.buffers import BufferPool
from dask_torch_data._context import FetchContext
from dask_torch_data._sources.chunked import inverse
from dask_torch_data._sources.source import Fetched, Plan, Source
from dask_torch_data._transport.shared_memory import SharedBufferPool

_LARGEST_FETCH = 1 << 28  # a worker has to copy its part of this
_BOOKKEEPING = 32  # bytes for each row


class RowReader:
    """Sources of one length. A dataset shares them with its subsets, and the last closes them."""

    def __init__(self, sources: list[Source]) -> None:
        self.sources = sources
        self.names = [source.name for source in sources]
        self.backends = list(dict.fromkeys(source.backend for source in sources))
        self.pool = next(
            (backend for backend in self.backends if isinstance(backend, OnDemandBackend)), None
        )
        self.row_bytes = max(sum(source.row_bytes for source in sources), _BOOKKEEPING)
        self._memory = BufferPool(keep=4 * len(sources))
        self._shared = SharedBufferPool(keep=4 * len(sources))
        self._users: set[object] = set()

    def __len__(self) -> int:
        return self.sources[0].shape[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return RowReader, (self.sources,)

    def join(self, user: object) -> None:
        self._users.add(user)

    def leave(self, user: object) -> None:
        self._users.discard(user)
        if not self._users:
            self._memory.clear()
            self._shared.clear()
            for backend in self.backends:
                backend.close()

    def fetch(self, rows: np.ndarray, context: FetchContext) -> list[Fetched]:
        if plans := self._plan_if_modest(rows, context):
            return self._carry_out(plans, context)
        order = rows.argsort(kind="stable")
        parts = zip(*self._in_pieces(rows[order], context), strict=True)
        return [Fetched(_batches.join(part), inverse(order)) for part in parts]

    def pool_chunks(self, rows: np.ndarray) -> np.ndarray:
        """Return the on-demand chunks that ``rows`` come from."""
        sources = [source for source in self.sources if source.backend is self.pool]
        return needed(
            [one for source in sources for one in source.plan(rows, self._memory).requests]
        )

    def _plan_if_modest(self, rows: np.ndarray, context: FetchContext) -> list[Plan] | None:
        if len(rows) > 1 and len(rows) * self.row_bytes > _LARGEST_FETCH:
            return None
        # What the user reads directly stays private, as a forked child would expect.
        shared = context.ahead and (
            get_worker_info() or any(backend.is_same_host for backend in self.backends)
        )
        plans = [
            source.plan(rows, self._shared if shared else self._memory) for source in self.sources
        ]
        if self.pool and len(rows) > 1:
            chunks = needed(self._requests(plans, self.pool))
            if self.pool.nbytes[chunks].sum() > 2 * context.pool_bytes:
                least = self.pool.nbytes[self.pool_chunks(rows[:1])].sum()
                if self.pool.nbytes[chunks].sum() > 2 * least:  # or halving would not help
                    return None
        return plans

    def _in_pieces(self, rows: np.ndarray, context: FetchContext) -> Iterator[list[Any]]:
        for half in np.array_split(rows, 2):
            if plans := self._plan_if_modest(half, context):
                yield [fetched.cut(0, len(half)) for fetched in self._carry_out(plans, context)]
            else:
                yield from self._in_pieces(half, context)

    def _carry_out(self, plans: list[Plan], context: FetchContext) -> list[Fetched]:
        for backend in self.backends:
            context.check()
            backend.fetch(self._requests(plans, backend), context)
        return [plan.finish() for plan in plans]

    def _requests(self, plans: list[Plan], backend: ChunkBackend) -> list[ChunkRequest]:
        pairs = zip(self.sources, plans, strict=True)
        return [
            gather
            for source, plan in pairs
            if source.backend is backend
            for gather in plan.requests
        ]
