"""Finds where a dataset's chunks are and fetches its first rows, within a short time-out."""

from __future__ import annotations

import dataclasses
import threading
import time
from typing import Any

import numpy as np
from dask.utils import format_bytes

from dask_torch_data._errand import Errand
from dask_torch_data._homes.home import OnDemand
from dask_torch_data._homes.persisted import Persisted
from dask_torch_data._reading import indexing
from dask_torch_data._reading.reader import Reader
from dask_torch_data._reading.store import Store
from dask_torch_data._sources.source import Source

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


def preview_sources(reader: Reader) -> list[Preview]:
    previews = [Preview(source, _last_known_places(source)) for source in reader.store.sources]
    if reader.closed:
        return previews
    first = indexing.as_array(reader.rows[:ROWS])
    errand = Errand()  # with a meter of its own, so the dataset's stats stay as they are
    errand.timeout = TIMEOUT_SECONDS
    threads = [
        threading.Thread(
            target=_fill, args=(one, first, errand), name="torch-data-view", daemon=True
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
        errand.called_off = True


def _last_known_places(source: Source) -> list[str]:
    home = source.home
    if not isinstance(home, Persisted):
        return [ON_DEMAND if isinstance(home, OnDemand) else HERE] * len(source.chunks)
    holders = home.placement.holder_of[source.chunks.start : source.chunks.stop].tolist()
    return [home.placement.workers[holder] if holder >= 0 else NOWHERE for holder in holders]


def _fill(preview: Preview, first: np.ndarray, errand: Errand) -> None:
    source, home = preview.source, preview.source.home
    if isinstance(home, OnDemand):
        preview.note = "Rows are not shown, since that would load a chunk."
        return
    preview.note = "Rows are not shown, since they did not come in time."
    try:
        if isinstance(home, Persisted):
            keys = home.keys[source.chunks.start : source.chunks.stop]
            reply = home.routes.link.call(
                "locate", keys=keys, needed=0, wait=0, within=TIMEOUT_SECONDS
            )
            preview.places = [min(workers, default=NOWHERE) for workers in reply["workers"]]
        if source.row_bytes > WIDEST_ROW:
            size = format_bytes(round(source.row_bytes))
            preview.note = f"Rows are not shown, since each takes {size}."
            return
        if len(first):
            (fetched,) = Store([source]).fetch(first, errand)
            preview.rows = fetched.cut(0, len(first))
        preview.note = ""
    except Exception as error:
        preview.note = f"Rows cannot be shown. {error}"
