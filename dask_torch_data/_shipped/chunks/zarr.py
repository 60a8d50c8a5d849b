"""Zarr arrays that notice when their store is gone, and decode their files straight into place.

`ZarrFiles` decodes the usual case: numbers in local files, plain or in shards, with at most one
compressor. Anything else, and any error, is left to zarr.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import itertools
import json
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import cloudpickle
import numcodecs
import numpy as np
import zarr
from fsspec.implementations.local import LocalFileSystem
from numcodecs.abc import Codec
from zarr.abc.store import Store
from zarr.core.sync import sync
from zarr.storage import FsspecStore, LocalStore

from dask_torch_data._shipped.chunks.buffers import ExpiringBufferPool, chunk_buffers, move, raw
from dask_torch_data._shipped.compat.comm import is_short_of_memory

Box = tuple[slice, ...]
Metadata = dict[str, Any]  # as it is stored, in JSON

_COMPRESSORS = ("blosc", "zstd")
_END_MARKS = (0xA5, 0x5A)
_BYTES = np.dtype(np.uint8)
_SAMPLES = 64  # of the values read, to see whether all may be the fill value

_scratch = ExpiringBufferPool()


def _checked(read: Callable[..., Any]) -> Callable[..., Any]:
    def checked(self: CheckedArray, *args: object, **kwargs: object) -> object:
        values = read(self, *args, **kwargs)
        # A server is asked again only about values that may all be the fill value.
        if local_root(self.store) or not self._accepted or _is_uniform(np.asarray(values)):
            self.check_store()
        return values

    return checked


class CheckedArray(zarr.Array):
    """Zarr gives the fill value for an absent chunk, even if the whole store is absent."""

    _plain: zarr.Array
    _sent: Callable[..., CheckedArray]
    _accepted = b""  # the stored metadata that was last found to match

    @classmethod
    def of(cls, array: zarr.Array, sent: Callable[..., CheckedArray]) -> Self:
        """``sent`` is `unpickled` as `ByValue`, since workers need not have this package."""
        new, plain = object.__new__(cls), getattr(array, "_plain", array)
        vars(new).update(vars(plain), _plain=plain, _sent=sent)
        return new

    get_basic_selection = _checked(zarr.Array.get_basic_selection)
    get_orthogonal_selection = _checked(zarr.Array.get_orthogonal_selection)
    get_coordinate_selection = _checked(zarr.Array.get_coordinate_selection)
    get_mask_selection = _checked(zarr.Array.get_mask_selection)
    get_block_selection = _checked(zarr.Array.get_block_selection)

    def check_store(self) -> None:
        """Raise unless the store still has an array whose chunks mean what this one's do."""
        if (stored := self._stored_metadata()) is None:
            raise FileNotFoundError(
                f"A Zarr store must be there wherever it is read, but this process finds no array "
                f"at {self._location()}. Put it back, or give every Dask worker access to it."
            )
        if stored == self._accepted:
            return
        document = json.loads(stored)
        # Zarr parses another grid only under a setting, which a worker may not have.
        now = zarr.Array.from_dict(self.store_path, document) if is_regular(document) else self
        if _layout(now) != _layout(self) or any(map(int.__lt__, now.shape, self.shape)):
            raise OSError(
                f"The Zarr array at {self._location()} was opened with {self.shape} of "
                f"{self.dtype}, but has been replaced by one with {now.shape} of {now.dtype}, or "
                "with other chunks. Open the store again."
            )
        vars(self)["_accepted"] = stored

    def _stored_metadata(self) -> bytes | None:
        if root := local_root(self.store):
            try:
                with open(os.path.join(root, metadata_key(self)), "rb") as file:
                    return file.read()
            except (FileNotFoundError, NotADirectoryError):
                return None
        stored = sync(type(self.store_path)(self.store, metadata_key(self)).get())
        return None if stored is None else stored.to_bytes()

    def _location(self) -> str:
        """Leave out what may be a password before a URL's host, or a token after its path."""
        if root := local_root(self.store):
            return repr(os.path.join(root, self.path).rstrip(os.sep))
        place = str(getattr(self.store, "path", type(self.store).__name__))
        return repr(f"{place.partition('?')[0].rpartition('@')[2]}/{self.path}".rstrip("/"))

    @functools.cached_property
    def _pickled(self) -> bytes:
        return cloudpickle.dumps(self._plain)

    def __reduce__(self) -> tuple[object, ...]:
        return self._sent, (self._pickled, isinstance(self, DirectArray), self._sent)


