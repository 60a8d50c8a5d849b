"""Asks the Dask workers what they have, and waits until the ranks can be placed on them."""

from __future__ import annotations

import asyncio
import importlib.util
import os
import subprocess
import sys
import time
from typing import Any

from distributed import Client
from distributed.comm import get_address_host

from dask_torch_data import _config
from dask_torch_data._errors import LaunchError
from dask_torch_data._launch.failure import cluster_lost
from dask_torch_data._launch.internals import run_within
from dask_torch_data._launch.placement import Seat, TooFewGPUs, Worker, place
from dask_torch_data._shipping import ByValue

POLL_SECONDS = 0.25
REPLACEMENT_SECONDS = 10  # how long a restart waits for a lost worker that it can do without
GPU_DRIVERS = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA, WSL, ROCm


def find_seats(
    client: Client, world_size: int | None, backend: str | None, before: list[Seat], deadline: float
) -> list[Seat]:
    """Place the ranks once there are workers. ``before`` is where the last attempt had them."""
    patience = _config.seconds("timeout")
    start = time.monotonic()
    while time.monotonic() < deadline:
        workers = _survey(client, patience, deadline)
        waited = time.monotonic() - start
        complete = len(workers) >= len({seat.worker for seat in before})
        if workers and (complete or waited > min(patience, REPLACEMENT_SECONDS)):
            try:
                return place(workers, world_size, backend)
            except TooFewGPUs as error:
                if not before or waited > patience:
                    raise LaunchError(str(error)) from None
        elif waited > patience:
            raise LaunchError(
                f"Ranks run beside Dask workers, but the cluster had none for {patience:g} s. "
                "Start workers, or scale the cluster up."
            )
        time.sleep(POLL_SECONDS)
    raise TimeoutError


def _survey(client: Client, patience: float, deadline: float) -> list[Worker]:
    seconds = max(0.01, min(patience, deadline - time.monotonic()))
    try:
        replies = run_within(seconds, client.run, ByValue(describe), on_error="return")
    except Exception as error:
        if client.status != "running":
            raise cluster_lost() from error
        if isinstance(error, TimeoutError) and seconds == patience:
            raise LaunchError(
                f"Every Dask worker must answer before ranks start, but some did not in "
                f"{patience:g} s. Restart the frozen workers, or raise torch-data.timeout."
            ) from None
        raise
    workers = []
    for address, reply in replies.items():
        if isinstance(reply, dict):
            reply["gpus"] = tuple(reply["gpus"])
            workers.append(Worker(address=address, host=get_address_host(address), **reply))
        elif not isinstance(reply, OSError | None):  # it has just died, or is about to leave
            raise LaunchError(f"The Dask worker {address} cannot run ranks: {reply!r}") from reply
    return workers


async def describe(dask_worker: Any) -> dict[str, Any] | None:
    """Describe the worker that this runs on, without importing torch into it."""
    if dask_worker.status.name not in ("running", "paused"):
        return None
    importlib.invalidate_caches()
    has_torch = importlib.util.find_spec("torch") is not None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    may_have_gpus = has_torch and visible != "" and any(map(os.path.exists, GPU_DRIVERS))
    count = await asyncio.to_thread(_count_gpus) if may_have_gpus else 0
    return {
        "id": dask_worker.id,
        "threads": dask_worker.state.nthreads,
        "python": sys.executable,
        "has_torch": has_torch,
        "gpus": name_gpus(count, visible),
    }


def name_gpus(count: int, visible: str | None) -> tuple[str, ...]:
    """Name the ``count`` GPUs that torch sees when ``CUDA_VISIBLE_DEVICES`` is ``visible``."""
    names = visible.split(",") if visible else map(str, range(count))
    return tuple(name.strip() for name in names)[:count]


def _count_gpus() -> int:
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    probe = subprocess.run(command, capture_output=True, text=True)
    if probe.returncode:
        raise RuntimeError(f"torch cannot count the GPUs: {probe.stderr}")
    return int(probe.stdout.split()[-1])
