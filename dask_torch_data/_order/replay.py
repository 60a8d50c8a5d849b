"""Saves and restores the position of a sampler from elsewhere.

When a state is saved, the sampler has already been read ahead of the loader, so its own
state is too far on. The start of its iteration is saved instead, with a count of items. Resuming
restores that start and skips that many items.
"""

from __future__ import annotations

import base64
import contextlib
import copy
import inspect
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice, repeat
from typing import Any, NamedTuple, TypedDict, cast

import numpy as np
import torch

from dask_torch_data._compat.frameworks import hidden_sampler
from dask_torch_data._order.position import damaged, state_number
from dask_torch_data._order.steps import is_batch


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
            items: Iterator[Any] = map(_detach, map(next, repeat(iterator)))
            skip_items(items, skip - saved["drawn"])
            return items, Origin(saved)

        before, random_state = snapshot(sampler), torch.get_rng_state()
        iterator = iter(sampler)
        # A sampler that is its own iterator may start again whenever iter is called on it.
        rest = map(next, repeat(iterator)) if iterator is sampler else iterator
        first = [_detach(item) for item in islice(rest, 1)]
        if not first and saved and saved["sampler"] is not None:
            # The sampler was restored to the end of the previous epoch, so start the next one.
            return run(sampler, None, skip, epoch)
        if not torch.equal(random_state, torch.get_rng_state()):
            before["default_generator"] = _encode(random_state)
        after = before.copy()
        after["sampler"], after["iterator"] = _state_of(sampler), _state_of(iterator)
        after["drawn"] = int(after["sampler"] is not None or after["iterator"] is not None)
        items = chain(first, map(_detach, rest) if first and is_batch(first[0]) else rest)
        skip_items(items, skip)
        return items, Origin(before, after)


def runs_only_once(sampler: Any) -> bool:
    """Tell a generator and its like from an iterator whose ``__iter__`` starts it again."""
    if not isinstance(sampler, Iterator):
        return False
    if inspect.isfunction(start := type(sampler).__iter__):
        try:
            start(object())  # which fails if it does more than return self
        except (AttributeError, TypeError):
            return False
    return True


def seeds(sampler: Any, saved: Snapshot) -> list[int]:
    """Return the seeds of the generators that a snapshot restores."""
    own = [generator.initial_seed() for generator in _generators(sampler)]
    return own if saved["default_generator"] is None else [*own, torch.initial_seed()]


def set_epoch(sampler: Any, epoch: int) -> None:
    for layer in layers(sampler):
        if hasattr(layer, "set_epoch"):
            layer.set_epoch(epoch)
            return


def _detach(item: Any) -> Any:
    """Copy a batch, since a batch sampler may refill the same one."""
    if isinstance(item, torch.Tensor):
        return item.clone()
    return copy.copy(item) if isinstance(item, list | np.ndarray) else item


def checked_snapshot(saved: Any, sampler: Any, count: int) -> Snapshot:
    """Return a copy of a state's snapshot, or raise if it cannot start ``sampler`` again."""
    if not isinstance(saved, Mapping):
        raise TypeError(damaged("snapshot", "must be a dict", saved))
    if missing := sorted(Snapshot.__required_keys__ - set(saved)):
        raise ValueError(damaged("snapshot", f"must have the keys {missing}", saved))
    drawn = state_number("drawn", saved["drawn"], 0, min(count, 1))
    texts, generators = saved["generators"], _generators(sampler)
    if not isinstance(texts, list | tuple):
        raise TypeError(damaged("generators", "must be a list", texts))
    if len(texts) < len(
        generators
    ):  # a state of version 1 has none from inside Lightning's wrapper
        generators = _generators(sampler, with_hidden=False)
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
    return cast(Snapshot, {**saved, "drawn": drawn})


def _check_generator(key: str, text: Any, device: Any) -> None:
    try:
        torch.Generator(device).set_state(_decode(text))
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(damaged(key, "must be a generator's state in base64", text)) from None


def skip_items(items: Iterator[Any], count: int) -> None:
    if count and not list(islice(items, count - 1, count)):
        raise ValueError(
            f"Resuming runs the sampler up to the saved position, but it ended before {count:,} "
            "items. Build it as it was built when the state was saved."
        )


def _restore(sampler: Any, saved: Snapshot, epoch: int | None) -> None:
    for generator, state in zip(_generators(sampler), saved["generators"], strict=False):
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


def _generators(sampler: Any, *, with_hidden: bool = True) -> list[torch.Generator]:
    visible = list(layers(sampler))
    hidden = layers(hidden_sampler(visible[-1])) if with_hidden else ()
    found = (getattr(layer, "generator", None) for layer in (*visible, *hidden))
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
