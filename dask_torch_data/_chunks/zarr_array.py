"""A Zarr array that reads slices into reused memory, with the same values and the same errors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import zarr
from dask.tokenize import normalize_token
from zarr.buffer.cpu import NDBuffer

from dask_torch_data._chunks.buffers import ExpiringBufferPool
from dask_torch_data._chunks.zarr_files import Unsupported, ZarrFiles

_chunks = ExpiringBufferPool(keep=8)


def direct_array(array: Any, sent: Callable[..., Any]) -> DirectArray:
    """Return an equal array. ``sent`` is this function as `ByValue`, for unpickling the result."""
    direct = object.__new__(DirectArray)
    vars(direct).update(vars(array), _arguments=(array, sent))
    return direct


class DirectArray(zarr.Array):  # type: ignore[misc]
    _arguments: tuple[Any, Callable[..., Any]]

    def __getitem__(self, selection: Any) -> Any:
        parts = selection if isinstance(selection, tuple) else (selection,)
        is_box = all(type(part) is slice and part.step in (None, 1) for part in parts)
        if not is_box or not 0 < len(parts) == self.ndim or self.dtype.kind not in "biufc":
            return super().__getitem__(selection)
        box = tuple(slice(*one.indices(size)) for one, size in zip(parts, self.shape, strict=True))
        out = _chunks.empty(tuple(max(part.stop - part.start, 0) for part in box), self.dtype)
        if not out.size:
            return out
        if self.files:
            with contextlib.suppress(Exception):  # zarr says what a missing or bad file means
                self.files.read(box, out)
                return out
        self.get_basic_selection(parts, out=NDBuffer(out))
        return out

    @functools.cached_property
    def files(self) -> ZarrFiles | None:
        with contextlib.suppress(Unsupported):
            return ZarrFiles.of(self)
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return self._arguments[1], self._arguments

    def __dask_tokenize__(self) -> Any:
        return normalize_token(self._arguments[0])  # it has that array's key in a graph
