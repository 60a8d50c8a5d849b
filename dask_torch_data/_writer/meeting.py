"""Ranks that share nothing but a folder wait for one another there.

Each rank keeps rewriting one file with its status, which shows that it is alive. Rank 0 reads all
of them, and the others read only that of rank 0. A killed job leaves such files behind, so every
rank has a random id, and believes only a status that names it.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from dask_torch_data import _config
from dask_torch_data._cluster.connect import seceded
from dask_torch_data._deadline import Deadline
from dask_torch_data._errors import DataUnavailableError, redacted
from dask_torch_data._writer.folder import WORK, Folder

logger = logging.getLogger(__name__)

RUN = f"{WORK}/run"  # the folder of all that only the running job needs
_KEPT = "The rows that were written are kept, so run the job again to go on"


class Meeting:
    """One rank's part. All ranks must give the same ``terms``."""

    def __init__(self, folder: Folder, rank: int, ranks: int, terms: dict[str, Any]) -> None:
        self._folder, self._rank, self._ranks = folder, rank, ranks
        self._status: dict[str, Any] = {"id": uuid.uuid4().hex, "step": 0, "beat": 0}
        self._status |= {"terms": {**terms, "ranks": ranks}, "knows": {}, "failure": None}
        self._others = range(1, ranks) if rank == 0 else [0]
        self._heard: dict[int, tuple[float, dict[str, Any]]] = {}
        self._timeout, self._lock = _config.seconds("timeout"), threading.Lock()
        self._over = threading.Event()
        self._is_begun = False
        self._unanswered: Any = None

    def begin(self, while_waiting: Callable[[], Any]) -> None:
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

    def _wait_for(self, step: int, meanwhile: Callable[[], Any] = lambda: None) -> None:
        deadline = Deadline(self._timeout)
        with seceded():
            while True:
                steps = [self._heard.get(one, (0, {"step": -1}))[1]["step"] for one in self._others]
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

    def _hear(self, rank: int, status: Any, now: float) -> None:
        own, knows = self._status, self._status["knows"]
        names_this = status and status["knows"].get(str(self._rank)) == own["id"]
        if status and rank not in self._heard:
            # Answering a rank 0 that is dead would put files where a new one is clearing up.
            if names_this or (self._rank and self._unanswered not in (None, status)):
                knows[str(rank)] = status["id"]
            self._unanswered = status
        since, last = self._heard.get(rank, (now, None))
        if names_this and status["id"] == knows[str(rank)] and status != last:
            self._heard[rank] = now, status
            own["failure"] = own["failure"] or status["failure"]
            for subject, mine in own["terms"].items():
                if (theirs := status["terms"][subject]) != mine:
                    self._fail(
                        f"All ranks must write one result, but they differ in {subject}: rank "
                        f"{rank} has {theirs}, and rank {self._rank} has {mine}. Use the Writer "
                        "alike on all of them.",
                        is_misuse=True,
                    )
        elif now - since > self._timeout:
            self._fail(
                f"The write stopped, because rank {rank} has been silent for {self._timeout:g} s, "
                "and was killed or is frozen. If it was only busy, raise torch-data.timeout. "
                f"{_KEPT}."
            )

    def _status_of(self, rank: int) -> Any:
        with contextlib.suppress(OSError):  # as on NFS, for a file that has just been replaced
            return self._folder.read_json(self._file_of(rank))

    def _file_of(self, rank: int) -> str:
        return f"{RUN}/rank-{rank}.json"
