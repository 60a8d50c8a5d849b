"""Finds the files that a pattern means, by the rules of ``glob.glob``, on any file system.

fsspec's own ``glob`` enters no linked folder, matches hidden names, and leaves out a folder that
cannot be listed.
"""

from __future__ import annotations

import fnmatch
import os
import posixpath
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from fsspec.archive import AbstractArchiveFileSystem
from fsspec.core import split_protocol
from fsspec.implementations.local import LocalFileSystem

from dask_torch_data._compat import archives
from dask_torch_data._shipped.chunks.trouble import Patience

Details = dict[str, Any]
Folder = dict[str, tuple[str, Details]]  # each entry's name and details, by its path

_OBJECT_STORES = {"s3", "gs", "abfs"}  # one request lists many folders, and there are no links
_MOST_LINKS = 16  # in one path, beyond which a server's links are taken to form a cycle


def matching_files(filesystem: Any, path: str, pattern: str, ask: Patience) -> dict[str, Details]:
    """Return each file's details by its path. ``path`` is what fsspec made of ``pattern``."""
    return dict(_Search(filesystem, ask).files(path, pattern))


class _Search:
    def __init__(self, filesystem: Any, ask: Patience) -> None:
        protocols = filesystem.protocol
        protocols = {protocols} if isinstance(protocols, str) else set(protocols)
        self._filesystem, self._ask = filesystem, ask
        self._is_local = isinstance(filesystem, LocalFileSystem)
        self._is_web = "http" in protocols
        self._is_object_store = bool(protocols & _OBJECT_STORES)
        self._folders: dict[str, Folder] = {}
        self._links: set[PurePosixPath] = set()

    def files(self, path: str, pattern: str) -> Iterator[tuple[str, Details]]:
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
                root = self._remember(root, self._ask(archives.members, self._filesystem))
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
