"""Gives the chunks of a result the index of a table. These functions run as tasks."""

from __future__ import annotations

from typing import Any

import numpy as np

from dask_torch_data._shipped.chunks.meta import describe_chunk


def index_of(partition: Any, fingerprint: int | None) -> Any:
    """Return a partition's index, unless it no longer has the rows that were read."""
    if fingerprint is not None and describe_chunk(partition)["fingerprint"] != fingerprint:
        raise RuntimeError(
            "The table was computed again and has different rows now, so its index would not pair "
            "with what was written"
        )
    return partition.index


def text_dtype(kind: type) -> np.dtype:
    """Return a dtype of objects that remembers whether they are ``str`` or ``bytes``, as h5py's."""
    return np.dtype(object, metadata={"vlen": kind})


def text_type(values: np.ndarray) -> type | None:
    return values.dtype.metadata.get("vlen") if values.dtype.metadata else None


def labelled(rows: np.ndarray, index: Any, start: int, stop: int, name: str) -> Any:
    """Return a named Series, or a DataFrame for structured rows, with ``index[start:stop]``."""
    import pandas as pd

    def column(values: np.ndarray) -> Any:
        if values.ndim == 1:
            dtype = pd.StringDtype("python") if text_type(values) is str else values.dtype
            if dtype.kind in "mM":  # pandas has no unit above seconds
                dtype = np.promote_types(dtype, f"{dtype.kind}8[s]")
            return pd.Series(np.ascontiguousarray(values), dtype=dtype, copy=False)
        return pd.Series(np.fromiter(values.copy(), object, len(values)), dtype=object, copy=False)

    names = rows.dtype.names
    if names:
        result = pd.DataFrame({key: column(rows[key]) for key in names})
    else:
        result = column(rows)
        result.name = name
    result.index = index[start:stop]
    return result
