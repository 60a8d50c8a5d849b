"""The members of a concatenation, interleaved in given shares."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from dask_torch_data._order.hashing import below, derive_key, digest, hash64
from dask_torch_data._order.modes import Mode, Order

LONGEST = 2**62  # the length of the sequence that epochs are cut from
_FINEST = 2**24  # the largest denominator of a share


class Mixture(Mode):
    """Epochs are consecutive stretches of one sequence, which takes turns between the members.

    Each member goes through its rows in passes, and every pass has an order of its own.
    """

    def __init__(
        self,
        name: str,
        members: Sequence[Mode],
        shares: Sequence[Fraction],
        size: int,
        pool_bytes: int | None = None,
    ) -> None:
        self.name, self.pool_bytes = f"{name}-mixture", pool_bytes
        self._members, self._shares = members, shares
        self._starts = [0, *itertools.accumulate(member.size for member in members)]
        details = repr([(member.size, *sorted(member.facts.items())) for member in members])
        super().__init__(
            size,
            epoch_size=size,
            proportions=digest(*(np.array(share.as_integer_ratio()) for share in shares)),
            members=digest(np.array(list(details.encode()))),
            **({"pool_bytes": pool_bytes} if pool_bytes else {}),
        )

    def order(self, seed: int, epoch: int) -> Order:
        used = [number for number, share in enumerate(self._shares) if share]

        @functools.lru_cache(2 * len(used))
        def order_of(number: int, nth_pass: int) -> Order:
            own_seed = int(derive_key("mixture member", seed, number))
            return self._members[number].order(own_seed, nth_pass)

        def rows_at(positions: np.ndarray) -> np.ndarray:
            rows, turns = np.empty_like(positions), positions + epoch * self.size % LONGEST
            for number, where, own in self._divide(used, seed, np.arange(len(rows)), turns):
                passes, own = np.divmod(own, self._members[number].size)
                borders = np.flatnonzero(np.diff(passes, prepend=-1, append=-1)).tolist()
                for start, stop in itertools.pairwise(borders):
                    found = order_of(number, int(passes[start]))(own[start:stop])
                    rows[where[start:stop]] = found + self._starts[number]
            return rows

        return rows_at

    def _divide(
        self, numbers: list[int], seed: int, where: np.ndarray, turns: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each member's number, its part of ``where``, and its own count of those turns.

        The members are halved. The turns are cut into even runs, and the half with the smaller
        share gets one turn of each run. That one is random, or a rank might never see a member.
        """
        if len(numbers) == 1:
            yield numbers[0], where, turns
            return
        middle = len(numbers) // 2
        few, many = sorted([numbers[:middle], numbers[middle:]], key=self._share_of)
        runs, period = _rounded(self._share_of(few) / self._share_of(numbers)).as_integer_ratio()
        periods, at = np.divmod(turns, period)
        run = ((at + 1) * runs - 1) // period
        start, stop = run * period // runs, (run + 1) * period // runs
        run += periods * runs
        key = derive_key(f"mixture turn {len(numbers)}", seed, numbers[0])
        chosen = start + below(hash64(run, key), stop - start)
        hit = at == chosen
        yield from self._divide(few, seed, where[hit], run[hit])
        yield from self._divide(many, seed, where[~hit], (turns - run - (at > chosen))[~hit])

    def _share_of(self, numbers: list[int]) -> Fraction:
        return sum((self._shares[number] for number in numbers), Fraction())


def as_shares(proportions: np.ndarray) -> list[Fraction]:
    """Return simple fractions of 1, so that ``[0.7, 0.3]`` and ``[7, 3]`` give one order."""
    exact = list(map(Fraction, proportions.tolist()))
    total = sum(exact)
    return [value and _rounded(value / total) for value in exact]


def _rounded(share: Fraction) -> Fraction:
    return max(share.limit_denominator(_FINEST), Fraction(1, _FINEST))
