"""Parquet as pandas, Spark, Hive and Polars write it. Most of this needs no cluster."""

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

import dask_torch_data as dtd
from dask_torch_data._cli import parquet
from dask_torch_data._compat import graph as graph_compat
from tests.support.oracle import assert_same, collated, loaded, objects

BIG = 2**53 + 1
DAY = datetime.date(1970, 1, 2)

persists = pytest.mark.parametrize("persist", [True, False])


def write(folder, files, **options):
    for name, columns in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), folder / name, **options)
    return folder


def opened(path, *columns, persist=True, chunk_rows=None):
    return parquet.open_table(path, parquet.find(path), chunk_rows, columns, persist)


def dataset_of(path, *columns, persist=True):
    return dtd.DaskDataset(opened(path, *columns, persist=persist), persist=persist)


def values_of(path, *columns, persist=True):
    (rows,) = dataset_of(path, *columns, persist=persist)[:]
    return {name: values.tolist() for name, values in rows.items()}


def test_a_folder_has_the_files_that_pyarrow_reads(tmp_path):
    names = ["000000_0", "a.snappy.parquet", "more/b.pq", "_temporary/0/c.parquet", "_d.parquet"]
    names += [".ipynb_checkpoints/e.parquet", "more/.hive-staging/f.parquet", ".g.parquet"]
    folder = write(tmp_path / "_k=1", {name: {"v": [name]} for name in names})
    (folder / "_SUCCESS").touch()
    (folder / ".a.snappy.parquet.crc").write_text("crc")
    assert values_of(folder) == pq.read_table(folder).to_pydict() == {"v": names[:3]}
    (folder / "README.md").write_text("Clicks")
    assert values_of(folder) == {"v": names[:3]}


@pytest.mark.parametrize(("name", "content"), [("1.csv", "v\n2"), ("000001_0", "")])
def test_another_file_that_may_hold_rows_is_refused(tmp_path, name, content):
    (write(tmp_path, {"0.parquet": {"v": [1]}}) / name).write_text(content)
    with pytest.raises(ValueError, match=name):
        opened(tmp_path)


@pytest.mark.parametrize("log", ["_delta_log/0.json", "metadata/v1.metadata.json"])
def test_a_table_with_a_transaction_log_is_refused(tmp_path, log):
    write(tmp_path, {"data/0.parquet": {"v": [1]}})
    (tmp_path / log).parent.mkdir()
    (tmp_path / log).write_text("{}")
    for path in (tmp_path, tmp_path / "data"):
        with pytest.raises(ValueError, match="Export the table"):
            opened(path)
    assert values_of(tmp_path / "data/0.parquet") == {"v": [1]}


def test_a_linked_partition_is_read(tmp_path):
    write(tmp_path, {"t/k=1/0.parquet": {"v": [1]}, "elsewhere/0.parquet": {"v": [2]}})
    (tmp_path / "t/k=2").symlink_to(tmp_path / "elsewhere")
    assert values_of(tmp_path / "t") == {"v": [1, 2], "k": [1, 2]}


@pytest.mark.parametrize(("name", "size"), [("b.parquet", 0), ("b.parquet", 50), ("b", 50)])
def test_a_damaged_file_is_not_skipped(tmp_path, name, size):
    write(tmp_path, {"a.parquet": {"v": [1]}})
    (tmp_path / name).write_bytes((tmp_path / "a.parquet").read_bytes()[:size])
    with pytest.raises(ValueError, match=rf"/{name}' cannot be read.*remove it"):
        opened(tmp_path)
    (tmp_path / name).unlink()
    assert values_of(tmp_path) == {"v": [1]}


def test_an_outdated_metadata_file_hides_no_rows(tmp_path):
    dd.from_dict({"v": [1, 2]}, npartitions=2).to_parquet(tmp_path, write_metadata_file=True)
    write(tmp_path, {"part.2.parquet": {"v": [3]}})
    assert values_of(tmp_path) == {"v": [1, 2, 3]}


