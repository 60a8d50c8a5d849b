"""What the ranks of a job share: a key-value store, a time-out, and device meshes."""

from __future__ import annotations

import datetime
import functools
import os
from typing import Any

import torch.distributed as dist

_CONNECT_TIMEOUT = datetime.timedelta(seconds=5)


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def has_store() -> bool:
    return has_group() or _has_an_agent()


def job_store() -> Any:
    """Return the store of torchrun's agent, which outlives process groups, or else the group's."""
    if _has_an_agent():
        return _agents_store(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), os.getpid())
    return dist.distributed_c10d._get_default_store()


def job_timeout() -> float:
    """Return how many seconds the ranks wait for each other."""
    if not has_group():
        return dist.default_pg_timeout.total_seconds()
    group: Any = dist.group.WORLD
    return group._get_backend(group._device_types[0]).options._timeout.total_seconds()


def mesh_dimensions() -> dict[str, int]:
    """Return the name and size of each dimension of the device meshes that have been made."""
    groups = list(dist.distributed_c10d._world.pg_map) if has_group() else []
    return {
        group.group_desc.removeprefix("mesh_"): group.size()
        for group in groups
        if group.group_desc.startswith("mesh_")
    }


def _has_an_agent() -> bool:
    """Tell whether torchrun started this process, and the process group is of all that it did."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return False
    return not has_group() or os.environ.get("WORLD_SIZE") == str(dist.get_world_size())


@functools.cache
def _agents_store(host: str, port: int, pid: int) -> Any:
    return dist.TCPStore(host, port, timeout=_CONNECT_TIMEOUT)
