"""Checks that all ranks passed matching arguments before any of them starts a collective."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def device_for(group: Any) -> torch.device:
    """Return a device that the group's backend takes tensors from, the CPU if possible."""
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return torch.device("cpu" if "cpu" in kinds else kinds[0])


@dataclass
class Arguments:
    """One rank's arguments to a collective."""

    entries: list[str] = field(default_factory=list)  # must be the same on all ranks
    weight: float = 1.0
    total_weight: float = 1.0  # over all ranks, known once they agree


@contextlib.contextmanager
def checked_on_all_ranks(caller: str, group: Any) -> Iterator[Arguments]:
    """Check and record the arguments in this block. Then all ranks go on, or all raise.

    A rank that raised on its own would leave the others waiting for it.
    """
    arguments = Arguments()
    if not in_process_group():
        yield arguments
        arguments.total_weight = arguments.weight
    elif dist.get_rank(group) < 0:
        raise ValueError(
            f"{caller} must be called only by the ranks in group, but rank {dist.get_rank()} is "
            "not one of them. Skip the call on this rank."
        )
    else:
        try:
            yield arguments
        except Exception as error:
            _compare(caller, Arguments([f"failed: {error}"]), group, failed=True)
            raise
        if difference := _compare(caller, arguments, group, failed=False):
            raise ValueError(difference)
    if arguments.total_weight == 0:
        raise ValueError(
            f"{caller} needs a weight above 0 on some rank, but all weights are 0. "
            "Pass each rank's number of samples."
        )


def _compare(caller: str, arguments: Arguments, group: Any, *, failed: bool) -> str | None:
    """Set the total weight, and say how the ranks differ if they do."""
    digest = hashlib.sha256(repr(arguments.entries).encode()).digest()
    fingerprint = int.from_bytes(digest[:6])  # 48 bits are exact in a float64
    mine = torch.tensor(
        [fingerprint, arguments.weight], dtype=torch.float64, device=device_for(group)
    )
    gathered = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, mine, group=group)
    fingerprints, weights = torch.stack(gathered).T.tolist()
    arguments.total_weight = sum(weights)
    if len(set(fingerprints)) == 1:
        return None

    reports: list[Any] = [None] * len(gathered)
    dist.all_gather_object(reports, (dist.get_rank(), failed, arguments.entries), group=group)
    for rank, has_failed, entries in reports:
        if has_failed:
            return f"{caller} on rank {rank} {entries[0]}"
    rank, _, theirs = next(report for report in reports if report[2] != arguments.entries)
    return (
        f"{caller} needs the same names, shapes and options on every rank, but only rank "
        f"{dist.get_rank()} has {_only(arguments.entries, theirs)} and only rank {rank} has "
        f"{_only(theirs, arguments.entries)}. Make the same call on all ranks."
    )


def _only(entries: list[str], others: list[str]) -> str:
    return f"[{', '.join(sorted(set(entries) - set(others))[:10])}]"
