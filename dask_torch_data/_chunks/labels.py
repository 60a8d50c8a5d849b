"""Gives the chunks of a result the index of a table. These functions run as tasks."""

from __future__ import annotations

from typing import Any

import numpy as np

from dask_torch_data._chunks.meta import describe_chunk


def index_of(partition: Any, fingerprint: int | None) -> Any:
    """Return a partition's index, unless it no longer has the rows that were read."""
    if fingerprint is not None and describe_chunk(partition)["fingerprint"] != fingerprint:
        raise RuntimeError(
            "The table was computed again and has different rows now, so its index would not pair "
            "with what was written"
        )
    return partition.index


def labelled(rows: np.ndarray, index: Any, start: int, stop: int) -> Any:
    """Return a Series, or a DataFrame for structured rows, with ``index[start:stop]``."""
    import pandas as pd

    def column(values: np.ndarray) -> Any:
        if values.ndim == 1:
            return pd.Series(np.ascontiguousarray(values), dtype=values.dtype, copy=False)
        return pd.Series(np.fromiter(values.copy(), object, len(values)), dtype=object, copy=False)

    names = rows.dtype.names
    result = pd.DataFrame({key: column(rows[key]) for key in names}) if names else column(rows)
    result.index = index[start:stop]
    return result
