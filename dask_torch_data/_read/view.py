"""A dataset, however it is nested, as its innermost members with their rows laid end to end."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from dask_torch_data import _indexing
from dask_torch_data._context import FetchContext
from dask_torch_data._errors import BLAMED, DaskTorchDataError, redacted
from dask_torch_data._read.reader import DatasetReader, JoinedReader
from dask_torch_data._shipped import batching
from dask_torch_data._sources.map_rows import Mapped
from dask_torch_data._sources.packed import lengths_of
from dask_torch_data._sources.row_reader import RowReader
from dask_torch_data._sources.source import Fetched
from dask_torch_data._sources.table import Table

T = TypeVar("T")
Lookup = Callable[[np.ndarray], np.ndarray]

# What a fetch gave: for each dataset, the places of its rows, and each source's part of them.
FetchedRows = dict[DatasetReader, tuple[np.ndarray | None, list[Fetched]]]

_MANY = 16  # members, from which going through them one by one takes most of the time

_plain_methods = {None, Subset.__getitem__, Subset.__getitems__, ConcatDataset.__getitem__}

_NAMES = ("path", "key")  # the columns of `read_files` and `read_tars`
_NOTE = "It was raised for "


def plain(method: T) -> T:
    """Mark a dataset's way of reading as one that a view may go round."""
    _plain_methods.add(method)  # type: ignore[arg-type]
    return method


def is_plain(dataset: Any, methods: Iterable[str] = ("__getitem__", "__getitems__")) -> bool:
    """Tell whether a dataset's class keeps the ways of reading of torch or of this package."""
    return all(getattr(type(dataset), name, None) in _plain_methods for name in methods)


def reader_of(dataset: Any) -> DatasetReader | None:
    """Return the reader of a ``DaskDataset``, unless it is a subclass with indices of its own."""
    reader = getattr(dataset, "__dict__", {}).get("_reader", dataset)  # a wrapper may forward names
    return reader if isinstance(reader, DatasetReader) and len(dataset) == len(reader) else None


def walk(
    dataset: Any,
    member: Callable[[Any], T],
    subset: Callable[[Subset[Any], T], T],
    concat: Callable[[ConcatDataset[Any], list[T]], T],
) -> T:
    """Compute a value for each innermost dataset, and combine those on the way out."""
    if isinstance(dataset, Subset) and hasattr(dataset.dataset, "__len__"):
        return subset(dataset, walk(dataset.dataset, member, subset, concat))
    if isinstance(dataset, ConcatDataset):
        return concat(dataset, [walk(one, member, subset, concat) for one in dataset.datasets])
    return member(dataset)


class Part(NamedTuple):
    """One member's rows in a batch: their ``places`` there, and their ``indices`` in the member."""

    member: Any
    reader: DatasetReader | None
    places: np.ndarray
    indices: np.ndarray


