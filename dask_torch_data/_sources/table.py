"""DataFrames and Series, read by position: their columns, and the frame that they came from."""

from __future__ import annotations

import copy
import difflib
from collections.abc import Hashable, Iterable, Sequence, Set
from typing import TYPE_CHECKING, Any, TypeAlias

import dask
import numpy as np

from dask_torch_data._compat import graph as graph_compat
from dask_torch_data._compat import readers
from dask_torch_data._graph.recipe import Recipe
from dask_torch_data._shipped.batching import Array, Computed
from dask_torch_data._shipped.chunks.buffers import BufferPool
from dask_torch_data._shipped.chunks.columns import Column
from dask_torch_data._shipped.chunks.extension import ARROW_ERRORS, arrow_type, unwrapped
from dask_torch_data._sources import inputs
from dask_torch_data._sources.chunked import Chunked, RowRequest
from dask_torch_data._sources.source import Fetched, Plan, Source
from dask_torch_data._stores.base import ChunkBackend

if TYPE_CHECKING:
    import dask.dataframe as dd
    import pandas as pd

Frame: TypeAlias = "pd.DataFrame | pd.Series | dd.DataFrame | dd.Series"


class Table(Chunked):
    """A DataFrame with these column ``labels``, or a Series if they are ``None``."""

    origin: Origin
    _places: list[int] | None = None  # of its columns among those of a chunk, if it has only some

    def __init__(
        self,
        backend: ChunkBackend,
        label: str,
        first: int,
        sizes: Sequence[Sequence[int]],
        columns: list[Column],
        labels: tuple[Hashable, ...] | None,
    ) -> None:
        super().__init__(backend, label, first, sizes, columns, labels)
        if labels is not None and (not labels or len(self.dtypes) < len(labels)):
            raise ValueError(
                f"A DataFrame's row is a dict, so it needs columns with distinct labels, but "
                f"{label} has {list(labels)}. Select or rename its columns."
            )

    @property
    def subjects(self) -> list[str]:
        if self._labels is None:
            return [f"The series {self.label}"]
        return [f"Column {name!r} of {self.label}" for name in self._labels]

    @property
    def form(self) -> object:
        return super().form, self._places

    def select(self, labels: Sequence[Hashable]) -> Table:
        """Return a table of some of the columns, in this order, that reads the same chunks."""
        assert self._labels is not None and self._places is None
        if tuple(labels) == self._labels:
            return self
        places = [self._labels.index(label) for label in labels]
        table = copy.copy(self)
        table._places, table._labels = places, tuple(labels)
        table.columns = [self.columns[place] for place in places]
        table.dtypes = {label: self.dtypes[label] for label in labels}
        # The sizes of rows are known only for all columns together, so this is an upper bound.
        least = sum(column.row_bytes for column in table.columns)
        left_out = sum(column.row_bytes for column in self.columns) - least
        table.row_bytes = max(self.row_bytes - left_out, 0)
        table._usual_size = max(self._usual_size - left_out, 0)
        if not any(column.layout[0].hasobject for column in table.columns):
            table.row_bytes = table._usual_size = least
            table._uneven_sizes = None
        return table

    def places_of(self, label: Hashable) -> list[int] | None:
        place = list(self.dtypes).index(label)
        return [self._places[place] if self._places else place]

    def plan_tile(self, rows: np.ndarray, tile: int, buffers: BufferPool) -> Plan:
        request = RowRequest(
            *self.locate(rows), self.columns, self.subjects, buffers, from_array=False
        )
        request.places = self._places
        return Plan([request], lambda: Fetched(self._batch_of(request.result()), request.where()))

    def contents(self) -> object:
        return super().contents(), self._places

    def _chunk_of(self, columns: Sequence[Array | Computed], tile: int) -> object:
        return columns if self._places is None else dict(zip(self._places, columns, strict=True))


