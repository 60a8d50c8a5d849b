"""A store, written by one process: what it holds, what it refuses, and how it goes on."""

import json
import os
import shutil
import threading
import traceback
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
import zarr
from distributed import Client
from torch.utils.data import Subset

import dask_torch_data as dtd
from dask_torch_data._writer import folder, formats
from dask_torch_data._writer.layout import facts_of
from tests.support import local_cluster, wait_until
from tests.writer.support import ROWS, assert_whole, numbers, value_of, write_all

ALL = np.arange(ROWS)
TABLE = pd.DataFrame({"x": ALL}, index=pd.Index([f"k{n % 7}" for n in ALL], name="key"))


class Stopped(BaseException):
    pass


@pytest.fixture
def store(tmp_path):
    return tmp_path / "scores"


@pytest.fixture(autouse=True)
def _small_groups(monkeypatch):
    monkeypatch.setattr(formats, "GROUP_BYTES", 200)


def table(**options):
    frame = dd.from_pandas(TABLE, npartitions=2, sort=False)
    return dtd.DaskDataset(frame[frame.x >= 0], with_index=True, **options)


def begin(store, rows, like=None, values=value_of, **options):
    """Leave an unfinished store with these rows."""
    like = numbers() if like is None else like
    with pytest.raises(Stopped), dtd.Writer(like=like, store=store, **options) as writer:
        writer.write(rows, values(np.asarray(rows)))
        raise Stopped


def finish(store, like=None, values=value_of, **options):
    """Run the documented loop. Return the result, and the rows that were predicted."""
    seen = []
    with dtd.Writer(like=numbers() if like is None else like, store=store, **options) as writer:
        for *_, index in dtd.DaskDataLoader(writer.remaining, 16):
            writer.write(index, values(index.numpy()))
            seen += index.tolist()
    return writer.result, seen


def files_of(store):
    return {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}


def _is_whole(store):
    manifest = store / "_unfinished/manifest.json"
    return manifest.exists() and json.loads(manifest.read_text())["whole"]


def assert_does_not_open(store):
    readers = [zarr.open, zarr.open_array, zarr.open_group, xr.open_zarr, da.from_zarr]
    if not _is_whole(store):  # or one marker may be gone
        readers += [pd.read_parquet, lambda path: dd.read_parquet(path).compute()]
    before = files_of(store)
    for read in readers:
        with pytest.raises(Exception, match=r"unfinished|already exists|No such file|^$"):
            read(str(store))
    assert files_of(store) == before


def test_rows_in_any_order_make_a_plain_zarr_array(anywhere, store):
    with dtd.Writer(like=numbers(), store=store) as writer:
        assert len(writer.remaining) == ROWS
        write_all(writer)
    assert_whole(writer.result)
    assert writer.result.chunks == ((25, 0, 5, 30), (2,))
    assert_whole(da.from_zarr(str(store)))
    assert sorted(os.listdir(store)) == ["c", "zarr.json"]


def mixed(index):
    return {
        "score": value_of(index),
        "label": (index % 3).astype("int8"),
        "word": [f"é{n}" * (n % 3) for n in index],
    }


def test_a_dict_makes_a_group_that_xarray_opens(store):
    begin(store, ALL[::-3], values=mixed)
    assert_does_not_open(store)
    result, _ = finish(store, values=mixed)
    with xr.open_zarr(store, consolidated=False) as opened:
        for key, expected in mixed(ALL).items():
            assert result[key].compute().tolist() == np.asarray(expected).tolist()
            assert opened[key].values.tolist() == np.asarray(expected).tolist()
        assert opened["label"].dtype == "int8"


@pytest.mark.parametrize("persist", [True, False])
def test_a_table_makes_parquet_with_its_index(anywhere, store, persist):
    def values(index):
        return {**mixed(index), "raw": [bytes([n, 0]) for n in index]}

    begin(store, ALL[::2], table(persist=persist), values)
    assert_does_not_open(store)
    result, seen = finish(store, table(persist=persist), values)
    assert seen == ALL[1::2].tolist()
    for frame in (pd.read_parquet(store), dd.read_parquet(store).compute(), result.compute()):
        assert (frame.index.name, list(frame.index)) == ("key", list(TABLE.index))
        for key in ("label", "word"):
            assert frame[key].tolist() == list(values(ALL)[key])
    for frame in (pd.read_parquet(store), result.compute()):
        assert frame["raw"].tolist() == values(ALL)["raw"]
        assert (np.stack(frame["score"].tolist()) == value_of(ALL)).all()


