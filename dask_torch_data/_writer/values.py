"""Checks what is given to `Writer.write`, and gathers it into blocks for a background thread."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from dask_torch_data._process import DaemonExecutor
from dask_torch_data._shipped.chunks.buffers import BufferPool
from dask_torch_data._shipped.chunks.dtypes import exactly_as
from dask_torch_data._shipped.chunks.results import text_dtype, text_type
from dask_torch_data._sources.inputs import is_pandas, is_sparse

Fields = dict[str, np.ndarray]  # a value for each row, by key. A lone array has the key "".
Values = ArrayLike | Mapping[str, ArrayLike]  # as they are given

BLOCK_BYTES = 1 << 23
_IN_FLIGHT = 2  # blocks that may wait or be on their way while the next is filled
_SORTING_BYTES = 32  # for each row, while a block is put in order
_EVIDENCE = 16  # rows on each side of a block's first, which show whether they come in order
_STRING_BYTES = 1 << 10  # a guess for a row that holds strings
_IN_NUMPY = (torch.float16, torch.float32, torch.float64)


class Block(NamedTuple):
    """Some rows. Those of a dict have a structured dtype."""

    numbers: np.ndarray
    rows: np.ndarray


def as_batch(index: object, values: object) -> tuple[np.ndarray, Fields]:
    """Return the rows' numbers as int64, and their values as arrays."""
    numbers = _as_array(index, "index")
    if numbers.ndim > 1 or (numbers.dtype.kind not in "iu" and numbers.size):
        raise TypeError(
            f"index must be the rows' numbers, but it has dtype {numbers.dtype} and shape "
            f"{numbers.shape}. Open the dataset with with_index=True, and pass the batch's index."
        )
    if not isinstance(values, Mapping):
        values = {"": values}
    elif not values or not all(isinstance(key, str) and key for key in values):
        raise TypeError(
            f"A dict of values needs one or more names as its keys, but it has {list(values)}. "
            "Pass one such as {'score': scores}."
        )
    fields = {}
    for key, value in values.items():
        subject = f"values[{key!r}]" if key else "values"
        array = _as_array(value, subject)
        if not numbers.ndim:  # it is a single row
            array = array[np.newaxis]
        if array.shape[:1] != (numbers.size,):
            raise ValueError(
                f"Each row of the index needs a value, but index has {numbers.size} rows, and "
                f"{subject} has shape {array.shape}. Keep the batch along axis 0."
            )
        fields[key] = array
    return numbers.astype(np.int64, copy=False).reshape(-1), fields


def _as_array(value: object, subject: str) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        if value.is_floating_point() and value.dtype not in _IN_NUMPY:
            value = value.float()  # which holds every bfloat16 and float8
        return (value if value.layout == torch.strided else value.to_dense()).numpy(force=True)
    if type(value) is np.ndarray and value.dtype.kind in "biufc" and value.dtype.isnative:
        return value
    # A model's tuple of outputs would otherwise pass for a batch that has that many rows.
    has_arrays = isinstance(value, list | tuple) and any(getattr(x, "ndim", 0) for x in value)
    if not (has_arrays or is_sparse(value) or np.ma.isMaskedArray(value)):
        array = np.asarray(value)
        if array.dtype.kind in "biufcmM":
            _refuse_if_changed(value, array, subject)
            return array.astype(array.dtype.newbyteorder("="), copy=False)
        texts = np.asarray(value, object)  # or the dtype would depend on the longest
        for kind in (str, bytes):
            if all(isinstance(one, kind) for one in texts.flat):
                return texts.astype(text_dtype(kind))
    raise TypeError(
        f"{subject} must be a tensor or a dense array of numbers, times or strings, but it is "
        f"{value!r:.80}. Pass several outputs as a dict, such as {{'mean': mean, 'std': std}}."
    )


