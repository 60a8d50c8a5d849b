"""The clock of every wait that gives up after some time without progress."""

from __future__ import annotations

import time
from collections.abc import Callable

_SHORTEST_PAUSE, _LONGEST_SLEEP = 0.01, 0.25  # seconds


class Deadline:
    """Expires ``seconds`` after it was made or last renewed."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.renew()

    def renew(self, ago: float = 0.0) -> None:
        """Note that there was progress, now or some seconds ``ago``."""
        self._since, self._pause = time.monotonic() - ago, _SHORTEST_PAUSE

    @property
    def left(self) -> float:
        return max(self._since + self.seconds - time.monotonic(), 0.0)

    @property
    def expired(self) -> bool:
        return not self.left

    def pause(self, check: Callable[[], None] = lambda: None, longest: float = 2.0) -> bool:
        """Sleep before another try, twice as long each time. Return False if it is too late.

        ``check`` is called a few times a second, and may raise to end the wait.
        """
        check()
        if self.expired:
            return False
        end = time.monotonic() + min(self._pause, self.left)
        self._pause = min(2 * self._pause, longest)
        while (rest := end - time.monotonic()) > 0:
            time.sleep(min(rest, _LONGEST_SLEEP))
            check()
        return True
