"""`forecast` of xarray, against ``sel``."""

import itertools
import pickle
import warnings

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from torch.utils.data import DataLoader

import dask_torch_data as dtd
from tests.grids.support import slices, weather
from tests.support.oracle import assert_same

DAY = pd.Timedelta("1D").to_pytimedelta()
WEATHERS = [weather(calendar, time=24, lat=4, lon=5) for calendar in (None, "360_day")]
WEATHER = WEATHERS[0].drop_isel(time=[5, 11, 12])
ALONG_TIME = ["heat", "wind", "sun"]
offsets = st.lists(st.integers(-4, 4), min_size=1, max_size=4)


@st.composite
def cases(draw):
    """Draw a source with gaps, the offsets in days, and the times that have all of them."""
    source = draw(st.sampled_from(WEATHERS))
    source = source.isel(time=sorted({*range(24)} - draw(st.sets(st.integers(4, 23), max_size=6))))
    inputs, targets, times = draw(offsets), draw(offsets), list(source.indexes["time"])
    valid = [time for time in times if all(time + n * DAY in times for n in inputs + targets)]
    assume(valid)
    return source, inputs, targets, valid


def in_days(offsets):
    return [f"{24 * offset}h" for offset in offsets]


def series(times):
    return xr.DataArray(np.arange(len(times)), {"time": times}, "time")


def pairs(times, inputs, targets, **options):
    rows = dtd.DaskDataset(dtd.forecast(series(times), inputs, targets, **options))[:]
    return np.hstack([rows["inputs"], rows["targets"]]).tolist()


@settings(max_examples=40)
@given(st.data(), cases(), st.sampled_from([{}, {"lon": 2}, {"lon": 3, "lat": 2}]))
def test_rows_are_what_sel_gives(data, case, size):
    source, inputs, targets, valid = case
    stride = data.draw(st.integers(1, 3))
    valid = [time for time in valid if not (time - valid[0]).days % stride]
    cuts, grid = slices(source.sizes, size, dict.fromkeys(size, 2), {}, {}, {}, "shift")
    lazy = source.chunk({dim: data.draw(st.integers(2, 5)) for dim in ("time", "lon")})
    made = dtd.forecast(
        data.draw(st.sampled_from([source, lazy])),
        data.draw(st.sampled_from([inputs, in_days(inputs)])),
        in_days(targets),
        size=size,
        stride={"time": stride, **dict.fromkeys(size, 2)},
        edge="shift",
    )
    every = list(itertools.product(valid, cuts))
    rows = data.draw(st.lists(st.integers(0, len(every) - 1), min_size=1, max_size=5))

    def expected(offsets, names):
        parts = [
            source.sel(time=[time + n * DAY for n in offsets]).isel(cut)
            for time, cut in (every[row] for row in rows)
        ]
        return {name: np.stack([part[name].values for part in parts]) for name in names}

    with dtd.DaskDataset(made, persist=data.draw(st.booleans())) as dataset:
        assert (len(dataset), made.grid) == (len(every), (len(valid), *grid))
        wanted = {"inputs": expected(inputs, source), "targets": expected(targets, ALONG_TIME)}
        assert_same(dataset[rows], wanted)
        order = dtd.DaskDistributedSampler(dataset, shuffle="block").generate_indices()
        assert sorted(order) == list(range(len(every)))
    assert made.rows_at(made.origins(rows)).tolist() == rows
    coords, times = made.coords(rows), [every[row][0] for row in rows]
    assert list(coords["time"]) == times == list(source.time.values[made.origins(rows)[:, 0]])
    assert list(map(list, coords["valid_time"])) == [[t + n * DAY for n in targets] for t in times]
    assert_array_equal(coords["lon"], [source.isel(every[row][1]).lon for row in rows])


@settings(max_examples=15)
@given(cases(), st.sampled_from(["mean", "hann"]))
def test_perfect_predictions_come_back_as_the_source_at_their_valid_times(case, blend):
    source, inputs, targets, valid = case
    options = {"size": {"lon": 3, "lat": 3}, "stride": 2, "edge": "pad"}
    made = dtd.forecast(source, inputs, in_days(targets), variables=["heat", "wind"], **options)
    values = {k: da.from_array(v, {0: 7}) for k, v in dtd.DaskDataset(made)[:]["targets"].items()}
    with dask.config.set({"array.chunk-size": 8000}):
        result = made.stitch(values, blend=blend).compute(scheduler="sync")
    assert list(result.indexes["time"]) == valid and result.attrs == source.attrs
    assert list(result.indexes["step"]) == [n * DAY for n in targets]
    assert result.heat.dims == ("time", "step", "lat", "lon") and result.heat.units == "K"
    assert result.wind.dims == ("level", "lon", "time", "step", "lat")
    for number, lead in enumerate(targets):
        truth = source.sel(time=[time + lead * DAY for time in valid])
        assert_array_equal(result.valid_time[:, number], truth.time)
        for name in values:
            assert_allclose(result[name].isel(step=number), truth[name], rtol=1e-6)


