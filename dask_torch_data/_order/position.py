"""Where a sampler stands, and that as a saved state."""

from __future__ import annotations

import base64
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from operator import length_hint
from typing import Any, NamedTuple, TypedDict

import numpy as np

from dask_torch_data._arguments import whole_number
from dask_torch_data._order.steps import Batching, Steps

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


class Iteration(ABC):
    """One pass over a sampler. Whoever runs it draws ahead, and says what has been handed out.

    Attributes
    ----------
    released : int
        The sampler's items that have been handed out, or are in ``waiting``.
    batches, rows : int
        How many batches a `DaskDataLoader` has been asked for, and how many rows it has handed out.
    ranks, pool_bytes, loaded_per_row
        What decides how far ahead on-demand chunks are loaded: see `Mode`.
    """

    ranks = 1
    pool_bytes: int | None = None
    loaded_per_row: float | None = None

    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self.released = self.drawn = self.batches = self.rows = 0
        self.waiting: Iterator[Any] = iter(())
        self.is_drawn = self.is_exhausted = False

    @property
    def count(self) -> int:
        """How many items have been handed out."""
        return self.released - length_hint(self.waiting)

    @property
    def is_complete(self) -> bool:
        return self.is_drawn and self.count == self.drawn

    @abstractmethod
    def draw(self, count: int) -> tuple[np.ndarray | list[Any], np.ndarray]:
        """Return items for about ``count`` rows, none at the end, and the rows that they read."""

    @abstractmethod
    def steps(self, batching: Batching, length: int, seed: int) -> Iterator[Steps]:
        """Draw the items as batches of a dataset of ``length`` rows."""

    def following(self, batching: Batching, length: int, seed: int) -> Iterator[Steps]:
        """Return the likely steps of the next epoch, if they can be known. This changes nothing."""
        return iter(())

    @abstractmethod
    def state_after(self, count: int) -> State:
        """Return the state once ``count`` items have been used."""

    def end(self) -> None:
        """Note that more was asked for than there is. An error that had to wait is raised now."""
        self.is_exhausted = True

    @abstractmethod
    def close(self, is_undone: bool) -> None:
        """Free the order. If the iteration ``is_undone``, the next one must repeat it."""


class _Next(NamedTuple):
    epoch: int = 0
    loaded: tuple[int, Any] | None = None  # an epoch, and the place in it at which to resume
    is_set: bool = False  # by `set_epoch`, since an iteration last began
    begun_by: frozenset[int | None] = frozenset()  # the loaders that go on to the following epoch


class _Undo(NamedTuple):
    previous: Iteration | None
    before: _Next
    after: _Next


class Position:
    """The one holder of a sampler's epoch and place, which its `DaskDataLoader` uses too.

    Attributes
    ----------
    current : Iteration or None
        The one that a state describes. Without one, a state is the start of the next.
    is_numbered : bool
        Whether ``set_epoch`` was ever called.
    """

    def __init__(self) -> None:
        self.current: Iteration | None = None
        self.is_numbered = False
        self._next = _Next()
        self._open: dict[Iteration, _Undo] = {}  # those that no later choice has replaced
        self._may_peek = True

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the epoch and a loaded place, and no part in a running iteration."""
        return {**vars(self), "current": None, "_open": {}}

    @property
    def epoch(self) -> int:
        return self._next.epoch

    @property
    def is_set(self) -> bool:
        return self._next.is_set

    @property
    def has_begun(self) -> bool:
        return bool(self._next.begun_by)

    @property
    def place(self) -> Any:
        """Where the next iteration resumes, or ``None`` if it starts whole."""
        loaded = self._next.loaded
        return loaded[1] if loaded and loaded[0] == self.epoch else None

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch. A loaded place in that epoch is kept."""
        epoch = whole_number("epoch", epoch)
        self._next, self.is_numbered = _Next(epoch, self._next.loaded, is_set=True), True
        self._open = {one: it for one, it in self._open.copy().items() if one.epoch == epoch}
        if self.current not in self._open:
            self.current = None

    def follow(self, epoch: int) -> None:
        """Take the epoch from a wrapped sampler. Unlike `set_epoch`, this replaces no iteration."""
        self._next, self.is_numbered = _Next(epoch, self._next.loaded), True

    def load(self, epoch: int, place: Any, is_finished: bool) -> None:
        """Resume at ``place``, unless the epoch is finished and a later one has been chosen."""
        if is_finished and epoch < self.epoch and (self.is_set or epoch + 1 == self.epoch):
            self._next = _Next(self.epoch, (epoch, place), self.is_set)
        else:
            self._next = _Next(epoch, (epoch, place), self.is_set)
        self.current, self._open = None, {}

    def skip_epoch(self) -> None:
        """Go on to the following epoch. ``set_epoch`` can still return to a loaded place."""
        self._next = _Next(self.epoch + 1, self._next.loaded)

    def forget_place(self) -> None:
        self._next = self._next._replace(loaded=None)

    def begin(
        self, start: Callable[[], Iteration], loader: int | None, move_on: Callable[[int], None]
    ) -> Iteration:
        """Call ``start``. If this loader has begun the present epoch, ``move_on`` first."""
        before, previous, running = self._next, self.current, self._open
        try:
            if loader is not None and loader in before.begun_by:
                move_on(before.epoch + 1)
            self.current = iteration = start()
        except BaseException:
            self._next, self.current = before, previous
            raise
        finally:
            self._open = running  # since moving on is no choice that replaces them
        self._next = _Next(iteration.epoch, begun_by=self._next.begun_by | {loader})
        self._open[iteration] = _Undo(previous if loader else None, before, self._next)
        return iteration

    def go_on_with(self, iteration: Iteration) -> None:
        """Note that an iteration, which may not be the newest, has been asked for more."""
        if undo := self._open.get(iteration):
            self.current = iteration
        if iteration.batches == 2:
            self._may_peek = True
            if undo:  # or all earlier iterations would stay alive
                self._open[iteration] = undo._replace(previous=None)

    def close(self, iteration: Iteration, *, may_be_a_peek: bool = False) -> None:
        """End an iteration. One that was dropped after one batch is undone, but not twice running.

        This waits for no lock, so a finalizer may call it.
        """
        undo, is_undone = self._open.pop(iteration, None), False
        if may_be_a_peek and iteration.batches == 1 and not iteration.is_exhausted and undo:
            if is_undone := self._may_peek and self._next is undo.after:
                self._next = undo.before
            self._may_peek = False
            is_in_a_loop = (
                undo.previous and undo.previous.batches > 1 and undo.previous in self._open
            )
            if self.current is iteration and (is_undone or is_in_a_loop):
                self.current = undo.previous
        self._may_peek |= iteration.is_exhausted
        iteration.close(is_undone)
