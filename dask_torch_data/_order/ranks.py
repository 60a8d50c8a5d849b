"""Which rank this process is, and the check that all ranks run the same epoch of the same data.

A rank that begins an epoch adds its number to a list in the job's key-value store, under a digest
of all that. The epoch ends only once the list is whole. There is no collective call, so a step
never waits, and any rank may look at a few batches alone.

Each rank also keeps a status there, which tells the others what it runs, and whether it is itself
waiting for them or has left. Only those two make it certain that a rank will never come.
"""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import hashlib
import json
import logging
import os
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypedDict, TypeVar

import psutil
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from dask_torch_data._arguments import whole_number
from dask_torch_data._compat.torch import (
    has_group,
    has_store,
    job_store,
    job_timeout,
    mesh_dimensions,
)
from dask_torch_data._process import DaemonExecutor

_MOST_RANKS = 2**31 - 1  # the limit of a torch process group

logger = logging.getLogger(__name__)

T = TypeVar("T")

Mesh = DeviceMesh | dist.ProcessGroup

_STORE_TIMEOUT = 2.0  # seconds; the process that hosts the store may be frozen
_WARNING_SECONDS = 5.0
_MOST_ASKED = 4  # missing ranks whose status is read

_RULE = "Every rank must run a split epoch alike, or rows are missed and repeated"
_REMEDIES = {
    "data": "have different data. Give every random step, such as sample, the same seed on all "
    "ranks, or publish the data once, before the job starts, and open it by name.",
    "selection": "have different subsets of the data. Make the subset in the same way on all "
    "ranks, and give random_split a generator with a fixed seed.",
}

# For each process group, how often this rank has begun and ended the epoch with each digest.
_counts: weakref.WeakKeyDictionary[object, Counter[tuple[str, str]]] = weakref.WeakKeyDictionary()
_put_off: contextvars.ContextVar[list[Agreement]] = contextvars.ContextVar("put_off")


class Ranks(NamedTuple):
    """``members`` has the job's own number for each of the ranks, if that is known."""

    rank: int
    size: int
    members: Sequence[int] | None


_told: Ranks | None = None


def tell(ranks: Ranks | None) -> None:
    """Say which ranks need different rows, for every sampler that is not told by its arguments."""
    global _told
    _told = ranks


def rank_and_size() -> tuple[int, int]:
    """Return this process's place: from the process group, else the environment, else 0 of 1."""
    if has_group():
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


def find_ranks(rank: int | None, size: int | None) -> Ranks:
    """Fill in from the job what is not given."""
    if size == 1 and not rank:
        return Ranks(0, 1, None)
    if _told and rank is size is None:
        return _told
    own_rank, own_size = rank_and_size()
    if size is None and rank not in (None, own_rank):
        raise ValueError(
            f"rank without num_replicas must be the job's own, but it is {rank} and this process "
            f"is rank {own_rank} of {own_size}. Pass both rank and num_replicas, or neither."
        )
    rank = own_rank if rank is None else rank
    size = whole_number("num_replicas", own_size if size is None else size, 1, _MOST_RANKS)
    if rank >= size:
        raise ValueError(
            f"rank must be in the interval [0, {size - 1}] for num_replicas={size}, but it is "
            f"{rank}. Pass both rank and num_replicas, or neither. Ranks count from 0."
        )
    return Ranks(rank, size, range(size) if (rank, size) == (own_rank, own_size) else None)


def ranks_of(mesh: Mesh) -> Ranks:
    """Return the ranks of a ``DeviceMesh`` or a process group."""
    if isinstance(mesh, DeviceMesh):
        members = mesh.mesh.flatten().tolist()
    elif isinstance(mesh, dist.ProcessGroup):
        members = dist.get_process_group_ranks(mesh)
    else:
        raise TypeError(
            f"mesh must be a DeviceMesh or a process group that this rank is in, but it is "
            f"{mesh!r:.80}. Pass the ranks that need different rows, such as mesh['dp']."
        )
    if (rank := dist.get_rank()) not in members:
        raise ValueError(
            f"mesh must have this rank in it, but this is rank {rank} and the mesh has the ranks "
            f"{members}. Pass this rank's own mesh."
        )
    return Ranks(members.index(rank), len(members), members)


def refuse_to_ignore_a_mesh() -> None:
    size, dimensions = rank_and_size()[1], mesh_dimensions()
    if not _told and any(own < size for own in dimensions.values()):
        raise ValueError(
            f"Ranks that share one copy of a model need the same rows, and this job of {size} "
            f"ranks has a device mesh with the dimensions {dimensions}, but the loader was not "
            "told which ranks need different rows. Pass those, as in mesh=mesh['dp'], or the whole "
            "mesh if all of them do."
        )


