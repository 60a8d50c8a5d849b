"""A progress bar for people, which stays out of logs."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

_BAR = 30
_USUAL_COLUMNS = 80


@contextlib.contextmanager
def progress_bar(title: str, total: int, unit: str = "chunks") -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the number done."""
    if (stream := _watched_stream()) is None or not total:
        yield lambda done: None
        return
    shown = None

    def show(done: int) -> None:
        nonlocal shown
        if done != shown:
            shown = done
            print(
                "\r" + _line(title, done, total, _columns(stream), unit),
                end="",
                file=stream,
                flush=True,
            )

    show(0)
    try:
        yield show
        show(total)
    finally:
        print(file=stream, flush=True)


def _watched_stream() -> TextIO | None:
    if type(sys.stdout).__module__.startswith("ipykernel"):
        return sys.stdout  # a notebook shows stderr as a warning
    with contextlib.suppress(AttributeError, ValueError):  # it may be absent, or closed
        if sys.stderr.isatty():
            return sys.stderr
    return None


def _columns(stream: TextIO) -> int:
    try:
        return os.get_terminal_size(stream.fileno()).columns or _USUAL_COLUMNS
    except (OSError, ValueError):
        return _USUAL_COLUMNS


def _line(title: str, done: int, total: int, columns: int, unit: str = "chunks") -> str:
    """Return a line that fits, since a carriage return cannot take back one that has wrapped."""
    width = min(_BAR, columns // 3)
    bar = "#" * (width * done // total)
    tail = f" [{bar:<{width}}] {done:>{len(str(total))}}/{total} {unit}"
    room = max(columns - 1 - len(tail), 3)
    return (title if len(title) <= room else title[: room - 3] + "...") + tail
