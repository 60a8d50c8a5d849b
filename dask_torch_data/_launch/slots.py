"""Asks the Dask workers what they have, and waits until the ranks can be placed on them."""

from __future__ import annotations

import time

from distributed import Client
from distributed.comm import get_address_host

from dask_torch_data import _config
from dask_torch_data._cluster import no_workers
from dask_torch_data._compat.client import time_limit
from dask_torch_data._errors import LaunchError
from dask_torch_data._launch.failure import cluster_lost
from dask_torch_data._launch.placement import GPU, Slot, TooFewGPUs, Worker, place
from dask_torch_data._launch.worker_info import describe
from dask_torch_data._shipping import ByValue

POLL_SECONDS = 0.25
REPLACEMENT_SECONDS = 10  # how long a restart waits for a lost worker that it can do without


def find_slots(
    client: Client, world_size: int | None, backend: str | None, before: list[Slot], deadline: float
) -> list[Slot]:
    """Place the ranks once there are workers. ``before`` is where the last attempt had them."""
    timeout = _config.seconds("timeout")
    start = time.monotonic()
    while time.monotonic() < deadline:
        workers = _describe_workers(client, timeout, deadline)
        waited = time.monotonic() - start
        complete = len(workers) >= len({slot.worker for slot in before})
        if workers and (complete or waited > min(timeout, REPLACEMENT_SECONDS)):
            try:
                return place(workers, world_size, backend)
            except TooFewGPUs as error:
                if not before or waited > timeout:
                    raise LaunchError(str(error)) from None
        elif waited > timeout:
            raise LaunchError(
                f"Ranks run beside Dask workers, but the cluster had none for {timeout:g} s. "
                "Start workers, or scale the cluster up."
            )
        elif not workers:
            no_workers.report(client.scheduler.address)
        time.sleep(POLL_SECONDS)
    raise TimeoutError


def _describe_workers(client: Client, timeout: float, deadline: float) -> list[Worker]:
    seconds = max(0.01, min(timeout, deadline - time.monotonic()))
    try:
        replies = client.run(ByValue(describe), on_error="return", **time_limit(seconds))
    except Exception as error:
        if client.status != "running":
            raise cluster_lost() from error
        if isinstance(error, TimeoutError) and seconds == timeout:
            raise LaunchError(
                f"Every Dask worker must answer before ranks start, but some did not in "
                f"{timeout:g} s. Restart the frozen workers, or raise torch-data.timeout."
            ) from None
        raise
    workers = []
    for address, reply in replies.items():
        if isinstance(reply, dict):
            reply["gpus"] = tuple(map(GPU._make, reply["gpus"]))
            workers.append(Worker(address=address, host=get_address_host(address), **reply))
        elif not isinstance(reply, OSError | None):  # it has just died, or is about to leave
            raise LaunchError(f"The Dask worker {address} cannot run ranks: {reply!r}") from reply
    return workers
