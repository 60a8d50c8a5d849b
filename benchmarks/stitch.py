"""How the time and the memory of ``stitch`` grow with the grid: ``python -m benchmarks.stitch``.

Patches of 64 x 64 that overlap by half are made lazily, blended, and saved with ``to_zarr``, on
two threads, and the figures include all three steps. Each grid has a new process, and what it saves
is then checked value by value.
"""

import math
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import dask
import dask.array as da
import numpy as np
import psutil
import zarr

import dask_torch_data as dtd
from benchmarks.tables import Findings, judged, program

GRIDS = [(16, 1024, 1024), (144, 1024, 1024), (16, 3072, 3072)]
PATCH, PATCHES_PER_CHUNK = 64, 2000
MOST_GROWTH = 1.3  # of the CPU time and of the memory for each cell, from the first grid


def field(step, y, x):
    """Return the values at these positions, which float32 holds exactly."""
    return (step * 8191 + y * 67).astype("float32") + x.astype("float32")


def patches(origins):
    step, y, x = origins.T[..., None, None, None]
    return field(step, y + np.arange(PATCH)[:, None], x + np.arange(PATCH))


def measure(shape):
    """Return the seconds, the CPU seconds, and the most memory added in bytes."""
    windows = dtd.windows(da.empty(shape), (1, PATCH, PATCH), stride=(1, PATCH // 2, PATCH // 2))
    rows = da.arange(math.prod(windows.grid), chunks=PATCHES_PER_CHUNK)
    values = rows.map_blocks(
        lambda own: patches(windows.origins(own)),
        chunks=(*rows.chunks, 1, PATCH, PATCH),
        new_axis=[1, 2, 3],
        meta=np.empty((0,) * 4, "float32"),
    )
    with tempfile.TemporaryDirectory() as store, dask.config.set(num_workers=2):
        before, cpu = psutil.Process().memory_info().rss, time.process_time()
        began = time.perf_counter()
        windows.stitch(values, blend="hann").to_zarr(store, overwrite=True)
        seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
        added = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
        saved, (y, x) = zarr.open_array(store), np.indices(shape[1:], sparse=True)
        for step in range(shape[0]):
            if not np.allclose(saved[step], field(step, y, x), rtol=0, atol=1e-6):
                raise ValueError(f"Step {step} of the grid {shape} has a wrong value.")
    return seconds, cpu, added


def run(scale):
    rows, per_cell = [], []
    for steps, *area in GRIDS:
        shape = max(round(steps * scale), 1), *area
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, cpu, added = pool.submit(measure, shape).result()
        cells = math.prod(shape)
        per_cell.append((cpu / cells, added / cells))
        rows.append(
            {
                "grid": " x ".join(map(str, shape)),
                "result, MB": 4 * cells / 1e6,
                "seconds": seconds,
                "CPU, ns/cell": cpu / cells * 1e9,
                "memory, MB": added / 1e6,
            }
        )
    growth = (np.array(per_cell[1:]) / per_cell[0]).max(axis=0)
    targets = [
        judged(f"stitch: {what} for each cell ÷ on the first grid", ratio, "at most", MOST_GROWTH)
        for what, ratio in zip(("CPU time", "memory"), growth.tolist(), strict=True)
    ]
    return Findings(tables=[rows], targets=targets)


if __name__ == "__main__":
    program(run, __doc__)
