"""Checks of the plain arguments that the companions take."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection
from typing import Any


def whole_number(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, but it is {value!r}. Pass an int.")
    if (number := operator.index(value)) < minimum:
        raise ValueError(f"{name} is too small: it is {number}. Pass {minimum} or more.")
    return number


def positive_number(name: str, value: Any, *, or_zero: bool = False) -> float:
    if isinstance(value, str) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, but it is {value!r}. Pass a float.")
    number = float(value)
    if not (0 < number < math.inf or (or_zero and number == 0)):
        remedy = "of 0 or more" if or_zero else "above 0"
        raise ValueError(f"{name} is out of range: it is {number}. Pass a finite number {remedy}.")
    return number


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, but it is {value!r}.")
    return value
