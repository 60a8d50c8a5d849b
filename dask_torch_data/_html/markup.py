"""Builds HTML in which every plain string is text."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_CELL = "text-align:left;vertical-align:middle;padding:3px 16px 3px 0;white-space:nowrap"
_ROW = "background:none;border-bottom:1px solid rgba(128,128,128,.3)"


class Markup(NamedTuple):
    """HTML that needs no escaping. Only this module makes it."""

    text: str


Content = Markup | str


def join(parts: Iterable[Content]) -> Markup:
    return Markup("".join(one.text if isinstance(one, Markup) else _escaped(one) for one in parts))


def tag(name: str, *children: Content, **attributes: object) -> Markup:
    pairs = (f' {key.rstrip("_")}="{_escaped(str(value))}"' for key, value in attributes.items())
    opening = f"<{name}{''.join(pairs)}>"
    return Markup(opening if name == "img" else f"{opening}{join(children).text}</{name}>")


def muted(text: str) -> Markup:
    return tag("span", text, style="opacity:.7;font-weight:normal")


def table(heads: Sequence[Content], rows: Iterable[Sequence[Content]]) -> Markup:
    def line(kind: str, cells: Sequence[Content]) -> Markup:
        return tag("tr", *(tag(kind, cell, style=_CELL) for cell in cells), style=_ROW)

    return tag(
        "table",
        tag("thead", line("th", heads)),
        tag("tbody", *(line("td", row) for row in rows)),
        style="border-collapse:collapse;table-layout:auto;margin:8px 0;color:inherit",
    )


def _escaped(text: str) -> str:
    # A lone surrogate cannot be encoded, and would keep the notebook from being saved.
    return html.escape(text).encode(errors="backslashreplace").decode()
