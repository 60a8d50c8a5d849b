"""A Zarr array that reads slices into reused memory, with the same values and the same errors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import cloudpickle
import zarr
from zarr.buffer.cpu import NDBuffer

from dask_torch_data._chunks.buffers import ExpiringBufferPool
from dask_torch_data._chunks.zarr_files import Unsupported, ZarrFiles

_chunks = ExpiringBufferPool(keep=16)  # chunks leave the pool several at a time
# An array comes with every task, and unpickling it takes as long as reading a chunk.
_loads = functools.lru_cache(64)(cloudpickle.loads)


def unpickled(pickled: bytes, sent: Callable[..., Any]) -> DirectArray:
    array = DirectArray.of(_loads(pickled), sent)
    vars(array)["_pickled"] = pickled
    return array


class DirectArray(zarr.Array):
    _plain: Any
    _sent: Callable[..., Any]

    @classmethod
    def of(cls, array: Any, sent: Callable[..., Any]) -> DirectArray:
        """``sent`` is `unpickled` as `ByValue`, since workers need not have this package."""
        direct = object.__new__(cls)
        vars(direct).update(vars(array), _plain=array, _sent=sent)
        return direct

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
        self.get_basic_selection(parts, out=NDBuffer.from_numpy_array(out))
        return out

    @functools.cached_property
    def files(self) -> ZarrFiles | None:
        with contextlib.suppress(Unsupported):
            return ZarrFiles.of(self)
        return None

    @functools.cached_property
    def _pickled(self) -> bytes:
        return cloudpickle.dumps(self._plain)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._sent, (self._pickled, self._sent)
