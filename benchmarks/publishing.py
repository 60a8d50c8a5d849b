"""``publish`` beside Dask's own ``persist``. As a program, this gives the scheduler's CPU time.

python -m benchmarks.publishing
"""

import dataclasses
import gc
import tempfile
import time
import uuid
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
from distributed import Client, futures_of, wait

import dask_torch_data as dtd
from benchmarks.cluster import Cluster, running
from benchmarks.tables import Findings, judged, program
from benchmarks.timing import Figures, Setting
from benchmarks.workloads import WORKLOADS, Checker

CHUNKS, MOST_RATIO = (10_000, 100_000), 1.3


def persist(data: da.Array, client: Client) -> da.Array:
    wait(persisted := client.persist(data))
    return persisted


def publish(data: da.Array, client: Client) -> da.Array:
    return dtd.publish("x", data, client=client)


def speed(setting: Setting, ours: bool) -> Figures:
    """Time computing a workload and keeping it on the cluster, once in each turn."""
    work, rates = setting.work, []
    with Client(setting.address) as client:
        for turn in range(1 + setting.repeats):
            if turn:
                setting.wait_for_turn()
            data = dataclasses.replace(work, title=uuid.uuid4().hex).lazy()  # under new keys
            start = time.perf_counter()
            kept = (publish if ours else persist)(data, client)
            rates.append(work.rows / (time.perf_counter() - start))
            with dtd.DaskDataset(kept, client=client) as dataset:
                ids = np.arange(0, work.rows, 50)
                Checker(work).check(*dataset[ids], ids)
            keys = {future.key for future in futures_of(kept)}
            client.unpublish_dataset("x")
            del kept, dataset
            gc.collect()
            while any(client.run(_has_any, keys).values()):  # freeing is no part of the next turn
                time.sleep(0.05)
    return {"rows": work.rows, "rows_per_second": rates[1:]}  # the first imports pandas


def _has_any(keys: set[Any], dask_worker: Any) -> bool:
    return not keys.isdisjoint(dask_worker.data)


def scheduler_seconds(contender, chunks: int) -> float:
    """Measure on a new cluster, since a scheduler slows down as its logs fill."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        running(Cluster(), WORKLOADS["tabular"].scaled(0.001), Path(scratch)) as address,
        Client(address) as client,
    ):
        before = client.run_on_scheduler(lambda: time.process_time())
        result = contender(da.arange(10 * chunks, chunks=10), client)
        seconds = client.run_on_scheduler(lambda: time.process_time()) - before
        assert result.blocks[-1].compute().tolist() == list(range(10 * chunks - 10, 10 * chunks))
    return seconds


def run(scale: float) -> Findings:
    rows, targets = [], []
    for chunks in (round(count * scale) for count in CHUNKS):
        # At the same time, so that a change in the machine's speed meets both.
        with ProcessPoolExecutor(2) as pool:
            theirs, ours = pool.map(scheduler_seconds, (persist, publish), (chunks, chunks))
        rows.append({"chunks": chunks, "Dask's `persist`, s": theirs, "`publish`, s": ours})
        measure = f"{chunks:,} chunks: the scheduler's time to publish ÷ to persist"
        targets.append(judged(measure, ours / theirs, "at most", MOST_RATIO))
    return Findings(tables=[rows], targets=targets)


if __name__ == "__main__":
    program(run, __doc__)
