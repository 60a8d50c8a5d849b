"""The lengths of a source's lists, which are measured where its chunks are."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import toolz

from dask_torch_data._context import FetchContext
from dask_torch_data._sources.chunked import Chunked
from dask_torch_data._sources.source import Source
from dask_torch_data._stores.request import MetaRequest

_known: weakref.WeakKeyDictionary[Source, dict[Any, np.ndarray]] = weakref.WeakKeyDictionary()


class _LengthsRequest(MetaRequest):
    operation = "lengths"


def lengths_of(source: Source, label: Any) -> np.ndarray:
    """Return the length of each row in one of ``source.lists``, in a small unsigned type.

    The array is shared, and cannot be changed. A missing list has length 0.
    """
    known = _known.setdefault(source, {})
    if label not in known:
        assert isinstance(source, Chunked)
        width = (source.lists[label][2] or [None])[0]
        if width is None:
            lengths = _measured(source, source.places_of(label))
        else:
            lengths = np.array(width, np.min_scalar_type(width))
        known[label] = np.broadcast_to(lengths, source.shape[:1])
    return known[label]


def _measured(source: Chunked, places: list[int] | None) -> np.ndarray:
    def measure(chunks: Sequence[int]) -> list[Any]:
        request = _LengthsRequest(np.array(chunks, np.intp))
        request.places = places
        backend.fetch([request], FetchContext())
        return [request.metas[chunk] for chunk in chunks]

    backend, parts = source.backend, [np.empty(0, np.uint8)]
    with_rows = (source.axes[0].sizes.nonzero()[0] + source.chunks.start).tolist()
    for chunks in toolz.partition_all(backend.described_at_once, with_rows):
        parts += backend.remembered(f"lengths {places}", chunks, measure)
    return np.concatenate(parts)
