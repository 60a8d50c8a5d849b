"""Reports the versions that the workers gave when they joined, so no worker has to answer."""

from __future__ import annotations

from typing import Any


def distinct_versions(dask_scheduler: Any) -> dict[str, dict[str, str | None]]:
    """Return the packages of one worker of each kind, by its address."""
    kinds = {
        repr(worker.versions["packages"]): (address, worker.versions["packages"])
        for address, worker in dask_scheduler.workers.items()
    }
    return dict(kinds.values())
