"""The speed and the memory of ``Writer(store=...)``: ``python -m benchmarks.saving [ROWS]``.

Random rows of 64 float32 are written to a local Zarr store in batches of 256, with no cluster, and
timed until the store is whole. Dask's ``to_zarr`` saves the same rows from memory, in the same
chunks and with the same codec, and the two take turns. Memory is measured in a new process for each
size and order, and each store is checked value by value. The exit status is 1 if a value is wrong
or a target is missed.
"""

import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import dask.array as da
import numpy as np
import zarr

import dask_torch_data as dtd
from benchmarks.remote import peak_memory, reset_peak_memory

COLUMNS, CHUNK, BATCH, ROUNDS = 64, 50_000, 256, 5
LEAST_SPEED, MOST_GROWTH = 0.5, 1.3
VALUES = np.random.default_rng(0).random((100_003, COLUMNS), "float32")


def values_of(index):
    return VALUES.take(index % len(VALUES), 0)


def write(store, rows, batches):
    like = dtd.DaskDataset(da.zeros(rows, chunks=CHUNK), persist=False)
    with like, dtd.Writer(like=like, store=store) as writer:
        for index, values in batches:
            writer.write(index, values)


def check(store, rows):
    saved = zarr.open_array(store)
    for start in range(0, rows, CHUNK):
        index = np.arange(start, min(start + CHUNK, rows))
        if not np.array_equal(saved[start : start + CHUNK], values_of(index)):
            raise ValueError(f"The chunk at row {start} has a wrong value.")


def speeds(rows):
    """Return the rows a second of the writer and of Dask, in each round."""
    index = np.arange(rows)
    values = values_of(index)
    batches = [(index[n : n + BATCH], values[n : n + BATCH]) for n in range(0, rows, BATCH)]
    array = da.from_array(values, chunks=(CHUNK, COLUMNS), name=False)

    def speed(save):
        with tempfile.TemporaryDirectory() as folder:
            began = time.perf_counter()
            save(f"{folder}/saved.zarr")
            seconds = time.perf_counter() - began
            check(f"{folder}/saved.zarr", rows)
        return rows / seconds

    contenders = (lambda store: write(store, rows, batches)), array.to_zarr
    return [[speed(save) for save in contenders] for _ in range(ROUNDS + 1)][1:]


def memory(rows, is_shuffled):
    """Return the rows a second, making them included, and the most memory added in bytes."""
    order = np.random.default_rng(0).permutation(rows) if is_shuffled else np.arange(rows)
    batches = (order[start : start + BATCH] for start in range(0, rows, BATCH))
    with tempfile.TemporaryDirectory() as store:
        write(store, 1, [([0], VALUES[:1])])  # so that imports do not count
    with tempfile.TemporaryDirectory() as store:
        before, began = reset_peak_memory(), time.perf_counter()
        write(store, rows, ((index, values_of(index)) for index in batches))
        seconds, added = time.perf_counter() - began, peak_memory() - before
        check(store, rows)
    return rows / seconds, added


def main(rows=1_000_000):
    rounds = speeds(rows)
    ours, dasks = map(statistics.median, zip(*rounds, strict=True))
    ratios = sorted(own / other for own, other in rounds)
    print(f"In order, rows a second: Writer {ours:,.0f}, to_zarr {dasks:,.0f}.\n")
    print("| order | rows | rows a second | memory added, MB |\n" + "|---" * 4 + "|")
    growth = 0.0
    for order in ("in order", "shuffled"):
        added = []
        for size in (rows, 10 * rows):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                speed, nbytes = pool.submit(memory, size, order == "shuffled").result()
            added.append(nbytes)
            print(f"| {order} | {size:,} | {speed:,.0f} | {nbytes / 1e6:,.0f} |", flush=True)
        growth = max(growth, added[1] / added[0])
    ratio = statistics.median(ratios)
    met = ratio >= LEAST_SPEED, growth <= MOST_GROWTH
    verdicts = ["met" if one else "MISSED" for one in met]
    print(
        f"\nSpeed in order ÷ to_zarr: {ratio:.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}) "
        f"(at least {LEAST_SPEED}): {verdicts[0]}\n"
        f"Memory at ten times the rows ÷ at one: {growth:.2f} "
        f"(at most {MOST_GROWTH}): {verdicts[1]}"
    )
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
