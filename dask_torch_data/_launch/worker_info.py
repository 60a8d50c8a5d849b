"""Finds what a Dask worker offers to ranks. This runs on the worker."""

from __future__ import annotations

import asyncio
import importlib.util
import os
import socket
import subprocess
import sys
from typing import Any

from distributed.versions import get_versions

GPU_DRIVERS = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA, WSL, ROCm
PRINT_UUIDS = """
import torch
gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
print("UUIDs:", *(gpu.uuid for gpu in gpus))
"""


async def describe(dask_worker: Any) -> dict[str, Any] | None:
    """Describe the worker that this runs on, without importing torch into it."""
    if dask_worker.status.name not in ("running", "paused"):
        return None
    importlib.invalidate_caches()
    has_torch = importlib.util.find_spec("torch") is not None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    may_have_gpus = has_torch and visible != "" and any(map(os.path.exists, GPU_DRIVERS))
    uuids = await asyncio.to_thread(_find_uuids) if may_have_gpus else []
    return {
        "id": dask_worker.id,
        "threads": dask_worker.state.nthreads,
        "python": sys.executable,
        "has_torch": has_torch,
        "gpus": identify_gpus(uuids, visible),
        "versions": get_versions()["packages"],
    }


def identify_gpus(uuids: list[str], visible: str | None) -> list[tuple[str, str]]:
    """Return each GPU's name in ``CUDA_VISIBLE_DEVICES``, and an id that no other GPU has."""
    names = visible.split(",") if visible else map(str, range(len(uuids)))
    gpus = []
    for name, uuid in zip(map(str.strip, names), uuids, strict=False):
        # Some AMD cards have no UUID, and a MIG instance may report that of its whole GPU.
        is_own = uuid.strip("0-") and uuids.count(uuid) == 1 and not name.startswith("MIG-")
        gpus.append((name, uuid if is_own else f"{socket.gethostname()}/{name}"))
    return gpus


def _find_uuids() -> list[str]:
    probe = subprocess.run([sys.executable, "-c", PRINT_UUIDS], capture_output=True, text=True)
    if probe.returncode:
        raise RuntimeError(f"torch cannot count the GPUs: {probe.stderr}")
    return probe.stdout.rpartition("UUIDs:")[2].partition("\n")[0].split()
