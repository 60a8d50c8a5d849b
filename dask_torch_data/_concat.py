"""Datasets joined end to end."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset

from dask_torch_data import _batches
from dask_torch_data._compat.torch_loader import goes_to_default_collate, goes_to_the_parent
from dask_torch_data._indexing import as_array, as_indices, compose, is_single, refuse_single
from dask_torch_data._pipeline.collate import Collated
from dask_torch_data._pipeline.nested import Nested, members_of, reader_of, walk
from dask_torch_data._pipeline.packing import pack
from dask_torch_data._pipeline.reader import DatasetReader, listed, selection_of
from dask_torch_data._pipeline.stages import NestedBatch
from dask_torch_data._stats import Stats


def concat(datasets: Iterable[Any]) -> BatchedConcatDataset:
    """Join datasets end to end, as ``a + b`` does. Nothing is copied.

    The result is a ``ConcatDataset`` that reads by batches, and has the indexing, ``subset``,
    ``stats`` and ``close`` of a `DaskDataset`. Members may be any datasets with a length.

    Members that were opened with ``with_index=True`` give each row's number in the concatenation,
    whatever number it has in the member. Torch's own ``ConcatDataset`` leaves the members' numbers.
    """
    members = None if isinstance(datasets, Dataset | str) else list(datasets)
    if not members or not all(map(_is_dataset, members)):
        raise (ValueError if members == [] else TypeError)(
            f"concat needs a list of one or more datasets, but got {datasets!r:.80}. "
            "Open each name or array with DaskDataset, and pass those in a list."
        )
    return BatchedConcatDataset(members)


class BatchedConcatDataset(ConcatDataset[Any]):
    """A ``ConcatDataset`` that reads a whole batch at once, not row by row."""

    _counts_rows = True  # for members with_index; a subset keeps the numbers of what is inside it
    _with_index = False

    def __init__(self, datasets: Iterable[Any]) -> None:
        super().__init__(datasets)
        readers = filter(None, map(reader_of, members_of(self)))
        self._with_index = any(reader.rows.with_index for reader in readers)

    def __getitem__(self, index: Any) -> Any:
        chosen = selection_of(index, len(self))
        if is_single(index):
            with self._numbered(as_array(chosen)):
                return super().__getitem__(int(chosen[0]))
        nested = Nested(self, for_many_rows=False)
        if not len(chosen):
            first = nested.members[0]
            return first[:0] if _is_ours(first) else _batches.take(self[:1], as_array(chosen))
        indices = listed(chosen, nested.group.row_bytes)
        flat = nested.flatten(indices)
        return NestedBatch(nested, indices, flat, nested.read(flat).result()).stacked()

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        chosen = as_array(as_indices(list(indices), len(self)))
        nested = Nested(self, for_many_rows=False)
        flat = nested.flatten(chosen)
        read = nested.read(flat, by_loader=True)
        batch = NestedBatch(nested, chosen, flat, read.result())
        collates = goes_to_default_collate()
        result = batch.collated() if collates else batch.rows()
        batch.count_if_slow(read)
        if not collates:
            return result
        return [Collated([pack(result) if goes_to_the_parent() else result])]

    def __add__(self, other: Dataset[Any]) -> BatchedConcatDataset:
        return BatchedConcatDataset([*self.datasets, other])

    def subset(self, rows: Any, **transforms: Any) -> BatchedConcatDataset:
        """Return a dataset of the rows that a slice, mask or indices select, sharing the data.

        ``transform`` and ``batch_transform`` replace those of every member, as in
        `DaskDataset.subset`. It has its own statistics, and is closed separately.
        """
        refuse_single(rows)
        chosen = compose(range(len(self)), selection_of(rows, len(self)))
        members = members_of(self)
        if transforms and (others := [one for one in members if not _is_ours(one)]):
            raise TypeError(
                f"Only a DaskDataset has transforms, but one member is a "
                f"{type(others[0]).__name__}. Leave out {' and '.join(transforms)}."
            )
        own = {id(one): one.subset(slice(None), **transforms) for one in filter(_is_ours, members)}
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
        return Stats.total(one.stats(workers=workers) for one in filter(_is_ours, members_of(self)))

    def close(self) -> None:
        """Close every Dask member."""
        for member in filter(_is_ours, members_of(self)):
            member.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _numbered(self, indices: np.ndarray) -> contextlib.AbstractContextManager[None]:
        """Let members that are asked for these rows give them with their numbers here."""
        if self._with_index:
            nested = Nested(self, for_many_rows=False)
            if not nested.is_staged(flat := nested.flatten(indices)):
                return NestedBatch(nested, indices, flat, nested.read(flat).result()).staged()
        return contextlib.nullcontext()


def _is_dataset(thing: Any) -> bool:
    return hasattr(thing, "__len__") and hasattr(thing, "__getitem__") and type(thing) is not str


def _is_ours(dataset: Any) -> bool:
    return isinstance(getattr(dataset, "__dict__", {}).get("_reader"), DatasetReader)


def _copy_with(wrapper: Any, **attributes: Any) -> Any:
    wrapper = copy.copy(wrapper)
    vars(wrapper).update(attributes)
    return wrapper
