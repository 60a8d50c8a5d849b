"""Single rows. They are tuples and dicts, of types that ``default_collate`` hands back to us."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from dask_torch_data._shipped import batching


class _Fields:
    """Remembers which values came from a column of objects, such as lists of varying length.

    Those collate to a sequence even when the values of one batch happen to be alike.
    """

    ragged: Mapping[Any, Any] = {}  # those values, by field
    fills: Mapping[Any, Any] = {}  # for the fields that are padded when rows are collated

    def is_ragged(self, field: Any) -> bool:
        return field in self.ragged and self.ragged[field] is self[field]  # type: ignore[index]


class Row(_Fields, tuple[Any, ...]):
    pass


class Record(_Fields, dict[Any, Any]):
    pass


def split(batch: Any) -> list[Any]:
    """Return the rows of a batch."""
    if isinstance(batch, Mapping):
        columns = list(map(split, batch.values()))
        rows: list[Any] = [
            Record(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)
        ]
        return _marked(rows, [key for key in batch if _is_ragged(batch[key])])
    if isinstance(batch, tuple):
        fields = zip(*map(split, batch), strict=True)
        if hasattr(batch, "_fields"):
            return [batching.like(batch, row) for row in fields]
        ragged = [number for number, column in enumerate(batch) if _is_ragged(column)]
        return _marked(list(map(Row, fields)), ragged)
    if batching.is_sparse(batch):
        csr = batch.tocsr()
        return [csr[row : row + 1] for row in range(csr.shape[0])]
    return list(batch)


def with_ours_first(rows: list[Any]) -> list[Any]:
    """``default_collate`` goes by the first row's type, and only ours can mix kinds of member."""
    if rows and type(rows[0]) in (tuple, list, dict):
        rows[0] = (Record if isinstance(rows[0], dict) else Row)(rows[0])
    return rows


def _is_ragged(column: Any) -> bool:
    return isinstance(column, np.ndarray) and column.dtype == object and column.ndim == 1


def _marked(rows: list[Any], fields: list[Any]) -> list[Any]:
    for row in rows if fields else ():
        row.ragged = {field: row[field] for field in fields}
    return rows
