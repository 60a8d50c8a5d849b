"""Moves batches to a device. For CUDA, the copy overlaps with the training step."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, TypeGuard

import torch

from dask_torch_data._shipped import batching

Modes = Callable[[], contextlib.AbstractContextManager[None]]


class Transfer:
    """`pin` may run ahead, in any thread. `send` and `receive` run on the training thread.

    Memory that another thread took on a device would break the capture of a CUDA graph.
    """

    is_asynchronous = False

    def __init__(self, device: torch.device | None, pins: bool) -> None:
        self.device, self.pins = device, pins

    def pin(self, batch: object) -> object:
        return _apply(batch, _pinned, "pin_memory")

    def send(self, batch: object) -> object:
        return batch

    def receive(self, sent: Any) -> object:
        return _apply(sent, lambda one: one.to(self.device), "to")


class CudaTransfer(Transfer):
    """Copies from pinned memory on a stream of its own.

    Pinning copies the rows out of our buffers at once, and torch does not use a pinned block again
    before the copy from it has ended. So no buffer is overwritten while the device reads it.
    """

    is_asynchronous = True

    def __init__(self, device: torch.device) -> None:
        index = torch.cuda.current_device() if device.index is None else device.index
        super().__init__(torch.device("cuda", index), pins=True)
        self._stream = _side_stream(index)

    def pin(self, batch: object) -> object:
        with torch.cuda.device(self.device):
            return _apply(batch, lambda one: _pinned(one) if _is_copied_ahead(one) else one, "to")

    def send(self, batch: object) -> object:
        with torch.cuda.stream(self._stream):
            return _apply(batch, self._copy, "to"), self._stream.record_event()

    def receive(self, sent: Any) -> object:
        batch, copied = sent
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(copied)
        return _apply(batch, lambda one: self._hand_over(one, stream), "to")

    def _copy(self, value: object) -> object:
        return value.to(self.device, non_blocking=True) if _is_copied_ahead(value) else value

    def _hand_over(self, value: Any, stream: torch.cuda.Stream) -> object:
        if _is_dense(value):  # of other values, the parts cannot be marked as in use on a stream
            value.record_stream(stream)  # or its memory could be reused while the step reads it
        return value.to(self.device)


def transfer_to(device: torch.device | None, pin_memory: bool) -> Transfer:
    if device is not None and device.type == "cuda":
        return CudaTransfer(device)
    kind = _accelerator() if pin_memory else None
    if pin_memory and kind in (None, "mps"):  # where pinning raises
        reason = "MPS cannot pin" if kind else "there is no accelerator"
        warnings.warn(f"pin_memory=True has no effect, since {reason}.", stacklevel=5)
    return Transfer(device, kind not in (None, "mps"))


def callers_modes() -> Modes:
    """Return a context that gives another thread this one's grad mode, autocast and device."""
    kind, default = _accelerator(), torch.get_default_device()
    index = torch.accelerator.current_device_index() if kind else None
    is_inference, has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    casts = {
        one: torch.get_autocast_dtype(one)
        for one in {"cpu", kind or "cpu"}
        if torch.is_autocast_enabled(one)
    }

    @contextlib.contextmanager
    def modes() -> Iterator[None]:
        if index is not None:
            torch.accelerator.set_device_index(index)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(is_inference))
            stack.enter_context(torch.set_grad_enabled(has_grad))
            for one, dtype in casts.items():
                stack.enter_context(torch.autocast(one, dtype))
            if default.type != "cpu":
                stack.enter_context(default)
            yield

    return modes


def _accelerator() -> str | None:
    found = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return found.type if found else None


def _is_copied_ahead(value: object) -> TypeGuard[torch.Tensor]:
    return _is_dense(value) and value.device.type == "cpu"


@functools.cache
def _side_stream(index: int) -> torch.cuda.Stream:
    """Torch keeps freed memory for each stream apart, so a stream for each epoch would waste it."""
    return torch.cuda.Stream(index)


def _pinned(value: Any) -> object:
    # Pinning keeps the strides, so it refuses an expanded tensor and takes room for a view's gaps.
    if _is_dense(value) and not value.is_contiguous():
        value = value.clone()  # which keeps channels_last
    return value.pin_memory()


def _is_dense(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def _apply(value: object, function: Callable[[Any], object], method: str) -> object:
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
        return items if isinstance(value, list) else batching.like(value, items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            moved = _apply(getattr(value, field.name), function, method)
            object.__setattr__(value, field.name, moved)
    return value
