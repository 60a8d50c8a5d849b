"""The decode limit: two threads read and decode chunks into reused buffers, and shuffle them."""

import functools
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numcodecs import Zstd

from benchmarks.stores import pool_chunks, stored, write_zarr
from benchmarks.timing import Feed, Setting


def limit(setting: Setting) -> Feed:
    """A batch is a view, which holds its rows only until the next few are asked for."""
    work = setting.work
    folder, blocks = Path(stored(setting, "zarr", write_zarr), "data/c"), work.blocks()
    pool = np.empty((pool_chunks(work), work.chunk, *work.shape), work.dtype)
    rows = pool.reshape(-1, *work.shape)
    threads = ThreadPoolExecutor(2)
    shuffled = np.empty((2, 8 * work.batch, *work.shape), work.dtype)

    @functools.cache
    def file_buffer(thread: int) -> memoryview:
        return memoryview(bytearray(2 * pool[0].nbytes))

    def decode(chunk: int, into: np.ndarray) -> None:
        buffer = file_buffer(threading.get_ident())
        with (folder / f"{chunk}/0").open("rb", buffering=0) as file:
            Zstd().decode(buffer[: file.readinto(buffer)], into)

    def take(places: np.ndarray, into: np.ndarray) -> np.ndarray:
        return rows.take(places, axis=0, out=into[: len(places)], mode="clip")

    def epoch(number: int) -> Iterator[Any]:
        rng = np.random.default_rng(number)
        for chunks in _pieces(rng.permutation(len(blocks)), len(pool)):
            list(threads.map(decode, chunks, pool))
            ids = (chunks[:, None] * work.chunk + np.arange(work.chunk)).ravel()
            order = rng.permutation(np.flatnonzero(ids < work.rows))
            for pair in _pieces(_pieces(order, shuffled.shape[1]), 2):
                for places, data in zip(pair, threads.map(take, pair, shuffled), strict=True):
                    labels = _pieces(ids[places], work.batch)
                    yield from zip(_pieces(data, work.batch), labels, strict=True)

    return Feed(epoch)


def _pieces(whole: Any, size: int) -> list[Any]:
    return [whole[start : start + size] for start in range(0, len(whole), size)]
