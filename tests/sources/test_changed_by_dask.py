"""A frame is refused if Dask would change its values before a dataset sees them."""

import dask
import dask.dataframe as dd
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dask_torch_data as dtd
from tests.sources.test_exact_types import ARROW, series
from tests.support.oracle import assert_same

BIG = 2**53 + 1

persists = pytest.mark.parametrize("persist", [None, False])


def written(folder, values, **options):
    table = pa.table({"ids": values, "row": range(len(values))})
    pq.write_table(table, folder / "part.parquet", **options)
    return str(folder)


@persists
@pytest.mark.parametrize(("filesystem", "statistics"), [("fsspec", True), ("arrow", False)])
@pytest.mark.parametrize(
    "values",
    [
        pa.array([[BIG], [None]]),
        pa.array([[[2**64 - 1]], [[None]]], pa.list_(pa.list_(pa.uint64()))),
        pa.array([{"id": -BIG}, None]),
        pa.array([[{"id": BIG}], [{"id": None}]]),
        pa.array([[("a", BIG)], [("b", None)]], pa.map_(pa.string(), pa.int64())),
    ],
    ids=lambda values: str(values.type),
)
def test_nested_integers_beside_nulls(tmp_path, values, filesystem, statistics, persist):
    path = written(tmp_path, values, write_statistics=statistics)
    frame = dd.read_parquet(path, filesystem=filesystem)
    for source in frame, frame["ids"], frame.rename(columns=str.upper):
        with pytest.raises(ValueError, match=r"column 'ids' of source 0 .*dtype_backend='pyarrow'"):
            dtd.DaskDataset(source, persist=persist)
    assert dtd.DaskDataset.from_table(frame, ["row"], persist=persist)[1] == {"row": 1}
    exact = dd.read_parquet(path, filesystem=filesystem, dtype_backend="pyarrow")
    (first,) = dtd.DaskDataset(exact["ids"], persist=persist)[0]
    assert (first.tolist() if hasattr(first, "tolist") else first) == values[0].as_py()


@persists
@pytest.mark.parametrize(
    "values", [[[BIG], []], [[1], [None]], [{"id": BIG, "n": 1}, {"id": 1, "n": None}]]
)
def test_nested_integers_that_stay_exact(tmp_path, values, persist):
    frame = dd.read_parquet(written(tmp_path, values))
    (first,) = dtd.DaskDataset(frame["ids"], persist=persist)[0]
    assert (first.tolist() if hasattr(first, "tolist") else first) == values[0]


@persists
@pytest.mark.parametrize("values", [[[1, 2], [3]], [{"a": 1}, None], [1, "a"], [b"a", b"b"]])
def test_objects_that_from_pandas_turns_into_text(values, persist):
    table = pd.DataFrame({"odd": values, "word": pd.Series(["a", None], dtype=object)})
    frame = dd.from_pandas(table, npartitions=2)
    for source in frame, frame["odd"], dd.from_pandas(table["odd"]):
        with pytest.raises(ValueError, match=r"column 'odd' of source 0 into text.*convert-string"):
            dtd.DaskDataset(source, persist=persist)
    assert dtd.DaskDataset(frame["word"], persist=persist)[:][0].tolist() == ["a", None]
    with dask.config.set({"dataframe.convert-string": False}):
        kept = dd.from_pandas(table["odd"], npartitions=2)
    (first,) = dtd.DaskDataset(kept, persist=persist)[0]
    assert (first.tolist() if hasattr(first, "tolist") else first) == values[0]


@persists
def test_such_frames_are_not_published(client, tmp_path, persist):
    rounded = dd.read_parquet(written(tmp_path, [[BIG], [None]]))
    for frame in rounded, dd.from_pandas(pd.DataFrame({"ids": [[1], [2]]})):
        with pytest.raises(ValueError, match="column 'ids' of 'table'"):
            dtd.publish("table", frame, persist=persist is None)
    assert not client.list_datasets()


def test_arrow_types_that_dask_cannot_hold_are_published(client):
    table = pd.DataFrame({name: series(stored) for name, (stored, _) in ARROW.items()})
    with pytest.raises(TypeError, match=r"column 'union' of 'table' has .*leave it out"):
        dtd.publish("table", table)
    expected = {name: rows for name, (_, rows) in ARROW.items() if name != "union"}
    dtd.publish("table", table[list(expected)])
    assert_same(dtd.DaskDataset.from_table("table")[:], expected)
    dtd.publish("runs", table["runs"])
    assert_same(dtd.DaskDataset("runs")[:], (expected["runs"],))
