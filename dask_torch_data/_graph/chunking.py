"""Cuts data that is in memory into a Dask collection, with every value and its order intact."""

from __future__ import annotations

import math
from typing import Any

import dask.array as da
import numpy as np
from dask.typing import DaskCollection
from distributed import Client, Future

from dask_torch_data import _config
from dask_torch_data._cluster import bounded
from dask_torch_data._cluster.endpoint import Endpoint
from dask_torch_data._compat.graph import frame_from_pandas, with_objects_kept

_SMALLEST_CHUNK, LARGEST_CHUNK = 1 << 16, 1 << 25
_CHUNKS = 16


def chunk_bytes(nbytes: int) -> int:
    """Return a chunk size that spreads small data over workers, and keeps large chunks modest."""
    return min(max(nbytes // _CHUNKS, _SMALLEST_CHUNK), LARGEST_CHUNK)


def rows_per_chunk(rows: int, nbytes: int) -> int:
    return max(1, min(rows, math.ceil(rows * chunk_bytes(nbytes) / max(nbytes, 1))))


def as_collection(data: Any, token: str, client: Client) -> DaskCollection:
    """Return a collection whose recipe is the data itself, unless that would burden the scheduler.

    Larger data is sent straight to the workers, and has no recipe. ``token`` makes the keys.
    """
    if hasattr(data, "iloc"):
        return _frame(data, token, client)
    if hasattr(data, "tocsr") and data.ndim == 2 and not hasattr(data, "fill_value"):
        data = data.tocsr()
        nbytes = data.data.nbytes + data.indices.nbytes
    else:
        nbytes = data.nbytes
    name = f"array-{token}"
    if data.ndim == 0:
        return da.from_array(data, name=name)
    step = rows_per_chunk(data.shape[0], nbytes)
    pieces = [data[start : start + step] for start in range(0, max(data.shape[0], 1), step)]
    keys = [(name, number) + (0,) * (data.ndim - 1) for number in range(len(pieces))]
    sizes = (tuple(piece.shape[0] for piece in pieces), *((size,) for size in data.shape[1:]))
    if nbytes > _config.nbytes("recipe-limit"):
        pieces = _scattered(pieces, token, client)
    elif isinstance(data, np.ndarray) and client.scheduler.address.startswith("inproc://"):
        # Or the cluster would share the caller's memory.
        pieces = [piece.copy() for piece in pieces]
    graph = dict(zip(keys, pieces, strict=True))
    return da.Array(graph, name, sizes, meta=da.utils.meta_from_array(data))


def _scattered(pieces: list[Any], token: str, client: Client) -> list[Future]:
    with Endpoint.of(client).joined() as connections:

        def send(key: str, piece: Any) -> Future:
            future = bounded.scatter(client, key, piece)
            connections.session.call("keep", keys=[key], copies=1)  # in case its worker leaves now
            return future

        return [send(f"chunk-{token}-{number}", piece) for number, piece in enumerate(pieces)]


def _frame(data: Any, token: str, client: Client) -> Any:
    import dask.dataframe as dd

    index = data.index
    if index.nlevels > 1 or (index.hasnans and index.dtype.kind not in "iuf"):
        raise ValueError(
            "Dask cannot hold a MultiIndex, or missing values in an index that is not numeric, but "
            f"this index is {index[:3]!r}. Call reset_index() first."
        )
    nbytes = int(np.sum(data.memory_usage(deep=True)))
    step = rows_per_chunk(len(data), nbytes)
    if nbytes <= _config.nbytes("recipe-limit"):
        return frame_from_pandas(data, step)
    pieces = [data.iloc[start : start + step] for start in range(0, len(data), step)]
    futures = _scattered(pieces, token, client)
    return with_objects_kept(dd.from_delayed(futures, meta=data.iloc[:0], verify_meta=False))
