"""One example of every kind of source, all of one length."""

import decimal
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse
import sparse
import torch
import xarray as xr

import dask_torch_data as dtd
from tests.support.oracle import array_of, cut, frame_of, objects, windows_of

ROWS = 20
UNEVEN = (3, 0, 9, 1, 7)


class Kind(NamedTuple):
    """The same data in Dask and in memory, and all of its rows as a dataset should give them."""

    lazy: Any
    memory: Any
    rows: Any
    window: dict | None = None

    def source(self, data):
        return dtd.windows(data, **self.window) if self.window else data


def array(values, rows=None):
    return Kind(array_of(*cut(values, UNEVEN)), values, values if rows is None else rows)


def table(values, rows):
    values.index = np.arange(len(values))[::-1] // 2  # repeated and unsorted
    return Kind(frame_of(*cut(values, UNEVEN)), values, rows)


def frame(**columns):
    """Each column is given as its pandas values and its rows."""
    values = pd.DataFrame({name: pd.Series(pair[0]) for name, pair in columns.items()})
    return table(values, {name: pair[1] for name, pair in columns.items()})


def matrix(convert, chunks):
    dense = (grid(ROWS, 9) * (grid(ROWS, 9) % 7 == 0)).astype("float32")
    dense[4:6] = 0
    lazy = da.from_array(dense, chunks).map_blocks(convert, meta=convert(dense[:0]))
    return Kind(lazy, convert(dense), scipy.sparse.csr_array(dense))


def grid(*shape):
    return np.arange(np.prod(shape)).reshape(shape)


def structured():
    fields = [("id", ">i8"), ("flag", "?"), ("at", "f4", (2,)), ("name", "U4")]
    values = np.zeros(ROWS, np.dtype(fields, align=True))
    values["id"], values["at"], values["name"] = BIG, grid(ROWS, 2), WORDS
    return values


def patches():
    field = grid(6, 5, 8).astype(">f4")
    rows = np.array(
        [field[t : t + 2, y : y + 3, x : x + 5 : 2] for t in range(5) for y, x in CORNERS], ">f4"
    )
    window = {"size": (2, 3, 3), "stride": (1, 2, 3), "dilation": (1, 1, 2)}
    return Kind(da.from_array(field, (4, 2, 3)), field, rows, window)


def time_windows(values, size):
    lazy = da.from_array(values, (7, *values.shape[1:]))
    return Kind(lazy, values, windows_of(values, size), {"size": size})


def frame_windows():
    columns = {"level": grid(ROWS + 2) / 2, "site": objects(*WORDS, "y", "z")}
    values = pd.DataFrame(columns)
    rows = {name: windows_of(column, 3) for name, column in columns.items()}
    return Kind(frame_of(*cut(values, (*UNEVEN, 2))), values, rows, {"size": 3})


CORNERS = [(0, 0), (0, 3), (2, 0), (2, 3)]
BIG = 2**53 + 1 + 2 * np.arange(ROWS)
WORDS = objects(*(f"w{row % 7}" for row in range(ROWS)))
GAPS = np.arange(ROWS) % 4 == 1
GAPPY_WORDS = np.where(GAPS, None, WORDS)
GAPPY_FLOATS = np.where(GAPS, np.nan, grid(ROWS))
TIMES = np.datetime64("2024-03-31T00:00", "us") + np.arange(ROWS) * np.timedelta64(17, "m")
VECTORS = grid(ROWS, 3).astype("float32")
TOKENS = objects(*(np.arange(row, row + max(row - 9, 2) * (row != 15)) for row in range(ROWS)))
THINGS = objects(*({"n": [row]} if row % 2 else decimal.Decimal(row) for row in range(ROWS)))
FIELD = grid(ROWS, 4, 5).astype("int16")
WIDE = grid(ROWS, 1100) / 4
KEPT = grid(2 * ROWS) % 8 < 4


def arrow(values, kind):
    return pd.arrays.ArrowExtensionArray(pa.array(list(values), kind))


KINDS = {
    "scalars": array(grid(ROWS) % 3 == 0),
    "tiled": Kind(da.from_array(FIELD, (UNEVEN, (1, 3), 2)), torch.tensor(FIELD), FIELD),
    "wide": array(WIDE),
    "big-endian": array(grid(ROWS, 2).astype(">f4")),
    "fortran": array(np.asfortranarray(FIELD)),
    "structured": array(structured()),
    "text": array(WORDS.astype("U4")),
    "objects": array(THINGS),
    "times": array(TIMES),
    "masked": array(np.ma.MaskedArray(grid(ROWS) + 0.0, GAPS), GAPPY_FLOATS),
    "unknown chunks": Kind(
        da.from_array(grid(2 * ROWS, 2), 4)[da.from_array(KEPT, 4)],
        grid(2 * ROWS, 2)[KEPT],
        grid(2 * ROWS, 2)[KEPT],
    ),
    "xarray": Kind(xr.DataArray(FIELD).chunk({"dim_0": 6}), xr.DataArray(FIELD), FIELD),
    "csr": matrix(scipy.sparse.csr_matrix, (UNEVEN, 9)),
    "csc tiles": matrix(scipy.sparse.csc_array, (6, 4)),
    "pydata sparse": matrix(sparse.COO.from_numpy, (6, 9)),
    "series": table(pd.Series(BIG), BIG),
    "string series": table(pd.Series(GAPPY_WORDS, dtype="string"), GAPPY_WORDS),
    "ragged series": table(pd.Series(TOKENS), TOKENS),
    "labels": table(
        pd.DataFrame({3: BIG, ("a", 1): GAPPY_FLOATS}), {3: BIG, ("a", 1): GAPPY_FLOATS}
    ),
    "pandas types": frame(
        big=(pd.array(BIG, "Int64"), BIG),
        real=(pd.array(GAPPY_FLOATS, "Float64"), GAPPY_FLOATS),
        flag=(pd.array(GAPS, "boolean"), GAPS),
        word=(pd.Categorical(GAPPY_WORDS), GAPPY_WORDS),
        grade=(pd.Categorical(BIG[::-1]), BIG[::-1]),
        zoned=(pd.DatetimeIndex(TIMES, tz="UTC").tz_convert("Europe/Oslo"), TIMES),
        lasted=(TIMES - TIMES[3], TIMES - TIMES[3]),
        vector=(VECTORS.tolist(), VECTORS.astype(float)),
        thing=(THINGS, THINGS),
    ),
    "arrow types": frame(
        big=(arrow(BIG, pa.uint64()), BIG.astype("uint64")),
        word=(arrow(GAPPY_WORDS, pa.string()), GAPPY_WORDS),
        coded=(arrow(GAPPY_WORDS, pa.dictionary(pa.int8(), pa.string())), GAPPY_WORDS),
        zoned=(arrow(TIMES.astype(int).tolist(), pa.timestamp("us", "Asia/Tokyo")), TIMES),
        vector=(arrow(VECTORS, pa.list_(pa.float32(), 3)), VECTORS),
        tokens=(arrow(TOKENS, pa.large_list(pa.int64())), TOKENS),
    ),
    "short windows": time_windows(grid(ROWS + 3, 2), 4),
    "long windows": time_windows(grid(ROWS + 39).astype("m8[s]"), 40),
    "patches": patches(),
    "frame windows": frame_windows(),
}
