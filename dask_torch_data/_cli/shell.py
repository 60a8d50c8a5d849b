"""What all commands share: the connection, one-line errors, and text that is safe to print."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from dask_torch_data._errors import DaskTorchDataError

if TYPE_CHECKING:
    from distributed import Client

# The library's remedies name keyword arguments.
_AS_OPTIONS = {
    "overwrite=True": "--overwrite",
    "persist=False": "--no-persist",
    "max_restarts=": "--max-restarts",
    ", and pass the script's arguments as args=": "",
}
# Users' paths and names are quoted in messages, and a line of Python ends one. Both are matched
# too, so that a keyword inside them stays as it is.
_KEYWORDS = re.compile(
    "|".join([*map(re.escape, _AS_OPTIONS), r"(?<!\w)(['\"])(?:\\.|[^\\])*?\1", r": import .*"])
)


@contextlib.contextmanager
def connected(scheduler: str | None) -> Iterator[Client]:
    """Yield a client, and turn any error into one line and a non-zero exit."""
    from dask_torch_data._transport.connect import find_client

    try:
        if (client := find_client(scheduler)) is None:
            raise click.ClickException(
                "This command needs a Dask cluster, but none is known. Pass --scheduler with an "
                "address or a scheduler file, or set DASK_SCHEDULER_ADDRESS."
            )
        yield client
    except (click.ClickException, BrokenPipeError):
        raise
    except Exception as error:
        message = _KEYWORDS.sub(lambda found: _AS_OPTIONS.get(found[0], found[0]), one_line(error))
        raise click.ClickException(message) from error


def warn(message: str) -> None:
    click.echo(f"Warning: {printable(message)}", err=True)


def one_line(error: BaseException) -> str:
    explained = isinstance(error, DaskTorchDataError | TypeError | ValueError)
    parts = [str(error) if explained else f"{type(error).__name__}: {error}"]
    text = "\n".join(parts + getattr(error, "__notes__", []))
    return printable(re.sub(r"\s*\n\s*", " ", text.strip()))


def printable(text: object) -> str:
    """Escape what a terminal would obey or break a line at. Others may have chosen this text."""
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in str(text))


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))
