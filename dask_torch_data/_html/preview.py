"""Finds where a dataset's chunks are and fetches its first rows, within a short time-out."""

from __future__ import annotations

import dataclasses
import threading
import time
from typing import Any

import numpy as np
from dask.utils import format_bytes

from dask_torch_data import _indexing
from dask_torch_data._context import FetchContext
from dask_torch_data._errors import redacted
from dask_torch_data._read.reader import DatasetReader
from dask_torch_data._shipped import batching
from dask_torch_data._sources.map_rows import Mapped
from dask_torch_data._sources.row_reader import RowReader
from dask_torch_data._sources.source import Source
from dask_torch_data._stores.base import OnDemandBackend
from dask_torch_data._stores.persisted import PersistedBackend

ROWS = 5
TIMEOUT_SECONDS = 2.0
WIDEST_ROW = 1 << 20

HERE, ON_DEMAND, NOWHERE = "this process", "loaded on demand", "not in memory"


@dataclasses.dataclass
class Preview:
    """Where each of a source's chunks is, and its first rows or why they are not shown."""

    source: Source
    places: list[str]
    rows: Any = None
    note: str = ""


def preview_sources(reader: DatasetReader) -> list[Preview]:
    previews = [Preview(source, _last_known_places(source)) for source in reader.rows.sources]
    if reader.closed:
        return previews
    first = _indexing.as_array(reader.rows.selection[:ROWS])
    cancelled = threading.Event()
    context = FetchContext(cancelled=cancelled)  # with counters of its own, not the dataset's
    context.timeout = TIMEOUT_SECONDS
    threads = [
        threading.Thread(
            target=_fill, args=(one, first, context), name="torch-data-view", daemon=True
        )
        for one in previews
    ]
    deadline = time.monotonic() + TIMEOUT_SECONDS
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        return [dataclasses.replace(one) for one in previews]  # a thread may still be writing
    finally:
        cancelled.set()


def _last_known_places(source: Source) -> list[str]:
    backend = source.backend
    if not isinstance(backend, PersistedBackend):
        return [ON_DEMAND if isinstance(backend, OnDemandBackend) else HERE] * len(source.chunks)
    numbers = backend.locations.worker_of[source.chunks.start : source.chunks.stop].tolist()
    return [backend.locations.workers[number] if number >= 0 else NOWHERE for number in numbers]


def _fill(preview: Preview, first: np.ndarray, context: FetchContext) -> None:
    source, backend = preview.source, preview.source.backend
    if isinstance(source, Mapped):
        preview.note = "Rows are not shown, since that would run the function of map_rows."
        return
    if isinstance(backend, OnDemandBackend):
        preview.note = "Rows are not shown, since that would load a chunk."
        return
    preview.note = "Rows are not shown, since they did not come in time."
    try:
        if isinstance(backend, PersistedBackend):
            keys = backend.keys[source.chunks.start : source.chunks.stop]
            copies = backend.connections.session.workers_with(keys, TIMEOUT_SECONDS)
            preview.places = [min(workers, default=NOWHERE) for workers in copies]
        if source.row_bytes > WIDEST_ROW:
            size = format_bytes(round(source.row_bytes))
            preview.note = f"Rows are not shown, since each takes {size}."
            return
        if len(first):
            (fetched,) = RowReader([source]).read(first, context)
            preview.rows = batching.with_objects(fetched.cut(0, len(first)))
        preview.note = ""
    except Exception as error:
        preview.note = f"Rows cannot be shown. {redacted(error)}"
