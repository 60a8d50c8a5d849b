"""Opens a Parquet file or folder as a DataFrame with the rows and values that pyarrow reads.

Dask's own reader finds other files than pyarrow does, and fails on null partitions and on named
range indexes. Here pyarrow lists the files, and each chunk is a run of row groups in one of them.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import dask.dataframe as dd
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
from dask.dataframe.utils import clear_known_categories
from dask.utils import natural_sort_key
from pyarrow.dataset import ParquetFileFragment
from pyarrow.fs import LocalFileSystem
from pyarrow.parquet import ColumnChunkMetaData, RowGroupMetaData

from dask_torch_data._compat import graph as graph_compat
from dask_torch_data._shipped.server import reading
from dask_torch_data._shipping import ByValue
from dask_torch_data._sources.inputs import rows_per_chunk

_CHUNK_BYTES = 1 << 25
_TRANSACTION_LOGS = ("_delta_log", ".hoodie", "metadata/*.metadata.json")
_HOLDS_NO_ROWS = re.compile(r"(readme|licen[cs]e|notice)(\.\w+)?|.*\.(md|crc)", re.IGNORECASE)
_UNNAMED_INDEX = "__index_level_0__"


def find(path: Path) -> list[str]:
    """Return the files that hold the table, with ``part.2`` before ``part.10``."""
    folders = [path, *path.parents] if path.is_dir() else []
    if logs := [log for one in folders for name in _TRANSACTION_LOGS for log in one.glob(name)]:
        raise ValueError(
            f"Every Parquet file in a folder is read, but the log {str(logs[0])!r} tells which "
            f"files in {str(path)!r} are current. Export the table to plain Parquet first."
        )
    listed = ds.dataset(path, schema=pa.schema([]), format="parquet").files
    # pyarrow's exclude_invalid_files would skip a damaged file as silently as a README.
    found = list(filter(_is_parquet, listed))
    others = sorted(set(listed) - set(found))
    others = [file for file in others if not _HOLDS_NO_ROWS.fullmatch(os.path.basename(file))]
    if found and others:
        raise ValueError(
            f"A table's folder must hold only Parquet files, but it has {len(others)} of other "
            f"kinds, such as {others[0]!r}. Convert those that hold rows. Move the rest, or begin "
            "their names with _."
        )
    return sorted(found, key=natural_sort_key)


def _is_parquet(path: str) -> bool:
    if path.lower().endswith((".parquet", ".parq", ".pq")):
        return True
    with open(path, "rb") as file:
        return file.read(4) == b"PAR1"


def open_table(
    path: Path, found: list[str], chunk_rows: int | None, columns: Sequence[str], persist: bool
) -> dd.DataFrame:
    if chunk_rows and not persist:
        raise ValueError(
            f"With --no-persist, Parquet is read in whole row groups, but --chunk-rows is "
            f"{chunk_rows}. Leave it out, or write the table with row groups of that length."
        )
    parts = list(map(_with_footer, found))
    key_schema, keys = _hive_partitions(path, parts)
    types, index = _types(parts, key_schema), _index(parts[0])
    columns = _chosen(path, columns, list(types), index)
    index = [name for name in index if name not in columns]
    schema = _schema(parts[0], {name: types[name] for name in columns + index})

    dtypes = _dtypes(parts, schema, key_schema, keys)
    meta = reading.to_pandas(pa.Table.from_batches([], schema), index, dtypes)
    encoded = [name for name in meta.select_dtypes("category") if name not in dtypes]
    meta = clear_known_categories(meta, encoded)  # each row group has its own
    chunks, lengths, nbytes = [], [], 0
    for part, own_keys in zip(parts, keys, strict=True):
        for groups, rows, size in _runs(part, columns):
            ranges = {name: whole[rows] for name, whole in _ranges(part).items()}
            chunks.append((part.path, groups, own_keys | ranges))
            lengths.append(rows.stop - rows.start)
            nbytes += size
    frame = graph_compat.with_objects_kept(
        dd.from_map(
            ByValue(reading.read_parquet),
            chunks,
            lengths,
            args=[schema, index, dtypes],
            meta=meta,
            label=graph_compat.WITH_LENGTHS,
        )
    )
    if not persist:
        return frame
    wanted = math.ceil(sum(lengths) / (chunk_rows or rows_per_chunk(sum(lengths), nbytes)))
    if wanted > frame.npartitions or (chunk_rows and wanted):
        return frame.repartition(npartitions=wanted)
    return frame


def _with_footer(file: str) -> ParquetFileFragment:
    part = ds.ParquetFileFormat().make_fragment(file, LocalFileSystem())
    try:
        part.ensure_complete_metadata()
    except (pa.ArrowInvalid, OSError) as error:
        raise ValueError(
            f"A Parquet file must be complete, but {file!r} cannot be read ({error}). "
            "Write it again, or remove it."
        ) from None
    return part


def _hive_partitions(
    path: Path, parts: list[ParquetFileFragment]
) -> tuple[pa.Schema, list[dict[str, object]]]:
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


def _types(
    parts: list[ParquetFileFragment], key_schema: pa.Schema
) -> dict[str, dict[pa.DataType, str]]:
    """Return each column's types, with the first file in which it has each."""
    types: dict[str, dict[pa.DataType, str]] = {}
    for part in parts:
        names = part.physical_schema.names
        if len(set(names)) < len(names):
            raise ValueError(
                f"Columns must have distinct names, but {part.path!r} has {names[:50]}. "
                "Write it again with other names."
            )
        ranges = [pa.field(name, pa.int64()) for name in _ranges(part)]
        for field in [*part.physical_schema, *key_schema, *ranges]:
            types.setdefault(field.name, {}).setdefault(field.type, part.path)
    return types


