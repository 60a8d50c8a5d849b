"""Rows that are the results of a function, which runs where the rows are held."""

from __future__ import annotations

import copy
import dataclasses
import uuid
from collections.abc import Callable, Hashable
from typing import Any

import cloudpickle
import numpy as np
from dask.system import CPU_COUNT
from dask.utils import funcname

from dask_torch_data import _process
from dask_torch_data._arguments import takes_rng
from dask_torch_data._context import FetchContext
from dask_torch_data._errors import DaskTorchDataError, blame
from dask_torch_data._shipped import batching
from dask_torch_data._shipped.chunks.buffers import BufferPool, raw
from dask_torch_data._shipped.chunks.extension import objects
from dask_torch_data._shipped.chunks.meta import memory_of
from dask_torch_data._shipped.chunks.take import Refused
from dask_torch_data._shipped.server.mapping import (
    Function,
    RowThreads,
    as_column,
    results_of,
    structure_of,
    structures_differ,
)
from dask_torch_data._sources.chunked import Chunked
from dask_torch_data._sources.inputs import MadeOnRead
from dask_torch_data._sources.source import Fetched, Plan, Source
from dask_torch_data._sources.windows import Windows
from dask_torch_data._stores.base import ChunkRequest

# What a row counts for in the read-ahead budget. Until a result has come, it counts for so much
# that only two batches are fetched. After that it counts for at least the second number, since a
# small result may take long to make, and a read waits for a whole fetch.
_UNKNOWN_SIZE, _LEAST_SIZE = float(1 << 30), float(1 << 15)
_FOR_MAP_ROWS = 3  # sets these generators apart from those of transforms
_LARGE = 1 << 16  # bytes from which a function is sent only to a worker that asks for it


@dataclasses.dataclass(frozen=True, eq=False)
class MappedRows(MadeOnRead):
    """What `map_rows` returns. A dataset applies it when it opens the source."""

    made_by = "map_rows"

    source: object
    function: Function


def map_rows(source: object, function: Callable[..., object]) -> MappedRows:
    """Return a source whose row is ``function(row)``, run on every read.

    The function runs on the Dask worker that holds the row, on at most as many threads as that
    worker has, and only its result travels. So the cluster can keep compressed bytes, and decode
    and augment them for the trainer. If the rows are not on a cluster, local threads run it.

    Opening a dataset has Dask move the source's chunks, so that all threads get an equal share.

    If it raises, the read raises a `DaskTorchDataError` with its ``row`` and the traceback.
    It may run more than once for a read, or for rows that are read ahead and never used.

    Parameters
    ----------
    source
        Anything that a `DaskDataset` takes as a source, if each row lies in one chunk.
    function : callable
        Gets a row, and returns an array, or a tuple or dict of arrays. Numbers and strings count
        as arrays. A field whose shapes differ within a batch comes as a list. If its dtypes differ,
        they are joined as in NumPy, unless that would change a value, which is an error.

        With a required parameter named ``rng``, it gets a ``numpy.random.Generator``. Under
        `DaskDataLoader`, that depends only on the seed, the epoch and the row's position in the
        order, so a resumed run repeats it. Elsewhere it is seeded from torch's generator.

    Examples
    --------
    >>> def decode(content, rng):
    ...     image = np.asarray(Image.open(io.BytesIO(content)).resize((224, 224)))
    ...     return image[:, ::-1] if rng.random() < 0.5 else image
    >>> files = read_files("photos/**/*.jpg")
    >>> dataset = DaskDataset(map_rows(files["content"], decode), files["path"])
    """
    if not callable(function):
        raise TypeError(
            f"map_rows takes a source and then a function, but the function is {function!r:.80}. "
            "Call map_rows(source, function)."
        )
    if isinstance(source, MappedRows):
        raise TypeError(
            "map_rows needs rows that are stored, but got the result of another map_rows. Call "
            "both functions from one."
        )
    if isinstance(source, Windows):
        raise TypeError(
            "map_rows needs rows that each lie in one chunk, but windows cross chunks. Pass the "
            "function to the dataset as transform or batch_transform."
        )
    return MappedRows(source, function)


