"""A folder, on this machine or behind a URL, whose files are each written at once."""

from __future__ import annotations

import contextlib
import json
import os
import posixpath
import shutil
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from dask_torch_data import _config
from dask_torch_data._errors import redacted
from dask_torch_data._shipped.chunks.trouble import Patience
from dask_torch_data._threads import DaemonExecutor

T = TypeVar("T")

WORK = "_unfinished"  # the folder, in a store, of all that is not part of its result
_REQUESTS = 16  # at once, to a remote store


class Folder:
    """Names are relative, and are never taken for patterns."""

    def __init__(self, store: str, options: Mapping[str, Any] | None) -> None:
        self.options = dict(options or {})
        self._fs, self._root = url_to_fs(store, **self.options)
        self._is_local = isinstance(self._fs, LocalFileSystem)
        self.at_once = 1 if self._is_local else _REQUESTS
        self.url = self._root if self._is_local else store.rstrip("/")
        self.ask = Patience(_config.seconds("timeout"))

    def __str__(self) -> str:
        return repr(redacted(self.url))

    def contains(self, path: str) -> bool:
        root = os.path.realpath(self._root) if self._is_local else self._root.rstrip("/")
        return f"{path}/".startswith(f"{root}/")

    def entries(self, name: str = "") -> dict[str, int]:
        """Return the size of each file and folder in a folder, by its name."""
        self._fs.invalidate_cache()
        try:
            found = self.ask(self._fs.ls, path := self._path(name), detail=True)
        except FileNotFoundError:
            return {}
        sizes = {one["name"].rstrip("/"): one["size"] for one in found}
        if sizes.pop(path, 0):
            raise NotADirectoryError(f"A store is a folder, but {self} is a file. Pass another.")
        return {posixpath.basename(one): size for one, size in sizes.items()}

    def size(self, name: str) -> int | None:
        """Return ``None`` if there is no such file."""
        try:
            return self.ask(self._fs.size, self._path(name))
        except FileNotFoundError:
            return None

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes:
        return self.ask(self._fs.cat_file, self._path(name), start=start, end=stop)

    def read_json(self, name: str) -> Any:
        """Return ``None`` if there is no such file."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return json.loads(self.read(name))

    def create(self, first: str) -> None:
        """Make the folder with a file in it, since one with only `WORK` is an empty table."""
        if self._is_local:
            os.makedirs(self._root, exist_ok=True)
            open(self._path(first), "ab").close()

    def write(self, name: str, *parts: Any) -> None:
        """Make or replace a file. Nobody sees a part of it."""
        path = self._path(name)
        if not self._is_local:
            return self.ask(self._fs.pipe_file, path, b"".join(parts))
        if not os.path.isdir(self._root):
            raise FileNotFoundError(
                f"A store must stay while it is written, but {self} is gone. Run the job again."
            )
        partial = self._path(f"{WORK}/partial-{uuid.uuid4().hex}")
        for one in (partial, path):
            os.makedirs(os.path.dirname(one), exist_ok=True)
        with open(partial, "wb") as file:
            file.writelines(parts)
        os.replace(partial, path)

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json.dumps(value).encode())

    def remove(self, name: str) -> None:
        """Delete a file or a folder, if it is there."""
        path = self._path(name)
        with contextlib.suppress(FileNotFoundError):
            if not self._is_local:
                self._fs.invalidate_cache()
                found = self.ask(self._fs.find, path)
                self.map(lambda one: self.ask(self._fs.rm_file, one), found)
            elif os.path.isdir(path) and not os.path.islink(path):
                shutil.rmtree(path)
            else:
                os.remove(path)

    def clear(self, name: str, *, but: Iterable[str]) -> None:
        for one in self.entries(name).keys() - but:
            self.remove(posixpath.join(name, one))

    def map(self, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        """Make a request for each item, several at once where they take a while."""
        if self._is_local:
            return list(map(function, items))
        return list(DaemonExecutor(self.at_once, "store").map(function, items))

    def _path(self, name: str) -> str:
        return posixpath.join(self._root, name).rstrip("/")
