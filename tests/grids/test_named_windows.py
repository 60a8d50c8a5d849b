import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from torch.utils.data import DataLoader

import dask_torch_data as dtd
from tests.grids.support import options, slices, weather
from tests.support.oracle import assert_same

WEATHER = weather()
CALENDARS = [WEATHER, weather("360_day")]
SIZE = {"time": 2, "lat": 2, "lon": 3}


def values_of(data, cuts):
    """Return what xarray cuts out for each window, as one batch."""
    parts = [data.isel(cut, missing_dims="ignore") for cut in cuts]
    if isinstance(data, xr.DataArray):
        return np.stack([part.values for part in parts])
    return {name: np.stack([part[name].values for part in parts]) for name in data}


@settings(max_examples=25)
@given(st.data(), options(WEATHER.sizes), st.sampled_from([None, False]))
def test_windows_of_a_dataset_are_what_isel_gives(data, options, persist):
    chunks = {dim: data.draw(st.integers(2, length)) for dim, length in WEATHER.sizes.items()}
    source = WEATHER.chunk(chunks)
    source["height"] = data.draw(st.sampled_from([source, WEATHER])).height.variable
    cuts, grid = slices(WEATHER.sizes, **options)
    rows = data.draw(st.lists(st.integers(0, len(cuts) - 1), min_size=1, max_size=8))
    with dtd.DaskDataset(windows := dtd.windows(source, **options), persist=persist) as dataset:
        assert (len(dataset), windows.grid) == (len(cuts), grid)
        assert_same(dataset[rows], values_of(WEATHER, [cuts[row] for row in rows]))
        assert dataset[rows[0]]["radius"] == WEATHER.radius


@settings(max_examples=25)
@given(st.data(), options(WEATHER.sizes))
def test_windows_of_one_variable_are_what_isel_gives(data, options):
    cuts, _ = slices(WEATHER.sizes, **options)
    rows = data.draw(st.lists(st.integers(0, len(cuts) - 1), min_size=1, max_size=8))
    got = dtd.DaskDataset(dtd.windows(WEATHER.wind, **options))[rows]
    assert_same(got, (values_of(WEATHER.wind, [cuts[row] for row in rows]),))


@settings(max_examples=25)
@given(st.data(), options(WEATHER.sizes), st.sampled_from(CALENDARS))
def test_origins_and_coordinates_are_what_isel_gives(data, options, source):
    windows, (cuts, _) = dtd.windows(source, **options), slices(source.sizes, **options)
    origins = [[cut.start for cut in one.values()] for one in cuts]
    assert windows.origins(slice(None)).tolist() == origins
    assert windows.rows_at(origins).tolist() == list(range(len(cuts)))
    rows = data.draw(st.lists(st.integers(-len(cuts), len(cuts) - 1), min_size=1, max_size=4))
    batch, first = windows.coords(torch.tensor(rows)), windows.coords(rows[0])
    assert batch.keys() == first.keys() == source.coords.keys()
    for name in source.coords:
        expected = values_of(source[name], [cuts[row] for row in rows])
        assert_array_equal(batch[name], expected, strict=True)
        assert_array_equal(first[name], expected[0])


@pytest.mark.parametrize("source", [np.arange(10), pd.DataFrame({"a": np.arange(10)})])
def test_shift_adds_a_last_window_to_any_source(source):
    windows = dtd.windows(source, 4, stride=4, edge="shift")
    (got,) = dtd.DaskDataset(windows)[:]
    expected = [[0, 1, 2, 3], [4, 5, 6, 7], [6, 7, 8, 9]]
    assert (got["a"] if isinstance(got, dict) else got).tolist() == expected
    assert windows.origins([1, 2]).tolist() == [[4], [6]]
    assert windows.rows_at([6]) == 2


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("make", [DataLoader, dtd.DaskDataLoader])
def test_a_dataset_beside_other_sources_is_a_dict_in_the_row(client, make, workers):
    source = WEATHER.chunk(time=4)
    inputs = dtd.windows(source, SIZE, stop={"time": -1})
    targets = dtd.windows(source.heat, SIZE | {"time": 1}, start=2)
    cuts, _ = slices(WEATHER.sizes, SIZE, {}, {}, {}, {"time": -1}, "drop")
    later = [cut | {"time": [cut["time"].stop]} for cut in cuts]
    with dtd.DaskDataset(inputs, targets, with_index=True) as dataset:
        for x, y, rows in make(dataset, batch_size=30, num_workers=workers):
            got = {name: values.numpy() for name, values in x.items()}
            assert_same(got, values_of(WEATHER, [cuts[row] for row in rows]))
            assert_array_equal(y, values_of(WEATHER.heat, [later[row] for row in rows]))
        assert rows[-1] == len(cuts) - 1


