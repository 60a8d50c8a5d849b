"""Names that are published in one call come from one run, and appear and change at one moment."""

import threading
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dask_torch_data as dtd
from dask_torch_data import _catalog
from dask_torch_data._compat.client import get_all
from dask_torch_data._sources import opening
from tests.graph.test_pairing import FEATURES, STEPS, assert_paired, write


def noise():
    return da.zeros(8, chunks=2).map_blocks(lambda z: np.random.default_rng().random(z.shape))


def test_each_name_gets_its_own_kind_of_data(client):
    field = xr.DataArray(np.arange(3.0), {"time": [5, 6, 7]})
    data = {
        "array": np.arange(3),
        "series": pd.Series([1, 2, 3, 4]),
        "field": field,
        "fields": xr.Dataset({"a": field, "scalar": 1}),
    }
    published = dtd.publish(data)
    assert list(published) == list(data) and dtd.list_published() == sorted(data)
    assert published["array"].compute().tolist() == [0, 1, 2]
    assert dtd.named_series("series").compute().tolist() == [1, 2, 3, 4]
    for name in ("field", "fields"):
        xr.testing.assert_identical(dtd.named_xarray(name).compute(), data[name])


def test_a_random_step_runs_once_for_all_names(client):
    x = noise()
    dtd.publish({"data": x * 2, "labels": -x, "again": -x})
    data, labels, again = dtd.DaskDataset("data", "labels", "again")[:]
    assert np.array_equal(data, -2 * labels) and np.array_equal(labels, again)


@pytest.mark.parametrize("step", STEPS)
def test_a_frame_is_reordered_once_for_all_names(client, tmp_path, step):
    frame = STEPS[step](dd.read_parquet(write(tmp_path, 6)))
    dtd.publish({"features": frame[FEATURES], "labels": frame.y})
    assert_paired("features", "labels")


def test_a_failure_changes_no_name(client):
    dtd.publish({"data": np.arange(3), "labels": np.arange(3)})
    broken = da.ones(3).map_blocks(lambda block: block[7], meta=np.empty(0))
    with pytest.raises(IndexError):
        dtd.publish({"data": np.ones(3), "new": np.ones(3), "labels": broken}, overwrite=True)
    assert dtd.list_published() == ["data", "labels"]
    assert dtd.DaskDataset("data", "labels")[2] == (2, 2)


def test_a_name_that_is_taken_meanwhile_stops_the_others(client, monkeypatch):
    def persisted_and_overtaken(*arguments, persisted=_catalog._persisted):
        client.publish_dataset(labels=np.arange(5))
        return persisted(*arguments)

    monkeypatch.setattr(_catalog, "_persisted", persisted_and_overtaken)
    with pytest.raises(dtd.NameExistsError, match="'labels'"):
        dtd.publish({"data": np.arange(3), "labels": np.arange(3)})
    assert dtd.list_published() == ["labels"] and dtd.named_array("labels").shape == (5,)


def publish_version(version, persist):
    x = da.full(4, version, chunks=2)
    dtd.publish({"data": x, "labels": -x}, overwrite=True, persist=persist)


@pytest.mark.parametrize("persist", [True, False])
def test_an_overwrite_just_after_a_look_up_mixes_nothing(client, monkeypatch, persist):
    publish_version(1, persist)
    found, overwritten = threading.Event(), threading.Event()

    def look_up_and_wait(*arguments, look_up_all=opening.look_up_all):
        values = look_up_all(*arguments)
        found.set()
        assert overwritten.wait(30)
        return values

    monkeypatch.setattr(opening, "look_up_all", look_up_and_wait)
    with ThreadPoolExecutor(1) as thread:
        dataset = thread.submit(dtd.DaskDataset, "data", dtd.windows("labels", 1))
        assert found.wait(30)
        publish_version(2, persist)
        overwritten.set()
        data, labels = dataset.result(30)[:]
    assert np.array_equal(data, -labels[:, 0])


def test_the_scheduler_never_shows_one_old_name_and_one_new(client):
    async def versions_seen(stop):
        seen = set()
        while not stop.is_set():
            found = await get_all(client, ["data", "labels"])
            seen.add(tuple((len(array), id_) for array, id_ in found.values()))
        return seen

    stop = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        watching = thread.submit(client.sync, versions_seen, stop)
        try:
            for rows in range(1, 8):
                both = dict.fromkeys(["data", "labels"], da.ones(rows))
                dtd.publish(both, overwrite=True, persist=False)
        finally:
            stop.set()
        seen = watching.result(30) - {()}
    assert len(seen) > 1 and all(len(both) == 2 and both[0] == both[1] for both in seen)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (["x"], TypeError, "only the name 'x'"),
        ([{"x": np.ones(1)}, np.ones(1)], TypeError, "a mapping and more data"),
        ([{}], ValueError, "mapping is empty"),
        ([{"x": np.ones(1), 7: np.ones(1)}], TypeError, "must be a string"),
        ([{"x": np.ones(1), "y": [1]}], TypeError, "'y' is a list"),
        ([xr.Dataset({"x": ("row", [1])})], TypeError, "must be a string"),
    ],
)
def test_wrong_arguments_publish_nothing(client, arguments, error, message):
    with pytest.raises(error, match=message):
        dtd.publish(*arguments)
    assert dtd.list_published() == []