def _refuse_if_changed(value: Any, array: np.ndarray, subject: str) -> None:
    """NumPy gives one dtype to the items of a list or a table, even if that changes some."""
    if array.dtype.kind in "biu" or isinstance(value, np.ndarray):
        return
    if isinstance(value, list | tuple):
        given = np.asarray(value, object).ravel()
    elif array.dtype.kind in "mM":
        return
    elif is_pandas(value):
        given = value.astype(object).to_numpy().ravel()
    elif hasattr(value, "to_pylist"):  # Arrow's integers become floats beside a null
        given = np.asarray(value.to_pylist(), object).ravel()
    else:
        return
    # Times may overflow a finer unit, and of numbers only large ones can have been rounded.
    flat = array.ravel()
    is_time = flat.dtype.kind in "mM"
    doubtful = ~np.isnat(flat) if is_time else abs(flat) >= 2.0 ** np.finfo(flat.dtype).nmant
    for place in np.flatnonzero(doubtful):
        if exactly_as(np.asarray(given[place]), array.dtype) is None:
            raise ValueError(
                f"A batch needs one dtype that holds all its values, but {subject} would become "
                f"{array.dtype}, which changes {given[place]!r}. Give its values one type, with "
                "none missing, or pass its columns as a dict."
            )


def row_like(fields: Fields) -> np.ndarray:
    """Return an array of no rows that could hold these. A dict becomes a structured dtype."""
    if (lone := fields.get("")) is not None:
        return np.empty((0, *lone.shape[1:]), lone.dtype)
    return np.empty(0, [(key, one.dtype, one.shape[1:]) for key, one in fields.items()])


def fields_of(rows: np.ndarray) -> Fields:
    """Undo `row_like`, with views."""
    return {key: rows[key] for key in rows.dtype.names} if rows.dtype.names else {"": rows}


def row_bytes(rows: np.ndarray) -> int:
    """Return the memory for one row and its number, with a guess for text."""
    return 8 + rows.itemsize * math.prod(rows.shape[1:]) + _STRING_BYTES * rows.dtype.hasobject


def describe(rows: np.ndarray) -> str:
    """Return the keys, dtypes and shape of a row, as in ``{'score': float32[2]}``."""
    if rows.dtype.names:
        fields = (f"{key!r}: {describe(one)}" for key, one in fields_of(rows).items())
        return f"{{{', '.join(fields)}}}"
    kind = text_type(rows)
    return f"{kind.__name__ if kind else rows.dtype}{list(rows.shape[1:]) or ''}"


def filler(fill: Values | None, row: np.ndarray) -> np.ndarray:
    """Return one row like ``row`` that holds ``fill``, or else NaN, NaT or ``None``."""
    result = np.empty((1, *row.shape[1:]), row.dtype)
    if isinstance(fill, Mapping) and not (row.dtype.names and set(fill) == set(row.dtype.names)):
        raise ValueError(
            f"A dict as fill needs the keys of the values, but it has {list(fill)}, and the values "
            f"are {describe(row)}. Give it a value for each key, or pass one value for all."
        )
    for key, field in fields_of(result).items():
        value = fill[key] if isinstance(fill, Mapping) else fill
        if _assign_unchanged(field, value):
            continue
        if fill is None:
            raise ValueError(
                f"A subset's result has all the rows of its source, but {describe(row)} has no "
                "NaN for the others. Pass fill=, such as -1 for integers."
            )
        raise ValueError(
            f"fill must fit in a row, but it is {value!r:.80}, and a row is {describe(field)}. "
            "Pass a fill of that type, such as -1 for integers, or convert the values."
        )
    return result


def _assign_unchanged(field: np.ndarray, value: Any) -> bool:
    """``None`` and NaN stand for the missing value of any type that has one."""
    kind = field.dtype.kind
    if value is None or (isinstance(value, float) and math.isnan(value)):
        if kind not in "biu":
            field[...] = None
        return kind not in "biu"
    try:
        if kind in "mM":  # which may be given as text, or by Python or pandas
            given = np.asarray(getattr(value, "asm8", value), f"{kind}8")
        else:
            given = _as_array(value if np.ndim(value) < 2 else np.asarray(value), "fill")
        is_rounded = kind in "fc" and given.dtype.kind in ("f", kind)  # 0.1 is the nearest float
        if not is_rounded and exactly_as(given, field.dtype) is None:
            return False
        with np.errstate(all="ignore"):
            field[...] = given
    except (TypeError, ValueError, OverflowError):
        return False
    if is_rounded:
        return bool(((np.isinf(field) == np.isinf(given)) & ((field == 0) == (given == 0))).all())
    return text_type(given) is text_type(field)


