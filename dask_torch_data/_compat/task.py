"""How a Dask task finds its client, which is not a public interface."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from distributed.worker import _worker_cvar


@contextlib.contextmanager
def as_workers_client(client: Any) -> Iterator[None]:
    """Have this task, and no other, use ``client``. In a task, Dask ignores the current client."""
    token = _worker_cvar.set(_WorkerWithClient(_worker_cvar.get(), client))
    try:
        yield
    finally:
        _worker_cvar.reset(token)


class _WorkerWithClient:
    def __init__(self, worker: Any, client: Any) -> None:
        self._worker, self._client = worker, client

    def __getattr__(self, name: str) -> Any:
        return getattr(self._worker, name)

    def _get_client(self, timeout: float | None = None) -> Any:
        return self._client
