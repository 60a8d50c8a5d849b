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
from dask_torch_data._read.rows import Rows
from dask_torch_data._threads import DaemonExecutor

_OWN_THREADS = 2  # for the work that runs none of the user's code
# A thread makes several small batches at a time, since handing over each would take longer than
# making it. They should stay in the processor's cache, and not keep the first of them waiting.
_JOB_BYTES, _JOB_BATCHES, _JOB_SECONDS = 1 << 23, 512, 0.01
_NOTICEABLE = 1e-4  # seconds of waiting


class _Done(NamedTuple):
    made: list[Made]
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
        self.ahead = ReadAhead(view, steps, limits)
        self._depth = (threads or _OWN_THREADS) + 2
        self._executor = DaemonExecutor(threads or _OWN_THREADS, "loader", runs_torch=True)
        self._jobs: deque[Future[_Done]] = deque()
        self._made: deque[Made] = deque()
        self._batches = 1  # in the next job
        self._most_rows = 0.0
        # The rows of `map_rows` may come slowly, and those of other datasets have no known size.
        if not view.has_functions and len(view.members) == len(view.readers):
            nbytes = min(_JOB_BYTES, limits.read_ahead / 16)
            self._most_rows = min(nbytes / view.row_bytes, limits.lookahead / 8)

    def next(self) -> Made | None:
        while not self._made:
            while len(self._jobs) < self._depth and (claims := self._claims()):
                modes = callers_modes() if self._runs_users_code else contextlib.nullcontext
                self._jobs.append(self._executor.submit(self._job, claims, modes))
            if not self._jobs:
                return None
            began = time.monotonic()
            done = wait_for(self._jobs[0])
            self._made += done.made
            self._jobs.popleft()  # only now, so that an interrupted wait loses nothing
            if (waited := time.monotonic() - began) > _NOTICEABLE:
                for_rows = min(max(done.rows_came - began, 0), waited)
                by_code = self._runs_users_code and not self._maker.is_all_ours
                self._maker.count(
                    wait_seconds=for_rows, held_up_seconds=(waited - for_rows) * by_code
                )
            count = sum(len(claim.steps) for claim, _ in done.made)
            size = sum(len(claim.steps.indices) for claim, _ in done.made) / count
            in_time = _JOB_SECONDS * count / max(done.seconds, 1e-9)
            self._batches = max(
                int(min(4 * count, self._most_rows / size, in_time, _JOB_BATCHES)), 1
            )
        return self._made.popleft()

    def close(self) -> None:
        self._executor.shutdown(wait=False)
        while self._jobs:
            self._jobs.pop().cancel()
        self.ahead.close()

    def _claims(self) -> list[Claim]:
        """Take the batches of the next job, which all come from one fetch."""
        claims, left = list[Claim](), self._batches
        while left and (claim := self.ahead.take(left)):
            claims.append(claim)
            left = 0 if self.ahead.is_between_fetches else left - len(claim.steps)
        return claims

    def _job(self, claims: list[Claim], modes: Callable[[], Any]) -> _Done:
        view, stopping = self._maker.view, self._executor.stopping
        rows = guarded(lambda own: [claim.rows(view, stopping) for claim in own], claims)
        came = time.monotonic()
        try:
            if type(rows) is not Failure:
                with modes():
                    made = list(zip(claims, map(self._batches_of, claims, rows), strict=True))
                return _Done(made, came, time.monotonic() - came)
        except BaseException as error:  # such as SystemExit from the user's code
            rows = Failure(error)
        return _Done([(claim, [rows] * len(claim.steps)) for claim in claims], came, 0)

    def _batches_of(self, claim: Claim, rows: Rows | None) -> Iterable[Any]:
        # Batches whose rows did not come fetch their own, and only when it is their turn.
        maker, is_ready = self._maker, rows is not None or claim.fetch is None
        at_once = is_ready and (self._runs_users_code or maker.collates_alone)
        batches = maker.finished(maker.collated(claim, rows, at_once=at_once))
        return (
            list(batches) if at_once and self._runs_users_code and maker.after_collate else batches
        )
