"""A dataset's view in a notebook: where its chunks are, and its first rows."""

from __future__ import annotations

import base64
import dataclasses
import io
import reprlib
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from importlib.util import find_spec
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from dask.utils import format_bytes

from dask_torch_data import _indexing
from dask_torch_data._context import FetchContext
from dask_torch_data._errors import redacted
from dask_torch_data._process import DaemonExecutor
from dask_torch_data._read.reader import DatasetReader
from dask_torch_data._shipped import batching
from dask_torch_data._sources.map_rows import Mapped
from dask_torch_data._sources.row_reader import RowReader
from dask_torch_data._sources.source import Source
from dask_torch_data._stores.base import OnDemandBackend
from dask_torch_data._stores.held import PersistedBackend
from dask_torch_data._templates import brief, render

ROWS = 5
TIMEOUT_SECONDS = 2.0
WIDEST_ROW = 1 << 20

HERE, ON_DEMAND, NOWHERE = "this process", "loaded on demand", "not in memory"
_OTHERS = "other workers"
_PALETTE = ("#2f86d6", "#e69f00", "#12a37f", "#cc79a7", "#74c3ee", "#d55e00", "#8f76d9", "#b5bd2f")
_NEUTRAL = {HERE: "#7d97ad", _OTHERS: "#8c8c8c", ON_DEMAND: "#8c8c8c55", NOWHERE: "#e0303066"}
_MOST_COLUMNS, _MOST_CHUNKS = 12, 108
_THUMBNAIL = 64  # pixels
_SMALLEST_SIDE, _MOST_OBLONG = 8, 4
_CHANNELS = (1, 3, 4)
_TWO_SIZES = (
    "The size of rows is what reading each row once gives. The size of chunks is that of the data "
    "they are cut from. Overlapping windows make the first larger, and a subset makes it smaller."
)


@dataclasses.dataclass
class Preview:
    """Where each of a source's chunks is, and its first rows or why they are not shown."""

    source: Source
    places: list[str]
    rows: Any = None
    note: str = ""

    @property
    def nbytes(self) -> np.ndarray:
        return self.source.backend.nbytes[self.source.chunks.start : self.source.chunks.stop]

    def strip(self, width: int) -> Iterator[tuple[int, float, float]]:
        """Yield each chunk with its start and width, by its size. Of very many, an even sample."""
        count, nbytes = len(self.places), self.nbytes
        shown = np.linspace(0, count - 1, min(count, _MOST_CHUNKS)).round().astype(int)
        sizes = nbytes + max(nbytes.mean() / 20, 1) if len(shown) == count else np.ones(len(shown))
        widths = sizes * width / sizes.sum()
        return zip(shown.tolist(), widths.cumsum() - widths, widths - (widths > 4), strict=True)


class Thumbnail(NamedTuple):
    png: str  # in base64
    width: int
    height: int


def view(
    dataset: object, reader: DatasetReader, keys: Sequence[object], has_transform: bool
) -> str:
    """Return the view. It loads no chunk, runs no transform, and waits only briefly for rows."""
    rows, previews = len(reader.rows), list(zip(keys, _previews(reader), strict=True))
    of_all = f" of {reader.rows.source_rows:,}" * (rows != reader.rows.source_rows)
    size = format_bytes(round(rows * sum(one.row_bytes for one in reader.rows.sources)))
    summary = f"{rows:,} row{'s' * (rows != 1)}{of_all}, {size} of rows{', closed' * reader.closed}"
    colours, held = _colours([one for _, one in previews])
    heads, columns = [], []
    for key, one in previews:
        own = one.rows if isinstance(one.rows, dict) else {None: one.rows}
        for name, values in () if one.rows is None else islice(own.items(), _MOST_COLUMNS):
            heads.append(brief(key) if name is None else f"{brief(key)} {brief(name)}")
            columns.append(_cells(values))
    notes = [_TWO_SIZES, *(f"{key}: {one.note}" for key, one in previews if one.note)]
    notes += ["Rows are shown as stored, before the transforms."] * has_transform
    return render(
        "dataset",
        dataset,
        summary,
        rows=rows,
        previews=previews,
        most_columns=_MOST_COLUMNS,
        colour=lambda place: colours.get(place, colours[_OTHERS]),
        held=held,
        heads=heads,
        first_rows=list(zip(*columns, strict=True)),
        notes=notes,
    )


