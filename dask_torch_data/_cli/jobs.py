"""The jobs that are reading, from what their ranks have reported to the scheduler."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from distributed import Client
from toolz import groupby

from dask_torch_data._cli.shell import printable, table
from dask_torch_data._cluster.endpoint import Endpoint
from dask_torch_data._cluster.session import BETWEEN_REPORTS

Report = dict[str, Any]

_REFRESH_SECONDS = 2.0
_SILENT_SECONDS = 4 * BETWEEN_REPORTS
_MOST_SHOWN = 3  # hosts or names of one job


def watch(client: Client) -> Iterator[list[Report]]:
    """Yield the jobs now, and again every few seconds."""
    with Endpoint.of(client).joined() as connections:
        while True:
            # A process reports once for each of its connections.
            ranks = {(one["host"], one["pid"]): one for one in connections.session.call("readers")}
            jobs = groupby(itemgetter("job", "program"), map(ranks.get, sorted(ranks)))
            yield [_job(job, program, jobs[job, program]) for job, program in sorted(jobs)]
            time.sleep(_REFRESH_SECONDS)


def _job(job: str, program: str, ranks: list[Report]) -> Report:
    """Ranks wait for each other, so the one that is held up most sets a job's pace."""
    for one in ranks:
        if one["age"] > _SILENT_SECONDS:
            one.update(rows_per_second=0.0, share_waiting=None, bottleneck="silent", advice=[])
    shares = [one["share_waiting"] for one in ranks if one["share_waiting"] is not None]
    slowest = max(ranks, key=_how_held_up)
    own = ("host", "pid", "rows_per_second", "share_waiting", "bottleneck", "age")
    return {
        "job": job,
        "program": program,
        "hosts": sorted({one["host"] for one in ranks}),
        "names": sorted({name for one in ranks for name in one["names"]}),
        "rows_per_second": sum(one["rows_per_second"] for one in ranks),
        "share_waiting": statistics.mean(shares) if shares else None,
        "bottleneck": slowest["bottleneck"],
        "advice": list(slowest["advice"]),
        "ranks": [{key: one[key] for key in own} for one in ranks],
    }


def _how_held_up(rank: Report) -> tuple[bool, bool, float]:
    cause = rank["bottleneck"] or "training"
    share = -1 if rank["share_waiting"] is None else rank["share_waiting"]
    return cause == "silent", not cause.startswith("training"), share


def listing(jobs: list[Report]) -> str:
    if not jobs:
        return "No job is reading."
    rows = [
        (
            one["job"],
            one["program"],
            _some(one["hosts"]),
            len(one["ranks"]),
            _some(one["names"]),
            f"{one['rows_per_second']:,.0f}",
            "-" if one["share_waiting"] is None else f"{one['share_waiting']:.0%}",
            one["bottleneck"] or "-",
        )
        for one in jobs
    ]
    heads = "JOB", "PROGRAM", "HOSTS", "RANKS", "NAMES", "ROWS/S", "WAITING", "BOTTLENECK"
    slow = [one for one in jobs if one["bottleneck"] != "training"]
    advice = [printable(f"{one['job']}: {line}") for one in slow for line in one["advice"]]
    return "\n".join([table([heads, *rows]), "", *advice]).rstrip()


def _some(texts: list[str]) -> str:
    more = len(texts) - _MOST_SHOWN
    return ",".join(texts[:_MOST_SHOWN]) + f",+{more}" * (more > 0) or "-"
