"""Gets a collated batch from a loader worker to its parent sooner than torch would.

Torch copies each tensor into a new shared file, and hands that over through a connection of its
own. Here the small tensors share one file, and a large one in a segment is lent as it lies.

Only a few bytes go through the loader's pipe. A longer message would be quicker still, but a
loader worker that is killed halfway through one leaves its parent waiting for the rest.
"""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Callable
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np
import torch

from dask_torch_data._chunks.buffers import raw
from dask_torch_data._transport import shared_memory

_TINY, _SMALL = 1 << 10, 1 << 18  # bytes


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class _Bundle:
    """The bytes of a batch's small arrays, which unpickle as one array."""

    def __init__(self) -> None:
        self._parts: list[memoryview] = []
        self._size = 0

    def add(self, array: np.ndarray) -> _Call:
        self._parts.append(raw(array))
        place = slice(self._size, self._size + array.nbytes)
        self._size = place.stop
        return _Call(_unbundle, self, place, array.dtype.str, array.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        joined = np.concatenate([np.empty(0, np.uint8), *self._parts])
        return np.asarray, (joined if self._size <= _TINY else torch.from_numpy(joined),)


def wrap(batch: Any, bundle: _Bundle | None = None) -> Any:
    """Return what unpickles as ``batch``."""
    bundle = bundle or _Bundle()
    if type(batch) is list:
        return [wrap(field, bundle) for field in batch]
    if type(batch) is dict:
        return {key: wrap(field, bundle) for key, field in batch.items()}
    if type(batch) is not torch.Tensor:
        return batch
    try:
        array = batch.numpy()
    except (TypeError, RuntimeError):  # it is sparse, or of a type that NumPy lacks
        return batch
    if not array.flags.c_contiguous or batch.is_shared():
        return batch
    if array.nbytes <= _SMALL:
        return bundle.add(array)
    ((segment, offset),) = shared_memory.locate([raw(array)])
    with contextlib.suppress(OSError):
        if segment:
            with segment.lent() as file:
                return _Call(_borrow, DupFd(file), offset, array.nbytes, array.dtype, array.shape)
    return batch


def _unbundle(joined: np.ndarray, place: slice, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(joined[place].copy().view(dtype).reshape(shape))


def _borrow(
    loan: Any, offset: int, nbytes: int, dtype: np.dtype, shape: tuple[int, ...]
) -> torch.Tensor:
    file, margin = loan.detach(), offset % mmap.ALLOCATIONGRANULARITY
    try:
        memory = mmap.mmap(file, margin + nbytes, offset=offset - margin)
    finally:
        os.close(file)
    return torch.from_numpy(np.frombuffer(memory, dtype, offset=margin).reshape(shape))
