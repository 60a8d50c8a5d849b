"""Fake data for testing a distributed input pipeline."""

import math as _math
import typing as _typing

import dask.array as _da
import numpy as _np
import numpy.typing as _npt

from dask_torch_data import _arguments, _shipping

__all__ = ["fake_data"]

_CHUNK_VALUES = 1 << 22
_DATA_STREAM, _LABEL_STREAM = 0, 1


def fake_data(
    size: int,
    shape: int | _typing.Sequence[int],
    *,
    classes: int = 10,
    mode: str = "random",
    dtype: _npt.DTypeLike = "float32",
    one_hot: bool = False,
    seed: int = 0,
    chunk_rows: int | None = None,
) -> tuple[_da.Array, _da.Array]:
    """Return lazy ``(data, labels)`` of ``size`` rows.

    A row depends on the seed and its index, and never on ``size``, on ``chunk_rows`` or on who
    computes it. No global random state is used.

    Parameters
    ----------
    size : int
        The number of rows.
    shape : int or tuple of int
        The shape of one row.
    classes : int
        The number of different labels.
    mode : {"random", "ones", "zeros", "unique"}
        ``"random"`` is uniform: floats in [0, 1), and integers from 0 to the dtype's maximum.
        ``"unique"`` counts up, so ``divmod(value, values_per_row)`` is a value's row and position,
        and a row's label is its index modulo ``classes``. In the other modes labels are random.
    dtype : dtype
        The dtype of the data.
    one_hot : bool
        Give float32 labels shaped ``(size, classes)``, instead of int64 classes.
    seed : int
        Decides the random values.
    chunk_rows : int, optional
        Rows in each chunk. By default, a chunk has about four million values.
    """
    size = _arguments.whole_number("size", size, 0)
    lengths = shape if isinstance(shape, _typing.Iterable) else (shape,)
    shape = tuple(_arguments.whole_number("Each length in shape", n, 1) for n in lengths)
    classes = _arguments.whole_number("classes", classes, 1)
    seed = _arguments.whole_number("seed", seed, 0)
    _arguments.one_of("mode", mode, ("random", "ones", "zeros", "unique"))
    dtype = _numeric(dtype)
    width, label_shape = _math.prod(shape), (classes,) if one_hot else ()
    if mode == "unique" and size * width - 1 > _largest_exact(dtype):
        raise ValueError(
            f"mode='unique' counts up to {size * width - 1}, but {dtype} is exact only up to "
            f"{_largest_exact(dtype)}. Pass dtype='int64', or ask for less data."
        )
    if chunk_rows is None:
        chunk_rows = max(1, _CHUNK_VALUES // max(width, _math.prod(label_shape)))
    rows = _da.arange(
        size, chunks=_arguments.whole_number("chunk_rows", chunk_rows, 1), dtype="int64"
    )

    label_dtype = _np.dtype("float32" if one_hot else "int64")
    return (
        _lazily(_data, rows, shape, dtype, mode, seed, dtype.str),
        _lazily(_labels, rows, label_shape, label_dtype, mode, seed, classes),
    )


def _lazily(
    make: _typing.Callable, rows: _da.Array, shape: tuple, dtype: _np.dtype, *settings: object
) -> _da.Array:
    return rows.map_blocks(
        _shipping.ByValue(make),
        shape,
        *settings,
        new_axis=list(range(1, 1 + len(shape))),
        chunks=(rows.chunks[0], *shape),
        meta=_np.empty((0,) * (1 + len(shape)), dtype),
    )


def _numeric(dtype: _npt.DTypeLike) -> _np.dtype:
    try:
        if (parsed := _np.dtype(dtype)).kind in "biufc":
            return parsed
    except TypeError:
        pass
    raise TypeError(f"dtype must be a numeric NumPy dtype, but it is {dtype!r}. Try 'float32'.")


def _largest_exact(dtype: _np.dtype) -> int:
    if dtype.kind in "fc":
        return 2 ** (_np.finfo(dtype).nmant + 1)
    return 1 if dtype.kind == "b" else _np.iinfo(dtype).max


def _data(rows: _np.ndarray, shape: tuple, mode: str, seed: int, code: str) -> _np.ndarray:
    dtype, width = _np.dtype(code), _math.prod(shape)
    values: _np.ndarray
    if mode in ("ones", "zeros"):
        return _np.full((len(rows), *shape), mode == "ones", dtype)
    if mode == "unique":
        values = rows[:, None] * width + _np.arange(width)
    elif dtype.kind in "biu":
        values = _bits(rows, width, seed, _DATA_STREAM) & _largest_exact(dtype)
    else:
        # No more digits than the dtype holds, or rounding could give 1.
        digits = min(_np.finfo(dtype).nmant + 1, 53)
        words = _bits(rows, width * (2 if dtype.kind == "c" else 1), seed, _DATA_STREAM)
        values = (words >> (64 - digits)) / 2.0**digits
        values = values.view(_np.complex128) if dtype.kind == "c" else values
    return values.astype(dtype).reshape(len(rows), *shape)


def _labels(rows: _np.ndarray, shape: tuple, mode: str, seed: int, classes: int) -> _np.ndarray:
    numbers = rows if mode == "unique" else _bits(rows, 1, seed, _LABEL_STREAM)[:, 0]
    labels = (numbers % classes).astype(_np.int64)
    return (labels[:, None] == _np.arange(classes)).astype(_np.float32) if shape else labels


def _bits(rows: _np.ndarray, width: int, seed: int, stream: int) -> _np.ndarray:
    """Return ``width`` random words for each of consecutive rows, from one endless sequence."""
    counter, skip = divmod(int(rows[0]) * width if len(rows) else 0, 4)  # 4 words for each count
    generator = _np.random.Philox(_np.random.SeedSequence(seed, spawn_key=(stream,)), counter)
    return generator.random_raw(skip + len(rows) * width)[skip:].reshape(len(rows), width)
