"""Datasets joined end to end."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterable, Mapping
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, Subset

from dask_torch_data._indexing import compose, refuse_single
from dask_torch_data._read.indexing import Indexed
from dask_torch_data._read.reader import selection_of
from dask_torch_data._read.view import View, walk
from dask_torch_data._stats import Stats
from dask_torch_data._templates import described, render

_MOST_SHOWN = 20  # members


def concat(datasets: Iterable[Any] | Mapping[str, Any]) -> BatchedConcatDataset:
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

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_known_view": None}

    def __add__(self, other: Dataset[Any]) -> BatchedConcatDataset:
        return BatchedConcatDataset([*self.datasets, other])

    def subset(self, rows: Any, **transforms: Any) -> BatchedConcatDataset:
        """Return a dataset of the rows that a slice, mask or indices select, sharing the data.

        ``transform`` and ``batch_transform`` replace those of every member, as in
        `DaskDataset.subset`. It has its own statistics, and is closed separately.
        """
        refuse_single(rows)
        chosen = compose(range(len(self)), selection_of(rows, len(self)))
        members = self._view().members
        if transforms and (others := [one for one in members if not isinstance(one, Indexed)]):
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
        return (
            f"<{type(self).__name__}: {len(self):,} rows of {len(self._view().members):,} datasets>"
        )

    def _repr_html_(self) -> str:
        whole: Any = self
        while not whole._counts_rows:  # a subset shows what it was taken from
            whole = whole.datasets[0].dataset
        members, rows = whole.datasets, len(whole)
        table: list[Any] = [("member", "rows", "share", "dataset")]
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
        if not (view and all(map(operator.is_, view.dataset.datasets, self.datasets))):
            view = View(_copy_with(self, datasets=list(self.datasets)), inside=True)
        self._known_view = view
        return view

    def _dask_members(self) -> list[Any]:
        return [one for one in self._view().members if isinstance(one, Indexed)]


def _is_dataset(thing: Any) -> bool:
    return hasattr(thing, "__len__") and hasattr(thing, "__getitem__") and type(thing) is not str


def _copy_with(wrapper: Any, **attributes: Any) -> Any:
    wrapper = copy.copy(wrapper)
    vars(wrapper).update(attributes)
    return wrapper
