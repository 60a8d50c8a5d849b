"""The stored rows of one or more batches, and how a dataset arranges its sources in a row."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from dask_torch_data._read.padding import Padding
from dask_torch_data._read.reader import DatasetReader
from dask_torch_data._read.view import FetchedRows
from dask_torch_data._shipped import batching
from dask_torch_data._sources.source import Nested

INDEX = "index"  # the key of a row's number

Origin = Literal["ahead", "fetch", "staged"]

# For each dataset, the place of each row among the batches that are staged for it.
_staged: contextvars.ContextVar[dict[DatasetReader, tuple[dict[int, int], list[Any]]] | None] = (
    contextvars.ContextVar("staged", default=None)
)


class Rows(dict[DatasetReader, list[Any]]):
    """For each Dask dataset, one batch for each of its sources. They belong to the caller."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin

    def copy(self) -> Rows:
        rows = Rows(self.origin)
        rows.update(self)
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
    def staged(cls, parts: Sequence[tuple[DatasetReader, Any, np.ndarray]]) -> Rows | None:
        """Return these rows if all belong to a batch of an outer dataset that is being made."""
        if not (parts and (staged := _staged.get())):
            return None
        rows = cls("staged")
        with contextlib.suppress(KeyError):
            for reader, _, indices in parts:
                places, batches = staged[reader]
                picks = np.array([places[row] for row in indices.tolist()])
                rows[reader] = [batching.take(batch, picks) for batch in batches]
            return rows
        return None


@contextlib.contextmanager
def staging(rows: dict[DatasetReader, tuple[np.ndarray, list[Any]]]) -> Iterator[None]:
    """Answer this thread's reads of these indices from these batches."""
    staged = {
        reader: ({row: place for place, row in enumerate(indices.tolist())}, batches)
        for reader, (indices, batches) in rows.items()
    }
    token = _staged.set({**(_staged.get() or {}), **staged})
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

    keys: tuple[Any, ...] | None
    is_table: bool
    variables: Sequence[tuple[Any, ...]]
    with_index: bool
    padding: Padding = dataclasses.field(default_factory=Padding)
    types: frozenset[Any] | None = None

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


def _as_dict(keys: Sequence[Any], batches: Iterable[Any]) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    for key, batch in zip(keys, batches, strict=False):
        if type(key) is Nested:
            found.setdefault(key.outer, {})[key.inner] = batch
        else:
            found[key] = batch
    return found
