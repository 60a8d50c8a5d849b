"""Finds what a Dask worker offers to ranks. This runs on the worker."""

from __future__ import annotations

import asyncio
import importlib.util
import os
import subprocess
import sys
from typing import Any

from distributed.versions import get_versions

GPU_DRIVERS = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA, WSL, ROCm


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
        "versions": get_versions()["packages"],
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
