"""The scheduler's CPU time for each further reader of an open name.

python -m benchmarks.readers --chunks 10000 --readers 256

The readers are light: they share this process, open the name and read two rows. Each has a client
and a connection of its own, as a rank has, and keeps its hold until all have opened.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import dask.array as da
import psutil
from distributed import Client

import dask_torch_data as dtd
from benchmarks.cluster import Cluster, running
from benchmarks.workloads import WORKLOADS, WrongRows
from dask_torch_data._cluster import endpoint, versions
from dask_torch_data._compat import publishing

TARGET_MS = 10


def read(address: str, names: list[str], rows: int) -> Any:
    """Open the names as a new process would, and return only what holds them."""
    for remembered in endpoint._known, publishing._have_handlers, versions._of_schedulers:
        remembered.clear()
    with Client(address, set_as_default=False) as client:
        dataset = dtd.DaskDataset(*names, client=client)
    if any(column.tolist() != [0, rows - 1] for column in dataset[[0, -1]]):
        raise WrongRows("A reader got other rows than were published.")
    backend = dataset._reader.rows.sources[0].backend
    owner, backend._owner = backend._owner, endpoint.Owner(backend.endpoint)
    return owner


def measure(address: str, chunks: int, readers: int, sources: int = 1) -> dict[str, float]:
    """Return milliseconds of the scheduler's CPU time, less what it uses meanwhile when idle."""
    names = [f"x{number}" for number in range(sources)]
    kinds = zip(names, ("int64", "int32"), strict=False)
    with Client(address) as client:
        dtd.publish({one: da.arange(chunks, chunks=1, dtype=kind) for one, kind in kinds})
        scheduler = psutil.Process(client.run_on_scheduler(os.getpid))

    def spent(work: Any) -> tuple[float, float]:
        before, began = sum(scheduler.cpu_times()[:2]), time.monotonic()
        work()
        time.sleep(1)  # for the scheduler to finish
        return 1000 * (sum(scheduler.cpu_times()[:2]) - before), time.monotonic() - began

    def idle() -> float:
        used, seconds = spent(lambda: time.sleep(5))
        return used / seconds

    def opened(count: int) -> None:
        owners.extend(read(address, names, chunks) for _ in range(count))

    owners: list[Any] = []
    time.sleep(5)  # until the scheduler has finished with publishing
    rates = [idle()]
    first, further = spent(lambda: opened(1)), spent(lambda: opened(readers))
    closing = spent(lambda: [owner.close() for owner in owners[1:]])
    rate = statistics.mean([*rates, idle()])
    owners[0].close()
    return {
        "first reader": first[0] - rate * first[1],
        "each further reader": (further[0] - rate * further[1]) / readers,
        "closing each": (closing[0] - rate * closing[1]) / readers,
        "idle, subtracted from each": rate * further[1] / readers,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunks", type=int, default=10_000, help="of each name")
    parser.add_argument("--readers", type=int, default=256)
    parser.add_argument("--names", type=int, choices=(1, 2), default=1)
    options = parser.parse_args()
    # These timers would take more than the readers do, and blur the difference.
    os.environ["DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL"] = "1s"
    os.environ["DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL"] = "5s"
    os.environ["DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED"] = "False"
    with (
        tempfile.TemporaryDirectory() as scratch,
        running(Cluster(), WORKLOADS["tabular"].scaled(0.001), Path(scratch)) as address,
    ):
        figures = measure(address, options.chunks, options.readers, options.names)
    for title, milliseconds in figures.items():
        print(f"{title}: {milliseconds:.1f} ms")
    is_met = figures["each further reader"] + figures["closing each"] < TARGET_MS
    print(f"under {TARGET_MS} ms to open and close: {'met' if is_met else 'missed'}")


if __name__ == "__main__":
    main()
