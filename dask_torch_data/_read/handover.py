"""Gets a collated batch from a loader worker to its parent sooner than torch would.

Torch copies each tensor into a new shared file, and hands over a descriptor for it. Here the whole
batch goes into a file that the loader worker uses again, and the parent copies it out. So a batch
takes no descriptor, and the parent's tensors are its own.

Only a few bytes go through the loader's pipe. A longer message would be quicker still, but a
loader worker that is killed halfway through one leaves its parent waiting for the rest.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import pickle
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from dask_torch_data import _process
from dask_torch_data._shipped.chunks.buffers import (
    Handle,
    MemoryFile,
    can_open,
    open_handle,
    transfer,
)

_TINY = 3000  # bytes, which a pipe takes in one piece
_FULL, _EMPTY = b"\1", b"\0"  # a file's first byte, which the parent clears when it has read
_FORM = attrgetter("dtype", "ndim", "layout", "is_cpu", "is_quantized", "requires_grad")

_files: list[MemoryFile] = []  # as many as this process has had batches on their way at once
_process.on_fork(_files.clear)


class Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self._call


class _Pickler(pickle.Pickler):
    """Pickles a tensor as an array, whose bytes stay out of the pickle."""

    def reducer_override(self, value: object) -> Any:
        if type(value) is torch.Tensor:
            with contextlib.suppress(TypeError, RuntimeError):  # if NumPy cannot hold it
                return _as_tensor, (value.numpy(),)
        return NotImplemented


def pack(batch: object) -> Call:
    """Return what unpickles as ``batch`` in the parent. It must be unpickled once."""
    stream, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    _Pickler(stream, 5, buffer_callback=buffers.append).dump(_with_lists_joined(batch))
    views = [stream.getbuffer(), *(buffer.raw() for buffer in buffers)]
    sizes = np.array(list(map(len, views)), np.int64)
    if sizes.sum() + 32 * len(views) <= _TINY:
        return Call(_loads, list(map(bytearray, views)))
    if _parent_can_open_files(os.getpid()):
        with contextlib.suppress(OSError):
            file = _empty_file()
            transfer(os.pwritev, file.descriptor, [sizes.data.cast("B"), *views], 1)
            os.pwrite(file.descriptor, _FULL, 0)
            return Call(_from_file, file.handle, len(views))
    joined = np.concatenate([sizes.view(np.uint8), *views])
    return Call(_from_tensor, torch.from_numpy(joined), len(views))


def _with_lists_joined(value: Any, depth: int = 3) -> object:
    """Let the tensors of a ragged column travel as one, which is several times quicker."""
    kind = type(value)
    if kind is dict and depth:
        return {key: _with_lists_joined(one, depth - 1) for key, one in value.items()}
    if kind not in (list, tuple) or not depth:
        return value
    if (kinds := set(map(type, value))) == {torch.Tensor}:
        form = value[0].dtype, 1, torch.strided, True, False, False
        if set(map(_FORM, value)) == {form}:
            lengths = list(map(torch.Tensor.numel, value))
            if len(set(lengths)) > 1:  # or they may be the columns of a batch
                return Call(_split, kind, torch.cat(value), lengths)
    if kinds.isdisjoint((dict, list, tuple)):
        return value
    return kind(_with_lists_joined(one, depth - 1) for one in value)


def _split(kind: type, values: torch.Tensor, lengths: list[int]) -> Sequence[torch.Tensor]:
    return kind(values.unsafe_split_with_sizes(lengths))


@functools.cache
def _parent_can_open_files(pid: int) -> bool:
    try:  # the two processes have the same rights, so each can see the other's files or neither
        return can_open(_empty_file().handle) and bool(os.listdir(f"/proc/{os.getppid()}/fd"))
    except OSError:
        return False


def _empty_file() -> MemoryFile:
    for file in _files:
        if os.pread(file.descriptor, 1, 0) != _FULL:
            return file
    _files.append(MemoryFile())
    return _files[-1]


def _from_file(handle: Handle, count: int) -> object:
    with open_handle(handle) as file:
        sizes = np.frombuffer(os.pread(file, 8 * count, 1), np.int64).tolist()
        parts = [np.empty(size, np.uint8) for size in sizes]
        transfer(os.preadv, file, [part.data for part in parts], 1 + 8 * count)
        os.pwrite(file, _EMPTY, 0)
    return _loads(parts)


def _from_tensor(tensor: torch.Tensor, count: int) -> object:
    sizes, joined = np.split(tensor.numpy(), [8 * count])
    return _loads([part.copy() for part in np.split(joined, sizes.view(np.int64).cumsum()[:-1])])


def _loads(parts: list[Any]) -> object:
    return pickle.loads(parts[0], buffers=parts[1:])


def _as_tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array)