class DirectArray(CheckedArray):
    """It gives the same values and the same errors, in less time."""

    def __getitem__(self, selection: Any) -> Any:
        from zarr.buffer.cpu import NDBuffer  # new in zarr 3.1

        parts = selection if isinstance(selection, tuple) else (selection,)
        is_box = all(type(part) is slice and part.step in (None, 1) for part in parts)
        if not is_box or not 0 < len(parts) == self.ndim or self.dtype.kind not in "biufc":
            return super().__getitem__(selection)
        box = tuple(slice(*one.indices(size)) for one, size in zip(parts, self.shape, strict=True))
        out = chunk_buffers.get().empty(
            tuple(max(part.stop - part.start, 0) for part in box), self.dtype
        )
        if is_short_of_memory():
            chunk_buffers.get().clear()
            _scratch.clear()
        if not out.size:
            return out
        if self.files:
            with contextlib.suppress(Exception):  # zarr says what a missing or bad file means
                self.files.read(box, out)
                self.check_store()
                return out
        self.get_basic_selection(parts, out=NDBuffer.from_numpy_array(out))
        return out

    @functools.cached_property
    def files(self) -> ZarrFiles | None:
        with contextlib.suppress(Unsupported):
            return ZarrFiles.of(self)
        return None


def unpickled(pickled: bytes, is_direct: bool, sent: Callable[..., CheckedArray]) -> CheckedArray:
    array = _loads(pickled, is_direct)
    vars(array).update(_pickled=pickled, _sent=sent)
    return array


@functools.lru_cache(64)
def _loads(pickled: bytes, is_direct: bool) -> CheckedArray:
    """An array comes with every task, and unpickling it takes as long as reading a chunk."""
    return (DirectArray if is_direct else CheckedArray).of(cloudpickle.loads(pickled), unpickled)


def local_root(store: Store) -> str | None:
    """Return a store's folder, if it is one. A subclass may read in a way of its own."""
    if type(store) is LocalStore:
        return str(store.root)
    if type(store) is FsspecStore and type(getattr(store.fs, "sync_fs", None)) is LocalFileSystem:
        return store.path
    return None


def metadata_key(array: zarr.Array) -> str:
    return (array.store_path / ("zarr.json", ".zarray")[array.metadata.zarr_format == 2]).path


def is_regular(metadata: Metadata) -> bool:
    """Whether all chunks have one shape."""
    return bool(metadata.get("chunk_grid", {"name": "regular"})["name"] == "regular")


def _is_uniform(values: np.ndarray) -> bool:
    places = range(0, values.size, max(values.size // _SAMPLES, 1))
    return len({repr(values.item(place)) for place in places}) < 2


def _layout(array: zarr.Array) -> tuple[object, ...]:
    """Return what, if it changed, would make zarr decode the files wrongly with no error."""
    metadata = array.metadata
    if metadata.zarr_format == 2:
        return array.dtype, metadata.chunks, metadata.order, metadata.dimension_separator
    # Format 3 keeps the byte order in a codec, and a new array's dtype may have another.
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    grid = is_regular(metadata.to_dict()) and (array.chunks, array.shards)
    return dtype, grid, metadata.chunk_key_encoding


class Unsupported(Exception):
    """Completes the sentence "zarr decodes this array because ..."."""


@dataclasses.dataclass
class ZarrFiles:
    """An array's files. Each holds one chunk, or is a shard of several with an index at its end."""

    folder: str
    file_name: Callable[[tuple[int, ...]], str]
    shard: tuple[int, ...] | None
    chunk: tuple[int, ...]
    compressor: Codec
    fill_value: object

    @classmethod
    def of(cls, array: zarr.Array) -> ZarrFiles:
        if (root := local_root(array.store)) is None:
            raise Unsupported("it is not in local files")
        metadata: Metadata = array.metadata.to_dict()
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


def _codecs_v2(metadata: Metadata) -> list[str]:
    if metadata["order"] != "C" or metadata["filters"]:
        raise Unsupported("it has filters, or is in Fortran order")
    return [metadata["compressor"]["id"]] if metadata["compressor"] else []


def _codecs_v3(metadata: Metadata) -> list[str]:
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


def _is_plain(codec: Metadata, endian: str) -> bool:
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