class View:
    """Maps a dataset's indices to *flat* ones, which count through its members, and fetches them.

    Parameters
    ----------
    inside : bool
        Whether one of the dataset's own methods is reading. It then reads as its base class does,
        and looks up only the indices that it needs in a ``Subset``'s list.

    Attributes
    ----------
    members : list
        The innermost datasets, each once. The Dask datasets come first, and have ``readers``.
    length : int
        The number of rows of the Dask datasets. No flat index from there on is fetched.
    is_plain : bool
        Whether no wrapper or Dask dataset is a subclass that reads in its own way.
    common_types : dict or None
        What `in_common_types` has found out.
    """

    on_demand = has_functions = takes_rng = False
    common_types: Any = None

    def __init__(self, dataset: Any, *, inside: bool = False) -> None:
        self.dataset, self.is_plain, self._inside = dataset, True, inside
        self.flatten: Lookup
        if inside and (reader := vars(dataset).get("_reader")):  # once for each read, so be quick
            self.members, self.readers, self.starts = [dataset], [reader], [0, len(reader)]
            self.flatten = np.asarray
        else:
            found: dict[int, Any] = {}
            walk(dataset, lambda one: found.setdefault(id(one), one), self._check, self._check)
            readers = {key: reader for key, one in found.items() if (reader := reader_of(one))}
            self.members = sorted(found.values(), key=lambda one: id(one) not in readers)
            self.readers = list(readers.values())
            for member in self.members[: len(readers)]:
                self._check(member)
            self.starts = [0, *itertools.accumulate(map(len, self.members))]
            self._start_of = dict(zip(map(id, self.members), self.starts, strict=False))
            self.flatten = walk(dataset, self._member, self._subset, self._concat)
        self.length, nbytes = self.starts[len(self.readers)], 0.0
        for rows in (reader.rows for reader in self.readers):
            self.on_demand |= rows.on_demand is not None
            self.has_functions |= bool(rows.mapped)
            self.takes_rng |= rows.takes_rng
            nbytes += len(rows) * rows.row_bytes
        self.row_bytes = nbytes / self.length if self.length else 1.0

    @functools.cached_property
    def numbers(self) -> Lookup:
        """Maps indices to places in the outermost concatenation that counts rows, or else to -1.

        Torch's ``ConcatDataset`` counts none, since its members cannot tell that they are in it.
        """

        def in_member(member: Any) -> Lookup:
            return lambda indices: np.full_like(indices, -1)

        def in_concat(concat: ConcatDataset[Any], inner: list[Lookup]) -> Lookup:
            counts_rows = getattr(concat, "_counts_rows", False)
            return np.copy if counts_rows else self._concat(concat, inner)

        return walk(self.dataset, in_member, self._subset, in_concat)

    def join_members(self) -> None:
        """Read many members as one if they differ only in their rows. Flat indices stay."""
        if len(self.readers) < max(len(self.members), _MANY) or not (self.is_plain and self.length):
            return
        forms = list(map(_form_of, self.members))
        if forms[0] and forms.count(forms[0]) == len(forms):
            self.members, self.starts = self.members[:1], [0, self.length]
            self.readers = [JoinedReader.of(self.readers)]

    def begin_epoch(self) -> None:
        for reader in self.readers:
            reader.begin_epoch()

    def split(self, flat: np.ndarray) -> list[Part]:
        """Return the part of each member that has any of these rows."""
        return [
            Part(self.members[n], self.readers[n] if n < len(self.readers) else None, places, own)
            for n, places, own in _indexing.split(self.starts, flat)
        ]

    def by_reader(self, flat: np.ndarray) -> list[tuple[DatasetReader, Any, np.ndarray]]:
        """Like `split`, for the Dask datasets alone. With one member, places are ``None``."""
        if len(self.members) == len(self.readers) == 1:
            return [(self.readers[0], None, flat)] if len(flat) else []
        return [(part.reader, *part[2:]) for part in self.split(flat) if part.reader]

    def ours(self, flat: np.ndarray) -> np.ndarray:
        """Leave out the rows of members that are not Dask datasets."""
        return flat if self.length == self.starts[-1] else flat[flat < self.length]

    def sizes(self, flat: np.ndarray, borders: np.ndarray) -> np.ndarray:
        """Return the bytes that each batch is expected to take."""
        sizes = np.zeros(len(flat))
        for reader, places, own in self.by_reader(flat):
            if np.isscalar(each := reader.rows.sizes(own)) and places is None:
                return np.multiply(np.diff(borders), each)
            sizes[... if places is None else places] = each
        return np.add.reduceat(sizes, borders[:-1])

    def fetch(
        self,
        flat: np.ndarray,
        seeds: np.ndarray | None,
        pool_bytes: int | None = None,
        cancelled: threading.Event | None = None,
    ) -> FetchedRows:
        """Fetch the Dask datasets' rows. A fetch in the background has an event that stops it."""
        fetched: FetchedRows = {}
        for reader, places, own in self.by_reader(flat):
            own_seeds = seeds if seeds is None or places is None else seeds[places]
            fetched[reader] = places, reader.fetch(own, own_seeds, pool_bytes, cancelled)
        return fetched

    def _check(self, dataset: Any, inner: Any = None) -> None:
        is_exempt = isinstance(dataset, DatasetReader) or (self._inside and dataset is self.dataset)
        self.is_plain &= is_exempt or is_plain(dataset)

    def _member(self, member: Any) -> Lookup:
        return _Shift(self._start_of[id(member)])

    def _subset(self, subset: Subset[Any], inner: Lookup) -> Lookup:
        length = len(subset.dataset)  # type: ignore[arg-type]
        is_listed = self.readers and not (self._inside or hasattr(subset.indices, "iloc"))
        chosen = indices_of(subset) if is_listed else None

        def look_up(indices: np.ndarray) -> np.ndarray:
            if chosen is None:
                rows = np.array([subset.indices[index] for index in indices.tolist()])
            else:
                rows = chosen.take(indices)
            if rows.dtype == bool:
                raise IndexError(
                    "A Subset's indices must be integers, but they are a mask. Pass "
                    "numpy.flatnonzero(mask), or call dataset.subset(mask)."
                )
            return inner(_indexing.as_array(_indexing.as_indices(rows, length)))

        return look_up

    @staticmethod
    def _concat(concat: ConcatDataset[Any], inner: list[Lookup]) -> Lookup:
        starts = [0, *concat.cumulative_sizes]
        shifts = {
            one.by - start if isinstance(one, _Shift) else None
            for one, start in zip(inner, starts, strict=False)
        }
        if len(shifts) == 1 and (shift := shifts.pop()) is not None:
            return _Shift(shift)

        def look_up(indices: np.ndarray) -> np.ndarray:
            flat = np.empty_like(indices)
            for number, places, own in _indexing.split(starts, indices):
                flat[places] = inner[number](own)
            return flat

        return look_up


@dataclasses.dataclass
class _Shift:
    by: int

    def __call__(self, indices: np.ndarray) -> np.ndarray:
        return indices + self.by if self.by else indices


def _form_of(member: Any) -> Any:
    """Return what must be equal for members to be read as one, or ``None`` if this cannot be."""
    reader, own = member._reader, member._format
    if reader.closed or not (member.transform is member.batch_transform is None):
        return None
    padding = repr((own.padding, own.padding.masks))
    return (form := reader.rows.form) and (form, own.keys, own.is_table, own.variables, padding)


