"""Finds values that Dask changes as it makes a frame. Its expressions are no public interface."""

from __future__ import annotations

import logging
import os
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

logger = logging.getLogger(__name__)


def refuse_if_changed(frame: Any, label: str) -> None:
    """Raise if a Dask frame would hold other values than its files or its pandas object do."""
    from dask.dataframe.dask_expr.io import FromPandas
    from dask.dataframe.dask_expr.io.parquet import ReadParquet

    if any(map(_nested_integers, frame.expr.find_operations(ReadParquet))):
        for step in frame.expr.simplify().find_operations(ReadParquet):  # with the columns in use
            for name in _nested_integers(step):
                if _is_rounded(step, name):
                    raise ValueError(
                        f"Integers must stay exact, but column {name!r} of {label} has some "
                        "beyond 2**53 inside lists or structs, and nulls there make Dask round "
                        "them to float64. Pass dtype_backend='pyarrow' to read_parquet."
                    )
    texts = {name for name, dtype in _dtypes(frame) if dtype == "string"}
    for step in frame.expr.find_operations(FromPandas):
        for name, column in _columns(step.frame._data) if step.pyarrow_strings_enabled else ():
            if name in texts and column.dtype == object and (kinds := _other_than_text(column)):
                raise ValueError(
                    f"Values must stay as they are, but from_pandas turns the {kinds[0]} values of "
                    f"column {name!r} of {label} into text. Call it under dask.config.set("
                    "{'dataframe.convert-string': False}), or pass the pandas object itself. If "
                    "you want the text, call astype(str) on the pandas column."
                )


def _dtypes(frame: Any) -> Any:
    return frame.dtypes.items() if frame.ndim == 2 else [(frame.name, frame.dtype)]


def _columns(data: Any) -> Any:
    return data.items() if data.ndim == 2 else [(data.name, data)]


def _other_than_text(column: Any) -> list[str]:
    kinds = set(map(type, column.dropna()))
    as_good_as_text = str | os.PathLike | uuid.UUID
    return sorted(kind.__name__ for kind in kinds if not issubclass(kind, as_good_as_text))


def _nested_integers(step: Any) -> list[str]:
    """Return the columns that are read as Python objects, and have integers of 64 bits inside."""
    import pyarrow as pa

    if step.kwargs.get("dtype_backend") == "pyarrow":  # which the declared dtypes may not show
        return []
    objects = {name for name, dtype in _dtypes(step._meta) if dtype == "object"}
    fields = [field for field in step._dataset_info["schema"] if field.name in objects]
    return [field.name for field in fields if any(True for _ in _integers(pa.nulls(0, field.type)))]


def _integers(array: Any) -> Iterator[Any]:
    """Yield each array of 64-bit integers in a column."""
    import pyarrow as pa

    if pa.types.is_struct(array.type):
        for field in array.flatten():
            yield from _integers(field)
    elif pa.types.is_map(array.type):
        yield from _integers(array.cast(pa.list_(array.type.field(0))))
    elif array.type.num_fields:
        yield from _integers(array.flatten())
    elif array.type in (pa.int64(), pa.uint64()):
        yield array


def _is_rounded(step: Any, name: str) -> bool:
    """Read the column only if the files' statistics leave that open."""
    import pyarrow.compute as pc

    info = step._dataset_info
    if "ds" in info:
        files = list(info["ds"].get_fragments())
    else:  # with filesystem="arrow"
        files = [one.fragment for one in info["fragments"]]
    with ThreadPoolExecutor(32) as threads:
        risks = set().union(*threads.map(lambda one: _risks(one.metadata, name), files))
    if risks != {"large", "null"}:
        return False
    logger.info("Reading %r to see if it is rounded. dtype_backend='pyarrow' saves that.", name)
    large, with_nulls = set(), set()
    for file in (one for one in files if name in one.physical_schema.names):
        for batch in file.to_batches(columns=[name]):
            for number, values in enumerate(_integers(batch[name])):
                if any(map(_is_large, pc.min_max(values).as_py().values())):
                    large.add(number)
                if values.null_count:
                    with_nulls.add(number)
            if large & with_nulls:
                return True
    return False


def _risks(footer: Any, name: str) -> set[str]:
    """Tell what a file's column may have. Its statistics count an empty list as a null."""
    risks = set()
    for number, leaf in enumerate(map(footer.schema.column, range(footer.num_columns))):
        if leaf.physical_type == "INT64" and leaf.path.startswith(f"{name}."):
            for group in map(footer.row_group, range(footer.num_row_groups)):
                if (stats := group.column(number).statistics) is None:
                    return {"large", "null"}
                if stats.null_count != 0:
                    risks.add("null")
                ends = (stats.min, stats.max) if stats.has_min_max else None
                if any(map(_is_large, ends)) if ends else stats.num_values:
                    risks.add("large")
    return risks


def _is_large(value: Any) -> bool:
    return isinstance(value, int) and abs(value) > 2**53
