"""Keeps Accelerate and Lightning from losing rows or epochs when they take over a loader.

Neither tells a sampler that it has been wrapped, so these functions look at who is calling. That
happens once or twice in an epoch. Nothing here imports a framework. The tests run the real ones,
and so notice when a name that this relies on changes.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch.utils.data import DistributedSampler

_PACKAGES = {"accelerate", "lightning", "lightning_fabric", "pytorch_lightning"}

# Loaders that call set_epoch with a count of their own: where they keep it, and how far ahead of
# the epoch it is while they are iterated.
_COUNTING_LOADERS = {
    "DataLoaderShard.__iter__": ("iteration", 0),
    "DataLoaderDispatcher.__iter__": ("iteration", 0),
    "_FabricDataLoader.__iter__": ("_num_iter_calls", 1),
}
_SETTERS = {"DataLoaderShard.set_epoch", "DataLoaderDispatcher.set_epoch", "_set_sampler_epoch"}
_SHARDERS = {"BatchSamplerShard._iter_with_no_split", "BatchSamplerShard._iter_with_split"}
_WRAPPERS = {"DistributedSamplerWrapper.__iter__", "UnrepeatedDistributedSamplerWrapper.__iter__"}
_REPLACERS = {"_get_distributed_sampler", "Fabric._get_distributed_sampler"}
_EARLY_START = "_FitLoop.setup_data"
_KNOWN = {*_COUNTING_LOADERS, *_SETTERS, *_SHARDERS, *_WRAPPERS, *_REPLACERS, _EARLY_START}

_FOR_ACCELERATE = (
    "use DaskDistributedSampler(dataset, num_replicas=1), which leaves the split to Accelerate and "
    "still reads ahead, or do not prepare the loader."
)
_FOR_LIGHTNING = (
    "pass a DaskDistributedSampler as the loader's sampler=, which Lightning keeps, or pass "
    "use_distributed_sampler=False to Lightning and split the rows yourself."
)


def is_a_loaders_own_count(sampler: Any) -> bool:
    """Tell whether ``set_epoch`` was called by a loader that counts from 0, whatever was chosen.

    Such a call is to be ignored, since `begin` settles the epoch.
    """
    inner = ""
    for name, variables in _callers():
        if name in _COUNTING_LOADERS and inner in _SETTERS:
            # Now, since only one rank will iterate.
            _refuse_dispatch(sampler, name, variables["self"])
            return True
        inner = name
    return False


def begin(sampler: Any, *, epoch_is_chosen: bool) -> None:
    """Check an iteration that is about to hand out its first index, and settle its epoch.

    Parameters
    ----------
    epoch_is_chosen : bool
        Whether ``set_epoch`` or ``load_state_dict`` has been called for this iteration.
    """
    epoch = sampler.epoch
    for name, variables in _callers():
        owner: Any = variables.get("self")
        _refuse_dispatch(sampler, name, owner)
        if name in _SHARDERS and owner.num_processes > 1:
            _refuse_a_split(sampler, "accelerator.prepare", owner.num_processes, _FOR_ACCELERATE)
        elif name in _WRAPPERS and owner.num_replicas > 1:
            _refuse_a_split(sampler, "Lightning", owner.num_replicas, _FOR_LIGHTNING)
            if owner.shuffle:
                warnings.warn(
                    f"Lightning shuffles the indices of this {type(sampler).__name__} again, so "
                    f"nothing can be read ahead. Instead, {_FOR_LIGHTNING}",
                    stacklevel=2,
                )
        elif name in _COUNTING_LOADERS:
            attribute, ahead = _COUNTING_LOADERS[name]
            if epoch_is_chosen:
                setattr(owner, attribute, epoch + ahead)  # so that it counts on from there
            else:
                epoch = getattr(owner, attribute) - ahead
        elif name == _EARLY_START:
            epoch = _coming_epoch(owner)
    if epoch != sampler.epoch:
        sampler.set_epoch(epoch)


def refuse_to_lose_the_sampler() -> None:
    """Raise if Lightning wants a dataset's length for a sampler that is to replace one of ours.

    It does that to one inside ``batch_sampler=``, which is never called and so cannot object.
    """
    if sys._getframe(2).f_code is not DistributedSampler.__init__.__code__:
        return
    for name, variables in _callers():
        if name in _REPLACERS:
            for one in _nested(variables["dataloader"].batch_sampler):
                if any(kind.__module__.startswith(f"{__package__}.") for kind in type(one).__mro__):
                    raise ValueError(
                        f"Lightning keeps only a loader's sampler=, but this {type(one).__name__} "
                        "is inside batch_sampler=, so it would be replaced and its order and "
                        f"read-ahead lost. Instead, {_FOR_LIGHTNING}"
                    )


def _callers() -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the known functions on the call stack with their variables, the innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame:
        name = frame.f_code.co_qualname
        if name in _KNOWN and frame.f_globals.get("__name__", "").partition(".")[0] in _PACKAGES:
            yield name, frame.f_locals
        frame = frame.f_back


def _nested(sampler: Any) -> Iterator[Any]:
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "sampler", None)


def _refuse_dispatch(sampler: Any, name: str, loader: Any) -> None:
    if name == "DataLoaderDispatcher.__iter__" and (ranks := loader.state.num_processes) > 1:
        _refuse_if_split(sampler, "accelerator.prepare", ranks, _FOR_ACCELERATE)


def _refuse_a_split(sampler: Any, who: str, ranks: int, remedy: str) -> None:
    """Each rank will take a share of this order, so it must be whole and the same on all."""
    _refuse_if_split(sampler, who, ranks, remedy)
    for one in _nested(sampler):
        if getattr(one, "generator", True) is None and not getattr(one, "replacement", False):
            raise ValueError(
                f"{who} gives each of {ranks} ranks a share of one order, but each rank's "
                f"{type(one).__name__} draws its own, so some rows would be missed. Give it a "
                f"generator with the same seed on every rank. Or {remedy}"
            )


def _refuse_if_split(sampler: Any, who: str, ranks: int, remedy: str) -> None:
    for one in _nested(sampler):
        if isinstance(one, DistributedSampler) and one.num_replicas > 1:
            raise ValueError(
                f"Rows must be split between ranks only once, but this {type(one).__name__} splits "
                f"them {one.num_replicas} ways and {who} splits its share {ranks} ways again, so "
                f"an epoch would miss rows. Instead, {remedy}"
            )


def _coming_epoch(fit_loop: Any) -> int:
    """Return the epoch that Lightning will set, though only after loader workers have begun."""
    epochs = fit_loop.epoch_progress.current
    at_the_last_batch = fit_loop.epoch_loop.batch_progress.is_last_batch
    return epochs.processed + (epochs.started > epochs.processed and at_the_last_batch)
