"""Zarr arrays that notice when their store is gone, and that read slices into reused memory."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
import zarr
from zarr.core.sync import sync

from dask_torch_data._shipped.chunks.buffers import chunk_buffers
from dask_torch_data._shipped.chunks.zarr_files import Unsupported, ZarrFiles, local_root

_SAMPLES = 64


def unpickled(pickled: bytes, is_direct: bool, sent: Callable[..., Any]) -> CheckedArray:
    array = _loads(pickled, is_direct)
    vars(array).update(_pickled=pickled, _sent=sent)
    return array


@functools.lru_cache(64)
def _loads(pickled: bytes, is_direct: bool) -> CheckedArray:
    """An array comes with every task, and unpickling it takes as long as reading a chunk."""
    return (DirectArray if is_direct else CheckedArray).of(cloudpickle.loads(pickled), unpickled)


def metadata_key(array: Any) -> str:
    return (array.store_path / ("zarr.json", ".zarray")[array.metadata.zarr_format == 2]).path


def is_regular(metadata: dict[str, Any]) -> bool:
    """Whether all chunks have one shape."""
    return bool(metadata.get("chunk_grid", {"name": "regular"})["name"] == "regular")


def _checked(read: Callable[..., Any]) -> Callable[..., Any]:
    def checked(self: CheckedArray, *args: Any, **kwargs: Any) -> Any:
        values = read(self, *args, **kwargs)
        # A server is asked again only about values that may all be the fill value.
        if local_root(self.store) or not self._accepted or _is_uniform(np.asarray(values)):
            self.check_store()
        return values

    return checked


class CheckedArray(zarr.Array):
    """Zarr gives the fill value for an absent chunk, even if the whole store is absent."""

    _plain: Any
    _sent: Callable[..., Any]
    _accepted = b""  # the stored metadata that was last found to match

    @classmethod
    def of(cls, array: Any, sent: Callable[..., Any]) -> Any:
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

    def __reduce__(self) -> tuple[Any, ...]:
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


def _is_uniform(values: np.ndarray) -> bool:
    places = range(0, values.size, max(values.size // _SAMPLES, 1))
    return len({repr(values.item(place)) for place in places}) < 2


def _layout(array: Any) -> Any:
    """Return what, if it changed, would make zarr decode the files wrongly with no error."""
    metadata = array.metadata
    if metadata.zarr_format == 2:
        return array.dtype, metadata.chunks, metadata.order, metadata.dimension_separator
    # Format 3 keeps the byte order in a codec, and a new array's dtype may have another.
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    grid = is_regular(metadata.to_dict()) and (array.chunks, array.shards)
    return dtype, grid, metadata.chunk_key_encoding
