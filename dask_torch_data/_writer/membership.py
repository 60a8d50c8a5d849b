"""One rank's part in a write, as the scheduler sees it. See also `_shipped.server.writes`."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import uuid
from typing import Any, NamedTuple

import psutil

from dask_torch_data import _config
from dask_torch_data._cluster.session import CutOff, SchedulerLost, SchedulerSession
from dask_torch_data._compat.torch_job import has_store, job_store
from dask_torch_data._deadline import Deadline
from dask_torch_data._errors import DataUnavailableError, NameExistsError
from dask_torch_data._order.ranks import rank_and_size
from dask_torch_data._shipped.chunks.sockets import TICK
from dask_torch_data._shipped.server.writes import UNAVAILABLE, Failure
from dask_torch_data._threads import DaemonExecutor

_ERRORS: dict[str, type[Exception]] = {
    error.__name__: error for error in (ValueError, NameExistsError, DataUnavailableError)
}
_FORGOTTEN = (
    UNAVAILABLE,
    "The write ended without this rank, which had been silent for longer than torch-data.timeout. "
    "If it was only busy, raise that.",
)


class Routes(NamedTuple):
    """For each chunk, the workers that have all of its rows so far, and those that soon will."""

    version: int
    holders: list[list[str]]
    receivers: list[list[str]]

    def workers(self, chunk: int) -> list[str]:
        return [*self.holders[chunk], *self.receivers[chunk]]


class Membership:
    """Joins a write, and keeps telling the scheduler that this rank is alive.

    Attributes
    ----------
    write : str
        The id of the write, and the name of its chunks.
    routes : Routes
        The latest that the scheduler has told.
    """

    def __init__(
        self, session: SchedulerSession, name: str | None, ranks: int, **layout: Any
    ) -> None:
        self._session, self._id = session, uuid.uuid4().hex
        self._failure: Failure | None = None
        self._left = threading.Event()
        self.timeout = _config.seconds("timeout")
        rank, size = rank_and_size()
        self._who = f"rank {rank}" if size > 1 else "another process"
        joined = self._join(
            meeting=self._id if ranks == 1 else f"{_job_id(name, self.timeout)}/{name or ''}",
            rank=rank if size > 1 else None,
            ranks=ranks,
            **layout,
        )
        self.write = joined["write"]
        self.routes = Routes(*map(joined.__getitem__, Routes._fields))
        threading.Thread(target=self._stay_in_touch, name="torch-data-writer", daemon=True).start()

    def ask(self, method: str, **arguments: Any) -> dict[str, Any]:
        """Call a method that returns the write's status, and raise if the write has failed."""
        status = self._call(method, member=self._id, **arguments)
        self._failure = self._failure or (status["failure"] if status else _FORGOTTEN)
        self.check()
        if status["version"] != self.routes.version:
            routes = status if method == "routes" else self.ask("routes")
            self.routes = Routes(*map(routes.__getitem__, Routes._fields))
        return status

    def check(self) -> None:
        if self._failure:
            raise _ERRORS[self._failure[0]](self._failure[1])

    def submit(self, recipe: Any, pool: str | None) -> None:
        arguments = {"write": self.write, "recipe": recipe, "pool": pool}
        self._session.call_while_alive("write", step="submit", arguments=arguments)

    def end(self) -> None:
        """As the leader, tell the other ranks that the result is whole."""
        self._call("end", member=self._id, failure=None)

    def leave(self, error: BaseException | None, *, is_everyones: bool) -> None:
        """Leave, and pass an ``error`` on to the other ranks, as it is if it ``is_everyones``."""
        self._left.set()
        failure = None
        if error and is_everyones and type(error) in _ERRORS.values():
            failure = type(error).__name__, str(error)
        elif error:
            cause = f"{self._who} raised {type(error).__name__}: {error!s:.1000}"
            failure = UNAVAILABLE, f"The result was discarded, because {cause}"
        self._failure = self._failure or failure  # which stops the rows that are on their way
        within = min(self.timeout, _config.seconds("connect-timeout"))
        with contextlib.suppress(SchedulerLost):  # it then ends the write when it misses this rank
            if failure:
                self._call("end", within, member=self._id, failure=failure)
            self._call("leave", within, member=self._id)

    def _call(self, method: str, within: float | None = None, **arguments: Any) -> Any:
        arguments["write"] = self.write
        deadline = Deadline(within or self.timeout)
        while True:
            try:
                return self._session.call(
                    "write", within=deadline.seconds, step=method, arguments=arguments
                )
            except CutOff:  # but the scheduler may be alive, and asking again does no harm
                if self._session.broken or not deadline.pause():
                    raise

    def _join(self, **arguments: Any) -> dict[str, Any]:
        deadline = Deadline(self.timeout)
        arguments.update(member=self._id, session=self._session.id, timeout=self.timeout)
        while deadline.pause(longest=TICK / 2):
            arguments["age"] = process_age()
            if joined := self._session.call("write", step="join", arguments=arguments):
                return joined
        raise DataUnavailableError(
            f"A result is kept on Dask workers, but the cluster at {self._session.address} has had "
            f"none that is running, rather than paused, for {self.timeout:g} s. Start some, or "
            "raise torch-data.timeout."
        )

    def _stay_in_touch(self) -> None:
        while not self._left.wait(min(TICK, self.timeout / 4)) and not self._failure:
            try:
                status = self._call("status", member=self._id)
            except SchedulerLost as error:
                status = {"failure": (UNAVAILABLE, str(error))}
            if not self._left.is_set():
                self._failure = self._failure or (status["failure"] if status else _FORGOTTEN)


def process_age() -> float:
    """Return the seconds since this process started."""
    started = psutil.Process().create_time()
    if not hasattr(time, "CLOCK_BOOTTIME"):
        return time.time() - started
    # On Linux, that counts from a time of boot which is rounded down to a whole second.
    return time.clock_gettime(time.CLOCK_BOOTTIME) - (started - psutil.boot_time())


def _job_id(name: str | None, timeout: float) -> str:
    """Return a string that the ranks of this job share, and that tells it from other jobs."""
    if not has_store():
        if name is None:
            raise ValueError(
                "Ranks that have no process group find one another by the result's name, but it "
                "has none. Pass a name, or ranks=1 if this rank writes alone."
            )
        return f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
    key = f"dask-torch-data/job/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"

    def first_proposal() -> str:
        return job_store().compare_set(key, "", uuid.uuid4().hex).decode()

    try:  # on a thread, since the process that hosts the store may be frozen
        return DaemonExecutor(1, "job-id").submit(first_proposal).result(timeout)
    except (RuntimeError, TimeoutError) as error:
        raise DataUnavailableError(
            "Ranks find one another through the job's store, but it does not answer, so rank 0 or "
            "torchrun has probably failed. See its log."
        ) from error
