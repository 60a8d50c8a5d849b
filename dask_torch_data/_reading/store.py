"""A dataset's sources, fetched together."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from dask_torch_data import _batches
from dask_torch_data._cluster.segments import SharedRecycler
from dask_torch_data._errand import Errand
from dask_torch_data._homes.gather import Gather, needed
from dask_torch_data._homes.home import Home, OnDemand
from dask_torch_data._remote.buffers import Recycler
from dask_torch_data._sources.chunked import inverse
from dask_torch_data._sources.source import Fetched, Plan, Source

_LARGEST_FETCH = 1 << 28  # a worker has to copy its part of this
_BOOKKEEPING = 32  # bytes for each row


class Store:
    """Sources of one length. A dataset shares them with its subsets, and the last closes them."""

    def __init__(self, sources: list[Source]) -> None:
        self.sources = sources
        self.names = [source.name for source in sources]
        self.homes = list(dict.fromkeys(source.home for source in sources))
        self.pool = next((home for home in self.homes if isinstance(home, OnDemand)), None)
        self.row_bytes = max(sum(source.row_bytes for source in sources), _BOOKKEEPING)
        self._memory = Recycler(keep=4 * len(sources))
        self._shared = SharedRecycler(keep=4 * len(sources))
        self._users: set[object] = set()

    def __len__(self) -> int:
        return self.sources[0].shape[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.sources,)

    def join(self, user: object) -> None:
        self._users.add(user)

    def leave(self, user: object) -> None:
        self._users.discard(user)
        if not self._users:
            self._memory.clear()
            self._shared.clear()
            for home in self.homes:
                home.close()

    def fetch(self, rows: np.ndarray, errand: Errand) -> list[Fetched]:
        if plans := self._plan_if_modest(rows, errand):
            return self._carry_out(plans, errand)
        order = rows.argsort(kind="stable")
        parts = zip(*self._in_pieces(rows[order], errand), strict=True)
        return [Fetched(_batches.join(part), inverse(order)) for part in parts]

    def pool_chunks(self, rows: np.ndarray) -> np.ndarray:
        """Return the on-demand chunks that ``rows`` come from."""
        sources = [source for source in self.sources if source.home is self.pool]
        return needed(
            [one for source in sources for one in source.plan(rows, self._memory).gathers]
        )

    def _plan_if_modest(self, rows: np.ndarray, errand: Errand) -> list[Plan] | None:
        if len(rows) > 1 and len(rows) * self.row_bytes > _LARGEST_FETCH:
            return None
        # What the user reads directly stays private, as a forked child would expect.
        shared = errand.ahead and (get_worker_info() or any(home.is_near for home in self.homes))
        plans = [
            source.plan(rows, self._shared if shared else self._memory) for source in self.sources
        ]
        if self.pool and len(rows) > 1:
            chunks = needed(self._gathers(plans, self.pool))
            if self.pool.nbytes[chunks].sum() > 2 * errand.pool_bytes:
                least = self.pool.nbytes[self.pool_chunks(rows[:1])].sum()
                if self.pool.nbytes[chunks].sum() > 2 * least:  # or halving would not help
                    return None
        return plans

    def _in_pieces(self, rows: np.ndarray, errand: Errand) -> Iterator[list[Any]]:
        for half in np.array_split(rows, 2):
            if plans := self._plan_if_modest(half, errand):
                yield [fetched.cut(0, len(half)) for fetched in self._carry_out(plans, errand)]
            else:
                yield from self._in_pieces(half, errand)

    def _carry_out(self, plans: list[Plan], errand: Errand) -> list[Fetched]:
        for home in self.homes:
            errand.check()
            home.fetch(self._gathers(plans, home), errand)
        return [plan.finish() for plan in plans]

    def _gathers(self, plans: list[Plan], home: Home) -> list[Gather]:
        pairs = zip(self.sources, plans, strict=True)
        return [gather for source, plan in pairs if source.home is home for gather in plan.gathers]