def test_a_series_lines_up_with_a_table_that_has_empty_partitions(store):
    frame = dd.from_pandas(TABLE, npartitions=12, sort=False)
    frame = frame[frame.x >= 20]
    result, _ = finish(store, dtd.DaskDataset(frame, with_index=True), lambda index: index + 20)
    both = frame.assign(y=result).compute()
    assert both.y.tolist() == both.x.tolist() == pd.read_parquet(store)["result"].tolist()


def concatenation():
    return dtd.concat([numbers().subset(slice(20)), numbers().subset(slice(20, None))])


@pytest.mark.parametrize(
    "like",
    [
        numbers,
        concatenation,
        lambda: numbers(persist=False),
        lambda: Subset(numbers(), list(range(ROWS))),
        lambda: dtd.DaskDataset(dtd.map_rows(ALL, lambda _: np.random.rand()), with_index=True),
        lambda: dtd.DaskDataset(dtd.windows(np.arange(ROWS + 3), 4), with_index=True),
        lambda: dtd.DaskDataset(scipy.sparse.eye(ROWS, format="csr"), with_index=True),
    ],
)
def test_only_the_rows_that_are_left_are_predicted(store, like):
    begin(store, ALL[5:40:2], like())
    begin(store, [59, 58], like())
    result, seen = finish(store, like())
    assert seen == sorted({*range(58)} - {*range(5, 40, 2)})
    assert_whole(result)


def test_a_write_outlives_its_cluster_and_goes_on_with_another_or_none(cluster, store, tmp_path):
    def published():
        dtd.publish("numbers", da.arange(ROWS, chunks=7))
        return dtd.DaskDataset("numbers", with_index=True)

    with (
        dask.config.set({"torch-data.timeout": "3s"}),
        local_cluster(1, processes=False, protocol="tcp") as first,
        Client(first),
        pytest.raises(dtd.DataUnavailableError),
        dtd.Writer(like=published(), store=store) as writer,
    ):
        writer.write(ALL[1:], value_of(ALL[1:]))
        first.close()
        # A closed worker in this process may answer for a moment longer, with the right row.
        wait_until(lambda: writer.remaining[0][0] != 0)
    shutil.copytree(store, tmp_path / "copy")
    with Client(cluster):
        result, seen = finish(store, published())
        dtd.unpublish("numbers")
    assert seen == finish(tmp_path / "copy", numbers(persist=False))[1] == [0]
    assert_whole(result)


@pytest.mark.parametrize("shuffle", [False, True, "stateless", "block"])
def test_the_loop_ends_when_no_row_is_left(store, shuffle):
    begin(store, ALL)
    with dtd.Writer(like=numbers(), store=store) as writer:
        assert list(dtd.DaskDataLoader(writer.remaining, 16, shuffle)) == []
    assert_whole(writer.result)


def test_rows_reach_the_store_with_no_further_call(store, tmp_path):
    with dtd.Writer(like=numbers(), store=store, fill=0) as writer:
        writer.write([7], value_of([7]))
        wait_until(lambda: list(store.glob("_unfinished/rows/*")))
        shutil.copytree(store, tmp_path / "as if killed")
    assert 7 not in finish(tmp_path / "as if killed")[1]


@pytest.mark.parametrize(("like", "order"), [(numbers, 1), (numbers, -1), (table, 1)])
def test_a_stop_at_any_change_of_the_store_loses_no_row(tmp_path, monkeypatch, like, order):
    """Each state that the store goes through, from an old result to the new one, is run again."""
    store, states, dataset = tmp_path / "scores", [], like()
    monkeypatch.setattr(formats, "GROUP_BYTES", 200)
    again = {"overwrite": True, "run_id": "new"}
    one_at_a_time = threading.Lock()
    finish(store, dataset, lambda index: np.zeros(len(index)))

    def copying(method):
        def change(self, name, *parts):
            with one_at_a_time:
                method(self, name, *parts)
                states.append(shutil.copytree(store, tmp_path / str(len(states))))

        return change

    with monkeypatch.context() as patch:
        for name in ("write", "remove"):
            patch.setattr(folder.Folder, name, copying(getattr(folder.Folder, name)))
        with dtd.Writer(like=dataset, store=store, **again) as writer:
            writer.write(ALL[::order], ALL[::order] + 1)

    def read(path):
        return pd.read_parquet(path)["result"] if like is table else zarr.open(path)[:]

    left = []
    for state in states:
        try:
            assert list(read(state)) in ([0] * ROWS, list(ALL + 1))
        except (TypeError, ValueError):
            if state is not states[1]:  # the old result, with its first marker
                assert_does_not_open(state)
        if (state / "_unfinished/manifest.json").exists() or not left or left[-1]:
            left.append(len(finish(state, dataset, lambda index: index + 1, **again)[1]))
            assert not (state / "_unfinished").exists()
        assert list(read(state)) == list(ALL + 1)
    assert left == sorted(left, reverse=True)
    assert len(set(left)) > 4
    assert left.count(0) > 4


