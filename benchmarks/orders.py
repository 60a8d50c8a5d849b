"""How fast the sampler's orders are, with no cluster: ``python -m benchmarks.orders``.

Indices are timed as a ``DataLoader`` gets them, one Python ``int`` at a time. Each figure is the
best of a few runs.
"""

import time
import tracemalloc
from collections import deque
from functools import partial
from itertools import islice

import dask.array as da
import numpy as np

import dask_torch_data as dtd
from benchmarks.tables import Findings, judged, program

INDICES = 3_000_000
REPEATS = 5

FIRST, MEMORY, RATE = "to the first, ms", "peak memory, MB", "million indices/s"


def seconds_to_draw(make, count):
    """The time to build a sampler and draw ``count`` indices from it."""
    start = time.perf_counter()
    deque(islice(make(), count), maxlen=0)
    return time.perf_counter() - start


def measure(make, indices):
    first = min(seconds_to_draw(make, 1) for _ in range(REPEATS))
    whole = min(seconds_to_draw(make, indices) for _ in range(REPEATS))
    tracemalloc.start()
    seconds_to_draw(make, indices // 10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {FIRST: first * 1e3, MEMORY: peak / 1e6, RATE: indices / whole / 1e6}


def without_reading(sampler):
    """Keep a block sampler's order, and leave it no chunks to read ahead."""
    sampler.dataset = range(len(sampler.dataset))
    return sampler


def token_budget(rows):
    """Return what batches of 16,384 tokens cost to plan, for lengths with a median of 148."""
    lengths = np.random.default_rng(0).lognormal(5, 1, rows).clip(1, 8192).astype(np.int32)
    options = {"shuffle": True, "max_tokens": 16384, "lengths": lengths}
    make = partial(dtd.DaskDataLoader, dtd.DaskDataset(lengths), **options)
    first = min(seconds_to_draw(make, 1) for _ in range(3))
    loader, start = make(), time.perf_counter()
    steps = len(loader)
    counting = time.perf_counter() - start
    padded = sum(len(batch) * int(batch.numpy().max()) for (batch,) in loader)
    tracemalloc.start()
    seconds_to_draw(make, steps // 4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {
        "`max_tokens` on": f"{rows:,} rows",
        FIRST: first * 1e3,
        "`len`, ms": counting * 1e3,
        MEMORY: peak / 1e6,
        "padding, %": 100 * (1 - lengths.sum() / padded),
        "budget used, %": 100 * padded / steps / 16384,
    }


def run(scale):
    sampler, indices = dtd.DaskDistributedSampler, round(INDICES * scale)
    store = dtd.DaskDataset(da.zeros((10**8, 64), chunks=(10_000, 64), dtype="f4"), persist=False)
    weights = np.random.default_rng(0).random(10**6)

    def block(ranks):
        return without_reading(sampler(store, ranks, 0, shuffle="block"))

    cases = {
        "stateless, 10¹⁰ rows": partial(sampler, range(10**10), shuffle="stateless"),
        "block, 10⁸ rows in 10,000 chunks": partial(block, 1),
        "block, the same on one of 8 ranks": partial(block, 8),
        "weighted, 10⁶ rows": partial(sampler, range(10**6), weights=weights, epoch_size=indices),
    }
    orders = [{"order": name, **measure(make, indices)} for name, make in cases.items()]
    budgets = [token_budget(round(rows * scale)) for rows in (10**6, 10**7)]
    return Findings(
        tables=[orders, budgets],
        targets=[
            judged("stateless order: first index, ms", orders[0][FIRST], "under", 10),
            judged(f"stateless order: {MEMORY}", orders[0][MEMORY], "under", 50),
            judged(f"stateless order: {RATE}", orders[0][RATE], "at least", 10),
            judged("max_tokens: first batch, ms", budgets[-1][FIRST], "under", 1000),
        ],
    )


if __name__ == "__main__":
    program(run, __doc__)
