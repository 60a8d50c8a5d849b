"""Shows the ranks' output in the caller, line by line and marked by rank."""

from __future__ import annotations

import codecs
import re
import shutil
import sys
import time
from collections import defaultdict
from typing import TextIO

LOG_SECONDS = 5  # how often a log gets the state of an unfinished line, such as a progress bar

_CURSOR_UP = re.compile(r"\x1b\[\d*A")


class _Stream:
    """One stream of one process."""

    def __init__(self) -> None:
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.unfinished = ""
        self.shown = ""
        self.since = time.monotonic()


class Console:
    """Keeps lines whole, however they were cut on the way.

    A terminal or notebook shows the latest unfinished line in place, below the finished ones.
    """

    def __init__(self) -> None:
        self._sources: dict[tuple[str, str], _Stream] = defaultdict(_Stream)
        self._drawn: tuple[TextIO, int] | None = None

    def write(self, name: str, stream: str, data: bytes) -> None:
        """Take ``data`` that the process ``name`` wrote to ``"stdout"`` or ``"stderr"``."""
        source = self._sources[name, stream]
        if not source.unfinished:
            source.since = time.monotonic()
        *lines, rest = (source.unfinished + source.decoder.decode(data)).split("\n")
        source.unfinished = _visible(rest) + "\r" * rest.endswith("\r")
        if lines:
            self._print(name, stream, lines)
            source.shown, source.since = "", time.monotonic()

    def refresh(self) -> None:
        """Show the unfinished lines that have changed."""
        for (name, stream), source in self._sources.items():
            text = _visible(source.unfinished)
            if not text or text == source.shown:
                continue
            if _redraws(file := getattr(sys, stream)):
                self._draw(file, f"[{name}] {text}")
            elif time.monotonic() - source.since >= LOG_SECONDS:
                self._print(name, stream, [text])
            else:
                continue
            source.shown, source.since = text, time.monotonic()

    def close(self) -> None:
        for (name, stream), source in self._sources.items():
            if text := _visible(source.unfinished):
                self._print(name, stream, [text])
        self._sources.clear()
        self._erase()

    def _print(self, name: str, stream: str, lines: list[str]) -> None:
        self._erase()
        _emit(getattr(sys, stream), "".join(f"[{name}] {_visible(line)}\n" for line in lines))

    def _draw(self, file: TextIO, text: str) -> None:
        self._erase()
        if file.isatty():  # a line that wraps cannot be erased
            text = text[: shutil.get_terminal_size().columns - 1]
        _emit(file, text)
        self._drawn = file, len(text)

    def _erase(self) -> None:
        if self._drawn:
            file, width = self._drawn
            _emit(file, f"\r{' ' * width}\r")
            self._drawn = None


def _visible(line: str) -> str:
    """Return what the carriage returns in ``line`` leave to be seen."""
    return _CURSOR_UP.sub("", line).rstrip("\r").rpartition("\r")[2]


def _redraws(file: TextIO) -> bool:
    return type(file).__module__.startswith("ipykernel") or file.isatty()


def _emit(file: TextIO, text: str) -> None:
    encoding = getattr(file, "encoding", None) or "utf-8"
    file.write(text.encode(encoding, "replace").decode(encoding))
    file.flush()
