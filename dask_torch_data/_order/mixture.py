"""The members of a concatenation, interleaved in given shares."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from dask_torch_data._order.hashing import below, derive_key, digest, hash64
from dask_torch_data._order.modes import Mode, Order
from dask_torch_data._order.position import Progress, damaged

LONGEST = 2**62  # the length of the sequence that epochs are cut from
_FINEST = 2**24  # the largest denominator of a share
_NONE = np.empty(0, np.int64)

Key = str | int  # a member's name, or else its number


class Member(NamedTuple):
    """What a state keeps of a named member, also while it has no share.

    Its passes, laid end to end, are a sequence of items. Its nth turn gives item ``n + shift``.

    Attributes
    ----------
    pools, layout
        In a block order, the pools that shape and that hold its blocks, and a digest of those.
    end, owed
        Its `Progress` when the mixture last changed. The turns just before ``end`` give the items
        that were then left over.
    """

    rows: int
    share: str
    pools: list[int]
    layout: str
    shift: int = 0
    end: int = 0
    owed: str = ""

    def items_at(self, turns: np.ndarray) -> np.ndarray:
        items = turns + self.shift
        if self.owed and (items < self.end).any():
            owed = Progress(self.end, self.owed).left_over()
            is_owed = (self.end - len(owed) <= items) & (items < self.end)
            items[is_owed] = owed[items[is_owed] - self.end]
        return items

    def progress(self, turns: int, unused: np.ndarray) -> Progress:
        """Return how far it has come after so many turns, of which some were not used."""
        end = turns + self.shift
        if 0 < self.end - end <= len(Progress(self.end, self.owed).left_over()):
            unused, end = np.append(unused, np.arange(turns, self.end - self.shift)), self.end
        return Progress.of(end, self.items_at(unused))


class Mixture(Mode):
    """Epochs are consecutive stretches of one sequence, which takes turns between the members.

    Each member goes through its rows in passes, and every pass has an order of its own. With
    ``names``, neither that nor the turns depend on where a member stands in the concatenation.
    """

    def __init__(
        self,
        name: str,
        modes: Sequence[Mode],
        shares: Sequence[Fraction],
        size: int,
        pool_bytes: int | None = None,
        names: Sequence[str] = (),
        members: Mapping[str, Member] | None = None,
    ) -> None:
        super().__init__(size, {"epoch_size": size})
        self.name, self.pool_bytes = f"{name}-mixture", pool_bytes
        keys: Sequence[Key] = names or range(len(modes))
        starts = itertools.accumulate((mode.size for mode in modes), initial=0)
        self._modes = dict(zip(keys, zip(modes, starts, strict=False), strict=True))
        if members:
            self._keep(members)
        else:
            self.members: Mapping[str, Member] = {}
            self._shares: dict[Key, Fraction] = dict(enumerate(shares))
            details = repr([(mode.size, *sorted(mode.facts.items())) for mode in modes])
            self.facts["proportions"] = digest(*(np.array(s.as_integer_ratio()) for s in shares))
            self.facts["members"] = digest(np.array(list(details.encode())))
        if pool_bytes:
            self.facts["pool_bytes"] = pool_bytes
            self.pool_bytes = max(pool_bytes, sum(mode.pool_bytes or 0 for mode in modes))

    def order(self, seed: int, epoch: int) -> Order:
        @functools.lru_cache(2 * len(self._shares))
        def order_of(key: Key, nth_pass: int) -> Order:
            purpose, number = (f"member {key}", 0) if isinstance(key, str) else ("member", key)
            own_seed = int(derive_key(f"mixture {purpose}", seed, number))
            return self._modes[key][0].order(own_seed, nth_pass)

        def rows_at(positions: np.ndarray) -> np.ndarray:
            rows = np.empty_like(positions)
            for key, where, own, _ in turns.divide(positions + epoch * self.size % LONGEST):
                mode, first_row = self._modes[key]
                items = self.members[key].items_at(own) if isinstance(key, str) else own
                passes, own = np.divmod(items, mode.size)
                borders = [0, *np.flatnonzero(np.diff(passes)) + 1, len(own)] if len(own) else []
                for start, stop in itertools.pairwise(borders):
                    found = order_of(key, int(passes[start]))(own[start:stop])
                    rows[where[start:stop]] = found + first_row
            return rows

        turns = _Turns(self._shares, seed)
        return rows_at

    def going_on(self, done: Mapping[str, Progress], seed: int, epoch: int, start: int) -> Mixture:
        """Return this mixture with members that have come so far at this position of the epoch."""
        turns = _Turns(self._shares, seed).divide(end=epoch * self.size % LONGEST + start)
        before, members = {part.key: part.end for part in turns}, {}
        for name, member in self.members.items():
            end, owed = progress = done.get(name, Progress(0))
            shift = end - len(progress.left_over()) - before.get(name, 0)
            members[name] = member._replace(shift=shift, end=end if owed else 0, owed=owed)
        mixture = copy.copy(self)
        mixture._keep(members)
        return mixture

    def _keep(self, members: Mapping[str, Member]) -> None:
        self.members, self._shares = members, _shares_of(members)
        self.facts = {**self.facts, "members": {k: v._asdict() for k, v in members.items()}}


def saved_members(saved: Any) -> dict[str, Member]:
    """Return the members that a state has recorded."""
    try:
        members = {name: Member(**fields) for name, fields in saved.items()}
        kinds = {tuple(map(type, member)) for member in members.values()}
        if kinds == {(int, str, list, str, int, int, str)} and _shares_of(members):
            return members
    except (TypeError, ValueError, ZeroDivisionError):
        pass
    raise ValueError(damaged("members", "must give each member's share and place", saved))


def progress_of(
    members: Mapping[str, Member], seed: int, first_turn: int, done: Progress
) -> dict[str, Progress]:
    """Return how far each member has come, in an epoch that began at ``first_turn``."""
    first_turn %= LONGEST
    parts = _Turns(_shares_of(members), seed).divide(
        done.left_over() + first_turn, done.end + first_turn
    )
    own = {part.key: (part.end, part.turns) for part in parts}
    return {name: one.progress(*own.get(name, (0, _NONE))) for name, one in members.items()}


class _Part(NamedTuple):
    """Which of some turns are one member's, and its own numbers for them and for their end."""

    key: Key
    where: np.ndarray
    turns: np.ndarray
    end: int


