"""The key-value store that the ranks of a job share."""

from __future__ import annotations

import datetime
import os
from typing import Any

import torch.distributed as dist


def has_store() -> bool:
    under_torchrun = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return dist.is_available() and (dist.is_initialized() or under_torchrun)


def job_store(timeout: float) -> Any:
    """Return the store of the process group, or else that of torchrun's agent."""
    if dist.is_initialized():
        return dist.distributed_c10d._get_default_store()
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return dist.TCPStore(host, port, timeout=datetime.timedelta(seconds=timeout))
