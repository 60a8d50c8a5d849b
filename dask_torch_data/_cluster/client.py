"""Finds the cluster that ``client=`` means, checks its versions, and looks up its names.

Dask's and NumPy's versions always matter. Python's matters only for a function that travels as
bytecode, which can crash another minor version, and that of pandas only for tables.
"""

from __future__ import annotations

import asyncio
import contextlib
import difflib
import json
import logging
import math
import os
import threading
import time
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import cloudpickle
import dask
import distributed
from dask.typing import DaskCollection
from distributed import Client, Security
from distributed.comm import connect
from distributed.versions import get_versions

from dask_torch_data import _config, _process
from dask_torch_data._compat import client as client_compat
from dask_torch_data._compat.graph import futures_in
from dask_torch_data._errors import (
    DataUnavailableError,
    NameNotFoundError,
    hiding_secrets,
    redacted,
)
from dask_torch_data._process import Deadline
from dask_torch_data._shipped.compat import comm, published

logger = logging.getLogger(__name__)


class ClusterLike(Protocol):
    """A ``LocalCluster``, or a cluster of Dask Gateway, dask-jobqueue or the like."""

    @property
    def scheduler_address(self) -> str: ...


ClientLike: TypeAlias = Client | ClusterLike | str | os.PathLike[str] | None  # for ``client=``
Versions = Mapping[str, Any]  # by package, as Dask reports them

HOW_TO_CONNECT = (
    "Pass client= (a Client, a cluster, a scheduler address or a scheduler file), "
    "create a distributed.Client first, or set DASK_SCHEDULER_ADDRESS."
)

ALWAYS = ("dask", "distributed", "numpy")  # the packages whose versions always matter
# How many leading parts of a version must be equal. Dask's are a year and a month.
_PARTS = {"dask": 2, "distributed": 2, "numpy": 1, "pandas": 1, "python": 2}
_SAME_WAIT = 2.0  # seconds between two reports, up to which they belong to one wait

_lock = threading.Lock()
_ours: dict[str, Client] = {}
# A forked child must neither use nor close its parent's clients: they share its sockets.
_inherited: list[Client] = []
_last_report: dict[str, float] = {}  # of having no workers, by address
_of_schedulers: dict[str, Versions] = {}  # by their ids


def find_client(client: ClientLike = None) -> Client | None:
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


def require_client(client: ClientLike, purpose: str) -> Client:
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


def ask(client: Client, request: Callable[..., object], *args: object, **kwargs: object) -> Any:
    """Run ``request(client, ...)`` on the client's event loop, for no longer than the time-out."""
    with reaching(client):
        return client.sync(request, client, *args, **kwargs, **client_compat.time_limit())


def wait_until_submitted(collections: Sequence[DaskCollection]) -> None:
    """Wait until the scheduler has the tasks behind these collections' futures.

    Dask's ``persist`` returns before it has sent them.
    """
    futures = futures_in(collections)
    for client in {one.client for one in futures if one.client and not one.done()}:
        if client.status == "running" and not client.asynchronous and client not in _inherited:
            ask(client, client_compat.flush)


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
    if client in _inherited:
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


def _connect(address: str, security: Security | None) -> Client:
    with _lock, hiding_secrets(address):
        current = current_client()
        if current in _inherited:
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
    comm.revive_gateway_connector()


_process.on_fork(_after_fork)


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


def versions_here() -> Versions:
    return get_versions()["packages"]


def scheduler_versions(client: Client) -> Versions:
    if (scheduler := client_compat.scheduler_id(client)) not in _of_schedulers:
        with reaching(client):
            _of_schedulers[scheduler] = client_compat.call_scheduler(client, "versions")["packages"]
    return _of_schedulers[scheduler]


def incompatible(package: str, own: str | None, other: str | None) -> bool:
    """Tell whether two versions are too far apart. A missing package has an error of its own."""
    parts = _PARTS.get(package, 0)
    return bool(own and other and own.split(".")[:parts] != other.split(".")[:parts])


