"""Finds out why loading is slow or failing: checks of the cluster, of each name, and of speed."""

from __future__ import annotations

import dataclasses
import itertools
import statistics
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from dask.utils import format_bytes
from distributed import Client
from distributed.versions import get_versions

from dask_torch_data import _config
from dask_torch_data._cli.facts import Facts, headline, of_all
from dask_torch_data._cli.shell import one_line, printable
from dask_torch_data._cluster.bounded import ask_each, worker_info
from dask_torch_data._cluster.client import (
    ALWAYS,
    incompatible,
    listed_names,
    mismatch,
    not_found,
    scheduler_versions,
    versions_here,
)
from dask_torch_data._cluster.endpoint import Endpoint
from dask_torch_data._errors import DataUnavailableError
from dask_torch_data._sources.windows import windows

Workers = Mapping[str, Mapping[str, Any]]

_ON_THE_SCHEDULER = ("python", "dask", "distributed", "numpy")
_CONSEQUENCES = {
    "python": " Rows can be read, but launch and functions that are sent as bytecode are refused.",
    "pandas": " Arrays can be read, but tables are refused.",
}

_MANY_CHUNKS, _SMALL_CHUNK = 1000, 1 << 20
_LARGE_CHUNK, _LARGE_SHARE_OF_MEMORY = 1 << 30, 0.2
_MANY_TILES = 8
_UNEVEN, _WORTH_SPREADING = 1.5, 1 << 20

_MOST_POOL_BYTES, _POOL_SHARE_OF_MEMORY = 1 << 30, 0.2


@dataclasses.dataclass
class Finding:
    status: Literal["ok", "warn", "fail", "skip"]
    check: str
    message: str
    advice: str = ""
    figures: dict[str, float] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        head = f"{self.status:<6}{self.check:<10}"
        advice = f"\n{'':<{len(head)}}{printable(self.advice)}" if self.advice else ""
        return f"{head}{printable(self.message)}{advice}"


def run(client: Client, names: Sequence[str], seconds: float, batch_size: int) -> Iterator[Finding]:
    """Yield findings as they are made. Rows are read only if nothing has failed by then."""
    names, listed = list(dict.fromkeys(names)), listed_names(client)
    if missing := [name for name in names if name not in listed]:
        raise not_found(client, missing[0])
    workers = worker_info(client)
    findings = _check_cluster(client, workers)
    yield from findings
    found = of_all(client, names)
    for one in found:
        findings += (own := list(_check_data(one, workers)))
        yield from own
    if not seconds:
        return
    if any(finding.status == "fail" for finding in findings):
        yield Finding("skip", "speed", "Not measured, since a check has failed.")
    else:
        yield from _check_speed(client, found, seconds, batch_size)


def _check_cluster(client: Client, workers: Workers) -> list[Finding]:
    if not workers:
        advice = f"Start some, with: dask worker {client.scheduler.address}"
        return [Finding("fail", "workers", "The cluster has no workers.", advice)]
    answers = ask_each(client, _config.seconds("connect-timeout"), get_versions)
    on_workers = {who: one["packages"] for who, one in answers.items() if isinstance(one, dict)}
    for worker, theirs in on_workers.items():
        if mismatch(worker, theirs):  # it will not be read, which another finding says
            del answers[worker]
    return [
        *_reachability(client, answers),
        *compare_versions(versions_here(), scheduler_versions(client), on_workers),
        *memory(workers),
    ]


def _reachability(
    client: Client, answers: Mapping[str, dict[str, object] | BaseException]
) -> Iterator[Finding]:
    alive = [worker for worker, answer in answers.items() if isinstance(answer, dict)]
    try:
        with Endpoint.of(client).joined() as connections, warnings.catch_warnings(action="ignore"):
            connections.probe(alive)
    except DataUnavailableError as error:
        yield Finding("fail", "workers", one_line(error))
        return
    for worker, answer in answers.items():
        if not isinstance(answer, dict):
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
    here: Mapping[str, str | None], scheduler: Mapping[str, str | None], workers: Workers
) -> Iterator[Finding]:
    differences = 0
    for package, own in here.items():
        theirs = {worker: packages.get(package) for worker, packages in workers.items()}
        if package in _ON_THE_SCHEDULER:
            theirs["the scheduler"] = scheduler.get(package)
        if not (odd := {who: other for who, other in theirs.items() if other != own}):
            continue
        differences += 1
        far_apart = any(incompatible(package, own, other) for other in odd.values())
        consequence = _CONSEQUENCES.get(package, "") if far_apart else ""
        broken = far_apart and package in ALWAYS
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


def _check_data(facts: Facts, workers: Workers) -> Iterator[Finding]:
    yield _state(facts)
    if facts.chunk_bytes:
        yield from _sizes(facts, facts.chunk_bytes, workers)
    if facts.state == "in memory" and facts.nbytes and workers:
        yield _balance(facts, facts.nbytes, len(workers))


def _state(facts: Facts) -> Finding:
    name = repr(facts.name)
    if facts.state == "lost":
        advice = "Publish it again with --overwrite, from files that the workers can read."
        return Finding("fail", "data", f"A chunk of {name} is lost: {facts.problem}.", advice)
    if facts.state == "unreadable":
        advice = "Install here the packages that it was published with."
        return Finding("fail", "data", f"{name} cannot be opened: {facts.problem}", advice)
    if facts.state == "computing":
        absent = sum(not workers for workers in facts.workers_with)
        message = f"{absent:,} of the {facts.chunks:,} chunks of {name} are not in memory yet."
        return Finding("warn", "data", message, "Reads wait for them. See Dask's dashboard.")
    advice = "Pass shuffle='block' to the sampler, so that each chunk is loaded once in an epoch."
    return Finding("ok", "data", f"{headline(facts)}.", advice * (facts.state == "on demand"))