@settings(max_examples=15)
@given(cases())
def test_the_mean_is_over_inputs_and_targets(case):
    source, inputs, targets, valid = case
    made = dtd.forecast(source, inputs, targets, size={"lat": 2}, stride=2)
    expected = [
        source.heat.sel(time=[time + n * DAY for n in {*inputs, *targets}])[:, y : y + 2].mean()
        for time in valid
        for y in (0, 2)
    ]
    assert_allclose(made.mean(source.heat.chunk(time=3, lon=2)), expected, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("source", WEATHERS, ids=["standard", "360_day"])
def test_from_a_name_through_a_writer_to_zarr(client, tmp_path, source):
    heat = source.heat.drop_vars("member").drop_isel(time=[9])
    dtd.publish("heat", heat.chunk(time=5))
    made = dtd.forecast("heat", ["0h"], ["1D", "3D"], size={"lat": 3}, edge="shift")
    dataset = dtd.DaskDataset(made, with_index=True)
    with dataset, dtd.Writer(like=dataset, store=tmp_path / "rows.zarr") as writer:
        for batch in dtd.DaskDataLoader(writer.remaining, 8, shuffle="block"):
            writer.write(batch["index"], batch["targets"])
    with dask.config.set({"array.chunk-size": 4000}):
        result = pickle.loads(pickle.dumps(made)).stitch(writer.result)
    assert result.data.npartitions > 1
    result.to_zarr(tmp_path / "out.zarr")
    saved = xr.load_dataset(tmp_path / "out.zarr", engine="zarr", decode_timedelta=True).heat
    assert saved.units == "K" and saved.shape == (18, 2, 4, 5)
    assert_array_equal(saved, heat.sel(time=saved.valid_time))
    assert_array_equal(
        saved.valid_time, np.transpose([saved.indexes["time"] + n * DAY for n in (1, 3)])
    )


def test_a_row_among_other_sources_and_under_the_stock_loader():
    made = dtd.forecast(WEATHER[["heat", "height"]], [-1, 0], [2])
    dataset = dtd.DaskDataset({"f": made, "n": np.arange(made.grid[0])}, with_index=True)
    batch = next(iter(DataLoader(dtd.concat([dataset, dataset]), 3)))
    assert list(batch) == ["f", "n", "index"] and list(batch["f"]["targets"]) == ["heat"]
    assert batch["f"]["inputs"]["height"].shape == (3, 4, 5)
    assert_array_equal(dataset[0]["f"]["targets"]["heat"], WEATHER.heat[[3]])
    assert "f: inputs: heat" in dataset._repr_html_() and "2 inputs" in repr(made)


def test_forecasts_with_different_gaps_do_not_pair():
    one, other = (dtd.forecast(WEATHERS[0].heat.drop_isel(time=n), [0], [1]) for n in (5, 15))
    with pytest.raises(ValueError, match="different gaps"):
        dtd.DaskDataset(one, other)


def test_only_the_steps_that_are_asked_for_are_sent():
    field = series(pd.date_range("2030", periods=40, freq="6h")).expand_dims(x=1000, axis=1)
    dataset = dtd.DaskDataset(dtd.forecast(field.chunk(time=8), ["0h"], ["6h", "1D", "5D"]))
    dataset[:10]
    assert 10 * 4 * 8000 <= dataset.stats().bytes_fetched < 10 * 5 * 8000


CALENDARS = {
    **{
        freq: pd.date_range("2019-12-20", periods=30, freq=freq)
        for freq in ("6h", "B", "W", "28D", "MS", "ME", "BME", "QS", "YE")
    },
    "mid-month": xr.date_range("2001", periods=30, freq="MS", calendar="noleap") + 14.5 * DAY,
    "periods": pd.period_range("2020-01", periods=30, freq="M"),
    "summer time, by day": pd.date_range("2020-03-15", periods=30, tz="Europe/Paris"),
    "winter time, by hour": pd.date_range("2020-10-24 12:00", periods=30, freq="h", tz="CET"),
    "durations": pd.timedelta_range(0, periods=30, freq="10ms"),
    "seconds": pd.date_range("1900", periods=30, unit="s"),
    "nanoseconds": pd.date_range("2020", periods=30, freq="3ns", unit="ns"),
    "years": pd.Index(range(1900, 2050, 5)),
}


@pytest.mark.filterwarnings("ignore:Converting non-nanosecond")
@pytest.mark.parametrize("times", CALENDARS.values(), ids=list(CALENDARS))
def test_integers_count_the_steps_of_a_regular_calendar(times):
    assert pairs(times, [-1], [2]) == [[n, n + 3] for n in range(27)]
    assert pairs(times.delete(14), [0], [1]) == [[n, n + 1] for n in range(28) if n != 13]
    assert dtd.windows(series(times), 2).grid == dtd.windows(series(times[::-1]), 2).grid == (29,)
    if times.dtype != int:
        with pytest.raises(ValueError, match="1 gap, before position 14"):
            dtd.windows(series(times.delete(14)), 2)


def test_durations_go_by_the_clock():
    assert pairs(pd.bdate_range("2030-01-03", periods=4), ["0"], ["1D"]) == [[0, 1], [2, 3]]
    days, hours = CALENDARS["summer time, by day"], CALENDARS["winter time, by hour"]
    assert pairs(days, [0], ["1D"]) == [[n, n + 1] for n in range(29)]
    assert pairs(hours, [0], [np.timedelta64(1, "D")]) == [[n, n + 24] for n in range(6)]


def test_a_dimension_with_no_coordinate_has_no_gaps():
    made = dtd.forecast(xr.DataArray(np.arange(5.0), dims="time"), [0], [1, 2])
    result = made.stitch(dtd.DaskDataset(made)[:]["targets"])
    assert result.values.tolist() == [[1, 2], [2, 3], [3, 4]] and list(result.coords) == ["step"]


@pytest.mark.parametrize("source", WEATHERS, ids=["standard", "360_day"])
def test_times_with_no_index_still_have_gaps(source):
    source = series(source.indexes["time"][:5].delete(2))
    rows = dtd.DaskDataset(dtd.forecast(source.drop_indexes("time"), [0], [1]))[:]
    assert rows["inputs"].tolist() == [[0], [2]]
    with pytest.raises(ValueError, match=r"swap_dims\(\{'row': 'time'\}\), and pass along='time'"):
        dtd.forecast(source.swap_dims(time="row"), [0], [1], along="row")
    for one in source.drop_indexes("time"), source.swap_dims(time="row"):
        with pytest.raises(ValueError, match="1 gap, before position 2"):
            dtd.windows(one, 2)


def test_a_stride_counts_steps_also_if_there_are_fewer_rows():
    days = pd.date_range("2030", periods=9)[[0, 1, 4, 6, 7, 8]]
    assert pairs(days, [0], [1], stride=7) == [[0, 1], [4, 5]]
    assert pairs(days, [0], [1], stride=2**63 - 1) == [[0, 1]]


def test_targets_that_lack_the_dimensions_of_the_patches_are_stitched_too():
    made = dtd.forecast(WEATHER, [0], [1, 2], size={"lat": 3, "lon": 3}, stride=2, edge="pad")
    targets = dtd.DaskDataset(made)[:]["targets"]
    result = made.stitch({k: da.from_array(v, {0: 7}) for k, v in targets.items()}, blend="hann")
    assert result.sun.dims == ("time", "step") and result.sun.attrs == WEATHER.sun.attrs
    assert_allclose(result.sun, WEATHER.sun.sel(time=result.valid_time))


def test_times_keep_their_zone():
    times = CALENDARS["summer time, by day"]
    if getattr((source := series(times)).time.dtype, "tz", None) is None:
        pytest.skip("this xarray drops the zone itself")
    made = dtd.forecast(source, [0], ["1D"])
    result = made.stitch(np.ones((29, 1)))
    assert result.indexes["time"].equals(times[:-1]) and result.time.dtype == times.dtype
    for found in (result.valid_time.values, made.coords(slice(None))["valid_time"]):
        assert list(map(str, found[:, 0])) == list(map(str, times[1:]))
    assert list(map(str, dtd.windows(source, 2).coords(0)["time"])) == list(map(str, times[:2]))


def test_a_source_whose_times_are_called_valid_time():
    source = series(pd.date_range("2030", periods=3)).rename(time="valid_time")
    made = dtd.forecast(source.assign_coords(step=0, time=0), [0], [1], along="valid_time")
    result = made.stitch(np.ones((2, 1)))
    assert_array_equal(result.time, source.valid_time[:2])
    assert_array_equal(result.valid_time[:, 0], source.valid_time[1:])


def test_a_long_series_takes_no_memory_for_each_row():
    times = pd.date_range("1990", periods=200_000, freq="h").delete([500, 70_000])
    source = xr.DataArray(da.zeros(len(times), chunks=50_000), {"time": times}, "time")
    dataset = dtd.DaskDataset(dtd.forecast(source, range(-23, 1), [1, 48]), persist=False)
    assert len(dataset) == 200_000 - 71 - 2 * 26
    assert len(pickle.dumps(dataset)) < 100_000


def fields(steps, shape, load=None):
    values = da.arange(steps, chunks=1, dtype="float32")[:, None, None]
    values = da.broadcast_to(values, (steps, *shape))
    times = pd.date_range("2000", periods=steps, freq="6h")
    return xr.DataArray(
        values.map_blocks(load or np.array, meta=values), {"time": times}, ["time", "lat", "lon"]
    )


@pytest.mark.parametrize("size", [None, {"lat": 16, "lon": 16}])
def test_the_block_order_reads_a_chunk_at_most_1_3_times(size, monkeypatch):
    monkeypatch.setattr("dask_torch_data._samplers.options._DEFAULT_POOL_BYTES", 64 * 4096)
    loads = []
    source = fields(1000, (32, 32), lambda chunk: loads.append(0) or np.array(chunk))
    made = dtd.forecast(
        source, ["-6h", "0h"], ["6h", "1D", "5D"], size=size, stride=16 if size else 1
    )
    with warnings.catch_warnings(), dtd.DaskDataset(made, persist=False) as dataset:
        warnings.simplefilter("error")
        loads.clear()
        for batch in dtd.DaskDataLoader(dataset, 16, shuffle="block"):
            leads = batch["targets"][:, :, 0, 0] - batch["inputs"][:, 1:, 0, 0]
            assert leads.tolist() == [[1, 4, 20]] * len(leads)
    assert 1000 <= len(loads) <= 1300


def test_quarter_degree_fields_open_in_the_default_pool(monkeypatch):
    monkeypatch.setattr("dask_torch_data._stores.local.MEMORY_LIMIT", 4 << 30)
    field = fields(1460, (721, 1440))
    source = xr.Dataset({name: field + name for name in range(8)})
    with dtd.DaskDataset(dtd.forecast(source, [-1, 0], [1, 4, 20]), persist=False) as dataset:
        sampler = dtd.DaskDistributedSampler(dataset, shuffle="block")
        with pytest.warns(UserWarning, match="re-read .* needs more memory"):
            assert sorted(sampler) == list(range(1439))


HEAT, TIMES = WEATHER.heat, WEATHER.indexes["time"]


@pytest.mark.parametrize(
    ("source", "keywords", "message"),
    [
        (HEAT[::-1], {}, r"must ascend, .*2001-03-21.* Call sortby\('time'\)"),
        (HEAT[[0, 1, 1, 2]], {}, r"each time once, .* drop_duplicates\('time'\)"),
        (HEAT.assign_coords(time=TIMES.where(TIMES[3] != TIMES)), {}, "time=NaT.*notnull"),
        (HEAT.assign_coords(time=TIMES.astype(str)), {}, "to_datetime"),
        (HEAT.stack(both=["time", "lat"]), {"along": "both"}, "Times must be dates"),
        (HEAT[:0], {}, "none of the 0 times"),
        (HEAT, {"targets": ["30D"]}, "0 to 30 steps of 1 days .* 2 gaps"),
        (HEAT, {"targets": ["6h"]}, "whole number of steps"),
        (HEAT, {"targets": [10**30]}, "whole number of steps"),
        *((HEAT, {"targets": [one]}, "An offset is") for one in ("1MS", "1Y", "6", 1.5, "NaT")),
        (HEAT, {"targets": []}, "needs an offset"),
        (HEAT, {"inputs": 28}, r"range\(-27, 1\)"),
        (HEAT.drop_vars("time"), {"targets": ["1D"]}, "Pass ints"),
        (series(CALENDARS["B"]), {"inputs": [-1], "targets": ["1D"]}, "Pass only ints"),
        (HEAT, {"along": "day"}, r"among \['time', 'lat', 'lon'\]"),
        (HEAT, {"by": "lat"}, r"size=\{'lat': 1\}"),
        (HEAT, {"size": {"time": 2}}, "other than 'time'"),
        (HEAT, {"size": {"x": 2}}, "must name dimensions"),
        (WEATHER, {"variables": "height"}, r"among \['heat', 'wind', 'sun'\]"),
        (HEAT.data, {}, "xarray.DataArray"),
    ],
)
def test_misuse(source, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dtd.forecast(source, **{"inputs": [0], "targets": [1], **keywords})
