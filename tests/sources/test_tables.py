"""Tables, as files really give them."""

import datetime
import decimal

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader

import dask_torch_data as dtd
from tests.support.oracle import assert_same, collated, frame_of, loaded, objects, via_rows

persists = pytest.mark.parametrize("persist", [None, False])

BIG = 2**53 + 1


def write(folder, *parts, **options):
    """Write one file for each dict of columns, as a tool other than pandas would."""
    tables = [pa.table(part) for part in parts]
    schema = pa.unify_schemas([table.schema for table in tables])
    for number, table in enumerate(tables):
        pq.write_table(table.cast(schema), folder / f"part.{number}.parquet", **options)
    return str(folder)


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    """Files of uneven lengths, which are not in the order of their ids."""
    ids = [np.arange(20, 27), np.arange(0), np.arange(10, 15), np.arange(3)]
    parts = ({"id": part, "half": part / 2} for part in ids)
    return write(tmp_path_factory.mktemp("numbered"), *parts, row_group_size=2)


READS = {
    "plain": dd.read_parquet,
    "series": lambda path, **how: dd.read_parquet(path, **how).half,
    "row groups": lambda path, **how: dd.read_parquet(path, split_row_groups=True),
    "filters": lambda path, **how: dd.read_parquet(path, filters=[("id", ">", 11)], **how),
    "filtered": lambda path, **how: dd.read_parquet(path, **how).query("id % 2 == 0"),
    "index": lambda path, **how: dd.read_parquet(path, index="id").index,
    "some": lambda path, **how: dd.read_parquet(path, **how).partitions[2:],
    "reordered": lambda path, **how: dd.read_parquet(path, **how).partitions[::-1],
    "assigned": lambda path, **how: dd.read_parquet(path, **how).eval("twice = 2 * id"),
    "joined": lambda path, **how: dd.concat([dd.read_parquet(path, **how)] * 2),
}


@persists
@pytest.mark.parametrize("filesystem", ["fsspec", "arrow"])
@pytest.mark.parametrize("read", READS)
def test_parquet_rows_are_positional(numbered, read, filesystem, persist):
    frame = READS[read](numbered, filesystem=filesystem)
    expected = frame.compute()
    if expected.ndim == 2:
        expected = {name: column.to_numpy() for name, column in expected.items()}
    else:
        expected = expected.to_numpy()
    assert_same(dtd.DaskDataset(frame, persist=persist)[:], (expected,))


@pytest.mark.parametrize("filesystem", ["fsspec", "arrow"])
def test_parquet_files_that_dask_sorts_by_their_divisions(tmp_path, filesystem):
    for number, ids in enumerate([range(20, 27), range(10, 15), range(3)]):
        part = pd.DataFrame({"x": ids}, pd.Index(list(ids), name="id"))
        part.to_parquet(tmp_path / f"{number}.parquet")
    frame = dd.read_parquet(str(tmp_path), calculate_divisions=True, filesystem=filesystem)
    assert_same(dtd.DaskDataset(frame.x, persist=False)[:], (frame.x.compute().to_numpy(),))


@persists
@pytest.mark.parametrize("backend", [None, "numpy_nullable", "pyarrow"])
def test_parquet_types(tmp_path, backend, persist):
    times = np.array(["2020-01-01T12", "1960-01-01", "2200-01-01"], "M8[us]")
    vectors = np.arange(6, dtype="f4").reshape(3, 2)
    tokens = objects(*(np.arange(length, dtype="i4") for length in (2, 2, 0)))
    words = objects(None, "b", "a")
    columns = {
        "big": (pa.array([BIG, 1, 2]), np.array([BIG, 1, 2])),
        "real": (pa.array([None, 0.5, 1.0]), np.array([np.nan, 0.5, 1.0])),
        "flag": (pa.array([True, False, True]), np.array([True, False, True])),
        "word": (pa.array(words), words),
        "coded": (pa.array(words).dictionary_encode(), words),
        "when": (pa.array(times, pa.timestamp("us", "America/Lima")), times),
        "vector": (pa.array(list(vectors)), vectors),
        "fixed": (pa.array(list(vectors), pa.list_(pa.float32(), 2)), vectors),
        "tokens": (pa.array(list(tokens)), tokens),
        "matrix": (pa.array([[row, row] for row in vectors]), np.stack([vectors] * 2, axis=1)),
        "blob": (pa.array([b"\xff", b"", None]), objects(b"\xff", b"", None)),
        "price": (pa.array([decimal.Decimal("0.1")] * 3), objects(*[decimal.Decimal("0.1")] * 3)),
        "point": (pa.array([{"x": 1}] * 3), objects(*[{"x": 1}] * 3)),
    }
    table = pa.table({name: stored for name, (stored, _) in columns.items()})
    frame = dd.read_parquet(write(tmp_path, table[:1], table[1:]), dtype_backend=backend)
    dataset = dtd.DaskDataset(frame, persist=persist)
    expected = ({name: read for name, (_, read) in columns.items()},)
    assert_same(dataset[:], expected)
    assert_same(loaded(dataset), collated(expected))


