"""Saves and restores the position of the sampler that a ``PrefetchSampler`` wraps.

When a state is saved, the wrapped sampler has already been read ahead of the loader, so its own
state is too far on. The start of its iteration is saved instead, with a count of items. Resuming
restores that start and skips that many items.
"""

from __future__ import annotations

import base64
import contextlib
import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, repeat
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch

from dask_torch_data._sampling.checks import check_format, damaged, state_epoch, state_number
from dask_torch_data._sampling.distributed_sampler import DaskDistributedSampler

_LARGEST_COUNT = 10**12  # skipping this many items would take hours, even for the fastest sampler


class Snapshot(TypedDict):
    """What is needed to start an iteration of the wrapped sampler again."""

    drawn: int  # how many items (0 or 1) had been drawn when the next two were saved
    sampler: Any  # the sampler's state_dict, if it has one
    iterator: Any  # its iterator's state_dict, if it has one
    generators: list[str]  # the states of the sampler's generators before the iteration
    default_generator: str | None  # the state of torch's global generator, if the sampler used it


class Origin(NamedTuple):
    """The snapshots from before and after an iteration's first item.

    Some samplers reset their state only at the first ``next``, so the later snapshot is used
    whenever an item has been handed out.
    """

    before: Snapshot
    after_first: Snapshot | None = None

    def snapshot_for(self, count: int) -> Snapshot:
        return self.after_first if count and self.after_first else self.before


def snapshot(sampler: Any) -> Snapshot:
    """Record a sampler between two iterations."""
    return Snapshot(
        drawn=0,
        sampler=_state_of(sampler),
        iterator=None,
        generators=[_encode(generator.get_state()) for generator in _generators(sampler)],
        default_generator=None,
    )


def run(
    sampler: Iterable[Any], saved: Snapshot | None, skip: int, epoch: int | None
) -> tuple[Iterator[Any], Origin]:
    """Begin an iteration, from a snapshot if there is one, and skip ``skip`` items."""
    with _default_generator_at(saved["default_generator"] if saved else None):
        if saved:
            _restore(sampler, saved, epoch)
        if saved and saved["drawn"]:
            iterator = iter(sampler)
            if saved["iterator"] is not None:
                iterator.load_state_dict(copy.deepcopy(saved["iterator"]))  # type: ignore[attr-defined]
            _skip(iterator, skip - saved["drawn"])
            return iterator, Origin(saved)

        before, random_state = snapshot(sampler), torch.get_rng_state()
        iterator = iter(sampler)
        # A sampler that is its own iterator may start again whenever iter is called on it.
        rest = map(next, repeat(iterator)) if iterator is sampler else iterator
        first = [detach(item) for item in islice(rest, 1)]
        if not first and saved and saved["sampler"] is not None:
            # The sampler was restored to the end of the previous epoch, so start the next one.
            return run(sampler, None, skip, epoch)
        if not torch.equal(random_state, torch.get_rng_state()):
            before["default_generator"] = _encode(random_state)
        after = before.copy()
        after["sampler"], after["iterator"] = _state_of(sampler), _state_of(iterator)
        after["drawn"] = int(after["sampler"] is not None or after["iterator"] is not None)
        items = chain(first, rest)
        _skip(items, skip)
        return items, Origin(before, after)


def runs_only_once(sampler: Any) -> bool:
    """Tell a generator and its like from an iterator whose ``__iter__`` starts it again."""
    code = getattr(getattr(type(sampler), "__iter__", None), "__code__", None)
    return isinstance(sampler, Iterator) and not (code and code.co_names)  # only "return self"


def set_epoch(sampler: Any, epoch: int) -> None:
    for layer in layers(sampler):
        if hasattr(layer, "set_epoch"):
            layer.set_epoch(epoch)
            return


def detach(item: Any) -> Any:
    """Copy a batch, since a batch sampler may refill the same one."""
    if isinstance(item, torch.Tensor):
        return item.clone()
    return copy.copy(item) if isinstance(item, list | np.ndarray) else item