def test_a_segment_that_was_cut_short_is_predicted_again(store):
    begin(store, [3, 4])
    [segment] = store.glob("_unfinished/rows/*")
    os.truncate(segment, 20)
    result, seen = finish(store)
    assert seen == ALL.tolist()
    assert_whole(result)


def test_shuffled_rows_are_not_read_in_ever_smaller_pieces(store, monkeypatch):
    monkeypatch.setattr(formats, "_FAN_OUT", 4)
    monkeypatch.setattr(formats, "GROUP_BYTES", 2000)
    monkeypatch.setattr("dask_torch_data._writer.values.BLOCK_BYTES", 6000)
    reads, read = [], formats.Segment.read
    monkeypatch.setattr(formats.Segment, "read", lambda *args: reads.append(1) or read(*args))
    order = np.random.default_rng(0).permutation(8000)  # 64 segments, each with rows of 64 groups
    with dtd.Writer(like=dtd.DaskDataset(np.arange(8000)), store=store) as writer:
        writer.write(order, -order)
    assert (writer.result.compute() == -np.arange(8000)).all()
    assert len(reads) <= 3 * 4 * 128  # for 3 rounds, in 4 pieces, up to 128 files; not 64 * 64


def test_rows_outside_a_subset_are_refused_and_missing(store):
    begin(store, [0, 31])  # when it was meant to have all rows
    with dtd.Writer(like=numbers().subset(slice(30, None)), store=store) as writer:
        assert writer.remaining[:][1].tolist() == [30, *range(32, ROWS)]
        with pytest.raises(IndexError, match="subset"):
            writer.write([1], value_of([1]))
        write_all(writer, writer.remaining[:][1])
    assert np.isnan(writer.result[:30].compute()).all()
    assert (writer.result[30:].compute() == value_of(ALL[30:])).all()


def test_missing_rows_are_an_error_that_keeps_the_others(store):
    with (
        pytest.raises(ValueError, match="2 of 60 rows were not written, starting with row 58"),
        dtd.Writer(like=numbers(), store=store) as writer,
    ):
        write_all(writer, 58)
    assert_does_not_open(store)
    with dtd.Writer(like=numbers(), store=store, fill=-1) as writer:
        assert len(writer.remaining) == 2
    assert writer.result[57:].compute().tolist() == [[57, -114], [-1, -1], [-1, -1]]


@pytest.mark.parametrize("like", [numbers, table])
def test_a_finished_store_is_replaced_only_when_asked(store, like):
    first, _ = finish(store, like(), lambda index: index)
    before = files_of(store)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        finish(store, like())
    assert files_of(store) == before
    begin(store, ALL[2:], like(), np.negative, overwrite=True, run_id="b")
    second, seen = finish(store, like(), np.negative, overwrite=True, run_id="b")
    assert seen == [0, 1]
    assert list(second.compute()) == list(-ALL)
    assert not set(first.dask) & set(second.dask)


@pytest.mark.parametrize(("old", "new"), [(None, None), ("a", None), (None, "b"), ("a", "b")])
def test_overwriting_keeps_no_row_of_another_model(store, old, new):
    begin(store, ALL[:40], values=lambda index: -value_of(index), overwrite=True, run_id=old)
    if old != new:
        with pytest.raises(ValueError, match=f"run_id: that has {old!r}, and this has {new!r}"):
            finish(store, run_id=new)
    result, seen = finish(store, overwrite=True, run_id=new)
    assert seen == ALL.tolist()
    assert_whole(result)