class Mapped(Source):
    """The results of a function for the rows of ``base``.

    Attributes
    ----------
    row_bytes : float
        The size of an average result of the latest fetch, or before that of a stored row.
    """

    def __init__(self, base: Source, function: Function) -> None:
        assert isinstance(base, Chunked)
        if base.tiles > 1:
            raise ValueError(
                f"map_rows needs rows that each lie in one chunk, but a row of {base.label} lies "
                f"in {base.tiles}. Pass a Dask array after rechunk(('auto',"
                f"{' -1,' * (len(base.shape) - 2)} -1))."
            )
        self.base = copy.copy(base)  # another source may read ``base`` from the cache
        self.takes_rng, self._name = takes_rng(function), funcname(function)
        self.backend, self.chunks, self.label = base.backend, base.chunks, base.label
        self.shape, self.row_bytes = base.shape[:1], base.row_bytes
        self.dtypes = {None: f"results of {self._name}"}
        self._function, self._token = function, uuid.uuid4().hex
        self._pickled = self._dumps() if self.backend.cluster else None
        self._empty: object = None  # a batch of no results, once some have come

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_function": self._pickled or self._dumps()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _function=cloudpickle.loads(state["_function"]))

    @property
    def stored(self) -> Chunked | None:
        return None if self.backend.cluster else self.base

    def plan(self, rows: np.ndarray, buffers: BufferPool) -> Plan:
        """Plan to fetch the stored rows, which tells their chunks. See `plan_calls`."""
        return self.base.plan(rows, buffers)

    def plan_calls(
        self,
        rows: np.ndarray,
        buffers: BufferPool,
        context: FetchContext,
        seeds: np.ndarray | None,
        number: int,
    ) -> Plan:
        """Plan to fetch the results, as those of a dataset's ``number``-th `map_rows`."""
        if not len(rows):
            nothing = np.empty(0, object) if self._empty is None else self._empty
            return Plan(self.base.plan(rows, buffers).requests, lambda: Fetched(nothing))
        if self.takes_rng and seeds is not None:  # a row's key and position become its seed
            seeds = np.insert(seeds, [1, 1, 1], [0, number, _FOR_MAP_ROWS], axis=1)
        else:
            seeds = None
        stored = self.base.plan(rows, BufferPool(keep=0))
        if self._pickled is None or not self.backend.cluster:
            return Plan(stored.requests, lambda: self._call_here(stored, rows, seeds, context))
        function = self.backend.cluster.holder, self._token, self._pickled
        request = _MapRequest(self, rows, stored.requests[0], function, seeds, buffers)
        return Plan([request], lambda: self._noted(request.result(), rows))

    @property
    def has_results(self) -> bool:
        """Whether any have come, which tells what a batch of none looks like."""
        return self._empty is not None

    def sizes(self, rows: np.ndarray) -> float:
        return _UNKNOWN_SIZE if self._empty is None else max(self.row_bytes, _LEAST_SIZE)

    def borders(self) -> np.ndarray:
        return self.base.borders()

    def chunk_bytes(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return self.base.chunk_bytes(starts, stops)

    def error(self, row: int, cause: str, has_raised: bool = False) -> Exception:
        # Not the error itself: a StopIteration or an IndexError would end the caller's loop.
        error = DaskTorchDataError(
            f"The function {self._name} of map_rows failed on row {row} of {self.label}:\n{cause}"
        )
        if has_raised:  # of two results that differ, either may be the wrong one
            blame(error, self, [row])
        return error

    def _call_here(
        self, stored: Plan, rows: np.ndarray, seeds: np.ndarray | None, context: FetchContext
    ) -> Fetched:
        given = batching.split(batching.with_objects(stored.finish().cut(0, len(rows))))
        try:
            with context.counters.timing("local map_rows"):
                results = results_of(
                    self._function, given, seeds, _local_threads, self._token, context.check
                )
        except Refused as refusal:
            reason, place, cause = refusal.args
            raise self.error(rows[place], cause, reason == "call failed") from None
        return self._noted(batching.apply(as_column, *results), rows)

    def _noted(self, results: object, rows: np.ndarray) -> Fetched:
        """Check the results' structure, and learn their size."""
        if self._empty is not None and structure_of(results) != structure_of(self._empty):
            cause = structures_differ(structure_of(results), structure_of(self._empty))
            raise self.error(rows[0], cause)
        self.row_bytes = sum(map(memory_of, batching.columns(results))) / len(rows)
        self._empty = batching.take(results, np.empty(0, np.intp))
        return Fetched(results)

    def _dumps(self) -> bytes:
        try:
            return cloudpickle.dumps(self._function)
        except Exception as error:
            raise TypeError(
                f"The function of map_rows is sent to other processes, but {self._name} cannot be "
                f"pickled: {error}. Make such objects inside the function."
            ) from error


def stacked(results: batching.Batch) -> batching.Batch:
    """Stack each field whose rows have one shape, whatever other rows they were fetched with."""

    def stack(column: np.ndarray) -> np.ndarray:
        if not column.dtype.hasobject or any(type(row) in (str, bytes) for row in column):
            return column
        is_even = len({row.shape for row in column}) == 1
        return batching.stack_arrays(list(column)) if is_even else column

    return batching.apply(stack, results)


def _new_local_threads() -> None:
    global _local_threads
    _local_threads = RowThreads(CPU_COUNT, runs_torch=True)


_local_threads: RowThreads
_new_local_threads()
_process.on_fork(_new_local_threads)


class _MapRequest(ChunkRequest):
    """Asks for the results of some ``rows``. See `MapService` for the answer.

    ``stored`` would fetch the rows themselves. ``function`` has the ``holder`` of the chunks, a
    name for the function, and its pickle.
    """

    operation = "map"
    runs_user_code = True

    def __init__(
        self,
        source: Mapped,
        rows: np.ndarray,
        stored: ChunkRequest,
        function: tuple[str, str, bytes],
        seeds: np.ndarray | None,
        buffers: BufferPool,
    ) -> None:
        super().__init__(stored.chunks, stored.subjects)
        self._source, self._rows, self._stored = source, rows, stored
        self._function, self._seeds, self._buffers = function, seeds, buffers

    def begin(self, order: np.ndarray) -> None:
        self._stored.begin(order)
        self._order = order
        self._columns: object = None  # a `_Column` for each array of a result

    def message(
        self, ids: np.ndarray, counts: np.ndarray, run: slice, with_specs: bool = False
    ) -> tuple[Any, ...]:
        holder, token, pickled = self._function
        function = holder, token, pickled if with_specs or len(pickled) < _LARGE else None
        return self.operation, ids, counts, (function, *self.arguments(run))

    def arguments(self, run: slice) -> tuple[object, ...]:
        offsets, columns, *_ = self._stored.arguments(run)
        seeds = None if self._seeds is None else self._seeds[self._order[run]]
        dtypes = self._source.base.dtypes
        return offsets, columns, None if None in dtypes else list(dtypes), seeds

    def receive(self, run: slice, answer: object) -> list[memoryview]:
        places = self._order[run]
        if self._columns is None:
            size = len(self._order)
            self._columns = batching.apply(lambda _: _Column(size, self._buffers), answer)
        if (found := structure_of(answer)) != (expected := structure_of(self._columns)):
            raise self._source.error(self._rows[places[0]], structures_differ(found, expected))
        views = batching.apply(lambda part, one: one.receive(places, part), answer, self._columns)
        return [view for column in batching.columns(views) for view in column]

    def error_for(self, run: slice, reason: str, *details: Any) -> Exception | None:
        if reason in ("call failed", "structures differ"):
            row = self._rows[self._order[run][details[0]]]
            return self._source.error(row, details[1], reason == "call failed")
        if reason == "loading failed":
            return DaskTorchDataError(
                "A Dask worker could not load the function of map_rows. Install what it imports "
                "on the workers. If that is a file of yours, send it with Client.upload_file, or "
                f"define the function in the main script.\n{details[1]}"
            )
        return None

    def result(self) -> object:
        return batching.apply(_Column.result, self._columns)


class _Column:
    """One field of the results, in the order asked. Workers may differ in its dtype and shape."""

    def __init__(self, size: int, buffers: BufferPool) -> None:
        self._size, self._buffers = size, buffers
        self._arrays: dict[Hashable, np.ndarray] = {}  # by dtype and shape, with room for all rows
        self._filled: list[tuple[np.ndarray, np.ndarray]] = []  # an array, and places in it

    def receive(self, places: np.ndarray, part: Any) -> list[memoryview]:
        """Take a worker's part, and return where the bytes that follow it belong."""
        is_here = isinstance(part, np.ndarray)
        dtype, shape = (part.dtype, part.shape[1:]) if is_here else part
        if (array := self._arrays.get((dtype, shape))) is None:
            array = self._arrays[dtype, shape] = self._buffers.empty((self._size, *shape), dtype)
        self._filled.append((array, places))
        if is_here:
            array[places] = part
            return []
        return [raw(array[place : place + 1]) for place in places.tolist()]

    def result(self) -> np.ndarray:
        if len(self._arrays) == 1:
            return self._filled[0][0]
        rows = np.empty(self._size, object)
        for array, places in self._filled:
            rows[places] = objects(array[places])
        return rows
