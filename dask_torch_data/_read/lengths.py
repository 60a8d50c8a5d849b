"""The lengths of a dataset's lists, also through subsets and concatenations."""

from __future__ import annotations

from typing import Any

import numpy as np

from dask_torch_data._read.view import indices_of, reader_of, walk
from dask_torch_data._sources.lengths import lengths_of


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
