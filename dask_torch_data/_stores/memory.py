"""Chunks in this process's memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_torch_data._context import FetchContext
from dask_torch_data._shipped.chunks.kinds import opened
from dask_torch_data._shipped.chunks.meta import ChunkMeta, describe_chunk
from dask_torch_data._stores.base import ChunkBackend
from dask_torch_data._stores.exchange import fetch_here
from dask_torch_data._stores.request import ChunkRequest
from dask_torch_data._stores.slots import Slots


class MemoryBackend(ChunkBackend):
    def __init__(self, keys: list[Any], labels: list[str], chunks: Sequence[Any]) -> None:
        super().__init__(keys, labels)
        self._opened = list(map(opened, chunks))
        pairs = zip(chunks, self._opened, strict=True)
        self._metas = [describe_chunk(*pair, fingerprinted=False) for pair in pairs]
        self._indexes = [chunk.index if hasattr(chunk, "iloc") else None for chunk in chunks]

    @property
    def place(self) -> str:
        return "memory"

    def joined(self, chunks: Sequence[tuple[Any, int]]) -> MemoryBackend:
        joined = MemoryBackend([None] * len(chunks), [], [])._described_as(chunks)
        joined._opened = [backend._opened[chunk] for backend, chunk in chunks]
        return joined

    def describe(self, chunks: Sequence[int]) -> list[ChunkMeta]:
        return [self._metas[chunk] for chunk in chunks]

    def fetch(self, requests: Sequence[ChunkRequest], context: FetchContext) -> None:
        fetch_here(self, requests, self._find, Slots(0).as_one, context)

    def index_of(self, chunk: int) -> Any:
        return self._indexes[chunk]

    def close(self) -> None:
        self._opened, self._indexes = [], []

    def _find(self, operation: str, ids: np.ndarray) -> list[Any]:
        return [self._opened[chunk] for chunk in ids.tolist()]