class Origin:
    """What pairing needs to know of the frame behind a table. It keeps none of its data alive.

    Attributes
    ----------
    index : pandas.Index
        An empty index like the table's.
    divisions, declared : tuple or None
        The divisions as computed, and as the frame gave them before. They are ``None`` for a
        frame that is shuffled when computed, since it may have others each time.
    root_name : str or None
        The name of the step that the frame's partitions come from.
    unjoined : Dask frame or None
        The frame itself, if Dask joined its partitions into fewer ``chunks`` to read them.
    name, files
        For errors: a series' name, and the lazy table of files that it is a column of.
    """

    divisions: tuple[Hashable, ...] | None = None
    declared: tuple[Hashable, ...] | None = None
    root_name: str | None = None
    unjoined: Frame | None = None
    files: dd.DataFrame | None = None

    def __init__(self, data: Frame, chunks: int) -> None:
        self.name = data.name if data.ndim == 1 else None
        if not dask.is_dask_collection(data):
            self.index = data.index[:0].copy(deep=True)
            return
        from dask_torch_data._compat import alignment  # which imports dask.dataframe

        self.index = graph_compat.meta_of(data).index
        self.files = alignment.files_beside(data)
        if (root := alignment.root_of(data)) is not None:
            self.root_name = alignment.root_name_of(root)
            self.divisions, self.declared = alignment.untuned_divisions(data), data.divisions
            if len(self.divisions) - 1 > chunks:
                self.unjoined = data

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "unjoined": None, "files": None}


class TableColumns:
    """A DataFrame or its name, and the ``labels`` of the columns to read, or ``None`` for all."""

    def __init__(self, table: Frame | str, labels: Iterable[Hashable] | None) -> None:
        if isinstance(labels, str | bytes | Set) or not isinstance(labels, Iterable | None):
            raise TypeError(
                f"columns must be a list of labels, but it is {labels!r:.80}. "
                "Pass a list, such as ['text'], even for one column."
            )
        self.source, self.labels = table, None if labels is None else list(labels)
        if self.labels is not None and not 0 < len(self.labels) == len(set(self.labels)):
            raise ValueError(
                f"columns must name one or more columns, each once, but it is {self.labels}. "
                "To read all of them, leave it out."
            )

    def to_open(self, data: Frame, label: str) -> Frame:
        """Return the table, without the other columns if that saves work and makes no copy.

        A table that is on the cluster already is opened whole, and `view` then selects from it.
        """
        if not ((inputs.is_pandas(data) or inputs.is_dask_frame(data)) and data.ndim == 2):
            raise TypeError(
                f"from_table needs a DataFrame, but {label} is a {type(data).__name__}. To get "
                "dicts from arrays or Series, pass a mapping, as in DaskDataset({'x': source})."
            )
        if self.labels is None:
            return data
        known = list(data.columns)
        for one in self.labels:
            if one not in known:
                nearest = difflib.get_close_matches(repr(one), list(map(repr, known)), 8, 0)
                raise ValueError(
                    f"columns must be among the table's, but {label} has no column {one!r}. "
                    f"Choose one that it has, such as {', '.join(nearest)}."
                )
        is_persisted = dask.is_dask_collection(data) and not Recipe.of([data]).graph
        return data if is_persisted else data[self.labels]

    def view(self, table: Source) -> Source:
        assert isinstance(table, Table)
        return table if self.labels is None else table.select(self.labels)


def refuse_if_changed(data: object, label: str) -> None:
    """Raise if this is a Dask frame that would not have the values that it is made from."""
    if inputs.is_dask_frame(data):
        readers.refuse_if_changed(data, label)


def to_publish(data: Any, label: str) -> Any:
    """Return equal data that Dask can hold. It fails on Arrow's views and runs, for example."""
    refuse_if_changed(data, label)
    if not inputs.is_pandas(data):
        return data
    if data.ndim == 1:
        return _held_by_dask(data, label)
    table = data.copy(deep=False)
    for number, (name, column) in enumerate(data.items()):
        if (held := _held_by_dask(column, f"column {name!r} of {label}")) is not column:
            table.isetitem(number, held.array)
    return table


def _held_by_dask(column: pd.Series, label: str) -> pd.Series:
    if _dask_can_hold(column):
        return column
    plain = type(column)(unwrapped(column), index=column.index, name=column.name)
    if not _dask_can_hold(plain):
        raise TypeError(
            f"Dask can hold only types that pandas supports, but {label} has {column.dtype}. "
            "Convert it to objects, or leave it out."
        )
    return plain


def _dask_can_hold(column: pd.Series) -> bool:
    if arrow_type(column) is None:
        return True
    try:  # Dask does both
        column.memory_usage(deep=True)
        column.array.__arrow_array__()[:1].take(np.arange(0))
    except ARROW_ERRORS:
        return False
    return True
