"""Asks every worker something, and does not wait for one that is frozen."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from distributed import Client

from dask_torch_data._cluster import names
from dask_torch_data._compat import client as client_compat

_AT_ONCE = 64


def worker_info(client: Client) -> dict[str, dict[str, Any]]:
    """Return the workers of ``Client.scheduler_info``, which itself has no time-out."""
    with names.reaching(client):
        return client_compat.call_scheduler(client, "identity", n_workers=-1)["workers"]


def ask_each(
    client: Client, within: float, function: Callable[..., Any], *args: Any
) -> dict[str, Any]:
    """Return each worker's result, or the error that came in its place."""

    limit = client_compat.time_limit(within)

    def ask(worker: str) -> Any:
        try:
            return client.run(function, *args, workers=[worker], **limit)[worker]
        except Exception as error:
            return error

    with names.reaching(client):
        workers = sorted(client.nthreads(**client_compat.time_limit()))
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        return dict(zip(workers, threads.map(ask, workers), strict=True))
