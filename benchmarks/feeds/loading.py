"""A loader, set up alike for every contender that uses it."""

from collections.abc import Iterable
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.timing import Feed, Setting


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

    return Feed(epoch, rows=len(dataset))
