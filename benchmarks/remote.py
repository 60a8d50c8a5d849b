"""What runs on the scheduler and the workers. It is kept apart so that they import no torch."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

# Dask's own, which follow the clock, and the message that reads the counts.
_UNCOUNTED = {"heartbeat_worker", "heartbeat-client", "keep-alive", "run_function"}
_messages: Counter[str] = Counter()


class _CountingHandlers(dict):
    def __getitem__(self, op: str) -> Any:
        if op not in _UNCOUNTED:
            _messages[op] += 1
        return super().__getitem__(op)


def start_counting(dask_scheduler: Any) -> None:
    dask_scheduler.handlers = _CountingHandlers(dask_scheduler.handlers)
    dask_scheduler.stream_handlers = _CountingHandlers(dask_scheduler.stream_handlers)


def messages_and_tasks(dask_scheduler: Any) -> tuple[dict[str, int], int]:
    return dict(_messages), dask_scheduler.n_tasks


def spilled_bytes(dask_worker: Any) -> float:
    return dask_worker.data.cumulative_metrics.get(("disk-write", "bytes"), 0)


def peak_memory() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def reset_peak_memory() -> int:
    Path("/proc/self/clear_refs").write_text("5")
    return peak_memory()


def import_zarr() -> None:
    import dask.array  # noqa: F401
    import zarr  # noqa: F401


def as_arrays(frame: Any) -> tuple[np.ndarray, np.ndarray]:
    return np.stack(frame["data"].to_numpy()), frame["labels"].to_numpy()
