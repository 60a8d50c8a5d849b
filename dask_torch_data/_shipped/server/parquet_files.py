"""Opens a local file for Dask's Parquet reader."""

from __future__ import annotations

import contextlib
from typing import Any

from distributed import get_worker

from dask_torch_data._shipped.compat.comm import memory_share

_MOST_MEMORY = 0.5  # of a worker's limit. By default, Dask spills chunks to disk at 0.7


def open_file(path: str) -> Any:
    """Open the file with Arrow, which reads each file into the memory that the last one used.

    Dask counts that idle memory against the worker, so it is given back when there is little left.
    """
    import pyarrow as pa

    with contextlib.suppress(ValueError):  # this is not a Dask worker
        if memory_share(get_worker()) > _MOST_MEMORY:
            pa.default_memory_pool().release_unused()
    return pa.OSFile(path)
