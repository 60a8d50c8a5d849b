"""The files of a finished store: Zarr for arrays, and Parquet for a table.

While a store of either kind is unfinished, it has two markers: a file that no reader of Zarr
accepts, and one that no reader of Parquet does. `MARKER` comes first and goes last.
"""

from __future__ import annotations

import operator
import re
import uuid
from collections.abc import Iterable
from typing import Any

import dask.array as da
import numpy as np

from dask_torch_data._compat.graph import Task
from dask_torch_data._shipped.chunks.labels import labelled, text_type
from dask_torch_data._writer import result, segments, values
from dask_torch_data._writer.folder import WORK, Folder
from dask_torch_data._writer.layout import Layout

MARKER = "zarr.json"
TABLE_MARKER = "0-unfinished.parquet"  # the first, which is where readers look for the columns
# With a valid format and no valid array, zarr.open would put an empty group in its place.
NOTE = b'{"zarr_format": "unfinished; run the program that writes it again", "node_type": "array"}'


class Zarr:
    """An array, or a group with an array for each key.

    Attributes
    ----------
    borders : array of int
        Where each group of rows that is saved at once begins, and where the last ends.
    group : int
        The rows in each but the last.
    grid : list of int
        The rows in a chunk, and in a group.
    """

    def __init__(self, folder: Folder, layout: Layout, row: np.ndarray) -> None:
        self._folder, self._layout, self._row = folder, layout, row
        most = max(segments.GROUP_BYTES // segments.row_bytes(row), 1)
        longest = max(int(layout.axis.sizes.max()), 1)
        chunk = -(-longest // -(-longest // most))  # Zarr's chunks all have one size
        self.group = most // chunk * chunk
        self.grid = [chunk, self.group]
        self.borders = np.array([*range(0, layout.axis.length, self.group), layout.axis.length])
        for key in row.dtype.names or ():
            if "/" in key or "\\" in key or key in (".", "..", MARKER, TABLE_MARKER, WORK):
                raise ValueError(
                    f"Each key of the values names a folder in the store, but {key!r} cannot. "
                    "Rename it."
                )
        self._create()  # to refuse a dtype now

    def save(self, group: int, rows: np.ndarray) -> dict[str, int]:
        """Return the size of each file, by its name."""
        files, arrays = self._create()
        start, described = int(self.borders[group]), set(files)
        for key, array in arrays.items():
            array[start : start + len(rows)] = rows[key] if key else rows
        chunks = files.keys() - described
        self._folder.map(lambda one: self._folder.write(one, files[one].as_numpy_array()), chunks)
        return {name: len(files[name]) for name in chunks}

    def load(self, grid: list[int], names: Iterable[str], span: slice) -> np.ndarray:
        """Read back what was saved, perhaps on another grid."""
        files, arrays = self._create(grid)
        buffer = type(files[MARKER])
        files |= {name: buffer.from_bytes(self._folder.read(name)) for name in names}
        rows = np.empty((span.stop - span.start, *self._row.shape[1:]), self._row.dtype)
        for key, array in arrays.items():
            (rows[key] if key else rows)[...] = array[span]
        return rows

    def commit(self) -> None:
        files = self._create()[0]
        for name in sorted(files, key=MARKER.__eq__):
            self._folder.write(name, files[name].to_bytes())

    def open(self) -> Any:
        def opened(key: str | None, field: np.ndarray) -> Any:
            chunks = tuple(self._layout.axis.sizes.tolist()), *field.shape[1:]
            name = f"written-{uuid.uuid4().hex}"  # Dask's own would be that of what it replaced
            return da.from_zarr(self._folder.url, key, self._folder.options or None, chunks, name)

        if isinstance(fields := values.fields_of(self._row), dict):
            return {key: opened(key, field) for key, field in fields.items()}
        return opened(None, fields)

    def _create(self, grid: list[int] | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the files of the result with no rows in it, in memory, and its arrays by key."""
        import zarr

        files: dict[str, Any] = {}
        store, fields = zarr.storage.MemoryStore(files), values.fields_of(self._row)
        if isinstance(fields, dict):
            zarr.create_group(store)
        arrays = {}
        for key, field in (fields if isinstance(fields, dict) else {"": fields}).items():
            text: Any = text_type(field)
            arrays[key] = zarr.create_array(
                store,
                name=key or None,
                shape=(self._layout.axis.length, *field.shape[1:]),
                chunks=((grid or self.grid)[0], *(max(size, 1) for size in field.shape[1:])),
                dtype="variable_length_bytes" if text is bytes else text or field.dtype,
                dimension_names=["row", *(f"{key or 'dim'}_{n}" for n in range(1, field.ndim))],
                config={"write_empty_chunks": True},
            )
        return files, arrays


class Parquet:
    """A file for each partition of the table that has rows, with their index."""

    group = 0  # none is saved early, since its index may have to come from a cluster

    def __init__(self, folder: Folder, layout: Layout, row: np.ndarray) -> None:
        import pyarrow as pa

        self._folder, self._layout, self._row = folder, layout, row
        self.borders = np.append(0, layout.axis.stops)
        fields = values.fields_of(row)
        for field in fields.values() if isinstance(fields, dict) else [fields]:
            if field.ndim > 2 or field.dtype.kind == "c":
                raise ValueError(
                    f"A cell of Parquet holds a real number, a time, text or a list of those, but "
                    f"a value is {values.describe(field)}. Flatten it, or split it into a dict."
                )
        self._types = pa.Schema.from_pandas(_as_frame(result.meta_for(row, layout)), False)

    def save(self, group: int, rows: np.ndarray) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        if name := self._file_of(group):
            chunk, start, stop = self._layout.spans[group]
            index = self._layout.index_of(chunk)
            frame = _as_frame(labelled(rows, index, start, stop, self._layout.column))
            table = pa.Table.from_pandas(frame, preserve_index=True)
            for place, field in enumerate(self._types):  # or missing values would have no type
                table = table.set_column(place, field, table[place].cast(field.type))
            pq.write_table(table, file := pa.BufferOutputStream())
            self._folder.write(name, file.getvalue())

    def commit(self) -> None:
        self._folder.remove(MARKER)

    def open(self) -> Any:
        import pandas as pd

        layout, options = self._layout, self._folder.options or None
        name, parts = f"written-{uuid.uuid4().hex}", []
        for key in result.keys_of(name, layout, self._row):
            if not (file := self._file_of(key[1])):
                parts.append(result.meta_for(self._row, layout))
                continue
            part = Task(key, pd.read_parquet, f"{self._folder.url}/{file}", storage_options=options)
            is_frame = self._row.dtype.names
            parts.append(part if is_frame else Task(key, operator.getitem, part, layout.column))
        return result.collection(name, layout, self._row, parts)

    def _file_of(self, group: int) -> str | None:
        """The numbers have one width, since pandas reads the files in the order of their names."""
        axis = self._layout.axis
        has_file = axis.sizes[group] or not (group or axis.length)
        return f"part.{group:0{len(str(len(axis.sizes)))}}.parquet" if has_file else None


def is_a_result(entries: dict[str, int]) -> bool:
    """Tell whether a folder with these names in it is a Zarr store or one Parquet table."""
    if entries.keys() & {MARKER, ".zarray", ".zgroup"}:
        return True
    others = entries.keys() - {WORK, "_metadata", "_common_metadata", "_SUCCESS"}
    return all(map(is_part, others))


def is_part(name: str) -> bool:
    """Tell a table's partition from a file such as ``train.parquet``, which is a table itself."""
    return bool(re.fullmatch(r"part\.\d+\.parquet", name))


def _as_frame(values: Any) -> Any:
    return values.to_frame() if values.ndim == 1 else values