class _Status(TypedDict, total=False):
    """What a rank tells the others."""

    epoch: dict[str, object]  # the last that it has begun
    awaited: str  # the key of the list that it is waiting for
    awaits: list[int]  # the ranks of that list
    is_stuck: bool  # set by a rank that it waits for, which has given up waiting for it
    has_left: bool


class Agreement:
    """One rank's part in one epoch. Making it says that the rank has begun.

    Parameters
    ----------
    epoch : dict
        What must be equal: digests of the ``data`` and the ``selection``, and then the options.
    chunks : str
        A digest of the data's chunks, which may differ although the rows do not.
    is_set : bool
        Whether ``set_epoch`` chose the epoch, and not a loader's own count.
    """

    def __init__(self, ranks: Ranks, epoch: dict[str, object], chunks: str, is_set: bool) -> None:
        self._ranks, self._epoch, self._is_set = ranks, epoch, is_set
        self._digest = _digest(ranks, epoch)
        self._counts = _counts.setdefault(dist.group.WORLD if has_group() else dist, Counter())
        self._counts[self._digest, "begun"] += 1
        self._began, self._has_warned = time.monotonic(), False
        self._list = f"{self._digest}/{self._counts[self._digest, 'begun']}"
        _set_status({"epoch": epoch})
        _ask(lambda store: store.append(self._list, f"{ranks.rank},"))  # type: ignore[attr-defined]
        first = _ask(lambda store: store.compare_set(f"{self._list}/chunks", "", chunks))
        if first and first.decode() != chunks:
            warnings.warn(
                f"{_RULE}, but the ranks' data has different chunks or Dask keys, so it may be "
                "different data. Publish it once, and open it by name.",
                stacklevel=1,
            )
        atexit.unregister(_leave)
        atexit.register(_leave)

    def check(self) -> None:
        """In mid-epoch, warn once if this rank has been running it alone."""
        if time.monotonic() - self._began > _WARNING_SECONDS:
            self._began = float("inf")
            if missing := self._missing(self._next_list()):
                self._warn(missing)

    def finish(self) -> None:
        """Wait until all ranks have begun. Raise if one never will."""
        if (put_off := _put_off.get(None)) is not None:
            return put_off.append(self)
        if "epoch" in self._epoch and self._ranks.members:
            self._check_the_count()
        if self._missing(awaited := self._next_list()):
            awaits = list(self._ranks.members or ())
            _set_status({"epoch": self._epoch, "awaited": awaited, "awaits": awaits})
            try:
                self._wait(awaited)
            finally:
                _set_status({"epoch": self._epoch})
        self._counts[self._digest, "ended"] += 1

    def _check_the_count(self) -> None:
        """Compare the number of each rank's first, second or later epoch that ran to its end.

        A loader also counts one that was broken off, so after that a rank may be ahead for good.
        """
        series = _digest(self._ranks, {**self._epoch, "epoch": None, "the start": None})
        self._counts[series, "ended"] += 1
        key = f"{series}/{_attempt()}/{self._counts[series, 'ended']}"
        rank, epoch = rank_and_size()[0], self._epoch["epoch"]
        own = json.dumps([rank, epoch, self._is_set])
        other, theirs, is_set = json.loads(
            _ask(lambda store: store.compare_set(key, "", own)) or own
        )
        if theirs != epoch and not (is_set and self._is_set):
            raise ValueError(
                f"{_RULE}, but rank {rank} ran epoch {epoch} where rank {other} ran epoch "
                f"{theirs}. A loader counts a look at several batches, or an epoch that was broken "
                "off, as an epoch. Look through another loader with num_replicas=1, or call "
                "set_epoch on all ranks before each epoch."
            )

    def _next_list(self) -> str:
        """Each rank must have begun this epoch as often as this one has run it to its end."""
        return f"{self._digest}/{self._counts[self._digest, 'ended'] + 1}"

    def _wait(self, awaited: str) -> None:
        began, timeout, members = time.monotonic(), job_timeout(), self._ranks.members
        while missing := self._missing(awaited):
            if (waited := time.monotonic() - began) > _WARNING_SECONDS:
                self._warn(missing)
                if members is None:  # the other shares may be meant for other jobs
                    return
            if waited > timeout:
                raise ValueError(f"{_RULE}, but after {timeout:.0f} s {self._problem(missing[0])}")
            for rank in missing[:_MOST_ASKED] if members and waited > 1 else ():
                if self._will_not_come(rank) and rank in self._missing(awaited):
                    raise ValueError(f"{_RULE}, but {self._problem(rank)}")
            time.sleep(min(0.001 + waited / 4, 1))

    def _will_not_come(self, rank: int) -> bool:
        status, own = self._status_of(rank), rank_and_size()[0]
        if status.get("has_left") or self._status_of(self._ranks.rank).get("is_stuck"):
            return True
        if own not in (awaits := status.get("awaits", ())):
            return False
        if (begun := _begun(status["awaited"])) is None or awaits.index(own) in begun:
            return False
        # It waits for this rank too. Tell it, since this one will not be waiting any more.
        _set_status({**status, "is_stuck": True}, self._in_job(rank))
        return True

    def _missing(self, key: str) -> list[int]:
        begun = _begun(key)
        return [] if begun is None else sorted(set(range(self._ranks.size)) - begun)

    def _in_job(self, rank: int) -> int:
        return self._ranks.members[rank] if self._ranks.members else rank

    def _status_of(self, rank: int) -> _Status:
        status = json.loads(_get(f"status/{self._in_job(rank)}") or "{}")
        # torchrun keeps the store when it restarts the ranks.
        is_ours = status.get("attempt") == _attempt()
        return status if is_ours and status["time"] > psutil.Process().create_time() else {}

    def _warn(self, missing: list[int]) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{_RULE}, but so far {self._problem(missing[0])}", stacklevel=1)

    def _problem(self, rank: int) -> str:
        other, this = (f"rank {self._in_job(one)}" for one in (rank, self._ranks.rank))
        mine, theirs = self._epoch, self._status_of(rank).get("epoch") or {}
        problem = (
            f"{other} has not begun this one. To read all rows on one rank, pass num_replicas=1."
        )
        if not (key := next((key for key in mine if theirs.get(key, mine[key]) != mine[key]), "")):
            return problem
        if key in _REMEDIES:
            return f"{problem} If it is meant to be running it, {other} and {this} {_REMEDIES[key]}"
        return (
            f"{problem} If it is meant to be running it, {key} is {theirs[key]!r} on {other} and "
            f"{mine[key]!r} on {this}. Pass the same arguments, and call set_epoch and "
            "load_state_dict alike, on all ranks."
        )


