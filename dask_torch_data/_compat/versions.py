"""What a scheduler's own state says about versions. No worker is asked, since it may be frozen.

This is apart from `_shipped.compat.scheduler` because it must load under any version of Dask.
"""

from __future__ import annotations

import re
from typing import Any

from distributed.protocol.compression import decompress

_CODE_OBJECT = re.compile(rb"_builtin_type.{,24}CodeType", re.DOTALL)  # as cloudpickle writes one


def distinct_versions(dask_scheduler: Any) -> dict[str, dict[str, str | None]]:
    """Return the packages of one worker of each kind, by its address."""
    kinds = {
        repr(worker.versions["packages"]): (address, worker.versions["packages"])
        for address, worker in dask_scheduler.workers.items()
    }
    return dict(kinds.values())


def holds_bytecode(name: str, dask_scheduler: Any) -> bool:
    """Tell whether what is published as ``name`` holds bytecode, without unpickling it."""
    if (entry := dask_scheduler.extensions["publish"].datasets.get(name)) is None:
        return False
    header, frames = entry["data"].header, entry["data"].frames
    if "compression" in header:
        frames = decompress(header, frames)
    return any(_CODE_OBJECT.search(frame) for frame in frames)
