"""Between how many ranks the rows are split, and which of them this process is."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from dask_torch_data._arguments import whole_number
from dask_torch_data._compat.torch_job import has_group, mesh_dimensions

_MOST_RANKS = 2**31 - 1  # the limit of a torch process group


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


def ranks_of(mesh: Any) -> Ranks:
    """Return the ranks of a ``DeviceMesh`` or a process group."""
    if isinstance(mesh, dist.device_mesh.DeviceMesh):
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
