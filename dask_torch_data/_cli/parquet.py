"""Opens a Parquet file or folder as a DataFrame with the rows and values that pyarrow reads.

Dask's own reader finds other files than pyarrow does, and fails on null partitions and on named
range indexes. Here pyarrow lists the files, and each chunk is a run of row groups in one of them.
"""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import dask
import dask.dataframe as dd
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
from dask.dataframe.utils import clear_known_categories
from dask.utils import natural_sort_key
from pyarrow.fs import LocalFileSystem

from dask_torch_data._cli import files, on_workers
from dask_torch_data._cli.shell import warn
from dask_torch_data._compat import graph as graph_compat
from dask_torch_data._graph.chunking import rows_per_chunk
from dask_torch_data._shipping import ByValue

_CHUNK_BYTES = 1 << 25
_UNNAMED_INDEX = "__index_level_0__"


def find(path: Path) -> list[str]:
    """Return the files that hold the table, with ``part.2`` before ``part.10``."""
    listed = ds.dataset(path, schema=pa.schema([]), format="parquet").files
    # pyarrow's exclude_invalid_files would skip a damaged file as silently as a README.
    found = [
        file
        for file in listed
        if file.lower().endswith(files.PARQUET_SUFFIXES) or files.sniff(file) is files.PARQUET
    ]
    if found and (others := sorted(set(listed) - set(found))):
        warn(f"Left out {len(others)} file(s) that are not Parquet, such as {others[0]!r}.")
    return sorted(found, key=natural_sort_key)


def open_table(
    path: Path, found: list[str], chunk_rows: int | None, columns: Sequence[str], persist: bool
) -> Any:
    if chunk_rows and not persist:
        raise ValueError(
            f"With --no-persist, Parquet is read in whole row groups, but --chunk-rows is "
            f"{chunk_rows}. Leave it out, or write the table with row groups of that length."
        )
    parts = list(map(_with_footer, found))
    key_schema, keys = _hive_partitions(path, parts)
    schema = _schema(parts, key_schema)
    index = _index(parts[0])
    first = [*parts[0].physical_schema.names, *key_schema.names]
    columns = _chosen(path, columns, schema.names, [one for one in first if one not in index])
    index = [name for name in index if name not in columns]
    schema = pa.schema(map(schema.field, columns + index), schema.metadata)

    dtypes = _dtypes(parts, schema, key_schema, keys)
    meta = on_workers.to_pandas(pa.Table.from_batches([], schema), index, dtypes)
    encoded = [name for name in meta.select_dtypes("category") if name not in dtypes]
    meta = clear_known_categories(meta, encoded)  # each row group has its own
    chunks, lengths, nbytes = [], [], 0
    for part, own_keys in zip(parts, keys, strict=True):
        for groups, rows, size in _runs(part, columns):
            ranges = {name: whole[rows] for name, whole in _ranges(part).items()}
            chunks.append((part.path, groups, own_keys | ranges))
            lengths.append(rows.stop - rows.start)
            nbytes += size
    with dask.config.set({"dataframe.convert-string": False}):  # it would turn lists into text
        frame = dd.from_map(
            ByValue(on_workers.read_parquet),
            chunks,
            lengths,
            args=[schema, index, dtypes],
            meta=meta,
            label=graph_compat.WITH_LENGTHS,
        )
    if not persist:
        return frame
    wanted = math.ceil(sum(lengths) / (chunk_rows or rows_per_chunk(sum(lengths), nbytes)))
    if wanted > frame.npartitions or (chunk_rows and wanted):
        return frame.repartition(npartitions=wanted)
    return frame


def _with_footer(file: str) -> ds.ParquetFileFragment:
    part = ds.ParquetFileFormat().make_fragment(file, LocalFileSystem())
    try:
        part.ensure_complete_metadata()
    except (pa.ArrowInvalid, OSError) as error:
        raise ValueError(
            f"A Parquet file must be complete, but {file!r} cannot be read ({error}). "
            "Write it again, or remove it."
        ) from None
    return part


def _hive_partitions(path: Path, parts: list[Any]) -> tuple[pa.Schema, list[dict[str, Any]]]:
    """Return the types of the columns that only folder names give, and each file's values."""
    base = str(path if path.is_dir() else path.parent)
    options = ds.FileSystemFactoryOptions(base, ds.HivePartitioning.discover())
    paths = [part.path for part in parts]
    factory = ds.FileSystemDatasetFactory(LocalFileSystem(), paths, ds.ParquetFileFormat(), options)
    schema = factory.inspect_schemas()[-1]
    hive, keys = ds.HivePartitioning(schema), []
    for part in parts:
        named = ds.get_partition_keys(hive.parse(os.path.relpath(part.path, base)))
        # Polars and others store these columns in the files too, where they have their true type.
        stored = part.physical_schema.names
        keys.append({name: named.get(name) for name in schema.names if name not in stored})
    return pa.schema(field for field in schema if field.name in keys[0]), keys


