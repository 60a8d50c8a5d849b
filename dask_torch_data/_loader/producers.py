"""The two ways of making batches ahead: on threads, and in torch's loader workers."""

from __future__ import annotations

import functools
import pickle
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from torch.utils.data import DataLoader, Dataset

from dask_torch_data._compat import torch_loader
from dask_torch_data._loader.device import Transfer
from dask_torch_data._loader.maker import BatchMaker, Failure, Made
from dask_torch_data._loader.order import Draw, Progress
from dask_torch_data._pipeline import rng
from dask_torch_data._pipeline.packing import pack
from dask_torch_data._pipeline.reader import wait_for
from dask_torch_data._threads import DaemonExecutor

# A thread makes several small batches at a time, since handing over each would take longer than
# making it. They should stay in the processor's cache, and not keep the first of them waiting.
_JOB_BYTES, _JOB_BATCHES, _JOB_SECONDS = 1 << 22, 512, 0.01
_NOTICEABLE = 1e-4  # seconds of waiting

# The lengths of some batches, and the batches.
Result = tuple[list[int], Made]


class Threads:
    """Makes batches on up to ``count`` threads, or with 0 when they are asked for."""

    def __init__(
        self, progress: Progress, maker: BatchMaker, transfer: Transfer, count: int
    ) -> None:
        self.progress, self._maker, self.transfer, self._count = progress, maker, transfer, count
        self._executor = DaemonExecutor(count, "loader", runs_torch=True)
        self._jobs: deque[tuple[list[int], Future[tuple[Made, float]]]] = deque()
        self._drawn: Draw | None = None
        self._batches = 1  # in the next job
        limits = progress.iteration.lookahead.publisher.limits
        self._most_rows = 0.0
        if limits and not maker.nested.group.has_functions:  # whose rows may come slowly
            nbytes = min(_JOB_BYTES, limits.read_ahead / 16)
            self._most_rows = min(nbytes / maker.nested.group.row_bytes, limits.lookahead / 16)

    def next(self) -> Result | None:
        if not self._count:
            return self._make_now()
        while len(self._jobs) < self._count + 2 and (draw := self._draw()):
            make, stopping = self._maker.claim(draw), self._executor.stopping
            self._jobs.append(
                (draw.sizes, self._executor.submit(_run, make, self.transfer, stopping))
            )
            self._drawn = None
        if not self._jobs:
            return None
        began = time.monotonic()
        made, seconds = wait_for(self._jobs[0][1])
        sizes, _ = self._jobs.popleft()  # only now, so that an interrupted wait loses nothing
        if (waited := time.monotonic() - began) > _NOTICEABLE:
            for_rows = min(max(made.rows_came - began, 0), waited)
            by_code = (waited - for_rows) * self._maker.runs_user_code
            self._maker.count(wait_seconds=for_rows, held_up_seconds=by_code)
        self._adapt(sizes, seconds / len(sizes))
        return sizes, made

    def close(self) -> None:
        self._executor.shutdown(wait=False)
        while self._jobs:
            self._jobs.pop()[1].cancel()

    def _draw(self) -> Draw | None:
        """Return the next batches. They are kept until they are under way, in case of Ctrl-C."""
        self._drawn = self._drawn or self.progress.draw(self._batches)
        return self._drawn

    def _make_now(self) -> Result | None:
        if (draw := self._draw()) is None:
            return None
        made, _ = _run(self._maker.claim(draw), self.transfer, None)
        self._adapt(draw.sizes, _JOB_SECONDS * self._maker.runs_user_code)
        self._drawn = None
        return draw.sizes, made

    def _adapt(self, sizes: list[int], seconds_each: float) -> None:
        fitting = min(self._most_rows / max(*sizes, 1), _JOB_SECONDS / max(seconds_each, 1e-9))
        self._batches = max(int(min(4 * len(sizes), fitting, _JOB_BATCHES)), 1)


def _run(
    make: Callable[[threading.Event | None], Made],
    transfer: Transfer,
    stopping: threading.Event | None,
) -> tuple[Made, float]:
    """Make a job's batches, and also return how long that took once the rows had come."""
    made = make(stopping)
    if transfer.is_needed:
        made = made._replace(batches=[_started(transfer, batch) for batch in made.batches])
    return made, time.monotonic() - made.rows_came


