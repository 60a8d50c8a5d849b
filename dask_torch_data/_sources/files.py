"""Files that a pattern finds, or the samples in tars, as the rows of a table."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import io
import itertools
import os
import posixpath
import uuid
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

import cloudpickle
from dask.tokenize import tokenize
from fsspec import AbstractFileSystem
from fsspec.archive import AbstractArchiveFileSystem
from fsspec.core import OpenFile, split_protocol, url_to_fs
from fsspec.implementations.local import LocalFileSystem

from dask_torch_data import _config
from dask_torch_data._compat import readers
from dask_torch_data._compat.graph import WITH_LENGTHS, with_objects_kept
from dask_torch_data._errors import hiding_secrets
from dask_torch_data._shipped.chunks.files import files_in_tar, read_partition, read_tar
from dask_torch_data._shipped.chunks.trouble import Patience
from dask_torch_data._shipping import ByValue

if TYPE_CHECKING:
    import dask.dataframe as dd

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

Details = dict[str, Any]
Folder = dict[str, tuple[str, Details]]  # each entry's name and details, by its path

_OBJECT_STORES = {"s3", "gs", "abfs"}  # one request lists many folders, and there are no links
_MOST_LINKS = 16  # in one path, beyond which a server's links are taken to form a cycle


def read_files(
    pattern: str | os.PathLike[str], *, storage_options: Mapping[str, object] | None = None
) -> dd.DataFrame:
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
    storage_options: Mapping[str, object] | None = None,
) -> dd.DataFrame:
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
    reader: str, pattern: object, storage_options: Mapping[str, object] | None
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
        if not (found := dict(_Search(filesystem, ask).files(path, url))):
            raise FileNotFoundError(
                f"{reader} needs at least one file, but none matches {url!r}. To read all files "
                "in a folder and below it, end the pattern with '/**'. For brackets in a name, "
                "use glob.escape."
            )
        paths = sorted(found)
        details = _with_sizes(filesystem, [found[path] for path in paths], ask)
        if archive := readers.file_of(filesystem):
            archive.fs.invalidate_cache()
        versions = [ask(archive.fs.info, archive.path)] if archive else details
    is_local = isinstance(filesystem, LocalFileSystem)
    prefix = "" if is_local else filesystem.unstrip_protocol(paths[0]).removesuffix(paths[0])
    options = {
        "storage": _packed(filesystem, archive, url, storage_options),
        "stamp": _stamp(versions),
    }
    return paths, [one.get("size") or 0 for one in details], prefix, options


def _with_sizes(
    filesystem: AbstractFileSystem, listed: list[Details], ask: Patience
) -> list[Details]:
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


def _packed(
    filesystem: AbstractFileSystem,
    archive: OpenFile | None,
    url: str,
    options: Mapping[str, object] | None,
) -> io.BytesIO:
    """Return the ``storage`` of `read_partition`.

    Unlike a file system, it has the same token in every process. Unlike bytes, it prints no secret.
    """
    arguments, keywords = filesystem.storage_args, filesystem.storage_options
    if archive and isinstance(archive.fs, LocalFileSystem):  # workers have their own directory
        keywords = {**keywords, "fo": archive.path}
    outer = archive and (archive.fs, archive.path)
    try:
        opener = cloudpickle.dumps(functools.partial(filesystem.__class__, *arguments, **keywords))
        return io.BytesIO(cloudpickle.dumps((opener, outer, url, dict(options or {}))))
    except Exception as error:
        raise TypeError(
            f"storage_options are sent to the workers, but those with the keys "
            f"{list(options or ())} cannot be pickled: {error}. Pass plain settings, such as a "
            "profile's name or a path, in place of a session or an open file."
        ) from error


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


class _Search:
    """Finds what ``glob.glob`` would, on any file system.

    fsspec's own ``glob`` enters no linked folder, matches hidden names, and leaves out a folder
    that cannot be listed.
    """

    def __init__(self, filesystem: AbstractFileSystem, ask: Patience) -> None:
        protocols = filesystem.protocol
        protocols = {protocols} if isinstance(protocols, str) else set(protocols)
        self._filesystem, self._ask = filesystem, ask
        self._is_local = isinstance(filesystem, LocalFileSystem)
        self._is_web = "http" in protocols
        self._is_object_store = bool(protocols & _OBJECT_STORES)
        self._folders: dict[str, Folder] = {}
        self._links: set[PurePosixPath] = set()

    def files(self, path: str, pattern: str) -> Iterator[tuple[str, Details]]:
        """Yield each file's path and details. ``path`` is what fsspec made of ``pattern``."""
        parts = path.split("/")
        start = self._implied(path, pattern).count("/")
        wild = [n for n in range(start, len(parts)) if self._has_wildcard(parts[n])]
        try:
            if not wild:
                if (details := self._ask(self._filesystem.info, path))["type"] == "file":
                    yield path, details
                return
            root = "/".join(parts[: wild[0]]) or self._filesystem.root_marker
            parts = [part for part in parts[wild[0] :] if part not in ("", ".")]
            if isinstance(self._filesystem, AbstractArchiveFileSystem):
                root = self._remember(root, self._ask(readers.members, self._filesystem))
            elif self._is_object_store and (len(parts) > 1 or parts == ["**"]):
                root = self._remember(root, self._ask(self._filesystem.find, root, detail=True))
            self._entries(root)
        except (FileNotFoundError, NotADirectoryError) as error:
            if self._is_web and error.__cause__ and getattr(error.__cause__, "status", 0) != 404:
                raise error.__cause__ from None  # fsspec takes any failure for a missing file
            return
        yield from self._below(root, parts, ())

    def _implied(self, path: str, pattern: str) -> str:
        """Return the working or home directory that begins ``path``. It is no pattern."""
        written = split_protocol(pattern)[1]
        if not self._is_local or written.startswith("/"):
            return ""
        home = written.startswith("~") and os.path.expanduser(written.partition("/")[0])
        folder = f"{home or os.getcwd()}/"
        return folder if path.startswith(folder) else ""

    def _has_wildcard(self, part: str) -> bool:
        return any(sign in part for sign in ("*[" if self._is_web else "*[?"))

    def _below(
        self, folder: str, parts: list[str], above: tuple[str, ...]
    ) -> Iterator[tuple[str, Details]]:
        """Match ``parts`` in a folder. ``above`` has the folders that ``**`` went through."""
        part, *rest = parts
        if part == ".." and rest:
            yield from self._below(f"{folder}/..", rest, ())
        elif part == "**":
            place = os.path.realpath(folder) if self._is_local else folder
            if place not in above:
                yield from self._below(folder, rest or ["*"], ())
                for path, details in self._matches(folder, "*"):
                    if details["type"] == "directory":
                        yield from self._below(path, parts, (*above, place))
        else:
            for path, details in self._matches(folder, part):
                if rest and details["type"] == "directory":
                    yield from self._below(path, rest, ())
                elif not rest and details["type"] == "file":
                    yield path, details

    def _matches(self, folder: str, part: str) -> Iterator[tuple[str, Details]]:
        for name, details in self._entries(folder).values():
            if fnmatch.fnmatchcase(name, part) and (part[0] == "." or name[:1] != "."):
                path = details["name"].rstrip("/")
                is_link = details.get("islink") or details["type"] == "link"
                yield path, self._target(path) if is_link else details

    def _target(self, link: str) -> Details:
        try:
            details = self._ask(self._filesystem.info, link)
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"A link that the pattern reaches must lead somewhere, but {link!r} does not. "
                "Mount or restore what it points to, or remove it."
            ) from error
        if not self._is_local and details["type"] == "directory":
            self._links.add(path := PurePosixPath(link))
            if len(self._links.intersection(path.parents)) >= _MOST_LINKS:
                raise OSError(
                    f"Links on a server must form no cycle, but {link!r} goes through more than "
                    f"{_MOST_LINKS}. Remove the link that leads back, or use a pattern with no **."
                )
        return details

    def _entries(self, folder: str) -> Folder:
        if folder not in self._folders:
            try:
                listed = self._ask(self._filesystem.ls, folder, detail=True)
            except Exception as error:
                error.add_note(
                    f"read_files could not list {folder!r}. Give access to it, or use a pattern "
                    "that does not reach it."
                )
                raise
            entries = self._folders[folder] = {}
            for details in listed:
                name = posixpath.basename(path := details["name"].rstrip("/"))
                # A file lists itself, and a web page links to itself in other orders.
                if path != folder and not (self._is_web and name[:1] in "?#"):
                    entries[details["name"]] = name, details
        return self._folders[folder]

    def _remember(self, root: str, tree: dict[str, Details]) -> str:
        """Take all folders from one listing. Return ``root`` as it is called among them."""
        self._folders[root := _plain(root)] = {}
        for path, details in tree.items():
            if details["type"] != "file" or path.endswith("/"):
                continue
            folder, _, name = _plain(path).rpartition("/")
            self._folders.setdefault(folder, {})[path] = name, details
            while folder:
                parent, _, name = folder.rpartition("/")
                entry = name, {"name": folder, "type": "directory"}
                self._folders.setdefault(parent, {})[f"{folder}/"] = entry
                folder = parent
        return root


def _plain(path: str) -> str:
    """Drop the ``./`` that begins every name in many archives."""
    return "/".join(part for part in path.split("/") if part not in ("", "."))
