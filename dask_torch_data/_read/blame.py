"""Finds the row that caused an error, and says which it is."""

from __future__ import annotations

import contextlib
import traceback
from typing import Any

import numpy as np

from dask_torch_data import _indexing
from dask_torch_data._context import FetchContext
from dask_torch_data._errors import BLAMED, DaskTorchDataError, redacted
from dask_torch_data._read.rows import Part
from dask_torch_data._read.view import View
from dask_torch_data._shipped import batching
from dask_torch_data._sources.map_rows import Mapped
from dask_torch_data._sources.row_reader import RowReader
from dask_torch_data._sources.table import Table

_NAMES = ("path", "key")  # the columns of `read_files` and `read_tars`
_NOTE = "It was raised for "


def suspects(error: BaseException, view: View, flat: np.ndarray) -> list[int]:
    """Return the places in a batch of the rows that may have caused an error."""
    owner, rows = vars(error).get(BLAMED) or (0, ())
    places = []
    for part in view.split(flat):
        if owner in map(id, (part.reader, *part.reader.rows.mapped)):
            own = part.indices if owner == id(part.reader) else _source_rows(part)
            places += part.places[np.isin(own, rows)].tolist()
    return places


def set_row(error: BaseException, view: View, indices: np.ndarray, flat: np.ndarray) -> None:
    """Give an error its ``row``, if that is one of these."""
    if len(rows := set(indices[suspects(error, view, flat)].tolist())) == 1:
        vars(error)["row"] = rows.pop()


def describe_row(error: BaseException, view: View) -> str | None:
    """Add the row's number and file to an error that has a ``row``, and return those words."""
    if not vars(error).get(BLAMED) or (row := vars(error).get("row")) is None:
        return None
    words = f"row {row} of the dataset"
    with contextlib.suppress(Exception):  # which must not hide the error itself
        words += _file_of(view.split(view.flatten(np.array([row])))[0])
    if type(error) is DaskTorchDataError:
        message = str(error).partition(f"\n{_NOTE}")[0]
        error.args = (f"{message.rstrip()}\n{_NOTE}{words}.",)
    else:  # an inner dataset may have given it another number
        notes = [one for one in getattr(error, "__notes__", ()) if not one.startswith(_NOTE)]
        vars(error)["__notes__"] = [*notes, f"{_NOTE}{words}."]
    return words


def drop_frames(error: BaseException) -> None:
    """Keep only the text of a traceback. Its frames hold a batch, and the training loop."""
    if type(error) is not DaskTorchDataError:  # whose message has the function's traceback
        error.add_note(redacted("".join(traceback.format_exception(error))))
    error.__traceback__ = error.__cause__ = error.__context__ = None


def _source_rows(part: Part) -> np.ndarray:
    return _indexing.as_array(_indexing.compose(part.reader.rows.selection, part.indices))


def _file_of(part: Part) -> str:
    rows = _source_rows(part)
    sources = [one.base if isinstance(one, Mapped) else one for one in part.reader.rows.sources]
    tables = [one for one in sources if isinstance(one, Table)]
    for table in tables:
        for name in (name for name in _NAMES if name in (*table.dtypes, table.origin.name)):
            (fetched,) = RowReader([table]).read(rows, FetchContext())
            values: Any = batching.with_objects(fetched.cut(0, 1))
            return f", whose {name} is {(values[name] if name in table.dtypes else values)[0]!r}"
    for table in tables:
        if (files := table.origin.files) is not None and files.npartitions == len(table.chunks):
            name = next(name for name in _NAMES if name in files.columns)
            chunks, offsets = table.locate(rows)
            names = files[name].partitions[int(chunks[0]) - table.chunks.start]
            return f", whose {name} is {names.compute(scheduler='sync').iloc[offsets[0]]!r}"
    return ""
