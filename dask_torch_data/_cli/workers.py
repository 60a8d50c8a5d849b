"""Asks every worker something, and does not wait for one that is frozen."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from distributed import Client

_AT_ONCE = 64


def ask_each(
    client: Client, within: float, function: Callable[..., Any], *args: Any
) -> dict[str, Any]:
    """Return each worker's result, or the error that came in its place."""

    def ask(worker: str) -> Any:
        try:
            return client.run(function, *args, workers=[worker], callback_timeout=within)[worker]
        except Exception as error:
            return error

    workers = sorted(client.nthreads())
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        return dict(zip(workers, threads.map(ask, workers), strict=True))
