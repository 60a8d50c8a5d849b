"""What a step on a sharded table costs in time and in the trainer's memory.

    python -m benchmarks.embedding

A step pulls and pushes uniformly random ids, with SGD. A bare round trip is one request to each
worker at once, over Dask's own connections, to a handler that does nothing: it carries the step's
ids twice and its gradients out, and its rows back. Steps and round trips take turns, and the
times are medians. Each table has a fresh trainer, whose peak memory is read after the steps on
10,000 ids.

The targets: the trainer's memory does not grow with the table, a step's cost follows the ids and
not the table, and a step on 10,000 ids costs at most 5 bare round trips.
"""

import asyncio
import contextlib
import logging
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from distributed import Client, Scheduler, Worker
from distributed.protocol import to_serialize

from benchmarks.tables import Findings, judged, program
from dask_torch_data.embedding import ShardedTable

TABLES = [(500_000, 1), (54_686_454, 1), (50_000, 64), (5_000_000, 64)]
ID_COUNTS = [100, 1_000, 10_000, 100_000]
TARGET_IDS, TARGET_ROUND_TRIPS = 10_000, 5
IN_ROUND_TRIPS = f"{TARGET_IDS:,} ids, in bare round trips"
WORKERS, REPEATS = 2, 50
SPAWN = multiprocessing.get_context("spawn")


def serve(addresses, scheduler=None):
    """Be the scheduler, or one of its workers."""

    def bare(ids, again, gradients):
        return {"rows": to_serialize(gradients)}

    async def live():
        options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        node = (
            Worker(scheduler, nthreads=1, memory_limit=0, **options)
            if scheduler
            else Scheduler(port=0, **options)
        )
        node.handlers["bare"] = bare
        async with node:
            addresses.put(node.address)
            await node.finished()

    logging.disable(logging.WARNING)
    asyncio.run(live())


@contextlib.contextmanager
def cluster():
    """Yield the address of a scheduler that has workers, each in a process of its own."""
    addresses = SPAWN.Queue()
    with contextlib.ExitStack() as stack:

        def start(*args):
            process = SPAWN.Process(target=serve, args=(addresses, *args), daemon=True)
            process.start()
            stack.callback(process.kill)
            return addresses.get(timeout=60)

        scheduler = start()
        for _ in range(WORKERS):
            start(scheduler)
        yield scheduler


def step(table, ids, gradients):
    table.pull(ids)
    table.push(ids, gradients)


async def round_trip(client, workers, ids, gradients):
    shares = zip(workers, np.split(ids, WORKERS), np.split(gradients, WORKERS), strict=True)
    await asyncio.gather(
        *(
            client.rpc(worker).bare(
                ids=to_serialize(some), again=to_serialize(some), gradients=to_serialize(values)
            )
            for worker, some, values in shares
        )
    )


def milliseconds(function, *args):
    start = time.perf_counter()
    function(*args)
    return 1e3 * (time.perf_counter() - start)


def peak_memory():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def measure(scheduler, rows, dim):
    """Be a fresh trainer, and return one line of the report."""
    generator, steps, trips = np.random.default_rng(0), {}, {}
    with Client(scheduler) as client:
        workers, loop = list(client.nthreads()), client.loop.asyncio_loop

        def bare(*arrays):
            asyncio.run_coroutine_threadsafe(round_trip(client, workers, *arrays), loop).result()

        table = ShardedTable.create("benchmark", rows, dim)
        for count in ID_COUNTS:
            gradients = generator.standard_normal((count, dim), np.float32)
            times = []
            for _ in range(REPEATS if count <= TARGET_IDS else REPEATS // 10):
                ids = generator.integers(rows, size=count)
                times.append(
                    (milliseconds(step, table, ids, gradients), milliseconds(bare, ids, gradients))
                )
            steps[count], trips[count] = map(statistics.median, zip(*times, strict=True))
            if count == TARGET_IDS:
                memory = peak_memory()
        table.drop()
    return {
        "table": f"{rows:,} x {dim}",
        "its size, MB": 4 * rows * dim / 1e6,
        "trainer's peak, MB": memory / 1e6,
        **{f"{count:,} ids, ms": steps[count] for count in ID_COUNTS},
        IN_ROUND_TRIPS: steps[TARGET_IDS] / trips[TARGET_IDS],
    }


def run(scale):
    with cluster() as scheduler, ProcessPoolExecutor(1, SPAWN, max_tasks_per_child=1) as trainers:
        found = [
            trainers.submit(measure, scheduler, round(rows * scale), dim).result()
            for rows, dim in TABLES
        ]
    targets = [
        judged(
            f"{row['table']}: {IN_ROUND_TRIPS}", row[IN_ROUND_TRIPS], "at most", TARGET_ROUND_TRIPS
        )
        for row in found
    ]
    return Findings(tables=[found], targets=targets)


if __name__ == "__main__":
    program(run, __doc__)
