"""The stored rows of one or more batches, how a dataset arranges them, and their types."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import toolz

from dask_torch_data._read.collate import check_fields
from dask_torch_data._read.padding import Padding, Path
from dask_torch_data._read.reader import DatasetReader
from dask_torch_data._shipped import batching
from dask_torch_data._shipped.batching import Batch
from dask_torch_data._shipped.chunks.columns import Column
from dask_torch_data._shipped.chunks.dtypes import exactly_as, promoted
from dask_torch_data._shipped.chunks.extension import objects
from dask_torch_data._shipped.chunks.ragged import Ragged
from dask_torch_data._sources.source import Fetched, Nested

INDEX = "index"  # the key of a row's number

Origin = Literal["ahead", "fetch", "staged"]

# What a fetch gave: for each dataset, the places of its rows, and each source's part of them.
FetchedRows = dict[DatasetReader, tuple[np.ndarray | None, list[Fetched]]]

# For each dataset, the place of each of its staged indices, and those rows.
_staged: contextvars.ContextVar[tuple[dict[DatasetReader, dict[int, int]], Rows] | None] = (
    contextvars.ContextVar("staged", default=None)
)


class Member(Protocol):
    """What reading needs of a ``DaskDataset``."""

    transform: Callable[..., object] | None
    batch_transform: Callable[..., object] | None
    _format: RowFormat
    _reader: DatasetReader


class Part(NamedTuple):
    """One member's rows in a batch: their ``places`` there, and their ``indices`` in the member.

    The ``reader`` is the member's own, unless it stands for many members that are alike.
    """

    member: Member
    reader: DatasetReader
    places: np.ndarray
    indices: np.ndarray


class Wanted(NamedTuple):
    """One dataset's rows in a fetch. It has no ``places`` if they are all of them."""

    reader: DatasetReader
    places: np.ndarray | None
    indices: np.ndarray


class Rows(dict[DatasetReader, list[Batch]]):
    """For each Dask dataset, one batch for each of its sources. They belong to the caller."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin

    def copy(self) -> Rows:
        rows = Rows(self.origin)
        rows.update(self)
        return rows

    def take(self, picks: Mapping[DatasetReader, np.ndarray]) -> Rows:
        """Return a copy of some rows of some datasets."""
        rows = Rows(self.origin)
        for reader, own in picks.items():
            rows[reader] = [batching.take(batch, own) for batch in self[reader]]
        return rows

    @classmethod
    def of(cls, fetched: FetchedRows, start: int, stop: int, origin: Origin) -> Rows:
        """Take consecutive rows of a fetch. Each row may be taken only once."""
        rows = cls(origin)
        for reader, (places, sources) in fetched.items():
            first, last = (start, stop) if places is None else places.searchsorted([start, stop])
            if first < last or start == stop:
                rows[reader] = [source.cut(first, last) for source in sources]
        return rows

    @classmethod
    def joined(cls, parts: Sequence[Rows]) -> Rows:
        rows = cls(parts[0].origin)
        for reader in {reader: None for part in parts for reader in part}:
            own = [part[reader] for part in parts if reader in part]
            rows[reader] = list(map(batching.join, zip(*own, strict=True)))
        return rows

    @classmethod
    def staged(cls, wanted: Sequence[Wanted]) -> Rows | None:
        """Return these rows if all belong to a batch of an outer dataset that is being made."""
        if not (wanted and (staged := _staged.get())):
            return None
        places, rows = staged
        picks = {}
        with contextlib.suppress(KeyError):
            for reader, _, indices in wanted:
                picks[reader] = np.array([places[reader][row] for row in indices.tolist()])
            return rows.take(picks)
        return None

    @contextlib.contextmanager
    def staging(self, indices: Mapping[DatasetReader, np.ndarray]) -> Iterator[None]:
        """Answer this thread's reads from these rows, which have these ``indices``."""
        outer_places, outer_rows = _staged.get() or ({}, Rows("staged"))
        places, rows = outer_places.copy(), outer_rows.copy()
        for reader, own in indices.items():
            places[reader] = {row: place for place, row in enumerate(own.tolist())}
            rows[reader] = self[reader]
        token = _staged.set((places, rows))
        try:
            yield
        finally:
            _staged.reset(token)