@pytest.mark.parametrize("run_id", [None, "a"])
def test_going_on_is_logged_unless_the_run_is_known_to_be_the_same(store, caplog, run_id):
    begin(store, [1, 2], run_id=run_id)
    assert len(finish(store, run_id=run_id)[1]) == ROWS - 2
    assert ("earlier run wrote 2 rows" in caplog.text) == (run_id is None)


@pytest.mark.parametrize("like", [numbers, table])
def test_a_store_never_has_only_its_hidden_folder(store, monkeypatch, like):
    def stop(*_):
        raise Stopped

    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(os, "replace", stop)
        finish(store, like())
    for read in (pd.read_parquet, zarr.open):
        with pytest.raises((ValueError, OSError)):
            read(str(store))
    with (
        pytest.raises(FileNotFoundError, match="is gone"),
        dtd.Writer(like=like(), store=store) as writer,
    ):
        shutil.rmtree(store)
        writer.write(ALL, ALL)
    assert not store.exists()


@pytest.mark.parametrize("values", [value_of, mixed])
def test_rows_in_order_are_written_once(store, monkeypatch, values):
    monkeypatch.setattr(formats, "GROUP_BYTES", 20 * (16 if values is value_of else 1049))
    monkeypatch.setattr("dask_torch_data._writer._LEAST_WAIT", 30)
    begin(store, ALL[3:50], values=values)
    stored = sorted(path.name.split("-")[:2] for path in store.glob("_unfinished/rows/*"))
    assert stored == [["3", "14"], ["45", "49"]]
    assert_does_not_open(store)
    result, seen = finish(store, values=values)
    assert seen == [0, 1, 2, *range(50, ROWS)]
    assert_whole(result["score"] if values is mixed else result)


@pytest.mark.parametrize("values", [value_of, mixed])
@pytest.mark.parametrize("change", ["chunks", "subset"])
def test_saved_chunks_serve_a_run_with_other_chunks_or_fewer_rows(store, values, change):
    begin(store, ALL[:20], values=values)
    like, first = numbers().subset(slice(5, None)), 5
    if change == "chunks":
        like, first = dtd.DaskDataset(da.arange(ROWS, chunks=7), with_index=True), 0
    fill = {"score": 0, "label": 0, "word": ""} if values is mixed else 0
    result, seen = finish(store, like, values, fill=fill)
    assert seen == ALL[20:].tolist()
    scores = (result["score"] if values is mixed else result).compute()
    assert (scores == value_of(ALL * (first <= ALL))).all()
    if values is mixed:
        assert result["word"][first:].compute().tolist() == mixed(ALL)["word"][first:]


@pytest.mark.parametrize("file", ["c/0/0", "_unfinished/saved/0-*"])
def test_a_saved_chunk_that_was_cut_short_is_predicted_again(store, file):
    begin(store, ALL[:20])
    os.truncate(next(store.glob(file)), 5)
    result, seen = finish(store)
    assert seen == [*range(10), *range(20, ROWS)]
    assert_whole(result)


