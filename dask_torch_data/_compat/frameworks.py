"""Keeps Accelerate and Lightning from losing rows or epochs when they take over a loader.

Neither tells a sampler that it has been wrapped, so these functions look for the frameworks'
functions on the call stack, once or twice in an epoch. Many of those functions are private. The
first time that a framework is on the stack, a warning is given if any of them has changed.
Nothing here imports a framework.
"""

from __future__ import annotations

import functools
import inspect
import sys
import warnings
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from torch.utils.data import DistributedSampler

# The functions that this module looks for, each with the attributes and variables it must use.
_ACCELERATE = {
    "BatchSamplerShard._iter_with_no_split": {"num_processes"},
    "BatchSamplerShard._iter_with_split": {"num_processes"},
    "DataLoaderDispatcher.__iter__": {"iteration", "set_epoch", "state", "num_processes"},
    "DataLoaderDispatcher.set_epoch": {"set_epoch"},
    "DataLoaderShard.__iter__": {"iteration", "set_epoch"},
    "DataLoaderShard.set_epoch": {"set_epoch"},
    "prepare_data_loader": {"_PYTORCH_DATALOADER_KWARGS"},
    "skip_first_batches": {"_PYTORCH_DATALOADER_KWARGS"},
}
_FABRIC = {
    "DistributedSamplerWrapper.__iter__": {"self"},
    "Fabric._get_distributed_sampler": {"dataloader"},
    "_FabricDataLoader.__iter__": {"_num_iter_calls", "_set_sampler_epoch"},
    "_set_sampler_epoch": {"set_epoch"},
}
_TRAINER = {
    "UnrepeatedDistributedSamplerWrapper.__iter__": {"self"},
    "_FitLoop._load_combined_loader_states": {"self", "_combined_loader"},
    "_FitLoop.setup_data": {"self"},
    "_get_distributed_sampler": {"dataloader"},
}
_PACKAGES = {
    "accelerate": _ACCELERATE,
    "lightning": _FABRIC | _TRAINER,
    "lightning_fabric": _FABRIC,
    "pytorch_lightning": _TRAINER,
}

# These loaders count epochs themselves and pass the count to set_epoch. Each is listed with the
# attribute that holds the count, and by how much it exceeds the epoch during an iteration.
_COUNTING_LOADERS = {
    "DataLoaderShard.__iter__": ("iteration", 0),
    "DataLoaderDispatcher.__iter__": ("iteration", 0),
    "_FabricDataLoader.__iter__": ("_num_iter_calls", 1),
}
_SETTERS = {"DataLoaderShard.set_epoch", "DataLoaderDispatcher.set_epoch", "_set_sampler_epoch"}
_SHARDERS = {"BatchSamplerShard._iter_with_no_split", "BatchSamplerShard._iter_with_split"}
_WRAPPERS = {"DistributedSamplerWrapper.__iter__", "UnrepeatedDistributedSamplerWrapper.__iter__"}
_REPLACERS = {"_get_distributed_sampler", "Fabric._get_distributed_sampler"}
_REBUILDERS = {"prepare_data_loader", "skip_first_batches"}
_EARLY_START = "_FitLoop.setup_data"
_RESUME = "_FitLoop._load_combined_loader_states"

_FOR_ACCELERATE = (
    "use DaskDistributedSampler(dataset, num_replicas=1), which leaves the split to Accelerate and "
    "still reads ahead, or do not prepare the loader."
)
_FOR_LIGHTNING = (
    "pass a DaskDistributedSampler as the loader's sampler=, which Lightning keeps, or pass "
    "use_distributed_sampler=False to Lightning and split the rows yourself."
)


def is_a_loaders_own_count(sampler: Any) -> bool:
    """Tell whether ``set_epoch`` was called by a loader with its own count of the epochs.

    That count starts at 0 even if the user has chosen another epoch. The sampler ignores such a
    call, and `begin` sets the epoch instead.
    """
    inner = ""
    for name, variables in _callers():
        if name in _COUNTING_LOADERS and inner in _SETTERS:
            # A dispatching loader iterates on one rank only, so check here, where all can raise.
            _refuse_dispatch(sampler, name, variables["self"])
            return True
        inner = name
    return False


