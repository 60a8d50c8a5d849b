"""What all commands share: the connection, one-line errors, and text that is safe to print."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import click

from dask_torch_data._errors import DaskTorchDataError, hiding_secrets, redacted

if TYPE_CHECKING:
    from distributed import Client


@contextlib.contextmanager
def connected(scheduler: str | None) -> Iterator[Client]:
    """Yield a client, and turn any error into one line and a non-zero exit."""
    from dask_torch_data._cluster.client import find_client

    try:
        with hiding_secrets(scheduler or ""):
            client = find_client(scheduler)
        if client is None:
            raise click.ClickException(
                "This command needs a Dask cluster, but none is known. Pass --scheduler with an "
                "address or a scheduler file, or set DASK_SCHEDULER_ADDRESS."
            )
        yield client
    except (click.ClickException, BrokenPipeError):
        raise
    except Exception as error:
        raise click.ClickException(one_line(error)) from None


def one_line(error: BaseException) -> str:
    explained = isinstance(error, DaskTorchDataError | TypeError | ValueError)
    parts = [str(error) if explained else f"{type(error).__name__}: {error}"]
    text = "\n".join(parts + getattr(error, "__notes__", []))
    return printable(" ".join(filter(None, map(str.strip, text.split("\n")))))


def printable(text: object) -> str:
    """Hide secrets, and escape what a terminal would obey. Others may have chosen this text."""
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in redacted(text))


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))
