"""Decides which worker, local rank and GPU each rank gets. Nothing here touches a cluster."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from dask_torch_data._errors import LaunchError


@dataclass(frozen=True)
class Worker:
    address: str
    id: str  # tells a worker from its replacement at the same address
    host: str
    threads: int
    python: str
    has_torch: bool
    gpus: tuple[str, ...]  # as CUDA_VISIBLE_DEVICES names them; dask-cuda puts a worker's own first
    versions: dict[str, str | None] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Slot:
    """Where one rank runs."""

    worker: Worker
    backend: str
    threads: int
    environment: dict[str, str]


class TooFewGPUs(LaunchError):
    """More workers would solve this."""


def place(workers: Sequence[Worker], world_size: int | None, backend: str | None) -> list[Slot]:
    """Spread ranks evenly over ``workers``, numbered host by host, and return them in order."""
    with_gpus = [worker for worker in workers if worker.gpus]
    backend = backend or ("nccl" if with_gpus else "gloo")
    needs_gpus = "nccl" in backend.lower()
    usable = sorted(with_gpus if needs_gpus else workers, key=_natural_order)
    world_size = world_size or len(usable) or len(workers)

    chosen = _with_a_gpu_each(usable, world_size)
    if needs_gpus and len(chosen) < world_size:
        fewer = f"world_size={len(chosen)} or " if chosen else ""
        raise TooFewGPUs(
            f"NCCL needs a GPU for each rank, but there are {world_size} ranks and the Dask "
            f"workers' torch sees {len(chosen)} GPUs. Pass {fewer}backend='gloo'."
        )
    if not needs_gpus and (len(chosen) < world_size or len(with_gpus) < len(workers)):
        chosen = [(worker, "") for worker in itertools.islice(itertools.cycle(usable), world_size)]
    chosen.sort(key=lambda choice: _natural_order(choice[0]))
    return _number(chosen, backend)


def _natural_order(worker: Worker) -> tuple[str, int, str]:
    """Sort by host and then by own GPU, with GPU 2 before GPU 10."""
    own = worker.gpus[0] if worker.gpus else ""
    return worker.host, len(own), own + worker.address


def _with_a_gpu_each(workers: Sequence[Worker], count: int) -> list[tuple[Worker, str]]:
    """Let the workers take turns at their first free GPU, until ``count`` are taken or none is."""
    taken: dict[tuple[str, str], Worker] = {}
    for _ in range(max((len(worker.gpus) for worker in workers), default=0)):
        for worker in workers:
            free = [gpu for gpu in worker.gpus if (worker.host, gpu) not in taken]
            if free and len(taken) < count:
                taken[worker.host, free[0]] = worker
    return [(worker, gpu) for (_, gpu), worker in taken.items()]


def _number(chosen: list[tuple[Worker, str]], backend: str) -> list[Slot]:
    hosts = [list(group) for _, group in itertools.groupby(chosen, lambda choice: choice[0].host)]
    sharing = Counter(worker for worker, _ in chosen)
    slots: list[Slot] = []
    for node, local in enumerate(hosts):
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
                "GROUP_WORLD_SIZE": len(hosts),
            }
            if gpu:  # one list for the host, so that cuda:LOCAL_RANK is each rank's own
                variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpu for _, gpu in local)
            environment = {name: str(value) for name, value in variables.items()}
            threads = max(1, worker.threads // sharing[worker])
            slots.append(Slot(worker, backend, threads, environment))
    return slots
