import dask
import dask.array as da
import numpy as np
import pytest
import torch
import xarray as xr
from dask.core import flatten
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import dask_torch_data as dtd
from dask_torch_data._graph.recipe import Recipe
from tests.grids.support import options, slices, weather

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

WEATHER = weather()
HEAT, SIZE = WEATHER.heat, {"time": 1, "lat": 3, "lon": 4}
blends = st.sampled_from(["mean", "hann"])


def stitched(data, windows, values, **keywords):
    """Stitch with any chunks of the values, and of the result."""
    values = da.from_array(values, {0: data.draw(st.integers(len(values) // 4 + 1, len(values)))})
    with dask.config.set({"array.chunk-size": data.draw(st.sampled_from([2000, 8000, "1MB"]))}):
        return windows.stitch(values, **keywords).compute(scheduler="sync")


@settings(max_examples=25)
@given(st.data(), options(HEAT.sizes, covering=True), blends)
def test_an_identity_model_gives_back_the_source(data, options, blend):
    windows = dtd.windows(HEAT, **options)
    (values,) = dtd.DaskDataset(windows)[:]
    result = stitched(data, windows, values, blend=blend)
    xr.testing.assert_equal(result, HEAT)
    assert result.dtype == HEAT.dtype and result.lat.attrs == HEAT.lat.attrs


@settings(max_examples=25)
@given(st.data(), options(HEAT.sizes), blends)
def test_windows_that_were_not_skipped_are_blended_and_the_rest_is_nan(data, options, blend):
    windows, (cuts, _) = dtd.windows(HEAT, **options), slices(HEAT.sizes, **options)
    shape = HEAT.isel(cuts[0]).shape
    values = np.random.default_rng(0).normal(size=(len(cuts), 2, *shape))
    skipped = data.draw(st.sets(st.integers(0, len(cuts) - 1)))
    values[list(skipped)] = np.nan
    weight = np.ones(())
    for dim, size in zip(HEAT.dims, shape, strict=True):
        is_tapered = blend == "hann" and dim in options["size"]
        hann = np.hanning(2 * size + 1)[1::2]
        weight = np.multiply.outer(weight, hann if is_tapered else np.ones(size))
    sums, weights = np.zeros((2, *HEAT.shape)), np.zeros(HEAT.shape)
    for row in set(range(len(cuts))) - skipped:
        place = tuple(cuts[row].get(dim, slice(None)) for dim in HEAT.dims)
        sums[:, *place] += values[row] * weight
        weights[place] += weight
    result = stitched(data, windows, values, blend=blend)
    assert result.dims == ("dim_0", *HEAT.dims)
    assert_allclose(result, sums / np.where(weights, weights, np.nan), atol=1e-12)


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, lambda one: da.from_array(one, 2)])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "complex64"])
def test_plain_arrays(convert, dtype):
    source = (np.arange(70).reshape(7, 5, 2) % 3).astype(dtype)
    windows = dtd.windows(source, (3, 2), stride=(3, 1))
    result = windows.stitch(convert(dtd.DaskDataset(windows)[:][0]))
    assert isinstance(result, da.Array) and result.dtype == result.compute().dtype
    assert_array_equal(result[:6], source[:6])
    assert np.isnan(result[6].compute()).all()


def test_values_that_are_not_finite_stay_where_they_are():
    source = np.arange(9.0)
    source[[2, 5]] = np.nan, np.inf
    windows = dtd.windows(source, 3)
    (values,) = dtd.DaskDataset(windows)[:]
    assert_array_equal(windows.stitch(values), source)
    assert_array_equal(windows.stitch(np.ma.masked_equal(values, 7))[6:], [6, np.nan, 8])


def test_only_a_window_with_no_value_at_all_is_skipped():
    windows, values = dtd.windows(np.zeros(4), 2), np.ones((3, 2, 2))
    values[1, 0] = np.nan  # one of its two channels
    assert_array_equal(windows.stitch(values), [[1, np.nan, np.nan, 1], [1] * 4])
    values[1, 1] = np.nan
    for skipped in (values, np.ma.masked_invalid(values)):
        assert_array_equal(windows.stitch(skipped), np.ones((2, 4)))


def test_the_axes_of_a_value_may_be_named():
    windows = dtd.windows(WEATHER, SIZE)
    batch = dtd.DaskDataset(windows)[:]
    xr.testing.assert_equal(windows.stitch(batch["heat"]), HEAT)
    xr.testing.assert_equal(windows.stitch(batch["wind"]), WEATHER.wind)
    classes = np.stack([batch["heat"], -batch["heat"]], axis=-1).swapaxes(1, 3)
    result = windows.stitch(classes, dims=["lon", "lat", "time", "kind"])
    xr.testing.assert_equal(result.isel(kind=1).T, -HEAT.transpose(*HEAT.dims))


