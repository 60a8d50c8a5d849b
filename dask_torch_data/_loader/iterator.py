"""One iteration of the loader: steps, read-ahead, batches, and then the device."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import math
import os
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, NoReturn, Self

import torch

from dask_torch_data._errors import DaskTorchDataError
from dask_torch_data._loader.maker import BatchMaker, Failure, Made, Mended, Sizes, Threads, guarded
from dask_torch_data._loader.workers import WorkerPool
from dask_torch_data._order.position import Iteration
from dask_torch_data._order.steps import Batching, Steps
from dask_torch_data._process import IDLE_SECONDS, DaemonExecutor, call_when_idle, cancel_call
from dask_torch_data._read.blame import describe_row
from dask_torch_data._read.device import Modes, Transfer, callers_modes
from dask_torch_data._read.index_buffer import Limits
from dask_torch_data._read.read_ahead import Claim, ReadAhead, limits_of
from dask_torch_data._read.reader import wait_for
from dask_torch_data._read.view import is_plain
from dask_torch_data._samplers.base import ResumableSampler

_SPARE_SECONDS = 0.25  # for which the rows that have come must last, or nothing would be gained

logger = logging.getLogger(__name__)

_LEFT_OUT = object()  # in place of a batch whose rows have all failed

Item = tuple[object, int, Sizes]  # a batch, its number of rows, and whose they are


class HeadStart:
    """Passes fetches from one iteration to the next, which uses those that are what it needs.

    Only an epoch that came right after another gives one, since it is wasted after the last.
    A trainer that is too quick to leave time for that still passes on the size of its fetches.
    """

    def __init__(self) -> None:
        self._coming: ReadAhead | None = None
        self._ended, self._quick_rows = -math.inf, 0.0

    def __reduce__(self) -> tuple[object, ...]:
        return HeadStart, ()

    def begin(self, ahead: ReadAhead) -> bool:
        """Give ``ahead`` what has been fetched. Tell whether it should give a head start too."""
        coming, self._coming, view = self._coming, None, ahead.view
        is_remote = view.on_demand or any(one.rows.scheduler_address for one in view.readers)
        is_repeated = time.monotonic() - self._ended < IDLE_SECONDS
        goes_on = is_remote and is_repeated and not view.has_functions
        if coming:
            cancel_call(coming.close)
            ahead.take_over(coming)
        elif goes_on and not view.on_demand:  # whose first chunks must be loaded first
            ahead.start_with(self._quick_rows)
        return goes_on

    def consider(self, ahead: ReadAhead, following: Callable[[], Iterator[Steps]]) -> None:
        """Start on the ``following`` steps, if all rows of this epoch have come a while ago."""
        if not self._coming and ahead.idle_seconds() > _SPARE_SECONDS:
            self._coming = ahead.successor(following())

    def end(self, iteration: Iteration, ahead: ReadAhead) -> None:
        """This waits for no lock, so a finalizer may call it."""
        if iteration.batches > 1:  # so it was no peek
            self._ended, self._quick_rows = time.monotonic(), ahead.quick_rows
        if self._coming:
            call_when_idle(self._coming.close, IDLE_SECONDS)


class LoaderIterator:
    """Hands out batches in order, and counts them. Dropping it stops the work in the background.

    It starts at the first ``next``, since frameworks set the epoch after they have called ``iter``.
    After an error at one batch it goes on with the next, as torch's does.
    """

    def __init__(self, start: Callable[[], Run], length: Callable[[], int]) -> None:
        self._start: Callable[[], Run] | None = start
        self._length, self._pid = length, os.getpid()
        self._run: Run | None = None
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
                describe_row(batch.error, run.maker.view)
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

    def _begin(self) -> Run:
        start, self._start = self._start, None
        if start is None:
            raise StopIteration
        self._run = start()
        return self._run

    def _end(self, run: Run) -> NoReturn:
        self._run = None
        try:
            run.position.go_on_with(run.iteration)
            run.iteration.end()
        finally:
            run.close()
        raise StopIteration


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Run:
    """Takes one iteration's batches from where they are made, pins them, and moves them."""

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
    may_skip: bool  # a step, since no trainer or other rank counts on it
    iteration: Iteration = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.position, self.counts_rows = self.sampler.position, bool(self.batching.size)
        self.has_a_device = self.transfer.device is not None
        self.maker.holds_up = not self.threads
        # Otherwise the user's code runs on this thread, and no sooner than its batch is asked for.
        self._is_ahead = bool(self.pool or self.threads or self.maker.is_all_ours)
        self._ready: Iterator[Item] = iter(())
        self._claim: Claim | None = None  # that of the ready batches
        self._used = 0  # of them
        self._pinning: deque[tuple[Claim, Future[list[object]]]] = deque()
        self._pinner = DaemonExecutor(1, "loader", runs_torch=True)
        self._sent: deque[Item] = deque()
        self._think_ahead: Callable[[], None] | None = None
        with contextlib.ExitStack() as self._closing:
            self._source: Threads | WorkerPool
            if self.pool:
                self._source = self._closing.enter_context(contextlib.closing(self.pool))
                self.pool.start(self._begin)
            else:
                threads = Threads(self.maker, self.threads, *self._begin())
                self._source = self._closing.enter_context(contextlib.closing(threads))
                self._closing.callback(self.head_start.end, self.iteration, threads.ahead)
                if self.head_start.begin(threads.ahead):
                    self._think_ahead = functools.partial(
                        self.head_start.consider, threads.ahead, self._following
                    )
            self._closing.callback(self._pinner.shutdown, wait=False)
            self._closing = self._closing.pop_all()

    def close(self) -> None:
        self._ready = iter(())  # which may hold an error, whose frames refer to this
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
                batches = self.maker.finished(self.maker.collated(rest, None))
                self._hand_out(rest, self._pinned(batches))
            raise
        self._used += 1
        try:
            return item
        finally:
            del item  # or a `Failure` and this frame would keep each other alive

    def next_on_the_device(self) -> Item | None:
        """Start the following batch's copy too, unless that would run the user's code early."""
        transfer, sent = self.transfer, self._sent
        while len(sent) <= (transfer.is_asynchronous and self._is_ahead) and (item := self.next()):
            sent.append((guarded(transfer.send, item[0]), item[1], item[2]))
        if not sent:
            return None
        batch, size, sizes = sent.popleft()
        return guarded(transfer.receive, batch), size, sizes

    def tolerated(self, mended: Mended) -> object:
        """List the rows that failed, and return their batch, or a failure if that is too much."""
        for error in mended.errors:
            if len(self.errors) == (most := self.maker.options.max_errors):
                error.add_note(
                    f"max_errors={most} rows have failed in this epoch already: see loader.errors. "
                    "Mend the data or the function, or raise max_errors."
                )
                return Failure(error)
            cause = traceback.format_exception_only(type(error), error)[0].strip()
            where = describe_row(error, self.maker.view)
            listed = DaskTorchDataError(f"Going on without {where}: {cause}")
            logger.warning("%s", listed)
            listed.row, listed.__cause__ = vars(error)["row"], error
            self.errors.append(listed)
        if mended.is_empty and not self.may_skip:
            error.add_note(
                "No row is left of its batch, and a rank that skips a step makes the others wait, "
                "as Lightning does for an epoch's last step. Leave it out with subset, or in a "
                "loop of your own pass pad=False if the ranks do not communicate inside it."
            )
            return Failure(error)
        return _LEFT_OUT if mended.is_empty else mended.batch

    def _begin(self) -> tuple[Iterator[Steps], Limits]:
        view = self.maker.view
        self.iteration = iteration = self.sampler.begin(self.loader_id)
        self._closing.callback(self.position.close, iteration, may_be_a_peek=True)
        view.begin_epoch()
        limits = limits_of(view, iteration.ranks, iteration.pool_bytes, iteration.loaded_per_row)
        keeps_items = self.batching.keeps_items or not is_plain(view.dataset)
        batching = self.batching._replace(
            keeps_items=keeps_items, has_spares=self.maker.options.max_errors > 0
        )
        arguments = batching, len(view.dataset), self.seed
        self._following = functools.partial(iteration.following, *arguments)
        return iteration.steps(*arguments), limits

    def _next_made(self) -> Made | None:
        if not (self.transfer.pins and self._is_ahead):
            made = self._source.next()
            return made and Made(made.claim, self._pinned(made.batches))
        while len(self._pinning) < 2 and (made := self._source.next()):
            job = self._pinner.submit(self._pin_ahead, made.batches, callers_modes())
            self._pinning.append((made.claim, job))
        if not self._pinning:
            return None
        batches = wait_for(self._pinning[0][1])
        return Made(self._pinning.popleft()[0], batches)

    def _pin_ahead(self, batches: Iterable[object], modes: Modes) -> list[object]:
        torch.set_num_threads(1)  # as torch's own pinning thread does, or it would take every core
        with modes():
            return list(self._pinned(batches))

    def _pinned(self, batches: Iterable[object]) -> Iterable[object]:
        pin = functools.partial(guarded, self.transfer.pin)
        return map(pin, batches) if self.transfer.pins else batches

    def _hand_out(self, claim: Claim, batches: Iterable[object]) -> None:
        self._ready = zip(batches, claim.steps.sizes, self.maker.sizes(claim), strict=False)
        self._claim, self._used = claim, 0
