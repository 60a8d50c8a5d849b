"""Decides which worker, local rank and GPU each rank gets. Nothing here touches a cluster."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dask_torch_data._errors import LaunchError


class GPU(NamedTuple):
    name: str  # in one worker's CUDA_VISIBLE_DEVICES. Every Slurm job calls its first GPU "0"
    uuid: str


@dataclass(frozen=True)
class Worker:
    address: str
    id: str  # tells a worker from its replacement at the same address
    host: str
    threads: int
    python: str
    has_torch: bool
    gpus: tuple[GPU, ...]  # dask-cuda puts a worker's own first
    versions: dict[str, str | None] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Slot:
    """Where one rank runs."""

    worker: Worker
    backend: str
    threads: int
    environment: dict[str, str]


Choice = tuple[Worker, GPU | None]


class TooFewGPUs(LaunchError):
    """More workers would solve this."""


def place(workers: Sequence[Worker], world_size: int | None, backend: str | None) -> list[Slot]:
    """Spread ranks evenly over ``workers``, numbered host by host, and return them in order."""
    with_gpus = [worker for worker in workers if worker.gpus]
    backend = backend or ("nccl" if with_gpus else "gloo")
    needs_gpus = "nccl" in backend.lower()
    usable = sorted(with_gpus if needs_gpus else workers, key=_natural_order)

    chosen = _with_a_gpu_each(usable, world_size or len(usable))
    world_size = world_size or (len(chosen) if needs_gpus else 0) or len(workers)
    if needs_gpus and len(chosen) < world_size:
        fewer = f"world_size={len(chosen)} or " if chosen else ""
        raise TooFewGPUs(
            f"NCCL needs a GPU for each rank, but there are {world_size} ranks and the Dask "
            f"workers' torch sees {len(chosen)} GPUs. Pass {fewer}backend='gloo'."
        )
    if not needs_gpus and (len(chosen) < world_size or len(with_gpus) < len(workers)):
        chosen = [(usable[rank % len(usable)], None) for rank in range(world_size)]
    chosen.sort(key=lambda choice: _natural_order(choice[0]))
    return _number(chosen, backend)


def _natural_order(worker: Worker) -> tuple[str, int, str]:
    """Sort by host and then by own GPU, with GPU 2 before GPU 10."""
    own = worker.gpus[0].name if worker.gpus else ""
    return worker.host, len(own), own + worker.address


def _with_a_gpu_each(workers: Sequence[Worker], count: int) -> list[Choice]:
    """Let the workers take turns at their first free GPU, until ``count`` are taken or none is."""
    taken: dict[str, Choice] = {}
    for _ in range(max((len(worker.gpus) for worker in workers), default=0)):
        for worker in workers:
            free = [gpu for gpu in worker.gpus if gpu.uuid not in taken]
            if free and len(taken) < count:
                taken[free[0].uuid] = worker, free[0]
    return list(taken.values())


def _nodes(chosen: list[Choice]) -> Iterator[list[Choice]]:
    """Group the ranks that can share one ``CUDA_VISIBLE_DEVICES``, usually all those of a host.

    Workers that do not number a host's GPUs alike are in separate jobs or containers, and cannot
    open each other's GPUs. Then only workers that see the same GPUs are one node.
    """
    for _, group in itertools.groupby(chosen, lambda choice: choice[0].host):
        local = list(group)
        alike = _numbered_alike({seen for worker, gpu in local if gpu for seen in worker.gpus})
        nodes: dict[frozenset[GPU], list[Choice]] = {}
        for worker, gpu in local:
            nodes.setdefault(frozenset(() if alike else worker.gpus), []).append((worker, gpu))
        yield from nodes.values()


def _numbered_alike(gpus: set[GPU]) -> bool:
    numbers = {gpu.name for gpu in gpus if gpu.name.isdigit()}
    return len(gpus) == len(numbers) == len({gpu.uuid for gpu in gpus})


def _number(chosen: list[Choice], backend: str) -> list[Slot]:
    nodes = list(_nodes(chosen))
    sharing = Counter(worker for worker, _ in chosen)
    slots: list[Slot] = []
    for node, local in enumerate(nodes):
        for local_rank, (worker, gpu) in enumerate(local):
            variables: dict[str, object] = {
                "RANK": len(slots),
                "ROLE_RANK": len(slots),
                "ROLE_NAME": "default",
                "WORLD_SIZE": len(chosen),
                "ROLE_WORLD_SIZE": len(chosen),
                "LOCAL_RANK": local_rank,
                "LOCAL_WORLD_SIZE": len(local),
                "GROUP_RANK": node,
                "GROUP_WORLD_SIZE": len(nodes),
            }
            if gpu:  # one list for the node, so that cuda:LOCAL_RANK is each rank's own
                variables["CUDA_VISIBLE_DEVICES"] = ",".join(one.name for _, one in local if one)
            environment = {name: str(value) for name, value in variables.items()}
            threads = max(1, worker.threads // sharing[worker])
            slots.append(Slot(worker, backend, threads, environment))
    return slots
