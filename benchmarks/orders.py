"""How fast the sampler's orders are, with no cluster: ``python -m benchmarks.orders``.

Indices are timed as a ``DataLoader`` gets them, one Python ``int`` at a time. Each figure is the
best of a few runs. The exit status is 1 if the stateless order misses a target.
"""

import sys
import time
import tracemalloc
from collections import deque
from functools import partial
from itertools import islice

import dask.array as da
import numpy as np

import dask_torch_data as dtd

INDICES = 3_000_000
REPEATS = 5

# For the stateless order on 10**10 rows.
MOST_MILLISECONDS = 10
MOST_MEGABYTES = 50
LEAST_MILLIONS_A_SECOND = 10


def seconds_to_draw(make, count):
    """The time to build a sampler and draw ``count`` indices from it."""
    start = time.perf_counter()
    deque(islice(make(), count), maxlen=0)
    return time.perf_counter() - start


def measure(make):
    """Return milliseconds to the first index, peak megabytes, and millions of indices a second."""
    first = min(seconds_to_draw(make, 1) for _ in range(REPEATS))
    whole = min(seconds_to_draw(make, INDICES) for _ in range(REPEATS))
    tracemalloc.start()
    seconds_to_draw(make, INDICES // 10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return first * 1e3, peak / 1e6, INDICES / whole / 1e6


def without_reading(sampler):
    """Keep a block sampler's order, and leave it no chunks to read ahead."""
    sampler.dataset = range(len(sampler.dataset))
    return sampler


def token_budgets():
    """Print what batches of 16,384 tokens cost to plan, for lengths with a median of 148."""
    print("\n| max_tokens | first batch, ms | len, ms | peak memory, MB | padding | budget used |")
    print("|---|---|---|---|---|---|")
    for rows in (10**6, 10**7):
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
        print(
            f"| {rows:,} rows | {first * 1e3:.0f} | {counting * 1e3:.0f} | "
            f"{peak / 1e6:.0f} | {1 - lengths.sum() / padded:.1%} | {padded / steps / 16384:.1%} |"
        )


def main():
    sampler = dtd.DaskDistributedSampler
    store = dtd.DaskDataset(da.zeros((10**8, 64), chunks=(10_000, 64), dtype="f4"), persist=False)
    weights = np.random.default_rng(0).random(10**6)

    def block(ranks):
        return without_reading(sampler(store, ranks, 0, shuffle="block"))

    cases = {
        "stateless, 10^10 rows": partial(sampler, range(10**10), shuffle="stateless"),
        "block, 10^8 rows in 10,000 chunks": partial(block, 1),
        "block, the same on one of 8 ranks": partial(block, 8),
        "weighted, 10^6 rows": partial(sampler, range(10**6), weights=weights, epoch_size=INDICES),
    }
    print("| order | first index, ms | peak memory, MB | million indices a second |")
    print("|---|---|---|---|")
    results = []
    for name, make in cases.items():
        results.append(measure(make))
        print(f"| {name} | " + " | ".join(f"{figure:.1f}" for figure in results[-1]) + " |")
    token_budgets()

    first, memory, rate = results[0]
    met = first < MOST_MILLISECONDS and memory < MOST_MEGABYTES and rate >= LEAST_MILLIONS_A_SECOND
    print(
        f"\nStateless targets (under {MOST_MILLISECONDS} ms, under {MOST_MEGABYTES} MB, "
        f"{LEAST_MILLIONS_A_SECOND} million a second): {'met' if met else 'MISSED'}"
    )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
