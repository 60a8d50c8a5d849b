"""Every use of a non-public interface of torch: its loader, a job's store and meshes, and autograd.

The loader's frames and its table of collate functions let a dataset collate a whole batch in one
step, where the stock loader would go row by row.

A scaler unscales only the gradients in an optimiser, after the pass, and torch has no hook for
anything earlier. So its ``scale`` method is wrapped, once a `ShardedEmbedding` trains.
"""

from __future__ import annotations

import datetime
import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, TypeGuard

import torch
import torch.distributed as dist
from torch.amp import GradScaler
from torch.utils.data import Subset, default_collate, get_worker_info
from torch.utils.data._utils import fetch, worker
from torch.utils.data._utils.collate import collate, default_collate_fn_map

__all__ = ["collate", "default_collate_fn_map"]

_FETCH = fetch._MapDatasetFetcher.fetch.__code__
_SUBSET = Subset.__getitems__.__code__
_WORKER_LOOP = worker._worker_loop.__code__

_CONNECT_TIMEOUT = datetime.timedelta(seconds=5)

_watched: weakref.WeakSet[type] = weakref.WeakSet()
# Only autograd holds a pass, so it also goes from here if it fails.
_passes: weakref.WeakSet[_Pass] = weakref.WeakSet()


def fetcher_that_collates() -> FrameType | None:
    """Return the loader's frame if the calling ``__getitems__`` returns to ``default_collate``.

    In that case no other code sees the single rows, so the dataset need not build them.
    """
    frame = sys._getframe(1).f_back
    while frame and frame.f_code is _SUBSET:
        frame = frame.f_back
    return frame if _collates(frame) else None


def returns_to_the_parent(fetcher: FrameType) -> bool:
    """Tell whether that frame's batch goes straight from a loader worker to the main process."""
    return fetcher.f_back is not None and fetcher.f_back.f_code is _WORKER_LOOP


def collates_for_the_parent() -> bool:
    """Tell whether the calling collate function makes the whole batch of a loader worker."""
    frame: FrameType | None = sys._getframe(1)
    for _ in ("collate", "default_collate", "fetch"):
        frame = frame and frame.f_back
    return _collates(frame) and returns_to_the_parent(frame)


def show_as_the_workers_dataset(dataset: object) -> None:
    """Make ``get_worker_info().dataset`` the user's dataset, where torch was given a wrapper."""
    object.__setattr__(get_worker_info(), "dataset", dataset)


def _collates(frame: FrameType | None) -> TypeGuard[FrameType]:
    if frame is None or frame.f_code is not _FETCH:
        return False
    return frame.f_locals["self"].collate_fn is default_collate


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def has_store() -> bool:
    return has_group() or _has_an_agent()


def job_store() -> dist.Store:
    """Return the store of torchrun's agent, which outlives process groups, or else the group's."""
    if _has_an_agent():
        return _agents_store(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), os.getpid())
    return dist.distributed_c10d._get_default_store()


def job_timeout() -> float:
    """Return how many seconds the ranks wait for each other."""
    if not has_group():
        return dist.default_pg_timeout.total_seconds()
    group: Any = dist.group.WORLD
    return group._get_backend(group._device_types[0]).options._timeout.total_seconds()


def mesh_dimensions() -> dict[str, int]:
    """Return the name and size of each dimension of the device meshes that have been made."""
    groups = list(dist.distributed_c10d._world.pg_map) if has_group() else []
    return {
        group.group_desc.removeprefix("mesh_"): group.size()
        for group in groups
        if group.group_desc.startswith("mesh_")
    }


def _has_an_agent() -> bool:
    """Tell whether torchrun started this process, and the process group is of all that it did."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return False
    return not has_group() or os.environ.get("WORLD_SIZE") == str(dist.get_world_size())


@functools.cache
def _agents_store(host: str, port: int, pid: int) -> dist.Store:
    return dist.TCPStore(host, port, timeout=_CONNECT_TIMEOUT)


def running_scaler() -> GradScaler | None:
    """Return the scaler of the backward pass that is running, if it has one."""
    return next((one.scaler for one in _passes), None)


def watch_scalers(kind: type[GradScaler] = GradScaler) -> None:
    """Wrap the ``scale`` of every class of scaler, since FSDP's does not call its parent's."""
    if kind not in _watched and "scale" in vars(kind):
        _watched.add(kind)
        kind.scale = _marking(kind.scale)  # type: ignore[method-assign]
    for subclass in kind.__subclasses__():
        watch_scalers(subclass)


def _marking(scale: Callable[..., Any]) -> Any:
    @functools.wraps(scale)
    def wrapper(self: GradScaler, *args: object, **kwargs: object) -> object:
        scaled = scale(self, *args, **kwargs)
        return _marked(self, scaled) if self.is_enabled() else scaled

    return wrapper


def _marked(scaler: GradScaler, scaled: torch.Tensor | Iterable[torch.Tensor]) -> object:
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
