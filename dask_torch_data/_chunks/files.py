"""Reads whole files into one partition of a table."""

from __future__ import annotations

from typing import Any


def read_partition(
    paths: list[str],
    length: int,
    first: int,
    *,
    filesystem: Any,
    prefix: str,
    stamp: str,
    columns: list[str] | None = None,
) -> Any:
    """Return the rows from ``first`` on. No file is opened unless ``columns`` has the content.

    ``stamp`` changes when a file does, so that Dask does not take an old partition for this one.
    """
    import pandas as pd
    import pyarrow as pa

    table = pd.DataFrame(index=pd.RangeIndex(first, first + length))
    for column in ["path", "content"] if columns is None else columns:
        if column == "path":
            names = [(prefix + path).encode(errors="replace").decode() for path in paths]
            table[column] = pd.array(names, "string[pyarrow]")
        else:
            contents = pa.array(_contents(filesystem, paths), pa.large_binary())
            table[column] = pd.arrays.ArrowExtensionArray(contents)
    return table


def _contents(filesystem: Any, paths: list[str]) -> list[bytes]:
    # Unlike `cat`, this takes no name for a pattern. It too asks a server for many files at once.
    whole = [None] * len(paths)
    contents = filesystem.cat_ranges(paths, whole, whole) if paths else []
    for path, content in zip(paths, contents, strict=True):
        if isinstance(content, Exception):
            content.add_note(f"read_files could not read {path!r}. Every worker needs access.")
            raise content
    return contents
