"""Tells whether the running backward pass began at a loss that a ``GradScaler`` has scaled.

A scaler unscales only the gradients in an optimiser, after the pass, and torch has no hook for
anything earlier. So its ``scale`` method is wrapped, once a `ShardedEmbedding` trains.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.amp import GradScaler

_watched: weakref.WeakSet[type] = weakref.WeakSet()
# Only autograd holds a pass, so it also goes from here if it fails.
_passes: weakref.WeakSet[_Pass] = weakref.WeakSet()


def running() -> GradScaler | None:
    """Return the scaler of the backward pass that is running, if it has one."""
    return next((one.scaler for one in _passes), None)


def watch(kind: type[GradScaler] = GradScaler) -> None:
    """Wrap the ``scale`` of every class of scaler, since FSDP's does not call its parent's."""
    if kind not in _watched and "scale" in vars(kind):
        _watched.add(kind)
        kind.scale = _marking(kind.scale)  # type: ignore[method-assign]
    for subclass in kind.__subclasses__():
        watch(subclass)


def _marking(scale: Callable[..., Any]) -> Any:
    @functools.wraps(scale)
    def wrapper(self: GradScaler, *args: Any, **kwargs: Any) -> Any:
        scaled = scale(self, *args, **kwargs)
        return _marked(self, scaled) if self.is_enabled() else scaled

    return wrapper


def _marked(scaler: GradScaler, scaled: torch.Tensor | Iterable[Any]) -> Any:
    if not isinstance(scaled, torch.Tensor):
        marked = (_marked(scaler, one) for one in scaled)
        return type(scaled)(marked) if isinstance(scaled, list | tuple) else marked
    if scaled.requires_grad:
        scaled.register_hook(lambda _: _Pass(scaler).begin())
    return scaled


class _Pass:
    def __init__(self, scaler: GradScaler) -> None:
        self.scaler = scaler

    def begin(self) -> None:
        _passes.add(self)
        torch.autograd.Variable._execution_engine.queue_callback(lambda: _passes.discard(self))
