"""Opens .npy, Zarr and Parquet files as lazy collections with chunks that suit training."""

from __future__ import annotations

import glob
import math
import os
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks, slices_from_chunks

from dask_torch_data._cli import on_workers
from dask_torch_data._graphs.chunking import rows_per_chunk
from dask_torch_data._shipping import ByValue

_PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
_ZARR_MARKS = ("zarr.json", ".zarray", ".zgroup")
_LARGEST_SLAB = 1 << 28  # beyond this, a Zarr array keeps its own chunks along the other axes


class Format(NamedTuple):
    title: str
    library: str
    install: str


NPY = Format(".npy", "numpy", "numpy")
ZARR = Format("Zarr", "zarr", "zarr")
PARQUET = Format("Parquet", "pyarrow", "'dask[dataframe]'")


def recognise(path: Path) -> Format:
    """Tell the format from the content, so that no suffix is needed or trusted."""
    if not path.exists():
        raise ValueError(
            f"PATH must be a file or folder on this machine, but {str(path)!r} does not exist. "
            "Correct it, or for a URL open the data with Dask and call dask_torch_data.publish."
        )
    if path.is_file():
        with path.open("rb") as file:
            found = {b"\x93NUM": NPY, b"PAR1": PARQUET}.get(file.read(4))
    elif any((path / mark).exists() for mark in _ZARR_MARKS):
        found = ZARR
    else:
        found = PARQUET if _parquet_suffixes(path) else None
    if found is None:
        raise ValueError(
            f"PATH must be a .npy file, a Zarr array, or a Parquet file or folder, but "
            f"{str(path)!r} is none of these. Open it with Dask, and call dask_torch_data.publish."
        )
    if not find_spec(found.library):
        raise ValueError(
            f"Reading {found.title} needs {found.library}, but it is not installed here. "
            f"Run: pip install {found.install}"
        )
    return found


def open_npy(path: Path, chunk_rows: int | None) -> da.Array:
    try:
        stored = np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise ValueError(
            f"A .npy file must be complete and hold no Python objects, but {str(path)!r} cannot "
            f"be mapped ({error}). Save it again, with a numeric or string dtype."
        ) from None
    _refuse_if_rowless(stored, path)
    rows = chunk_rows or rows_per_chunk(len(stored), stored.nbytes)
    return _array(on_workers.read_npy, path, stored, (rows, *stored.shape[1:]))


def open_zarr(path: Path, chunk_rows: int | None) -> da.Array:
    import zarr

    stored = zarr.open(path, mode="r")
    if isinstance(stored, zarr.Group):
        inside = sorted(name for name, one in stored.members(None) if isinstance(one, zarr.Array))
        raise ValueError(
            f"A name holds one array, but {str(path)!r} is a Zarr group with {inside[:10]}. "
            "Add an array's name to the path."
        )
    _refuse_if_rowless(stored, path)
    row_bytes = stored.dtype.itemsize * math.prod(stored.shape[1:])
    # Whole stored chunks, so that none is decompressed twice.
    unit, wanted = stored.chunks[0], rows_per_chunk(stored.shape[0], stored.shape[0] * row_bytes)
    rows = chunk_rows or unit * max(wanted // unit, 1)
    whole_rows = min(rows, stored.shape[0]) * row_bytes <= _LARGEST_SLAB
    others = stored.shape[1:] if whole_rows else stored.chunks[1:]
    return _array(on_workers.read_zarr, path, stored, (rows, *others))


def open_parquet(path: Path, chunk_rows: int | None, columns: Sequence[str], persist: bool) -> Any:
    import dask.dataframe as dd
    from fsspec.implementations.local import LocalFileSystem

    if chunk_rows and not persist:
        raise ValueError(
            f"With --no-persist, Parquet is read in whole row groups, but --chunk-rows is "
            f"{chunk_rows}. Leave it out, or write the table with row groups of that length."
        )
    # String conversion would turn lists into text, and tuning would join the chunks again.
    with dask.config.set({"dataframe.convert-string": False, "optimization.tune.active": False}):
        frame = dd.read_parquet(
            glob.escape(str(path)),  # or a name with brackets would match nothing, silently
            filesystem=LocalFileSystem(),  # or one with "::" would be taken for a URL
            parquet_file_extension=_parquet_suffixes(path) if path.is_dir() else None,
            split_row_groups="adaptive",
            blocksize="32MiB",
        )
        if unknown := [column for column in columns if column not in frame.columns]:
            raise ValueError(
                f"--column must name a column of {str(path)!r}, but it is {unknown[0]!r}. "
                f"Choose from {list(frame.columns)[:50]}."
            )
        frame = frame[list(dict.fromkeys(columns))] if columns else frame
        if not persist:
            return frame
        rows, nbytes = _parquet_size(path, columns)
        chunks = math.ceil(rows / (chunk_rows or rows_per_chunk(rows, nbytes)))
        if chunks > frame.npartitions or (chunk_rows and chunks):
            frame = frame.repartition(npartitions=chunks)
        return frame.optimize()


def _array(read: Callable[..., Any], path: Path, stored: Any, chunks: Sequence[int]) -> da.Array:
    sizes = normalize_chunks(tuple(chunks), stored.shape)
    name, shipped = f"{read.__name__}-{uuid.uuid4().hex}", ByValue(read)
    places = zip(np.ndindex(*map(len, sizes)), slices_from_chunks(sizes), strict=True)
    graph = {(name, *place): (partial(shipped, str(path), region),) for place, region in places}
    return da.Array(graph, name, sizes, meta=np.empty((0,) * len(sizes), stored.dtype))


def _refuse_if_rowless(stored: Any, path: Path) -> None:
    if not stored.shape:
        raise ValueError(
            f"Rows run along axis 0, but {str(path)!r} is 0-d. Save it with at least one axis."
        )


def _parquet_files(path: Path) -> list[str]:
    files = on_workers.files_in(str(path))
    return [
        file
        for file in files
        if path.is_file()
        or (file.lower().endswith(_PARQUET_SUFFIXES) and os.path.basename(file)[0] not in "._")
    ]


def _parquet_suffixes(folder: Path) -> tuple[str, ...]:
    return tuple(sorted({os.path.splitext(file)[1] for file in _parquet_files(folder)}))


def _parquet_size(path: Path, columns: Sequence[str]) -> tuple[int, int]:
    """Return the rows, and the bytes of the chosen columns before compression."""
    import pyarrow.parquet as pq

    rows = nbytes = 0
    for footer in map(pq.read_metadata, _parquet_files(path)):
        rows += footer.num_rows
        for group in map(footer.row_group, range(footer.num_row_groups)):
            for part in map(group.column, range(group.num_columns)):
                if not columns or part.path_in_schema.partition(".")[0] in columns:
                    # Dictionary encoding hides most of a repetitive column's size.
                    nbytes += max(part.total_uncompressed_size, 4 * part.num_values)
    return rows, nbytes
