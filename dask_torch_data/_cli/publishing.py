"""Publishes a file: by a recipe where the workers can read it, else from this machine."""

from __future__ import annotations

import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import dask.array as da
import numpy as np
from distributed import Client

from dask_torch_data import _catalog, _config
from dask_torch_data._cli import files, on_workers
from dask_torch_data._cli.workers import ask_each
from dask_torch_data._cluster import bounded, names
from dask_torch_data._errors import NameExistsError
from dask_torch_data._graphs import internals
from dask_torch_data._graphs.recipe import Recipe, is_array
from dask_torch_data._progress import progress_bar
from dask_torch_data._shipping import ByValue
from dask_torch_data._sources.opening import Wanted, refuse_if_too_large


def publish_file(
    client: Client,
    name: str,
    path: Path,
    overwrite: bool,
    persist: bool,
    chunk_rows: int | None,
    columns: Sequence[str],
) -> None:
    names.check(name)
    form = files.recognise(path)
    path = Path(os.path.realpath(path))  # workers have a working directory of their own
    if form is files.PARQUET:
        data = files.open_parquet(path, chunk_rows, columns, persist)
    elif columns:
        raise ValueError(
            f"--column applies only to Parquet, but {str(path)!r} is {form.title}. Leave it out."
        )
    else:
        data = (files.open_npy if form is files.NPY else files.open_zarr)(path, chunk_rows)
    if not overwrite and name in names.listed(client):  # before anything is sent
        raise NameExistsError(
            f"The name {name!r} is already published. Pass --overwrite to replace its data, or "
            "choose another name."
        )

    if blind := _workers_without(client, path, form.library):
        cause = f"the worker at {blind[0]} does not see the same {str(path)!r}"
        cause += "" if form is files.NPY else f" or lacks {form.library}"
        if not persist:
            raise ValueError(
                f"With --no-persist every worker must be able to read the data, but {cause}. "
                "Put it on storage that all workers share, or leave --no-persist out."
            )
        click.echo(
            f"Sending the data from this machine, since {cause}. "
            "If a worker dies, its chunks will be lost.",
            err=True,
        )
        data = _sent(client, name, data)
    _catalog.publish(name, data, client=client, overwrite=overwrite, persist=persist)


def _workers_without(client: Client, path: Path, library: str) -> list[str]:
    here = on_workers.stamp(str(path), library)
    within = _config.seconds("timeout")
    there = ask_each(client, within, ByValue(on_workers.stamp), str(path), library)
    return [worker for worker, stamp in there.items() if not here or stamp != here]


def _sent(client: Client, name: str, data: Any) -> Any:
    """Return ``data`` on the workers, having held only one chunk at a time here."""
    memory = [worker["memory_limit"] for worker in client.scheduler_info()["workers"].values()]
    total = sum(memory) if all(memory) else 0
    refuse_if_too_large([Wanted(repr(name), data)], total, "the cluster")
    recipe, futures = Recipe.of([data]), []
    with progress_bar(f"Sending {name!r}", len(recipe.keys)) as report:
        for number in range(len(recipe.keys)):
            (chunk,) = recipe.compute_here([number], threads=False)
            futures.append(bounded.scatter(client, f"chunk-{uuid.uuid4().hex}", chunk))
            report(number + 1)
    if not is_array(data):
        return internals.frame_over({future.key: future for future in futures}, data)
    key = f"sent-{uuid.uuid4().hex}"
    places = zip(np.ndindex(data.numblocks), futures, strict=True)
    graph = {(key, *place): future for place, future in places}
    return da.Array(graph, key, data.chunks, meta=internals.meta_of(data))
