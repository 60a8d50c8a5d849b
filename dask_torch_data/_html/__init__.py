"""A dataset's view in a notebook.

Styles are inline, and colours are the page's own or translucent, so that any theme suits them.
"""

from __future__ import annotations

from itertools import islice, zip_longest
from typing import Any

from dask.utils import format_bytes

from dask_torch_data._html import cells, chunk_map
from dask_torch_data._html.markup import Content, Markup, join, muted, table, tag
from dask_torch_data._html.preview import Preview, preview_sources
from dask_torch_data._read.reader import DatasetReader
from dask_torch_data._sources.source import Source

_MOST_COLUMNS = 12
_TWO_SIZES = (
    "The size of rows is what reading each row once gives. The size of chunks is that of the data "
    "they are cut from. Overlapping windows make the first larger, and a subset makes it smaller."
)


def render(name: str, reader: DatasetReader, keys: list[Any], has_transform: bool) -> str:
    """Return the view. It loads no chunk, runs no transform, and waits only briefly for rows."""
    sources, rows = reader.rows.sources, len(reader.rows)
    previews = preview_sources(reader)

    summary = [f"{rows:,} row{'s' * (rows != 1)}"]
    if rows != reader.rows.source_rows:
        summary[0] += f" of {reader.rows.source_rows:,}"
    summary.append(f"{format_bytes(round(rows * sum(one.row_bytes for one in sources)))} of rows")
    summary += ["closed"] * reader.closed
    title = tag("div", tag("b", name), " ", muted(", ".join(summary)))

    colours = chunk_map.colours(previews)
    overview = table(
        ["", "source", "shape", "type", "size of rows", "chunks", "where they live"],
        [
            [
                tag("b", cells.brief(key)),
                "" if one.source.label == f"source {key!r}" else cells.brief(one.source.label),
                _shape(one.source, rows),
                _types(one.source),
                format_bytes(round(rows * one.source.row_bytes)),
                join([f"{len(one.source.chunks):,}", muted(_chunks_size(one))]),
                chunk_map.strip(one, colours),
            ]
            for key, one in zip(keys, previews, strict=True)
        ],
    )
    parts = [title, overview, chunk_map.legend(previews, colours), _first_rows(keys, previews)]
    notes = [_TWO_SIZES]
    notes += [f"{key}: {one.note}" for key, one in zip(keys, previews, strict=True) if one.note]
    if has_transform:
        notes.append("Rows are shown as stored, before the transforms.")
    parts += [tag("div", muted(note)) for note in notes]
    # The classes keep MathJax away from dollar signs in users' text.
    return tag("div", *parts, class_="tex2jax_ignore mathjax_ignore", style="overflow-x:auto").text


def _shape(source: Source, rows: int) -> Markup:
    parts: list[Content] = []
    for dim, length in zip_longest(source.dims or (), (rows, *source.shape[1:])):
        if parts:
            parts.append(" \N{MULTIPLICATION SIGN} ")
        if dim is not None:
            parts.append(muted(f"{cells.brief(dim)}: "))
        parts.append(f"{length:,}")
    return join(parts)


def _chunks_size(preview: Preview) -> str:
    return f" ({format_bytes(int(chunk_map.nbytes_of(preview).sum()))})"


def _types(source: Source) -> Markup:
    if None in source.dtypes:
        return join([cells.brief(source.dtypes[None])])
    shown = islice(source.dtypes.items(), _MOST_COLUMNS)
    lines = [tag("div", cells.brief(name), " ", muted(cells.brief(kind))) for name, kind in shown]
    if (more := len(source.dtypes) - _MOST_COLUMNS) > 0:
        lines.append(tag("div", muted(f"and {more:,} more columns")))
    return join(lines)


def _first_rows(keys: Any, previews: list[Preview]) -> Markup:
    heads, columns = [], []
    for key, one in zip(keys, previews, strict=True):
        if isinstance(one.rows, dict):
            for name, values in islice(one.rows.items(), _MOST_COLUMNS):
                heads.append(join([muted(f"{cells.brief(key)} "), cells.brief(name)]))
                columns.append(cells.column(values))
        elif one.rows is not None:
            heads.append(join([cells.brief(key)]))
            columns.append(cells.column(one.rows))
    rows = [[muted(str(number)), *row] for number, row in enumerate(zip(*columns, strict=True))]
    return table(["row", *heads], rows) if rows else join([])
