"""Checks what is given to `Writer.write`, and gathers it into blocks for a background thread."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch

from dask_torch_data._process import DaemonExecutor
from dask_torch_data._shipped.chunks.buffers import BufferPool
from dask_torch_data._shipped.chunks.dtypes import exactly_as
from dask_torch_data._shipped.chunks.results import text_dtype, text_type
from dask_torch_data._sources.inputs import is_pandas, is_sparse

Values = np.ndarray | dict[str, np.ndarray]

_IN_NUMPY = (torch.float16, torch.float32, torch.float64)

BLOCK_BYTES = 1 << 23
_IN_FLIGHT = 2  # blocks that may wait or be on their way while the next is filled
_BOOKKEEPING = 40  # bytes for each row: its number, and sorting by it
_EVIDENCE = 16  # rows on each side of a block's first, which show whether they come in order
_STRING_BYTES = 1 << 10  # a guess for a row that holds strings

Block = tuple[np.ndarray, np.ndarray]  # the rows' numbers, and the rows


def as_batch(index: Any, values: Any) -> tuple[np.ndarray, Values]:
    """Return the rows' numbers as int64, and their values as an array or a dict of arrays."""
    numbers = _as_array(index, "index")
    if numbers.ndim > 1 or (numbers.dtype.kind not in "iu" and numbers.size):
        raise TypeError(
            f"index must be the rows' numbers, but it has dtype {numbers.dtype} and shape "
            f"{numbers.shape}. Open the dataset with with_index=True, and pass the batch's index."
        )
    is_single = numbers.ndim == 0
    numbers = numbers.astype(np.int64, copy=False).reshape(-1)

    def checked(value: Any, subject: str) -> np.ndarray:
        array = _as_array(value, subject)[np.newaxis if is_single else ...]
        if array.shape[:1] != numbers.shape:
            raise ValueError(
                f"Each row of the index needs a value, but index has {len(numbers)} rows, and "
                f"{subject} has shape {array.shape}. Keep the batch along axis 0."
            )
        return array

    if not isinstance(values, Mapping):
        return numbers, checked(values, "values")
    if not values or not all(isinstance(key, str) and key for key in values):
        raise TypeError(
            f"A dict of values needs one or more names as its keys, but it has {list(values)}. "
            "Pass one such as {'score': scores}."
        )
    return numbers, {key: checked(value, f"values[{key!r}]") for key, value in values.items()}


def _as_array(value: Any, subject: str) -> np.ndarray:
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


def row_like(values: Values) -> np.ndarray:
    """Return an array of no rows that could hold these. A dict becomes a structured dtype."""
    if isinstance(values, dict):
        return np.empty(0, [(key, one.dtype, one.shape[1:]) for key, one in values.items()])
    return np.empty((0, *values.shape[1:]), values.dtype)


def fields_of(rows: np.ndarray) -> Values:
    """Undo `row_like`, with views."""
    return {key: rows[key] for key in rows.dtype.names} if rows.dtype.names else rows


def form_of(values: Values) -> Any:
    """Return what must stay the same from one batch to the next."""
    if isinstance(values, dict):
        return {key: form_of(one) for key, one in values.items()}
    return values.dtype, text_type(values), values.shape[1:]


def describe(values: Values) -> str:
    if isinstance(values, dict):
        fields = (f"{key!r}: {describe(one)}" for key, one in values.items())
        return f"{{{', '.join(fields)}}}"
    kind = text_type(values)
    return f"{kind.__name__ if kind else values.dtype}{list(values.shape[1:]) or ''}"


def filler(fill: Any, row: np.ndarray) -> np.ndarray:
    """Return an array of one row like ``row`` that holds ``fill``, or raise if it cannot."""
    result = np.empty((1, *row.shape[1:]), row.dtype)
    fields = fields_of(result)
    if isinstance(fill, Mapping) and not (isinstance(fields, dict) and set(fill) == set(fields)):
        raise ValueError(
            f"A dict as fill needs the keys of the values, but it has {list(fill)}, and the values "
            f"are {describe(fields)}. Give it a value for each key, or pass one value for all."
        )
    for key, field in fields.items() if isinstance(fields, dict) else [(None, fields)]:
        value = fill[key] if isinstance(fill, Mapping) else fill
        if not _assign_unchanged(field, value):
            raise ValueError(
                f"fill must fit in a row, but it is {value!r:.80}, and a row is {describe(field)}. "
                "Pass a fill of that type, such as -1 for integers, or convert the values."
            )
    return result


def missing_row(row: np.ndarray) -> np.ndarray:
    """Return an array of one row like ``row`` that holds NaN, NaT or ``None``."""
    result = np.empty((1, *row.shape[1:]), row.dtype)
    fields = fields_of(result)
    for field in fields.values() if isinstance(fields, dict) else [fields]:
        if not _assign_unchanged(field, None):
            raise ValueError(
                f"A subset's result has all the rows of its source, but {describe(fields)} has no "
                "NaN for the others. Pass fill=, such as -1 for integers."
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
        self, row: np.ndarray, put: Callable[..., None], *, at_once: bool, group: int = 0
    ) -> None:
        self._row, self._put, self._group = row, put, group
        nbytes = row.itemsize * math.prod(row.shape[1:]) + _STRING_BYTES * row.dtype.hasobject
        self._capacity = self._limit = max(BLOCK_BYTES // (nbytes + _BOOKKEEPING), 1)
        self._executor = DaemonExecutor(_IN_FLIGHT if at_once else 1, "write")
        self._sending: deque[tuple[Future[None], Block]] = deque()
        self._used = 0  # rows of the block that is being filled
        self._use(self._new_block())

    def add(self, numbers: np.ndarray, values: Values) -> None:
        """Copy some rows. This waits only when earlier blocks are still on their way."""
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
            self._block[0][place] = numbers[given]
            if isinstance(values, dict):
                for key, field in values.items():
                    self._fields[key][place] = field[given]
            else:
                self._block[1][place] = values[given]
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
        future = self._executor.submit(self._put, numbers[: self._used], rows[: self._used])
        self._sending.append((future, self._block))
        self._use(spare or self._new_block())

    def _new_block(self) -> Block:
        count = max(self._capacity, self._group)
        empty = BufferPool().empty  # once malloc has freed a block, it keeps all that is smaller
        rows = empty((count, *self._row.shape[1:]), self._row.dtype)
        return empty((count,), np.dtype(np.int64)), rows

    def _use(self, block: Block) -> None:
        self._block, self._fields, self._used = block, fields_of(block[1]), 0


def is_a_range(numbers: np.ndarray) -> bool:
    return bool((numbers[1:] == numbers[:-1] + 1).all())
