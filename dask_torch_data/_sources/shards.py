"""Notices a sharded Zarr store that Dask has opened in its small inner chunks."""

from __future__ import annotations

import math
import warnings
from typing import Any

from dask.array.core import normalize_chunks
from dask.utils import format_bytes

from dask_torch_data._graph.recipe import is_array
from dask_torch_data._sources.inputs import is_a

_SMALL_CHUNK, _ADVISED_CHUNK = 1 << 20, 1 << 25
_MANY_READS = 8  # of each shard


def warn_of_small_chunks(collection: Any, label: str) -> None:
    layers = getattr(collection.__dask_graph__(), "layers", {}) if is_array(collection) else {}
    for name in (name for name in layers if str(name).startswith("original-")):
        store = layers[name].get(name)  # where from_array keeps what it was given
        if not (is_a(store, "zarr", "Array") and getattr(store, "shards", None) and store.size):
            continue
        chunks = len(layers.get(name.removeprefix("original-"), ()))
        shards = math.prod(-(-a // b) for a, b in zip(store.shape, store.shards, strict=True))
        if chunks >= _MANY_READS * shards and store.nbytes < _SMALL_CHUNK * chunks:
            sizes = normalize_chunks(
                "auto", store.shards, _ADVISED_CHUNK, store.dtype, previous_chunks=store.chunks
            )
            warnings.warn(
                f"{label} is a sharded Zarr store opened in {chunks:,} chunks of "
                f"{format_bytes(store.nbytes // chunks)}, so each shard is opened and its index "
                f"re-read about {chunks // shards:,} times in an epoch. Pass "
                f"chunks={tuple(int(own[0]) for own in sizes)} to from_zarr.",
                stacklevel=8,
            )
