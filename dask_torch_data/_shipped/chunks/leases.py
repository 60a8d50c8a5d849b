"""Decides which on-demand chunks stay in memory."""

from __future__ import annotations

import time
from collections.abc import Sequence


class Leases:
    """The chunks that readers are about to need, and a bounded number that they just needed.

    The spare chunks are for a reader that runs a little behind the others.

    Parameters
    ----------
    timeout : float
        Seconds after which a reader that has not renewed its lease is taken to be stuck.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._leases: dict[str, tuple[float, Sequence[int]]] = {}
        self._nbytes: dict[int, int] = {}
        self._spare: dict[int, None] = {}  # the oldest comes first

    def update(self, owner: str, chunks: dict[int, int], spare: int | None) -> list[int]:
        """Replace one lease, and return every chunk to keep, the most urgent first.

        ``chunks`` gives each chunk's size, and ``spare`` the bytes to keep beyond the leases. With
        ``spare=None`` the reader is done, and the spare chunks go once every reader is.
        """
        now = time.monotonic()
        before = self._leased()
        self._leases[owner] = (now, list(chunks))
        self._leases = {
            name: (renewed, leased)
            for name, (renewed, leased) in self._leases.items()
            if leased and now - renewed < self.timeout
        }
        self._nbytes.update(chunks)
        leased = self._leased()
        self._spare = {chunk: None for chunk in (*self._spare, *before) if chunk not in leased}
        if spare is not None or not leased:
            excess = sum(self._nbytes[chunk] for chunk in self._spare) - (spare or 0)
            for chunk in list(self._spare):
                if excess <= 0 and spare:
                    break
                excess -= self._nbytes[chunk]
                del self._spare[chunk]
        return [*leased, *self._spare]

    def renew(self, owner: str) -> None:
        if owner in self._leases:
            self._leases[owner] = (time.monotonic(), self._leases[owner][1])

    def owners(self) -> list[str]:
        return list(self._leases)

    def _leased(self) -> dict[int, None]:
        return {chunk: None for _, chunks in self._leases.values() for chunk in chunks}
