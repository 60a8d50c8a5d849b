"""The saved state of a sampler or a loader, and its checks."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

import numpy as np

from dask_torch_data._arguments import whole_number

VERSION = 2

_EPOCHS = (-(2**63), 2**64 - 1)  # the range of torch's seeds, to which the epoch is added


class State(TypedDict):
    """Every state has these keys and no dict below them.

    ``torch.distributed.checkpoint`` loads only the keys that a new loader's state has, at any
    depth. It may also take each value from another rank.
    """

    version: int
    epoch: int
    position: int  # in the global order, or else the number of items that a sampler has given
    exhausted: bool  # whether a loader had run out, so that the next epoch follows
    order: str  # JSON of what decides the order
    replay: Any  # for a sampler from elsewhere, a tuple around the dict that starts it again


class Progress(NamedTuple):
    """All numbers below ``end`` have been used, but for those in ``owed``.

    That is base64, of a bit for each number from the last one backwards.
    """

    end: int
    owed: str = ""

    @classmethod
    def of(cls, end: int, left_over: np.ndarray) -> Progress:
        bits = np.bincount(end - 1 - left_over).astype(bool)
        return cls(end, base64.b64encode(np.packbits(bits).tobytes()).decode())

    def left_over(self) -> np.ndarray:
        bits = np.unpackbits(np.frombuffer(base64.b64decode(self.owed), np.uint8))
        return self.end - 1 - np.flatnonzero(bits)[::-1]


def new_state(
    epoch: int, position: int, order: Mapping[str, Any], replay: Any = None, exhausted: bool = False
) -> State:
    return State(
        version=VERSION,
        epoch=epoch,
        position=position,
        exhausted=exhausted,
        order=json.dumps(order, sort_keys=True),
        replay=None if replay is None else (replay,),
    )


def checked(state: Any, owner: str) -> State:
    """Refuse anything but a whole state of this version."""
    check_keys(state, owner, {"version"})
    if state_number("version", state["version"], 1) != VERSION:
        raise ValueError(
            f"This release reads states up to version {VERSION}, but this one has version "
            f"{state['version']!r}. Upgrade dask-torch-data to the release that saved it."
        )
    check_keys(state, owner, set(State.__required_keys__))
    replay = state["replay"]
    if replay is not None and not (isinstance(replay, list | tuple) and len(replay) == 1):
        raise TypeError(damaged("replay", "must be None or hold one dict", replay))
    try:
        order = dict(json.loads(state["order"]))
    except (TypeError, ValueError):
        raise ValueError(damaged("order", "must be a JSON object", state["order"])) from None
    return new_state(
        state_number("epoch", state["epoch"], *_EPOCHS),
        state_number("position", state["position"], 0),
        order,
        replay and replay[0],
        state_flag("exhausted", state["exhausted"]),
    )


def check_keys(state: Any, owner: str, keys: set[str]) -> None:
    remedy = f"Pass what {owner}.state_dict() returned."
    if not isinstance(state, Mapping):
        raise TypeError(f"A state must be a dict, but this is a {type(state).__name__}. {remedy}")
    if missing := sorted(keys - set(state)):
        raise ValueError(f"This is not a {owner}'s state: it lacks {missing}. {remedy}")


def differences(state: State, order: Mapping[str, Any]) -> list[str]:
    """Say how the order that a state was saved from differs from this one."""
    saved = json.loads(state["order"])
    return [
        f"{key} is {saved.get(key)!r:.80} in the state and {value!r:.80} here"
        for key, value in order.items()
        if saved.get(key) != value
    ]


def state_flag(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(damaged(key, "must be True or False", value))
    return value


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
