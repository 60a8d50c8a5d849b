import pickle
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from distributed import Client
from numpy.testing import assert_array_equal

import dask_torch_data as dtd
from tests.support import run_python, wait_until

MAKE = """
import numpy as np, pandas as pd
array = np.arange(60_000, dtype=">i4").reshape(-1, 3)
index = pd.Index(np.random.default_rng(0).integers(0, 50, 9000), name="id")
frame = pd.DataFrame({
    "x": np.arange(9000, dtype="float32"),
    7: pd.array([1, None, 3] * 3000, "Int16"),
    "kind": pd.Categorical(["z", "x", "y"] * 3000),
    "tokens": [[1, 2], [3], []] * 3000,
    "when": pd.date_range("2020", periods=9000, freq="h", tz="Europe/Paris"),
}, index)
"""


@pytest.mark.slow
def test_data_comes_back_intact_after_its_publisher_has_exited(client):
    publish = "import dask_torch_data as d\nfor n, v in dict(t=array, f=frame, s=frame.x).items():"
    address = {"DASK_SCHEDULER_ADDRESS": client.scheduler.address}
    assert run_python("-c", f"{MAKE}{publish} d.publish(n, v)", env=address).stderr == ""
    exec(MAKE, made := {})

    assert dtd.list_published() == ["f", "s", "t"]
    array = dtd.named_array("t")
    assert (array.dtype, array.shape, array.npartitions > 1) == (">i4", (20_000, 3), True)
    assert_array_equal(array.compute(), made["array"])
    pd.testing.assert_frame_equal(dtd.named_dataframe("f").compute(), made["frame"])
    pd.testing.assert_series_equal(dtd.named_series("s").compute(), made["frame"].x)
    assert dtd.DaskDataset("s")[:][0].tolist() == list(range(9000))


@pytest.mark.slow
def test_names_work_inside_tasks_that_fill_every_thread(client):
    dtd.publish("t", np.arange(10))

    def task(number):
        dtd.publish(f"made {number}", dtd.named_array("t") * number)
        with dtd.DaskDataset(dtd.named_array(f"made {number}") + 1) as dataset:
            return int((dtd.named_array("t") + 1).sum().compute()), int(dataset[9][0])

    assert client.gather(client.map(task, [1, 2, 3])) == [(55, 10), (55, 19), (55, 28)]


def test_names_are_dasks_own(client):
    lazy = da.arange(6, chunks=2)
    client.publish_dataset(held=lazy.persist(), lazy=lazy + 1, plain=np.arange(6) + 2)
    client.publish_dataset(lazy, name=("not", "text"))
    assert dtd.list_published() == ["held", "lazy", "plain"]
    for start, name in enumerate(dtd.list_published()):
        assert dtd.named_array(name).compute().tolist() == list(range(start, start + 6))
        assert dtd.DaskDataset(name)[:][0].tolist() == list(range(start, start + 6))
    dtd.publish("ours", lazy * 2)
    assert client.get_dataset("ours").compute().tolist() == [0, 2, 4, 6, 8, 10]


@pytest.mark.parametrize("limit", ["1GB", 1], ids=["as a recipe", "scattered"])
def test_each_kind_of_data_in_memory(client, limit):
    values = np.arange(40_000.0).reshape(-1, 4)
    frame = pd.DataFrame(values, index=np.arange(10_000)[::-1])
    with dask.config.set({"torch-data.recipe-limit": limit}):
        dtd.publish("xarray", xr.DataArray(values))
        dtd.publish("sparse", scipy.sparse.coo_array(values))
        dtd.publish("frame", frame)
        dtd.publish("empty", values[:0])
    assert_array_equal(dtd.named_array("xarray").compute(), values)
    assert_array_equal(dtd.DaskDataset("sparse")[:][0].toarray(), values)
    pd.testing.assert_frame_equal(dtd.named_dataframe("frame").compute(), frame)
    assert dtd.named_array("empty").compute().shape == (0, 4)


def test_publish_returns_the_collection_once_it_is_in_memory(client):
    x = da.arange(10, chunks=3)
    published = dtd.publish("x", x[x % 2 == 0])
    assert published.chunks == ((2, 1, 2, 0),)
    assert all(client.who_has(published).values())
    assert published.compute().tolist() == [0, 2, 4, 6, 8]


