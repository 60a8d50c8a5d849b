"""What every kind of source does."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dask_torch_data._cluster.shared_memory import private_buffers
from dask_torch_data._shipped import batching
from dask_torch_data._shipped.batching import Array, Batch, Computed
from dask_torch_data._shipped.chunks.buffers import BufferPool
from dask_torch_data._shipped.chunks.columns import Column
from dask_torch_data._shipped.chunks.meta import memory_of
from dask_torch_data._stores.base import ChunkBackend, ChunkRequest

_WORTH_A_VIEW = 1 << 18


@dataclasses.dataclass(eq=False, slots=True)
class Fetched:
    """One source's rows. Row ``i`` as asked is ``values[where[i]]``, or ``values[i]``."""

    values: Batch | Computed
    where: np.ndarray | None = None

    @property
    def nbytes(self) -> float:
        return sum(map(memory_of, batching.columns(self.values)))

    def cut(self, start: int, stop: int) -> Batch:
        """Hand over consecutive rows. Each row may be handed over only once."""
        values, where = self.values, self.where
        if where is not None and type(values) is np.ndarray and not values.dtype.hasobject:
            rows = private_buffers.empty((stop - start, *values.shape[1:]), values.dtype)
            return values.take(where[start:stop], 0, rows, "clip")  # which skips a buffered copy
        if where is not None:
            rows = batching.take(values, where[start:stop])
            if batching.is_sparse(rows):  # its chunks were, and checking again costs a pass
                rows.has_canonical_format = True
            return rows
        if isinstance(values, tuple | dict):
            return batching.apply(lambda column: Fetched(column).cut(start, stop), values)
        if type(values) is np.ndarray and not values.dtype.hasobject:
            rows = values[start:stop]  # a view keeps all of them alive, so a small one is copied
            return rows if rows.nbytes >= _WORTH_A_VIEW or len(rows) == len(values) else rows.copy()
        return batching.take(values, np.arange(start, stop))

    def pick(self, rows: np.ndarray) -> Batch:
        """Return a copy of any rows."""
        return batching.take(self.values, rows if self.where is None else self.where[rows])


@dataclasses.dataclass(eq=False, slots=True)
class InSlab(Fetched):
    """Rows that are still where they are kept, so that cutting them out is their only copy."""

    chunks: Sequence[np.ndarray] = ()  # which must live for as long as their memory is needed

    @property
    def nbytes(self) -> float:
        return 0


class Deferred(InSlab):
    """Rows that ``make`` makes from their places, when they are handed over.

    So waiting rows take little memory, and each step works on what is in the CPU's cache.
    """

    def __init__(self, make: Callable[[np.ndarray], Array]) -> None:
        super().__init__(Computed(make))


class Nested(NamedTuple):
    """The key of a source whose values are ``row[outer][inner]``."""

    outer: Hashable
    inner: Hashable

    def __str__(self) -> str:
        return f"{self.outer}: {self.inner}"


class Plan(NamedTuple):
    """What to fetch for some rows, and what makes the result once that has been done."""

    requests: Sequence[ChunkRequest]
    finish: Callable[[], Fetched]


class Source(ABC):
    """Rows along axis 0.

    Attributes
    ----------
    label : str
        What to call it in an error.
    name : str or None
        The published name that it was opened by, if any.
    shape : tuple of int
    dims : tuple or None
        For xarray, the name of each axis, with ``None`` for one that counts windows.
    dtypes : dict
        A description of each column's type, by its label, or by ``None`` if there are no columns.
    row_bytes : float
        The size of an average row.
    chunks : range
        The numbers of its chunks in ``backend``.
    """

    backend: ChunkBackend
    label: str
    name: str | None = None
    dims: tuple[Hashable, ...] | None = None
    shape: tuple[int, ...]
    dtypes: dict[Hashable, str]
    row_bytes: float
    chunks: range

    @property
    def lists(self) -> dict[Hashable, Column]:
        """The columns whose rows are lists of numbers, by their keys in ``dtypes``."""
        return {}

    @property
    def stored(self) -> Any:
        """The `Chunked` source that its requests are for, unless they must go to the workers."""
        return None

    @abstractmethod
    def plan(self, rows: np.ndarray, buffers: BufferPool) -> Plan:
        """Plan to fetch ``rows``, which are in range and not negative."""

    @abstractmethod
    def sizes(self, rows: np.ndarray) -> np.ndarray | float:
        """Return the memory that each row is expected to take, or one number for all."""

    @abstractmethod
    def borders(self) -> np.ndarray:
        """Return, in ascending order, 0, the rows at which other chunks begin, and the length."""

    @abstractmethod
    def chunk_bytes(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Return the size of the chunks that each range of rows comes from."""
