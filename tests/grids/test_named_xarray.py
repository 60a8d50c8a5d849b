import dask.array as da
import numpy as np
import pytest
import xarray as xr
from distributed import Client
from numpy.testing import assert_array_equal

import dask_torch_data as dtd
from dask_torch_data._cli import checks, facts
from tests.grids.support import weather
from tests.support import wait_until
from tests.support.oracle import assert_same

WEATHER = weather("noleap")
SIZE = {"lon": 3, "time": 2}


@pytest.mark.parametrize("persist", [True, False])
@pytest.mark.parametrize(
    "data",
    [WEATHER, WEATHER.chunk(time=4), WEATHER.heat, WEATHER.wind.chunk(lat=2).rename(None)],
    ids=["dataset", "lazy dataset", "array", "lazy array"],
)
def test_labels_and_values_outlive_their_client(client, data, persist):
    with Client(client.scheduler.address, set_as_default=False) as other:
        dtd.publish("w", data, client=other, persist=persist)
    xr.testing.assert_identical(dtd.named_xarray("w").compute(), data.compute())
    by_name, local = dtd.windows("w", SIZE), dtd.windows(data.compute(), SIZE)
    assert_same(by_name.coords([3, 9]), local.coords([3, 9]))
    with dtd.DaskDataset(by_name) as dataset:
        assert_same(dataset[:], dtd.DaskDataset(local)[:])


@pytest.mark.parametrize("persist", [True, False])
def test_a_published_data_array_is_still_a_plain_array(client, persist):
    returned = dtd.publish("heat", WEATHER.heat, persist=persist)
    for array in returned, dtd.named_array("heat"), client.get_dataset("heat"):
        assert type(array) is da.Array
        assert_array_equal((array + 1).persist().compute(), WEATHER.heat + 1)
    dtd.publish("turned", WEATHER.heat[:5, :, :5].T)
    dtd.publish("cube", WEATHER.heat[:5, :, :5])
    with pytest.raises(ValueError, match="'cube' starts with 'time' and 'turned' with 'lon'"):
        dtd.DaskDataset("cube", "turned")
    with dtd.DaskDataset("cube", dtd.named_array("turned")) as dataset:
        assert len(dataset) == 5
    with pytest.raises(ValueError, match="one grid"):
        dtd.DaskDataset(dtd.windows("cube", {"time": 1}), "turned")


def test_a_published_dataset_is_a_mapping(client):
    heat = WEATHER.heat.chunk(time=2)
    dtd.publish("w", xr.Dataset({"heat": heat, "again": heat}))
    with dtd.DaskDataset("w") as dataset:
        assert_same(dataset[:], {"heat": heat.values, "again": heat.values})
    dtd.publish("w", WEATHER, overwrite=True)
    with pytest.raises(ValueError, match=r"windows\(dataset, \{'time': 1\}\)"):
        dtd.DaskDataset("w")


def test_variables_are_computed_together_and_freed_with_their_name(client):
    noise = da.zeros(8, chunks=2).map_blocks(lambda zeros: zeros + np.random.random(2))
    before = set(client.who_has())
    dtd.publish("w", xr.Dataset({"a": ("x", noise + 1), "b": ("x", -(noise + 1))}))
    held = dtd.named_xarray("w")
    dtd.unpublish("w")
    assert_array_equal(held.a, -held.b)
    del held
    wait_until(lambda: set(client.who_has()) <= before)


def test_a_published_file_is_not_needed_again(client, tmp_path):
    WEATHER.to_netcdf(path := tmp_path / "w.nc")
    with xr.open_dataset(path) as opened:
        dtd.publish("w", opened)
    path.unlink()
    xr.testing.assert_identical(dtd.named_xarray("w").compute(), WEATHER)


def test_windows_describe_what_their_dataset_has_opened(client):
    dtd.publish("w", WEATHER)
    windows = dtd.windows("w", {"time": 1})
    assert windows.grid == (6,)
    dtd.publish("w", WEATHER.isel(time=slice(2, None)), overwrite=True)
    with dtd.DaskDataset(windows) as dataset:
        dtd.unpublish("w")
        assert windows.grid == (len(dataset),) == (4,)
        assert windows.coords(0)["time"] == WEATHER.time.values[2]


def test_each_kind_has_its_own_function(client):
    dtd.publish("w", WEATHER)
    with pytest.raises(TypeError, match=r"is a Dataset\. Use named_xarray"):
        dtd.named_array("w")
    dtd.publish("heat", WEATHER.heat)
    dtd.publish("heat", WEATHER.heat.values, overwrite=True)
    with pytest.raises(TypeError, match=r"needs an xarray object.*Use named_array"):
        dtd.named_xarray("heat")
    with pytest.raises(dtd.NameNotFoundError):
        dtd.named_xarray("other")


def test_the_command_describes_and_checks_a_dataset(client):
    dtd.publish("w", WEATHER)
    found = facts.of(client, "w")
    assert (found.kind, found.state, found.shape) == ("xarray dataset", "in memory", [2, 7, 6, 5])
    assert list(found.columns) == list(WEATHER)
    assert found.nbytes == sum(one.nbytes for one in WEATHER.values() if one.ndim)
    *_, speed = checks.run(client, ["w"], 0.01, 2)
    assert speed.status == "ok"
