"""Reads names as a training job would, and measures that."""

from __future__ import annotations

import itertools
import time
import warnings
from collections.abc import Iterator, Sequence

from dask.utils import format_bytes
from distributed import Client

from dask_torch_data._cli.checks.finding import Finding
from dask_torch_data._cli.facts import Facts
from dask_torch_data._cli.shell import one_line
from dask_torch_data._cli.workers import worker_info
from dask_torch_data._sources.windows import windows

_MOST_POOL_BYTES, _POOL_SHARE_OF_MEMORY = 1 << 30, 0.2


def check(client: Client, found: list[Facts], seconds: float, batch_size: int) -> Iterator[Finding]:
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
        if on_demand := any(one.state == "on demand" for one in group):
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
    if waiting < 0.5:
        limit = "This process is the limit: larger batches or more ranks would read more."
    elif on_demand:
        limit = "Loading chunks is the limit: add workers, or persist the data if it fits."
    else:
        limit = "The workers or the network are the limit: add workers, or use a smaller dtype."
    advice = f"If training reads much less, look at its transforms and its model. {limit}"
    return Finding("ok", "speed", message, advice, figures)


def _title(group: Sequence[Facts]) -> str:
    return " with ".join(repr(one.name) for one in group)
