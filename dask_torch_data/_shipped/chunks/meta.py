"""What a reader must know about a chunk, with a fingerprint to recognise it by."""

from __future__ import annotations

import hashlib
from typing import Any, TypedDict

import numpy as np

from dask_torch_data._shipped.chunks.columns import Column, classify, unreadable
from dask_torch_data._shipped.chunks.extension import (
    ARROW_ERRORS,
    arrow_type,
    as_numpy,
    masks_missing,
)
from dask_torch_data._shipped.chunks.fingerprint import Fingerprint
from dask_torch_data._shipped.chunks.kinds import columns_of, opened, schema_of
from dask_torch_data._shipped.chunks.ragged import InPieces, Ragged, join
from dask_torch_data._shipped.chunks.row_labels import Summary, summary_of
from dask_torch_data._shipped.chunks.sizes import runs_by_size

READABLE = ("array", "sparse", "series", "frame")


class _IfLoaded(TypedDict, total=False):
    row_labels: Summary | None


class ChunkMeta(_IfLoaded):
    schema: tuple[str, tuple[int, ...], tuple[Any, ...]]  # its kind, shape and column labels
    columns: list[Column]
    nbytes: int  # decides the block order, so it is always counted in the same way
    sizes: list[tuple[int, float]]  # runs of rows of about one size: their number, and their memory
    fingerprint: int | None


def describe_chunk(chunk: Any, content: Any = None, *, fingerprinted: bool = True) -> ChunkMeta:
    """Describe a chunk. The result depends on its values alone, not on their place in memory.

    A caller that needs ``content = opened(chunk)`` too passes it, since opening may take a while.
    """
    schema = schema_of(chunk)
    content = opened(chunk) if content is None else content
    fingerprint = Fingerprint(with_checksum=fingerprinted)
    columns: list[Column] = []
    arrays = []
    if schema[0] == "sparse":
        columns = [("values", content.dtype, content.shape[1:])]
        for array in content.data, content.indices.astype(np.int32), np.diff(content.indptr) + 0.0:
            fingerprint.add(array)
    elif schema[0] in READABLE:
        kept = content if isinstance(content, list) else [content]
        for values, held in zip(columns_of(chunk), kept, strict=True):
            held = join(held.pieces) if isinstance(held, InPieces) else held
            try:
                arrays.append(held if isinstance(held, Ragged) else as_numpy(held))
            except ARROW_ERRORS as error:  # the table's other columns can still be read
                if arrow_type(values) is None:
                    raise
                arrays.append(np.zeros(len(values), bool))
                columns.append(unreadable(values, error))
                continue
            columns.append(classify(values, arrays[-1], in_table=schema[0] != "array"))
            fingerprint.add(arrays[-1], masks_missing=masks_missing(values))
    return {
        "schema": schema,
        "columns": columns,
        "nbytes": fingerprint.nbytes,
        "sizes": runs_by_size(content if schema[0] == "sparse" else arrays, fingerprint.nbytes),
        "fingerprint": fingerprint.checksum if fingerprinted else None,
        "row_labels": summary_of(chunk),
    }


def chunk_id(key: Any, meta: ChunkMeta) -> int:
    """Return a number that stands for one key with one content."""
    text = repr((key, meta["schema"], meta["fingerprint"]))
    digest = hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).digest()
    return int.from_bytes(digest, "big", signed=True)
