"""Checks of what users hand to either sampler."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any


def is_dataset(thing: Any) -> bool:
    return hasattr(thing, "__len__") and not isinstance(thing, str)


def integer(name: str, value: Any, least: int | None = None) -> int:
    """Return an argument as a plain ``int``."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, but it is {value!r}. Pass an int.") from None
    if least is not None and number < least:
        raise ValueError(
            f"{name} must be at least {least}, but it is {number}. Pass {least} or more."
        )
    return number


def check_format(state: Any, owner: str, version: int, keys: set[str]) -> None:
    """Refuse anything but a state of this version, with these keys."""
    remedy = f"Pass what {owner}.state_dict() returned."
    if not isinstance(state, Mapping):
        raise TypeError(f"A state must be a dict, but this is a {type(state).__name__}. {remedy}")
    if state.get("version", version) != version:
        raise ValueError(
            f"This release reads states of version {version}, but this one has version "
            f"{state['version']!r}. Upgrade dask-torch-data to the release that saved it."
        )
    if missing := sorted({"version", *keys} - set(state)):
        raise ValueError(f"This is not a {owner}'s state: it lacks {missing}. {remedy}")


def check_consumed(consumed: Any, most: int, *, complete: bool) -> int:
    """Return ``consumed``, which may overshoot only where a short last batch explains it."""
    count = integer("consumed", consumed, least=0)
    if count > most and not complete:
        raise ValueError(
            f"consumed cannot exceed what the sampler has to hand out so far, but consumed={count} "
            f"and that is {most}. Count on this rank only, and from 0 each time an iteration "
            "begins, also after a resume."
        )
    return min(count, most)
