"""Opens a .npy, Zarr or Parquet file in chunks that suit training, and publishes it."""

from __future__ import annotations

import math
import os
import time
import uuid
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click
import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks, slices_from_chunks
from distributed import Client

from dask_torch_data import _catalog, _config
from dask_torch_data._cluster import bounded
from dask_torch_data._cluster.bounded import ask_each, worker_info
from dask_torch_data._cluster.client import check_name, listed_names
from dask_torch_data._compat import graph as graph_compat
from dask_torch_data._errors import NameExistsError, TooLargeError
from dask_torch_data._graph.recipe import Recipe, is_array
from dask_torch_data._progress import progress_bar
from dask_torch_data._shipped.server import reading
from dask_torch_data._shipping import ByValue
from dask_torch_data._sources.inputs import rows_per_chunk
from dask_torch_data._sources.opener import Input, refuse_if_too_large

if TYPE_CHECKING:
    import dask.dataframe as dd
    import xarray
    import zarr

_ZARR_MARKS = ("zarr.json", ".zarray", ".zgroup")
_CF_ENCODINGS = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
_DURATIONS = ("days", "hours", "minutes", "seconds")
_NANS = ("nan", "NaN", "AAAAAAAA+H8=")  # the last is how xarray writes NaN in Zarr 3
_LARGEST_CHUNK = 1 << 28  # beyond this, a Zarr array keeps its own chunks along the other axes

_IN_PYTHON = "Open it in Python, and pass it to dask_torch_data.publish(name, data)."


class Format(NamedTuple):
    title: str
    libraries: tuple[str, ...]
    install: str


NPY = Format(".npy", ("numpy",), "numpy")
ZARR = Format("Zarr", ("zarr",), "zarr")
PACKED_ZARR = Format("packed Zarr", ("zarr", "xarray"), "zarr xarray")
PARQUET = Format("Parquet", ("pyarrow", "pandas"), "'dask[dataframe]'")


def publish_file(
    client: Client,
    name: str,
    given: str,
    overwrite: bool,
    persist: bool,
    chunk_rows: int | None,
    columns: Sequence[str],
) -> None:
    check_name(name)
    path = Path(os.path.realpath(given))  # workers have a working directory of their own
    form = _format(given, path)
    paths = [str(path)]
    if form is PARQUET:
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
    elif form is NPY:
        data = _open_npy(path, chunk_rows)
    else:
        data, form = _open_zarr(path, chunk_rows)
    if not overwrite and name in listed_names(client):  # before anything is sent
        raise NameExistsError(
            f"The name {name!r} is already published. Pass --overwrite to replace its data, or "
            "choose another name."
        )

    if blind := _workers_without(client, paths, form.libraries):
        cause = f"the worker at {blind[0]} does not see the same {str(path)!r}"
        cause += "" if form is NPY else f" or lacks {' or '.join(form.libraries)}"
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


def _format(given: str, path: Path) -> Format:
    if not path.exists():
        raise ValueError(
            f"PATH must be a file or folder on this machine, but {given!r} "
            + (f"is a URL. {_IN_PYTHON}" if "://" in given else "does not exist. Correct it.")
        )
    form = None
    if path.is_dir():  # one that is not Zarr may hold Parquet files
        form = ZARR if any((path / mark).exists() for mark in _ZARR_MARKS) else PARQUET
    elif path.is_file():
        with path.open("rb") as file:
            form = {b"\x93NUM": NPY, b"PAR1": PARQUET}.get(file.read(4))
    if form is None:
        raise ValueError(
            f"PATH must be a .npy file, a Zarr array, or a Parquet file or folder, but {given!r} "
            f"is none of these. {_IN_PYTHON}"
        )
    _require_libraries(form)
    return form


def _workers_without(client: Client, paths: list[str], libraries: Sequence[str]) -> list[str]:
    began = time.monotonic()
    here = reading.stamp(paths, libraries)
    within = _config.seconds("timeout") + 10 * (time.monotonic() - began)  # for many files
    there = ask_each(client, within, ByValue(reading.stamp), paths, libraries)
    return [worker for worker, stamp in there.items() if not here or stamp != here]


def _refuse_if_too_large_to_send(client: Client, name: str, data: da.Array | dd.DataFrame) -> None:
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


def _sent(client: Client, name: str, data: da.Array | dd.DataFrame) -> da.Array | dd.DataFrame:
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


