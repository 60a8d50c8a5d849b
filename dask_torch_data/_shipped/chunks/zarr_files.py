"""Decodes a Zarr array's files straight into their place, which zarr does through two new arrays.

It handles the usual case: numbers in local files, plain or in shards, with at most one compressor.
"""

from __future__ import annotations

import dataclasses
import io
import itertools
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numcodecs
import numpy as np
from fsspec.implementations.local import LocalFileSystem
from zarr.storage import FsspecStore, LocalStore

from dask_torch_data._shipped.chunks.buffers import ExpiringBufferPool, raw
from dask_torch_data._shipped.chunks.system_calls import move

Box = tuple[slice, ...]

_COMPRESSORS = ("blosc", "zstd")
_END_MARKS = (0xA5, 0x5A)
_BYTES = np.dtype(np.uint8)

_scratch = ExpiringBufferPool()


class Unsupported(Exception):
    """Completes the sentence "zarr decodes this array because ..."."""


@dataclasses.dataclass
class ZarrFiles:
    """An array's files. Each holds one chunk, or is a shard of several with an index at its end."""

    folder: str
    file_name: Callable[[tuple[int, ...]], str]
    shard: tuple[int, ...] | None
    chunk: tuple[int, ...]
    compressor: Any
    fill_value: Any

    @classmethod
    def of(cls, array: Any) -> ZarrFiles:
        if (root := local_root(array.store)) is None:
            raise Unsupported("it is not in local files")
        metadata = array.metadata.to_dict()
        names = _codecs_v2(metadata) if metadata["zarr_format"] == 2 else _codecs_v3(metadata)
        if metadata["zarr_format"] == 3 and not array.dtype.isnative:
            raise Unsupported("its type has another byte order than its files")
        if len(names) > 1 or not set(names) <= set(_COMPRESSORS):
            raise Unsupported(f"it is encoded with {' and '.join(names)}")
        return cls(
            os.path.join(root, array.path),
            array.metadata.encode_chunk_key,
            array.shards,
            array.chunks,
            numcodecs.get_codec({"id": names[0]}) if names else None,
            array.fill_value,
        )

    def read(self, box: Box, out: np.ndarray) -> None:
        """Fill ``out``, or raise if a file is missing or is not as expected."""
        for position, in_file, in_out in _pieces(box, self.shard or self.chunk):
            with open(os.path.join(self.folder, self.file_name(position)), "rb", 0) as file:
                size = os.fstat(file.fileno()).st_size
                if self.shard:
                    self._read_shard(file, size, in_file, out[in_out])
                else:
                    self._decode(_read(file, 0, size), in_file, out[in_out])

    def _read_shard(self, file: io.FileIO, size: int, box: Box, out: np.ndarray) -> None:
        grid = np.floor_divide(self.shard or (), self.chunk).tolist()
        length = 16 * math.prod(grid) + 4
        checked = numcodecs.get_codec({"id": "crc32c"}).decode(_read(file, size - length, length))
        index = np.frombuffer(checked, "<u8").reshape(*grid, 2)
        for position, in_chunk, in_out in _pieces(box, self.chunk):
            offset, length = index[position].tolist()
            if offset == length == 2**64 - 1:
                out[in_out] = self.fill_value
            else:
                self._decode(_read(file, offset, length), in_chunk, out[in_out])

    def _decode(self, encoded: np.ndarray, box: Box, out: np.ndarray) -> None:
        if self.compressor is None:
            out[...] = encoded.view(out.dtype).reshape(self.chunk)[box]
        elif out.shape == self.chunk and out.flags.c_contiguous:
            self._decompress(encoded, raw(out))
        else:
            self._decompress(encoded, raw(whole := _scratch.empty(self.chunk, out.dtype)))
            out[...] = whole[box]

    def _decompress(self, encoded: np.ndarray, out: memoryview) -> None:
        # Blosc reads as many bytes as its header says, whatever it was given.
        is_blosc = self.compressor.codec_id == "blosc"
        if is_blosc and int.from_bytes(encoded[12:16].tobytes(), "little") != len(encoded):
            raise ValueError("the chunk is not as long as its header says")
        # A codec does not object to a buffer that is too long, whose end would keep old values.
        # So check that the last byte is written. It may happen to equal one mark, but not both.
        for mark in _END_MARKS:
            out[-1] = mark
            self.compressor.decode(encoded, out)
            if out[-1] != mark:
                return
        raise ValueError("the chunk has too few values")


def local_root(store: Any) -> str | None:
    """Return a store's folder, if it is one. A subclass may read in a way of its own."""
    if type(store) is LocalStore:
        return str(store.root)
    if type(store) is FsspecStore and type(getattr(store.fs, "sync_fs", None)) is LocalFileSystem:
        return store.path
    return None


def _codecs_v2(metadata: dict[str, Any]) -> list[str]:
    if metadata["order"] != "C" or metadata["filters"]:
        raise Unsupported("it has filters, or is in Fortran order")
    return [metadata["compressor"]["id"]] if metadata["compressor"] else []


def _codecs_v3(metadata: dict[str, Any]) -> list[str]:
    if metadata["chunk_grid"]["name"] != "regular" or metadata.get("storage_transformers"):
        raise Unsupported("its chunks are irregular, or have storage transformers")
    first, *others = metadata["codecs"]
    if first["name"] == "sharding_indexed" and not others:
        shard = first["configuration"]
        numbers, *checks = shard["index_codecs"]
        is_usual = _is_plain(numbers, "little") and [one["name"] for one in checks] == ["crc32c"]
        if not is_usual or shard["index_location"] != "end":
            raise Unsupported("its shards have an unusual index")
        first, *others = shard["codecs"]
    if not _is_plain(first, sys.byteorder):
        raise Unsupported(f"it is encoded with {first}")
    return [codec["name"] for codec in others]


def _is_plain(codec: dict[str, Any], endian: str) -> bool:
    return (
        codec["name"] == "bytes" and codec.get("configuration", {}).get("endian", endian) == endian
    )


def _pieces(box: Box, cell: Sequence[int]) -> Iterator[tuple[Any, ...]]:
    """Cut a box along a grid. Yield each piece's cell, and its places in that and in the box."""
    axes = []
    for part, size in zip(box, cell, strict=True):
        pieces = []
        for number in range(part.start // size, -(-part.stop // size)):
            origin = number * size
            low, high = max(part.start, origin), min(part.stop, origin + size)
            in_box = slice(low - part.start, high - part.start)
            pieces.append((number, slice(low - origin, high - origin), in_box))
        axes.append(pieces)
    return (tuple(zip(*piece, strict=True)) for piece in itertools.product(*axes))


def _read(file: io.FileIO, offset: int, length: int) -> np.ndarray:
    encoded = _scratch.empty((length,), _BYTES)
    file.seek(offset)
    if not move(lambda views, done: file.readinto(views[0]), [encoded.data]):
        raise ValueError("the file is too short")
    return encoded
