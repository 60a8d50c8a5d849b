"""One iteration of the loader: steps, read-ahead, batches, and then the device."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, NoReturn, Self

import torch

from dask_torch_data._loader.maker import BatchMaker, Failure, Sizes, guarded
from dask_torch_data._loader.workers import WorkerPool
from dask_torch_data._order.position import Iteration
from dask_torch_data._order.steps import Batching, Steps
from dask_torch_data._read.device import Transfer, callers_modes
from dask_torch_data._read.index_buffer import Limits
from dask_torch_data._read.read_ahead import Claim, ReadAhead, limits_of
from dask_torch_data._read.reader import wait_for
from dask_torch_data._samplers.base import ResumableSampler
from dask_torch_data._threads import DaemonExecutor

_OWN_THREADS = 2  # for the work that runs none of the user's code
# A thread makes several small batches at a time, since handing over each would take longer than
# making it. They should stay in the processor's cache, and not keep the first of them waiting.
_JOB_BYTES, _JOB_BATCHES, _JOB_SECONDS = 1 << 22, 512, 0.01
_NOTICEABLE = 1e-4  # seconds of waiting

Item = tuple[Any, int, Sizes]  # a batch, its number of rows, and whose they are


class Plan(NamedTuple):
    """All that one iteration needs of its loader."""

    sampler: ResumableSampler
    batching: Batching
    seed: int
    maker: BatchMaker
    transfer: Transfer
    threads: int
    pool: WorkerPool | None


class _Made(NamedTuple):
    batches: Iterable[Any]
    rows_came: float
    seconds: float


class LoaderIterator:
    """Hands out batches in order, and counts them. Dropping it stops the work in the background.

    It starts at the first ``next``, since frameworks set the epoch after they have called ``iter``.
    After an error at one batch it goes on with the next, as torch's does.
    """

    def __init__(self, plan: Callable[[], Plan], length: Callable[[], int]) -> None:
        self._plan: Callable[[], Plan] | None = plan
        self._length, self._pid = length, os.getpid()
        self._run: _Run | None = None
        self._rows = 0  # with those of batches that failed

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return self._length()

    def __next__(self) -> Any:
        run = self._run or self._begin()
        if (item := run.next_on_the_device() if run.has_a_device else run.next()) is None:
            self._end(run)
        batch, size, sizes = item
        iteration = run.iteration
        iteration.batches += 1
        self._rows += size
        if iteration.batches == 2 or run.position.current is not iteration:
            run.position.go_on_with(iteration)
        if type(batch) is Failure:
            try:
                raise batch.error
            finally:
                del self, run, item, batch  # or the traceback would keep the threads going
        # A state that is saved right after an error still has the failed batch to come.
        iteration.rows = self._rows
        iteration.released = self._rows if run.counts_rows else iteration.batches
        for reader, rows in sizes:
            reader.counters.count_batch(rows)
        return batch

    def __del__(self) -> None:
        if self._run and self._pid == os.getpid():  # a forked child must leave its copy alone
            self._run.close()

    def _begin(self) -> _Run:
        plan, self._plan = self._plan, None
        if plan is None:
            raise StopIteration
        self._run = _Run(plan())
        return self._run

    def _end(self, run: _Run) -> NoReturn:
        self._run = None
        try:
            run.position.go_on_with(run.iteration)
            run.iteration.end()
        finally:
            run.close()
        raise StopIteration


class _Run:
    """Makes one iteration's batches, and does on other threads whatever may be done there."""

    iteration: Iteration

    def __init__(self, plan: Plan) -> None:
        self.position, self.counts_rows = plan.sampler.position, bool(plan.batching.size)
        self._maker, self._transfer, self._threads = plan.maker, plan.transfer, plan.threads
        maker, self._pool = plan.maker, plan.pool
        maker.holds_up = not plan.threads
        # Whether whole batches are made ahead. If not, the user's code has a part in them.
        self._is_ahead = bool(plan.pool or plan.threads) or (
            maker.is_ours and not maker.after_collate
        )
        self._count = plan.threads or _OWN_THREADS
        self._executor = DaemonExecutor(self._count, "loader", runs_torch=True)
        self._jobs: deque[tuple[Claim, Future[_Made]]] = deque()
        self._ready: Iterator[Item] = iter(())
        self._claim: Claim | None = None  # that of the ready batches
        self._used = 0  # of them
        self._sent: deque[Item] = deque()
        self._batches = 1  # in the next job
        self._ahead: ReadAhead | None = None
        self._closing = contextlib.ExitStack()
        self.has_a_device = plan.transfer.device is not None
        try:
            if self._pool:
                self._closing.callback(self._pool.release)
                self._pool.start(functools.partial(self._begin, plan))
            else:
                steps, limits = self._begin(plan)
                self._ahead = ReadAhead(maker.view, steps, limits)
                self._closing.callback(self._ahead.close)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._executor.shutdown(wait=False)
        while self._jobs:
            self._jobs.pop()[1].cancel()
        self._closing.close()

    def _begin(self, plan: Plan) -> tuple[Iterator[Steps], Limits]:
        view = plan.maker.view
        self.iteration = iteration = plan.sampler.begin(for_our_loader=True)
        self._closing.callback(self.position.close, iteration, may_be_a_peek=True)
        limits = limits_of(view, iteration.ranks, iteration.pool_bytes, iteration.loaded_per_row)
        nbytes = min(_JOB_BYTES, limits.read_ahead / 16)
        # The rows of `map_rows` may come slowly, and those of other datasets have no known size.
        is_known = not view.has_functions and len(view.members) == len(view.readers)
        self._most_rows = is_known * min(nbytes / view.row_bytes, limits.lookahead / 16)
        return iteration.steps(plan.batching, len(view.dataset), plan.seed), limits

    def next_on_the_device(self) -> Item | None:
        """Start the following batch's copy too, unless that would run the user's code early."""
        transfer, sent = self._transfer, self._sent
        while len(sent) <= (transfer.is_asynchronous and self._is_ahead) and (item := self.next()):
            sent.append((guarded(transfer.send, item[0]), item[1], item[2]))
        if not sent:
            return None
        batch, size, sizes = sent.popleft()
        return guarded(transfer.receive, batch), size, sizes

    def next(self) -> Item | None:
        try:
            item = next(self._ready, None)
            if item is None and self._wait():
                item = next(self._ready)
        except BaseException:  # Ctrl-C, after which that batch is made again
            if self._claim and self._used < len(self._claim.steps) and not self._pool:
                rest = self._claim[self._used :]
                self._hand_out(rest, self._finished(self._maker.collated(rest, None)))
            raise
        self._used += 1
        return item

    def _wait(self) -> bool:
        """Start more jobs, and wait for the first. Tell whether there was one."""
        if self._pool and not self._transfer.pins:
            received = self._pool.receive()
            return received is not None and self._hand_out(*received)
        while len(self._jobs) < (2 if self._pool else self._count + 2) and self._submit():
            pass
        if not self._jobs:
            return False
        began = time.monotonic()
        claim, job = self._jobs[0]
        try:
            made = wait_for(job)
        finally:
            if job.done():  # and only then, so that an interrupted wait loses nothing
                self._jobs.popleft()
                self._claim, self._used = claim, 0
        if (waited := time.monotonic() - began) > _NOTICEABLE and not self._pool:
            for_rows = min(max(made.rows_came - began, 0), waited)
            by_code = self._threads and not (self._maker.is_ours and not self._maker.after_collate)
            self._maker.count(
                wait_seconds=for_rows, held_up_seconds=(waited - for_rows) * bool(by_code)
            )
        count = len(claim.steps)
        fitting = min(
            self._most_rows / claim.steps.size, _JOB_SECONDS * count / max(made.seconds, 1e-9)
        )
        self._batches = max(int(min(4 * count, fitting, _JOB_BATCHES)), 1)
        return self._hand_out(claim, made.batches)

    def _submit(self) -> bool:
        batches = None
        if self._ahead:
            claim = self._ahead.take(self._batches)
        else:
            claim, batches = (self._pool and self._pool.receive()) or (None, None)
        if claim:
            modes = (
                callers_modes() if self._threads or self._transfer.pins else contextlib.nullcontext
            )
            self._jobs.append((claim, self._executor.submit(self._job, claim, batches, modes)))
        return claim is not None

    def _job(self, claim: Claim, batches: Iterable[Any] | None, modes: Callable[[], Any]) -> _Made:
        """Do all that need not wait for the training thread."""
        maker, came = self._maker, time.monotonic()
        if self._transfer.pins and self._is_ahead and not self._threads:
            torch.set_num_threads(1)  # for this thread, or pinning would take every core
        with modes():
            if batches is not None:
                return _Made(list(self._pinned(batches)), came, 0)
            rows = guarded(lambda own: own.rows(maker.view, self._executor.stopping), claim)
            came = time.monotonic()
            if type(rows) is Failure:
                return _Made([rows] * len(claim.steps), came, 0)
            # If rows did not come, their batches wait, so that an error is met only in its turn.
            is_now = rows is not None or not (claim.flat is not None and maker.view.readers)
            at_once = is_now and (bool(self._threads) or maker.is_ours)
            batches = self._finished(maker.collated(claim, rows, at_once=at_once))
            if at_once and self._is_ahead and (maker.after_collate or self._transfer.pins):
                batches = list(batches)
        return _Made(batches, came, time.monotonic() - came)

    def _finished(self, batches: Iterable[Any]) -> Iterable[Any]:
        return self._pinned(self._maker.finished(batches))

    def _pinned(self, batches: Iterable[Any]) -> Iterable[Any]:
        pin = functools.partial(guarded, self._transfer.pin)
        return map(pin, batches) if self._transfer.pins else batches

    def _hand_out(self, claim: Claim, batches: Iterable[Any]) -> bool:
        sizes = itertools.repeat(claim.steps.size)
        self._ready = zip(batches, sizes, self._maker.sizes(claim), strict=False)
        self._claim, self._used = claim, 0
        return True