def checked_state(state: Any, version: int, sampler: Any, length: int | None) -> dict[str, Any]:
    """Return a copy of a ``PrefetchSampler``'s state, or raise if it cannot resume ``sampler``."""
    keys = {"length", "epoch", "count", "finished", "snapshot"}
    check_format(state, "PrefetchSampler", version, keys)
    saved_length = None if state["length"] is None else state_number("length", state["length"], 0)
    if saved_length != length:
        raise ValueError(
            f"A state resumes only the sampler that it was saved from, but the length is "
            f"{saved_length} in the state and {length} here. Wrap the same sampler, on the same "
            "number of ranks."
        )
    finished = state["finished"]
    if getattr(finished, "ndim", 0) or finished not in (True, False):
        raise TypeError(damaged("finished", "must be True or False", finished))
    most = length if length is not None and _has_exact_length(sampler) else _LARGEST_COUNT
    count = state_number("count", state["count"], 0, 0 if finished else most)
    return {
        **state,
        "epoch": None if state["epoch"] is None else state_epoch(state["epoch"]),
        "count": count,
        "snapshot": _checked_snapshot(state["snapshot"], sampler, count),
    }


def _has_exact_length(sampler: Any) -> bool:
    """Tell whether ``len`` is known to be right. Some endless samplers have a length too."""
    return all(
        isinstance(layer, Sequence | np.ndarray | torch.Tensor)
        or type(layer).__module__.startswith(("torch.utils.data.", "dask_torch_data."))
        for layer in layers(sampler)
    )


def _checked_snapshot(saved: Any, sampler: Any, count: int) -> dict[str, Any]:
    if not isinstance(saved, Mapping):
        raise TypeError(damaged("snapshot", "must be a dict", saved))
    if missing := sorted(Snapshot.__required_keys__ - set(saved)):
        raise ValueError(damaged("snapshot", f"must have the keys {missing}", saved))
    drawn = state_number("drawn", saved["drawn"], 0, min(count, 1))
    texts, generators = saved["generators"], _generators(sampler)
    if not isinstance(texts, list | tuple):
        raise TypeError(damaged("generators", "must be a list", texts))
    if len(texts) != len(generators) or (saved["sampler"] is not None) != _is_stateful(sampler):
        raise ValueError(
            "A state resumes only the sampler that it was saved from, but this "
            f"{type(sampler).__name__} differs in having a generator or a state_dict. "
            "Build it as it was built then."
        )
    for text, generator in zip(texts, generators, strict=True):
        _check_generator("generator", text, generator.device)
    if saved["default_generator"] is not None:
        _check_generator("default_generator", saved["default_generator"], "cpu")
    if isinstance(sampler, DaskDistributedSampler):  # a copy of another sampler may share its state
        copy.copy(sampler).load_state_dict(saved["sampler"])
    return {**saved, "drawn": drawn}


def _check_generator(key: str, text: Any, device: Any) -> None:
    try:
        torch.Generator(device).set_state(_decode(text))
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(damaged(key, "must be a generator's state in base64", text)) from None


def _skip(items: Iterator[Any], count: int) -> None:
    if count and not list(islice(items, count - 1, count)):
        warnings.warn(
            "The wrapped sampler ended before the position in the loaded state, so this epoch has "
            "no rows. Check that the sampler is built as it was when the state was saved.",
            stacklevel=1,
        )


def _restore(sampler: Any, saved: Snapshot, epoch: int | None) -> None:
    for generator, state in zip(_generators(sampler), saved["generators"], strict=True):
        generator.set_state(_decode(state))
    if saved["sampler"] is not None:
        sampler.load_state_dict(copy.deepcopy(saved["sampler"]))
    if epoch is not None and not saved["drawn"]:
        set_epoch(sampler, epoch)


def layers(sampler: Any) -> Iterator[Any]:
    """Yield a sampler and those nested in it, such as the one in a ``BatchSampler``."""
    seen = set()
    while sampler is not None and id(sampler) not in seen:
        seen.add(id(sampler))
        yield sampler
        sampler = getattr(sampler, "sampler", None)


def _generators(sampler: Any) -> list[torch.Generator]:
    found = (getattr(layer, "generator", None) for layer in layers(sampler))
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def _is_stateful(thing: Any) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def _state_of(thing: Any) -> Any:
    return copy.deepcopy(thing.state_dict()) if _is_stateful(thing) else None


@contextlib.contextmanager
def _default_generator_at(state: str | None) -> Iterator[None]:
    """Set torch's global generator to ``state``, if given, and put it back afterwards."""
    with torch.random.fork_rng(devices=[], enabled=state is not None):
        if state is not None:
            torch.set_rng_state(_decode(state))
        yield


def _encode(state: torch.Tensor) -> str:
    return base64.b64encode(state.numpy().tobytes()).decode()


def _decode(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8)
