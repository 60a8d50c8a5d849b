"""Files, or the samples in tars, as the rows of a table."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cloudpickle
from dask.tokenize import tokenize
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from dask_torch_data import _config
from dask_torch_data._compat import archives
from dask_torch_data._compat.graph import WITH_LENGTHS, with_objects_kept
from dask_torch_data._errors import hiding_secrets
from dask_torch_data._listing import Details, matching_files
from dask_torch_data._shipped.chunks.files import files_in_tar, read_partition, read_tar
from dask_torch_data._shipped.chunks.trouble import Patience
from dask_torch_data._shipping import ByValue

# A worker runs `map_rows` on the rows that it holds, so there should be enough partitions to spread
# evenly. Their number does not depend on the cluster, since the block order follows them.
_PARTITIONS, _LEAST_BYTES, _MOST_BYTES = 128, 1 << 20, 1 << 26
_COST_OF_A_FILE = 1 << 12  # as bytes, so that a partition does not have a great many tiny files
_ASKED_AT_ONCE = 16
_FIRST_FILES = 1000  # of tars, whose extensions become the columns
_CHANGE_WITH_A_FILE = (
    *("mtime", "created", "updated", "modify", "modificationTime", "LastModified", "Last-Modified"),
    *("ETag", "etag", "CRC", "blob_id", "sha"),
)


def read_files(
    pattern: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
) -> Any:
    """Return a Dask DataFrame with a row for each file: its ``path``, and its ``content`` as bytes.

    Files are listed now, in sorted order and numbered from 0. The workers read them when the table
    is computed, in partitions of up to 64 MiB. Using only ``path`` reads none.

    Parameters
    ----------
    pattern : str or path
        A path or URL that fsspec can open, with the wildcards of ``glob.glob(recursive=True)``.
        Links are followed, and a wildcard matches no hidden name. A broken link, or a folder that
        cannot be listed, is an error. Local paths become absolute. Others keep their protocol,
        with ``***`` for a password or a query.
    storage_options : dict, optional
        Passed to the file system, for credentials and the like.

    Examples
    --------
    >>> files = read_files("s3://bucket/photos/**/*.jpg", storage_options={"anon": True})
    >>> folders = files["path"].str.split("/").str[-2]
    """
    import dask.dataframe as dd

    paths, sizes, prefix, options = _listed("read_files", pattern, storage_options)
    options["prefix"] = prefix
    starts = list(_starts(sizes))
    bounds = list(itertools.pairwise([*starts, len(paths)]))
    return with_objects_kept(
        dd.from_map(
            ByValue(read_partition),
            [paths[start:stop] for start, stop in bounds],
            [stop - start for start, stop in bounds],
            starts,
            meta=read_partition([], 0, 0, **options),
            divisions=(*starts, len(paths) - 1),
            label=WITH_LENGTHS,
            **options,
        )
    )


def read_tars(
    pattern: str | os.PathLike[str],
    *,
    extensions: Iterable[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Return WebDataset shards as a Dask DataFrame: ``key``, and bytes for each extension.

    The files of one tar that share a key are a row. A key is a file's path up to the first dot in
    its name, and the rest is its extension, in lower case. A file that a row lacks is ``None``.
    Hidden files, and those with no extension, are left out. A damaged tar is an error.

    Each tar is one partition, in sorted order. They may be compressed.

    Parameters
    ----------
    pattern : str or path
        As for `read_files`.
    extensions : list of str, optional
        The columns to make. By default they are those of the first 1,000 files, and any other
        extension is an error when it is met.
    storage_options : dict, optional
        Passed to the file system, for credentials and the like.

    Examples
    --------
    >>> shards = read_tars("s3://bucket/train-*.tar")
    >>> dataset = DaskDataset(map_rows(shards["jpg"], decode), shards["txt"])
    """
    import dask.dataframe as dd

    if isinstance(extensions, str):
        raise TypeError(
            f"extensions must be a list, but it is {extensions!r}. Pass [{extensions!r}]."
        )
    paths, _, _, options = _listed("read_tars", pattern, storage_options)
    options["has_others"] = extensions is not None
    if extensions is None:
        files = (one for path in paths for one in files_in_tar(options["storage"], path, ()))
        with contextlib.closing(files):
            extensions = [extension for _, extension, _ in itertools.islice(files, _FIRST_FILES)]
    options["extensions"] = names = list(
        dict.fromkeys(one.lstrip(".").lower() for one in extensions)
    )
    if not names or "key" in names:
        raise ValueError(
            f"read_tars needs extensions other than 'key' for its columns, but has {names}. Name "
            "the files like '0001.jpg', or choose with extensions=['jpg']."
        )
    meta = read_tar(None, **options)
    frame = dd.from_map(ByValue(read_tar), paths, meta=meta, label="read-tars", **options)
    return with_objects_kept(frame)


