"""Every use of a non-public interface of torch's loader, each pinned by a test."""

from __future__ import annotations

import sys
from typing import Any

from torch.utils.data import Subset, default_collate
from torch.utils.data._utils.collate import collate, default_collate_fn_map
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data._utils.worker import _worker_loop

__all__ = ["collate"]

_FETCH = _MapDatasetFetcher.fetch.__code__
_FORWARD = Subset.__getitems__.__code__


def handlers() -> dict[Any, Any]:
    """Return the table by which ``default_collate`` treats each type of row."""
    return default_collate_fn_map


def goes_to_default_collate() -> bool:
    """Tell whether the result of the calling ``__getitems__`` goes straight to ``default_collate``.

    Then nobody sees the rows, so they need not be made. Anyone else gets a real list of them.
    """
    frame: Any = sys._getframe(2)
    while frame and frame.f_code is _FORWARD:
        frame = frame.f_back
    return frame and frame.f_code is _FETCH and frame.f_locals["self"].collate_fn is default_collate


def goes_to_the_parent() -> bool:
    """Tell whether what ``default_collate`` then gives is only pickled, by a loader worker."""
    frame: Any = sys._getframe(2)
    while frame.f_code is not _FETCH:
        frame = frame.f_back
    return frame.f_back.f_code is _worker_loop.__code__
