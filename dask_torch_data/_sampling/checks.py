"""Checks of the arguments and saved states that both samplers take."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dask_torch_data._arguments import whole_number

# The range of torch's seeds, to which the epoch is added.
_EPOCHS = (-(2**63), 2**64 - 1)


def is_dataset(thing: Any) -> bool:
    return hasattr(thing, "__len__") and not isinstance(thing, str)


def check_format(state: Any, owner: str, version: int, keys: set[str]) -> None:
    """Refuse anything but a state of this version, with these keys."""
    remedy = f"Pass what {owner}.state_dict() returned."
    if not isinstance(state, Mapping):
        raise TypeError(f"A state must be a dict, but this is a {type(state).__name__}. {remedy}")
    if "version" in state and state_number("version", state["version"], 1) != version:
        raise ValueError(
            f"This release reads states of version {version}, but this one has version "
            f"{state['version']!r}. Upgrade dask-torch-data to the release that saved it."
        )
    if missing := sorted({"version", *keys} - set(state)):
        raise ValueError(f"This is not a {owner}'s state: it lacks {missing}. {remedy}")


def check_position(
    state: Any, version: int, identity: Mapping[str, Any], size: int
) -> tuple[int, int]:
    """Return the position and epoch in a ``DaskDistributedSampler``'s state.

    ``identity`` holds the values that decide the sampler's order, and ``size`` is its length.
    """
    keys = {"mode", "rows", "seed", "epoch", "position"}
    check_format(state, "DaskDistributedSampler", version, keys)
    differences = []
    for key, value in identity.items():
        saved = state.get(key)
        if getattr(saved, "ndim", 0) or saved != value:
            differences.append(f"{key} is {saved!r:.80} in the state and {value!r} here")
    if differences:
        raise ValueError(
            f"A state resumes only the order that it was saved from, but {'; '.join(differences)}. "
            "Use the same data and options, or start afresh with set_epoch(state['epoch'])."
        )
    return state_number("position", state["position"], 0, size), state_epoch(state["epoch"])


def state_epoch(value: Any) -> int:
    return state_number("epoch", value, *_EPOCHS)


def state_number(key: str, value: Any, least: int, most: int = 2**63 - 1) -> int:
    """Return an integer from a state. Unlike an argument, it is not for the user to correct."""
    try:
        return whole_number(key, value, least, most)
    except (TypeError, ValueError) as error:
        rule = f"must be an integer between {least} and {most}"
        raise type(error)(damaged(key, rule, value)) from None


def damaged(key: str, rule: str, value: Any) -> str:
    """Return the message for a value that ``state_dict`` cannot have written."""
    return (
        f"A state's {key} {rule}, but it is {value!r:.80}. Pass what state_dict() returned, "
        "unchanged, or load an earlier checkpoint."
    )


def check_consumed(consumed: Any, most: int, *, complete: bool) -> int:
    """Return ``consumed``, but no more than ``most``.

    A larger count is accepted once the iteration is ``complete``, since a user who multiplies
    steps by the batch size counts a short last batch as a full one.
    """
    count = whole_number("consumed", consumed, 0)
    if count > most and not complete:
        raise ValueError(
            f"consumed cannot exceed what the sampler has to hand out so far, but consumed={count} "
            f"and that is {most}. Count on this rank only, and from 0 each time an iteration "
            "begins, also after a resume."
        )
    return min(count, most)
