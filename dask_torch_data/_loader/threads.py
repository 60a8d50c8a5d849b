"""Makes a loader's batches in its own process, and ahead as far as that is allowed."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

from dask_torch_data._loader.maker import BatchMaker, Failure, Made, guarded
from dask_torch_data._order.steps import Steps
from dask_torch_data._read.device import callers_modes
from dask_torch_data._read.index_buffer import Limits
from dask_torch_data._read.read_ahead import Claim, ReadAhead
from dask_torch_data._read.reader import wait_for
from dask_torch_data._threads import DaemonExecutor

_OWN_THREADS = 2  # for the work that runs none of the user's code
# A thread makes several small batches at a time, since handing over each would take longer than
# making it. They should stay in the processor's cache, and not keep the first of them waiting.
_JOB_BYTES, _JOB_BATCHES, _JOB_SECONDS = 1 << 22, 512, 0.01
_NOTICEABLE = 1e-4  # seconds of waiting


class _Done(NamedTuple):
    batches: Iterable[Any]
    rows_came: float
    seconds: float


class Threads:
    """Background threads wait for the rows, put them in order, and collate them if they can.

    The user's code runs there only if ``threads`` were asked for. Otherwise it runs when the batch
    is taken from the iterator that a thread returns.
    """

    def __init__(
        self, maker: BatchMaker, threads: int, steps: Iterator[Steps], limits: Limits
    ) -> None:
        view = maker.view
        self._maker, self._runs_users_code = maker, bool(threads)
        self._ahead = ReadAhead(view, steps, limits)
        self._depth = (threads or _OWN_THREADS) + 2
        self._executor = DaemonExecutor(threads or _OWN_THREADS, "loader", runs_torch=True)
        self._jobs: deque[tuple[Claim, Future[_Done]]] = deque()
        self._batches = 1  # in the next job
        self._most_rows = 0.0
        # The rows of `map_rows` may come slowly, and those of other datasets have no known size.
        if not view.has_functions and len(view.members) == len(view.readers):
            nbytes = min(_JOB_BYTES, limits.read_ahead / 16)
            self._most_rows = min(nbytes / view.row_bytes, limits.lookahead / 16)

    def next(self) -> Made | None:
        while len(self._jobs) < self._depth and (claim := self._ahead.take(self._batches)):
            modes = callers_modes() if self._runs_users_code else contextlib.nullcontext
            self._jobs.append((claim, self._executor.submit(self._job, claim, modes)))
        if not self._jobs:
            return None
        began = time.monotonic()
        done = wait_for(self._jobs[0][1])
        claim, _ = self._jobs.popleft()  # only now, so that an interrupted wait loses nothing
        if (waited := time.monotonic() - began) > _NOTICEABLE:
            for_rows = min(max(done.rows_came - began, 0), waited)
            by_code = 0 if self._maker.is_all_ours else (waited - for_rows) * self._runs_users_code
            self._maker.count(wait_seconds=for_rows, held_up_seconds=by_code)
        count = len(claim.steps)
        in_time = _JOB_SECONDS * count / max(done.seconds, 1e-9)
        fitting = min(4 * count, self._most_rows / claim.steps.size, in_time, _JOB_BATCHES)
        self._batches = max(int(fitting), 1)
        return claim, done.batches

    def close(self) -> None:
        self._executor.shutdown(wait=False)
        while self._jobs:
            self._jobs.pop()[1].cancel()
        self._ahead.close()

    def _job(self, claim: Claim, modes: Callable[[], Any]) -> _Done:
        maker, count = self._maker, len(claim.steps)
        rows = guarded(lambda own: own.rows(maker.view, self._executor.stopping), claim)
        came = time.monotonic()
        if type(rows) is Failure:
            return _Done([rows] * count, came, 0)
        # Batches whose rows did not come fetch their own, and only when it is their turn.
        is_ready = rows is not None or claim.fetch is None
        try:
            with modes():
                at_once = is_ready and (self._runs_users_code or maker.collates_alone)
                batches = maker.finished(maker.collated(claim, rows, at_once=at_once))
                if at_once and self._runs_users_code and maker.after_collate:
                    batches = list(batches)
        except BaseException as error:  # such as SystemExit from the user's code
            batches = [Failure(error)] * count
        return _Done(batches, came, time.monotonic() - came)
