"""A cluster's address and credentials, and the connection that this process's datasets share."""

from __future__ import annotations

import os
import threading
import time
from typing import Any

from distributed import Client
from distributed.security import Security

from dask_torch_data import _forking
from dask_torch_data._compat import client as client_compat
from dask_torch_data._errors import DataUnavailableError
from dask_torch_data._transport.connect import current_client
from dask_torch_data._transport.pool import ConnectionPool, Reachability
from dask_torch_data._transport.session import SchedulerLost, SchedulerSession

_known: dict[tuple[str, str, bool], Endpoint] = {}


class Endpoint:
    """One cluster. The connection is open for as long as it has a user."""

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
        _forking.watch(self)

    @staticmethod
    def of(client: Client) -> Endpoint:
        address, identity = client.scheduler.address, client_compat.scheduler_id(client)
        reachability = Reachability(never_direct=client.direct_to_workers is False)
        role = "worker" if client_compat.belongs_to_worker(client) else "client"
        fresh = Endpoint(address, identity, client.security, role, reachability)
        return _known.setdefault((address, identity, reachability.never_direct), fresh)

    def seen_from_here(self) -> Endpoint:
        """Prefer this process's own client: a Dask task has other addresses and credentials."""
        client = current_client()
        if (
            client
            and client.status == "running"
            and client_compat.scheduler_id(client) == self.identity
        ):
            return Endpoint.of(client)
        return self

    def join(self, user: str) -> ConnectionPool:
        """Return the connection, which is a new one if the last has broken."""
        asked = time.monotonic()
        with self._lock:
            if self._connections and self._connections.link.broken:
                self._close()
            if self._connections is None:
                self._connections = ConnectionPool(self._connect(asked), self.reachability)
            self._users.add(user)
            return self._connections

    def leave(self, user: str) -> None:
        """Free what ``user`` holds. This runs in finalizers, so it waits for nobody."""
        if user not in self._users:
            return
        self._users.discard(user)
        # Again after releasing the lock, since another user may have left while it was held.
        while self._connections and not self._users and self._lock.acquire(blocking=False):
            try:
                if not self._users:
                    self._close()
            finally:
                self._lock.release()
        if connections := self._connections:  # or the end of the session has freed everything
            connections.link.tell("release", session=connections.link.session, holder=user)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._connections = None
        self._users: set[str] = set()
        self._failure = (0.0, "")  # when and why connecting last failed

    def __reduce__(self) -> tuple[Any, ...]:
        security, reachability = self._security, self.reachability
        if not _forking.spawning():
            reachability = Reachability(reachability.never_direct)
            if security and "\n" in f"{security.tls_client_key}{security.tls_client_cert}":
                security = None  # a private key stays out of pickles that may be stored
        return Endpoint, (self.address, self.identity, security, self._role, reachability)

    def _connect(self, asked: float) -> SchedulerSession:
        """Threads that waited through a failed attempt share its error, and do not wait again."""
        if self._failure[0] > asked:
            raise SchedulerLost(self._failure[1])
        try:
            return SchedulerSession(self.address, self._connection_args())
        except SchedulerLost as error:
            self._failure = time.monotonic(), str(error)
            raise

    def _close(self) -> None:
        connections, self._connections = self._connections, None
        if connections:
            connections.close()

    def _connection_args(self) -> dict[str, Any]:
        if self.address.startswith("inproc://") and self.address.split("/")[3] != str(os.getpid()):
            raise DataUnavailableError(
                "A cluster made with processes=False can be read only by the process that made it, "
                "but this is another one. Pass num_workers=0 to the DataLoader, or make the "
                "cluster with processes=True."
            )
        try:
            args = (self._security or Security()).get_connection_args(self._role)
        except OSError as error:
            raise self._no_credentials(str(error)) from error
        if self.address.startswith("tls://") and args["ssl_context"] is None:
            raise self._no_credentials("none is configured")
        return args

    def _no_credentials(self, cause: str) -> DataUnavailableError:
        return DataUnavailableError(
            f"Reading from {self.address} needs a TLS certificate, but {cause}. Connect a Client "
            "with security= in this process first, or set distributed.comm.tls in Dask's "
            "configuration."
        )
