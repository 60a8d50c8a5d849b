"""Makes a loader's batches from their claims: at once, ahead on threads, or in a loader worker."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import default_collate

from dask_torch_data._order.steps import Steps, is_batch
from dask_torch_data._process import DaemonExecutor
from dask_torch_data._read import batch
from dask_torch_data._read.blame import drop_frames, set_row, suspects
from dask_torch_data._read.device import Modes, callers_modes
from dask_torch_data._read.index_buffer import Limits
from dask_torch_data._read.read_ahead import Claim, ReadAhead
from dask_torch_data._read.reader import DatasetReader, wait_for
from dask_torch_data._read.rows import Rows
from dask_torch_data._read.view import View
from dask_torch_data._shipped import batching

Function = Callable[[Any], object]
Sizes = list[tuple[DatasetReader, int]]  # how many rows of a batch each Dask dataset gives

_OWN_THREADS = 2  # for the work that runs none of the user's code
# A thread makes several small batches at a time, since handing over each would take longer than
# making it. They should stay in the processor's cache, and not keep the first of them waiting.
_JOB_BYTES, _JOB_BATCHES, _JOB_SECONDS = 1 << 23, 512, 0.01
_NOTICEABLE = 1e-4  # seconds of waiting


class BatchOptions(NamedTuple):
    """What a `BatchMaker` needs of a loader. It is sent to loader workers."""

    dataset: Sized
    collate_fn: Function
    after_collate: Function | None
    is_batched: bool
    max_errors: int


class Made(NamedTuple):
    """Consecutive batches, which may be made only as they are taken.

    A `Failure` or a `Mended` may stand in for any of them.
    """

    claim: Claim
    batches: Iterable[object]


class Failure(NamedTuple):
    """Stands in for a batch that could not be made."""

    error: BaseException


class Mended(NamedTuple):
    """A batch whose rows with these ``errors`` have been replaced or left out."""

    batch: object
    errors: list[BaseException]
    is_empty: bool = False


def guarded(function: Function, value: object) -> object:
    """Pass a `Failure` on, and return one in place of raising. Reach into a `Mended`."""
    if type(value) is Mended:
        return value if value.is_empty else value._replace(batch=guarded(function, value.batch))
    try:
        return value if type(value) is Failure else function(value)
    except Exception as error:
        return Failure(error)


class BatchMaker:
    """Transforms and collates, to what the stock loader would give for the same indices.

    Attributes
    ----------
    collates_alone, is_all_ours : bool
        Whether none of the user's code runs before ``after_collate``, and whether none runs at all.
    holds_up : bool
        Whether the user's code runs on the training thread.
    """

    holds_up = True

    def __init__(self, options: BatchOptions) -> None:
        self.options, self.view = options, View(options.dataset)
        if options.is_batched:
            self.view.join_members()
        view, is_default = self.view, options.collate_fn is default_collate and options.is_batched
        self.collates_alone = is_default and not batch.runs_user_code(view)
        self.is_all_ours = self.collates_alone and options.after_collate is None
        self._by_runs = is_default and batch.can_make_several(view)
        self._reader = view.readers[0] if view.readers else None  # counts what belongs to no member
        self._form = batch.COLLATED
        if not is_default:
            self._form = batch.Form(None, functools.partial(self._call, options.collate_fn))

    def collated(
        self, claim: Claim, rows: Rows | None, *, at_once: bool = False
    ) -> Iterable[object]:
        """Return the batches, each made when it is asked for unless all are wanted ``at_once``.

        Without ``rows``, each batch fetches its own.
        """
        if self._by_runs and rows and claim.flat is not None:
            with contextlib.suppress(ValueError):  # which is raised again at its own batch
                # Its tensors are made when asked for. Hundreds at once would set off the collector.
                if several := batch.make_several(self.view, claim.steps, claim.flat, rows.copy()):
                    return several
        own = itertools.repeat(None) if rows is None else self._split(claim, rows)
        claims = (claim[number : number + 1] for number in range(len(claim.steps)))
        batches = map(self._one, claims, own)
        return list(batches) if at_once else batches

    def finished(self, batches: Iterable[object]) -> Iterable[object]:
        """Apply ``after_collate`` to each batch when it is asked for."""
        if self.options.after_collate is None:
            return batches
        finish = functools.partial(self._call, self.options.after_collate)
        return map(functools.partial(guarded, finish), batches)

    def sizes(self, claim: Claim) -> Iterable[Sizes]:
        if claim.flat is None:
            return itertools.repeat([])
        starts, sizes, readers = self.view.starts, claim.steps.sizes, self.view.readers
        if not (readers and self.view.is_mixed):
            return map(functools.cache(lambda size: [(one, size) for one in readers]), sizes)
        members = np.searchsorted(starts[1:], claim.flat, "right")
        members += (np.arange(len(sizes)) * len(starts)).repeat(sizes)
        counts = np.bincount(members, minlength=len(sizes) * len(starts)).reshape(-1, len(starts))
        return [
            [(reader, size) for reader, size in zip(readers, own, strict=False) if size]
            for own in counts.tolist()
        ]

    def count(self, **amounts: float) -> None:
        if self._reader:
            self._reader.counters.add(**amounts)

    def _split(self, claim: Claim, rows: Rows) -> Iterator[Rows]:
        used = Counter[DatasetReader]()
        for sizes in itertools.islice(self.sizes(claim), len(claim.steps)):
            own = Rows(rows.origin)
            for reader, size in sizes:
                next_rows = itemgetter(slice(used[reader], used[reader] + size))
                own[reader] = [batching.apply(next_rows, source) for source in rows[reader]]
                used[reader] += size
            yield own

    def _one(self, claim: Claim, rows: Rows | None) -> object:
        if self.options.max_errors and claim.flat is not None:
            return self._mended(claim.steps, self._tried(claim.steps, claim.flat, rows))
        return self._tried(claim.steps, claim.flat, rows)

    def _tried(self, step: Steps, flat: np.ndarray | None, rows: Rows | None) -> object:
        parts = [] if flat is None else self.view.split(flat) + self.view.split_others(flat)
        places = {id(part.member): part.places for part in parts}
        try:
            with batch.BatchSeeds(step, places, self.holds_up).in_use():
                return self._made(step, flat, rows)
        except Exception as error:
            if flat is not None and suspects(error, self.view, flat):
                set_row(error, self.view, step.indices, flat)
                if self.options.max_errors:
                    drop_frames(error)
            return Failure(error)

    def _mended(self, step: Steps, made: object) -> object:
        """Make a batch again and again, each time with the next spare for the row that failed."""
        if type(made) is not Failure:
            return made
        step = dataclasses.replace(step, indices=step.indices.copy())
        kept, tries, errors = np.arange(step.size), Counter[int](), dict[int, BaseException]()
        while len(errors) <= self.options.max_errors and (
            failed := self._culprit(step, kept, made)
        ):
            place, error = failed
            errors.setdefault(place, error)  # a spare that fails is counted at its own position
            spares = () if step.spares is None else step.spares[place]
            step.indices[place] = [*spares, -1][tries[place]]
            tries[place] += 1
            kept = np.flatnonzero(step.indices >= 0)
            made = self._again(step, kept) if len(kept) else None
        return Mended(made, [errors[place] for place in sorted(errors)], is_empty=not len(kept))

    def _culprit(
        self, step: Steps, places: np.ndarray, made: object
    ) -> tuple[int, BaseException] | None:
        """Return the place and the error of a row that has kept these from being made."""
        if type(made) is not Failure:
            return None
        found = suspects(made.error, self.view, self.view.flatten(step.indices[places]))
        if len(found) < 2:
            return (places[found[0]], made.error) if found else None
        for half in np.array_split(places, 2):  # since a batch_transform cannot tell
            if failed := self._culprit(step, half, self._again(step, half)):
                return failed
        return None

    def _again(self, step: Steps, places: np.ndarray) -> object:
        own, items = step.indices[places], None
        if step.items and not self.options.is_batched:
            items = [own.tolist()] if is_batch(step.items[0]) else own.tolist()
        part = Steps(own, step.positions[places], np.array([0, len(own)]), step.key, items)
        return self._tried(part, self.view.flatten(own), None)

    def _made(self, step: Steps, flat: np.ndarray | None, rows: Rows | None) -> object:
        view, form, ask = self.view, self._form, None
        if step.items:
            ask = functools.partial(self._ask, step.items[0])
            if not self.options.is_batched:
                form = batch.Form(None, lambda own: self._form.of_rows(own[0]))
            if flat is None:  # only the dataset knows what the sampler meant
                return form.of_rows(batch.call(None, functools.partial(ask, slice(None))))
        assert flat is not None
        rows = view.fetch_now(flat, step) if rows is None else rows
        return batch.make_batch(view, step.indices, flat, rows, form, ask)

    def _ask(self, item: Any, part: slice) -> list[object]:
        if not self.options.is_batched:
            return [self.view.dataset[item]]
        return batch.get_items(self.view.dataset, item if part == slice(None) else item[part])

    def _call(self, function: Function, value: object) -> object:
        return batch.call(self._reader, lambda: function(value), self.holds_up)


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
        if not (view.has_functions or view.others):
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

    def _job(self, claims: list[Claim], modes: Modes) -> _Done:
        view, stopping = self._maker.view, self._executor.stopping
        try:
            rows = [claim.rows(view, stopping) for claim in claims]
            came = time.monotonic()
            with modes():
                made = list(map(self._made_of, claims, rows))
            return _Done(made, came, time.monotonic() - came)
        except BaseException as error:  # a time-out, or SystemExit from the user's code
            made = [Made(claim, [Failure(error)] * len(claim.steps)) for claim in claims]
            return _Done(made, time.monotonic(), 0)

    def _made_of(self, claim: Claim, rows: Rows | None) -> Made:
        # Batches whose rows did not come fetch their own, and only when it is their turn.
        maker, is_ready = self._maker, rows is not None or claim.fetch is None
        at_once = is_ready and (self._runs_users_code or maker.collates_alone)
        batches = maker.finished(maker.collated(claim, rows, at_once=at_once))
        if at_once and self._runs_users_code and maker.options.after_collate:
            batches = list(batches)
        return Made(claim, batches)
