"""Checks of the plain arguments: integers, positive numbers, choices and functions."""

from __future__ import annotations

import contextlib
import inspect
import math
import operator
import sys
import weakref
from collections.abc import Collection
from typing import Any

_takes_rng: weakref.WeakKeyDictionary[object, bool] = weakref.WeakKeyDictionary()


def whole_number(
    name: str, value: object, minimum: int | None = None, maximum: int | None = None
) -> int:
    """Return an integer of any type as an ``int``. Booleans are refused."""
    number = None
    if hasattr(value, "__index__") and not isinstance(value, bool):
        with contextlib.suppress(TypeError):  # an array has that method, whatever it holds
            number = operator.index(value)
    if number is None:
        raise TypeError(f"{name} must be an integer, but it is {value!r:.80}. Pass an int.")
    if minimum is not None and number < minimum:
        raise ValueError(
            f"{name} must be at least {minimum}, but it is {number}. Pass {minimum} or more."
        )
    if maximum is not None and number > maximum:
        raise ValueError(
            f"{name} must be at most {maximum}, but it is {number}. Pass {maximum} or less."
        )
    return number


def positive_number(name: str, value: object, *, or_zero: bool = False) -> float:
    if isinstance(value, str) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, but it is {value!r}. Pass a float.")
    number = float(value)
    if not (0 < number < math.inf or (or_zero and number == 0)):
        remedy = "of 0 or more" if or_zero else "above 0"
        raise ValueError(f"{name} is out of range: it is {number}. Pass a finite number {remedy}.")
    return number


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, but it is {value!r}.")
    return value


def takes_rng(function: Any) -> bool:
    """Tell whether ``function`` has a required parameter named ``rng``, after its first."""
    with contextlib.suppress(KeyError, TypeError):  # not every callable can be a key
        return _takes_rng[function]
    try:
        is_module = isinstance(function, getattr(sys.modules.get("torch.nn"), "Module", ()))
        called = function.forward if is_module else function
        _, *others = inspect.signature(called).parameters.values()
    except (TypeError, ValueError):  # it is built in, or takes nothing
        others = []
    found = any(one.name == "rng" and one.default is one.empty for one in others)
    with contextlib.suppress(TypeError):
        _takes_rng[function] = found
    return found
