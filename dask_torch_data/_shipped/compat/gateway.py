"""Every use of Dask Gateway, whose package is needed only for its own clusters."""

from __future__ import annotations

import importlib
import sys
import time
from typing import Any

from distributed.scheduler import Transition
from tornado.tcpclient import TCPClient

SCHEME = "gateway://"


def register_scheme() -> None:
    """Teach Dask the scheme, in a process that has a cluster's address only from a pickle."""
    importlib.import_module("dask_gateway.comm")


def revive_connector() -> None:
    """Look up hosts on the event loop's threads, since the connector's do not survive a fork."""
    if connector := getattr(sys.modules.get("dask_gateway.comm"), "GatewayConnector", None):
        connector.client = TCPClient()


def idle_timeout(scheduler: Any) -> float | None:
    """Return the time-out of the service that Gateway runs in its schedulers, if there is one."""
    return getattr(scheduler.services.get("gateway"), "idle_timeout", None)


def stay_awake(scheduler: Any) -> None:
    """Count as activity. Gateway looks at the time of the last entry in the transition log."""
    if idle_timeout(scheduler):
        entry = Transition("torch-data-read", "released", "released", {}, "read", time.time())
        scheduler.transition_log.append(entry)
