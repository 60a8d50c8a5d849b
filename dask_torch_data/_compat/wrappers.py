"""What Accelerate and Lightning have put around a sampler, read from the call stack.

Accelerate has no hook, and Fabric none for loaders. Neither tells a sampler that it has been
wrapped. So the callers are looked at once or twice in an epoch, and nothing in them is changed.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from torch.utils.data import DistributedSampler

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


def refuse_a_second_split(layers: Sequence[Any]) -> None:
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


def hidden_sampler(sampler: Any) -> Any:
    """Return the sampler inside Lightning's ``DistributedSamplerWrapper``, or else ``None``."""
    is_wrapper = type(sampler).__name__.endswith("DistributedSamplerWrapper")
    return getattr(getattr(sampler, "dataset", None), "_sampler", None) if is_wrapper else None


def is_ours(thing: Any) -> bool:
    """Tell whether its class is one of this package's, without importing any of them."""
    return any(kind.__module__.startswith("dask_torch_data.") for kind in type(thing).__mro__)


def _callers() -> Iterator[tuple[str, FrameType]]:
    """Yield the frameworks' functions on the call stack, the innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _PACKAGES:
            yield frame.f_code.co_qualname, frame
        frame = frame.f_back


def _check(
    layers: Sequence[Any], who: str, ranks: int, remedy: str, one_rank_draws: bool = False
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
