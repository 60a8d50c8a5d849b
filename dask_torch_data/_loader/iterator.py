"""One iteration of the loader: steps, read-ahead, batches, and then the device."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import os
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, NoReturn, Self

import torch

from dask_torch_data._errors import DaskTorchDataError
from dask_torch_data._loader.maker import BatchMaker, Failure, Made, Mended, Sizes, Threads, guarded
from dask_torch_data._loader.workers import WorkerPool
from dask_torch_data._order.position import Iteration
from dask_torch_data._order.steps import Batching, Steps
from dask_torch_data._process import IDLE_SECONDS, DaemonExecutor, call_when_idle, cancel_call
from dask_torch_data._read import view
from dask_torch_data._read.device import Transfer, callers_modes
from dask_torch_data._read.index_buffer import Limits
from dask_torch_data._read.read_ahead import Claim, ReadAhead, limits_of
from dask_torch_data._read.reader import wait_for
from dask_torch_data._read.view import is_plain
from dask_torch_data._samplers.base import ResumableSampler

_SPARE_SECONDS = 0.25  # for which the rows that have come must last, or nothing would be gained

logger = logging.getLogger(__name__)

_LEFT_OUT = object()  # in place of a batch whose rows have all failed

Item = tuple[Any, int, Sizes]  # a batch, its number of rows, and whose they are


class HeadStart:
    """Passes fetches from one iteration to the next, which uses those that are what it needs.

    Only an epoch that came right after another gives one, since it is wasted after the last.
    """

    def __init__(self) -> None:
        self._coming: ReadAhead | None = None
        self._ended = -math.inf

    def __reduce__(self) -> tuple[Any, ...]:
        return HeadStart, ()

    def begin(self, ahead: ReadAhead) -> bool:
        """Give ``ahead`` what has been fetched. Tell whether it should give a head start too."""
        coming, self._coming = self._coming, None
        if coming:
            cancel_call(coming.close)
            ahead.take_over(coming)
        view = ahead.view
        is_remote = view.on_demand or any(one.rows.scheduler_address for one in view.readers)
        is_repeated = time.monotonic() - self._ended < IDLE_SECONDS
        return is_remote and is_repeated and not view.has_functions

    def consider(self, ahead: ReadAhead, following: Callable[[], Iterator[Steps]]) -> None:
        """Start on the ``following`` steps, if all rows of this epoch have come a while ago."""
        if not self._coming and ahead.idle_seconds() > _SPARE_SECONDS:
            self._coming = ahead.successor(following())

    def end(self, iteration: Iteration) -> None:
        """This waits for no lock, so a finalizer may call it."""
        if iteration.batches > 1:  # so it was no peek
            self._ended = time.monotonic()
        if self._coming:
            call_when_idle(self._coming.close, IDLE_SECONDS)


class Plan(NamedTuple):
    """All that one iteration needs of its loader."""

    loader_id: int
    sampler: ResumableSampler
    batching: Batching
    seed: int
    maker: BatchMaker
    transfer: Transfer
    threads: int
    pool: WorkerPool | None
    head_start: HeadStart
    errors: list[DaskTorchDataError]
    may_skip: bool  # a step, since no other rank counts on it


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
        run, batch = self._run or self._begin(), _LEFT_OUT
        iteration = run.iteration
        while batch is _LEFT_OUT:
            if (item := run.next_on_the_device() if run.has_a_device else run.next()) is None:
                self._end(run)
            batch, size, sizes = item
            iteration.batches += 1
            self._rows += size
            if iteration.batches == 2 or run.position.current is not iteration:
                run.position.go_on_with(iteration)
            if type(batch) is Mended:
                batch = run.tolerated(batch)
        if type(batch) is Failure:
            try:
                view.describe(batch.error, run.maker.view)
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
    """Takes one iteration's batches from where they are made, pins them, and moves them."""

    iteration: Iteration

    def __init__(self, plan: Plan) -> None:
        self.position, self.counts_rows = plan.sampler.position, bool(plan.batching.size)
        self.has_a_device = plan.transfer.device is not None
        self.maker, self._transfer = plan.maker, plan.transfer
        self._errors, self._may_skip = plan.errors, plan.may_skip
        self.maker.holds_up = not plan.threads
        # Otherwise the user's code runs on this thread, and no sooner than its batch is asked for.
        self._is_ahead = bool(plan.pool or plan.threads or plan.maker.is_all_ours)
        self._ready: Iterator[Item] = iter(())
        self._claim: Claim | None = None  # that of the ready batches
        self._used = 0  # of them
        self._pinning: deque[tuple[Claim, Future[list[Any]]]] = deque()
        self._pinner = DaemonExecutor(1, "loader", runs_torch=True)
        self._sent: deque[Item] = deque()
        self._think_ahead: Callable[[], None] | None = None
        with contextlib.ExitStack() as self._closing:
            self._source: Threads | WorkerPool
            if plan.pool:
                self._source = self._closing.enter_context(contextlib.closing(plan.pool))
                plan.pool.start(functools.partial(self._begin, plan))
            else:
                threads = Threads(plan.maker, plan.threads, *self._begin(plan))
                self._source = self._closing.enter_context(contextlib.closing(threads))
                self._closing.callback((head := plan.head_start).end, self.iteration)
                if head.begin(threads.ahead):
                    self._think_ahead = functools.partial(
                        head.consider, threads.ahead, self._following
                    )
            self._closing.callback(self._pinner.shutdown, wait=False)
            self._closing = self._closing.pop_all()

    def close(self) -> None:
        self._closing.close()

    def next(self) -> Item | None:
        try:
            item = next(self._ready, None)
            if item is None and (made := self._next_made()):
                self._hand_out(*made)
                if self._think_ahead:
                    self._think_ahead()
                item = next(self._ready)
        except BaseException:  # Ctrl-C in the user's code, after which that batch is made again
            if self._claim and self._used < len(self._claim.steps):
                rest = self._claim[self._used :]
                self._hand_out(
                    rest, self._pinned(self.maker.finished(self.maker.collated(rest, None)))
                )
            raise
        self._used += 1
        return item

    def next_on_the_device(self) -> Item | None:
        """Start the following batch's copy too, unless that would run the user's code early."""
        transfer, sent = self._transfer, self._sent
        while len(sent) <= (transfer.is_asynchronous and self._is_ahead) and (item := self.next()):
            sent.append((guarded(transfer.send, item[0]), item[1], item[2]))
        if not sent:
            return None
        batch, size, sizes = sent.popleft()
        return guarded(transfer.receive, batch), size, sizes

    def tolerated(self, mended: Mended) -> Any:
        """List the rows that failed, and return their batch, or a failure if that is too much."""
        for error in mended.errors:
            if len(self._errors) == (most := self.maker.max_errors):
                error.add_note(
                    f"max_errors={most} rows have failed in this epoch already: see loader.errors. "
                    "Mend the data or the function, or raise max_errors."
                )
                return Failure(error)
            cause = traceback.format_exception_only(type(error), error)[0].strip()
            where = view.describe(error, self.maker.view)
            listed = DaskTorchDataError(f"Going on without {where}: {cause}")
            logger.warning("%s", listed)
            listed.row, listed.__cause__ = error.row, error
            self._errors.append(listed)
        if mended.is_empty and not self._may_skip:
            error.add_note(
                "No row is left of its batch, and a rank that skips a step makes the others wait. "
                "Leave it out with subset, or pass pad=False if the ranks do not communicate "
                "inside the loop."
            )
            return Failure(error)
        return _LEFT_OUT if mended.is_empty else mended.batch

    def _begin(self, plan: Plan) -> tuple[Iterator[Steps], Limits]:
        view = plan.maker.view
        self.iteration = iteration = plan.sampler.begin(plan.loader_id)
        self._closing.callback(self.position.close, iteration, may_be_a_peek=True)
        view.begin_epoch()
        limits = limits_of(view, iteration.ranks, iteration.pool_bytes, iteration.loaded_per_row)
        keeps_items = plan.batching.keeps_items or not is_plain(view.dataset)
        batching = plan.batching._replace(
            keeps_items=keeps_items, has_spares=plan.maker.max_errors > 0
        )
        arguments = batching, len(view.dataset), plan.seed
        self._following = functools.partial(iteration.following, *arguments)
        return iteration.steps(*arguments), limits

    def _next_made(self) -> Made | None:
        if not (self._transfer.pins and self._is_ahead):
            made = self._source.next()
            return made and (made[0], self._pinned(made[1]))
        while len(self._pinning) < 2 and (made := self._source.next()):
            job = self._pinner.submit(self._pin_ahead, made[1], callers_modes())
            self._pinning.append((made[0], job))
        if not self._pinning:
            return None
        batches = wait_for(self._pinning[0][1])
        return self._pinning.popleft()[0], batches

    def _pin_ahead(self, batches: Iterable[Any], modes: Callable[[], Any]) -> list[Any]:
        torch.set_num_threads(1)  # as torch's own pinning thread does, or it would take every core
        with modes():
            return list(self._pinned(batches))

    def _pinned(self, batches: Iterable[Any]) -> Iterable[Any]:
        pin = functools.partial(guarded, self._transfer.pin)
        return map(pin, batches) if self._transfer.pins else batches

    def _hand_out(self, claim: Claim, batches: Iterable[Any]) -> None:
        self._ready = zip(batches, claim.steps.sizes, self.maker.sizes(claim), strict=False)
        self._claim, self._used = claim, 0