@persists
def test_hive_partitions_give_values_not_codes(tmp_path, persist):
    frame = pd.DataFrame({"year": [2021, 2024, 2024], "site": ["b", "a", "c"], "x": [0, 1, 2]})
    frame.to_parquet(tmp_path, partition_cols=["year", "site"])
    (batch,) = loaded(dtd.DaskDataset(dd.read_parquet(tmp_path), persist=persist))
    assert batch["year"].tolist() == [2021, 2024, 2024]
    assert (batch["site"], batch["x"].tolist()) == (["b", "a", "c"], [0, 1, 2])


@persists
@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow"])
def test_a_nullable_integer_stays_exact_beside_a_missing_one(tmp_path, backend, persist):
    frame = dd.read_parquet(
        write(tmp_path, {"id": [1]}, {"id": [BIG, None]}), dtype_backend=backend
    )
    dataset = dtd.DaskDataset(frame, persist=persist)
    assert_same(dataset[:2], ({"id": np.array([1, BIG])},))
    with pytest.raises(ValueError, match=r"Column 'id' of source 0 has a missing value.*fillna"):
        dataset[2]


@persists
@pytest.mark.parametrize("first", [[1], [None]])
def test_an_integer_that_pyarrow_has_rounded_is_not_delivered(tmp_path, first, persist):
    path = write(tmp_path, {"id": first}, {"id": [BIG, 5, None]})
    dataset = dtd.DaskDataset(dd.read_parquet(path), persist=persist)
    assert_same(dataset[[2]], ({"id": np.array([5], int if persist is False else float)},))
    with pytest.raises(ValueError, match=r"Column 'id' .* dtype_backend"):
        dataset[1]
    if persist is None:
        assert np.isnan(dataset[3][0]["id"])
    else:
        with pytest.raises(ValueError, match=r"Column 'id' .* missing value"):
            dataset[3]


@persists
def test_a_boolean_column_with_a_null_in_one_file(tmp_path, persist):
    path = write(tmp_path, {"ok": [True]}, {"ok": [False, None]})
    dataset = dtd.DaskDataset(dd.read_parquet(path), persist=persist)
    assert_same(dataset[:2], ({"ok": np.array([True, False])},))
    with pytest.raises(ValueError, match=r"Column 'ok' .* missing value"):
        dataset[2]


@persists
@pytest.mark.parametrize("convert", [True, False])
def test_csv(tmp_path, convert, persist):
    files = ["z,,1.5,2020-01-02\nx,hello,,2020-01-03\n", "", "x,,2,2020-01-04\ny,,3,\n"]
    for number, lines in enumerate(files):
        (tmp_path / f"{number}.csv").write_text("kind,note,size,day\n" + lines)
    with dask.config.set({"dataframe.convert-string": convert}):
        frame = dd.read_csv(tmp_path / "*.csv", dtype={"kind": "category"})
        frame["day"] = dd.to_datetime(frame["day"])
    assert not frame.kind.cat.known
    (rows,) = dtd.DaskDataset(frame, persist=persist)[:]
    assert rows["kind"].tolist() == ["z", "x", "x", "y"]
    assert rows["note"].tolist() == [None, "hello", None, None]
    assert_same(rows["size"], np.array([1.5, np.nan, 2, 3]))
    assert rows["day"].astype("M8[D]").tolist()[2:] == [datetime.date(2020, 1, 4), None]


@persists
def test_partitions_made_categorical_separately(persist):
    for values in (["z", "x", "x", "y"], [30, 10, 10, 20]):
        series = dd.from_pandas(pd.Series(values), npartitions=2).astype("category")
        assert dtd.DaskDataset(series, persist=persist)[:][0].tolist() == values