_converted: weakref.WeakKeyDictionary[Any, tuple[list[Any], np.ndarray]] = (
    weakref.WeakKeyDictionary()
)


def indices_of(subset: Subset[Any]) -> np.ndarray:
    """Return a subset's indices as an array. A list is converted again only if it has changed."""
    indices = subset.indices
    if not isinstance(indices, list):
        return np.asarray(_indexing.as_array(indices))  # type: ignore[arg-type]
    known = _converted.get(subset)
    if known is None or known[0] != indices:
        known = _converted[subset] = indices.copy(), np.asarray(indices or np.empty(0, np.int64))
    return known[1]


def row_lengths(dataset: Any, column: Any = None) -> np.ndarray:
    """Return the stored length of each row's list in ``column``, or in the first column of lists.

    A column goes by its name in ``padding``. The type is small and unsigned, and the array may be
    shared, so do not change it.
    """
    return walk(
        dataset,
        lambda member: _of_member(member, column),
        lambda subset, lengths: lengths[indices_of(subset)],
        lambda _, parts: np.concatenate(parts),
    )


def _of_member(member: Any, column: Any) -> np.ndarray:
    if (reader := reader_of(member)) is None:
        raise TypeError(
            f"Lengths can be measured only in a DaskDataset, but this has rows of a "
            f"{type(member).__name__}. Pass lengths= an array with each row's length."
        )
    reader.check_open()
    known = []
    for key, source in zip(member._labels(), reader.rows.sources, strict=True):
        for label in source.lists:
            known.append(name := key if label is None else label)
            if column is None or name == column:
                lengths, rows = lengths_of(source, label), reader.rows.selection
                if not isinstance(rows, range):
                    return lengths[rows]
                return lengths[rows.start :: rows.step][: len(rows)]
    raise ValueError(
        "Lengths are measured in a column that holds lists of numbers, but "
        + (f"{column!r} is not one. Choose from {known}, or" if known else "there is none. So")
        + " pass lengths= an array with each row's length."
    )


def suspects(error: BaseException, view: View, flat: np.ndarray) -> list[int]:
    """Return the places in a batch of the rows that may have caused an error."""
    owner, rows = vars(error).get(BLAMED) or (0, ())
    places = []
    for part in view.split(flat):
        if part.reader and owner in map(id, (part.reader, *part.reader.rows.mapped)):
            own = part.indices if owner == id(part.reader) else _source_rows(part)
            places += part.places[np.isin(own, rows)].tolist()
    return places


def number(error: BaseException, view: View, indices: np.ndarray, flat: np.ndarray) -> None:
    """Give an error its ``row``, if that is one of these."""
    if len(rows := set(indices[suspects(error, view, flat)].tolist())) == 1:
        vars(error)["row"] = rows.pop()


def describe(error: BaseException, view: View) -> str | None:
    """Add the row's number and file to an error that has a ``row``, and return those words."""
    if not vars(error).get(BLAMED) or (row := vars(error).get("row")) is None:
        return None
    words = f"row {row} of the dataset"
    with contextlib.suppress(Exception):  # which must not hide the error itself
        words += _file_of(view.split(view.flatten(np.array([row])))[0])
    if type(error) is DaskTorchDataError:
        message = str(error).partition(f"\n{_NOTE}")[0]
        error.args = (f"{message.rstrip()}\n{_NOTE}{words}.",)
    else:  # an inner dataset may have given it another number
        notes = [one for one in getattr(error, "__notes__", ()) if not one.startswith(_NOTE)]
        vars(error)["__notes__"] = [*notes, f"{_NOTE}{words}."]
    return words


def detach(error: BaseException) -> None:
    """Keep only the text of a traceback. Its frames hold a batch, and the training loop."""
    if type(error) is not DaskTorchDataError:  # whose message has the function's traceback
        error.add_note(redacted("".join(traceback.format_exception(error))))
    error.__traceback__ = error.__cause__ = error.__context__ = None


def _source_rows(part: Part) -> np.ndarray:
    assert part.reader
    return _indexing.as_array(_indexing.compose(part.reader.rows.selection, part.indices))


def _file_of(part: Part) -> str:
    assert part.reader
    rows = _source_rows(part)
    sources = [one.base if isinstance(one, Mapped) else one for one in part.reader.rows.sources]
    tables = [one for one in sources if isinstance(one, Table)]
    for table in tables:
        for name in set(_NAMES) & {*table.dtypes, table.origin.name}:
            (fetched,) = RowReader([table]).read(rows, FetchContext())
            values: Any = batching.with_objects(fetched.cut(0, 1))
            return f", whose {name} is {(values[name] if name in table.dtypes else values)[0]!r}"
    for table in tables:
        if (files := table.origin.files) is not None and files.npartitions == len(table.chunks):
            name = next(name for name in _NAMES if name in files.columns)
            chunks, offsets = table.locate(rows)
            names = files[name].partitions[int(chunks[0]) - table.chunks.start]
            return f", whose {name} is {names.compute(scheduler='sync').iloc[offsets[0]]!r}"
    return ""
