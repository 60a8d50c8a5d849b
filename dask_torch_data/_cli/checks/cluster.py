"""Checks of the cluster itself: the way to each worker, versions and memory."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from dask.utils import format_bytes
from distributed import Client
from distributed.versions import get_versions

from dask_torch_data import _config
from dask_torch_data._cli.checks.finding import Finding
from dask_torch_data._cli.shell import one_line
from dask_torch_data._cli.workers import ask_each
from dask_torch_data._cluster import versions
from dask_torch_data._cluster.endpoint import Endpoint
from dask_torch_data._errors import DataUnavailableError

Workers = Mapping[str, Mapping[str, Any]]

_ON_THE_SCHEDULER = ("python", "dask", "distributed", "numpy")
_CONSEQUENCES = {
    "python": " Rows can be read, but launch and functions that are sent as bytecode are refused.",
    "pandas": " Arrays can be read, but tables are refused.",
}


def check(client: Client, workers: Workers) -> list[Finding]:
    if not workers:
        advice = f"Start some, with: dask worker {client.scheduler.address}"
        return [Finding("fail", "workers", "The cluster has no workers.", advice)]
    answers = ask_each(client, _config.seconds("connect-timeout"), get_versions)
    on_workers = {who: one["packages"] for who, one in answers.items() if isinstance(one, dict)}
    for worker, theirs in on_workers.items():
        if versions.mismatch(worker, theirs):  # it will not be read, which another finding says
            del answers[worker]
    return [
        *_reachability(client, answers),
        *compare_versions(versions.here(), versions.of_scheduler(client), on_workers),
        *memory(workers),
    ]


def _reachability(client: Client, answers: Mapping[str, Any]) -> Iterator[Finding]:
    alive = [worker for worker, answer in answers.items() if isinstance(answer, dict)]
    try:
        with Endpoint.of(client).joined() as connections, warnings.catch_warnings(action="ignore"):
            connections.probe(alive)
    except DataUnavailableError as error:
        yield Finding("fail", "workers", one_line(error))
        return
    for worker, answer in answers.items():
        if worker not in alive:
            cause = "" if isinstance(answer, TimeoutError) else f" ({one_line(answer)})"
            yield Finding(
                "fail",
                "workers",
                f"{worker} does not answer, also through the scheduler{cause}.",
                "It may be frozen, or busy in a task that holds the GIL. See its log, and restart "
                "it so that its chunks are computed again.",
            )
        elif worker in connections.reachability.reached:
            yield Finding("ok", "workers", f"{worker} is reached directly.")
        else:
            yield Finding(
                "warn",
                "workers",
                f"{worker} is reached only through the scheduler, which is slower.",
                "Open its port to this machine, or give it an address that works from here with "
                "dask worker --contact-address.",
            )


def compare_versions(
    here: Mapping[str, Any], scheduler: Mapping[str, Any], workers: Workers
) -> Iterator[Finding]:
    differences = 0
    for package, own in here.items():
        theirs = {worker: packages.get(package) for worker, packages in workers.items()}
        if package in _ON_THE_SCHEDULER:
            theirs["the scheduler"] = scheduler.get(package)
        if not (odd := {who: other for who, other in theirs.items() if other != own}):
            continue
        differences += 1
        far_apart = any(versions.incompatible(package, own, other) for other in odd.values())
        consequence = _CONSEQUENCES.get(package, "") if far_apart else ""
        broken = far_apart and package in versions.ALWAYS
        broken |= package == "numpy" and None in odd.values()
        places = [f"{other or 'missing'} on {who}" for who, other in odd.items()]
        more = f" and {len(places) - 3} more" if len(places) > 3 else ""
        yield Finding(
            "fail" if broken else "warn",
            "versions",
            f"{package} is {own or 'missing'} here, but {', '.join(places[:3])}{more}.",
            f"Install the same version of {package} everywhere.{consequence}",
        )
    if not differences:
        yield Finding("ok", "versions", "Python and Dask's packages are the same everywhere.")


def memory(workers: Workers) -> Iterator[Finding]:
    advice = (
        "Add workers or memory, or unpublish what is not used. For data that cannot fit, publish "
        "it with --no-persist and pass shuffle='block' to the sampler."
    )
    troubles = []
    for address, worker in sorted(workers.items()):
        if spilled := worker["metrics"].get("spilled_bytes", {}).get("memory"):
            troubles.append(
                f"{address} has spilled {format_bytes(spilled)} to disk. A shuffled read of "
                "spilled chunks loads them again and again."
            )
        if worker["status"] == "paused":
            troubles.append(f"{address} is paused for lack of memory, and loads no chunk.")
    yield from (Finding("warn", "spilling", trouble, advice) for trouble in troubles)
    if not troubles:
        yield Finding("ok", "spilling", "No worker has spilled to disk.")
