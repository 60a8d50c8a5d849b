"""Finds the cluster that a ``client=`` argument means, and waits on it."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import math
import os
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import dask
import distributed
from distributed import Client, Security
from distributed.comm import connect

from dask_torch_data import _config, _forking
from dask_torch_data._compat import client as client_compat
from dask_torch_data._compat import publishing
from dask_torch_data._compat.layers import futures_in
from dask_torch_data._errors import DataUnavailableError, hiding_secrets, redacted
from dask_torch_data._shipped.compat import gateway

HOW_TO_CONNECT = (
    "Pass client= (a Client, a cluster, a scheduler address or a scheduler file), "
    "create a distributed.Client first, or set DASK_SCHEDULER_ADDRESS."
)

_lock = threading.Lock()
_ours: dict[str, Client] = {}
# A forked child must neither use nor close its parent's clients: they share its sockets.
_inherited: list[Client] = []

logger = logging.getLogger(__name__)

_SAME_WAIT = 2.0  # seconds between two reports, up to which they belong to one wait

_last_report: dict[str, float] = {}


def find_client(client: Any = None) -> Client | None:
    """Return a running client for ``client=``, or ``None`` if no cluster is known."""
    if client is None:
        client = (
            current_client()
            or dask.config.get("scheduler-address", None)
            or dask.config.get("scheduler-file", None)
        )
        if not client:
            return None
    if isinstance(client, Client):
        return _usable(client)
    if isinstance(client, str | os.PathLike):
        return _connect(_address(client), None)
    if hasattr(client, "scheduler_address"):
        return _connect(client.scheduler_address, getattr(client, "security", None))
    raise TypeError(
        "client must be a Client, a cluster, a scheduler address or a scheduler file's path, "
        f"but it is {redacted(repr(client))}. Leave it out to use the current client."
    )


def require_client(client: Any, purpose: str) -> Client:
    """Like `find_client`, for a ``purpose`` that needs a cluster, such as ``"Publishing 'x'"``."""
    if (found := find_client(client)) is None:
        raise DataUnavailableError(
            f"{purpose} needs a Dask cluster, but none is known. {HOW_TO_CONNECT}"
        )
    return found


def current_client() -> Client | None:
    """Return the default client, or the worker's in a Dask task."""
    try:
        return distributed.get_client()
    except ValueError:
        return None


@contextlib.contextmanager
def reaching(client: Client) -> Iterator[None]:
    """Report a broken connection as the package's own error."""
    address = client.scheduler.address
    try:
        yield
    except OSError as error:
        cause = "it does not answer" if isinstance(error, TimeoutError) else error
        with hiding_secrets(address):
            raise DataUnavailableError(
                f"Cannot reach the Dask scheduler at {address} ({cause}). "
                "Check that it is running, and connect a new Client."
            ) from error


def wait_until_submitted(collections: Sequence[Any]) -> None:
    """Wait until the scheduler has the tasks behind these collections' futures.

    Dask's ``persist`` returns before it has sent them.
    """
    futures = futures_in(collections)
    for client in {one.client for one in futures if one.client and not one.done()}:
        if client.status == "running" and not client.asynchronous and client not in _inherited:
            with reaching(client):
                client.sync(publishing.flush, client, **client_compat.time_limit())


@contextlib.contextmanager
def seceded() -> Iterator[None]:
    """In a Dask task, give up its thread while it waits for other tasks, which may need it."""
    if not client_compat.occupies_task_thread():
        yield
        return
    distributed.secede()
    try:
        yield
    finally:
        distributed.rejoin()


def _usable(client: Client) -> Client:
    if any(client is other for other in _inherited):
        return _connect(client.scheduler.address, client.security)
    if client.status != "running":
        raise DataUnavailableError(
            f"The Dask client must be running, but it is {client.status}. "
            "Check that its scheduler is up, and connect a new Client."
        )
    if client.asynchronous:
        raise TypeError(
            "The Dask client must be synchronous, but it was made with asynchronous=True. "
            "Pass the scheduler's address as client= instead."
        )
    return client


@hiding_secrets()
def _address(where: str | os.PathLike[str]) -> str:
    """Return the address that ``where`` is, or that the scheduler file at ``where`` holds."""
    if isinstance(where, str) and not os.path.isfile(where):
        if "://" in where:
            return where
        if where.rpartition(":")[2].isdigit():
            return f"{dask.config.get('distributed.comm.default-scheme')}://{where}"
    try:
        return json.loads(Path(where).read_bytes())["address"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DataUnavailableError(
            f"{os.fspath(where)!r} is neither an address such as 'tcp://host:8786' nor a readable "
            f"scheduler file ({error!r}). Start the scheduler first, or correct the path."
        ) from error


def _connect(address: str, security: Any) -> Client:
    with _lock, hiding_secrets(address):
        current = current_client()
        if any(current is other for other in _inherited):
            current = None
        for known in (current, _ours.get(address)):
            if known and _serves(known, address):
                if current is None:
                    client_compat.make_default(known)
                return known
        if _inherited:
            client_compat.revive_offload_thread()
        security = security or security_for(address)
        connect_timeout, timeout = _config.seconds("connect-timeout"), _config.seconds("timeout")
        try:
            with ThreadPoolExecutor(1) as thread:  # in a notebook, this one has an event loop
                thread.submit(
                    asyncio.run, _check_answers(address, security, connect_timeout, timeout)
                ).result()
            # Not the default yet, since Dask would leave it so if it fails to connect.
            client = Client(
                address, security=security, timeout=connect_timeout, set_as_default=False
            )
        except (OSError, TypeError, ValueError, RuntimeError) as error:
            raise DataUnavailableError(
                f"Cannot reach a Dask scheduler at {address} "
                f"({str(error) or 'it does not answer'}). Check that it is running, "
                "that the address is right and, with TLS, that the certificates are configured."
            ) from error
        if current is None:
            client_compat.make_default(client)
        _ours[address] = client
        return client


async def _check_answers(
    address: str, security: Security | None, connect_timeout: float, timeout: float
) -> None:
    """Raise unless something answers as Dask does. A ``Client`` would wait for that for ever."""
    arguments = (security or Security()).get_connection_args("client")
    async with asyncio.timeout(timeout):
        comm = await connect(address, connect_timeout, **arguments)
        await comm.close()


def security_for(address: str) -> Security | None:
    """Return the credentials of a client that the user has connected to ``address``."""
    known = (client for client in client_compat.live_clients() if client.status == "running")
    return next((one.security for one in known if one.scheduler.address == address), None)


def _serves(client: Client, address: str) -> bool:
    return (
        client.status == "running"
        and not client.asynchronous
        and client.scheduler.address == address
    )


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _inherited.extend(client_compat.live_clients())
    _ours.clear()
    gateway.revive_connector()


_forking.on_fork(_after_fork)


def report_no_workers(address: str) -> None:
    """Say why nothing happens. It is no error, since workers may be on their way.

    Call this in each round of a wait. It logs once, however many threads wait together.
    """
    now = time.monotonic()
    last, _last_report[address] = _last_report.get(address, -math.inf), now
    if now - last > _SAME_WAIT:
        logger.warning(
            "The Dask cluster at %s has no workers. Waiting up to %g s (torch-data.timeout) for "
            "one to join. If none is on its way, start workers or scale the cluster up.",
            redacted(address),
            _config.seconds("timeout"),
        )