def mismatch(
    who: str, theirs: Versions, sent: object = None, *, python: bool = False
) -> str | None:
    """Say why ``who`` cannot work with this process, or cannot be sent the value ``sent``.

    With ``python``, its minor version must be the same whatever is sent.
    """
    own = versions_here()
    differing = [name for name in _PARTS if incompatible(name, own.get(name), theirs.get(name))]
    for package in differing:
        found = _both(who, package, own[package], theirs[package])
        remedy = f"Use the same version of {_title(package)} on both"
        if package in ALWAYS or (package == "python" and python):
            return f"{found}, and they cannot work together. {remedy}."
        if package == "pandas" and _Contents(sent).has_pandas:
            return f"{found}, and tables cannot pass between major versions. {remedy}."
        if package == "python" and (code := _Contents(sent).code):
            return (
                f"{found}. The function {code.co_qualname} would be sent as bytecode, which can "
                f"crash another version. {remedy}, or import the function from a module that the "
                "cluster has too."
            )
    return None


def require_versions(who: str, theirs: Versions, sent: object = None) -> None:
    if message := mismatch(who, theirs, sent):
        raise DataUnavailableError(message)


def require_cluster(client: Client, sent: object = None) -> None:
    """Raise unless the scheduler and all workers can work with this process, and take ``sent``."""
    require_versions(
        f"The scheduler at {client.scheduler.address}", scheduler_versions(client), sent
    )
    for address, theirs in ask(client, client_compat.call, published.VERSIONS).items():
        require_versions(f"The Dask worker at {address}", theirs, sent)


def _require_loadable(client: Client, name: str) -> None:
    """Raise if unpickling what is published as ``name`` could crash this process."""
    who, theirs = f"The scheduler at {client.scheduler.address}", scheduler_versions(client)
    own, other = versions_here()["python"], theirs["python"]
    if not incompatible("python", own, other):
        return
    if ask(client, client_compat.call, published.BYTECODE, name=name):
        raise DataUnavailableError(
            f"{_both(who, 'python', own, other)}. The name {name!r} holds a function as bytecode, "
            "which can crash another version. Use the same version of Python on both, or persist "
            "the data before it is published."
        )


def _both(who: str, package: str, own: str, other: str) -> str:
    own, other = (".".join(version.split(".")[:3]) for version in (own, other))
    return f"{who} has {_title(package)} {other}, but this process has {own}"


def _title(package: str) -> str:
    return {"python": "Python", "numpy": "NumPy", "dask": "Dask"}.get(package, package)


class _Contents(cloudpickle.Pickler):
    """Finds what a value's pickle would hold. This runs only where versions differ."""

    def __init__(self, value: object) -> None:
        self.code: types.CodeType | None = None
        self.has_pandas = False
        with open(os.devnull, "wb") as nowhere:
            super().__init__(nowhere, buffer_callback=lambda buffer: None)
            self.dump(value)

    def reducer_override(self, obj: object) -> object:
        if isinstance(obj, types.CodeType):
            self.code = self.code or obj
        elif isinstance(obj, type | types.FunctionType):
            self.has_pandas |= f"{obj.__module__}.".startswith(("pandas.", "dask.dataframe."))
        return super().reducer_override(obj)


def check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(
            f"A name must be a string, but it is a {type(name).__name__}: {name!r:.80}."
        )
    if not name:
        raise ValueError("A name must not be empty. Pass one such as 'images'.")


def listed_names(client: Client) -> list[str]:
    with reaching(client):
        names = client_compat.call_scheduler(client, "publish_list")
    return sorted(name for name in names if isinstance(name, str))


def name_history(client: Client) -> dict[str, tuple[float | None, int]]:
    return ask(client, client_compat.history)


def look_up(client: Client, name: str, wait: float = 0) -> Any:
    """Return what is published as ``name``. Its futures are only keys, and hold nothing."""
    return look_up_all(client, [name], wait)[name][0]


def look_up_all(client: Client, names: list[str], wait: float = 0) -> dict[str, tuple[Any, str]]:
    """Return what is published under each name at one moment, as `look_up` would.

    With each value comes an id, which tells this publication of a recipe from an earlier one.
    """
    for name in names:
        check_name(name)
    deadline = Deadline(wait)
    while True:
        for name in names:
            _require_loadable(client, name)
        found = ask(client, client_compat.get_all, names)
        if not (missing := [name for name in names if name not in found]):
            return found
        if not deadline.pause(longest=0.05):
            raise not_found(client, missing[0], wait)


def not_found(client: Client, name: str, waited: float = 0) -> NameNotFoundError:
    others = listed_names(client)
    nearest = difflib.get_close_matches(name, others, n=5, cutoff=0)
    there = f"The nearest names are {nearest}." if others else "Nothing is published there."
    return NameNotFoundError(
        f"The name {name!r} is not published on {client.scheduler.address}"
        f"{f' after {waited:g} s' if waited else ''}. {there} "
        "Correct the name, or publish it first."
    )