def begin(sampler: Any, *, epoch_is_chosen: bool) -> None:
    """Before an iteration's first index, refuse a second split of the rows and set the epoch.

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
                setattr(owner, attribute, epoch + ahead)  # the loader continues from this epoch
            else:
                epoch = getattr(owner, attribute) - ahead
        elif name == _EARLY_START:
            try:
                epoch = _coming_epoch(owner)
            except AttributeError as error:
                _warn_of_changes("Lightning", f"the training loop's {error.name}")
    if epoch != sampler.epoch:
        sampler.set_epoch(epoch)


def refuse_to_lose_the_sampler() -> None:
    """Raise if Lightning wants a dataset's length for a sampler that is to replace one of ours.

    Lightning replaces a sampler that is inside ``batch_sampler=`` without calling it, so only the
    dataset can notice.
    """
    if sys._getframe(2).f_code is not DistributedSampler.__init__.__code__:
        return
    for name, variables in _callers():
        if name in _REPLACERS:
            for one in _nested(variables["dataloader"].batch_sampler):
                if any(
                    kind.__module__.startswith("dask_torch_data.") for kind in type(one).__mro__
                ):
                    raise ValueError(
                        f"Lightning keeps only a loader's sampler=, but this {type(one).__name__} "
                        "is inside batch_sampler=, so it would be replaced and its order and "
                        f"read-ahead lost. Instead, {_FOR_LIGHTNING}"
                    )


def is_in_a_counting_loader() -> bool:
    """Tell whether the caller is iterated by a loader that has just set its own count as epoch."""
    return any(name in _COUNTING_LOADERS for name, _ in _callers())


def refuse_to_be_rebuilt() -> None:
    """Raise if Accelerate is reading a `DaskDataLoader`'s options, to build a stock loader."""
    for name, _ in _callers():
        if name in _REBUILDERS:
            raise ValueError(
                f"A DaskDataLoader cannot go through Accelerate's {name}, which would replace it "
                "with a stock loader and drop its after_collate, device, rng and state. Leave it "
                "out of accelerator.prepare: it splits the rows and counts epochs by itself. Give "
                "it device=accelerator.device, and resume it with "
                "accelerator.register_for_checkpointing(loader)."
            )


def count_from_the_loaded_position(loader: Any, batches_left: int) -> None:
    """If Lightning is resuming ``loader``, make its count of batches agree with what is left.

    Lightning ends an epoch, validates and steps schedulers when that count reaches ``len(loader)``.
    The count that it saved is wrong for another number of ranks or another batch size.
    """
    for name, variables in _callers():
        if name == _RESUME:
            try:
                _recount(variables["self"], loader, batches_left)
            except AttributeError as error:
                _warn_of_changes("Lightning", f"the training loop's {error.name}")


def _recount(fit_loop: Any, loader: Any, left: int) -> None:
    loaders, progress = fit_loop._combined_loader, fit_loop.epoch_loop.batch_progress
    limit = loaders.limits[loaders.flattened.index(loader)]
    if limit != (min if loaders._mode == "min_size" else max)(loaders.limits):
        return  # another loader decides when the epoch ends
    epochs = fit_loop.epoch_progress
    if progress.is_last_batch:
        left = 0
    elif limit < len(loader):  # limit_train_batches counts steps, whatever their size
        left = min(left, max(limit - progress.current.processed, 1))
    progress.current.increment_by(limit - left - progress.current.processed)

    # Between epochs, as with max_steps, Lightning would apply the old count to the next epoch.
    if epochs.current.started == epochs.current.processed > 0:
        is_starting = epochs.current.ready > epochs.current.started
        if left and not is_starting:  # max_steps cut the epoch short, so take it up again
            for count in (epochs.current, epochs.total):
                count.processed = count.completed = count.started - 1
        else:
            fit_loop._restarting &= is_starting
            fit_loop.epoch_loop.restarting = False


def _callers() -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the known functions on the call stack with their variables, the innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in _PACKAGES:
            _check_package(package)
            if _is_known(package, frame.f_code):
                yield frame.f_code.co_qualname, frame.f_locals
        frame = frame.f_back


def _is_known(package: str, code: CodeType) -> bool:
    needed = _PACKAGES[package].get(code.co_qualname)
    return needed is not None and needed <= {*code.co_names, *code.co_varnames, *code.co_cellvars}


@functools.cache
def _check_package(package: str) -> None:
    """Warn if a framework lacks a function that this module looks for, in any of its modules."""
    missing = set(_PACKAGES[package])
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] == package:
            for qualified in _PACKAGES[package]:
                outer, _, method = qualified.partition(".")
                found = getattr(module, "__dict__", {}).get(outer)
                function: Any = getattr(found, method, None) if method else found
                code = getattr(inspect.unwrap(function), "__code__", None)
                if code and _is_known(package, code):
                    missing.discard(code.co_qualname)
    if missing:
        _warn_of_changes(package, ", ".join(sorted(missing)))


@functools.cache
def _warn_of_changes(package: str, changed: str) -> None:
    warnings.warn(
        f"This release of {package} has changed {changed}, so dask-torch-data may not notice if "
        "rows are split between ranks twice, a sampler or loader is replaced, or an epoch is "
        "repeated or cut short. Check that the ranks together see every row once in an epoch, or "
        "upgrade dask-torch-data.",
        RuntimeWarning,
        stacklevel=1,
    )


def _nested(sampler: Any) -> Iterator[Any]:
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "sampler", None)


def _refuse_dispatch(sampler: Any, name: str, loader: Any) -> None:
    if name == "DataLoaderDispatcher.__iter__" and (ranks := loader.state.num_processes) > 1:
        _refuse_if_split(sampler, "accelerator.prepare", ranks, _FOR_ACCELERATE)


def _refuse_a_split(sampler: Any, who: str, ranks: int, remedy: str) -> None:
    """Raise unless the sampler gives every rank the same, complete order for ``who`` to split."""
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
    """Return the epoch that Lightning is about to run. It starts the loader before it sets that."""
    epochs = fit_loop.epoch_progress.current
    at_the_last_batch = fit_loop.epoch_loop.batch_progress.is_last_batch
    return epochs.processed + (epochs.started > epochs.processed and at_the_last_batch)
