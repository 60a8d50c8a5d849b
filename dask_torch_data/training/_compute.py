"""Computes a collection on a cluster, without waiting for ever for a frozen one."""

from __future__ import annotations

import contextlib
import time
import uuid
from typing import Any

from distributed import Client, Future

from dask_torch_data import _config
from dask_torch_data._cluster import connect, versions
from dask_torch_data._cluster.endpoint import Endpoint
from dask_torch_data._errors import DataUnavailableError

_POLL_SECONDS = 0.5


def compute(labels: Any, client: Client) -> Any:
    """Like ``labels.compute()``, but give up when no worker has worked on it for the time-out."""
    versions.require_cluster(client, labels)
    timeout, future = _config.seconds("timeout"), client.compute(labels)
    try:
        with connect.seceded():
            _wait_while_it_advances(future, client, timeout)
            return future.result(timeout)
    except TimeoutError:
        if future.status == "error":  # raised by the computation itself
            raise
        raise DataUnavailableError(
            f"The labels must come from the cluster, but no worker computed or sent them for "
            f"{timeout:g} s. Check that its workers are running, or raise torch-data.timeout."
        ) from None
    finally:
        future.release()


def _wait_while_it_advances(future: Future, client: Client, timeout: float) -> None:
    endpoint, user = Endpoint.of(client), uuid.uuid4().hex
    progress = time.monotonic()
    try:
        while not future.done():
            with contextlib.suppress(TimeoutError):
                future.exception(_POLL_SECONDS)
                return
            reply = endpoint.join(user).link.call("locate", keys=[future.key], needed=1, wait=0)
            if reply.get("advancing"):
                progress = time.monotonic()
            elif time.monotonic() - progress > timeout and not future.done():
                raise TimeoutError
    finally:
        endpoint.leave(user)