def needs_agreement(ranks: Ranks) -> bool:
    return ranks.size > 1 and has_store()


@contextlib.contextmanager
def put_off(agreements: list[Agreement]) -> Iterator[None]:
    """While a sampler is drawn ahead of its loader, list the epochs that end, and do not wait."""
    token = _put_off.set(agreements)
    try:
        yield
    finally:
        _put_off.reset(token)


def _digest(ranks: Ranks, epoch: dict[str, object]) -> str:
    described = json.dumps([epoch, ranks.size, list(ranks.members or ())]).encode()
    return hashlib.sha256(described).hexdigest()[:16]


def _begun(key: str) -> set[int] | None:
    text = _get(key)
    return None if text is None else set(map(int, text.split(",")[:-1]))


def _get(key: str) -> str | None:
    return _ask(lambda store: store.get(key).decode() if store.check([key]) else "")


def _set_status(status: _Status, rank: int | None = None) -> None:
    key = f"status/{rank_and_size()[0] if rank is None else rank}"
    _ask(lambda store: store.set(key, _stamped(status)))


def _stamped(status: _Status) -> str:
    return json.dumps({**status, "time": time.time(), "attempt": _attempt()})


def _leave() -> None:
    """Python starts no thread at exit, so this asks the store itself."""
    with contextlib.suppress(RuntimeError):
        if has_store():
            _store().set(f"status/{rank_and_size()[0]}", _stamped({"has_left": True}))


def _attempt() -> str:
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "")


def _store() -> dist.Store:
    return dist.PrefixStore("dask-torch-data", job_store())


def _ask(request: Callable[[dist.Store], T]) -> T | None:
    """Return ``None`` if the store does not answer, as when its host has finished and left."""
    thread = DaemonExecutor(1, "ranks")
    try:
        return thread.submit(lambda: request(_store())).result(_STORE_TIMEOUT)
    except (RuntimeError, TimeoutError):
        logger.debug("The job's store did not answer", exc_info=True)
        return None
    finally:
        thread.shutdown(wait=False)
