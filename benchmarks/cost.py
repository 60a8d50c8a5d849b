"""Whether cost follows the work: ``python -m benchmarks.cost``.

``opening`` times opening a Zarr store with no chunks written, beside xarray. ``reads`` counts the
reads of storage for anomalies. ``flow`` feeds a trainer that needs 70% of a slow link.
"""

import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
import zarr
from distributed import Client

import dask_torch_data as dtd
from benchmarks import http_store
from benchmarks.cluster import Cluster, running
from benchmarks.delay import Link, delayed
from benchmarks.tables import Findings, judged, program
from benchmarks.workloads import Dense

Figure = tuple[str, float, float | None]  # what was measured, its value, and the most it may be

FORTY_YEARS = 58_440  # steps of six hours
RATE, DELAY, NEEDED = 10e6, 0.01, 0.7  # a link's bytes a second, its seconds each way, and a share
IMAGES = Dense("rows of 32 kB", 2048, 64, 16, (8192,))
FIELDS = Dense("fields of 256 kB, one in a chunk", 192, 1, 4, (256, 256))


def opening(folder: Path, scale: float) -> Iterator[Figure]:
    def seconds(action: Callable[[], Any], clock: Callable[[], float] = time.perf_counter) -> float:
        times = []
        for _ in range(3):
            start = clock()
            kept = action()
            times.append(clock() - start)
            kept.close()
        return min(times)

    def ours(data: xr.Dataset, clock: Callable[[], float] = time.perf_counter) -> float:
        return seconds(lambda: dtd.DaskDataset(data, persist=False), clock)

    counts = int(250 * scale), int(1000 * scale)
    wide = (xr.open_zarr(_empty_store(folder, count, 4)) for count in counts)
    few, many = (ours(data, time.process_time) for data in wide)
    yield f"CPU seconds to open {counts[1]:,} variables", many, None
    yield f"that time for each variable ÷ with {counts[0]} variables", many / few / 4, 1.3
    path = _empty_store(folder, 6, int(FORTY_YEARS * scale))
    theirs, data = seconds(lambda: xr.open_zarr(path)), xr.open_zarr(path)
    yield f"seconds for xarray to open 6 variables of {len(data.time):,} chunks", theirs, None
    yield "opening those with no cluster, times xarray", ours(data) / theirs, 10
    with running(Cluster(), IMAGES.scaled(0), folder) as address, Client(address):
        yield "opening those on a cluster, times xarray", ours(data) / theirs, 10


def reads(folder: Path, scale: float) -> Iterator[Figure]:
    days, read = 24 * max(int(60 * scale), 32), []

    def stored(block_id: tuple[int, ...]) -> np.ndarray:
        read.append(block_id)
        return np.ones((24, 1024))

    values = da.map_blocks(stored, chunks=((24,) * (days // 24), (1024,)), meta=np.empty((0, 0)))
    time = pd.date_range("2001", periods=days)
    months = xr.DataArray(values, {"time": time}, ("time", "x")).groupby("time.month")
    with dtd.DaskDataset(months - months.mean(), persist=False) as dataset:
        read.clear()
        for _ in dtd.DaskDataLoader(dataset, 32, "block", pool_bytes="2MB"):
            pass
        yield "reads of each stored chunk in an epoch of anomalies", len(read) / (days // 24), 1.1
        yield "reads that stats() leaves out", abs(len(read) - dataset.stats().chunk_loads), 0


def flow(folder: Path, scale: float) -> Iterator[Figure]:
    work = IMAGES.scaled(scale)
    with (
        running(Cluster(delay=DELAY, rate=RATE), work, folder) as address,
        Client(address),
        dask.config.set({"torch-data.shared-memory": False}),  # which would go round the link
        dtd.DaskDataset("data", "labels", cache=False) as data,
    ):
        yield from _stalls("workers", dtd.DaskDataLoader(data, work.batch, True), work)
    work = FIELDS.scaled(scale)
    chunks, path = (work.chunk, *work.shape), folder / "fields.zarr"
    zarr.create_array(path, data=work.in_memory(), chunks=chunks, compressors=None)
    port = int(http_store.serve(str(folder), 0).rpartition(":")[2])
    with delayed(port, Link(DELAY, RATE)) as port:
        fields = da.from_zarr(zarr.open_array(f"http://127.0.0.1:{port}/{path.name}", mode="r"))
        with dtd.DaskDataset(fields, np.arange(work.rows), persist=False) as data:
            yield from _stalls("HTTP", dtd.DaskDataLoader(data, work.batch, "block"), work)


def _stalls(link: str, loader: Any, work: Dense) -> Iterator[Figure]:
    step, epochs = work.batch * work.row_bytes / RATE / NEEDED, []
    for _ in range(3):
        waits, asked = [], time.perf_counter()
        for features, labels in loader:
            waits.append((came := time.perf_counter()) - asked)
            if not work.matches(features.numpy(), labels.numpy()):
                raise ValueError(f"A batch over {link} has wrong rows.")
            time.sleep(max(came + step - time.perf_counter(), 0))
            asked = time.perf_counter()
        epochs.append(waits)
    waits, training = np.array(epochs), len(loader) * step
    yield f"{link}: wait for the first batch, as a share of an epoch", waits[0, 0] / training, 0.1
    yield f"{link}: longest wait within an epoch, seconds", waits[:, 1:].max(), 0.25
    yield f"{link}: wait at the start of the second epoch, seconds", waits[1, 0], 0.5
    yield f"{link}: wait at the start of the third epoch, seconds", waits[2, 0], 0.1
    yield f"{link}: all waits, as a share of training", waits.sum() / 3 / training, 0.1


def _empty_store(folder: Path, variables: int, steps: int) -> Path:
    values = ("time", "lat", "lon"), da.zeros((steps, 32, 64), dtype="float32", chunks=-1)
    names, path = [f"v{number}" for number in range(variables)], folder / f"{variables}x{steps}"
    whole = xr.Dataset(dict.fromkeys(names, values))
    whole["time"] = pd.date_range("1979", periods=steps, freq="6h")
    encoding = {name: {"chunks": (1, 32, 64)} for name in names}
    whole.to_zarr(path, compute=False, safe_chunks=False, encoding=encoding, zarr_format=2)
    return path


def run(scale: float) -> Findings:
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        found = [one for part in (opening, reads, flow) for one in part(Path(folder), scale)]
    return Findings(
        tables=[[{"what": what, "measured": float(value)} for what, value, _ in found]],
        targets=[
            judged(what, float(value), "at most", most)
            for what, value, most in found
            if most is not None
        ],
    )


if __name__ == "__main__":
    program(run, __doc__)
