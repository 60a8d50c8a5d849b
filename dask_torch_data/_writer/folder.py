"""A store's folder, whose files are each written at once, and the ranks that meet in it."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import posixpath
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypedDict, TypeVar

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from dask_torch_data import _config
from dask_torch_data._cluster.client import seceded
from dask_torch_data._errors import DataUnavailableError, redacted
from dask_torch_data._process import DaemonExecutor, Deadline
from dask_torch_data._shipped.chunks.trouble import Patience
from dask_torch_data._shipped.server.writes import disagreement

logger = logging.getLogger(__name__)

T = TypeVar("T")
Item = TypeVar("Item")

WORK = "_unfinished"  # the folder, in a store, of all that is not part of its result
RUN = f"{WORK}/run"  # the folder of all that only the running job needs
_REQUESTS = 16  # at once, to a remote store
_KEPT = "The rows that were written are kept, so run the job again to go on"


class Folder:
    """Names are relative, and are never taken for patterns."""

    def __init__(self, store: str, options: Mapping[str, object] | None) -> None:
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

    def write(self, name: str, *parts: bytes | memoryview) -> None:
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

    def write_json(self, name: str, value: object) -> None:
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

    def map(self, function: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
        """Make a request for each item, several at once where they take a while."""
        if self._is_local:
            return list(map(function, items))
        return list(DaemonExecutor(self.at_once, "store").map(function, items))

    def _path(self, name: str) -> str:
        return posixpath.join(self._root, name).rstrip("/")


class Status(TypedDict):
    """What a rank keeps in its file."""

    id: str
    step: int  # the last that it has come to
    beat: int  # which changes for as long as it is alive
    terms: dict[str, str]
    knows: dict[str, str]  # the ids of the ranks that it has met
    failure: tuple[str, bool] | None  # a message, and whether it is for a ValueError


class Meeting:
    """One rank's part in waiting for the others, which must all give the same ``terms``.

    Each rank keeps rewriting one file with its status, which shows that it is alive. Rank 0 reads
    all of them, and the others read only that of rank 0. A killed job leaves such files behind, so
    every rank has a random id, and believes only a status that names it.
    """

    def __init__(self, folder: Folder, rank: int, ranks: int, terms: dict[str, str]) -> None:
        self._folder, self._rank, self._ranks = folder, rank, ranks
        self._status = Status(
            id=uuid.uuid4().hex, step=0, beat=0, terms=terms, knows={}, failure=None
        )
        self._others = range(1, ranks) if rank == 0 else [0]
        self._heard: dict[int, tuple[float, Status]] = {}  # the last news of each, and when
        self._timeout, self._lock = _config.seconds("timeout"), threading.Lock()
        self._over = threading.Event()
        self._is_begun = False
        self._unanswered: Status | None = None

    def begin(self, while_waiting: Callable[[], object]) -> None:
        """Rank 0 calls this once the store is ready, and the others wait here for that."""
        self._is_begun = True
        self._exchange()
        if self._rank:
            self._wait_for(0, while_waiting)
        threading.Thread(target=self._stay_in_touch, name="torch-data-writer", daemon=True).start()

    def meet(self, action: Callable[[], None]) -> None:
        """Wait until all ranks have come here, and rank 0 has then run ``action``."""
        step = self._status["step"] + 1
        if self._rank == 0:
            self._wait_for(step)
            action()
        self._status["step"] = step
        self._exchange()
        if self._rank:
            self._wait_for(step)

    def end(self) -> None:
        """After this, only rank 0 touches the folder. The result is whole, so nothing can fail."""
        self._status["step"] += 1
        if self._rank:
            self._exchange(is_last=True)
        with contextlib.suppress(DataUnavailableError):
            self._wait_for(0 if self._rank else self._status["step"])
        with self._lock:
            self._over.set()

    def leave(self, error: BaseException) -> None:
        """Pass an error on to the other ranks."""
        cause = f"{type(error).__name__}: {redacted(error):.1000}"
        self._fail(f"The write stopped, because rank {self._rank} raised {cause}. {_KEPT}.")
        with contextlib.suppress(Exception):  # they then miss this rank
            if self._is_begun:
                self._exchange(is_last=True)

    def check(self) -> None:
        if failure := self._status["failure"]:
            raise (ValueError if failure[1] else DataUnavailableError)(failure[0])

    @contextlib.contextmanager
    def for_everyone(self) -> Iterator[None]:
        """Have the other ranks raise a ValueError of this block as it is."""
        try:
            yield
        except ValueError as error:
            self._fail(str(error), is_misuse=True)
            raise

    def _fail(self, message: str, *, is_misuse: bool = False) -> None:
        self._status["failure"] = self._status["failure"] or (message, is_misuse)

    def _wait_for(self, step: int, meanwhile: Callable[[], object] = lambda: None) -> None:
        deadline = Deadline(self._timeout)
        with seceded():
            while True:
                heard = map(self._heard.get, self._others)
                steps = [news[1]["step"] if news else -1 for news in heard]
                if min(steps, default=step) >= step:
                    return
                if min(steps) < 0 and deadline.expired:
                    self._fail(
                        f"Rank {self._others[steps.index(-1)]} did not enter the Writer's block "
                        f"within {self._timeout:g} s. Enter it on every rank, with a store that "
                        "they all see, or pass ranks=1 where one rank predicts alone. If it was "
                        "only slow, raise torch-data.timeout."
                    )
                if min(steps) >= 0 and deadline.expired:  # a slow rank is waited for
                    deadline.renew()
                deadline.pause(self.check, longest=0.5)
                meanwhile()
                self._exchange()

    def _stay_in_touch(self) -> None:
        began = time.monotonic()
        while self._others:  # often at first, since the other ranks wait for an answer
            if self._over.wait(min(0.02 + (time.monotonic() - began) / 8, 2, self._timeout / 8)):
                return
            try:
                self._exchange()
            except Exception as error:  # if it lasts, the others miss this rank
                logger.debug("A writer could not reach its store: %s", type(error).__name__)

    def _exchange(self, *, is_last: bool = False) -> None:
        with self._lock:
            if self._over.is_set() or not self._others:
                return
            if is_last:
                self._over.set()
            asked = time.monotonic()
            found = self._folder.map(self._status_of, self._others)
            for rank, status in zip(self._others, found, strict=True):
                self._hear(rank, status, asked)
            self._status["beat"] += 1
            if self._rank == 0 or self._status["knows"]:
                self._folder.write_json(self._file_of(self._rank), self._status)

    def _hear(self, rank: int, status: Status | None, now: float) -> None:
        own, knows = self._status, self._status["knows"]
        names_this = status and status["knows"].get(str(self._rank)) == own["id"]
        if status and rank not in self._heard:
            # Answering a rank 0 that is dead would put files where a new one is clearing up.
            if names_this or (self._rank and self._unanswered not in (None, status)):
                knows[str(rank)] = status["id"]
            self._unanswered = status
        since, last = self._heard.get(rank, (now, None))
        if status and names_this and status["id"] == knows[str(rank)] and status != last:
            self._heard[rank] = now, status
            own["failure"] = own["failure"] or status["failure"]
            for subject, mine in own["terms"].items():
                if (theirs := status["terms"][subject]) != mine:
                    who, this = f"rank {rank}", f"rank {self._rank}"
                    self._fail(disagreement(subject, who, theirs, this, mine), is_misuse=True)
        elif now - since > self._timeout:
            self._fail(
                f"The write stopped, because rank {rank} has been silent for {self._timeout:g} s, "
                "and was killed or is frozen. If it was only busy, raise torch-data.timeout. "
                f"{_KEPT}."
            )

    def _status_of(self, rank: int) -> Status | None:
        with contextlib.suppress(OSError):  # as on NFS, for a file that has just been replaced
            return self._folder.read_json(self._file_of(rank))
        return None

    def _file_of(self, rank: int) -> str:
        return f"{RUN}/rank-{rank}.json"
