"""The dataset, and datasets joined end to end."""

from __future__ import annotations

import copy
import functools
import os
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Sized
from typing import Any, Self, TypeVar

import numpy as np
from dask.utils import format_bytes
from numpy.typing import ArrayLike
from torch.utils.data import ConcatDataset, Dataset, Subset

from dask_torch_data import _html, _indexing
from dask_torch_data._cluster.client import ClientLike
from dask_torch_data._compat import frameworks, torch
from dask_torch_data._errors import blame
from dask_torch_data._order.steps import Steps, as_rows
from dask_torch_data._read import batch
from dask_torch_data._read.blame import describe_row, set_row
from dask_torch_data._read.collate import Collated
from dask_torch_data._read.follower import follow
from dask_torch_data._read.handover import pack
from dask_torch_data._read.padding import MaskOption, Padding, PaddingOption, check_padding
from dask_torch_data._read.reader import DatasetReader, readable, selection_of
from dask_torch_data._read.rows import INDEX, FetchedRows, RowFormat, Rows
from dask_torch_data._read.view import View, is_plain, plain, reader_of, walk
from dask_torch_data._shipped import batching
from dask_torch_data._sources import labelled
from dask_torch_data._sources.alike import check_dataset
from dask_torch_data._sources.cache import Cache, checked_setting
from dask_torch_data._sources.opening import open_sources
from dask_torch_data._sources.row_reader import RowReader
from dask_torch_data._sources.table import TableColumns
from dask_torch_data._stats import Stats
from dask_torch_data._templates import described, render

T = TypeVar("T")
Transform = Callable[..., object]  # of a row or a batch, and of ``rng`` if it asks for that
Index = ArrayLike | slice

_INHERIT: Any = ...

_MOST_SHOWN = 20  # members