def _require_libraries(form: Format) -> None:
    if missing := [library for library in form.libraries if not find_spec(library)]:
        raise ValueError(
            f"Reading {form.title} needs {missing[0]}, but it is not installed here. "
            f"Run: pip install {form.install}"
        )


def _open_npy(path: Path, chunk_rows: int | None) -> da.Array:
    try:
        stored = np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise ValueError(
            f"A .npy file must be complete and hold no Python objects, but {str(path)!r} cannot "
            f"be mapped ({error}). Save it again, with a numeric or string dtype."
        ) from None
    _refuse_if_rowless(stored, path)
    rows = chunk_rows or rows_per_chunk(len(stored), stored.nbytes)
    sizes = normalize_chunks((rows, *stored.shape[1:]), stored.shape)
    name, read = f"read_npy-{uuid.uuid4().hex}", ByValue(reading.read_npy)
    places = zip(np.ndindex(*map(len, sizes)), slices_from_chunks(sizes), strict=True)
    graph = {(name, *place): (partial(read, str(path), region),) for place, region in places}
    return da.Array(graph, name, sizes, meta=np.empty((0,) * len(sizes), stored.dtype))


def _open_zarr(path: Path, chunk_rows: int | None) -> tuple[da.Array, Format]:
    """Return the values that an array stands for, and what it takes to read them."""
    import zarr

    stored = zarr.open(path, mode="r")
    if isinstance(stored, zarr.Group):
        inside = sorted(name for name, one in stored.members(None) if isinstance(one, zarr.Array))
        raise ValueError(
            f"A name holds one array, but {str(path)!r} is a Zarr group with {inside[:10]}. "
            "Add an array's name to the path."
        )
    _refuse_if_rowless(stored, path)
    encoding = _encoding(stored)
    values: xarray.Variable = _decoded(path, encoding) if encoding else stored
    row_bytes = values.dtype.itemsize * math.prod(stored.shape[1:])
    # Whole stored chunks, so that none is decompressed twice.
    unit, wanted = stored.chunks[0], rows_per_chunk(stored.shape[0], stored.shape[0] * row_bytes)
    rows = chunk_rows or unit * max(wanted // unit, 1)
    whole_rows = min(rows, stored.shape[0]) * row_bytes <= _LARGEST_CHUNK
    chunks = (rows, *(stored.shape[1:] if whole_rows else stored.chunks[1:]))
    name = f"from-zarr-{uuid.uuid4().hex}"
    if not encoding:
        return da.from_zarr(stored, chunks=chunks, name=name), ZARR
    return values.chunk(dict(zip(values.dims, chunks, strict=False)), name).data, PACKED_ZARR


def _encoding(stored: zarr.Array) -> dict[str, object]:
    """Return the CF attributes by which stored values differ from those that they stand for."""
    attributes = dict(stored.attrs)
    in_zarr_2 = "_ARRAY_DIMENSIONS" in attributes  # where xarray marks gaps with the fill value
    if in_zarr_2 and stored.fill_value is not None:
        attributes["_FillValue"] = np.asarray(stored.fill_value).item()
    found = {name: attributes[name] for name in _CF_ENCODINGS if name in attributes}
    is_xarrays = in_zarr_2 or getattr(stored.metadata, "dimension_names", None)
    units = str(attributes.get("units"))
    if " since " in units or (is_xarrays and units.endswith(_DURATIONS)):
        found["units"] = units
    if is_xarrays and "dtype" in attributes:
        found["dtype"] = attributes["dtype"]
    return {name: value for name, value in found.items() if str(value) not in _NANS}


def _decoded(path: Path, encoding: dict[str, object]) -> xarray.Variable:
    """Return the lazy ``xarray.Variable`` of a packed array."""
    _require_libraries(PACKED_ZARR)
    import xarray
    from zarr.storage import LocalStore

    store = LocalStore(path.parent, read_only=True)
    others = [one.name for one in path.parent.iterdir() if one != path]
    try:
        group = xarray.open_zarr(store, chunks=None, consolidated=False, drop_variables=others)
        return group[path.name].variable.to_base_variable()
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"Packed values are decoded by xarray, which needs a group of arrays with named "
            f"dimensions, but {str(path)!r} has {encoding} and xarray cannot open it ({error}). "
            "In Python, open it with dask.array.from_zarr, apply those, and call publish."
        ) from None


def _refuse_if_rowless(stored: np.ndarray | zarr.Array, path: Path) -> None:
    if not stored.shape:
        raise ValueError(
            f"Rows run along axis 0, but {str(path)!r} is 0-d. Save it with at least one axis."
        )
