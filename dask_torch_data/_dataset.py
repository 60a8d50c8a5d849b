"""The dataset."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from dask.utils import format_bytes
from torch.utils.data import ConcatDataset, Dataset

from dask_torch_data import _batches, _indexing, _rows
from dask_torch_data._compat import frameworks
from dask_torch_data._compat.torch_loader import goes_to_default_collate, goes_to_the_parent
from dask_torch_data._context import Stats
from dask_torch_data._pipeline import packing
from dask_torch_data._pipeline.collate import Collated, collate_batch, collate_rows, collate_several
from dask_torch_data._pipeline.reader import Reader, closed_error
from dask_torch_data._sources.dimensions import check_dataset
from dask_torch_data._sources.opening import open_sources
from dask_torch_data._sources.row_reader import RowReader

Transform = Callable[[Any], Any]

_INHERIT: Any = ...


class DaskDataset(Dataset[Any]):
    """Rows of arrays and tables that live in a Dask cluster, for the stock ``DataLoader``.

    ``ds[i]`` is a tuple with one NumPy value for each source, or a dict for a mapping of sources.
    A list, slice or mask gives the same structure holding whole batches. What a read returns
    belongs to the caller.

    Parameters
    ----------
    *sources
        Names, Dask collections, ``xarray.DataArray`` objects, `windows`, or arrays, tensors and
        pandas objects in memory; or one mapping of those. They pair by position along axis 0.
    client : Client, cluster, address or scheduler file, optional
        By default the current client, then ``DASK_SCHEDULER_ADDRESS``. With no cluster, Dask
        collections are computed on local threads.
    transform : callable, optional
        Applied to each row, on every read.
    batch_transform : callable, optional
        Applied first, once to each batch, which is much faster. It must keep the length.
    persist : bool, optional
        ``False`` loads chunks on demand. By default a name stays as it was published, and other
        sources are computed now, together.
    """

    def __init__(
        self,
        *sources: Any,
        client: Any = None,
        transform: Transform | None = None,
        batch_transform: Transform | None = None,
        persist: bool | None = None,
    ) -> None:
        if persist not in (None, True, False):
            raise TypeError(f"persist must be True, False or None, but it is {persist!r}.")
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
        persist = None if persist is None else bool(persist)
        store = RowReader(open_sources(list(zip(labels, sources, strict=True)), client, persist))
        self._adopt(Reader(store, range(len(store))))

    def __len__(self) -> int:
        frameworks.refuse_to_lose_the_sampler()
        return len(self._reader.rows)

    def __getitem__(self, index: Any) -> Any:
        batch, size = self._finish(self._reader.read(index))
        if _indexing.is_single(index):
            return self._split(batch)[0]
        return _batches.stack(self._split(batch)) if self.transform is not None and size else batch

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Return a list of rows, fetched together."""
        if type(self).__getitem__ is not DaskDataset.__getitem__:
            return self._through_the_subclass(indices)
        reader = self._reader
        if not goes_to_default_collate():
            return self._split(self._finish(reader.read_list(indices))[0])
        as_stored = self.transform is None and self.batch_transform is None
        if as_stored and (ready := reader.ahead.take_ready(indices)):
            reader.counters.count_rows(len(indices))
            return ready
        for_the_parent = goes_to_the_parent()
        serve = self._collate_several if as_stored and not for_the_parent else None
        batch, _ = self._finish(reader.read_list(indices, serve))
        batch = collate_batch(batch) if self.transform is None else collate_rows(self._split(batch))
        return [Collated([packing.wrap(batch) if for_the_parent else batch])]

    def __add__(self, other: Dataset[Any]) -> ConcatDataset[Any]:
        from dask_torch_data._concat import BatchedConcatDataset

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
        if reader.closed:
            raise closed_error()
        if _indexing.is_single(rows):
            raise TypeError(
                f"A subset needs a slice, a mask or indices, but got the single value {rows!r}. "
                "For the first n rows, pass slice(n)."
            )
        selected = _indexing.compose(reader.rows, _indexing.as_indices(rows, len(reader.rows)))
        subset = self._twin(Reader(reader.store, selected))
        subset._set_transforms(
            self.transform if transform is _INHERIT else transform,
            self.batch_transform if batch_transform is _INHERIT else batch_transform,
        )
        return subset

    def stats(self) -> Stats:
        """Return ``rows``, ``bytes_fetched``, ``requests``, ``retries`` and ``wait_seconds``.

        They count this dataset's reads in this process, so not those of loader workers.
        """
        return self._reader.counters.snapshot()

    def close(self) -> None:
        """Free connections, buffers and the hold on the data. No other dataset is affected."""
        self._reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        return self.subset(slice(None))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._adopt(self._reader)

    def __repr__(self) -> str:
        store = self._reader.store
        parts = [f"{len(self._reader.rows):,} rows"]
        for source in store.sources:
            holds = source.dtypes.get(None) or f"{len(source.dtypes)} columns"
            parts.append(f"{source.label} {holds}{list(source.shape[1:]) or ''}")
        nbytes = len(self._reader.rows) * sum(source.row_bytes for source in store.sources)
        parts.append(format_bytes(round(nbytes)) + (" on demand" if store.pool else ""))
        return f"<{type(self).__name__}: {', '.join(parts + ['closed'] * self._reader.closed)}>"

    def _repr_html_(self) -> str:
        from dask_torch_data import _html

        return _html.render(self)

    def _adopt(self, reader: Reader) -> None:
        self._reader = reader
        weakref.finalize(self, reader.close)

    def _twin(self, reader: Reader) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._adopt(reader)
        return twin

    def _set_transforms(self, transform: Transform | None, batch: Transform | None) -> None:
        for name, function in (("transform", transform), ("batch_transform", batch)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function or None, but it is {function!r}.")
        self.transform, self.batch_transform = transform, batch

    def _finish(self, read: tuple[list[Any], int]) -> tuple[Any, int]:
        batches, size = read
        self._reader.counters.count_rows(size)
        batch = self._named(batches)
        if self.batch_transform is not None:
            given = list(_batches.columns(batch))
            batch = _batches.owned(_checked(self.batch_transform(batch), size), given)
        return batch, size

    def _named(self, batches: list[Any]) -> Any:
        return tuple(batches) if self._keys is None else dict(zip(self._keys, batches, strict=True))

    def _collate_several(self, batches: list[Any], count: int) -> Iterable[Any]:
        return zip(map(Collated, zip(collate_several(self._named(batches), count))))

    def _split(self, batch: Any) -> list[Any]:
        rows = _rows.split(batch)
        return list(map(self.transform, rows)) if self.transform is not None else rows

    def _through_the_subclass(self, indices: Sequence[int]) -> list[Any]:
        with contextlib.ExitStack() as stack:
            if type(self).__len__ is DaskDataset.__len__:  # or its indices are not our rows
                stack.enter_context(self._reader.staged(list(indices)))
            return [self[index] for index in indices]


def _checked(batch: Any, size: int) -> Any:
    if isinstance(batch, list):
        batch = tuple(batch)
    for column in list(_batches.columns(batch)) or [batch]:
        shape: Sequence[int] = getattr(
            column, "shape", (len(column),) if isinstance(column, list) else ()
        )
        if tuple(shape[:1]) != (size,):
            found = f"{shape[0]} rows" if len(shape) else f"a {type(column).__name__} with no rows"
            raise ValueError(
                f"batch_transform must keep a batch's length, but it turned {size} rows into "
                f"{found}. Return arrays, tensors or lists of that length, alone or in a tuple or "
                "dict. To leave rows out, use subset."
            )
    return batch