class Indexed(Dataset[Any]):
    """A dataset that is read through a `View` of itself."""

    @plain
    def __getitem__(self, index: Index) -> Any:
        form = batch.ONE_ROW if _indexing.is_single(index) else batch.STACKED
        return _read(self._view(), index, form)

    @plain
    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Return a list of rows, fetched together."""
        fetcher = torch.fetcher_that_collates()
        if fetcher and (ready := self._ready(indices)):
            return ready  # type: ignore[return-value]  # only default_collate sees this tuple
        view, given = self._view(), list(indices) if type(indices) is tuple else indices
        if not is_plain(self, ["__getitem__"]):
            rows = as_rows([given], view.length) if reader_of(self) else None
            if rows is None:  # its indices are not our rows
                return [self[index] for index in given]
            return _read(view, rows, batch.ROWS, lambda part: [self[i] for i in given[part]])
        if not fetcher:
            return _read(view, given, batch.ROWS)
        collated = _read(view, given, batch.COLLATED)
        if torch.returns_to_the_parent(fetcher):
            return [Collated([pack(collated)])]
        self._make_ready(view, len(indices))
        return [Collated([collated])]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        raise NotImplementedError

    def _view(self) -> View:
        return View(self, inside=True)

    def _make_ready(self, view: View, size: int) -> None:
        """Have the followers collate the next batches of this size, if they can."""

    def _ready(self, indices: Sequence[int]) -> Sequence[Collated] | None:
        """Return the batch if a follower has collated it already."""
        return None


class DaskDataset(Indexed):
    """Rows of arrays and tables that live in a Dask cluster, for any ``DataLoader``.

    ``ds[i]`` is a tuple with one NumPy value for each source, or a dict for a mapping of sources.
    A list, slice or mask gives the same structure holding whole batches. What a read returns
    belongs to the caller.

    Parameters
    ----------
    *sources
        Names, Dask collections, xarray objects, `windows`, or arrays, tensors and pandas objects
        in memory; or one mapping of those. They pair by position along axis 0. An
        ``xarray.Dataset``, or its windows, gives a dict, which is the whole row if it is alone.
    client : Client, cluster, address or scheduler file, optional
        By default the current client, then ``DASK_SCHEDULER_ADDRESS``. With no cluster, Dask
        collections are computed on local threads.
    transform : callable, optional
        Applied to each row, on every read. Either transform gets a ``numpy.random.Generator``
        if it has a required parameter named ``rng``.
    batch_transform : callable, optional
        Applied first, once to each batch, which is much faster. It must keep the length.
    persist : bool, optional
        ``False`` loads chunks on demand. By default a name stays as it was published, and other
        sources are computed now, together.
    with_index : bool, default False
        Add each row's number as an int64, last in a tuple or as ``"index"`` in a dict. It is added
        before the transforms, which get it and should pass it on. A subset gives the numbers of
        the dataset that it was taken from, and `concat` counts on through its members.
    padding : number or mapping, optional
        A fill value for every column of ragged lists, or a mapping of column to fill value. Those
        columns come as one array, padded at the end to the batch's longest list, before the
        transforms. A column goes by its label in a table, and else by its source's key or position.
    mask : str or mapping, optional
        The name of a boolean array to add, which is false where ``padding`` has filled a row. It
        follows the rows' real lengths, whatever their values. For columns whose lengths differ from
        each other, map each to its mask's name. In a tuple, masks come after the sources.
    cache : "auto", bool or directory, default "auto"
        Whether to keep chunks on this host, where all of the user's processes share them, up to
        ``torch-data.cache-limit``. ``"auto"`` keeps persisted data that fits, from the second epoch
        on. ``True`` keeps as many chunks as fit from the first read, and on-demand ones as they
        were first computed. A directory does the same on that disk.
    """

    def __init__(
        self,
        *sources: object,
        client: ClientLike = None,
        transform: Transform | None = None,
        batch_transform: Transform | None = None,
        persist: bool | None = None,
        with_index: bool = False,
        padding: PaddingOption = None,
        mask: MaskOption = None,
        cache: bool | str | os.PathLike[str] = "auto",
    ) -> None:
        if with_index not in (True, False):
            raise TypeError(f"with_index must be True or False, but it is {with_index!r}.")
        if persist not in (None, True, False):
            raise TypeError(f"persist must be True, False or None, but it is {persist!r}.")
        check_padding(padding, mask)
        setting = checked_setting(cache)
        self._set_transforms(transform, batch_transform)
        keys: tuple[Hashable, ...] | None = None
        if len(sources) == 1 and isinstance(sources[0], Mapping):
            check_dataset(sources[0])
            named = (
                labelled.variables(sources[0]) if labelled.is_dataset(sources[0]) else sources[0]
            )
            keys, sources = tuple(named), tuple(named.values())
        if not sources:
            raise ValueError(
                "A dataset needs at least one source, but got none. Pass a name or an array."
            )
        labels = [f"source {key!r}" for key in keys or range(len(sources))]
        if is_table := isinstance(sources[0], TableColumns):
            labels = ["the table"]
        persist = None if persist is None else bool(persist)
        given = list(zip(labels, sources, strict=True))
        by_argument = open_sources(given, client, persist, setting not in ("auto", False))
        opened = [source for own in by_argument for source in own.values()]
        # An xarray Dataset is a mapping if it is the only source, and a dict within a row if not.
        variables = [tuple(own) for own in by_argument]
        if all(own == (None,) for own in variables):
            variables = []
        elif keys is None and len(variables) == 1:
            keys = variables.pop()
        self._format = RowFormat(keys, is_table, variables, bool(with_index))
        rows = RowReader(opened, with_index=bool(with_index), cache=Cache(opened, setting))
        self._adopt(DatasetReader(rows))
        try:
            rows.cache.open_early()
            own = [*opened[0].dtypes] if is_table else keys
            if with_index and INDEX in (own or ()):
                raise ValueError(
                    f"with_index=True adds the key {INDEX!r} to each row, but the rows have that "
                    "key already. Rename it, or leave it out."
                )
            padded = Padding.of(padding, opened, None if is_table else self._labels())
            taken = [*own, *[INDEX] * bool(with_index)] if own else len(sources)
            self._format.padding = padded.masking(mask, len(opened), taken, bool(with_index))
        except ValueError:
            self.close()
            raise

    @classmethod
    def from_table(
        cls, table: object, columns: Iterable[Hashable] | None = None, **options: Any
    ) -> Self:
        """Return a dataset whose rows and batches are dicts of a table's columns.

        Hugging Face's ``Trainer`` and collators take such a dataset as it is.

        Parameters
        ----------
        table : str or DataFrame
            A published name, or a Dask or pandas DataFrame. A table that is in the cluster's
            memory is read where it is, with no second copy.
        columns : list, optional
            The columns to read, in this order. No others are sent. By default, all of them.
        **options
            As for `DaskDataset`.

        Examples
        --------
        >>> reviews = DaskDataset.from_table("reviews", ["input_ids", "label"])
        >>> reviews[0]
        {'input_ids': array([17, 4, 92]), 'label': np.int64(1)}
        """
        return cls(TableColumns(table, columns), **options)

    def __len__(self) -> int:
        frameworks.refuse_to_lose_the_sampler()
        return len(self._reader.rows)

    def __add__(self, other: Dataset[object]) -> BatchedConcatDataset:
        return BatchedConcatDataset([self, other])

    def prefetch(self, indices: Index) -> None:
        """Start fetching rows in the background, and return at once.

        Later reads of them, in any order, need no request. The rows of the last two calls are
        kept, and of earlier ones up to ``torch-data.prefetch-limit``.
        """
        self._reader.prefetch(indices)

    def subset(
        self,
        rows: Index,
        *,
        transform: Transform | None = _INHERIT,
        batch_transform: Transform | None = _INHERIT,
    ) -> Self:
        """Return a dataset of the rows that a slice, mask or indices select, sharing the data.

        Transforms are inherited unless given; ``None`` removes one.
        """
        reader = self._reader
        reader.check_open()
        _indexing.refuse_single(rows)
        subset = object.__new__(type(self))
        vars(subset).update(vars(self))
        subset._adopt(DatasetReader(reader.rows.subset(selection_of(rows, len(reader), [reader]))))
        subset._set_transforms(
            self.transform if transform is _INHERIT else transform,
            self.batch_transform if batch_transform is _INHERIT else batch_transform,
        )
        return subset

    def stats(self, *, workers: bool = False) -> Stats:
        """Return what this dataset has done in this process, and with ``workers`` in its loaders'.

        Print the result to see where the time went, and what to change.
        """
        return self._reader.counters.snapshot(workers=workers)

    def close(self) -> None:
        """Free connections, buffers and the hold on the data. No other dataset is affected."""
        self._reader.close()

    def __copy__(self) -> Self:
        return self.subset(slice(None))

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._adopt(self._reader)

    def __repr__(self) -> str:
        rows = self._reader.rows
        parts = [f"{len(rows):,} rows"]
        for source in rows.sources:
            holds = source.dtypes.get(None) or f"{len(source.dtypes)} columns"
            parts.append(f"{source.label} {holds}{list(source.shape[1:]) or ''}")
        nbytes = len(rows) * sum(source.row_bytes for source in rows.sources)
        parts.append(format_bytes(round(nbytes)) + (" on demand" if rows.on_demand else ""))
        return f"<{type(self).__name__}: {', '.join(parts + ['closed'] * self._reader.closed)}>"

    def _repr_html_(self) -> str:
        has_transform = bool(self.transform or self.batch_transform)
        return _html.view(self, self._reader, self._labels(), has_transform)

    def _labels(self) -> list[Hashable]:
        """Return the key or position of each array or table that is read."""
        variables = self._format.variables
        keys = self._format.keys or range(len(variables or self._reader.rows.sources))
        pairs = zip(keys, variables or [(None,)] * len(keys), strict=True)
        return [key if name is None else f"{key}: {name}" for key, own in pairs for name in own]

    def _adopt(self, reader: DatasetReader) -> None:
        self._reader = reader
        weakref.finalize(self, reader.close)

    def _set_transforms(
        self, transform: Transform | None, batch_transform: Transform | None
    ) -> None:
        batch.check_functions(transform=transform, batch_transform=batch_transform)
        self.transform, self.batch_transform = transform, batch_transform

    def _make_ready(self, view: View, size: int) -> None:
        if batch.can_make_several(view) and not view.has_functions:
            for follower in self._reader.followers.copy().values():
                follower.make_ready(size, functools.partial(_collated, view))

    def _ready(self, indices: Sequence[int]) -> Sequence[Collated] | None:
        if self.transform is self.batch_transform is None:
            index_bytes = _indexing.as_bytes(indices)
            for follower in self._reader.followers.copy().values():
                if ready := follower.take_ready(index_bytes):
                    self._reader.counters.count_batch(len(indices))
                    return ready
        return None


def concat(
    datasets: Iterable[Sized | Dataset[object]] | Mapping[str, Sized | Dataset[object]],
) -> BatchedConcatDataset:
    """Join datasets end to end, as ``a + b`` does. Nothing is copied.

    The result is a ``ConcatDataset`` that reads by batches, and has the indexing, ``subset``,
    ``stats`` and ``close`` of a `DaskDataset`. Members may be any datasets with a length.

    A mapping gives the members names. ``proportions`` can then be a mapping too, and the mixture
    may change at a resume.

    Members that were opened with ``with_index=True`` give each row's number in the concatenation,
    whatever number it has in the member. Torch's own ``ConcatDataset`` leaves the members' numbers.

    A column has one type in every batch, which holds the values of all members that have no
    transform. A value that would change is an error, and so is a column that only some have.

    `DaskDataLoader` reads 16 or more members as one dataset, which is much faster, if they are
    persisted arrays or tables of equal types with no transform or ``with_index``. The first
    member's ``stats`` then count for all.
    """
    names: tuple[str, ...] = ()
    if isinstance(datasets, Mapping):
        names, datasets = tuple(datasets), list(datasets.values())
    if not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"A member's name must be a string, since states keep it, but the names are "
            f"{names!r:.80}. Convert them with str."
        )
    members: Any = None if isinstance(datasets, Dataset | str) else list(datasets)
    if not members or not all(map(_is_dataset, members)):
        raise (ValueError if members == [] else TypeError)(
            f"concat needs a list of one or more datasets, but got {datasets!r:.80}. "
            "Open each name or array with DaskDataset, and pass those in a list."
        )
    joined = BatchedConcatDataset(members)
    joined.names = names
    return joined


class BatchedConcatDataset(Indexed, ConcatDataset[Any]):
    """A ``ConcatDataset`` that reads a whole batch at once, not row by row."""

    names: tuple[str, ...] = ()  # of the members, if they came in a mapping
    _counts_rows = True  # for members with_index; a subset keeps the numbers of what is inside it
    _known_view: View | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_known_view": None}

    def __add__(self, other: Dataset[object]) -> BatchedConcatDataset:
        return BatchedConcatDataset([*self.datasets, other])

    def subset(self, rows: Index, **transforms: Transform | None) -> BatchedConcatDataset:
        """Return a dataset of the rows that a slice, mask or indices select, sharing the data.

        ``transform`` and ``batch_transform`` replace those of every member, as in
        `DaskDataset.subset`. It has its own statistics, and is closed separately.
        """
        _indexing.refuse_single(rows)
        view = self._view()
        chosen = _indexing.compose(range(len(self)), selection_of(rows, len(self), view.readers))
        others = [one for one in view.others if not isinstance(one, DaskDataset)]
        if transforms and others:
            raise TypeError(
                f"Only a DaskDataset has transforms, but one member is a "
                f"{type(others[0]).__name__}. Leave out {' and '.join(transforms)}."
            )
        own = {id(one): one.subset(slice(None), **transforms) for one in self._dask_members()}
        whole = walk(
            self,
            lambda one: own.get(id(one), one),
            lambda one, inner: _copy_with(one, dataset=inner),
            lambda one, inner: _copy_with(one, datasets=inner),
        )
        subset = BatchedConcatDataset([Subset(whole, chosen)])  # type: ignore[arg-type]
        subset._counts_rows = False
        return subset

    def stats(self, *, workers: bool = False) -> Stats:
        """Return the sums of the Dask members' statistics. See `DaskDataset.stats`."""
        return Stats.total(one.stats(workers=workers) for one in self._dask_members())

    def close(self) -> None:
        """Close every Dask member."""
        for member in self._dask_members():
            member.close()

    def __repr__(self) -> str:
        datasets = len(self._view().starts) - 1
        return f"<{type(self).__name__}: {len(self):,} rows of {datasets:,} datasets>"

    def _repr_html_(self) -> str:
        whole: Any = self
        while not whole._counts_rows:  # a subset shows what it was taken from
            whole = whole.datasets[0].dataset
        members, rows = whole.datasets, len(whole)
        table: list[tuple[object, ...]] = [("member", "rows", "share", "dataset")]
        for name, one in zip(
            whole.names or range(len(members)), members[:_MOST_SHOWN], strict=False
        ):
            table.append((name, len(one), len(one) / max(rows, 1), described(one)))
        summary = f"{len(self):,} rows{f' of {rows:,}' * (whole is not self)}"
        notes = [f"and {len(members) - _MOST_SHOWN:,} more members"] * (len(members) > _MOST_SHOWN)
        return render("card", self, summary, table=table, notes=notes)

    def _view(self) -> View:
        """It is that of a copy, so that no reference cycle keeps the members open."""
        view = self._known_view
        if not (view and view.is_of(self)):
            view = View(_copy_with(self, datasets=list(self.datasets)), inside=True)
        self._known_view = view
        return view

    def _dask_members(self) -> list[DaskDataset]:
        view = self._view()
        return [one for one in (*view.members, *view.others) if isinstance(one, DaskDataset)]