def test_the_form_of_a_row():
    windows = dtd.windows(WEATHER[["heat", "height"]], SIZE)
    assert list(dtd.DaskDataset(windows, with_index=True)[3]) == ["heat", "height", "index"]
    row = dtd.DaskDataset({"x": windows, "y": np.arange(100)}, with_index=True)[3]
    assert (list(row["x"]), row["y"], row["index"]) == (["heat", "height"], 3, 3)
    pairs = dtd.DaskDataset(dtd.windows(windows, 2))[3]
    assert_same(pairs, dtd.DaskDataset(windows)[3:5])
    fields, number = dtd.DaskDataset(WEATHER[["heat", "sun"]], np.arange(6))[2]
    assert (fields["sun"], number) == (WEATHER.sun[2], 2)


def test_coordinates_cost_no_transfer_and_a_static_field_travels_once(client):
    source = weather(lat=64, lon=64)[["heat", "height"]]
    windows = dtd.windows(source.chunk(time=2), {"time": 1})
    with dtd.DaskDataset(windows) as dataset:
        assert windows.coords(slice(None))["area"].shape == (6, 64, 64)
        assert dataset.stats().requests == 0
        batch = dataset[:]
        assert source.heat.nbytes < dataset.stats().bytes_fetched < 1.2 * source.heat.nbytes
        batch["height"][0] = 0
        assert_array_equal(batch["height"][1], source.height)


@pytest.mark.parametrize("chunks", [None, {"time": 2}])
@pytest.mark.parametrize("persist", [None, False])
def test_a_netcdf_file_with_another_calendar(tmp_path, chunks, persist):
    source = weather("360_day")[["heat", "height", "radius"]]
    source["bounds"] = ("time", "side"), np.stack([source.time, source.time], axis=1)
    source.to_netcdf(tmp_path / "w.nc")
    with xr.open_dataset(tmp_path / "w.nc", chunks=chunks) as opened:
        windows = dtd.windows(opened, SIZE)
        cuts, _ = slices(source.sizes, SIZE, {}, {}, {}, {}, "drop")
        expected = values_of(source[list(opened)], cuts)  # older xarray reorders the variables
        assert_same(dtd.DaskDataset(windows, persist=persist)[:], expected)
        assert str(windows.coords(-1)["time"][0]) == "2001-02-30 00:00:00"


@pytest.mark.parametrize(
    "size", [{"time": 1, "lat": 8, "lon": 8}, {"lon": 8, "time": 1, "lat": 8}, {"lat": 4}]
)
@pytest.mark.parametrize("share", [1, 3])
def test_the_block_order_follows_the_chunks_of_every_variable(size, share):
    source = weather(time=8, lat=64, lon=32)[["height", "heat", "wind"]]
    windows = dtd.windows(source.chunk(time=4, lat=8, lon=16), size, stride=size)
    with dtd.DaskDataset(windows, persist=False, with_index=True) as dataset:
        pool = source.nbytes // share if len(size) > 1 else source.nbytes
        sampler = dtd.DaskDistributedSampler(dataset, shuffle="block", pool_bytes=pool)
        batches = list(dtd.DaskDataLoader(dataset, 4, sampler=sampler))
        assert dataset.stats().chunk_loads < 1.5 * (16 + 32 + 32)
    rows = torch.cat([batch["index"] for batch in batches]).tolist()
    assert sorted(rows) == list(range(len(dataset))) != rows
    cuts, _ = slices(source.sizes, size, size, {}, {}, {}, "drop")
    got = torch.cat([batch["wind"] for batch in batches])
    assert_array_equal(got, values_of(source.wind, [cuts[row] for row in rows]))