def test_a_folder_of_other_files_is_never_replaced(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(FileExistsError, match=r"thesis\.tex"):
        finish(tmp_path, overwrite=True)
    with pytest.raises(NotADirectoryError, match="is a file"):
        finish(tmp_path / "thesis.tex", overwrite=True)
    assert files_of(tmp_path) == {tmp_path / "thesis.tex": b"mine"}


def test_a_folder_of_several_tables_is_never_replaced(tmp_path):
    TABLE.to_parquet(tmp_path / "train.parquet")
    with pytest.raises(FileExistsError, match=r"train\.parquet"):
        finish(tmp_path, table(), overwrite=True)
    assert os.listdir(tmp_path) == ["train.parquet"]


@pytest.mark.parametrize("like", [numbers, table])
def test_going_on_keeps_what_the_user_put_in_the_folder(store, like):
    begin(store, [1], like())
    (store / "model.pt").write_text("mine")
    begin(store, [2], like())
    shutil.rmtree(store / "_unfinished")
    with pytest.raises(FileExistsError, match=r"model\.pt"):
        finish(store, like())
    assert (store / "model.pt").read_text() == "mine"


def test_going_on_with_other_partitions_leaves_none_of_the_earlier_ones(store):
    begin(store, [1], table(), np.negative)
    TABLE.to_parquet(store / "part.7.parquet")
    finish(store, table(), np.negative)
    assert pd.read_parquet(store)["result"].tolist() == list(-ALL)


@pytest.mark.parametrize(
    "data", [ALL[:-1], ALL[::-1], np.where(ALL == 7, 0, ALL), dd.from_pandas(TABLE, 1, sort=False)]
)
def test_a_store_of_other_data_is_refused(store, data):
    begin(store, [1])
    other, before = dtd.DaskDataset(data, with_index=True), files_of(store)
    with pytest.raises(ValueError, match="the data that it began with"):
        finish(store, other)
    assert files_of(store) == before
    assert finish(store, other, overwrite=True)[1] == list(range(len(other)))


def test_on_a_cluster_one_changed_row_of_many_is_noticed(client, store):
    rows = da.arange(100_000, chunks=50_000)
    begin(store, [1], dtd.DaskDataset(rows))
    with pytest.raises(ValueError, match="checksum of 2 chunks"):
        finish(store, dtd.DaskDataset(da.where(rows == 7, 0, rows)))


def test_values_of_another_form_are_refused_and_harm_nothing(store):
    begin(store, [1])
    with pytest.raises(ValueError, match=r"float32\[2\] and float32\[1\]"):
        finish(store, values=lambda index: value_of(index)[:, :1])
    assert_whole(finish(store)[0])


@pytest.mark.parametrize(
    ("like", "values", "message"),
    [(numbers, {"../up": [1]}, "names a folder"), (table, np.zeros((1, 2, 2)), "Flatten")],
)
def test_what_the_format_cannot_hold_is_refused_at_once(store, like, values, message):
    with dtd.Writer(like=like(), store=store, fill=0) as writer:
        with pytest.raises(ValueError, match=message):
            writer.write([0], values)
        writer.write([0], [1])


def test_a_job_that_another_has_overtaken_does_not_finish_the_store(store):
    with (
        pytest.raises(dtd.DataUnavailableError, match="One job at a time"),
        dtd.Writer(like=numbers(), store=store) as writer,
    ):
        write_all(writer)
        begin(store, [1])
    assert_does_not_open(store)


def test_the_rows_of_a_job_whose_store_was_deleted_reach_no_later_result(store):
    with (
        pytest.raises(dtd.DataUnavailableError, match="One job at a time"),
        dtd.Writer(like=numbers(), store=store) as old,
    ):
        shutil.rmtree(store)
        with dtd.Writer(like=numbers(), store=store) as new:
            old.write(ALL[:29:-1], -value_of(ALL[:29:-1]))
            wait_until(lambda: list(store.glob("_unfinished/rows/*")))
            write_all(new)
    assert_whole(new.result)


def test_a_job_whose_store_was_begun_anew_saves_no_chunk_in_it(store):
    with (
        pytest.raises(dtd.DataUnavailableError, match="One job at a time"),
        dtd.Writer(like=numbers(), store=store) as old,
    ):
        result, _ = finish(store, overwrite=True)
        old.write(ALL, -value_of(ALL))
    assert_whole(result)


def test_a_full_disk_stops_the_loop(store, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(formats, "write_segment", full)
    with (
        pytest.raises(OSError, match="No space"),
        dtd.Writer(like=numbers(), store=store) as writer,
    ):
        wait_until(lambda: writer.write([0], [0]))


@pytest.mark.parametrize("like", [np.arange(0), TABLE[:0]], ids=["array", "table"])
def test_no_rows_make_an_empty_result(store, like):
    assert len(finish(store, dtd.DaskDataset(like, with_index=True))[0].compute()) == 0


def test_an_error_shows_no_secret(tmp_path):
    (tmp_path / "hunter22").touch()  # so that the system's error has the secret
    store, options = tmp_path / "hunter22" / "scores", {"token": "hunter22"}
    with pytest.raises(OSError) as raised:
        finish(store, storage_options=options)
    assert "***" in str(raised.value)
    assert "hunter22" not in "".join(traceback.format_exception(raised.value))


def test_misuse(store):
    with pytest.raises(TypeError, match="path or a URL"):
        dtd.Writer(like=numbers(), store={})
    with pytest.raises(ValueError, match=r"publish\('scores', writer.result\)"):
        dtd.Writer("scores", like=numbers(), store=store)
    with pytest.raises(ValueError, match="Pass store="):
        dtd.Writer(like=numbers(), storage_options={})
    with pytest.raises(ValueError, match="run_id= is for a store"):
        dtd.Writer(like=numbers(), run_id="a")
    with pytest.raises(TypeError, match="run_id must be a string"):
        dtd.Writer(like=numbers(), store=store, run_id=object())
    with pytest.raises(ValueError, match="inside its block"):
        len(dtd.Writer(like=numbers(), store=store).remaining)


def test_without_a_store_all_rows_remain():
    result, seen = finish(None)
    assert seen == ALL.tolist()
    assert_whole(result)


@pytest.mark.parametrize(("name", "values"), [("numbers", value_of), ("text", mixed)])
def test_an_unfinished_store_of_version_1_goes_on(store, name, values):
    shutil.copytree(Path(__file__).with_name("unfinished-v1") / name, store)
    result, seen = finish(store, values=values)
    assert seen == sorted(
        {*range(ROWS)} - {41, 2, 17, *(range(20, 30) if values is value_of else [20])}
    )
    assert_whole(result["score"] if values is mixed else result)
    if values is mixed:
        assert result["word"].compute().tolist() == mixed(ALL)["word"]


def test_a_later_version_is_refused(store):
    begin(store, [1])
    (store / "_unfinished/manifest.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(ValueError, match="has version 2"):
        finish(store, overwrite=True)


@pytest.mark.parametrize("kind", ["zarr", "xarray", "parquet"])
def test_the_store_that_the_dataset_reads_is_never_overwritten(anywhere, tmp_path, kind):
    path = str(tmp_path / "data")
    if kind == "parquet":
        dd.from_pandas(TABLE, npartitions=2, sort=False).to_parquet(path)
        source = dd.read_parquet(path)["x"]
    else:
        xr.Dataset({"x": ("row", ALL)}).to_zarr(path, consolidated=False)
        source = xr.open_zarr(path, consolidated=False)["x"]
        source = source if kind == "xarray" else zarr.open_array(f"{path}/x")
    dataset = dtd.DaskDataset(source, persist=False)
    os.symlink(path, tmp_path / "link")
    for store in (path, str(tmp_path / "link")):
        with pytest.raises(ValueError, match="another folder, and rename"):
            dtd.Writer(like=dataset, store=store, overwrite=True).__enter__()
    assert dataset[:][0].tolist() == ALL.tolist()
    with dtd.Writer(like=dataset, store=f"{path}-scores") as writer:
        writer.write(ALL, ALL)


def test_missing_text_in_zarr_needs_a_fill(store):
    some = dtd.DaskDataset(np.arange(3)).subset([1])
    with (
        pytest.raises(ValueError, match="no missing text"),
        dtd.Writer(like=some, store=store) as writer,
    ):
        writer.write([1], ["a"])
    with dtd.Writer(like=some, store=store, fill="") as writer:
        writer.write([1], ["a"])
    assert writer.result.compute().tolist() == ["", "a", ""]


def test_text_that_is_not_utf_8_is_refused_alone(store):
    with dtd.Writer(like=dtd.DaskDataset(np.arange(2)), store=store) as writer:
        writer.write([0], ["a"])
        with pytest.raises(ValueError, match="UTF-8"):
            writer.write([1], ["\udcff.jpg"])
        writer.write([1], ["b"])
    assert writer.result.compute().tolist() == ["a", "b"]


@pytest.mark.parametrize(("year", "start"), [(1, 0), (0, 1)])
def test_other_patches_are_refused_though_the_first_middle_and_last_are_empty(store, year, start):
    def patches(year, start):
        field = np.arange(year, year + 9 * 16.0).reshape(9, 16)
        field[:, :4] = field[:, -4:] = np.nan
        cut = dtd.windows(
            da.from_array(field, (3, 16)),
            (1, 4),
            stride=(1, 4),
            start=start,
            stop=start + 8,
        )
        return dtd.DaskDataset(cut, persist=False, with_index=True)

    begin(store, [1], patches(0, 0))
    with pytest.raises(ValueError, match="places of the windows" if start else "some patches"):
        finish(store, patches(year, start))
    assert len(finish(store, patches(0, 0))[1]) == 31


def test_what_a_store_knows_of_windows_never_changes():
    cut = dtd.windows(np.arange(144, dtype="<f8").reshape(9, 16), (2, 4), stride=(1, 4))
    assert facts_of(dtd.DaskDataset(cut)) == {
        "kind": "array",
        "number of rows": 32,
        "places of the windows": 3638737703,
        "checksum of 3 rows": [3537757323],
        "checksum of 32 rows": [2548889411],
        "checksum of some patches": [3158362206],
    }
