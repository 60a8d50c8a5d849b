"""Put somebody else's sampler back where it was.

By the time a state is saved, the wrapped sampler has been drawn further than the loader has come,
so its state then is of no use. Instead its start is recorded, and it is run forward from there.
"""

from __future__ import annotations

import base64
import contextlib
import copy
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch


class Snapshot(TypedDict):
    drawn: int  # how many items the two states below are into their iteration
    sampler: Any
    iterator: Any
    generators: list[str]  # the sampler's own, as they were before the iteration
    default_generator: str | None  # torch's global one, if the sampler drew on it


class Origin(NamedTuple):
    """How an iteration began.

    Some samplers reset their state only at the first ``next``, so the snapshot taken after it is
    the one to trust.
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
    """Begin an iteration, from a snapshot if there is one, and pass over ``skip`` items."""
    with _default_generator_at(saved["default_generator"] if saved else None):
        if saved:
            _restore(sampler, saved, epoch)
        if saved and saved["drawn"]:
            iterator = iter(sampler)
            if saved["iterator"] is not None:
                iterator.load_state_dict(copy.deepcopy(saved["iterator"]))  # type: ignore[attr-defined]
            deque(islice(iterator, skip - saved["drawn"]), maxlen=0)
            return iterator, Origin(saved)

        before, random_state = snapshot(sampler), torch.get_rng_state()
        iterator = iter(sampler)
        first = [detach(item) for item in islice(iterator, 1)]
        if not first and saved and saved["sampler"] is not None:
            # Its state marked the end of the epoch before, which it has now played out.
            return run(sampler, None, skip, epoch)
        if not torch.equal(random_state, torch.get_rng_state()):
            before["default_generator"] = _encode(random_state)
        after = before.copy()
        after["sampler"], after["iterator"] = _state_of(sampler), _state_of(iterator)
        after["drawn"] = int(after["sampler"] is not None or after["iterator"] is not None)
        items = chain(first, iterator)
        deque(islice(items, skip), maxlen=0)
        return items, Origin(before, after)


def set_epoch(sampler: Any, epoch: int) -> None:
    for layer in _layers(sampler):
        if hasattr(layer, "set_epoch"):
            layer.set_epoch(epoch)
            return


def detach(item: Any) -> Any:
    """Copy a batch, since a batch sampler may refill the same one."""
    if isinstance(item, torch.Tensor):
        return item.clone()
    return copy.copy(item) if isinstance(item, list | np.ndarray) else item


def check_fits(sampler: Any, saved: Snapshot) -> None:
    stateful = saved["sampler"] is not None
    if len(_generators(sampler)) != len(saved["generators"]) or stateful != _is_stateful(sampler):
        raise ValueError(
            "A state resumes only the sampler that it was saved from, but this "
            f"{type(sampler).__name__} differs in having a generator or a state_dict. "
            "Build it as it was built then."
        )


def _restore(sampler: Any, saved: Snapshot, epoch: int | None) -> None:
    for generator, state in zip(_generators(sampler), saved["generators"], strict=True):
        generator.set_state(_decode(state))
    if saved["sampler"] is not None:
        sampler.load_state_dict(copy.deepcopy(saved["sampler"]))
    if epoch is not None and not saved["drawn"]:
        set_epoch(sampler, epoch)


def _layers(sampler: Any) -> Iterator[Any]:
    """Yield a sampler and those inside it, as a ``BatchSampler`` has one."""
    seen = set()
    while sampler is not None and id(sampler) not in seen:
        seen.add(id(sampler))
        yield sampler
        sampler = getattr(sampler, "sampler", None)


def _generators(sampler: Any) -> list[torch.Generator]:
    found = (getattr(layer, "generator", None) for layer in _layers(sampler))
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def _is_stateful(thing: Any) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def _state_of(thing: Any) -> Any:
    return copy.deepcopy(thing.state_dict()) if _is_stateful(thing) else None


@contextlib.contextmanager
def _default_generator_at(state: str | None) -> Iterator[None]:
    """Rewind torch's global generator for a moment, without disturbing the training."""
    with torch.random.fork_rng(devices=[], enabled=state is not None):
        if state is not None:
            torch.set_rng_state(_decode(state))
        yield


def _encode(state: torch.Tensor) -> str:
    return base64.b64encode(state.numpy().tobytes()).decode()


def _decode(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8)