def test_windows_and_their_dataset_survive_pickling():
    dataset = dtd.DaskDataset(windows := dtd.windows(WEATHER, SIZE), np.arange(100))
    windows_again, again = pickle.loads(pickle.dumps((windows, dataset)))
    assert_same(again[[7, 99]], dataset[[7, 99]])
    assert_same(windows_again.coords([7, 99]), windows.coords([7, 99]))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda a: dtd.windows(a, {"lon": 2, "lat": 2}), "same dimensions in size, in the same"),
        (lambda a: dtd.windows(a.T, (2, 2)), r"has \{'lon': 4, 'lat': 4\}"),
        (lambda a: dtd.windows(a, {"lat": 4, "lon": 1}), r"has \{'lat': 2, 'lon': 5\}"),
        (lambda a: dtd.windows(a[::-1], {"lat": 2, "lon": 2}), "'lat' runs from 60.0 to 40.0"),
    ],
)
def test_windows_that_would_pair_different_places_are_refused(other, message):
    source = weather(lat=5, lon=5)
    with pytest.raises(ValueError, match=message):
        dtd.DaskDataset(dtd.windows(source, {"lat": 2, "lon": 2}), other(source.height))


@pytest.mark.filterwarnings("error")
def test_windows_by_name_pair_whatever_the_order_of_the_axes():
    size, labels = {"lat": 2, "lon": 3}, xr.DataArray(np.arange(20), dims="patch")
    pair = dtd.windows(WEATHER.height, size), dtd.windows(WEATHER.height.T, size)
    one, other, _ = dtd.DaskDataset(*pair, labels)[:]
    assert_array_equal(one, other.swapaxes(1, 2))
    assert len(dtd.DaskDataset(dtd.windows(WEATHER, {"time": 1}), WEATHER.sun)) == 6


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        (WEATHER, {"size": {}}, ValueError, "at least one axis"),
        (WEATHER, {"size": (2, 2)}, TypeError, "is a Dataset. Pass a dict"),
        (WEATHER, {"size": {"latitude": 2}}, ValueError, r"\['lat', .* but it has 'latitude'"),
        (WEATHER, {"size": {"lat": 6}}, ValueError, "has 5 along 'lat'"),
        (WEATHER, {"size": {"lat": 0}}, ValueError, "size must be at least 1"),
        (WEATHER, {"size": {"lat": 2}, "stride": {"lon": 2}}, ValueError, "but it has 'lon'"),
        (WEATHER, {"size": {"lat": 2}, "stop": -1}, ValueError, r"stop=\{'lat': -1\}"),
        (WEATHER, {"size": {"lat": 2}, "edge": "wrap"}, ValueError, "edge must be one of"),
        (np.ones(3), {"size": {"lat": 2}}, TypeError, "Only xarray has dimension names"),
        (np.ones(3), {"size": 2, "stride": {"lat": 2}}, TypeError, "only if size does"),
    ],
)
def test_misuse(source, options, error, message):
    with pytest.raises(error, match=message):
        dtd.DaskDataset(dtd.windows(source, **options))
    with pytest.raises(error, match=message):
        dtd.windows(source, **options).origins(0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: w.origins(6), IndexError, "out of range"),
        (lambda w: w.rows_at([1, 0]), ValueError, "No window begins at 1 along axis 0"),
        (lambda w: w.rows_at([0, -2]), ValueError, "No window begins at -2 along axis 1"),
        (lambda w: w.rows_at([6, 0]), ValueError, "origins run from 0 to 4"),
        (lambda w: w.rows_at([0, 0, 0]), ValueError, "each of the 2 axes"),
        (lambda w: w.rows_at([0.0, 2.0]), TypeError, "positions, not coordinates"),
        (lambda w: w.coords(0), TypeError, "Use origins"),
    ],
)
def test_misuse_of_the_map(call, error, message):
    with pytest.raises(error, match=message):
        call(dtd.windows(da.ones((6, 4)), (2, 2), stride=2))
