"""Finds out why loading is slow or failing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from distributed import Client

from dask_torch_data._cli import facts
from dask_torch_data._cli.checks import cluster, data, speed
from dask_torch_data._cli.checks.finding import Finding
from dask_torch_data._cli.workers import worker_info
from dask_torch_data._cluster import names as published


def run(client: Client, names: Sequence[str], seconds: float, batch_size: int) -> Iterator[Finding]:
    """Yield findings as they are made. Rows are read only if nothing has failed by then."""
    names, listed = list(dict.fromkeys(names)), published.listed(client)
    if missing := [name for name in names if name not in listed]:
        raise published.not_found(client, missing[0])
    workers = worker_info(client)
    findings = cluster.check(client, workers)
    yield from findings
    found = facts.of_all(client, names)
    for one in found:
        findings += (own := list(data.check(one, workers)))
        yield from own
    if not seconds:
        return
    if any(finding.status == "fail" for finding in findings):
        yield Finding("skip", "speed", "Not measured, since a check has failed.")
    else:
        yield from speed.check(client, found, seconds, batch_size)