@dataclasses.dataclass
class RowFormat:
    """How a dataset and its subsets arrange their sources.

    Attributes
    ----------
    keys : tuple or None
        Those of a row that is a dict.
    is_table : bool
        Whether a row is the dict of its one source's columns.
    variables : sequence of tuple
        Those of each source, if any is an ``xarray.Dataset`` that is a dict within a row.
    types : frozenset or None
        Each column's type, once a concatenation has needed it.
    """

    keys: tuple[Hashable, ...] | None
    is_table: bool
    variables: Sequence[tuple[Hashable, ...]]
    with_index: bool
    padding: Padding = dataclasses.field(default_factory=Padding)
    types: frozenset[tuple[Path, _Type]] | None = None

    def arranged(self, batches: list[Any]) -> Any:
        """Return the sources' batches as a tuple, or as a dict for a mapping or a table."""
        added = (*(() if self.padding.lacks_masks(batches) else self.padding.masks), INDEX)
        if self.variables:
            rest = iter(batches)
            dicts = [_as_dict(names, rest) for names in self.variables]
            batches = [*(own.get(None, own) for own in dicts), *rest]
        if self.is_table:
            return {**batches[0], **dict(zip(added, batches[1:], strict=False))}
        if self.keys is None:
            return tuple(batches)
        return _as_dict((*self.keys, *added), batches)


def _as_dict(keys: Sequence[Hashable], batches: Iterable[object]) -> dict[Hashable, object]:
    found: dict[Hashable, Any] = {}
    for key, batch in zip(keys, batches, strict=False):
        if type(key) is Nested:
            found.setdefault(key.outer, {})[key.inner] = batch
        else:
            found[key] = batch
    return found


@dataclasses.dataclass(frozen=True)
class _Type:
    dtype: np.dtype | None  # of the numbers, if that is what every member has
    is_ragged: bool


class CommonTypes:
    """One type for each column of the members that have no transform. Of others, none is known."""

    def __init__(self, members: Iterable[Member]) -> None:
        known = [one for one in members if not (has_transform(one) or one._reader.rows.mapped)]
        self._formats = {one._reader: one._format for one in known}
        kinds = set(map(_types_of, known))
        self._names = [{".".join(map(str, path)): None for path, _ in kind} for kind in kinds]
        self._wanted = {
            path: _common([one for _, one in columns])
            for path, columns in toolz.groupby(0, frozenset().union(*kinds)).items()
            if len(columns) > 1
        }

    def check_columns(self) -> None:
        """Refuse members that cannot be in one batch."""
        check_fields(self._names)

    def convert(self, rows: Rows) -> None:
        wanted = self._wanted
        for reader in rows.keys() & self._formats if wanted else ():
            columns = _by_path(self._formats[reader].arranged(rows[reader]))
            new = {id(one): _as(one, wanted[path], path) for path, one in columns if path in wanted}
            replace = functools.partial(batching.apply, lambda one, new=new: new.get(id(one), one))
            rows[reader] = list(map(replace, rows[reader]))


def has_transform(member: Member) -> bool:
    return not (member.transform is member.batch_transform is None)


def _types_of(member: Member) -> frozenset[tuple[Path, _Type]]:
    if member._format.types is None:
        reader = member._reader
        empty = [source.cut(0, 0) for source in reader.fetch(np.empty(0, np.int64))]
        types = []
        for batch, source in itertools.zip_longest(empty, reader.rows.sources):
            lists = source.lists if source else {}
            columns = batch if isinstance(batch, dict) else {None: batch}
            own = {label: _type_of(one, lists.get(label)) for label, one in columns.items()}
            types.append(own if isinstance(batch, dict) else own[None])
        member._format.types = frozenset(_by_path(member._format.arranged(types)))
    return member._format.types


def _by_path(batch: object, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(batch, Mapping | tuple):
        for key, field in batch.items() if isinstance(batch, Mapping) else enumerate(batch):
            yield from _by_path(field, (*path, key))
    else:
        yield path, batch


def _type_of(column: Any, lists: Column | None) -> _Type:
    is_ragged = lists is not None and column.dtype == object
    dtype = lists[1] if lists and is_ragged else column.dtype
    return _Type(dtype if dtype.kind in "biufcmM" else None, is_ragged)


def _common(types: list[_Type]) -> _Type:
    dtypes = {one.dtype for one in types if one.dtype is not None}
    are_numbers = all(one.dtype is not None for one in types)
    return _Type(promoted(dtypes) if are_numbers else None, any(one.is_ragged for one in types))


def _as(column: Any, wanted: _Type, path: Path) -> object:
    def exactly(values: np.ndarray) -> np.ndarray:
        dtype = values.dtype if wanted.dtype is None else wanted.dtype
        if (same := exactly_as(values, dtype)) is not None:
            return same
        raise ValueError(
            f"The members of a concatenation share one type for each column, but some values of "
            f"column {path[-1]!r} would change as {wanted.dtype}. Give it one type in all members."
        )

    if wanted.dtype is None and column.dtype == object:
        return column
    if type(column) is Ragged:
        rows = column.packed()
        return Ragged.of_lengths(exactly(rows.values), rows.lengths, rows.row_type, rows.missing)
    if batching.is_sparse(column):
        return type(column)((exactly(column.data), column.indices, column.indptr), column.shape)
    if column.dtype == object:  # lists of lists
        return objects([row if row is None else exactly(np.asarray(row)) for row in column])
    return objects(exactly(column)) if wanted.is_ragged and column.ndim > 1 else exactly(column)