def _sizes(facts: Facts, sizes: list[int], workers: Workers) -> Iterator[Finding]:
    name, usual, most = repr(facts.name), statistics.median_low(sizes), max(sizes)
    limits = [_LARGE_SHARE_OF_MEMORY * (one["memory_limit"] or 0) for one in workers.values()]
    troubles = {}
    if facts.tiles >= _MANY_TILES:
        troubles[f"Each row of {name} is pieced together from {facts.tiles:,} chunks."] = (
            "Unless you read patches with windows, publish it chunked along axis 0 only."
        )
    if len(sizes) >= _MANY_CHUNKS and usual < _SMALL_CHUNK:
        troubles[f"{name} has {len(sizes):,} chunks of only {format_bytes(usual)}."] = (
            "Every read pays for each chunk that it touches. Publish it in chunks of 10 to 100 MB."
        )
    if most > min([_LARGE_CHUNK, *filter(None, limits)]):
        troubles[f"{name} has a chunk of {format_bytes(most)}, which is a lot for a worker."] = (
            "Such chunks are slow to load, move and spill. Publish it in chunks of 10 to 100 MB."
        )
    yield from (Finding("warn", "chunks", *trouble) for trouble in troubles.items())
    if not troubles:
        message = f"{name} has chunks of {format_bytes(usual)}, and at most {format_bytes(most)}."
        yield Finding("ok", "chunks", message)


def _balance(facts: Facts, nbytes: int, workers: int) -> Finding:
    shares = {worker: share["bytes"] for worker, share in facts.by_worker().items()}
    fullest = max(shares, key=shares.__getitem__)
    message = (
        f"{facts.name!r} is on {len(shares)} of {workers} workers, "
        f"with {shares[fullest] / nbytes:.0%} on {fullest}."
    )
    if nbytes < _WORTH_SPREADING or shares[fullest] <= _UNEVEN * sum(shares.values()) / workers:
        return Finding("ok", "balance", message)
    remedy = "in more chunks" if facts.chunks < 2 * workers else "now that all workers are up"
    return Finding(
        "warn", "balance", message, f"That worker limits the speed. Publish it again {remedy}."
    )


def _check_speed(
    client: Client, found: list[Facts], seconds: float, batch_size: int
) -> Iterator[Finding]:
    lengths = {one.name: one.shape[0] for one in found if one.shape and one.shape[0] is not None}
    groups = [found]
    if len(set(lengths.values())) > 1:
        groups = [[one] for one in found]
        told = ", ".join(f"{name!r} has {rows:,}" for name, rows in lengths.items())
        yield Finding(
            "warn",
            "data",
            f"One dataset needs equal lengths, but {told} rows.",
            "If they belong together, cut or filter them alike. Each is measured alone.",
        )
    for group in groups:
        try:
            with warnings.catch_warnings(action="ignore"):  # the other checks have said it
                finding = _measure(client, group, seconds, batch_size)
        except Exception as error:
            finding = Finding("fail", "speed", f"Reading {_title(group)} fails.", one_line(error))
        yield finding


def _measure(client: Client, group: Sequence[Facts], seconds: float, batch_size: int) -> Finding:
    from torch.utils.data import DataLoader

    from dask_torch_data._dataset import DaskDataset
    from dask_torch_data._samplers.distributed import DaskDistributedSampler

    sources = [
        one.name if one.rows_along is None else windows(one.name, {one.rows_along: 1})
        for one in group
    ]
    began = time.perf_counter()
    with DaskDataset(*sources, client=client) as dataset:
        if not len(dataset):
            return Finding("warn", "speed", f"{_title(group)} has no rows.", "Publish it again.")
        if any(one.state == "on demand" for one in group):
            memory = sum(one["memory_limit"] or 0 for one in worker_info(client).values())
            pool = min(int(memory * _POOL_SHARE_OF_MEMORY), _MOST_POOL_BYTES) or None
            sampler = DaskDistributedSampler(dataset, 1, 0, "block", pool_bytes=pool)
        else:
            sampler = DaskDistributedSampler(dataset, 1, 0, "stateless")
        loader = DataLoader(dataset, batch_size, sampler=sampler)

        def forever() -> Iterator[object]:
            for epoch in itertools.count():
                sampler.set_epoch(epoch)
                yield from loader

        batches = forever()
        next(batches)
        started, before = time.perf_counter(), dataset.stats()
        for _ in batches:
            if (elapsed := time.perf_counter() - started) >= seconds:
                break
        after = dataset.stats()
        row_bytes = sum(source.row_bytes for source in dataset._reader.rows.sources)

    rate = (after.rows - before.rows) / elapsed
    waiting = min((after.wait_seconds - before.wait_seconds) / elapsed, 1)
    figures = {
        "rows_per_second": rate,
        "bytes_per_second": rate * row_bytes,
        "seconds_to_first_batch": started - began,
        "share_waiting": waiting,
        "retries": after.retries,
    }
    message = (
        f"{_title(group)}: {rate:,.0f} rows/s ({format_bytes(round(rate * row_bytes))}/s) in "
        f"shuffled batches of {batch_size}, the first after {started - began:.2f} s."
    )
    if after.retries:
        advice = f"{after.retries} fetches were made again: chunks are moving, or workers dying."
        return Finding("warn", "speed", message, f"{advice} See the workers' logs.", figures)
    limit = " ".join(after._advice())
    if waiting < 0.5:
        limit = "This process is the limit: larger batches or more ranks would read more."
    advice = f"If training reads much less, look at its transforms and its model. {limit}"
    return Finding("ok", "speed", message, advice, figures)


def _title(group: Sequence[Facts]) -> str:
    return " with ".join(repr(one.name) for one in group)
