import pickle
import subprocess
import sys

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask.dataframe.dask_expr.io.parquet import ReadParquet

import dask_torch_data as dtd
from dask_torch_data._compat.alignment import Aligned

ROWS = 36


def frame():
    """Each part of six rows has the same index, so only positions tell its rows apart."""
    columns = {name: np.arange(ROWS) for name in ("x", "a", "b", "c")}
    return pd.DataFrame(columns, pd.Index([3, 1, 1, 4, 0, 2] * 6, name="id"))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    for part in range(6):
        frame().iloc[6 * part : 6 * part + 6].to_parquet(folder / f"{part}.parquet")
    return folder


def doubled(dataset, name=None):
    with dataset, dtd.Writer(name, like=dataset) as writer:
        for batch in dtd.DaskDataLoader(dataset, 8, shuffle=True, threads=0):
            writer.write(batch["index"], batch["x"] * 2)
    return writer.result


def assert_lines_up(table, result):
    expected = table.compute()
    expected["score"] = expected["x"].to_numpy() * 2
    scored = table.assign(score=result)
    assert result.npartitions == table.npartitions
    assert not [step for step in scored.optimize().expr.walk() if "Shuffle" in type(step).__name__]
    pd.testing.assert_frame_equal(scored.compute(), expected)
    return scored, expected


@pytest.mark.parametrize("persist", [None, False])
@pytest.mark.filterwarnings("ignore:.*shuffle='block'")
def test_scores_become_a_column_of_filtered_files_with_no_shuffle(anywhere, files, persist):
    table = dd.read_parquet(files)
    table = table[table["a"] % 5 > 0]
    dataset = dtd.DaskDataset.from_table(table, ["x"], with_index=True, persist=persist)
    assert_lines_up(table, doubled(dataset))


@pytest.mark.parametrize("filesystem", ["fsspec", "arrow"])
def test_a_query_for_few_columns_lines_up_and_reads_only_those(files, tmp_path, filesystem):
    table = dd.read_parquet(files, filesystem=filesystem)
    assert (table["a"] + 1).optimize().npartitions < table.npartitions  # Dask joins the files
    result = doubled(dtd.DaskDataset.from_table(table, ["x"], with_index=True))
    whole = table.compute()
    for query in [
        lambda table, score: table.assign(score=score)[["a", "score"]],
        lambda table, score: table.assign(s=score + 1).groupby("a", sort=True)["s"].mean(),
        lambda table, score: table.assign(score=score.cumsum())["score"] + table["a"],
        lambda table, score: table["a"] - (table["a"] * score).mean(),
        lambda table, score: table[score > 9]["a"],
        lambda table, score: (one := table.assign(score=score))[one["a"] > 20]["score"],
    ]:
        lazy, expected = query(table, result), query(whole, whole["x"] * 2)
        reads = [step for step in lazy.simplify().expr.walk() if isinstance(step, ReadParquet)]
        assert {column for read in reads for column in read.columns} == {"a"}
        assert np.array_equal(lazy.compute(), expected)
    few = table.assign(score=result)[["a", "score"]]
    few.to_parquet(tmp_path)
    together, _ = dask.compute(few, table["a"].sum())
    for got in (together, few.persist().compute(), dd.read_parquet(tmp_path).compute()):
        assert got["score"].tolist() == (2 * got["a"]).tolist() == (2 * whole["x"]).tolist()
    assert len(few) == ROWS and few.head(2).equals(together.head(2))


def test_a_published_table_lines_up_however_it_is_used(client, files):
    dtd.publish("table", dd.read_parquet(files))
    dataset = dtd.DaskDataset.from_table("table", ["x"], with_index=True)
    result = doubled(pickle.loads(pickle.dumps(dataset)), "scores")
    table = dtd.named_dataframe("table")
    scored, expected = assert_lines_up(table, result)
    assert isinstance(result.expr, Aligned) and b"dask_torch_data" not in pickle.dumps(scored)
    for lazy, eager in [
        (scored.persist(), expected),
        (scored.partitions[2], expected.iloc[12:18]),
        (scored[scored["score"] > 9][["a", "score"]], expected.iloc[5:][["a", "score"]]),
    ]:
        pd.testing.assert_frame_equal(lazy.compute(), eager)
    pd.testing.assert_frame_equal(scored.tail(2), expected.tail(2))
    assert (result - table["x"]).compute().tolist() == list(range(ROWS))
    assert_lines_up(table, dtd.named_series("scores"))


