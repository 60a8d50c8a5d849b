"""Chunks in this process's memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from dask.tokenize import tokenize

from dask_torch_data._batches import is_sparse
from dask_torch_data._errand import Errand
from dask_torch_data._homes.gather import Gather, destinations, divide
from dask_torch_data._homes.home import Home
from dask_torch_data._remote.buffers import Recycler
from dask_torch_data._remote.chunks import opened
from dask_torch_data._remote.extension import as_numpy
from dask_torch_data._remote.serve import answer
from dask_torch_data._remote.summary import Summary, summarise

_SAMPLED = 16  # chunks, and rows of each


class InMemory(Home):
    def __init__(self, keys: list[Any], labels: list[str], chunks: Sequence[Any]) -> None:
        super().__init__(keys, labels)
        self._summaries = [summarise(chunk, fingerprinted=False) for chunk in chunks]
        self._opened = list(map(opened, chunks))

    def describe(self, chunks: Sequence[int]) -> list[Summary]:
        return [self._summaries[chunk] for chunk in chunks]

    def digest(self, chunks: range) -> str:
        """Look at a few rows only, since an array may be mapped from a file of any size."""
        contents = [self._opened[chunk] for chunk in chunks[:: max(len(chunks) // _SAMPLED, 1)]]
        columns = [one for it in contents for one in (it if isinstance(it, list) else [it])]
        samples = [column[:: max(column.shape[0] // _SAMPLED, 1)] for column in columns]
        return tokenize(
            [summarise(one if is_sparse(one) else as_numpy(one))["fingerprint"] for one in samples]
        )

    def fetch(self, gathers: Sequence[Gather], errand: Errand) -> None:
        fetch_here(
            self, gathers, lambda _, names: [self._opened[i] for i in names.tolist()], errand
        )

    def close(self) -> None:
        self._opened = []


def fetch_here(
    home: Home,
    gathers: Sequence[Gather],
    find: Callable[[str, np.ndarray], Iterable[Any]],
    errand: Errand,
) -> None:
    """Answer the gathers in this thread, as a Dask worker would."""
    for shares in divide(gathers, np.zeros(len(home.keys), np.int8)).values():
        reply, bulk = answer(home.asks(shares), find, Recycler(keep=0))
        if reply[0] != "ok":
            raise home.refusal(shares, *reply)
        _pour(bulk, destinations(shares, reply[1]))
        errand.meter.add(requests=1, bytes_fetched=sum(map(len, bulk)))


def _pour(pieces: list[memoryview], views: list[memoryview]) -> None:
    """Copy bytes from one series of buffers to another that is cut differently."""
    rest, left = iter(pieces), memoryview(b"")
    for view in views:
        while view:
            left = left or next(rest)
            size = min(len(view), len(left))
            view[:size] = left[:size]
            view, left = view[size:], left[size:]