def _started(transfer: Transfer, batch: Any) -> Any:
    try:
        return batch if isinstance(batch, Failure) else transfer.start(batch)
    except Exception as error:
        return Failure(error)


class WorkerPool:
    """A stock loader whose workers each get the indices of a batch, and make it."""

    def __init__(self, dataset: Any, make_maker: Callable[[], BatchMaker], **options: Any) -> None:
        self.draws = _Draws()
        options["worker_init_fn"] = functools.partial(
            _start_worker, dataset, options["worker_init_fn"]
        )
        self.loader = DataLoader(
            _BatchesOf(make_maker),
            batch_size=None,
            sampler=self.draws,
            collate_fn=_packed,
            **options,
        )


class Workers:
    """Takes batches from a `WorkerPool`, one ahead if that hides a copy to the device."""

    def __init__(self, begin: Callable[[], Progress], pool: WorkerPool, transfer: Transfer) -> None:
        self.transfer = transfer
        self._sizes: deque[list[int]] = deque()  # of the batches that the workers are making
        self._ahead: deque[Result] = deque()
        # The sampler begins only once torch has drawn its seed, as with the stock loader.
        begin = functools.cache(begin)
        pool.draws.current = _draws(begin, self._sizes)
        self._batches: Iterator[Any] = iter(pool.loader)
        self.progress = begin()

    def next(self) -> Result | None:
        while self._sizes and len(self._ahead) <= self.transfer.is_asynchronous:
            self._ahead.append(self._receive())
        return self._ahead.popleft() if self._ahead else None

    def close(self) -> None:
        self._batches = iter(())  # which ends the workers, unless they are persistent
        self._sizes.clear()
        self._ahead.clear()

    def _receive(self) -> Result:
        batch = next(self._batches)  # which raises only if a worker has died or has timed out
        if isinstance(batch, _WorkerError):
            batch = Failure(batch.error())
        elif self.transfer.is_needed:
            batch = _started(self.transfer, batch)
        return self._sizes.popleft(), Made([batch], [[]], 0)


def _draws(begin: Callable[[], Progress], sizes: deque[list[int]]) -> Iterator[Draw]:
    progress = begin()
    while draw := progress.draw(1):
        sizes.append(draw.sizes)
        yield draw


class _WorkerError:
    """An error on its way from a loader worker, with its traceback as a note."""

    def __init__(self, error: BaseException) -> None:
        text = "".join(traceback.format_exception(error))
        self._note = f"It was raised in a loader worker:\n{text}"
        try:
            self._pickled = pickle.dumps(error)
            pickle.loads(self._pickled)
        except Exception:
            self._pickled = pickle.dumps(RuntimeError(repr(error)))

    def error(self) -> Exception:
        error = pickle.loads(self._pickled)
        error.add_note(self._note)
        return error


class _Draws:
    """The sampler of a `WorkerPool`, which lasts for many iterations."""

    current: Iterator[Draw] = iter(())

    def __iter__(self) -> Iterator[Draw]:
        return self.current


class _BatchesOf(Dataset[Any]):
    """The dataset of a `WorkerPool`."""

    def __init__(self, make_maker: Callable[[], BatchMaker]) -> None:
        self._make_maker = make_maker

    @functools.cached_property
    def _maker(self) -> BatchMaker:
        return self._make_maker()

    def __getitem__(self, draw: Draw) -> Any:
        rng.BatchSeeds(draw.key, draw.positions).seed_global_generators()
        (batch,), (sizes,), _ = self._maker.claim(draw)(None)
        if isinstance(batch, Failure):
            return _WorkerError(batch.error)
        for reader, size in sizes:
            reader.counters.count_batch(size)
        return batch


def _packed(batch: Any) -> Any:
    try:
        return pack(batch)
    except Exception as error:
        return _WorkerError(error)


def _start_worker(dataset: Any, users_function: Callable[[int], None] | None, number: int) -> None:
    torch_loader.show_as_the_workers_dataset(dataset)
    if users_function:
        users_function(number)
