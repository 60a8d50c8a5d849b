"""A cluster's address and credentials, and the connection that this process's datasets share."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator

import cloudpickle
from distributed import Client
from distributed.security import Security

from dask_torch_data import _process
from dask_torch_data._cluster.client import current_client, security_for
from dask_torch_data._cluster.connections import ConnectionPool, Reachability
from dask_torch_data._cluster.session import SchedulerLost, SchedulerSession
from dask_torch_data._compat import client as client_compat
from dask_torch_data._context import Cancelled
from dask_torch_data._errors import DataUnavailableError
from dask_torch_data._shipped.compat import comm

_known: dict[tuple[str, str, bool], Endpoint] = {}


class Endpoint:
    """One cluster. The connection is open for as long as it has an owner."""

    _connections: ConnectionPool | None

    def __init__(
        self,
        address: str,
        identity: str,
        security: Security | None,
        role: str,
        reachability: Reachability,
    ) -> None:
        self.address, self.identity, self.reachability = address, identity, reachability
        self._security, self._role = security, role
        self.after_fork()
        _process.watch(self)

    @staticmethod
    def of(client: Client) -> Endpoint:
        address, identity = client.scheduler.address, client_compat.scheduler_id(client)
        reachability = Reachability(never_direct=client.direct_to_workers is False)
        role = "worker" if client_compat.belongs_to_worker(client) else "client"
        fresh = Endpoint(address, identity, client.security, role, reachability)
        return _known.setdefault((address, identity, reachability.never_direct), fresh)

    def for_this_process(self) -> Endpoint:
        """Prefer this process's own client: a Dask task has other addresses and credentials."""
        client = current_client()
        if (
            client
            and client.status == "running"
            and client_compat.scheduler_id(client) == self.identity
        ):
            return Endpoint.of(client)
        return self

    def join(self, owner: str) -> ConnectionPool:
        """Return the connection, which is a new one if the last has broken."""
        asked = time.monotonic()
        with self._lock:
            if self._connections and self._connections.session.broken:
                self._close()
            if self._connections is None:
                self._connections = ConnectionPool(self._connect(asked), self.reachability)
            self._owners.add(owner)
            return self._connections

    @contextlib.contextmanager
    def joined(self) -> Iterator[ConnectionPool]:
        owner = uuid.uuid4().hex
        try:
            yield self.join(owner)
        finally:
            self.leave(owner, holds=False)

    def leave(self, owner: str, *, holds: bool = True) -> None:
        """Free what ``owner`` holds. This runs in finalizers, so it waits for nobody."""
        if owner not in self._owners:
            return
        self._owners.discard(owner)
        # Again after releasing the lock, since another owner may have left while it was held.
        while self._connections and not self._owners and self._lock.acquire(blocking=False):
            try:
                if not self._owners:
                    self._close()
            finally:
                self._lock.release()
        if holds and (connections := self._connections):  # or the session's end has freed it all
            connections.session.tell("release", session=connections.session.id, owner=owner)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._connections = None
        self._owners: set[str] = set()
        self._failure = (0.0, SchedulerLost, "")  # when and why connecting last failed

    def __reduce__(self) -> tuple[object, ...]:
        security, reachability = self._security, self.reachability
        if _process.spawning():  # through a pipe, to a process that has no client to borrow from
            security = security or security_for(self.address)
        else:
            reachability = Reachability(reachability.never_direct)
            if b"PRIVATE KEY" in cloudpickle.dumps(security):  # as every key in PEM format begins
                security = None  # a private key stays out of pickles that may be stored
        return Endpoint, (self.address, self.identity, security, self._role, reachability)

    def _connect(self, asked: float) -> SchedulerSession:
        """Threads that waited through a failed attempt share its error, and do not wait again."""
        failed, kind, message = self._failure
        if failed > asked:
            raise kind(message)
        try:
            return SchedulerSession(self.address, self._connection_args())
        except SchedulerLost as error:
            self._failure = time.monotonic(), type(error), str(error)
            raise

    def _close(self) -> None:
        connections, self._connections = self._connections, None
        if connections:
            connections.close()

    def _connection_args(self) -> dict[str, object]:
        if self.address.startswith("inproc://") and self.address.split("/")[3] != str(os.getpid()):
            raise DataUnavailableError(
                "A cluster made with processes=False can be read only by the process that made it, "
                "but this is another one. Pass num_workers=0 to the DataLoader, or make the "
                "cluster with processes=True."
            )
        security = self._security or security_for(self.address) or Security()
        try:
            args = security.get_connection_args(self._role)
        except OSError as error:
            raise self._no_credentials(str(error)) from error
        if self.address.startswith(("tls://", comm.GATEWAY_SCHEME)) and args["ssl_context"] is None:
            raise self._no_credentials("none is configured")
        if self.address.startswith(comm.GATEWAY_SCHEME):
            comm.register_gateway_scheme()
        return args

    def _no_credentials(self, cause: str) -> DataUnavailableError:
        return DataUnavailableError(
            f"Reading from {self.address} needs a TLS certificate, but {cause}. Connect a Client "
            "with security= in this process first, or set distributed.comm.tls in Dask's "
            "configuration."
        )


class ClusterLink:
    """A backend's or a table's use of an endpoint. The scheduler holds chunks under ``name``.

    A pickled copy holds them under a name of its own. A child process relies on its parent's hold,
    which is named ``holder``. The backend's method ``hold`` is called with each new session that
    must keep them.
    """

    connections: ConnectionPool | None  # those of the last `connect`, which may have broken
    _lock: threading.Lock
    _is_copy: bool  # unpickled, and not connected yet

    def __init__(
        self,
        endpoint: Endpoint,
        hold: Callable[[SchedulerSession], None] | None = None,
        parent: str | None = None,
        is_copy: bool = False,
    ) -> None:
        self.endpoint = endpoint
        # A cycle would keep the backend's recipe in memory.
        self._hold = weakref.WeakMethod(hold) if hold else lambda: None
        self._reset(parent, is_copy)
        _process.watch(self)

    @property
    def session(self) -> SchedulerSession:
        return self.connect().session

    def connect(self) -> ConnectionPool:
        """Return working connections, whose session holds the chunks."""
        if (connections := self.connections) and not connections.session.broken:
            return connections
        if self._closed:
            raise Cancelled
        with self._lock:
            if self._is_copy:
                self.endpoint, self._is_copy = self.endpoint.for_this_process(), False
        try:
            connections = self.endpoint.join(self.name)
            with self._lock:
                is_new = connections is not self.connections and self.holder == self.name
                if is_new and (hold := self._hold()):
                    hold(connections.session)
                self.connections = connections
        finally:
            if self._closed:  # meanwhile, when there was not yet anything to free
                self.close()
        return connections

    def close(self) -> None:
        self._closed, self.connections = True, None
        self.endpoint.leave(self.name)

    def after_fork(self) -> None:
        self._reset(self.holder, is_copy=False)

    def __reduce__(self) -> tuple[object, ...]:
        is_child = _process.spawning()
        parent = self.holder if is_child else None
        return ClusterLink, (self.endpoint, self._hold(), parent, not is_child)

    def _reset(self, parent: str | None, is_copy: bool) -> None:
        self.name, self.connections = f"torch-data-{uuid.uuid4().hex}", None
        self.holder: str = parent or self.name
        self._is_copy, self._closed = is_copy, False
        self._lock = threading.Lock()
