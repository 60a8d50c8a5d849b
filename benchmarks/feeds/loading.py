"""A loader, set up alike for every contender that uses it."""

import dataclasses
import itertools
import math
from collections.abc import Iterable
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.timing import Feed, Setting, run_epoch
from benchmarks.workloads import Checker


def worker_options(count: int) -> dict[str, Any]:
    options = {"num_workers": count, "persistent_workers": True, "multiprocessing_context": "fork"}
    return options if count else {}


def through_loader(
    setting: Setting,
    dataset: Any,
    sampler: Any = None,
    loader_type: Any = DataLoader,
    **options: Any,
) -> Feed:
    """Read ``dataset`` in torch's exact shuffle, unless another sampler is given."""
    if sampler is None:
        sampler = DistributedSampler(dataset, num_replicas=1, rank=0)
    options |= worker_options(options.get("num_workers", 0))
    loader = loader_type(dataset, setting.work.batch, sampler=sampler, **options)

    def epoch(number: int) -> Iterable[Any]:
        sampler.set_epoch(number)
        return loader

    return with_a_full_cache(Feed(epoch, rows=len(dataset)), dataset, setting)


def with_a_full_cache(feed: Feed, dataset: Any, setting: Setting) -> Feed:
    """Before the timing, read until the cache has what it will take, and check an epoch from it."""
    dataset = getattr(dataset, "dataset", dataset)

    def cached_in(number: int, step: Any = None) -> int:
        before = dataset.stats(workers=True).bytes_from_cache
        run_epoch(feed, number, feed.rows or setting.work.rows, math.inf, step)
        return dataset.stats(workers=True).bytes_from_cache - before

    def settle() -> None:
        most = 0
        for number in itertools.count(10_000):
            if (nbytes := cached_in(number)) <= 1.01 * most and (most or number > 10_000):
                break
            most = nbytes
        if most:
            cached_in(number + 1, Checker(setting.work).check)

    is_cached = getattr(dataset, "is_cached", False)
    return dataclasses.replace(feed, settle=settle) if is_cached else feed