@persists
def test_types(tmp_path, persist):
    days = np.array(["1970-01-02", "1960-01-01"], "M8[D]")
    times = np.array(["2020-01-01T12", "1960-01-01"], "M8[us]")
    prices = objects(decimal.Decimal("0.1"), None)
    points = objects({"x": BIG, "y": None}, {"x": None, "y": 1})
    columns = {
        "day": (pa.array(days), days),
        "days": (pa.array([[day] for day in days.tolist()]), days[:, None]),
        "when": (pa.array(times, pa.timestamp("us", "America/Lima")), times),
        "ids": (pa.array([[BIG], [1]]), np.array([[BIG], [1]])),
        "grid": (pa.array([[[BIG, 1]], [[2, 3]]]), np.array([[[BIG, 1]], [[2, 3]]])),
        "tokens": (pa.array([[BIG], []]), objects(np.array([BIG]), np.array([], int))),
        "vector": (pa.array([[0.5, None], [1, 2]]), np.array([[0.5, np.nan], [1, 2]])),
        "point": (pa.array(points), points),
        "price": (pa.array(prices), prices),
        "coded": (pa.array(["b", "a"]).dictionary_encode(), objects("b", "a")),
        "a.b": (pa.array([None, "x"]), objects(None, "x")),
    }
    table = pa.table({name: stored for name, (stored, _) in columns.items()})
    write(tmp_path, {"0.parquet": table[:1], "1.parquet": table[1:]})
    dataset = dataset_of(tmp_path, persist=persist)
    expected = ({name: read for name, (_, read) in columns.items()},)
    assert_same(dataset[:], expected)
    assert_same(loaded(dataset), collated(expected))


def test_the_dtypes_of_pandas_are_kept(tmp_path):
    frame = pd.DataFrame(
        {
            "count": pd.array([1, None], "Int8"),
            "kind": pd.Categorical(["b", "a"]),
            "month": pd.period_range("2020-01", periods=2, freq="M"),
            "ids": pd.array([[1], [2]], pd.ArrowDtype(pa.list_(pa.field("element", pa.int32())))),
        },
        pd.DatetimeIndex(["2020-01-02", "2020-01-01"]),
    )
    frame.to_parquet(tmp_path / "t.parquet")
    table = opened(tmp_path)
    assert not table["kind"].cat.known
    pd.testing.assert_frame_equal(table.compute(scheduler="sync"), frame)


@persists
@pytest.mark.parametrize(
    "column",
    [[BIG, None], pa.array([2**64 - 1, None], pa.uint64()), [[BIG], [None]], [[[BIG]], [[None]]]],
)
@pytest.mark.parametrize("statistics", [True, False])
def test_a_large_integer_beside_a_null_is_exact(tmp_path, column, persist, statistics):
    write(tmp_path, {"t.parquet": {"id": column}}, write_statistics=statistics)
    dataset = dataset_of(tmp_path, persist=persist)
    assert dataset[0][0]["id"].tolist() == pq.read_table(tmp_path)["id"][0].as_py()
    with pytest.raises(ValueError, match=r"Column 'id' .* missing value"):
        dataset[1]


@pytest.mark.parametrize("other", [{"id": [None]}, {"v": [0]}])
def test_a_large_integer_is_exact_if_another_file_has_none(tmp_path, other):
    write(tmp_path, {"0.parquet": other, "1.parquet": {"id": [BIG]}}, write_statistics=False)
    assert dataset_of(tmp_path)[1][0]["id"].tolist() == BIG


def test_text_that_only_some_files_have_as_categories(tmp_path):
    coded = pa.array(["a"]).dictionary_encode()
    write(tmp_path, {"0.parquet": {"v": coded}, "1.parquet": {"v": ["b"]}})
    assert values_of(tmp_path) == {"v": ["a", "b"]}


@pytest.mark.parametrize("statistics", [True, False])
def test_small_integers_beside_a_null_are_floats(tmp_path, statistics):
    write(tmp_path, {"t.parquet": {"age": [31, None]}}, write_statistics=statistics)
    assert_same(dataset_of(tmp_path)[:], ({"age": np.array([31, np.nan])},))


@persists
def test_hive_partitions(tmp_path, persist):
    table = pa.table({"v": [0, 1, 2], "site": ["a/b c", None, "é"], "year": [None, 1, 2]})
    table = table.append_column("month", pa.array([7, 7, 8]))
    pq.write_to_dataset(table, tmp_path, partition_cols=["site", "year", "month"])
    (rows,) = dataset_of(tmp_path, persist=persist)[:]
    order = rows["v"].argsort()
    assert rows["site"][order].tolist() == ["a/b c", None, "é"]
    assert_same(rows["year"][order], np.array([np.nan, 1, 2]))
    assert_same(rows["month"][order], np.array([7, 7, 8], "i4"))
    assert sorted(values_of(tmp_path, "month")["month"]) == [7, 7, 8]


def test_a_partition_that_is_also_in_the_files_keeps_its_type(tmp_path):
    write(tmp_path, {f"code={code}/0.parquet": {"code": [code]} for code in ("007", "8")})
    assert values_of(tmp_path) == {"code": ["007", "8"]}


