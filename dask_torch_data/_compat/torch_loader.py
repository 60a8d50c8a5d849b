"""Every use of a non-public interface of torch's loader.

They let a dataset collate a whole batch in one step, where the stock loader would go row by row.
"""

from __future__ import annotations

import sys
from typing import Any

from torch.utils.data import Subset, default_collate, get_worker_info
from torch.utils.data._utils import fetch, worker
from torch.utils.data._utils.collate import collate, default_collate_fn_map

__all__ = ["collate", "default_collate_fn_map"]

_FETCH = fetch._MapDatasetFetcher.fetch.__code__
_SUBSET = Subset.__getitems__.__code__
_WORKER_LOOP = worker._worker_loop.__code__


def fetcher_that_collates() -> Any:
    """Return the loader's frame if the calling ``__getitems__`` returns to ``default_collate``.

    In that case no other code sees the single rows, so the dataset need not build them.
    """
    frame: Any = sys._getframe(1).f_back
    while frame and frame.f_code is _SUBSET:
        frame = frame.f_back
    return frame if _collates(frame) else None


def returns_to_the_parent(fetcher: Any) -> bool:
    """Tell whether that frame's batch goes straight from a loader worker to the main process."""
    return fetcher.f_back.f_code is _WORKER_LOOP


def collates_for_the_parent() -> bool:
    """Tell whether the calling collate function makes the whole batch of a loader worker."""
    frame: Any = sys._getframe(1)
    for _ in ("collate", "default_collate", "fetch"):
        frame = frame and frame.f_back
    return _collates(frame) and returns_to_the_parent(frame)


def show_as_the_workers_dataset(dataset: Any) -> None:
    """Make ``get_worker_info().dataset`` the user's dataset, where torch was given a wrapper."""
    object.__setattr__(get_worker_info(), "dataset", dataset)


def _collates(frame: Any) -> bool:
    is_fetcher = frame is not None and frame.f_code is _FETCH
    return is_fetcher and frame.f_locals["self"].collate_fn is default_collate
