"""TensorStore over the Zarr stores, as NumPy arrays with no ``DataLoader``.

It has no sampler. So it reads one pool of whole chunks while the last is shuffled and handed out.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorstore

from benchmarks.stores import pool_chunks, stored, write_zarr
from benchmarks.timing import Feed, Setting


def pooled(setting: Setting) -> Feed:
    work: Any = setting.work
    path = f"{stored(setting, 'zarr', write_zarr)}/data"
    store = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{path}"}).result()
    steps, blocks = getattr(work, "STEPS", 0), work.blocks()
    reach = max(steps - 1, 0)  # into the next chunk
    pools = np.empty((2, pool_chunks(work), work.chunk + reach, *work.shape), work.dtype)

    def start(chunks: np.ndarray, pool: np.ndarray) -> list[Any]:
        spans = [(blocks[n].start, min(blocks[n].stop + reach, work.length)) for n in chunks]
        return [
            tensorstore.array(slot[: b - a], copy=False, write=True).write(
                store[a:b].translate_to[0]
            )
            for slot, (a, b) in zip(pool, spans, strict=False)
        ]

    def epoch(number: int) -> Iterator[Any]:
        rng = np.random.default_rng(number)
        order = rng.permutation(len(blocks))
        groups = np.split(order, range(pools.shape[1], len(order), pools.shape[1]))
        coming = start(groups[0], pools[0])
        for turn, chunks in enumerate(groups):
            for read in coming:
                read.result()
            if turn + 1 < len(groups):
                coming = start(groups[turn + 1], pools[(turn + 1) % 2])
            rows = pools[turn % 2].reshape(-1, *work.shape)
            ids = (chunks[:, None] * work.chunk + np.arange(work.chunk)).ravel()
            picks = rng.permutation(np.flatnonzero(ids < work.rows))
            for batch in np.split(picks, range(work.batch, len(picks), work.batch)):
                places = batch + batch // work.chunk * reach
                fields = [rows.take(places + step, 0) for step in range(steps)]
                yield fields or rows.take(places, 0), ids[batch]

    return Feed(epoch)