@pytest.mark.parametrize(
    "column",
    [
        pd.array([1, None], "Int8"),
        pd.array([True, None], "boolean"),
        pd.array([1, None], "int64[pyarrow]"),
        pd.Categorical([1, None]),
        pd.array([[1], [None]], pd.ArrowDtype(pa.list_(pa.int64()))),
        objects([1], None),
    ],
    ids=lambda column: str(column.dtype),
)
def test_a_missing_value_that_its_type_cannot_show(column):
    dataset = dtd.DaskDataset(pd.DataFrame({"fine": [0, 1], "gappy": column}))
    assert np.all(dataset[0][0]["gappy"] == 1)
    with pytest.raises(ValueError, match=r"Column 'gappy' of source 0 has a missing .*Fill"):
        dataset[1]


def test_a_missing_vector_of_floats_is_all_nan():
    dataset = dtd.DaskDataset(frame_of(pd.Series([None]), pd.Series([[1.0, 2.0]])))
    assert_same(dataset[:], (np.array([[np.nan, np.nan], [1, 2]]),))


def test_an_integer_is_not_rounded_to_join_floats():
    for floats, integers in [([0.5], [BIG]), ([[0.5]], [[BIG]]), ([[0.5, 1]], [[0.5, BIG]])]:
        dataset = dtd.DaskDataset(frame_of(pd.Series(floats), pd.Series(integers)))
        assert np.all(dataset[0][0] == floats[0])
        with pytest.raises(ValueError, match="is read as float64"):
            dataset[1]


@persists
@pytest.mark.parametrize("collate_fn", [None, via_rows])
def test_lists_are_ragged_in_every_batch_if_one_partition_differs(collate_fn, persist):
    series = frame_of(pd.Series([[1, 2], [3, 4]]), pd.Series([[5]]))
    dataset = dtd.DaskDataset({"tokens": series}, persist=persist)
    batch = next(iter(DataLoader(dataset, 2, collate_fn=collate_fn)))
    assert_same(batch, {"tokens": [torch.tensor([1, 2]), torch.tensor([3, 4])]})


def test_a_collate_fn_can_pad_ragged_rows_in_place():
    def pad(rows):
        for row in rows:
            row["tokens"] = np.pad(row["tokens"], (0, 2 - len(row["tokens"])))
        return via_rows(rows)

    dataset = dtd.DaskDataset({"tokens": pd.Series([[1, 2], [3]])})
    assert_same(loaded(dataset, collate_fn=pad), {"tokens": torch.tensor([[1, 2], [3, 0]])})


def test_other_pandas_types_are_objects():
    frame = pd.DataFrame(
        {"month": pd.period_range("2020-01", periods=2, freq="M"), "bin": pd.cut([1, 5], [0, 2, 9])}
    )
    assert loaded(dtd.DaskDataset(frame)) == [frame.to_dict("list")]


@pytest.mark.parametrize("columns", [["a", "a"], []])
def test_columns_need_distinct_labels(columns):
    with pytest.raises(ValueError, match=r"distinct labels.*rename"):
        dtd.DaskDataset(pd.DataFrame(np.ones((2, len(columns))), columns=columns))


def test_partitions_with_other_columns_are_refused():
    frame = frame_of(pd.DataFrame({"a": [1], "b": [2]}), pd.DataFrame({"b": [2], "a": [1]}))
    for persist in (None, False):
        with pytest.raises(ValueError, match="must be alike"):
            dtd.DaskDataset(frame, persist=persist)


def test_only_the_selected_columns_travel(client):
    frame = pd.DataFrame(np.arange(40_000.0).reshape(2000, 20)).rename(columns=str)
    dtd.publish("wide", frame)
    for persist in (None, False):
        with dtd.DaskDataset(dtd.named_dataframe("wide")[["3", "7"]], persist=persist) as dataset:
            assert_same(dataset[:], ({name: frame[name].to_numpy() for name in "37"},))
            assert 32_000 <= dataset.stats().bytes_fetched < 34_000


@pytest.mark.parametrize("persist", [None, False])
def test_a_frame_of_delayed_partitions(anywhere, persist):
    parts = [dask.delayed(pd.DataFrame)({"a": [first, first + 1]}) for first in (0, 2)]
    with dtd.DaskDataset(dd.from_delayed(parts, meta={"a": "int64"}), persist=persist) as dataset:
        assert dataset[[3, 0]][0]["a"].tolist() == [3, 0]
