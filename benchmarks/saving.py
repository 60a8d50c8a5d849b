"""The speed and the memory of ``Writer(store=...)``: ``python -m benchmarks.saving``.

Random rows of 64 float32 are written to a local Zarr store in batches of 256, with no cluster, and
timed until the store is whole. Dask's ``to_zarr`` saves the same rows from memory, in the same
chunks and with the same codec, and the two take turns. Memory is measured in a new process for each
size and order, and each store is checked value by value.
"""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import dask.array as da
import numpy as np
import zarr

import dask_torch_data as dtd
from benchmarks.remote import peak_memory, reset_peak_memory
from benchmarks.tables import Findings, judged, program

ROWS, COLUMNS, CHUNK, BATCH, ROUNDS = 1_000_000, 64, 50_000, 256, 5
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


def run(scale):
    rows = round(ROWS * scale)
    rounds = speeds(rows)
    ours, dasks = map(list, zip(*rounds, strict=True))
    in_turns = [
        {"in order, from memory": "`Writer`", "rows/s": ours},
        {"in order, from memory": "Dask's `to_zarr`", "rows/s": dasks},
    ]
    ratios = [own / other for own, other in rounds]
    sizes, targets = [], [judged("Writer to Zarr ÷ to_zarr", ratios, "at least", LEAST_SPEED)]
    for order in ("in order", "shuffled"):
        for size in (rows, 10 * rows):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                speed, added = pool.submit(memory, size, order == "shuffled").result()
            sizes.append({"order": order, "rows": size, "rows/s": speed, "memory, MB": added / 1e6})
        growth = sizes[-1]["memory, MB"] / sizes[-2]["memory, MB"]
        measure = f"Writer to Zarr, {order}: memory at ten times the rows ÷ at one"
        targets.append(judged(measure, growth, "at most", MOST_GROWTH))
    return Findings(tables=[in_turns, sizes], targets=targets)


if __name__ == "__main__":
    program(run, __doc__)
