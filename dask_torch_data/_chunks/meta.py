"""What a reader must know about a chunk, with a fingerprint to recognise it by."""

from __future__ import annotations

import datetime
import hashlib
import numbers
import uuid
import zlib
from collections.abc import Iterator
from typing import Any, TypedDict

import numpy as np

from dask_torch_data._chunks.buffers import raw
from dask_torch_data._chunks.columns import Column, classify
from dask_torch_data._chunks.extension import as_numpy
from dask_torch_data._chunks.kinds import opened, schema_of
from dask_torch_data._chunks.sizes import runs_by_size

READABLE = ("array", "sparse", "series", "frame")

_HASHED_AT_ONCE = 1 << 24
_SHOWN_BY_REPR = (numbers.Number, np.generic, datetime.date, datetime.time, datetime.timedelta)


class ChunkMeta(TypedDict):
    schema: tuple[str, tuple[int, ...], tuple[Any, ...]]  # its kind, shape and column labels
    columns: list[Column]
    nbytes: int  # decides the block order, so it is always counted in the same way
    sizes: list[tuple[int, float]]  # runs of rows of about one size: their number, and their memory
    fingerprint: int | None


def describe_chunk(chunk: Any, *, fingerprinted: bool = True) -> ChunkMeta:
    """Describe a chunk. The result depends on its values alone, not on their place in memory."""
    schema = schema_of(chunk)
    content = opened(chunk)
    columns: list[Column] = []
    arrays = []
    if schema[0] == "sparse":
        columns = [("values", content.dtype, content.shape[1:])]
        arrays = [content.data, content.indices.astype(np.int32), np.diff(content.indptr) + 0.0]
    elif schema[0] in READABLE:
        for values in content if isinstance(content, list) else [content]:
            arrays.append(as_numpy(values))
            columns.append(classify(values, arrays[-1]))
    nbytes = fingerprint = 0
    for array in arrays:
        nbytes += array.nbytes
        if fingerprinted or array.dtype.hasobject:
            for piece in _array_bytes(array):
                nbytes += len(piece) if array.dtype.hasobject else 0
                fingerprint = zlib.crc32(piece, fingerprint)
    return {
        "schema": schema,
        "columns": columns,
        "nbytes": nbytes,
        "sizes": runs_by_size(content if schema[0] == "sparse" else arrays, nbytes),
        "fingerprint": fingerprint if fingerprinted else None,
    }


def chunk_id(key: Any, meta: ChunkMeta) -> int:
    """Return a number that stands for one key with one content."""
    text = repr((key, meta["schema"], meta["fingerprint"]))
    digest = hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).digest()
    return int.from_bytes(digest, "big", signed=True)


def _array_bytes(array: np.ndarray) -> Iterator[bytes | memoryview]:
    if array.dtype.names:  # field by field, since the padding between them is arbitrary
        for name in array.dtype.names:
            yield from _array_bytes(array[name])
    elif isinstance(array, np.ma.MaskedArray):
        if np.ma.is_masked(array):
            yield from _array_bytes(np.ma.getmaskarray(array))
        yield from _array_bytes(np.asarray(array.filled()))
    elif array.dtype.hasobject:
        for value in array.flat:
            yield from _value_bytes(value)
    else:
        # A long double has arbitrary padding too.
        dtype = {"g": float, "G": complex}.get(array.dtype.char, array.dtype.newbyteorder("="))
        array = np.atleast_1d(array)
        step = max(1, _HASHED_AT_ONCE * len(array) // max(array.nbytes, 1))
        for start in range(0, len(array), step):
            yield raw(np.ascontiguousarray(array[start : start + step], dtype))


def _value_bytes(value: Any) -> Iterator[bytes | memoryview]:
    # Not a pickle, which differs between equal values and would make a moved chunk look changed.
    if isinstance(value, str):
        yield value.encode(errors="backslashreplace")
    elif isinstance(value, bytes | bytearray):
        yield bytes(value)
    elif isinstance(value, (*_SHOWN_BY_REPR, uuid.UUID)):
        yield str(value).encode()
    elif isinstance(value, np.ndarray):
        yield from _array_bytes(value)
    elif isinstance(value, list | tuple | dict):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _value_bytes(item)
    else:
        yield type(value).__name__.encode()
    yield b"\0"
