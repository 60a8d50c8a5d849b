"""The scheduler's CPU time for each further reader of an open name.

python -m benchmarks.readers

A few whole readers open a dataset and check its rows. The light ones send the scheduler the same
messages, but build no dataset from the answers. Each has a client and connections of its own, as a
rank has, and keeps its hold until all have opened.
"""

import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import dask.array as da
from distributed import Client

import dask_torch_data as dtd
from benchmarks import remote
from benchmarks.cluster import Cluster, running
from benchmarks.tables import Findings, judged, program
from benchmarks.workloads import WORKLOADS, WrongRows
from dask_torch_data._cluster import endpoint, session
from dask_torch_data._cluster.client import _of_schedulers, look_up_all, require_cluster
from dask_torch_data._compat import client

TARGET_MS = 10
CHUNKS, WHOLE_READERS, LIGHT_READERS = 10_000, 8, 256


class Readers:
    def __init__(self, address: str, published: list[str], rows: int) -> None:
        self.address, self.published, self.rows = address, published, rows
        self.open: list[Any] = []
        self._calls: list[tuple[str, dict[str, Any]]] = []

    def client(self) -> Client:
        """Connect as a new process would."""
        for remembered in endpoint._known, client._have_handlers, _of_schedulers:
            remembered.clear()
        return Client(self.address, set_as_default=False)

    def whole(self) -> None:
        real = session.SchedulerSession._call
        spy = mock.patch.object(session.SchedulerSession, "_call", autospec=True, side_effect=real)
        with spy as calls, self.client() as client:
            self.open.append(dataset := dtd.DaskDataset(*self.published, client=client))
            if any(column.tolist() != [0, self.rows - 1] for column in dataset[[0, -1]]):
                raise WrongRows("A reader got other rows than were published.")
        self._calls = [one.args[1:] for one in calls.call_args_list]

    def light(self) -> None:
        with self.client() as client:
            look_up_all(client, self.published)
            require_cluster(client)
            self.open.append(own := session.SchedulerSession(self.address, {}))
            for method, arguments in self._calls:
                ids = {"session": own.id, "owner": f"{own.id}-{arguments.get('owner')}"}
                own.call(method, **{name: ids.get(name, one) for name, one in arguments.items()})

    def close_all_but_one(self) -> None:
        while len(self.open) > 1:
            self.open.pop().close()


def measure(address: str, chunks: int, count: int) -> dict[str, float]:
    """Return the scheduler's milliseconds for each reader, less what it takes when it is idle."""
    readers = Readers(address, ["x"], chunks)
    session.FIRST_REPORT = 3600  # reports belong to reading, not to opening
    with Client(address) as client:
        dtd.publish("x", da.arange(chunks, chunks=1, dtype="int64"))

        def spent(work: Callable[[], Any], times: int = 1, idle: float = 0) -> float:
            before, began = client.run_on_scheduler(time.process_time), time.monotonic()
            for _ in range(times):
                work()
            time.sleep(0.5)  # for the scheduler to finish
            used = client.run_on_scheduler(time.process_time) - before
            return 1000 * (used - idle * (time.monotonic() - began)) / times

        def messages(work: Callable[[], Any]) -> Counter[str]:
            before = Counter(client.run_on_scheduler(remote.messages_and_tasks)[0])
            work()
            sent = Counter(client.run_on_scheduler(remote.messages_and_tasks)[0]) - before
            return Counter({op: n for op, n in sent.items() if op != "identity"})  # also periodic

        time.sleep(5)  # until the scheduler has finished with publishing
        idle = spent(lambda: time.sleep(9.5)) / 10_000
        figures = {"the first reader": spent(readers.whole, 1, idle)}
        figures["each whole reader"] = spent(readers.whole, WHOLE_READERS, idle)
        readers.close_all_but_one()
        figures["a Client alone"] = spent(lambda: readers.client().close(), count, idle)
        figures["each light reader"] = spent(readers.light, count, idle)
        figures["closing each"] = spent(readers.close_all_but_one, 1, idle) / count
        client.run_on_scheduler(remote.start_counting)
        if (whole := messages(readers.whole)) != (light := messages(readers.light)):
            raise RuntimeError(f"A whole reader sends {whole}, but a light one {light}.")
        for one in readers.open:
            one.close()
    return figures


def run(scale: float) -> Findings:
    # These timers would take more than the readers do, and blur the difference.
    os.environ["DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL"] = "1s"
    os.environ["DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL"] = "5s"
    os.environ["DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED"] = "False"
    with (
        tempfile.TemporaryDirectory() as scratch,
        running(Cluster(), WORKLOADS["tabular"].scaled(0.001), Path(scratch)) as address,
    ):
        figures = measure(address, round(CHUNKS * scale), max(round(LIGHT_READERS * scale), 2))
    each = figures["each light reader"] + figures["closing each"]
    return Findings(
        tables=[[{"what": what, "the scheduler's CPU, ms": figures[what]} for what in figures]],
        targets=[judged("the scheduler's ms for a further reader", each, "under", TARGET_MS)],
    )


if __name__ == "__main__":
    program(run, __doc__)
