"""Chunks in this process's memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from dask.tokenize import tokenize

from dask_torch_data._backends.base import ChunkBackend
from dask_torch_data._backends.request import ChunkRequest, destinations, divide
from dask_torch_data._batches import is_sparse
from dask_torch_data._chunks.buffers import BufferPool
from dask_torch_data._chunks.extension import as_numpy
from dask_torch_data._chunks.kinds import opened
from dask_torch_data._chunks.meta import ChunkMeta, describe_chunk
from dask_torch_data._chunks.protocol import answer
from dask_torch_data._context import FetchContext

_SAMPLED = 16  # chunks, and rows of each


class MemoryBackend(ChunkBackend):
    def __init__(self, keys: list[Any], labels: list[str], chunks: Sequence[Any]) -> None:
        super().__init__(keys, labels)
        self._metas = [describe_chunk(chunk, fingerprinted=False) for chunk in chunks]
        self._opened = list(map(opened, chunks))

    def describe(self, chunks: Sequence[int]) -> list[ChunkMeta]:
        return [self._metas[chunk] for chunk in chunks]

    def digest(self, chunks: range) -> str:
        """Look at a few rows only, since an array may be mapped from a file of any size."""
        contents = [self._opened[chunk] for chunk in chunks[:: max(len(chunks) // _SAMPLED, 1)]]
        columns = [one for it in contents for one in (it if isinstance(it, list) else [it])]
        samples = [column[:: max(column.shape[0] // _SAMPLED, 1)] for column in columns]
        return tokenize(
            [
                describe_chunk(one if is_sparse(one) else as_numpy(one))["fingerprint"]
                for one in samples
            ]
        )

    def fetch(self, requests: Sequence[ChunkRequest], context: FetchContext) -> None:
        fetch_here(
            self, requests, lambda _, names: [self._opened[i] for i in names.tolist()], context
        )

    def close(self) -> None:
        self._opened = []


def fetch_here(
    backend: ChunkBackend,
    requests: Sequence[ChunkRequest],
    find: Callable[[str, np.ndarray], Iterable[Any]],
    context: FetchContext,
) -> None:
    """Answer the gathers in this thread, as a Dask worker would."""
    for shares in divide(requests, np.zeros(len(backend.keys), np.int8)).values():
        reply, bulk = answer(backend.asks(shares), find, BufferPool(keep=0))
        if reply[0] != "ok":
            raise backend.refusal(shares, *reply)
        _pour(bulk, destinations(shares, reply[1]))
        context.counters.add(requests=1, bytes_fetched=sum(map(len, bulk)))


def _pour(pieces: list[memoryview], views: list[memoryview]) -> None:
    """Copy bytes from one series of buffers to another that is cut differently."""
    rest, left = iter(pieces), memoryview(b"")
    for view in views:
        while view:
            left = left or next(rest)
            size = min(len(view), len(left))
            view[:size] = left[:size]
            view, left = view[size:], left[size:]
