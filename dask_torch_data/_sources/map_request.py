"""Asks the Dask workers for a function's results, whose types are not known until they come."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from dask_torch_data._errors import DaskTorchDataError
from dask_torch_data._shipped import batching
from dask_torch_data._shipped.chunks.buffers import BufferPool, raw
from dask_torch_data._shipped.chunks.extension import objects
from dask_torch_data._shipped.server.mapping import structure_of, structures_differ
from dask_torch_data._stores.request import ChunkRequest

_LARGE = 1 << 16  # bytes from which a function is sent only to a worker that asks for it


class MapRequest(ChunkRequest):
    """See `MapService` for the answer.

    Parameters
    ----------
    stored : ChunkRequest
        The request that would fetch the rows themselves.
    labels : list or None
        Those of the columns, if the rows are dicts.
    function : tuple
        The backend's ``holder``, a name for the function, and its pickle.
    blame : callable
        Makes the error for an entry, given its number, the cause, and whether the call raised.
    """

    operation = "map"
    runs_user_code = True

    def __init__(
        self,
        stored: ChunkRequest,
        labels: list[Any] | None,
        function: tuple[str, str, bytes],
        seeds: np.ndarray | None,
        buffers: BufferPool,
        blame: Callable[[int, str, bool], Exception],
    ) -> None:
        super().__init__(stored.chunks, stored.subjects)
        self._stored, self._labels, self._function = stored, labels, function
        self._seeds, self._buffers, self._blame = seeds, buffers, blame

    def begin(self, order: np.ndarray) -> None:
        self._stored.begin(order)
        self._order = order
        self._columns: Any = None  # a `_Column` for each array of a result

    def message(
        self, ids: np.ndarray, counts: np.ndarray, run: slice, with_specs: bool = False
    ) -> tuple[Any, ...]:
        holder, token, pickled = self._function
        function = holder, token, pickled if with_specs or len(pickled) < _LARGE else None
        return self.operation, ids, counts, (function, *self.arguments(run))

    def arguments(self, run: slice) -> tuple[Any, ...]:
        offsets, columns, *_ = self._stored.arguments(run)
        seeds = None if self._seeds is None else self._seeds[self._order[run]]
        return offsets, columns, self._labels, seeds

    def receive(self, run: slice, answer: Any) -> list[memoryview]:
        places = self._order[run]
        if self._columns is None:
            size = len(self._order)
            self._columns = batching.apply(lambda _: _Column(size, self._buffers), answer)
        if (found := structure_of(answer)) != (expected := structure_of(self._columns)):
            raise self._blame(places[0], structures_differ(found, expected), False)
        views = batching.apply(lambda part, one: one.receive(places, part), answer, self._columns)
        return [view for column in batching.columns(views) for view in column]

    def error_for(self, run: slice, reason: str, *details: Any) -> Exception | None:
        if reason in ("call failed", "structures differ"):
            return self._blame(self._order[run][details[0]], details[1], reason == "call failed")
        if reason == "loading failed":
            return DaskTorchDataError(
                "A Dask worker could not load the function of map_rows. Install what it imports "
                "on the workers. If that is a file of yours, send it with Client.upload_file, or "
                f"define the function in the main script.\n{details[1]}"
            )
        return None

    def result(self) -> Any:
        return batching.apply(_Column.result, self._columns)


class _Column:
    """One field of the results, in the order asked. Workers may differ in its dtype and shape."""

    def __init__(self, size: int, buffers: BufferPool) -> None:
        self._size, self._buffers = size, buffers
        self._arrays: dict[Any, np.ndarray] = {}  # by dtype and shape, each with room for all rows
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