def _read(view: View, index: object, form: batch.Form[T], ask: batch.Ask | None = None) -> T:
    for reader in view.readers[:1]:
        reader.check_open()
    length = view.length if isinstance(view.dataset, DaskDataset) else len(view.dataset)
    if type(index) is int and 0 <= index < length:  # as for each row of a subclass's batch
        indices = np.array([index])
    else:
        indices = readable(index, length, view.readers, view.row_bytes)
    if not len(indices):
        return _no_rows(view, indices, form)
    flat = view.flatten(indices)
    try:
        rows = _rows(view, indices, flat, form.is_for_a_loader)
        return batch.make_batch(view, indices, flat, rows, form, ask)
    except Exception as error:
        blame(error)  # this read may be inside a transform, whose row is then not at fault
        set_row(error, view, indices, flat)
        describe_row(error, view)
        raise


def _rows(view: View, indices: np.ndarray, flat: np.ndarray, by_loader: bool) -> Rows:
    wanted = view.by_reader(flat)
    if rows := Rows.staged(wanted):
        return rows
    key = batch.unplanned_key(len(indices)) if view.takes_rng else 0
    is_cached = all(reader.cache and reader.cache.has_all(own) for reader, _, own in wanted)
    if not (is_cached or batch.current_seeds.get()):  # our loader would have told it
        rows = follow(view, view.ours(flat), by_loader)
    rows = rows or view.fetch_now(flat, Steps.of_size(len(indices), indices, 0, key))
    rows.origin = "ahead" if is_cached else rows.origin
    for reader, _, own in wanted:
        reader.counters.count_batch(len(own))
        if rows.origin == "fetch" and len(flat) == 1 and not by_loader:
            reader.note_single_row()
    return rows


def _no_rows(view: View, indices: np.ndarray, form: batch.Form[T]) -> Any:
    if form is not batch.STACKED:
        return []
    if not (view.readers and view.is_plain):
        return batching.take(view.dataset[:1], indices)
    fetched: FetchedRows = {view.readers[0]: (None, view.readers[0].fetch(indices))}
    return batch.make_batch(view, indices, indices, Rows.of(fetched, 0, 0, "fetch"), form)


def _collated(view: View, flat: np.ndarray, rows: Rows) -> Iterable[Sequence[Collated]] | None:
    steps = Steps.of_size(flat.shape[1], flat.ravel())
    batches = batch.make_several(view, steps, steps.indices, rows)
    return None if batches is None else zip(map(Collated, zip(batches)))


def _is_dataset(thing: object) -> bool:
    return hasattr(thing, "__len__") and hasattr(thing, "__getitem__") and type(thing) is not str


def _copy_with(wrapper: T, **attributes: object) -> T:
    wrapper = copy.copy(wrapper)
    vars(wrapper).update(attributes)
    return wrapper
