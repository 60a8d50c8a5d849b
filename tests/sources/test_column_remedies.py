"""Each remedy for a value that cannot be represented is followed here."""

import re

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dask_torch_data as dtd
from tests.support.oracle import array_of, assert_same, frame_of

BIG = 2**53 + 1

pytestmark = pytest.mark.parametrize("persist", [None, False])


def read(source, persist):
    return dtd.DaskDataset(source, persist=persist)[:][0]


def refusal(source, persist, match):
    with pytest.raises(ValueError, match=match) as caught:
        read(source, persist)
    return str(caught.value)


def stored(folder, values, backend="pyarrow"):
    pq.write_table(pa.table({"x": values}), folder / "t.parquet")
    return dd.read_parquet(folder, dtype_backend=backend)["x"]


def test_a_missing_integer(tmp_path, persist):
    column = stored(tmp_path, [1, None])
    refusal(column, persist, "fillna.*drop those rows.*float type")
    assert_same(read(column.fillna(0), persist), np.array([1, 0]))
    assert_same(read(column.dropna(), persist), np.array([1]))
    assert_same(read(column.astype(float), persist), np.array([1, np.nan]))


def test_a_missing_list(tmp_path, persist):
    column = stored(tmp_path, [[1, 2], None])
    refusal(column, persist, "dropna")
    assert_same(read(column.dropna(), persist), np.array([[1, 2]]))


@pytest.mark.parametrize("values", [[[1, None]], [[[1], [None]]], [[True, None]]])
def test_a_missing_value_inside_a_list(tmp_path, values, persist):
    column = stored(tmp_path, values)
    (call,) = re.findall(r"astype\(.*\)", refusal(column, persist, "inside a list"))
    floats = eval(f"column.{call}", {"column": column, "pandas": pd, "pyarrow": pa})
    assert_same(read(floats, persist), np.array(values, float))


def test_rounded_integers(tmp_path, persist):
    column = stored(tmp_path, [BIG, None], backend=None)
    with pytest.raises(ValueError, match=r"dtype_backend='pyarrow'.*astype\('float64'\)"):
        dtd.DaskDataset(column, persist=persist)[0]
    assert_same(read(column.astype("float64"), persist), np.array([BIG, np.nan]))
    assert_same(read(stored(tmp_path, [BIG, None]).dropna(), persist), np.array([BIG]))


def test_chunks_of_different_dtypes(persist):
    """The dtype wanted is the declared one, to which a Dask array's astype does not convert."""
    chunks, expected = [np.array([0.5]), np.array([BIG])], np.array([0.5, BIG])
    array, column = array_of(*chunks), frame_of(*map(pd.Series, chunks))
    (call,) = re.findall(r"map_blocks\(.*\)", refusal(array, persist, "is read as float64"))
    assert_same(read(eval(f"array.{call}", {"array": array, "dtype": float}), persist), expected)
    refusal(column, persist, r"a column with astype")
    assert_same(read(column.astype(float), persist), expected)
