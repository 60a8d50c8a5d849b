"""Checks that the ranks of one job split the same data, in the same order.

The first rank to start an iteration leaves a description of it in the job's key-value store, and
the others compare theirs with it. There is no collective call, so a rank may iterate alone.

A program has several samplers, and not every rank need make or run all of them. So two iterations
are compared only if the same lines of code made their samplers and started them.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import sys
import threading
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import psutil
import torch.distributed as dist

from dask_torch_data._compat.torch_job import has_store, job_store

logger = logging.getLogger(__name__)

_STORE_TIMEOUT = 2.0  # seconds; the process that hosts the store may be frozen

_samplers_made_at: Counter[str] = Counter()


class RankCheck:
    """The check for one sampler. Make it when the sampler is made."""

    def __init__(self) -> None:
        site = _call_site()
        _samplers_made_at[site] += 1
        self._sampler = f"{site}-{_samplers_made_at[site]}"
        self._checked: set[str] = set()

    def run(self, rank: int, ranks: int, describe: Callable[[], dict[str, Any]]) -> None:
        """Raise or warn if another rank began this iteration differently.

        ``describe()`` gives the ``names`` that the dataset reads, digests of its ``data`` and of
        the ``selection`` of rows, the ``order`` as a dict of options, and the ``epoch``.
        """
        if ranks == 1 or not has_store():
            return
        key = f"dask-torch-data/{self._sampler}/{_call_site()}/{ranks}"
        if key in self._checked:
            return
        mine = {**describe(), "rank": rank, "time": time.time()}
        theirs = _first_description(key, mine)
        if theirs and theirs["rank"] != rank:
            _compare(theirs, mine, whole_job=(rank, ranks) == rank_and_size())
        self._checked.add(key)


def rank_and_size() -> tuple[int, int]:
    """Return this process's place: from the process group, else the environment, else 0 of 1."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    rank, ranks = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if not rank or not ranks:  # Lightning's launcher sets WORLD_SIZE alone
        return 0, 1
    if not (rank.isdecimal() and ranks.isdecimal() and int(rank) < int(ranks)):
        raise ValueError(
            f"RANK must be a whole number below WORLD_SIZE, but the environment has RANK={rank!r} "
            f"and WORLD_SIZE={ranks!r}. Correct them, or pass rank and num_replicas."
        )
    return int(rank), int(ranks)


def _compare(theirs: dict[str, Any], mine: dict[str, Any], *, whole_job: bool) -> None:
    other, this = f"rank {theirs['rank']}", f"rank {mine['rank']}"
    if theirs["data"] != mine["data"]:
        certain = bool(mine["names"]) and theirs["names"] == mine["names"]
        problem = f"{other} and {this} have different data. " + (
            f"They opened {' and '.join(mine['names'])} before and after it was overwritten. "
            "Publish the data before the job starts."
            if certain
            else "Give every random step, such as sample, the same seed on all ranks, or publish "
            "the data once and open it by name."
        )
    elif theirs["selection"] != mine["selection"]:
        certain = False
        problem = (
            f"{other} and {this} have different subsets of the data. Make the subset in the same "
            "way on all ranks, and give random_split a generator with a fixed seed."
        )
    elif theirs["order"] != mine["order"]:
        certain = True
        option = next(
            key for key, value in mine["order"].items() if theirs["order"].get(key) != value
        )
        problem = (
            f"{option} is {theirs['order'].get(option)!r} on {other} and {mine['order'][option]!r} "
            f"on {this}. Pass the sampler the same arguments on all ranks."
        )
    elif theirs["epoch"] != mine["epoch"]:
        certain = False
        problem = (
            f"the epoch is {theirs['epoch']} on {other} and {mine['epoch']} on {this}. Call "
            "set_epoch and load_state_dict on all ranks alike."
        )
    else:
        return
    message = (
        f"Ranks must split one order of one dataset, or rows are missed and repeated, but {problem}"
    )
    if certain and whole_job:  # otherwise the two may belong to different groups of ranks
        raise ValueError(message)
    warnings.warn(message, stacklevel=2)


def _first_description(key: str, mine: dict[str, Any]) -> dict[str, Any] | None:
    """Return the description that is in the store, which is ``mine`` if there was none."""
    found = []

    def exchange() -> None:
        try:
            store, text = job_store(_STORE_TIMEOUT), json.dumps(mine)
            stored = store.compare_set(key, "", text).decode()
            # torchrun keeps the store when it restarts the ranks.
            if json.loads(stored)["time"] < psutil.Process().create_time():
                stored = store.compare_set(key, stored, text).decode()
            found.append(json.loads(stored))
        except RuntimeError:  # the store's host has finished its work and left
            logger.debug("The job's store did not answer", exc_info=True)
        except AttributeError as error:
            warnings.warn(
                f"This torch has no store in the usual place ({error}), so nothing checks that the "
                "ranks split the same order. Upgrade dask-torch-data.",
                RuntimeWarning,
                stacklevel=1,
            )

    thread = threading.Thread(target=exchange, name="torch-data-rank-check", daemon=True)
    thread.start()
    thread.join(_STORE_TIMEOUT)
    return found[0] if found else None


def _call_site() -> str:
    """Return a digest of the call stack, without the paths, which may differ between hosts."""
    calls = [(frame.f_code.co_name, line) for frame, line in traceback.walk_stack(sys._getframe())]
    return hashlib.sha256(repr(calls).encode()).hexdigest()[:16]