class _Turns:
    """Whose each turn is.

    The members are halved. The turns are cut into even runs, and the half with the smaller share
    gets one turn of each run. That one is random, or a rank might never see a member.
    """

    def __init__(self, shares: Mapping[Key, Fraction], seed: int) -> None:
        self._keys, self._shares, self._seed = list(shares), list(shares.values()), seed

    def divide(self, turns: np.ndarray = _NONE, end: int = 0) -> Iterator[_Part]:
        used = [number for number, share in enumerate(self._shares) if share]
        return self._divide(used, np.arange(len(turns)), turns, end)

    def _divide(
        self, numbers: list[int], where: np.ndarray, turns: np.ndarray, end: int
    ) -> Iterator[_Part]:
        if len(numbers) == 1:
            yield _Part(self._keys[numbers[0]], where, turns, end)
            return
        middle = len(numbers) // 2
        few, many = sorted([numbers[:middle], numbers[middle:]], key=self._share_of)
        runs, period = _rounded(self._share_of(few) / self._share_of(numbers)).as_integer_ratio()
        periods, at = np.divmod(np.append(turns, end), period)
        run = ((at + 1) * runs - 1) // period
        start, stop = run * period // runs, (run + 1) * period // runs
        run += periods * runs
        key = derive_key(f"mixture turn {len(numbers)}", self._seed, numbers[0])
        chosen = start + below(hash64(run, key), stop - start)
        run += at > chosen  # now the turns that the few have had
        hit, own, own_end = (at == chosen)[:-1], run[:-1], int(run[-1])
        yield from self._divide(few, where[hit], own[hit], own_end)
        yield from self._divide(many, where[~hit], (turns - own)[~hit], end - own_end)

    def _share_of(self, numbers: list[int]) -> Fraction:
        return sum((self._shares[number] for number in numbers), Fraction())


def as_shares(proportions: np.ndarray) -> list[Fraction]:
    """Return simple fractions of 1, so that ``[0.7, 0.3]`` and ``[7, 3]`` give one order."""
    exact = list(map(Fraction, proportions.tolist()))
    total = sum(exact)
    return [value and _rounded(value / total) for value in exact]


def _shares_of(members: Mapping[str, Member]) -> dict[Key, Fraction]:
    return {name: share for name in sorted(members) if (share := Fraction(members[name].share)) > 0}


def _rounded(share: Fraction) -> Fraction:
    return max(share.limit_denominator(_FINEST), Fraction(1, _FINEST))
