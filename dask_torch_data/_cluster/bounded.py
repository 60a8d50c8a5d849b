"""Dask's calls to a cluster, with a time-out. On a frozen worker, Dask's own never end."""

from __future__ import annotations

import concurrent.futures
import contextlib
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dask.core import flatten
from dask.typing import Graph, Key, NestedKeys
from distributed import Client, Future

from dask_torch_data import _config
from dask_torch_data._cluster.client import reaching, report_no_workers, require_cluster, seceded
from dask_torch_data._cluster.endpoint import Endpoint
from dask_torch_data._compat import client as client_compat
from dask_torch_data._errors import DataUnavailableError
from dask_torch_data._process import Deadline
from dask_torch_data._shipped.chunks.sockets import TICK

_AT_ONCE = 64


def scatter(client: Client, key: str, chunk: object) -> Future:
    """Send one chunk to a worker."""
    try:
        if not client.nthreads(**client_compat.time_limit()):
            report_no_workers(client.scheduler.address)
        return client_compat.scatter(client, key, chunk)
    except OSError as error:
        cause = str(error)
        if isinstance(error, TimeoutError):
            cause = f"no worker took it within {_config.seconds('timeout'):g} s"
        raise DataUnavailableError(
            f"A chunk could not be sent to the cluster at {client.scheduler.address}: {cause}. "
            "Check that it has running workers and that none is frozen, or raise "
            "torch-data.timeout."
        ) from error


def computing(client: Client | None) -> contextlib.AbstractContextManager[None]:
    """Have ``compute()`` use ``client`` in this thread, and raise when it stops making progress.

    That includes the calls inside Dask's optimiser, such as for the quantiles of a sort.
    """
    if client is None or isinstance(client, TimedClient):  # which is that of an outer block
        return contextlib.nullcontext()
    use = client_compat.as_workers_client if client_compat.in_task() else client_compat.as_current
    return use(TimedClient(client))


class TimedClient:
    """Stands in for a client, with a time-out on ``get``."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def __getattr__(self, name: str) -> object:
        return getattr(self._client, name)

    def get(self, graph: Graph, keys: NestedKeys | Key, **options: object) -> object:
        require_cluster(self._client, graph)
        futures = self._client.get(graph, keys, sync=False, **options)
        results = client_compat.start_gathering(self._client, futures)
        try:
            with seceded():
                if concurrent.futures.wait([results], TICK).not_done:
                    self._wait(results, list(flatten([keys])))
            return results.result()
        finally:
            for future in flatten([futures]):
                future.release()

    def _wait(self, results: concurrent.futures.Future[object], keys: list[Key]) -> None:
        endpoint, owner = Endpoint.of(self._client), uuid.uuid4().hex
        deadline = Deadline(timeout := _config.seconds("timeout"))
        try:
            while concurrent.futures.wait([results], TICK).not_done:
                session = endpoint.join(owner).session
                if session.call("obtainable", keys=keys):
                    deadline.renew()
                elif deadline.expired:
                    raise DataUnavailableError(
                        f"Dask must compute {keys[0]!r} first, but no worker has worked towards it "
                        f"for {timeout:g} s. Check that the cluster at {endpoint.address} has "
                        "running workers and that none is frozen, or raise torch-data.timeout."
                    )
                elif not session.call("capacity")["workers"]:
                    report_no_workers(endpoint.address)
        finally:
            endpoint.leave(owner, holds=False)


def worker_info(client: Client) -> dict[str, dict[str, Any]]:
    """Return the workers of ``Client.scheduler_info``, which itself has no time-out."""
    with reaching(client):
        return client_compat.call_scheduler(client, "identity", n_workers=-1)["workers"]


def ask_each(
    client: Client, within: float, function: Callable[..., object], *args: object
) -> dict[str, Any]:
    """Return each worker's result, or the error that came in its place."""
    limit = client_compat.time_limit(within)

    def ask(worker: str) -> object:
        try:
            return client.run(function, *args, workers=[worker], **limit)[worker]
        except Exception as error:
            return error

    with reaching(client):
        workers = sorted(client.nthreads(**client_compat.time_limit()))
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        return dict(zip(workers, threads.map(ask, workers), strict=True))