@persists
def test_a_named_index_whether_or_not_it_is_a_range(tmp_path, monkeypatch, persist):
    monkeypatch.setattr(parquet, "_CHUNK_BYTES", 1)
    for number, index in enumerate([pd.RangeIndex(10, 16, 2), pd.Index([3, 1, 7])]):
        frame = pd.DataFrame({"v": [0, 1, 2]}, index.rename("id"))
        frame.to_parquet(tmp_path / f"{number}.parquet", row_group_size=2)
    ids = [10, 12, 14, 3, 1, 7]
    assert values_of(tmp_path, persist=persist) == {"v": [0, 1, 2] * 2}
    assert values_of(tmp_path, "id", "v", persist=persist) == {"id": ids, "v": [0, 1, 2] * 2}
    assert opened(tmp_path).reset_index()["id"].compute(scheduler="sync").tolist() == ids


def test_labels_that_are_not_text(tmp_path):
    pd.DataFrame([[1, 2]]).to_parquet(tmp_path / "t.parquet")
    assert values_of(tmp_path) == pq.read_table(tmp_path).to_pydict() == {"0": [1], "1": [2]}


@persists
def test_files_with_different_schemas(tmp_path, persist):
    first = {"note": [None], "size": [1], "id": pa.array([1], pa.int32()), "old": ["x"]}
    second = {"new": ["y"], "id": [BIG], "size": [0.5], "note": ["hi"]}
    write(tmp_path, {"0.parquet": first, "1.parquet": second})
    expected = {"note": [None, "hi"], "size": [1, 0.5], "id": [1, BIG], "old": ["x", None]}
    assert values_of(tmp_path, persist=persist) == expected | {"new": [None, "y"]}
    assert values_of(tmp_path, "new", persist=persist) == {"new": [None, "y"]}


@pytest.mark.parametrize("values", [(1, "007"), (True, 5), (0.5, BIG)])
def test_a_file_that_does_not_fit_is_named(shell, tmp_path, values):
    write(tmp_path, {f"{n}.parquet": {"a": [one], "b": [n]} for n, one in enumerate(values)})
    error = shell.error("publish", "t", tmp_path)
    assert "1.parquet" in error and "--column" in error
    shell("publish", "t", tmp_path, "--column=b")
    with dtd.DaskDataset("t") as dataset:
        assert dataset[:][0]["b"].tolist() == [0, 1]


def test_lengths_are_known_without_reading(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_CHUNK_BYTES", 1)
    files = {"0.parquet": {"v": [0, 1, 2]}, "1.parquet": {"v": pa.array([], pa.int64())}}
    frame = opened(write(tmp_path, files, row_group_size=2), persist=False)
    assert (
        graph_compat.stored_lengths(frame)
        == graph_compat.stored_lengths(frame["v"] + 1)
        == [2, 1, 0]
    )
    for other in (frame[frame["v"] > 0], frame.partitions[::-1], (frame + 1).optimize()):
        (rows,) = dtd.DaskDataset(other, persist=False)[:]
        assert rows["v"].tolist() == other.compute(scheduler="sync")["v"].tolist()


@pytest.mark.parametrize("option", ["--persist", "--no-persist", "--chunk-rows=5"])
def test_workers_without_this_package_read_the_same(shell, tmp_path, option):
    table = pa.table({"day": [DAY] * 2, "ids": [[BIG]] * 2, "site": ["a", None]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["site"])
    write(tmp_path, {"_temporary/0.parquet": table})
    assert shell("publish", "t", tmp_path, option).stderr == ""
    with dtd.DaskDataset("t") as dataset:
        (batch,) = loaded(dataset)
    days, ids = torch.tensor([86_400 * 10**9] * 2), torch.tensor([[BIG]] * 2)
    assert_same(batch, {"day": days, "ids": ids, "site": [None, "a"]})
    with dtd.DaskDataset(dtd.named_dataframe("t")["ids"]) as dataset:
        assert dataset[:][0].tolist() == [[BIG]] * 2


@persists
def test_a_date_is_a_tensor_from_python_too(tmp_path, persist):
    write(tmp_path, {"t.parquet": {"day": [DAY]}})
    frames = [dd.read_parquet(tmp_path), pd.DataFrame({"day": [DAY]}).astype("date32[pyarrow]")]
    with dask.config.set({"dataframe.convert-string": False}):
        frames += [dd.read_parquet(tmp_path, dtype_backend="pyarrow")]
        frames += [dd.read_parquet(tmp_path).astype("date32[pyarrow]")]
    for frame in frames:
        batch = loaded(dtd.DaskDataset(frame, persist=persist))
        assert_same(batch, [{"day": torch.tensor([86_400 * 10**9])}])