def test_a_chunk_of_the_result_needs_only_the_windows_near_it():
    windows = dtd.windows(da.empty((10_000, 64, 64)), (1, 32, 32), stride=(1, 16, 16))
    values = da.map_blocks(lambda: 1 / 0, chunks=((900,) * 100, 1, 32, 32), meta=np.empty((0,) * 4))
    with dask.config.set({"array.chunk-size": "32MiB", "optimization.fuse.active": False}):
        result = windows.stitch(values)
        recipe = Recipe.of([result])
    assert len(recipe.graph) < 5 * (values.npartitions + result.npartitions)
    for key in flatten(result.__dask_keys__()):
        assert 0 < sum(one[0] == values.name for one in recipe.only([key]).graph) <= 2


@pytest.mark.parametrize("first", ["heat", "height"])
def test_a_writers_result_has_a_chunk_for_each_chunk_in_which_windows_begin(first):
    source = weather(time=4, lat=12, lon=13)[[first, "heat"]].chunk(time=2, lat=4, lon=6)
    windows = dtd.windows(source, SIZE, stride={"lat": 2, "lon": 2}, edge="shift")
    dataset = dtd.DaskDataset(windows, persist=False, with_index=True)
    with dataset, dtd.Writer(like=dataset) as writer:
        for batch in dtd.DaskDataLoader(dataset, 16, shuffle="block"):
            writer.write(batch["index"], batch["heat"])
    assert writer.result.chunks[0] == (12,) * (2 * 3 * 2)  # of 4 x 6 x 6 windows
    xr.testing.assert_equal(windows.stitch(writer.result), source.heat)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_stitched_forecast_ends_in_zarr(client, tmp_path):
    heat = weather("360_day").heat.drop_vars("member")
    dtd.publish("heat", heat.chunk(time=2))
    windows = dtd.windows("heat", SIZE, stride={"lat": 2, "lon": 2}, start=1, edge="shift")
    with dtd.DaskDataset(windows) as dataset, dask.config.set({"array.chunk-size": 2000}):
        result = windows.stitch(da.from_array(dataset[:][0], (7, -1, -1, -1)), blend="hann")
    assert result.data.npartitions > 1
    result.to_dataset(name="heat").to_zarr(tmp_path / "out.zarr")
    saved = xr.open_zarr(tmp_path / "out.zarr").heat
    xr.testing.assert_equal(saved, heat.where(heat.time > heat.time[0]))


VALUES = np.ones((72, 1, 3, 4))


@pytest.mark.parametrize(
    ("source", "values", "keywords", "error", "message"),
    [
        (HEAT, VALUES[1:], {}, ValueError, r"each of the 72 windows, .* \(71, 1, 3, 4\)"),
        (HEAT, VALUES[:, 0], {}, ValueError, r"each has \(3, 4\), .* \(1, 3, 4\)"),
        (HEAT.data, VALUES[..., None], {}, ValueError, "Move other axes to the front"),
        (HEAT, VALUES, {"blend": "max"}, ValueError, "blend must be one of"),
        (HEAT, VALUES, {"dims": ["time", "lon", "lat"]}, ValueError, "dims must name each axis"),
        (HEAT.data, VALUES, {"dims": HEAT.dims}, TypeError, "Leave dims out"),
        (HEAT, VALUES.astype(str), {}, TypeError, "Only numbers"),
        (HEAT, da.ones(72)[da.ones(72) > 0], {}, ValueError, "compute_chunk_sizes"),
    ],
)
def test_misuse(source, values, keywords, error, message):
    with pytest.raises(error, match=message):
        dtd.windows(source, (1, 3, 4)).stitch(values, **keywords)


def test_what_is_stitched_from_a_store_of_format_2_can_be_saved(tmp_path):
    field = xr.DataArray(np.ones((6, 4)), {"x": range(4)}, ("time", "x"), "a")
    field.to_dataset().to_zarr(tmp_path / "old", zarr_format=2, consolidated=False)
    source = xr.open_zarr(tmp_path / "old", consolidated=False)["a"]
    stitched = dtd.windows(source, {"time": 2}, stride=2).stitch(np.ones((3, 2, 4)))
    stitched.to_dataset(name="a").to_zarr(tmp_path / "new", consolidated=False)
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "new", consolidated=False)["a"], field)
    assert source["x"].encoding["compressors"]