def _colours(previews: list[Preview]) -> tuple[dict[str, str], dict[str, int]]:
    """Give colours to the workers that hold the most, and return the bytes of each colour too."""
    held = Counter[str]()
    # Several windows may slide over the same chunks.
    distinct = {(one.source.backend, one.source.chunks): one for one in previews}
    for one in distinct.values():
        for place, nbytes in zip(one.places, one.nbytes.tolist(), strict=True):
            held[place] += nbytes
    workers = [place for place, _ in held.most_common() if place not in _NEUTRAL]
    for worker in workers[len(_PALETTE) :]:
        held[_OTHERS] += held.pop(worker)
    colours = dict(zip(sorted(workers[: len(_PALETTE)]), _PALETTE, strict=False)) | _NEUTRAL
    return colours, {place: held[place] for place in colours if place in held}


def _previews(reader: DatasetReader) -> list[Preview]:
    previews = [Preview(source, _last_known_places(source)) for source in reader.rows.sources]
    if reader.closed:
        return previews
    first = _indexing.as_array(reader.rows.selection[:ROWS])
    cancelled = threading.Event()
    context = FetchContext(cancelled=cancelled)  # with counters of its own, not the dataset's
    context.timeout = TIMEOUT_SECONDS
    threads = DaemonExecutor(len(previews), "view")
    try:
        wait([threads.submit(_fill, one, first, context) for one in previews], TIMEOUT_SECONDS)
        return [dataclasses.replace(one) for one in previews]  # a thread may still be writing
    finally:
        cancelled.set()
        threads.shutdown(wait=False)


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
            copies = backend.cluster.session.workers_with(keys, TIMEOUT_SECONDS)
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


def _cells(values: Any) -> list[str] | list[Thumbnail]:
    if batching.is_sparse(values):
        return [f"{count:,} nonzero" for count in np.diff(values.indptr)]
    if find_spec("PIL") and (images := _as_images(values)) is not None:
        return list(map(_thumbnail, images))
    return [brief(_text(value)) for value in values]


def _text(value: object) -> str:
    if isinstance(value, np.ndarray):
        some = value.flat[:5]
        return f"[{', '.join(map(_text, some))}{', …' * (value.size > len(some))}]"
    if isinstance(value, float | np.floating):
        return f"{value:.4g}"
    return str(value) if isinstance(value, str | np.generic) else reprlib.repr(value)


def _as_images(values: np.ndarray) -> np.ndarray | None:
    """Return small RGB images of bytes, if the rows are images."""
    if values.dtype.kind not in "biuf" or values.ndim not in (3, 4):
        return None
    if values.ndim == 3:
        values = values[..., None]
    elif values.shape[3] not in _CHANNELS:
        values = np.moveaxis(values, 1, 3)
    short, long = sorted(values.shape[1:3])
    if values.shape[3] not in _CHANNELS or short < _SMALLEST_SIDE or long > _MOST_OBLONG * short:
        return None
    step = -(-long // (2 * _THUMBNAIL))
    values = values[:, ::step, ::step, :3]
    if values.dtype != np.uint8 or values.shape[3] == 1:
        values = _stretched(values)
    return np.broadcast_to(values, (*values.shape[:3], 3))


def _stretched(values: np.ndarray) -> np.ndarray:
    halves = values.astype(float) / 2  # so that no difference overflows
    finite = halves[np.isfinite(halves)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    levels = np.nan_to_num((halves.clip(low, high) - low) / (high - low or 1))
    return (255 * levels).round().astype(np.uint8)


def _thumbnail(pixels: np.ndarray) -> Thumbnail:
    from PIL import Image

    (image := Image.fromarray(pixels)).save(file := io.BytesIO(), "png")
    width, height = (round(side * _THUMBNAIL / max(image.size)) for side in image.size)
    return Thumbnail(base64.b64encode(file.getvalue()).decode(), width, height)