@pytest.mark.slow
def test_a_named_result_lines_up_with_the_files_in_a_process_that_opens_them_later(client, files):
    doubled(dtd.DaskDataset.from_table(dd.read_parquet(files), ["x"], with_index=True), "scores")
    program = f"""
import dask.dataframe as dd, dask_torch_data as dtd, distributed
with distributed.Client({client.scheduler.address!r}):
    scores = dtd.named_series("scores") + 1
    scored = dd.read_parquet({str(files)!r}, columns=["a"]).assign(score=scores).compute()
    assert scored["score"].tolist() == (2 * scored["a"] + 1).tolist() == list(range(1, 72, 2))
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_known_divisions_are_kept_also_under_the_name(client):
    table = dd.from_pandas(frame().set_index(pd.date_range("2020", periods=ROWS)), 3)
    doubled(dtd.DaskDataset({"x": table["x"]}, with_index=True), "scores")
    assert dtd.named_series("scores").divisions == table.divisions
    assert_lines_up(table, dtd.named_series("scores"))


def test_a_dict_gives_a_frame_and_a_row_with_axes_an_array(anywhere):
    with dtd.Writer(like=dtd.DaskDataset(frame())) as writer:
        index = np.arange(ROWS)[::-1]
        writer.write(index, {"pair": np.c_[index, -index], "name": index.astype(str), "n": index})
    result = writer.result.compute()
    pd.testing.assert_index_equal(result.index, frame().index)
    assert list(result) == ["pair", "name", "n"] and result["n"].tolist() == list(range(ROWS))
    assert result["name"].tolist() == list(map(str, range(ROWS)))
    assert np.stack(result["pair"]).tolist() == [[row, -row] for row in range(ROWS)]


OUTPUTS = {
    "text": [f"row {row}" for row in range(ROWS)],
    "raw": [bytes([row, 0]) for row in range(ROWS)],
    "vector": np.arange(3 * ROWS, dtype=">f4").reshape(ROWS, 3),
    "best": np.array([[str(row), "other"] for row in range(ROWS)]),
    "day": np.arange(ROWS).astype("M8[D]"),
}


def assert_saves(table, folder, columns):
    table.to_parquet(folder)
    for saved in (pd.read_parquet(folder), dd.read_parquet(folder).compute()):
        for key in columns:
            expected = np.asarray(OUTPUTS[key], object if key == "raw" else None)
            assert (np.array(saved[key].tolist(), expected.dtype) == expected).all()
    assert "vector" not in columns or saved["vector"].iloc[0].dtype == "float32"


@pytest.mark.parametrize("key", OUTPUTS)
def test_a_column_of_any_kind_is_saved_beside_its_table(files, tmp_path, key):
    table = dd.read_parquet(files)
    with dtd.Writer(like=dtd.DaskDataset.from_table(table)) as writer:
        writer.write(np.arange(ROWS), OUTPUTS[key])
    assert_saves(table.assign(**{key: writer.result}), tmp_path, [key])


def test_text_and_vectors_are_saved_and_read_under_their_name(client, files, tmp_path):
    like = dtd.DaskDataset.from_table(dd.read_parquet(files))
    for name, values in {"outputs": OUTPUTS, **OUTPUTS}.items():
        with dtd.Writer(name, like=like) as writer:
            writer.write(np.arange(ROWS), values)
    assert_saves(dtd.named_dataframe("outputs"), tmp_path / "whole", OUTPUTS)
    for key in OUTPUTS:
        assert_saves(dtd.named_series(key).to_frame(), tmp_path / key, [key])
    beside = dd.read_parquet(files).assign(
        text=dtd.named_series("text"), vector=dtd.named_dataframe("outputs")["vector"]
    )
    assert_saves(beside, tmp_path / "beside", ["text", "vector"])
    row = dtd.DaskDataset.from_table("outputs")[4]
    assert (row["text"], row["raw"], row["vector"].tolist()) == ("row 4", b"\4\0", [12, 13, 14])


def test_a_chunk_with_no_text_in_it_is_saved_too(files, tmp_path):
    table = dd.read_parquet(files)
    with dtd.Writer(like=dtd.DaskDataset.from_table(table).subset([ROWS - 1])) as writer:
        writer.write([ROWS - 1], {"text": ["last"], "raw": [b"last"], "best": [["a", "b"]]})
    writer.result.to_parquet(tmp_path)
    saved = pd.read_parquet(tmp_path).dropna()
    assert (saved["text"].tolist(), saved["raw"].tolist()) == (["last"], [b"last"])


def test_a_table_that_was_shuffled_gives_the_index_of_the_rows_as_they_were_read(client):
    table = dd.from_pandas(frame().reset_index(drop=True), 3).shuffle("a", shuffle_method="tasks")
    result = doubled(dtd.DaskDataset.from_table(table, with_index=True))
    assert sorted(result.compute().items()) == [(row, 2 * row) for row in range(ROWS)]
    scored = table.assign(score=result).compute()
    assert scored["score"].tolist() == (2 * scored["x"]).tolist()


MOVED = {
    "merge": lambda table: table.merge(table[["x"]].repartition(npartitions=2), on="x"),
    "concat": lambda table: dd.concat([table, table]),
    "set_index": lambda table: table.assign(b=table["b"] % 5).set_index("b"),
}


@pytest.mark.parametrize("how", MOVED)
def test_labels_that_repeat_are_not_joined_unless_the_table_is_persisted(anywhere, how):
    table = MOVED[how](dd.from_pandas(frame().reset_index(drop=True), 3))
    result = doubled(dtd.DaskDataset.from_table(table, with_index=True))
    assert (result + result).sum().compute() == 4 * table["x"].sum().compute()
    assert (result + 1).tail(2).tolist() == (result.compute() + 1).tail(2).tolist()
    if how == "concat":
        other = doubled(dtd.DaskDataset.from_table(table, with_index=True))
        assert not (result - other).compute().any()
    for joined in (table.assign(score=result), table["x"] * (result.to_frame()["result"] > 1)):
        with pytest.raises(ValueError, match=r"have only \d+ labels.*table\.persist"):
            joined.compute()
    table = table.persist()
    assert_lines_up(table, doubled(dtd.DaskDataset.from_table(table, with_index=True)))


BY_PARTITION = {
    "reset_index": lambda table: table.reset_index(drop=True),
    "sample": lambda table: table[["x"]].sample(frac=1, random_state=0),
    "sort each": lambda table: table[["x"]].map_partitions(lambda part: part.iloc[::-1]),
    "first of each": lambda table: table[["x"]].map_partitions(lambda part: part.iloc[:2]),
}


@pytest.mark.parametrize("step", BY_PARTITION)
@pytest.mark.parametrize("parts", [2, 12])
def test_a_table_that_changes_when_its_files_are_joined_must_be_persisted(
    anywhere, tmp_path, step, parts
):
    dd.from_pandas(frame().reset_index(drop=True), parts).to_parquet(tmp_path)
    table = BY_PARTITION[step](dd.read_parquet(tmp_path))
    dataset = dtd.DaskDataset.from_table(table, ["x"], with_index=True)
    expected = (2 * dataset[:]["x"]).tolist()
    result = doubled(dataset)
    assert result.compute().tolist() == expected
    with pytest.raises(ValueError, match=r"joins its small files.*table\.persist"):
        table.assign(score=result).compute()
    table = table.persist()
    assert_lines_up(table, doubled(dtd.DaskDataset.from_table(table, ["x"], with_index=True)))


def test_a_function_of_each_row_lines_up_though_the_files_are_joined(anywhere, files):
    table = dd.read_parquet(files)[["x"]].map_partitions(lambda part: part[part["x"] % 4 > 0])
    assert table.optimize().npartitions < table.npartitions
    assert_lines_up(table, doubled(dtd.DaskDataset.from_table(table, with_index=True)))


def test_an_index_of_seconds_comes_back_from_parquet_in_seconds(anywhere, tmp_path):
    times = pd.date_range("2020", periods=ROWS, unit="s")
    table = dd.from_pandas(frame().reset_index(drop=True).assign(t=times), 3).set_index("t")
    with (
        dtd.DaskDataset.from_table(table) as dataset,
        dtd.Writer(like=dataset, store=tmp_path) as writer,
    ):
        writer.write(np.arange(ROWS), dataset[:]["x"] * 2)
    scored = table.assign(score=writer.result).compute()
    assert scored["score"].tolist() == (2 * scored["x"]).tolist()


def test_the_dataset_may_close_before_the_block_ends(client):
    dataset = dtd.DaskDataset(dd.from_pandas(frame(), 3, sort=False) + 1)
    with dtd.Writer(like=dataset, fill=0) as writer:
        dataset.close()
    pd.testing.assert_index_equal(writer.result.compute().index, frame().index)


LATER = {
    "persist": lambda table: table.persist(),
    "repartition": lambda table: table.repartition(npartitions=2),
}


@pytest.mark.parametrize("step", LATER)
def test_a_table_that_is_changed_after_the_write_is_not_joined_by_repeated_labels(
    anywhere, files, step
):
    table = dd.read_parquet(files)
    result = doubled(dtd.DaskDataset.from_table(table, with_index=True))
    for score in (result, result + result > 1):
        with pytest.raises(ValueError, match=r"have only 5 labels.*table\.persist"):
            LATER[step](table).assign(score=score).compute()


@pytest.mark.parametrize("step", LATER)
@pytest.mark.parametrize("labels", ["unique", "sorted"])
def test_a_table_that_is_changed_after_the_write_is_joined_if_its_labels_can_pair(
    anywhere, step, labels
):
    if labels == "unique":
        table = dd.from_pandas(frame().reset_index(drop=True), 3).clear_divisions()
    else:
        table = dd.from_pandas(frame(), 3)
    result = doubled(dtd.DaskDataset.from_table(table, with_index=True))
    scored = LATER[step](table).assign(score=result).compute()
    assert len(scored) == ROWS
    assert scored["score"].tolist() == (2 * scored["x"]).tolist()


def test_a_table_that_has_its_scores_may_look_values_up_by_repeated_labels(anywhere, files):
    table = dd.read_parquet(files)
    scored = table.assign(score=doubled(dtd.DaskDataset.from_table(table, with_index=True)))
    tenfold = pd.Series(10 * np.arange(5), pd.RangeIndex(5, name="id"), name="tenfold")
    lookup = dd.from_pandas(tenfold, 2)
    both = scored.assign(tenfold=lookup.clear_divisions()).compute()
    assert both["score"].tolist() == (2 * both["x"]).tolist()
    assert both["tenfold"].tolist() == (10 * both.index).tolist()
