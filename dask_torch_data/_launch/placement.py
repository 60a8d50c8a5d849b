"""Gives each rank a worker, a local rank and a GPU, and says why a group of ranks failed."""

from __future__ import annotations

import itertools
import signal
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from distributed import Client
from distributed.comm import get_address_host

from dask_torch_data import _config
from dask_torch_data._cluster.client import report_no_workers
from dask_torch_data._compat.client import time_limit
from dask_torch_data._errors import DataUnavailableError, LaunchError
from dask_torch_data._shipped.launch.task import describe
from dask_torch_data._shipping import ByValue

_STAGES = {
    "run": "failed with {}",
    "load": "could not load the function and its arguments ({}). "
    "Install the packages that they use on the Dask workers.",
    "return": "returned a value that cannot be pickled ({}). "
    "Return plain data, such as a state_dict.",
}

POLL_SECONDS = 0.25
REPLACEMENT_SECONDS = 10  # how long a restart waits for a lost worker that it can do without


@dataclass(eq=False)
class Failure(Exception):
    """What ended one attempt."""

    message: str
    rank: int | None = None
    traceback: str = ""
    secondary: bool = False  # it looks like the effect of another failure
    final: bool = False  # a restart would not help

    def error(self, restarts: int = 0) -> LaunchError:
        after = f"It was the last of {restarts + 1} attempts." if restarts else ""
        parts = (self.message, after, self.traceback.rstrip())
        return LaunchError("\n\n".join(filter(None, parts)), self.rank, self.traceback)


def cluster_lost() -> DataUnavailableError:
    return DataUnavailableError(
        "The launch lost its Dask cluster, which was closed, restarted, cut off or frozen. "
        "The ranks stop by themselves. Connect to a running cluster and launch again."
    )


def from_event(event: dict[str, Any], rank: int | None, address: str) -> Failure:
    """Describe a ``raised``, ``exited``, ``crashed`` or ``lost`` event from a worker."""
    who = "The rendezvous store" if rank is None else f"Rank {rank}"
    if event["kind"] == "lost":
        return Failure(
            f"{who} was lost with its Dask worker {address}. "
            "See that worker's log; max_restarts= lets a launch outlive a worker.",
            rank,
            secondary=rank is None,  # rank 0 is lost with the store, and is the one to name
        )
    who = f"{who} (on {address})"
    if event["kind"] == "crashed":
        return Failure(f"{who} could not be run: {event['error']}", rank, event["traceback"])
    if event["kind"] == "raised":
        what = _STAGES[event["stage"]].format(event["error"])
        final = event["stage"] != "run"
        return Failure(f"{who} {what}", rank, event["traceback"], event["secondary"], final)
    if (code := event["code"]) >= 0:
        return Failure(f"{who} exited with code {code} before it finished. See its output.", rank)
    name = {number: number.name for number in signal.Signals}.get(-code, f"signal {-code}")
    hint = "Its host may be out of memory." if name == "SIGKILL" else "See its output."
    # Both gloo and NCCL may abort a process that has lost a peer.
    return Failure(f"{who} was killed by {name}. {hint}", rank, secondary=name == "SIGABRT")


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


def find_slots(
    client: Client, world_size: int | None, backend: str | None, before: list[Slot], deadline: float
) -> list[Slot]:
    """Place the ranks once there are workers. ``before`` is where the last attempt had them."""
    timeout = _config.seconds("timeout")
    start = time.monotonic()
    while time.monotonic() < deadline:
        workers = _describe_workers(client, timeout, deadline)
        waited = time.monotonic() - start
        complete = len(workers) >= len({slot.worker for slot in before})
        if workers and (complete or waited > min(timeout, REPLACEMENT_SECONDS)):
            try:
                return place(workers, world_size, backend)
            except TooFewGPUs as error:
                if not before or waited > timeout:
                    raise LaunchError(str(error)) from None
        elif waited > timeout:
            raise LaunchError(
                f"Ranks run beside Dask workers, but the cluster had none for {timeout:g} s. "
                "Start workers, or scale the cluster up."
            )
        elif not workers:
            report_no_workers(client.scheduler.address)
        time.sleep(POLL_SECONDS)
    raise TimeoutError


def _describe_workers(client: Client, timeout: float, deadline: float) -> list[Worker]:
    seconds = max(0.01, min(timeout, deadline - time.monotonic()))
    try:
        replies = client.run(ByValue(describe), on_error="return", **time_limit(seconds))
    except Exception as error:
        if client.status != "running":
            raise cluster_lost() from error
        if isinstance(error, TimeoutError) and seconds == timeout:
            raise LaunchError(
                f"Every Dask worker must answer before ranks start, but some did not in "
                f"{timeout:g} s. Restart the frozen workers, or raise torch-data.timeout."
            ) from None
        raise
    workers = []
    for address, reply in replies.items():
        if isinstance(reply, dict):
            reply["gpus"] = tuple(map(GPU._make, reply["gpus"]))
            workers.append(Worker(address=address, host=get_address_host(address), **reply))
        elif not isinstance(reply, OSError | None):  # it has just died, or is about to leave
            raise LaunchError(f"The Dask worker {address} cannot run ranks: {reply!r}") from reply
    return workers
