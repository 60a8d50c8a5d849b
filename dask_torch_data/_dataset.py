"""The dataset."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from dask.utils import format_bytes
from torch.utils.data import Dataset

from dask_torch_data import _batches, _html, _indexing
from dask_torch_data._compat import frameworks
from dask_torch_data._compat.torch_loader import goes_to_default_collate, goes_to_the_parent
from dask_torch_data._concat import BatchedConcatDataset
from dask_torch_data._pipeline import stages
from dask_torch_data._pipeline.collate import Collated, collate_several, is_plain
from dask_torch_data._pipeline.group import ReaderGroup
from dask_torch_data._pipeline.packing import pack
from dask_torch_data._pipeline.padding import Padding, check_padding
from dask_torch_data._pipeline.read import Read, make_ready, take_ready
from dask_torch_data._pipeline.reader import DatasetReader
from dask_torch_data._sources.dimensions import check_dataset
from dask_torch_data._sources.opening import open_sources
from dask_torch_data._sources.row_reader import RowReader
from dask_torch_data._sources.table_columns import TableColumns
from dask_torch_data._stats import Stats

Transform = Callable[[Any], Any]

_INHERIT: Any = ...


class DaskDataset(Dataset[Any]):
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
    """

    _is_table = False  # whether a row is the dict of its one source's columns
    _padding = Padding()
    _variables: Sequence[tuple[Any, ...]] = ()  # of each source, if any is an `xarray.Dataset`

    def __init__(
        self,
        *sources: Any,
        client: Any = None,
        transform: Transform | None = None,
        batch_transform: Transform | None = None,
        persist: bool | None = None,
        with_index: bool = False,
        padding: Any = None,
    ) -> None:
        if with_index not in (True, False):
            raise TypeError(f"with_index must be True or False, but it is {with_index!r}.")
        if persist not in (None, True, False):
            raise TypeError(f"persist must be True, False or None, but it is {persist!r}.")
        check_padding(padding)
        self._set_transforms(transform, batch_transform)
        self._keys: tuple[Any, ...] | None = None
        if len(sources) == 1 and isinstance(sources[0], Mapping):
            check_dataset(sources[0])
            self._keys, sources = tuple(sources[0]), tuple(sources[0].values())
        if not sources:
            raise ValueError(
                "A dataset needs at least one source, but got none. Pass a name or an array."
            )
        labels = [f"source {key!r}" for key in self._keys or range(len(sources))]
        if isinstance(sources[0], TableColumns):
            self._is_table, labels = True, ["the table"]
        persist = None if persist is None else bool(persist)
        by_argument = open_sources(list(zip(labels, sources, strict=True)), client, persist)
        opened = [source for own in by_argument for source in own.values()]
        self._note_variables([tuple(own) for own in by_argument])
        self._adopt(DatasetReader(RowReader(opened, with_index=bool(with_index))))
        if with_index and stages.INDEX in (
            opened[0].dtypes if self._is_table else self._keys or ()
        ):
            self.close()
            raise ValueError(
                f"with_index=True adds the key {stages.INDEX!r} to each row, but the rows have "
                "that key already. Rename it, or leave it out."
            )
        try:
            keys = None if self._is_table else self._labels()
            self._padding = Padding.of(padding, opened, keys)
        except ValueError:
            self.close()
            raise

    @classmethod
    def from_table(cls, table: Any, columns: Iterable[Any] | None = None, **options: Any) -> Self:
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

    def __getitem__(self, index: Any) -> Any:
        indices = self._reader.select(index)
        batch = self._transformed(Read.of(self._group, indices))
        if _indexing.is_single(index):
            return stages.as_rows(self, batch)[0]
        if self.transform is None or not len(indices):
            return _batches.with_objects(batch)
        return _batches.stack(stages.as_rows(self, batch))

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Return a list of rows, fetched together."""
        if type(self).__getitem__ is not DaskDataset.__getitem__:
            return self._through_the_subclass(indices)
        reader, index_bytes = self._reader, _indexing.as_bytes(indices)
        as_stored = self.transform is None and self.batch_transform is None and not self._padding
        collates = goes_to_default_collate()
        if collates and as_stored and (ready := take_ready(reader, index_bytes)):
            reader.counters.count_batch(len(indices))
            return ready
        read = Read.expected(self._group, index_bytes) or self._read_batch(indices)
        batch = self._transformed(read)
        stages.count_if_slow(reader, read, by_row=not collates or self.transform is not None)
        if not collates:
            return stages.as_rows(self, batch)
        if goes_to_the_parent():
            return [Collated([pack(stages.collated(self, batch))])]
        if as_stored and all(map(is_plain, _batches.columns(batch))):
            make_ready(reader, len(read), self._collate_several)
        return [Collated([stages.collated(self, batch)])]

    def __add__(self, other: Dataset[Any]) -> BatchedConcatDataset:
        return BatchedConcatDataset([self, other])

    def prefetch(self, indices: Any) -> None:
        """Start fetching rows in the background, and return at once.

        Later reads of them, in any order, need no request. The rows of the last two calls are
        kept, and of earlier ones up to ``torch-data.prefetch-limit``.
        """
        self._reader.prefetch(indices)

    def subset(
        self,
        rows: Any,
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
        subset._adopt(DatasetReader(reader.rows.subset(reader.selection(rows))))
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        return self.subset(slice(None))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_group": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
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
        return _html.render(type(self).__name__, self._reader, self._labels(), has_transform)

    def _note_variables(self, variables: list[tuple[Any, ...]]) -> None:
        """A ``Dataset`` is a mapping if it is the only source, and a dict within a row if not."""
        if any(own != (None,) for own in variables):
            if self._keys is None and len(variables) == 1:
                self._keys = variables[0]
            else:
                self._variables = variables

    def _labels(self) -> list[Any]:
        """Return the key or position of each array or table that is read."""
        keys = self._keys or range(len(self._variables or self._reader.rows.sources))
        pairs = zip(keys, self._variables or [(None,)] * len(keys), strict=True)
        return [key if name is None else f"{key}: {name}" for key, own in pairs for name in own]

    def _adopt(self, reader: DatasetReader) -> None:
        self._reader, self._group = reader, ReaderGroup([reader])
        weakref.finalize(self, reader.close)

    def _set_transforms(self, transform: Transform | None, batch: Transform | None) -> None:
        for name, function in (("transform", transform), ("batch_transform", batch)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function or None, but it is {function!r}.")
        self.transform, self.batch_transform = transform, batch

    def _read_batch(self, indices: Any) -> Read:
        indices = self._reader.select(list(indices) if isinstance(indices, tuple) else indices)
        return Read.of(self._group, indices, by_loader=True)

    def _transformed(self, read: Read) -> Any:
        return stages.transformed(self, read.result()[self._reader], len(read))

    def _collate_several(self, batches: list[Any], count: int) -> Iterable[Any]:
        collated = collate_several(stages.structured(self, batches), count)
        return zip(map(Collated, zip(collated)))

    def _through_the_subclass(self, indices: Sequence[int]) -> list[Any]:
        if type(self).__len__ is not DaskDataset.__len__:  # so its indices are not our rows
            return [self[index] for index in indices]
        read = self._read_batch(list(indices))
        stages.count_if_slow(self._reader, read, by_row=True)
        with self._reader.staged(read.indices, self._padding.apply(read.result()[self._reader])):
            return [self[index] for index in indices]