def _schema(first: ParquetFileFragment, types: dict[str, dict[pa.DataType, str]]) -> pa.Schema:
    """Give each column a type that holds its values from all the files."""
    schema = pa.schema((name, _common_type(name, found)) for name, found in types.items())
    if pandas := first.physical_schema.pandas_metadata:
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


def _common_type(name: str, types: dict[pa.DataType, str]) -> pa.DataType:
    decoded = [one.value_type if pa.types.is_dictionary(one) else one for one in types]
    for candidates in (types, decoded):
        schemas = [pa.schema({name: one}) for one in candidates]
        with contextlib.suppress(pa.ArrowTypeError, pa.ArrowInvalid):
            return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    found = ", and ".join(f"{one} in {file!r}" for one, file in types.items())
    raise ValueError(
        f"One type must hold all values of a column, but {name!r} is {found}. Write those files "
        "again with one type, or choose other columns with --column."
    )


def _index(part: ParquetFileFragment) -> list[str]:
    """Return the columns that were the index when pandas wrote this file."""
    stored = [one for one in _index_entries(part) if one in part.physical_schema.names]
    return stored or [name for name in _ranges(part) if name != _UNNAMED_INDEX]


def _ranges(part: ParquetFileFragment) -> dict[str, range]:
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


def _index_entries(part: ParquetFileFragment) -> list[Any]:
    return (part.physical_schema.pandas_metadata or {}).get("index_columns", [])


def _chosen(path: Path, given: Sequence[str], known: list[str], index: list[str]) -> list[str]:
    named = [name for name in known if name not in reading.UNNAMED_INDEXES]
    if unknown := [name for name in given if name not in known]:
        raise ValueError(
            f"--column must name a column of {str(path)!r}, but it is {unknown[0]!r}. "
            f"Choose from {named[:50]}."
        )
    return list(dict.fromkeys(given)) or [name for name in named if name not in index]


def _dtypes(
    parts: list[ParquetFileFragment],
    schema: pa.Schema,
    key_schema: pa.Schema,
    keys: list[dict[str, object]],
) -> dict[str, object]:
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


def _large_integers_with_nulls(parts: list[ParquetFileFragment], schema: pa.Schema) -> set[str]:
    """Return the columns that float64 would round."""
    integers = {field.name for field in schema if field.type in (pa.int64(), pa.uint64())}
    large, with_nulls, unknown = set(), set(), []

    def note(name: str, nulls: int, *ends: object) -> None:
        if nulls:
            with_nulls.add(name)
        if any(isinstance(end, int) and abs(end) >= 2**53 for end in ends):
            large.add(name)

    for part in parts:
        stored = {one.name: one for one in part.physical_schema if not pa.types.is_null(one.type)}
        with_nulls |= integers - stored.keys()
        wanted = integers & stored.keys()
        for number in range(part.num_row_groups):
            for column in _stored_columns(part.metadata.row_group(number)):
                if (name := column.path_in_schema) not in wanted or not column.num_values:
                    continue
                stats = column.statistics
                if stats and stats.has_null_count and (stats.has_min_max or not stats.num_values):
                    note(name, stats.null_count, stats.min, stats.max)
                else:
                    unknown.append((part, number, stored[name]))
    nullable = with_nulls | {field.name for _, _, field in unknown if field.nullable}
    if names := sorted(nullable & {field.name for _, _, field in unknown}):
        click.echo(f"Reading {names} to choose their types, for lack of statistics.", err=True)
    for part, number, field in unknown:
        if field.name in nullable - (large & with_nulls):
            (values,) = part.subset(row_group_ids=[number]).to_table(columns=[field.name]).columns
            note(field.name, values.null_count, *pc.min_max(values).as_py().values())
    return large & with_nulls


def _holds_integers_or_dates(kind: pa.DataType) -> bool:
    inner = (kind.field(number).type for number in range(kind.num_fields))
    own = pa.types.is_integer(kind) or pa.types.is_date(kind)
    return own or any(map(_holds_integers_or_dates, inner))


def _runs(part: ParquetFileFragment, columns: list[str]) -> Iterator[tuple[list[int], slice, int]]:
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


def _stored_columns(group: RowGroupMetaData) -> Iterator[ColumnChunkMetaData]:
    return map(group.column, range(group.num_columns))
