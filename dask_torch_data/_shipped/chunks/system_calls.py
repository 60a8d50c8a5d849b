"""Moves any number of bytes through system calls that each take only so many."""

from __future__ import annotations

from collections.abc import Callable, Sequence

MOST_VIEWS = 512  # below every platform's IOV_MAX
MOST_BYTES = 1 << 30  # macOS refuses a call for 2 GiB or more, and Linux stops short


def move(call: Callable[[list[memoryview], int], int], views: Sequence[memoryview]) -> bool:
    """Read or write all of ``views``, and tell whether the file or socket lasted that long.

    ``call`` gets the next few views and the number of bytes before them. It returns how many bytes
    it has moved, which is 0 at the end.
    """
    left = list(filter(len, views))
    first = done = 0
    while first < len(left):
        if not (moved := call(_limited(left[first : first + MOST_VIEWS]), done)):
            return False
        done += moved
        while moved and moved >= len(left[first]):
            moved -= len(left[first])
            first += 1
        if moved:
            left[first] = left[first][moved:]
    return True


def _limited(views: list[memoryview]) -> list[memoryview]:
    excess = sum(map(len, views)) - MOST_BYTES
    while excess >= len(views[-1]):
        excess -= len(views.pop())
    if excess > 0:
        views[-1] = views[-1][:-excess]
    return views
