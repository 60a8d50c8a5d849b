"""Reads whole files, or the files in a tar, into one partition of a table."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import pickle
import tarfile
import threading
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

from dask_torch_data._errors import hiding_secrets, redacted
from dask_torch_data._shipped.chunks.trouble import passing_cause

if TYPE_CHECKING:
    import pandas as pd
    from fsspec import AbstractFileSystem


def read_partition(
    paths: list[str],
    length: int,
    first: int,
    *,
    storage: io.BytesIO,
    prefix: str,
    stamp: str,
    columns: list[str] | None = None,
) -> pd.DataFrame:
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


def read_tar(
    path: str | None,
    *,
    storage: io.BytesIO,
    stamp: str,
    extensions: list[str],
    has_others: bool,
    columns: list[str] | None = None,
) -> pd.DataFrame:
    """Return a row for each key in a tar. Only with ``has_others`` may it have other extensions."""
    import pandas as pd
    import pyarrow as pa

    columns = ["key", *extensions] if columns is None else columns
    samples: dict[str, dict[str, bytes | None]] = {}
    for key, extension, content in files_in_tar(storage, path, columns) if path else ():
        sample = samples.setdefault(key, {})
        if not (has_others or extension in extensions):
            raise ValueError(
                f"read_tars takes its columns from the first files, but {redacted(path)!r} has "
                f"'{key}.{extension}'. Pass extensions={[*extensions, extension]}, or those of "
                "them that you need."
            )
        if extension in sample:
            raise ValueError(
                f"A key has one file of each extension, but {redacted(path)!r} has "
                f"'{key}.{extension}' twice. Write it again with distinct names."
            )
        sample[extension] = content
    table = pd.DataFrame(index=pd.RangeIndex(len(samples)))
    for column in columns:
        if column == "key":
            keys = [key.encode(errors="replace").decode() for key in samples]
            table[column] = pd.array(keys, "string[pyarrow]")
        else:
            contents = [sample.pop(column, None) for sample in samples.values()]
            table[column] = pd.arrays.ArrowExtensionArray(pa.array(contents, pa.large_binary()))
    return table


def files_in_tar(
    storage: io.BytesIO, path: str, wanted: Collection[str]
) -> Iterator[tuple[str, str, bytes | None]]:
    """Yield each file's key and extension, and its content if that extension is ``wanted``."""
    with _file_system(storage) as filesystem, filesystem.open(path, "rb") as file:
        try:
            with tarfile.open(fileobj=file, mode="r|*") as tar:
                for member in tar:
                    stem, _, extension = member.name.rpartition("/")[2].partition(".")
                    if member.isdir() or not (stem and extension):
                        continue
                    if not member.isfile():
                        raise tarfile.ReadError(f"{member.name!r} is a link or a special file")
                    key, extension = member.name.removesuffix(f".{extension}"), extension.lower()
                    content = tar.extractfile(member) if extension in wanted else None
                    yield key, extension, content.read() if content else None
                # A damaged header ends the loop too. Only zeros follow the real end.
                rest = iter(functools.partial(tar.fileobj.read, tarfile.RECORDSIZE), b"")
                if set(next(rest, b"")) != {0} or any(map(any, rest)):
                    raise tarfile.ReadError("it is cut off or damaged, or is several tars in one")
        except tarfile.TarError as error:
            raise ValueError(
                f"read_tars needs whole tars of plain files, but cannot read {redacted(path)!r}: "
                f"{error}. Write it again, or leave it out of the pattern."
            ) from error


def _contents(storage: io.BytesIO, paths: list[str]) -> list[bytes]:
    if not paths:
        return []
    with _file_system(storage) as filesystem:
        return _read(filesystem, paths)


@contextlib.contextmanager
def _file_system(storage: io.BytesIO) -> Iterator[AbstractFileSystem]:
    opener, archive, url, options = pickle.loads(storage.getvalue())
    with hiding_secrets(url, options):
        try:
            if not archive:
                yield pickle.loads(opener)()
                return
            outer, path = archive
            filesystem, lock = _opened_archive(opener, outer.ukey(path), os.getpid())
            with lock:  # all members are read through one open file
                yield filesystem
        except Exception as error:
            error.add_note(f"Every worker needs access to the files of {url!r}.")
            raise


@functools.lru_cache(maxsize=2)
def _opened_archive(
    opener: bytes, version: str, process: int
) -> tuple[AbstractFileSystem, threading.Lock]:
    """Opening an archive reads its whole index, which is too slow to do for each partition."""
    return pickle.loads(opener)(), threading.Lock()


def _read(filesystem: AbstractFileSystem, paths: list[str]) -> list[bytes]:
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
