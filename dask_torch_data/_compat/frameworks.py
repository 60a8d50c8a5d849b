"""Every use of a non-public interface of Accelerate and Lightning.

Accelerate has no hook, and Fabric none for loaders. Neither tells a sampler that it has been
wrapped. So the callers are looked at once or twice in an epoch, and nothing in them is changed.

The rest, from `Moment` on, lets our callback correct Lightning's training loop. Left alone, that
would take an epoch that ``max_steps`` cut short for a whole one, apply the last epoch's count of
batches to the next, and start its loaders before it has told them their epoch.
"""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeGuard

from torch.utils.data import DistributedSampler

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_PACKAGES = {"accelerate", "lightning", "lightning_fabric", "pytorch_lightning"}
_COUNTING = {f"{kind}.__iter__" for kind in ("DataLoaderShard", "DataLoaderDispatcher")}
_FABRIC = "_FabricDataLoader.__iter__"

_FOR_ACCELERATE = (
    "use DaskDistributedSampler(dataset, num_replicas=1), which leaves the split to Accelerate and "
    "still reads ahead, or do not prepare the loader."
)
_FOR_LIGHTNING = (
    "pass a DaskDistributedSampler as the loader's sampler=, which Lightning keeps, or pass "
    "use_distributed_sampler=False to Lightning and split the rows yourself."
)

_BATCHES = "epoch_loop.batch_progress"


def counted_epoch() -> int | None:
    """Return the epoch of the loader that is iterating, if it is one that counts them from 0."""
    for name, frame in _callers():
        if name in _COUNTING:
            return frame.f_locals["self"].iteration
        if name == _FABRIC:
            return frame.f_locals["self"]._num_iter_calls - 1
    return None


def is_setting_its_count() -> bool:
    """Tell whether such a loader has called ``set_epoch``, and not the user."""
    for depth, (name, _) in enumerate(_callers()):
        if not name.endswith("_epoch"):
            return depth > 0 and name in {*_COUNTING, _FABRIC}
    return False


def refuse_a_second_split(layers: Sequence[object]) -> None:
    """Raise if a framework deals out the indices of these nested samplers, and would miss rows."""
    for name, frame in _callers():
        if name.startswith("BatchSamplerShard."):
            ranks = frame.f_locals["self"].num_processes
            _check(layers, "accelerator.prepare", ranks, _FOR_ACCELERATE)
        elif name == "DataLoaderDispatcher.__iter__":
            ranks = frame.f_locals["self"].state.num_processes
            _check(layers, "accelerator.prepare", ranks, _FOR_ACCELERATE, one_rank_draws=True)
        elif name.endswith("DistributedSamplerWrapper.__iter__"):
            wrapper = frame.f_locals["self"]
            _check(layers, "Lightning", wrapper.num_replicas, _FOR_LIGHTNING)
            if wrapper.shuffle and wrapper.num_replicas > 1:
                warnings.warn(
                    f"Lightning shuffles the indices of this {type(layers[0]).__name__} again, so "
                    f"nothing can be read ahead. Instead, {_FOR_LIGHTNING}",
                    stacklevel=2,
                )


def refuse_to_lose_the_sampler() -> None:
    """Raise if Lightning wants a dataset's length for a sampler that is to replace one of ours.

    Lightning replaces a sampler that is inside ``batch_sampler=`` without calling it, so only the
    dataset can notice.
    """
    if sys._getframe(2).f_code is not DistributedSampler.__init__.__code__:
        return
    for name, frame in _callers():
        if name.endswith("_get_distributed_sampler"):
            batches = frame.f_locals["dataloader"].batch_sampler
            for one in filter(is_ours, (batches, getattr(batches, "sampler", None))):
                raise ValueError(
                    f"Lightning keeps only a loader's sampler=, but this {type(one).__name__} is "
                    "inside batch_sampler=, so it would be replaced and its order and read-ahead "
                    f"lost. Instead, {_FOR_LIGHTNING}"
                )


def refuse_to_be_rebuilt() -> None:
    """Raise if Accelerate is reading a `DaskDataLoader`'s options, to build a stock loader."""
    for name, _ in _callers():
        if name in ("prepare_data_loader", "skip_first_batches"):
            raise ValueError(
                f"A DaskDataLoader cannot go through Accelerate's {name}, which would replace it "
                "with a stock loader and drop its after_collate, device, rng and state. Leave it "
                "out of accelerator.prepare: it splits the rows and counts epochs by itself. Give "
                "it device=accelerator.device, and resume it with "
                "accelerator.register_for_checkpointing(loader)."
            )


def refuse_to_resume_without_the_callback() -> None:
    """Raise if Lightning trains on from a checkpoint, and our callback is not there to help."""
    for name, frame in _callers():
        if name == "Trainer._fit_impl":
            trainer = frame.f_locals["self"]
            if trainer.ckpt_path and trainer.training and not any(map(is_ours, trainer.callbacks)):
                raise RuntimeError(
                    "Lightning resumes at the right row only with the callback DaskLoaders, but "
                    "this Trainer lacks it. It comes from an entry point, so install "
                    "dask-torch-data again if it is an editable install or only on PYTHONPATH, and "
                    "do not take it out of trainer.callbacks."
                )


def hidden_sampler(sampler: object) -> object:
    """Return the sampler inside Lightning's ``DistributedSamplerWrapper``, or else ``None``."""
    is_wrapper = type(sampler).__name__.endswith("DistributedSamplerWrapper")
    return getattr(getattr(sampler, "dataset", None), "_sampler", None) if is_wrapper else None


def is_ours(thing: object) -> bool:
    """Tell whether its class is one of this package's, without importing any of them."""
    return any(kind.__module__.startswith("dask_torch_data.") for kind in type(thing).__mro__)


