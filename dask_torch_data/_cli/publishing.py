"""Publishes a file: by a recipe where the workers can read it, else from this machine."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import dask.array as da
import numpy as np
from distributed import Client

from dask_torch_data import _catalog, _config
from dask_torch_data._cli import files
from dask_torch_data._cluster import bounded
from dask_torch_data._cluster.bounded import ask_each, worker_info
from dask_torch_data._cluster.client import check, listed_names
from dask_torch_data._compat import graph as graph_compat
from dask_torch_data._errors import NameExistsError, TooLargeError
from dask_torch_data._graph.recipe import Recipe, is_array
from dask_torch_data._progress import progress_bar
from dask_torch_data._shipped.server import reading
from dask_torch_data._shipping import ByValue
from dask_torch_data._sources.opener import Input, refuse_if_too_large

_IN_PYTHON = "Open it in Python, and pass it to dask_torch_data.publish(name, data)."


def publish_file(
    client: Client,
    name: str,
    given: str,
    overwrite: bool,
    persist: bool,
    chunk_rows: int | None,
    columns: Sequence[str],
) -> None:
    check(name)
    path = Path(os.path.realpath(given))  # workers have a working directory of their own
    form = _format(given, path)
    paths = [str(path)]
    if form is files.PARQUET:
        from dask_torch_data._cli import parquet

        if not (paths := parquet.find(path)):
            raise ValueError(
                f"A folder must be a Zarr array or hold Parquet files whose paths have no part "
                f"that starts with _ or a dot, but {given!r} is none of these. {_IN_PYTHON}"
            )
        data = parquet.open_table(path, paths, chunk_rows, columns, persist)
    elif columns:
        raise ValueError(
            f"--column applies only to Parquet, but {str(path)!r} is {form.title}. Leave it out."
        )
    elif form is files.NPY:
        data = files.open_npy(path, chunk_rows)
    else:
        data, form = files.open_zarr(path, chunk_rows)
    if not overwrite and name in listed_names(client):  # before anything is sent
        raise NameExistsError(
            f"The name {name!r} is already published. Pass --overwrite to replace its data, or "
            "choose another name."
        )

    if blind := _workers_without(client, paths, form.libraries):
        cause = f"the worker at {blind[0]} does not see the same {str(path)!r}"
        cause += "" if form is files.NPY else f" or lacks {' or '.join(form.libraries)}"
        if not persist:
            raise ValueError(
                f"With --no-persist every worker must be able to read the data, but {cause}. "
                "Put it on storage that all workers share, or leave --no-persist out."
            )
        _refuse_if_too_large_to_send(client, name, data)
        click.echo(f"Sending the data from this machine, since {cause}.", err=True)
        data = _sent(client, name, data)
    try:
        _catalog.publish(name, data, client=client, overwrite=overwrite, persist=persist)
    except TooLargeError as error:
        error.add_note("For this command, persist=False is --no-persist.")
        raise


def _format(given: str, path: Path) -> files.Format:
    if not path.exists():
        raise ValueError(
            f"PATH must be a file or folder on this machine, but {given!r} "
            + (f"is a URL. {_IN_PYTHON}" if "://" in given else "does not exist. Correct it.")
        )
    if (form := files.recognise(path)) is None:
        raise ValueError(
            f"PATH must be a .npy file, a Zarr array, or a Parquet file or folder, but {given!r} "
            f"is none of these. {_IN_PYTHON}"
        )
    files.require_libraries(form)
    return form


def _workers_without(client: Client, paths: list[str], libraries: Sequence[str]) -> list[str]:
    began = time.monotonic()
    here = reading.stamp(paths, libraries)
    within = _config.seconds("timeout") + 10 * (time.monotonic() - began)  # for many files
    there = ask_each(client, within, ByValue(reading.stamp), paths, libraries)
    return [worker for worker, stamp in there.items() if not here or stamp != here]


def _refuse_if_too_large_to_send(client: Client, name: str, data: Any) -> None:
    memory = [worker["memory_limit"] for worker in worker_info(client).values()]
    total = sum(memory) if all(memory) else 0
    try:
        refuse_if_too_large([Input(repr(name), data)], total, "the cluster")
    except TooLargeError as error:
        error.add_note(
            "For this command, persist=False is --no-persist, and the data must first be put on "
            "storage that all workers share."
        )
        raise


def _sent(client: Client, name: str, data: Any) -> Any:
    """Return ``data`` on the workers, having held only one chunk at a time here."""
    recipe, futures = Recipe.of([data]), []
    with progress_bar(f"Sending {name!r}", len(recipe.keys)) as report:
        for number in range(len(recipe.keys)):
            (chunk,) = recipe.compute_here([number], threads=False)
            futures.append(bounded.scatter(client, f"chunk-{uuid.uuid4().hex}", chunk))
            report(number + 1)
    if not is_array(data):
        return graph_compat.frame_over({future.key: future for future in futures}, data)
    key = f"sent-{uuid.uuid4().hex}"
    places = zip(np.ndindex(data.numblocks), futures, strict=True)
    graph = {(key, *place): future for place, future in places}
    return da.Array(graph, key, data.chunks, meta=graph_compat.meta_of(data))
