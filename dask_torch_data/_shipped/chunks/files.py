"""Reads whole files into one partition of a table."""

from __future__ import annotations

import functools
import io
import os
import pickle
import threading
from typing import Any

from dask_torch_data._errors import hiding_secrets, redacted
from dask_torch_data._shipped.chunks.trouble import passing_cause


def read_partition(
    paths: list[str],
    length: int,
    first: int,
    *,
    storage: io.BytesIO,
    prefix: str,
    stamp: str,
    columns: list[str] | None = None,
) -> Any:
    """Return the rows from ``first`` on. No file is opened unless ``columns`` has the content.

    ``storage`` is a pickle of how to open the file system, where its archive is if it has one, and
    the pattern and options that the user gave. ``stamp`` changes when a file does, so that Dask
    does not take an old partition for this one.
    """
    import pandas as pd
    import pyarrow as pa

    table = pd.DataFrame(index=pd.RangeIndex(first, first + length))
    for column in ["path", "content"] if columns is None else columns:
        if column == "path":
            names = [(prefix + path).encode(errors="replace").decode() for path in paths]
            names = [redacted(name) if name.startswith("http") else name for name in names]
            table[column] = pd.array(names, "string[pyarrow]")
        else:
            contents = pa.array(_contents(storage, paths), pa.large_binary())
            table[column] = pd.arrays.ArrowExtensionArray(contents)
    return table


def _contents(storage: io.BytesIO, paths: list[str]) -> list[bytes]:
    if not paths:
        return []
    opener, archive, url, options = pickle.loads(storage.getvalue())
    with hiding_secrets(url, options):
        try:
            if not archive:
                return _read(pickle.loads(opener)(), paths)
            outer, path = archive
            filesystem, lock = _opened_archive(opener, outer.ukey(path), os.getpid())
            with lock:  # all members are read through one open file
                return _read(filesystem, paths)
        except Exception as error:
            error.add_note(f"Every worker needs access to the files of read_files({url!r}).")
            raise


@functools.lru_cache(maxsize=2)
def _opened_archive(opener: bytes, version: str, process: int) -> tuple[Any, Any]:
    """Opening an archive reads its whole index, which is too slow to do for each partition."""
    return pickle.loads(opener)(), threading.Lock()


def _read(filesystem: Any, paths: list[str]) -> list[bytes]:
    """Ask again for what a busy server left out, or a partition of many files might never load."""
    contents: dict[str, Any] = {}
    left = paths
    while left:
        # Unlike `cat`, this takes no name for a pattern. It too asks for many files at once.
        whole = [None] * len(left)
        contents.update(zip(left, filesystem.cat_ranges(left, whole, whole), strict=True))
        failed = [path for path in left if isinstance(contents[path], Exception)]
        for path in failed:
            if len(failed) == len(left) or not passing_cause(contents[path]):
                contents[path].add_note(f"read_files could not read {path!r}.")
                raise contents[path]
        left = failed
    return [contents[path] for path in paths]
