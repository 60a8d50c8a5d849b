"""annbatch over the Zarr store, with the ``zarrs`` codecs and no ``DataLoader``, as it advises."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
import zarr
from annbatch import Loader

from benchmarks.stores import POOL_BYTES, stored, write_zarr
from benchmarks.timing import Feed, Setting


def loader(setting: Setting) -> Feed:
    work = setting.work
    path = stored(setting, "zarr", write_zarr)
    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
    group = zarr.open_group(path, mode="r")
    batches = Loader(
        batch_size=work.batch,
        chunk_size=work.chunk,  # whole stored chunks, so that each is decompressed once
        preload_nchunks=round(POOL_BYTES / (work.chunk * work.row_bytes)),
        shuffle=True,
        preload_to_gpu=False,
        to=None,
    ).add_dataset(group["data"], obs=pd.DataFrame({"labels": group["labels"][:]}))

    def epoch(number: int) -> Iterator[Any]:
        for batch in batches:
            yield batch["X"], batch["obs"]["labels"].to_numpy()

    return Feed(epoch)
