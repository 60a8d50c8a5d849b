"""Checks that all ranks passed matching arguments before any of them starts a collective."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def device_for(group: Any, values: Iterable[Any]) -> torch.device:
    """Return a device that the group's backend takes tensors from, the CPU if possible.

    Otherwise it is the device that the group is bound to, or that of the first suitable tensor
    among ``values``. Torch's current device comes last, since it is GPU 0 unless a rank has set it.
    """
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    group = group or dist.group.WORLD
    bound = group.bound_device_id
    devices = (value.device for value in values if isinstance(value, torch.Tensor))
    return bound or next((one for one in devices if one.type in kinds), torch.device(kinds[0]))


@dataclass
class Arguments:
    """One rank's arguments to a collective."""

    entries: list[str] = field(default_factory=list)  # must be the same on all ranks
    weight: float = 1.0
    total_weight: float = 1.0  # over all ranks, known once they agree
    device: torch.device | None = None  # for the collective's tensors, if there is a process group


@contextlib.contextmanager
def checked_on_all_ranks(caller: str, group: Any, values: Iterable[Any]) -> Iterator[Arguments]:
    """Check and record the arguments in this block. Then all ranks go on, or all raise.

    A rank that raised on its own would leave the others waiting for it. The ranks
    communicate on the device of ``values``: see `device_for`.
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
        arguments.device = device = device_for(group, values)
        try:
            yield arguments
        except Exception as error:
            _compare(caller, Arguments([f"failed: {error}"], device=device), group, failed=True)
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
    device = arguments.device
    mine = torch.tensor([fingerprint, arguments.weight], dtype=torch.float64, device=device)
    fingerprints, weights = _gather(mine, group).T.tolist()
    arguments.total_weight = sum(weights)
    if len(set(fingerprints)) == 1:
        return None

    reports = _gather_objects((dist.get_rank(), failed, arguments.entries), device, group)
    for rank, has_failed, entries in reports:
        if has_failed:
            return f"{caller} on rank {rank} {entries[0]}"
    rank, _, theirs = next(report for report in reports if report[2] != arguments.entries)
    return (
        f"{caller} needs the same names, shapes and options on every rank, but only rank "
        f"{dist.get_rank()} has {_only(arguments.entries, theirs)} and only rank {rank} has "
        f"{_only(theirs, arguments.entries)}. Make the same call on all ranks."
    )


def _gather(mine: torch.Tensor, group: Any) -> torch.Tensor:
    gathered = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, mine, group=group)
    return torch.stack(gathered)


def _gather_objects(mine: Any, device: torch.device | None, group: Any) -> list[Any]:
    """Like torch's ``all_gather_object``, which always uses the current device."""
    text = json.dumps(mine).encode()
    longest = int(_gather(torch.tensor([len(text)], device=device), group).max())
    padded = torch.tensor(list(text.ljust(longest)), dtype=torch.uint8, device=device)
    return [json.loads(bytes(row)) for row in _gather(padded, group).tolist()]


def _only(entries: list[str], others: list[str]) -> str:
    return f"[{', '.join(sorted(set(entries) - set(others))[:10])}]"
