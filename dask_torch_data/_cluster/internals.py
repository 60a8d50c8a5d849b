"""Every use of a non-public interface of Dask's client, each pinned by a test."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import distributed.client
import distributed.utils
from distributed import Client
from distributed.worker import thread_state


def live_clients() -> list[Client]:
    return list(Client._instances)


def make_default(client: Client) -> None:
    distributed.client._set_global_client(client)


def revive_offload_thread() -> None:
    """Replace the thread that decodes large messages, which does not survive a fork."""
    distributed.utils._offload_executor = ThreadPoolExecutor(1, "Dask-Offload")


def occupies_task_thread() -> bool:
    """Tell whether this is a Dask task that has not seceded."""
    execution = getattr(thread_state, "execution_state", None)
    if execution is None or getattr(thread_state, "actor", False):
        return False
    task = execution["worker"].state.tasks.get(thread_state.key)
    return task is not None and task.state != "long-running"
