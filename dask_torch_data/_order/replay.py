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
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch

from dask_torch_data._compat.frameworks import hidden_sampler, is_stateful
from dask_torch_data._order.position import Saved, damaged, state_flag, state_number, with_keys
from dask_torch_data._order.steps import is_batch

_LARGEST_COUNT = 10**12  # skipping this many items would take hours, even for the fastest sampler


class Place(TypedDict):
    """A state's ``replay``."""

    count: int  # the items that have been used
    rows_before: int  # their rows, if they are a loader's batches
    finished: bool  # whether the epoch is over, so that the snapshot is from before the next
    is_numbered: bool  # whether the epoch was set through us; if not, the sampler keeps its own
    snapshot: Snapshot
    saved_by: list[int] | None  # the rank, the number of ranks and the generators' seeds, if known


class Snapshot(TypedDict):
    """What is needed to start an iteration of the wrapped sampler again."""

    drawn: int  # how many items (0 or 1) had been drawn when the next two were saved
    sampler: object  # the sampler's state_dict, if it has one
    iterator: object  # its iterator's state_dict, if it has one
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


def snapshot(sampler: object) -> Snapshot:
    """Record a sampler between two iterations."""
    return Snapshot(
        drawn=0,
        sampler=_state_of(sampler),
        iterator=None,
        generators=generator_states(sampler),
        default_generator=None,
    )


def generator_states(sampler: object) -> list[str]:
    return [_encode(generator.get_state()) for generator in _generators(sampler)]


def run(
    sampler: Iterable[object], saved: Snapshot | None, skip: int, epoch: int | None
) -> tuple[Iterator[object], Origin]:
    """Begin an iteration, from a snapshot if there is one, and skip ``skip`` items."""
    with _default_generator_at(saved["default_generator"] if saved else None):
        if saved:
            _restore(sampler, saved, epoch)
        if saved and saved["drawn"]:
            iterator = iter(sampler)
            load(iterator, saved["iterator"])
            items: Iterator[object] = map(_detach, map(next, repeat(iterator)))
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


def runs_only_once(sampler: object) -> bool:
    """Tell a generator and its like from an iterator whose ``__iter__`` starts it again."""
    if not isinstance(sampler, Iterator):
        return False
    if inspect.isfunction(start := type(sampler).__iter__):
        try:
            start(object())  # which fails if it does more than return self
        except (AttributeError, TypeError):
            return False
    return True


def seeds(sampler: object, saved: Snapshot) -> list[int]:
    """Return the seeds of the generators that a snapshot restores."""
    own = [generator.initial_seed() for generator in _generators(sampler)]
    return own if saved["default_generator"] is None else [*own, torch.initial_seed()]


def set_epoch(sampler: object, epoch: int) -> None:
    for layer in layers(sampler):
        if hasattr(layer, "set_epoch"):
            layer.set_epoch(epoch)
            return


def _detach(item: object) -> object:
    """Copy a batch, since a batch sampler may refill the same one."""
    if isinstance(item, torch.Tensor):
        return item.clone()
    return copy.copy(item) if isinstance(item, list | np.ndarray) else item


def checked_place(saved: Saved, sampler: object) -> Place:
    """Return a copy of a state's place, or raise if it cannot start ``sampler`` again."""
    place = with_keys(saved.replay, "PrefetchSampler", Place.__required_keys__)
    finished = state_flag("finished", place["finished"])
    count = state_number("count", place["count"], 0, 0 if finished else _LARGEST_COUNT)
    state_number("position", saved.position, count, count)
    return Place(
        count=count,
        rows_before=state_number("rows_before", place["rows_before"], 0),
        finished=finished,
        is_numbered=state_flag("is_numbered", place["is_numbered"]),
        snapshot=_checked_snapshot(place["snapshot"], sampler, count),
        saved_by=place["saved_by"],
    )


def _checked_snapshot(saved: object, sampler: object, count: int) -> Snapshot:
    if not isinstance(saved, Mapping):
        raise TypeError(damaged("snapshot", "must be a dict", saved))
    if missing := sorted(Snapshot.__required_keys__ - set(saved)):
        raise ValueError(damaged("snapshot", f"must have the keys {missing}", saved))
    drawn = state_number("drawn", saved["drawn"], 0, min(count, 1))
    texts, generators = saved["generators"], _generators(sampler)
    if not isinstance(texts, list | tuple):
        raise TypeError(damaged("generators", "must be a list", texts))
    if len(texts) != len(generators) or (saved["sampler"] is not None) != is_stateful(sampler):
        raise ValueError(
            "A state resumes only the sampler that it was saved from, but this "
            f"{type(sampler).__name__} differs in having a generator or a state_dict. "
            "Build it as it was built then."
        )
    for text, generator in zip(texts, generators, strict=True):
        _check_generator("generator", text, generator.device)
    if saved["default_generator"] is not None:
        _check_generator("default_generator", saved["default_generator"], "cpu")
    return Snapshot(
        drawn=drawn,
        sampler=saved["sampler"],
        iterator=saved["iterator"],
        generators=list(texts),
        default_generator=saved["default_generator"],
    )


def _check_generator(key: str, text: str, device: torch.device | str) -> None:
    try:
        torch.Generator(device).set_state(_decode(text))
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(damaged(key, "must be a generator's state in base64", text)) from None


def skip_items(items: Iterator[object], count: int) -> None:
    if count and not list(islice(items, count - 1, count)):
        raise ValueError(
            f"Resuming runs the sampler up to the saved position, but it ended before {count:,} "
            "items. Build it as it was built when the state was saved."
        )


def _restore(sampler: object, saved: Snapshot, epoch: int | None) -> None:
    for generator, state in zip(_generators(sampler), saved["generators"], strict=False):
        generator.set_state(_decode(state))
    load(sampler, saved["sampler"])
    if saved["sampler"] is not None and epoch is not None and not saved["drawn"]:
        set_epoch(sampler, epoch)


def layers(sampler: object) -> Iterator[object]:
    """Yield a sampler and those nested in it, such as the one in a ``BatchSampler``."""
    seen = set()
    while sampler is not None and id(sampler) not in seen:
        seen.add(id(sampler))
        yield sampler
        sampler = getattr(sampler, "sampler", None)


def _generators(sampler: object) -> list[torch.Generator]:
    visible = list(layers(sampler))
    hidden = (one for layer in visible for one in layers(hidden_sampler(layer)))
    found = (getattr(layer, "generator", None) for layer in (*visible, *hidden))
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def _state_of(thing: object) -> object:
    return copy.deepcopy(thing.state_dict()) if is_stateful(thing) else None


def load(thing: Any, state: object) -> None:
    if state is not None:
        thing.load_state_dict(copy.deepcopy(state))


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
