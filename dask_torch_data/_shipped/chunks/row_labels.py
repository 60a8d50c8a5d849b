"""A table's index as a NumPy array, and a summary of it that is compared without moving it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

# The number of labels, the sum of their hashes, and that sum weighted by position. Then the first
# and the last label if they only count rows: each is 0, or one more than the label before it.
Summary = tuple[int, int, int, tuple[int, int] | None]

_WORD = 1 << 64


def as_labels(index: Any) -> np.ndarray:
    """Return the labels of a pandas index as numbers, as NumPy's times, or as hashes in bytes."""
    import pandas

    if hasattr(index, "calendar"):  # xarray's, whose dates compare only as distances from an epoch
        return index.asi8.astype("m8[us]")
    if index.nlevels > 1:
        levels = (as_labels(index.get_level_values(n)) for n in range(index.nlevels))
        hashes = pandas.DataFrame(dict(enumerate(map(_hashes, levels))))
        return pandas.util.hash_pandas_object(hashes, index=False).to_numpy().view("S8")
    if hasattr(index, "to_timestamp"):
        index = index.to_timestamp()
    if index.dtype.kind == "M" or index.inferred_type == "date":
        times = pandas.to_datetime(index, utc=True, errors="coerce", cache=False)
        return np.asarray(pandas.DatetimeIndex(times).tz_convert(None))
    labels = np.asarray(index)
    return labels if labels.dtype.kind in "iufmM" else _hashes(labels).view("S8")


def _hashes(labels: np.ndarray) -> np.ndarray:
    from pandas.util import hash_array

    try:
        return hash_array(labels.view("u8") if labels.dtype == "S8" else labels, categorize=False)
    except (TypeError, ValueError):  # such as lists, or text that is not Unicode
        return hash_array(np.array(list(map(ascii, labels)), object), categorize=False)


def counted(labels: np.ndarray) -> tuple[int, int] | None:
    """Return the first and the last label if they only count rows."""
    if labels.dtype.kind in "iu" and ((np.diff(labels) == 1) | (labels[1:] == 0)).all():
        return int(labels[0]), int(labels[-1])
    return None


def summary_of(chunk: Any) -> Summary | None:
    """Summarise a chunk's index, if it has one."""
    if not hasattr(chunk, "iloc"):
        return None
    if not len(chunk):
        return 0, 0, 0, None
    hashes = _hashes(labels := as_labels(chunk.index))
    weighted = hashes @ np.arange(len(hashes), dtype=np.uint64)
    return len(hashes), int(hashes.sum()), int(weighted), counted(labels)


def joined(summaries: Iterable[Summary]) -> Summary:
    """Return the summary of consecutive chunks, which does not depend on where they are cut."""
    rows = total = weighted = 0
    ends = None
    for length, own_total, own_weighted, own_ends in summaries:
        if not length:
            continue
        if not rows:
            ends = own_ends
        elif ends and own_ends and own_ends[0] in (0, ends[1] + 1):
            ends = ends[0], own_ends[1]
        else:
            ends = None
        total, weighted = total + own_total, weighted + own_weighted + rows * own_total
        rows += length
    return rows, total % _WORD, weighted % _WORD, ends