def _schema(parts: list[Any], key_schema: pa.Schema) -> pa.Schema:
    """Return every column, each with a type that holds its values from all the files."""
    types: dict[str, dict[pa.DataType, None]] = {}
    for part in parts:
        names = part.physical_schema.names
        if len(set(names)) < len(names):
            raise ValueError(
                f"Columns must have distinct names, but {part.path!r} has {names[:50]}. "
                "Write it again with other names."
            )
        ranges = [pa.field(name, pa.int64()) for name in _ranges(part)]
        for field in [*part.physical_schema, *key_schema, *ranges]:
            types.setdefault(field.name, {})[field.type] = None
    schema = pa.schema((name, _common_type(list(found))) for name, found in types.items())
    if pandas := parts[0].physical_schema.pandas_metadata:
        # pyarrow restores an index only for a whole file, and cannot parse some of Arrow's dtypes.
        kept = [
            column
            for column in pandas["columns"]
            if len(types.get(column["name"], ())) == 1
            and not re.search(r"[>)\]]\[pyarrow]$", column["numpy_type"])
        ]
        pandas = {**pandas, "columns": kept, "index_columns": [], "column_indexes": []}
        return schema.with_metadata({"pandas": json.dumps(pandas)})
    return schema


def _common_type(types: list[pa.DataType]) -> pa.DataType:
    schemas = [pa.schema({"column": one}) for one in types]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except (pa.ArrowTypeError, pa.ArrowInvalid):  # pyarrow casts such a column to its first type
        return next(one for one in types if not pa.types.is_null(one))


def _index(part: Any) -> list[str]:
    """Return the columns that were the index when pandas wrote this file."""
    stored = [one for one in _index_entries(part) if one in part.physical_schema.names]
    return stored or [name for name in _ranges(part) if name != _UNNAMED_INDEX]


def _ranges(part: Any) -> dict[str, range]:
    """Return the values of a RangeIndex, which pandas writes as metadata and not as a column."""
    ranges = {
        str(one["name"] or _UNNAMED_INDEX): range(one["start"], one["stop"], one["step"])
        for one in _index_entries(part)
        if isinstance(one, dict)
    }
    return {
        name: values
        for name, values in ranges.items()
        if len(values) == part.metadata.num_rows and name not in part.physical_schema.names
    }


def _index_entries(part: Any) -> list[Any]:
    return (part.physical_schema.pandas_metadata or {}).get("index_columns", [])


def _chosen(path: Path, given: Sequence[str], known: list[str], usual: list[str]) -> list[str]:
    named = [name for name in known if name not in on_workers.UNNAMED_INDEXES]
    if unknown := [name for name in given if name not in known]:
        raise ValueError(
            f"--column must name a column of {str(path)!r}, but it is {unknown[0]!r}. "
            f"Choose from {named[:50]}."
        )
    if not given and (left_out := [name for name in named if name not in usual]):
        warn(
            f"Left out {left_out[:50]}, since by default the columns are those of the first file, "
            "without its pandas index. To choose others, name each column with --column."
        )
    return list(dict.fromkeys(given or usual))


def _dtypes(
    parts: list[Any], schema: pa.Schema, key_schema: pa.Schema, keys: list[dict[str, Any]]
) -> dict[str, Any]:
    """Return a dtype for each column that pandas would not convert faithfully by itself."""
    dtypes, inexact = {}, _large_integers_with_nulls(parts, schema)
    for field in schema:
        integers = pa.types.is_integer(field.type)
        # pandas makes floats of integers that stand beside a null, and objects of dates.
        if field.name in inexact or (not integers and _holds_integers_or_dates(field.type)):
            dtypes[field.name] = pd.ArrowDtype(field.type)
        elif field.name in key_schema.names:
            values = pa.array([own.get(field.name) for own in keys], field.type).to_pandas()
            categorical = pd.CategoricalDtype(values.dropna().drop_duplicates())
            dtypes[field.name] = values.dtype if integers and values.hasnans else categorical
    return dtypes


def _large_integers_with_nulls(parts: list[Any], schema: pa.Schema) -> set[str]:
    """Return the columns that float64 would round, as far as the files' statistics tell."""
    integers = {field.name for field in schema if field.type in (pa.int64(), pa.uint64())}
    large, with_nulls = set(), set()
    for part in parts:
        with_nulls |= integers - set(part.physical_schema.names)
        for group in map(part.metadata.row_group, range(part.num_row_groups)):
            for column in _stored_columns(group):
                if (name := column.path_in_schema) in integers and (stats := column.statistics):
                    if stats.null_count:
                        with_nulls.add(name)
                    ends = [end for end in (stats.min, stats.max) if isinstance(end, int)]
                    if any(abs(end) >= 2**53 for end in ends):
                        large.add(name)
    return large & with_nulls


def _holds_integers_or_dates(kind: pa.DataType) -> bool:
    inner = (kind.field(number).type for number in range(kind.num_fields))
    own = pa.types.is_integer(kind) or pa.types.is_date(kind)
    return own or any(map(_holds_integers_or_dates, inner))


def _runs(part: Any, columns: list[str]) -> Iterator[tuple[list[int], slice, int]]:
    """Cut a file into chunks. Yield the row groups, rows and uncompressed bytes of each."""
    groups: list[int] = []
    start = stop = nbytes = 0
    for number in range(part.num_row_groups):
        group = part.metadata.row_group(number)
        size = sum(
            # Dictionary encoding hides most of a repetitive column's size.
            max(column.total_uncompressed_size, 4 * column.num_values)
            for column in _stored_columns(group)
            if column.path_in_schema in columns or column.path_in_schema.split(".")[0] in columns
        )
        if groups and nbytes + size > _CHUNK_BYTES:
            yield groups, slice(start, stop), nbytes
            groups, start, nbytes = [], stop, 0
        groups.append(number)
        stop, nbytes = stop + group.num_rows, nbytes + size
    yield groups, slice(start, stop), nbytes


def _stored_columns(group: Any) -> Iterator[Any]:
    return map(group.column, range(group.num_columns))
