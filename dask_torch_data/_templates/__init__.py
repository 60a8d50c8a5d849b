"""Views in a notebook. Every value that a template shows is escaped.

Styles are inline, and colours are the page's own or translucent, so that any theme suits them.
"""

from __future__ import annotations

import functools

import jinja2
from dask.utils import format_bytes

from dask_torch_data._errors import redacted

_LONGEST = 60


def render(template: str, thing: object, summary: str, **values: object) -> str:
    """Fill in a template. ``"card"`` takes ``facts`` by their titles, a ``table`` and ``notes``."""
    page = _environment().get_template(f"{template}.html.j2")
    text = page.render(title=type(thing).__name__, summary=summary, **values)
    # A lone surrogate cannot be encoded, and would keep the notebook from being saved.
    return text.encode(errors="backslashreplace").decode()


def brief(value: object, longest: int = _LONGEST) -> str:
    text = redacted(value)
    return text if len(text) <= longest else text[: longest - 1] + "…"


def described(thing: object) -> str:
    """Return an object's own description, or else the name of its class."""
    has_its_own = type(thing).__repr__ is not object.__repr__
    return brief(repr(thing).strip("<>"), 4 * _LONGEST) if has_its_own else type(thing).__name__


@functools.cache
def _environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader(__name__, ".")
    made = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    made.filters.update(brief=brief, bytes=lambda n: format_bytes(round(n)), count="{:,}".format)
    return made