class Staging:
    """Copies rows like ``row``, and calls ``put`` for each full block. Its memory is bounded.

    With ``at_once``, calls of ``put`` may overlap. With ``group``, a block of rows that come in
    order ends at a multiple of that many rows.
    """

    def __init__(
        self, row: np.ndarray, put: Callable[[Block], None], *, at_once: bool, group: int = 0
    ) -> None:
        self._row, self._put, self._group = row, put, group
        self._form = _form_of(fields_of(row))
        self._capacity = self._limit = max(BLOCK_BYTES // (row_bytes(row) + _SORTING_BYTES), 1)
        self._executor = DaemonExecutor(_IN_FLIGHT if at_once else 1, "write")
        self._sending: deque[tuple[Future[None], Block]] = deque()
        self._used = 0  # rows of the block that is being filled
        self._use(self._new_block())

    def add(self, numbers: np.ndarray, fields: Fields) -> None:
        """Copy some rows. This waits only when earlier blocks are still on their way."""
        if _form_of(fields) != self._form:
            raise ValueError(
                f"All rows need the same keys, dtypes and shape, but earlier ones were "
                f"{describe(self._row)}, and these are {describe(row_like(fields))}. Convert or "
                "pad them alike."
            )
        start = 0
        while start < len(numbers):
            if self._used == self._limit:
                self._send()
            if self._group and not self._used:
                to_border = self._group - int(numbers[start]) % self._group
                near = numbers[max(start - _EVIDENCE, 0) : start + _EVIDENCE]
                is_in_order = len(near) > 1 and is_a_range(near)
                self._limit = to_border if is_in_order else self._capacity
            count = min(len(numbers) - start, self._limit - self._used)
            given, place = slice(start, start + count), slice(self._used, self._used + count)
            self._block.numbers[place] = numbers[given]
            for key, field in fields.items():
                self._fields[key][place] = field[given]
            start, self._used = start + count, self._used + count

    def send_early(self) -> None:
        """Send the rows that wait for their block to fill, unless others are on their way."""
        if self._used and all(future.done() for future, _ in self._sending):
            self._send()

    def flush(self) -> None:
        """Return when every row has been put, or raise what putting one raised."""
        if self._used:
            self._send()
        for future, _ in self._sending:
            future.result()

    def close(self) -> None:
        """Send no more blocks, and wait for those that are on their way."""
        for future, _ in self._sending:
            future.cancel()
        self._executor.shutdown()

    def _send(self) -> None:
        spare = None
        if len(self._sending) >= _IN_FLIGHT:
            self._sending[0][0].result()  # one that failed stays first, and so is raised again
            spare = self._sending.popleft()[1]
        numbers, rows = self._block
        future = self._executor.submit(self._put, Block(numbers[: self._used], rows[: self._used]))
        self._sending.append((future, self._block))
        self._use(spare or self._new_block())

    def _new_block(self) -> Block:
        count = max(self._capacity, self._group)
        empty = BufferPool().empty  # once malloc has freed a block, it keeps all that is smaller
        rows = empty((count, *self._row.shape[1:]), self._row.dtype)
        return Block(empty((count,), np.dtype(np.int64)), rows)

    def _use(self, block: Block) -> None:
        self._block, self._fields, self._used = block, fields_of(block.rows), 0


def _form_of(fields: Fields) -> object:
    """Return what must stay the same from one batch to the next."""
    return {key: (one.dtype, text_type(one), one.shape[1:]) for key, one in fields.items()}


def is_a_range(numbers: np.ndarray) -> bool:
    return bool((numbers[1:] == numbers[:-1] + 1).all())