def test_known_divisions_survive(client):
    frame = dd.from_pandas(pd.DataFrame({"a": range(30)}), npartitions=12)
    dtd.publish("frame", frame)
    assert dtd.named_dataframe("frame").divisions == frame.divisions
    assert dtd.named_dataframe("frame").loc[25].compute().a.tolist() == [25]


def test_a_failed_computation_publishes_nothing_and_keeps_the_old_data(client):
    def fail_on_one_chunk(block):
        if block[0] == 4:
            raise FileNotFoundError("part 2")
        return block

    broken = da.arange(8, chunks=2).map_blocks(fail_on_one_chunk, meta=np.empty(0, int))
    dtd.publish("old", np.arange(3))
    for name in ("new", "old"):
        with pytest.raises(FileNotFoundError, match="part 2"):
            dtd.publish(name, broken, overwrite=True)
    assert dtd.list_published() == ["old"]
    assert dtd.named_array("old").compute().tolist() == [0, 1, 2]


@pytest.mark.parametrize("persist", [True, False])
def test_an_overwrite_serves_rewritten_files(client, tmp_path, persist):
    opened = []
    for value in (1, 2):
        np.save(tmp_path / "x.npy", np.full(4, value))
        load = dask.delayed(np.load, pure=True)(tmp_path / "x.npy")
        dtd.publish("x", da.from_delayed(load, (4,), int), overwrite=True, persist=persist)
        opened.append(dtd.DaskDataset("x"))
        assert opened[-1][0] == (value,)
        assert dtd.named_array("x").compute()[0] == value
    assert not persist or opened[0][0] == (1,)


def test_a_collection_outlives_its_name_and_then_frees_its_memory(client, cluster):
    frame = dtd.publish("frame", pd.DataFrame({"a": np.random.default_rng(0).random(5)}))
    with Client(cluster, set_as_default=False) as other:
        theirs = dtd.named_dataframe("frame", client=other)
        keys = set(client.who_has(frame))
        dtd.unpublish("frame")
        del frame
        assert len(other.compute(theirs).result()) == 5
    del theirs
    wait_until(lambda: not keys & cluster.scheduler.tasks.keys())


def test_waiting_for_a_name(client):
    with ThreadPoolExecutor(1) as thread:
        late = thread.submit(dtd.named_array, "late", wait=60)
        with pytest.raises(dtd.NameNotFoundError, match=r"after 0\.2 s"):
            dtd.named_array("late", wait=0.2)
        dtd.publish("late", np.arange(3))
        assert late.result().shape == (3,)


def test_an_unknown_name_lists_the_nearest(client):
    dtd.publish("labels", np.arange(3))
    for use in (dtd.named_array, dtd.named_dataframe, dtd.DaskDataset, dtd.unpublish):
        with pytest.raises(KeyError, match=r"^The name 'lables'.*\['labels'\]") as caught:
            use("lables")
        assert type(pickle.loads(pickle.dumps(caught.value))) is dtd.NameNotFoundError


def test_a_taken_name_is_left_alone(client):
    dtd.publish("x", np.arange(3))
    with pytest.raises(dtd.NameExistsError, match=r"'x'.*overwrite=True"):
        dtd.publish("x", np.arange(5))
    assert dtd.named_array("x").shape == (3,)


def test_a_name_of_the_wrong_kind(client):
    dtd.publish("series", pd.Series([1, 2]))
    client.publish_dataset(settings={"lr": 0.1})
    with pytest.raises(TypeError, match=r"'series' is a Series\. Use named_series"):
        dtd.named_array("series")
    with pytest.raises(TypeError, match="'settings' is a dict"):
        dtd.named_dataframe("settings")
    with pytest.raises(TypeError, match="'settings' is a dict"):
        dtd.DaskDataset("settings")


@pytest.mark.parametrize(
    ("name", "data", "error", "message"),
    [
        ("", np.arange(3), ValueError, "must not be empty"),
        (np.arange(3), "x", TypeError, "must be a string"),
        ("x", [1, 2], TypeError, "is a list"),
        ("x", pd.Series(1, pd.MultiIndex.from_tuples([(1, 2)])), ValueError, "reset_index"),
        ("x", pd.Series(1, ["a", None]), ValueError, "reset_index"),
        ("x", da.ones((10**7, 10**6), chunks=(10**5, -1)), ValueError, "TiB.*persist=False"),
    ],
)
def test_what_cannot_be_published(client, name, data, error, message):
    with pytest.raises(error, match=message):
        dtd.publish(name, data)
    assert dtd.list_published() == []
