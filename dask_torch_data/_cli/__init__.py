"""``dask torch-data``.

Every ``dask`` command loads this module, so each of ours imports what it needs when it runs.
"""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

import click

from dask_torch_data._cli.shell import connected, print_json, printable

scheduler_option = click.option(
    "--scheduler",
    metavar="ADDRESS",
    help="The scheduler's address, or a scheduler file. By default, DASK_SCHEDULER_ADDRESS.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:  # which repeats an argument, and that may be a URL
            raise click.UsageError(printable(error.format_message()), error.ctx) from None


@click.group("torch-data", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
def main() -> None:
    """Publish, inspect and train on data in a Dask cluster.

    \b
      export DASK_SCHEDULER_ADDRESS=tcp://scheduler:8786
      dask torch-data publish images images.npy
      dask torch-data check images
      dask torch-data run train.py --epochs 3
    """
    try:
        from dask_torch_data import _platform  # noqa: F401
    except ImportError as error:
        raise click.ClickException(str(error)) from None


@main.command("list")
@scheduler_option
@json_option
def list_(scheduler: str | None, as_json: bool) -> None:
    """List the published names, with their shapes, sizes and ages."""
    from dask.utils import format_bytes

    from dask_torch_data._cli import facts
    from dask_torch_data._cluster.client import listed_names, name_history

    with connected(scheduler) as client:
        history, listed = name_history(client), listed_names(client)
        found = [one.note(history) for one in facts.of_all(client, listed)]
    if as_json:
        print_json([one.as_json() for one in found])
    elif found:
        click.echo(facts.listing(found))
    else:
        click.echo("Nothing is published.", err=True)
    for name, (_, old_bytes) in history.items():
        if old_bytes and name not in listed:
            note = f"{name!r} is unpublished, but in use: it still holds {format_bytes(old_bytes)}."
            click.echo(printable(note), err=True)


@main.command()
@click.option("--once", is_flag=True, help="Print once, as when the output is not a terminal.")
@scheduler_option
@json_option
def top(once: bool, scheduler: str | None, as_json: bool) -> None:
    """Show the jobs that are reading, how fast, and what limits them.

    Each rank reports four times a minute. Ctrl-C ends the live view.
    """
    from dask_torch_data._cli import facts

    is_live = not (once or as_json) and sys.stdout.isatty()
    with connected(scheduler) as client, contextlib.suppress(KeyboardInterrupt):
        for found in facts.watch(client):
            if is_live:
                click.clear()
            print_json(found) if as_json else click.echo(facts.job_listing(found))
            if not is_live:
                break


@main.command()
@click.argument("name")
@scheduler_option
@json_option
def describe(name: str, scheduler: str | None, as_json: bool) -> None:
    """Show a name's shape, types, chunks and workers.

    Nothing is loaded or computed.
    """
    from dask_torch_data._cli import facts
    from dask_torch_data._cluster.client import name_history

    with connected(scheduler) as client:
        found = facts.of(client, name).note(name_history(client))
    if as_json:
        print_json(found.as_json())
    else:
        click.echo(facts.description(found))


@main.command()
@click.argument("name")
@click.argument("path", type=click.Path(readable=False))
@click.option("--overwrite", is_flag=True, help="Replace what has this name.")
@click.option(
    "--persist/--no-persist",
    default=True,
    help="Load the data now (the default), or let readers load chunks on demand.",
)
@click.option(
    "--chunk-rows",
    type=click.IntRange(min=1),
    metavar="ROWS",
    help="Rows in each chunk; for Parquet, roughly. By default, chosen from the data's size.",
)
@click.option(
    "--column",
    "columns",
    multiple=True,
    metavar="COLUMN",
    help="A Parquet column to publish. May be repeated. By default, all.",
)
@scheduler_option
def publish(
    name: str,
    path: str,
    overwrite: bool,
    persist: bool,
    chunk_rows: int | None,
    columns: tuple[str, ...],
    scheduler: str | None,
) -> None:
    """Publish a .npy file, a Zarr array or a Parquet table.

    Workers that see PATH read it themselves, and again if a chunk is lost. Otherwise the data is
    sent from this machine. The name outlives this command.
    """
    from dask_torch_data._cli import facts, publishing
    from dask_torch_data._errors import hiding_secrets

    with connected(scheduler) as client, hiding_secrets(path):
        publishing.publish_file(client, name, path, overwrite, persist, chunk_rows, columns)
        click.echo(f"Published {facts.headline(facts.of(client, name))}")


@main.command()
@click.argument("name")
@scheduler_option
def unpublish(name: str, scheduler: str | None) -> None:
    """Remove a name.

    Its memory is freed once no open dataset uses it.
    """
    from dask_torch_data import _catalog

    with connected(scheduler) as client:
        _catalog.unpublish(name, client=client)
    click.echo(f"Unpublished {name!r}")


@main.command()
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
@click.option(
    "--seconds",
    type=click.FloatRange(min=0),
    default=3,
    show_default=True,
    help="How long to measure reading. With 0, no row is read.",
)
@click.option(
    "--batch-size",
    type=click.IntRange(min=1),
    default=64,
    show_default=True,
    help="The batch size to measure with.",
)
@scheduler_option
@json_option
def check(
    names: tuple[str, ...], seconds: float, batch_size: int, scheduler: str | None, as_json: bool
) -> None:
    """Find out why loading is slow or failing.

    Checks the way to each worker, versions, spilling, chunk sizes and balance, and then reads the
    names together as a training job would. Run it on the machine that trains. The exit status is 1
    if a check fails; a warning leaves it 0.
    """
    from dask_torch_data._cli import checks

    findings = []
    with connected(scheduler) as client:
        for finding in checks.run(client, names, seconds, batch_size):
            findings.append(finding)
            if not as_json:
                click.echo(finding)
    if as_json:
        print_json([vars(finding) for finding in findings])
    if failed := dict.fromkeys(one.check for one in findings if one.status == "fail"):
        raise click.ClickException(f"These checks failed: {', '.join(failed)}.")


@main.command(context_settings={"allow_interspersed_args": False})
@click.argument("script", type=click.Path(readable=False))
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
@click.option(
    "--world-size",
    type=click.IntRange(min=1),
    metavar="RANKS",
    help="The number of ranks. By default, one for each worker, or each GPU if those are fewer.",
)
@click.option("--backend", help="gloo or nccl. By default, nccl if the workers have GPUs.")
@click.option(
    "--max-restarts",
    type=click.IntRange(min=0),
    default=0,
    metavar="COUNT",
    help="How often to start all ranks again after a failure. By default, never.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, min_open=True),
    metavar="SECONDS",
    help="Stop the ranks after this long. By default, no limit.",
)
@scheduler_option
def run(script: str, args: tuple[str, ...], scheduler: str | None, **options: Any) -> None:
    """Run a script on the cluster, as torchrun would.

    Each rank is its own process on a worker's host. Options go before SCRIPT: all that follows it
    belongs to the script.
    """
    from dask_torch_data._errors import LaunchError
    from dask_torch_data._launch import launch

    with connected(scheduler) as client:
        if not os.path.isfile(os.path.expanduser(script)):
            raise ValueError(
                f"SCRIPT must be a file on this machine, but {script!r} is not. Correct the path."
            )
        try:
            launch(script, args=args, client=client, **options)
        except LaunchError as error:
            if not (traceback := error.traceback.rstrip()):
                raise
            click.echo("\n".join(map(printable, traceback.splitlines())), err=True)
            raise LaunchError(str(error).removesuffix(traceback)) from None
