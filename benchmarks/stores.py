"""Workloads on disk. Each format is written once, and found again in the data folder."""

import multiprocessing
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.timing import Setting
from benchmarks.workloads import Dense

POOL_BYTES = 2**27  # the shuffle buffer of every contender that reads the large store
WORKER_MEMORY = {
    "zarr": 480_000_000,
    "parquet": 600_000_000,
}  # each an eighth of its store, or less


def pool_chunks(work: Dense) -> int:
    return round(POOL_BYTES / (work.chunk * work.row_bytes))


def stored(setting: Setting, kind: str, write: Callable[[Dense, Path], None]) -> str:
    """Return a folder that ``write`` has filled, in a child so that it costs the reader nothing."""
    work = setting.work
    path = setting.folder / f"{'x'.join(map(str, (work.length, *work.shape)))}-{kind}"
    if not path.exists():
        partial = path.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        writer = multiprocessing.get_context("fork").Process(target=write, args=(work, partial))
        writer.start()
        writer.join()
        if writer.exitcode:
            raise RuntimeError(f"Writing {path} failed with status {writer.exitcode}.")
        os.sync()
        partial.rename(path)
    _read_into_page_cache(path)
    return str(path)


def _read_into_page_cache(folder: Path) -> None:
    """Without this, a contender whose epochs are cut short would find old files only on disk."""
    with open(os.devnull, "wb") as nowhere:
        for path in filter(Path.is_file, folder.rglob("*")):
            with path.open("rb") as file:
                while os.sendfile(nowhere.fileno(), file.fileno(), None, 2**30):
                    pass


def write_npy(work: Dense, path: Path) -> None:
    np.save(path / "data.npy", work.in_memory())
    np.save(path / "labels.npy", np.arange(work.rows))


def write_zarr(work: Dense, path: Path) -> None:
    """Write two arrays with Zarr's default compression."""
    import zarr

    group = zarr.open_group(path, mode="w")
    group.create_array("labels", data=np.arange(work.length), chunks=(work.chunk,))
    shape, chunks = (work.length, *work.shape), (work.chunk, *work.shape)
    data = group.create_array("data", shape=shape, chunks=chunks, dtype=work.dtype)

    def write(block: range) -> None:
        data[block.start : block.stop] = work.features(np.asarray(block))

    _for_each_block(work, write)


def write_anndata(work: Dense, path: Path) -> None:
    """Write a CSR matrix as AnnData does, with the values of ``work.chunk`` rows in each chunk."""
    import anndata
    import pandas as pd
    import zarr

    group, matrix = zarr.open_group(path, mode="w"), work.in_memory()
    obs = pd.DataFrame({"labels": np.arange(work.rows)})
    chunks = (work.chunk * matrix.nnz // work.rows,)
    anndata.io.write_elem(group, "X", matrix, dataset_kwargs={"chunks": chunks})
    anndata.io.write_elem(group, "obs", obs)


def write_parquet(work: Dense, path: Path) -> None:
    """Write a file for each chunk, with the features as a list column."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def write(block: range) -> None:
        ids = np.asarray(block)
        data = pa.FixedSizeListArray.from_arrays(work.features(ids).ravel(), *work.shape)
        table = pa.table({"data": data, "labels": ids})
        pq.write_table(table, path / f"{block.start:09}.parquet", use_dictionary=False)

    _for_each_block(work, write)


def _for_each_block(work: Dense, write: Callable[[range], None]) -> None:
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(write, work.blocks()))
