"""Every use of a non-public interface of torch's loader.

They let a dataset collate a whole batch in one step. If this torch lacks one of them, importing
this module warns, and the loader collates row by row as it does for any dataset.
"""

from __future__ import annotations

import contextlib
import inspect
import pkgutil
import sys
import warnings
from typing import Any

import torch
from torch.utils.data import default_collate, get_worker_info

_missing: list[str] = []


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(f"torch.utils.data.{name}")
    except (ImportError, AttributeError):
        _missing.append(name.replace(":", ".").removesuffix(".__code__"))
        return None


_COLLATE = _find("_utils.collate:collate")
_HANDLERS = _find("_utils.collate:default_collate_fn_map")
if _HANDLERS and "default_collate_fn_map" not in inspect.unwrap(default_collate).__code__.co_names:
    _missing.append("default_collate that uses default_collate_fn_map")
    _HANDLERS = None
_FETCH = _find("_utils.fetch:_MapDatasetFetcher.fetch.__code__")
if _FETCH and "collate_fn" not in _FETCH.co_names:
    _missing.append("_utils.fetch._MapDatasetFetcher.collate_fn")
_CAN_COLLATE_BATCHES = not _missing
_SUBSET = _find("dataset:Subset.__getitems__.__code__")
_WORKER_LOOP = _find("_utils.worker:_worker_loop.__code__")

if _missing:
    warnings.warn(
        f"torch {torch.__version__} has no {' or '.join(_missing)} in torch.utils.data, so a "
        "DataLoader reads a DaskDataset more slowly"
        + ("" if _COLLATE and _HANDLERS else ", and needs a collate_fn for what torch cannot stack")
        + ". Upgrade dask-torch-data, or install an earlier torch.",
        RuntimeWarning,
        stacklevel=1,
    )


def collate(batch: Any, *, collate_fn_map: Any = None) -> Any:
    """Do what ``default_collate`` does, with other functions for some types of row."""
    return _COLLATE(batch, collate_fn_map=collate_fn_map) if _COLLATE else default_collate(batch)


def handlers() -> dict[Any, Any]:
    """Return the dict in which ``default_collate`` looks up a function for each type of row."""
    return _HANDLERS if _COLLATE and _HANDLERS else {}


def goes_to_default_collate() -> bool:
    """Tell whether the result of the calling ``__getitems__`` goes straight to ``default_collate``.

    In that case no other code sees the single rows, so the dataset need not build them.
    """
    frame: Any = sys._getframe(2)
    while frame and frame.f_code is _SUBSET:
        frame = frame.f_back
    if not (_CAN_COLLATE_BATCHES and frame and frame.f_code is _FETCH):
        return False
    return frame.f_locals["self"].collate_fn is default_collate


def goes_to_the_parent() -> bool:
    """Tell whether the collated batch goes straight from a loader worker to the main process.

    Call this only if `goes_to_default_collate` is true.
    """
    frame: Any = sys._getframe(2)
    while frame.f_code is not _FETCH:
        frame = frame.f_back
    return frame.f_back.f_code is _WORKER_LOOP


def collates_for_the_parent() -> bool:
    """Tell whether the calling collate function makes the whole batch of a loader worker."""
    frames: list[Any] = [sys._getframe(2)]  # collate, default_collate, fetch, the worker's loop
    while len(frames) < 4 and frames[-1].f_back:
        frames.append(frames[-1].f_back)
    if [frame.f_code for frame in frames[2:]] != [_FETCH, _WORKER_LOOP]:
        return False
    return _CAN_COLLATE_BATCHES and frames[2].f_locals["self"].collate_fn is default_collate


def show_as_the_workers_dataset(dataset: Any) -> None:
    """Make ``get_worker_info().dataset`` the user's dataset, where torch was given a wrapper."""
    with contextlib.suppress(AttributeError):
        object.__setattr__(get_worker_info(), "dataset", dataset)
