"""Opens and reads files on Dask workers, for `publish` and for Dask's Parquet reader."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from dask_torch_data._shipped.compat.comm import is_short_of_memory

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

UNNAMED_INDEXES = ("__null_dask_index__", *(f"__index_level_{level}__" for level in range(32)))


def read_npy(path: str, region: tuple[slice, ...]) -> np.ndarray:
    return np.array(np.load(path, mmap_mode="r")[region], order="C")


def read_parquet(
    chunk: tuple[str, list[int], dict[str, object]],
    length: int,
    schema: pa.Schema,
    index: list[str],
    dtypes: dict[str, object],
    columns: list[str] | None = None,
) -> pd.DataFrame:
    """Read a chunk: a file, its row groups, and a value or range for each column it lacks."""
    import pyarrow as pa
    import pyarrow.dataset as ds
    from pyarrow.fs import LocalFileSystem

    path, groups, implied = chunk
    names = schema.names if columns is None else [*columns, *index]
    part = ds.ParquetFileFormat().make_fragment(path, LocalFileSystem(), row_groups=groups)
    try:
        table = part.to_table(schema=schema, columns=names, use_threads=False)
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        raise ValueError(
            f"Every file must be intact and fit the table's types, but {path!r} does not "
            f"({error}). Write it again, or choose other columns with --column."
        ) from None
    for name in implied.keys() & names:
        value = implied[name]
        values = pa.array(value) if isinstance(value, range) else pa.repeat(value, length)
        table = table.set_column(names.index(name), name, values.cast(schema.field(name).type))
    return to_pandas(table, index, dtypes)


def to_pandas(table: pa.Table, index: list[str], dtypes: dict[str, object]) -> pd.DataFrame:
    import pandas as pd

    exact = [name for name in table.column_names if isinstance(dtypes.get(name), pd.ArrowDtype)]
    frame = table.drop_columns(exact).to_pandas(use_threads=False)
    for position, name in enumerate(table.column_names):
        if name in exact:
            frame.insert(position, name, pd.arrays.ArrowExtensionArray(table[name]))
        elif name in dtypes:
            frame[name] = frame[name].astype(dtypes[name])
    if index:
        frame = frame.set_index(index)
        frame.index.names = [None if name in UNNAMED_INDEXES else name for name in index]
    return frame


def stamp(paths: Sequence[str], libraries: Sequence[str]) -> str | None:
    """Return what tells these files from others at the same path, if they can be read here."""
    if not all(map(find_spec, libraries)):
        return None
    digest = hashlib.sha256()
    for file in chain.from_iterable(map(files_in, paths)):
        if not os.access(file, os.R_OK):
            return None
        digest.update(ascii((file, os.path.getsize(file), int(os.path.getmtime(file)))).encode())
    return digest.hexdigest()


def files_in(path: str) -> Iterator[str]:
    """Yield the file at ``path`` or the files under it, in the same order on every host."""
    if os.path.isfile(path):
        yield path
    for folder, folders, names in os.walk(path):
        folders.sort()
        yield from (os.path.join(folder, name) for name in sorted(names))


def open_file(path: str) -> pa.OSFile:
    """Open the file with Arrow, which reads each file into the memory that the last one used."""
    import pyarrow as pa

    if is_short_of_memory():
        pa.default_memory_pool().release_unused()
    return pa.OSFile(path)
