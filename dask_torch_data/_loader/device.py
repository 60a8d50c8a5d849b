"""Moves batches to a device. For CUDA, the copy overlaps with the training step."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch

from dask_torch_data import _batches


class Transfer:
    """`start` runs ahead, in any thread. `finish` runs on the training thread, in order.

    Only CUDA is known to take copies from other threads, so any other device gets them in `finish`.
    """

    is_asynchronous = False

    def __init__(self, device: torch.device | None, pin_memory: bool) -> None:
        self._device, self._pin_memory = device, pin_memory
        self.is_needed = device is not None or pin_memory
        self.must_finish = device is not None and device.type != "cpu"

    def start(self, batch: Any) -> Any:
        if self._device is not None and not self.must_finish:
            batch = self._moved(batch)
        return _apply(batch, _pinned, "pin_memory") if self._pin_memory else batch

    def finish(self, started: Any) -> Any:
        return self._moved(started)

    def _moved(self, batch: Any) -> Any:
        return _apply(batch, lambda one: one.to(self._device), "to")


class CudaTransfer(Transfer):
    """Copies from pinned memory on a stream of its own.

    Pinning copies the rows out of our buffers at once, and torch does not use a pinned block again
    before the copy from it has ended. So no buffer is overwritten while the device reads it.
    """

    is_asynchronous = True

    def __init__(self, device: torch.device) -> None:
        # Another thread has another current device, so "cuda" is resolved here.
        index = torch.cuda.current_device() if device.index is None else device.index
        super().__init__(torch.device("cuda", index), pin_memory=True)
        self._stream = _side_stream(index)

    def start(self, batch: Any) -> Any:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            return _apply(batch, self._copy, "to"), self._stream.record_event()

    def finish(self, started: Any) -> Any:
        batch, copied = started
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(copied)
        return _apply(batch, lambda one: self._hand_over(one, stream), "to")

    def _copy(self, value: Any) -> Any:
        if not _is_dense(value) or value.device.type != "cpu":
            return value
        return _pinned(value).to(self._device, non_blocking=True)

    def _hand_over(self, value: Any, stream: Any) -> Any:
        if not _is_dense(value):  # whose parts cannot be marked as in use on another stream
            return value.to(self._device)
        value.record_stream(stream)  # or its memory could be reused while the step still reads it
        return value.to(self._device)


def transfer_to(device: torch.device | None, pin_memory: bool) -> Transfer:
    if device is not None and device.type == "cuda":
        return CudaTransfer(device)
    return Transfer(device, pin_memory)


@functools.cache
def _side_stream(index: int) -> torch.cuda.Stream:
    """Torch keeps freed memory for each stream apart, so a stream for each epoch would waste it."""
    return torch.cuda.Stream(index)


def _pinned(value: Any) -> Any:
    # Pinning keeps the strides, so it refuses an expanded tensor and takes room for a view's gaps.
    if _is_dense(value) and not value.is_contiguous():
        value = value.clone()  # which keeps channels_last
    return value.pin_memory()


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def _apply(value: Any, function: Callable[[Any], Any], method: str) -> Any:
    """Call ``function`` on the tensors in a batch, and on other objects that have ``method``."""
    if isinstance(value, Mapping):
        fields = {key: _apply(field, function, method) for key, field in value.items()}
        if not isinstance(value, MutableMapping):
            return fields
        value = copy.copy(value)
        for key, field in fields.items():  # transformers' ModelOutput refuses update
            value[key] = field
        return value
    if hasattr(type(value), method):
        return function(value)
    if isinstance(value, list | tuple):
        items = [_apply(item, function, method) for item in value]
        return items if isinstance(value, list) else _batches.like(value, items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(
                value, field.name, _apply(getattr(value, field.name), function, method)
            )
    return value
