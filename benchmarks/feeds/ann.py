"""annbatch over a Zarr store, with the ``zarrs`` codecs and no ``DataLoader``, as it advises."""

from collections.abc import Iterator
from typing import Any

import anndata
import pandas as pd
import zarr
from annbatch import Loader

from benchmarks.stores import pool_chunks, stored, write_anndata, write_zarr
from benchmarks.timing import Feed, Setting


def dense(setting: Setting) -> Feed:
    group = _open(stored(setting, "zarr", write_zarr))
    return _feed(setting, group["data"], group["labels"][:])


def sparse(setting: Setting) -> Feed:
    group = _open(stored(setting, "anndata", write_anndata))
    return _feed(setting, anndata.io.sparse_dataset(group["X"]), group["obs/labels"][:])


def _open(path: str) -> Any:
    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
    return zarr.open_group(path, mode="r")


def _feed(setting: Setting, data: Any, labels: Any) -> Feed:
    work = setting.work
    batches = Loader(
        batch_size=work.batch,
        chunk_size=work.chunk,  # whole stored chunks, so that each is decompressed once
        preload_nchunks=pool_chunks(work),
        shuffle=True,
        preload_to_gpu=False,
        to=None,
    ).add_dataset(data, obs=pd.DataFrame({"labels": labels}))

    def epoch(number: int) -> Iterator[Any]:
        for batch in batches:
            yield batch["X"], batch["obs"]["labels"].to_numpy()

    return Feed(epoch)
