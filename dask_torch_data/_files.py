"""Files as the rows of a table."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import dask
from dask.tokenize import tokenize
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from dask_torch_data._chunks.files import read_partition
from dask_torch_data._compat.graph import WITH_LENGTHS
from dask_torch_data._shipping import ByValue

# A worker runs `map_rows` on the rows that it holds, so there should be enough partitions to spread
# evenly. Their number does not depend on the cluster, since the block order follows them.
_PARTITIONS, _LEAST_BYTES, _MOST_BYTES = 128, 1 << 20, 1 << 26
_COST_OF_A_FILE = 1 << 12  # as bytes, so that a partition does not have a great many tiny files
_CHANGE_WITH_A_FILE = ("size", "mtime", "created", "updated", "ETag", "etag", "LastModified")


def read_files(
    pattern: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
) -> Any:
    """Return a Dask DataFrame with a row for each file: its ``path``, and its ``content`` as bytes.

    Files are listed now, in sorted order and numbered from 0. The workers read them when the table
    is computed, in partitions of up to 64 MiB. Using only ``path`` reads none.

    Parameters
    ----------
    pattern : str or path
        A path or URL that fsspec can open, in which ``*`` stands for a part of a name and ``**``
        for any number of folders. Local paths become absolute, and others keep their protocol.
    storage_options : dict, optional
        Passed to the file system, for credentials and the like.

    Examples
    --------
    >>> files = read_files("s3://bucket/photos/**/*.jpg", storage_options={"anon": True})
    >>> folders = files["path"].str.split("/").str[-2]
    """
    import dask.dataframe as dd

    if not isinstance(pattern, str | os.PathLike):
        raise TypeError(
            f"pattern must be a string or a path, but it is {pattern!r:.80}. Pass one pattern, "
            "such as 'photos/**/*.jpg', and join several tables with dask.dataframe.concat."
        )
    filesystem, path = url_to_fs(os.fspath(pattern), **(storage_options or {}))
    filesystem.invalidate_cache()
    found = filesystem.glob(path, detail=True)
    paths = sorted(name for name, one in found.items() if _is_file(filesystem, name, one))
    if not paths:
        raise FileNotFoundError(
            f"read_files needs at least one file, but none matches {os.fspath(pattern)!r}. To read "
            "all files in a folder and below it, end the pattern with '/**'."
        )
    starts = list(_starts([found[name].get("size") or 0 for name in paths]))
    bounds = list(itertools.pairwise([*starts, len(paths)]))
    is_local = isinstance(filesystem, LocalFileSystem)
    stamps = repr([[found[name].get(key) for key in _CHANGE_WITH_A_FILE] for name in paths])
    options = {
        "filesystem": filesystem,
        "prefix": "" if is_local else filesystem.unstrip_protocol(paths[0]).removesuffix(paths[0]),
        "stamp": tokenize(stamps),
    }
    with dask.config.set({"dataframe.convert-string": False}):  # the types are final
        return dd.from_map(
            ByValue(read_partition),
            [paths[start:stop] for start, stop in bounds],
            [stop - start for start, stop in bounds],
            starts,
            meta=read_partition([], 0, 0, **options),
            divisions=(*starts, len(paths) - 1),
            label=WITH_LENGTHS,
            **options,
        )


def _is_file(filesystem: Any, name: str, details: Mapping[str, Any]) -> bool:
    """Links to files count, which a listing calls neither files nor folders."""
    kind = details["type"]
    return kind == "file" or (kind != "directory" and filesystem.isfile(name))


def _starts(sizes: list[int]) -> Iterator[int]:
    """Yield the number of each partition's first file."""
    costs = [max(size, _COST_OF_A_FILE) for size in sizes]
    room = min(max(sum(costs) // _PARTITIONS, _LEAST_BYTES), _MOST_BYTES)
    used = room
    for number, cost in enumerate(costs):
        if used + cost > room:
            used = 0
            yield number
        used += cost
