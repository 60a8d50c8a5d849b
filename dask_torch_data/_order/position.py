"""Where a sampler stands, and that as a saved state."""

from __future__ import annotations

import base64
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from operator import length_hint
from typing import Any, Generic, NamedTuple, TypedDict, TypeVar

import numpy as np

from dask_torch_data._arguments import whole_number
from dask_torch_data._order.steps import Batching, Steps

VERSION = 2

Place = TypeVar("Place")  # where in an epoch to resume, in the terms of one kind of sampler

_EPOCHS = (-(2**63), 2**64 - 1)  # the range of torch's seeds, to which the epoch is added


class _Next(NamedTuple, Generic[Place]):
    """What the next iteration will be."""

    epoch: int = 0
    loaded: tuple[int, Place] | None = None  # an epoch, and the place in it at which to resume
    is_set: bool = False  # by `set_epoch`, since an iteration last began
    begun_by: frozenset[int | None] = frozenset()  # the loaders that go on to the following epoch


class _Undo(NamedTuple, Generic[Place]):
    previous: Iteration | None
    before: _Next[Place]
    after: _Next[Place]


class Position(Generic[Place]):
    """The one holder of a sampler's epoch and place, which its `DaskDataLoader` uses too.

    Attributes
    ----------
    current : Iteration or None
        The one that a state describes. Without one, a state is the start of the next.
    completed : Iteration or None
        The last one, if it handed out all that it had, and no peek or loaded state took it back.
    is_numbered : bool
        Whether ``set_epoch`` was ever called.
    """

    def __init__(self) -> None:
        self.current: Iteration | None = None
        self.completed: Iteration | None = None
        self.is_numbered = False
        self._next: _Next[Place] = _Next()
        self._open: dict[Iteration, _Undo[Place]] = {}  # those that no later choice has replaced
        self._may_peek = True
        self._is_opening = False  # from a call of `iter` on the sampler until its first index
        self._reopenings: int | None = None  # such calls since torchdata loaded a finished epoch
        self._counted = (0, 0)  # a framework's last count of epochs, and the epoch that it meant

    def __getstate__(self) -> dict[str, object]:
        """A copy has the epoch and a loaded place, and no part in a running iteration."""
        return {**vars(self), "current": None, "completed": None, "_open": {}}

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
    def is_running(self) -> bool:
        return self.current in self._open

    @property
    def place(self) -> Place | None:
        """Where the next iteration resumes, or ``None`` if it starts whole."""
        loaded = self._next.loaded
        return loaded[1] if loaded and loaded[0] == self.epoch else None

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch. A loaded place in that epoch is kept."""
        epoch = whole_number("epoch", epoch)
        self._next, self.is_numbered = _Next(epoch, self._next.loaded, is_set=True), True
        self._open = {one: it for one, it in self._open.copy().items() if one.epoch == epoch}
        self._is_opening = False
        if not self.is_running:
            self.current = None

    def follow(self, epoch: int) -> None:
        """Take the epoch from a wrapped sampler. Unlike `set_epoch`, this replaces no iteration."""
        self._next, self.is_numbered = _Next(epoch, self._next.loaded), True

    def follow_count(self, count: int, move_on: Callable[[int], None]) -> None:
        """Go on as a framework counts epochs, but from the last one that was chosen."""
        if not (self.is_set or self.place):
            last_count, last_epoch = self._counted
            epoch = last_epoch + count - last_count if count - last_count in (0, 1) else count
            if epoch != self.epoch:
                move_on(epoch)
        self._counted = count, self.epoch

    def load(self, epoch: int, place: Place, is_finished: bool) -> None:
        """Resume at ``place``, unless the epoch is over and a later one has been chosen."""
        # torchdata's loader calls `iter` and then loads, after the user's `set_epoch`.
        is_over = is_finished or (self._is_opening and self.is_set)
        is_past = is_over and epoch < self.epoch and (self.is_set or epoch + 1 == self.epoch)
        self._next = _Next(self.epoch if is_past else epoch, (epoch, place), self.is_set)
        self._reopenings = 0 if self._is_opening and is_finished and not is_past else None
        self.current, self.completed, self._open = None, None, {}

    def skip_epoch(self) -> None:
        """Go on to the following epoch. ``set_epoch`` can still return to a loaded place."""
        self._next = _Next(self.epoch + 1, self._next.loaded)

    def forget_place(self) -> None:
        self._next = self._next._replace(loaded=None)

    def note_iter(self) -> None:
        """Note that ``iter`` was called on the sampler. Loaders do not draw from every result."""
        self.current, self._is_opening = None, True
        if self._reopenings is not None:
            self._reopenings += 1

    def note_first_next(self) -> bool:
        """Note that such an iterator is drawn from, and tell whether an iteration should begin.

        After torchdata's loader has loaded the state of one that had ended, it calls ``iter`` twice
        more. It draws from the first iterator only if it has workers, and then drops it.
        """
        if self._reopenings == 1 and self.place:
            return False
        if (self._reopenings or 0) > 1 and not self.is_numbered:  # so this is the next epoch
            self.forget_place()
        self._reopenings = None
        return True

    def begin(
        self, start: Callable[[], Iteration], loader: int | None, move_on: Callable[[int], None]
    ) -> Iteration:
        """Call ``start``. If this loader has begun the present epoch, ``move_on`` first."""
        before, previous, running = self._next, self.current, self._open
        self._is_opening = False
        try:
            if loader is not None and loader in before.begun_by:
                move_on(before.epoch + 1)
                self._next = self._next._replace(is_set=False)  # the user has not chosen it
            self.current = iteration = start()
        except BaseException:
            self._next, self.current = before, previous
            raise
        finally:
            self._open = running  # since moving on is no choice that replaces them
        self._next = _Next(iteration.epoch, begun_by=self._next.begun_by | {loader})
        self._open[iteration] = _Undo(previous if loader else None, before, self._next)
        self.completed = None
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
        if iteration.is_complete and not is_undone:
            self.completed = iteration
        iteration.close(is_undone)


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
        self.waiting: Iterator[object] = iter(())
        self.is_drawn = self.is_exhausted = False

    @property
    def count(self) -> int:
        """How many items have been handed out."""
        return self.released - length_hint(self.waiting)

    @property
    def is_complete(self) -> bool:
        return self.is_drawn and self.count == self.drawn

    @abstractmethod
    def draw(self, count: int) -> tuple[np.ndarray | Sequence[object], np.ndarray]:
        """Return items for about ``count`` rows, none at the end, and the rows that they read."""

    @abstractmethod
    def steps(self, batching: Batching, length: int, seed: int) -> Iterator[Steps]:
        """Draw the items as batches of a dataset of ``length`` rows."""

    def following(self, batching: Batching, length: int, seed: int) -> Iterator[Steps]:
        """Return the likely steps of the next epoch, if they can be known. This changes nothing."""
        return iter(())

    @abstractmethod
    def state_after(self, count: int) -> Saved:
        """Return the state once ``count`` items have been used."""

    def end(self) -> None:
        """Note that more was asked for than there is. An error that had to wait is raised now."""
        self.is_exhausted = True

    @abstractmethod
    def close(self, is_undone: bool) -> None:
        """Free the order. If the iteration ``is_undone``, the next one must repeat it."""


class State(TypedDict):
    """Every state has these keys and no dict below them.

    ``torch.distributed.checkpoint`` loads only the keys that a new loader's state has, at any
    depth. It may also take each value from another rank.
    """

    version: int
    epoch: int
    position: int  # in the global order, or else the number of items that a sampler has given
    exhausted: bool  # whether a loader had run out, so that the next epoch follows
    order: str  # the `Facts`, as JSON
    replay: tuple[object] | None  # for a sampler from elsewhere, around what starts it again


class Facts(TypedDict, total=False):
    """What decides an order, so that a state must match it. Arrays are there as digests."""

    mode: str
    rows: int
    seed: int
    epoch_size: int
    pool_bytes: int
    layout: str
    weights: str
    proportions: str
    members: str | dict[str, dict[str, object]]  # if they have names, each one's `Member`
    budget: dict[str, int] | None  # of tokens
    window: list[int | str]  # the budget's `Window` that has been begun, and the `Progress` in it
    length: int | None  # of a sampler from elsewhere


class Saved(NamedTuple):
    """What a `State` says."""

    epoch: int
    position: int
    order: Facts
    replay: object = None
    exhausted: bool = False

    @classmethod
    def read(cls, state: object, owner: str) -> Saved:
        """Refuse anything but a whole state of this version."""
        if (version := version_of(state, owner)) != VERSION:
            raise ValueError(
                f"This release reads states up to version {VERSION}, but this one has version "
                f"{version}. Upgrade dask-torch-data to the release that saved it."
            )
        state = with_keys(state, owner, State.__required_keys__)
        replay = state["replay"]
        if replay is not None and not (isinstance(replay, list | tuple) and len(replay) == 1):
            raise TypeError(damaged("replay", "must be None or hold one dict", replay))
        try:
            order: Facts = {**json.loads(state["order"])}
        except (TypeError, ValueError):
            raise ValueError(damaged("order", "must be a JSON object", state["order"])) from None
        return cls(
            state_number("epoch", state["epoch"], *_EPOCHS),
            state_number("position", state["position"], 0),
            order,
            replay and replay[0],
            state_flag("exhausted", state["exhausted"]),
        )

    def as_state(self) -> State:
        return State(
            version=VERSION,
            epoch=self.epoch,
            position=self.position,
            exhausted=self.exhausted,
            order=json.dumps(self.order, sort_keys=True),
            replay=None if self.replay is None else (self.replay,),
        )

    def differences(self, order: Facts) -> list[str]:
        """Say how the order that this was saved from differs from another."""
        return [
            f"{key} is {self.order.get(key)!r:.80} in the state and {value!r:.80} here"
            for key, value in order.items()
            if self.order.get(key) != value
        ]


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


def version_of(state: object, owner: str) -> int:
    return state_number("version", with_keys(state, owner, {"version"})["version"], 1)


def with_keys(state: object, owner: str, keys: Set[str]) -> Mapping[str, Any]:
    """Return a state, or a part of one, if it is a dict with these keys."""
    remedy = f"Pass what {owner}.state_dict() returned."
    if not isinstance(state, Mapping):
        raise TypeError(f"A state must be a dict, but this is a {type(state).__name__}. {remedy}")
    if missing := sorted(keys - set(state)):
        raise ValueError(f"This is not a {owner}'s state: it lacks {missing}. {remedy}")
    return state


def state_flag(key: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(damaged(key, "must be True or False", value))
    return value


def state_number(key: str, value: object, least: int, most: int = 2**63 - 1) -> int:
    """Return an integer from a state. Unlike an argument, it is not for the user to correct."""
    try:
        return whole_number(key, value, least, most)
    except (TypeError, ValueError) as error:
        rule = f"must be an integer between {least} and {most}"
        raise type(error)(damaged(key, rule, value)) from None


def damaged(key: str, rule: str, value: object) -> str:
    """Return the message for a value that ``state_dict`` cannot have written."""
    return (
        f"A state's {key} {rule}, but it is {value!r:.80}. Pass what state_dict() returned, "
        "unchanged, or load an earlier checkpoint."
    )


def check_consumed(consumed: object, most: int, *, complete: bool) -> int:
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
