"""Makes a loader's batches in torch's loader workers, each of which is told its coming steps."""

from __future__ import annotations

import functools
import itertools
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset, get_worker_info

from dask_torch_data._compat import torch
from dask_torch_data._errors import BLAMED, pickled_error, unpickled_error
from dask_torch_data._loader.maker import BatchMaker, BatchOptions, Failure, Made, Mended, guarded
from dask_torch_data._order.steps import Steps
from dask_torch_data._read.batch import BatchSeeds
from dask_torch_data._read.handover import Call, pack
from dask_torch_data._read.index_buffer import Limits
from dask_torch_data._read.read_ahead import Claim, ReadAhead


class _Request(NamedTuple):
    """Asks a loader worker for its next batch, and tells it more of those that follow.

    Attributes
    ----------
    limits : Limits or None
        Given with a worker's first batch of an iteration.
    position : int
        That of the batch's first row, by which the worker checks that it is its turn.
    """

    limits: Limits | None
    position: int
    steps: list[Steps]


class WorkerPool:
    """A stock loader, which deals `_Request`s to its workers in turn.

    Persistent workers wait among the ``idle`` pools between iterations.
    """

    def __init__(self, batches: BatchOptions, idle: deque[WorkerPool], **options: Any) -> None:
        self._idle = weakref.ref(idle)  # so that the workers end with their loader
        self._requests = _Requests()
        options["worker_init_fn"] = functools.partial(
            _start_worker, batches.dataset, options["worker_init_fn"]
        )
        self._loader = DataLoader(
            _Batches(batches), None, sampler=self._requests, collate_fn=_packed, **options
        )
        self._asked: deque[Steps] = deque()
        self._batches: Iterator[object] = iter(())

    def start(self, begin: Callable[[], tuple[Iterator[Steps], Limits]]) -> None:
        """The sampler begins only once torch has drawn its seed, as with the stock loader."""
        self._requests.current = _dealt(begin, self._loader.num_workers, self._asked)
        self._batches = iter(self._loader)

    def next(self) -> Made | None:
        """Return the next batch. This raises only if a worker has died or has timed out."""
        if not self._asked:
            return None
        batch = next(self._batches)
        return Made(Claim(self._asked.popleft(), None), [batch])

    def close(self) -> None:
        if self._requests.current:  # it refers to this pool, and persistent workers keep it
            self._requests.current.close()
        self._batches, self._asked = iter(()), deque()  # which ends workers that do not persist
        if self._loader.persistent_workers and (idle := self._idle()) is not None and not idle:
            idle.append(self)


def _dealt(
    begin: Callable[[], tuple[Iterator[Steps], Limits]], workers: int, asked: deque[Steps]
) -> Generator[_Request, None, None]:
    steps, limits = begin()
    coming: deque[Iterator[Steps]] = deque()
    untold: list[list[Steps]] = [[] for _ in range(workers)]
    drawn = drawn_rows = used_rows = 0
    for number in itertools.count():
        # Each worker must know its next batch but one, whatever the lookahead.
        while drawn < number + 3 * workers or drawn_rows - used_rows < min(
            limits.lookahead, 64 * used_rows
        ):
            if (run := next(steps, None)) is None:
                break
            for turn in range(min(workers, len(run))):
                untold[(drawn + turn) % workers].append(run[turn::workers])
            coming.append(run.each())
            drawn, drawn_rows = drawn + len(run), drawn_rows + run.indices.size
        if number == drawn:
            return
        while (step := next(coming[0], None)) is None:
            coming.popleft()
        asked.append(step)
        used_rows += step.size
        told, untold[number % workers] = untold[number % workers], []
        yield _Request(limits if number < workers else None, step.positions[0], told)


class _Requests:
    """The sampler of a `WorkerPool`, which lasts for many iterations."""

    current: Generator[_Request, None, None] | None = None

    def __iter__(self) -> Iterator[_Request]:
        return self.current or iter(())


class _Batches(Dataset[object]):
    """The dataset of a `WorkerPool`."""

    _ahead: ReadAhead | None = None

    def __init__(self, options: BatchOptions) -> None:
        self._options = options

    def __getitem__(self, request: _Request) -> object:
        if request.limits:
            self._begin(request.limits)
        self._steps += request.steps
        claim = self._ahead and self._ahead.take(1)
        if not (self._ahead and claim and claim.steps.positions[0] == request.position):
            raise RuntimeError("This torch does not deal batches to its loader workers in turn.")
        BatchSeeds(claim.steps, {}, False).seed_global_generators()
        try:
            rows = claim.rows(self._maker.view)
        except Exception as error:
            return Failure(error)
        finally:
            self._ahead.refill()
        (batch,) = self._maker.finished(self._maker.collated(claim, rows))
        if isinstance(batch, Failure):
            return batch
        for reader, size in next(iter(self._maker.sizes(claim))):
            reader.counters.count_batch(size)
        return batch

    def _begin(self, limits: Limits) -> None:
        if self._ahead:
            self._ahead.close()
        self._maker, worker = BatchMaker(self._options), get_worker_info()
        self._maker.holds_up, self._steps = False, deque[Steps]()
        self._maker.view.begin_epoch()
        told = iter(lambda: self._steps.popleft() if self._steps else None, ...)
        self._ahead = ReadAhead(self._maker.view, told, limits, worker.num_workers if worker else 1)


def _packed(batch: object) -> object:
    """Return what unpickles in the parent as this batch, `Failure` or `Mended`."""
    if type(batch) is Mended:
        return Call(Mended, _packed(batch.batch), list(map(_sent, batch.errors)), batch.is_empty)
    packed = guarded(pack, batch)
    return Call(Failure, _sent(packed.error)) if type(packed) is Failure else packed


def _sent(error: BaseException) -> Call:
    """Let an error arrive with its row, which not every pickle keeps, and with its traceback."""
    about = {key: value for key, value in vars(error).items() if key in ("row", BLAMED)}
    trace = "".join(traceback.format_exception(error))
    return Call(_received, pickled_error(error), repr(error), about, trace)


def _received(pickled: bytes, shown: str, about: dict[str, object], trace: str) -> BaseException:
    error = unpickled_error(pickled, RuntimeError(shown))
    # Dask makes tracebacks picklable. Their new frames would refer to ours, and so to the workers.
    causes: list[BaseException | None] = [error]
    while causes:
        if (cause := causes.pop()) and cause.__traceback__:
            causes += [cause.with_traceback(None).__cause__, cause.__context__]
    vars(error).update(about)
    error.add_note(f"It was raised in a loader worker:\n{trace}")
    return error


def _start_worker(
    dataset: object, users_function: Callable[[int], None] | None, number: int
) -> None:
    torch.show_as_the_workers_dataset(dataset)
    if users_function:
        users_function(number)