class Stateful(Protocol):
    """What the frameworks and torchdata save and resume."""

    def state_dict(self) -> Mapping[str, object]: ...

    def load_state_dict(self, state: Mapping[str, object], /) -> None: ...


def is_stateful(thing: object) -> TypeGuard[Stateful]:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def _callers() -> Iterator[tuple[str, FrameType]]:
    """Yield the frameworks' functions on the call stack, the innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _PACKAGES:
            yield frame.f_code.co_qualname, frame
        frame = frame.f_back


def _check(
    layers: Sequence[object], who: str, ranks: int, remedy: str, one_rank_draws: bool = False
) -> None:
    for one in layers if ranks > 1 else ():
        if isinstance(one, DistributedSampler) and one.num_replicas > 1:
            raise ValueError(
                f"Rows must be split between ranks only once, but this {type(one).__name__} splits "
                f"them {one.num_replicas} ways and {who} splits its share {ranks} ways again, so "
                f"an epoch would miss rows. Instead, {remedy}"
            )
        is_unseeded = getattr(one, "generator", True) is None
        if is_unseeded and not (one_rank_draws or getattr(one, "replacement", False)):
            raise ValueError(
                f"{who} gives each of {ranks} ranks a share of one order, but each rank's "
                f"{type(one).__name__} draws its own, so some rows would be missed. Give it a "
                f"generator with the same seed on every rank. Or {remedy}"
            )


class Moment(NamedTuple):
    """At the ``"end"`` of an epoch its batches are done, but not yet its last hooks."""

    epoch: int
    stage: Literal["start", "middle", "end"]
    batches: int = 0


def moment_of(loop: dict[str, Any]) -> Moment:
    """Return where a run goes on from the state of a training loop."""
    epochs, batches = loop["epoch_progress"]["current"], loop[_BATCHES]["current"]
    epoch, count, is_last = epochs["processed"], batches["ready"], loop[_BATCHES]["is_last_batch"]
    is_in_a_step = batches["completed"] < count and epochs["completed"] >= epoch
    if epochs["ready"] > epochs["started"]:
        return Moment(epoch, "start")
    if epochs["started"] <= epoch and not is_in_a_step:
        is_cut_short = count and not is_last
        return Moment(epoch - 1, "middle", count) if is_cut_short else Moment(epoch, "start")
    if is_last:
        return Moment(epoch + 1, "start") if is_in_a_step else Moment(epoch, "end")
    return Moment(epoch, "middle", count)


def is_restarted(trainer: Trainer, loop: dict[str, Any]) -> bool:
    """Tell whether Lightning would give the loaders their states."""
    epochs = loop["epoch_progress"]["current"]
    return trainer.max_steps != -1 or {epochs["ready"], epochs["started"]} != {epochs["processed"]}


def loader_states(loop: dict[str, Any]) -> list[Mapping[str, object]]:
    """Return an entry for each loader that has a state."""
    return loop.get("state_dict", {}).get("combined_loader", [])


def set_loader_states(loop: dict[str, Any], states: list[Mapping[str, object]]) -> None:
    loop["state_dict"]["combined_loader"] = states


def rewrite(loop: dict[str, Any], moment: Moment) -> None:
    """Give a state the form that Lightning resumes rightly at this moment."""
    begun = moment.epoch + (moment.stage != "start")
    for counts in loop["epoch_progress"].values():
        counts.update(ready=begun, started=begun, processed=moment.epoch, completed=moment.epoch)
    total, current = loop[_BATCHES]["total"], loop[_BATCHES]["current"]
    for counts in (total, current):  # a step that had begun has taken its batch
        counts.update(started=counts["ready"], processed=counts["ready"])
    if moment.stage == "start":
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] += (
            current["completed"] < current["ready"]
        )
        total["completed"] = total["ready"]
        loop[_BATCHES].update(current=dict.fromkeys(current, 0), is_last_batch=False)


def stop_loaders(trainer: Trainer) -> None:
    trainer.fit_loop._data_fetcher.combined_loader._iterator.reset()


def start_loaders(trainer: Trainer, moment: Moment | None) -> None:
    """Start them again, and count the epoch's batches from this moment."""
    fetcher, loop = trainer.fit_loop._data_fetcher, trainer.fit_loop.epoch_loop
    if moment and moment.stage == "end":
        fetcher.reset()
        fetcher.done = True
        return
    iter(fetcher)
    if moment and moment.stage == "start":
        loop.restarting = False
    elif moment:
        counts = loop.batch_progress.current
        counts.increment_by(moment.batches - counts.ready)


def count_again(trainer: Trainer) -> None:
    """Ask the loaders for this epoch's number of batches, as it does only for the first."""
    loop, limit = trainer.fit_loop, trainer.limit_train_batches
    if loop.max_batches == float("inf"):
        return
    loaders = loop._data_fetcher.combined_loader
    for number, loader in enumerate(loaders.flattened):
        with contextlib.suppress(TypeError, NotImplementedError):  # it has no length
            length = len(loader)
            own = min(length, limit) if isinstance(limit, int) else max(int(length * limit), 1)
            loaders.limits[number] = own  # a list that their iterator has too
    loop.max_batches = loop._data_fetcher.length = len(loaders)
    if trainer.val_check_batch and isinstance(trainer.val_check_interval, float):
        trainer.val_check_batch = max(int(loop.max_batches * trainer.val_check_interval), 1)


def end_the_restart(trainer: Trainer) -> None:
    """Or the first epoch would step no scheduler that waits for a plateau."""
    trainer.fit_loop.on_iteration_done()
