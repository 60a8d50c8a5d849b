"""Runs a function or a script as a group of torch ranks on the hosts of a Dask cluster.

The caller packs the `job`, finds `slots` for its ranks on the workers, and runs each attempt as a
`group` of processes. Each process is started by a Dask task, under a supervisor process::

    caller ── task.run_process, on a Dask worker ── supervisor ── rank ── loader workers
           └─ task.run_process, beside rank 0 ───── supervisor ── rendezvous store
"""

from __future__ import annotations

import itertools
import math
import numbers
import os
import pickle
import sys
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from distributed import Client

from dask_torch_data._arguments import whole_number
from dask_torch_data._cluster.client import mismatch, require_client, scheduler_versions, seceded
from dask_torch_data._errors import LaunchError
from dask_torch_data._launch import job
from dask_torch_data._launch.group import Group
from dask_torch_data._launch.placement import Failure, Slot, find_slots

__all__ = ["launch"]


def launch(
    target: Callable[..., Any] | str | os.PathLike[str],
    *,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    world_size: int | None = None,
    client: Any = None,
    backend: str | None = None,
    max_restarts: int = 0,
    timeout: float | None = None,
) -> list[Any]:
    """Run a function or a script on the cluster, once per rank, and return the ranks' results.

    Each rank is its own process on a Dask worker's host, with torchrun's environment variables and
    the scheduler's address. Its output is shown here as it comes. However this call ends, and also
    if the calling process dies, no process is left behind.

    Parameters
    ----------
    target : callable or path
        A function, which is called with the process group initialised, or a script on this
        machine, which initialises its own. Local modules that it imports are sent along.
    args, kwargs
        The function's arguments, or in ``args`` the script's command line.
    world_size : int, optional
        The number of ranks. By default, one for each Dask worker, and with NCCL no more than
        there are GPUs.
    client : Client, cluster, address or scheduler file, optional
        By default the current client, then Dask's configuration.
    backend : str, optional
        By default ``"nccl"`` if workers have GPUs, else ``"gloo"``. NCCL takes a GPU per rank.
    max_restarts : int
        How often to start all ranks again after a failure or the loss of a worker.
    timeout : float, optional
        Seconds for the whole call, restarts included.

    Returns
    -------
    list
        What each rank returned, in rank order. A script's ranks give ``None``.

    Raises
    ------
    LaunchError
        If a rank failed, with its ``rank`` and ``traceback``, or if the time ran out.
    DataUnavailableError
        If the cluster cannot be reached, or goes away.
    """
    _check_options(world_size, backend, max_restarts, timeout)
    deadline = time.monotonic() + (timeout or math.inf)
    packed = job.pack(target, args, kwargs)
    client = require_client(client, "launch")
    if client.scheduler.address.startswith("inproc://"):
        raise ValueError(
            "Ranks are processes and must be able to reach the cluster, but this one exists only "
            f"inside this process ({client.scheduler.address}). Start it with processes=True."
        )
    run_id = uuid.uuid4().hex
    slots: list[Slot] = []
    try:
        with seceded():
            for restarts in itertools.count():
                slots = find_slots(client, world_size, backend, slots, deadline)
                _check_environments(client, slots, (target, args, kwargs))
                world_size, backend = len(slots), slots[0].backend
                environment = {
                    "TORCHELASTIC_RUN_ID": run_id,
                    "TORCHELASTIC_RESTART_COUNT": str(restarts),
                    "TORCHELASTIC_MAX_RESTARTS": str(max_restarts),
                }
                try:
                    with Group(client, slots, environment) as group:
                        results = group.run(packed, deadline)
                    break
                except Failure as failure:
                    if failure.final or restarts == max_restarts:
                        raise failure.error(restarts) from None
                    notice = f"[launch] Restart {restarts + 1} of {max_restarts}: {failure.error()}"
                    print(notice, file=sys.stderr, flush=True)
    except TimeoutError:
        raise LaunchError(
            f"The launch did not finish within timeout={timeout} s, so its ranks were stopped. "
            "Raise timeout, or check that all ranks make the same collective calls."
        ) from None
    return [_load(rank, result) for rank, result in enumerate(results)]


def _check_options(
    world_size: object, backend: object, max_restarts: object, timeout: object
) -> None:
    if world_size is not None:
        whole_number("world_size", world_size, 1)
    whole_number("max_restarts", max_restarts, 0)
    if backend is not None and not (isinstance(backend, str) and backend):
        raise TypeError(f"backend must be a name, but it is {backend!r}. Pass 'gloo' or 'nccl'.")
    if timeout is not None:
        rule = f"timeout must be a positive number of seconds, but it is {timeout!r}."
        if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
            raise TypeError(f"{rule} Leave it out for no limit.")
        if not float(timeout) > 0:
            raise ValueError(f"{rule} Leave it out for no limit.")


def _check_environments(client: Client, slots: list[Slot], call: object) -> None:
    if message := mismatch("The scheduler", scheduler_versions(client)):
        raise LaunchError(message)
    for worker in dict.fromkeys(slot.worker for slot in slots):
        who = f"The Dask worker at {worker.address}"
        if message := mismatch(who, worker.versions, call, python=True):
            raise LaunchError(message)
        if not worker.has_torch:
            raise LaunchError(
                f"Every Dask worker that runs a rank needs torch, but torch is not installed on "
                f"{worker.address}. Install it for {worker.python} on {worker.host}."
            )


def _load(rank: int, result: bytes) -> object:
    try:
        return pickle.loads(result)
    except Exception as error:
        raise LaunchError(
            f"Rank {rank} finished, but its result cannot be unpickled here ({error!r}). "
            "Return plain data, with tensors on the CPU.",
            rank,
        ) from error
