"""Checks of one name: its state, the sizes of its chunks, and their spread over the workers."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

from dask.utils import format_bytes

from dask_torch_data._cli.checks.cluster import Workers
from dask_torch_data._cli.checks.finding import Finding
from dask_torch_data._cli.facts import Facts, headline

_MANY_CHUNKS, _SMALL_CHUNK = 1000, 1 << 20
_LARGE_CHUNK, _LARGE_SHARE_OF_MEMORY = 1 << 30, 0.2
_MANY_TILES = 8
_UNEVEN, _WORTH_SPREADING = 1.5, 1 << 20


def check(facts: Facts, workers: Workers) -> Iterator[Finding]:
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