def _listed(
    reader: str, pattern: Any, storage_options: Mapping[str, Any] | None
) -> tuple[list[str], list[int], str, dict[str, Any]]:
    """Return the files' paths and sizes, what makes a path a URL, and the options for a task."""
    if not isinstance(pattern, str | os.PathLike):
        raise TypeError(
            f"pattern must be a string or a path, but it is {pattern!r:.80}. Pass one pattern, "
            "such as 'photos/**/*.jpg', and join several tables with dask.dataframe.concat."
        )
    url = os.fspath(pattern)
    with hiding_secrets(url, storage_options):
        ask = Patience(timeout := _config.seconds("timeout"))
        # With its own, since this may ask no server, and so shows nothing about the address.
        filesystem, path = Patience(timeout)(url_to_fs, url, **(storage_options or {}))
        filesystem.invalidate_cache()
        if not (found := matching_files(filesystem, path, url, ask)):
            raise FileNotFoundError(
                f"{reader} needs at least one file, but none matches {url!r}. To read all files "
                "in a folder and below it, end the pattern with '/**'. For brackets in a name, "
                "use glob.escape."
            )
        paths = sorted(found)
        details = _with_sizes(filesystem, [found[path] for path in paths], ask)
        if archive := archives.file_of(filesystem):
            archive.fs.invalidate_cache()
        versions = [ask(archive.fs.info, archive.path)] if archive else details
    is_local = isinstance(filesystem, LocalFileSystem)
    prefix = "" if is_local else filesystem.unstrip_protocol(paths[0]).removesuffix(paths[0])
    options = {
        "storage": _packed(filesystem, archive, url, storage_options),
        "stamp": _stamp(versions),
    }
    return paths, [one.get("size") or 0 for one in details], prefix, options


def _with_sizes(filesystem: Any, listed: list[Details], ask: Patience) -> list[Details]:
    """Ask about each file if the listing has only names, as that of a web server has."""
    if not filesystem.async_impl or all(one.get("size") is not None for one in listed):
        return listed
    with ThreadPoolExecutor(_ASKED_AT_ONCE) as threads:
        return list(threads.map(lambda one: ask(filesystem.info, one["name"]), listed))


def _stamp(details: list[Details]) -> str:
    """Return what changes when a file does. If nothing tells that, it changes every time."""
    versions = [[one[key] for key in _CHANGE_WITH_A_FILE if one.get(key)] for one in details]
    sizes = [one.get("size") for one in details]
    return tokenize(repr((sizes, versions))) if all(versions) else uuid.uuid4().hex


def _packed(filesystem: Any, archive: Any, url: str, options: Any) -> io.BytesIO:
    """Return the ``storage`` of `read_partition`.

    Unlike a file system, it has the same token in every process. Unlike bytes, it prints no secret.
    """
    arguments, keywords = filesystem.storage_args, filesystem.storage_options
    if archive and isinstance(archive.fs, LocalFileSystem):  # workers have their own directory
        keywords = {**keywords, "fo": archive.path}
    opener = cloudpickle.dumps(functools.partial(filesystem.__class__, *arguments, **keywords))
    outer = archive and (archive.fs, archive.path)
    return io.BytesIO(cloudpickle.dumps((opener, outer, url, dict(options or {}))))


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
