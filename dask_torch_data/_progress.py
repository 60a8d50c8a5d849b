"""A progress bar for people, which stays out of logs."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

_WIDTH = 30


@contextlib.contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the number of chunks done."""
    in_notebook = type(sys.stdout).__module__.startswith("ipykernel")
    stream = sys.stdout if in_notebook else sys.stderr  # a notebook shows stderr as a warning
    if not in_notebook and not (stream and stream.isatty()):
        yield lambda done: None
        return

    def show(done: int) -> None:
        bar = "#" * (_WIDTH * done // total)
        print(f"\r{title} [{bar:<{_WIDTH}}] {done}/{total} chunks", end="", file=stream, flush=True)

    show(0)
    try:
        yield show
        show(total)
    finally:
        print(file=stream, flush=True)
