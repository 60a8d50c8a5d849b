"""Padded windows, their means, and the refusal of gaps."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import dask_torch_data as dtd
from tests.grids.support import options, slices, weather

WEATHER = weather()
HEAT = WEATHER.heat
triples = st.tuples(*[st.integers(1, 8)] * 3)


def read(source):
    return dtd.DaskDataset(source)[:][0]


@settings(max_examples=40)
@given(triples, triples, st.integers(1, 2), st.integers(1, 3), st.integers(1, 6), st.booleans())
def test_padded_windows_are_those_of_a_padded_source(size, stride, dilation, axes, stop, is_lazy):
    size, stride, used = size[:axes], stride[:axes], HEAT.values[:stop]
    origins = []
    for length, own, step in zip(used.shape, size, stride, strict=False):
        reach = (own - 1) * dilation + 1
        origins.append([n for n in range(0, length, step) if not n or n - step + reach < length])
    padded = np.pad(used, [(0, 16 * (axis < axes)) for axis in range(3)], constant_values=np.nan)
    expected = np.stack(
        [
            padded[
                tuple(slice(a, a + n * dilation, dilation) for a, n in zip(at, size, strict=True))
            ]
            for at in np.stack(np.meshgrid(*origins, indexing="ij"), -1).reshape(-1, axes)
        ]
    )
    source = da.from_array(HEAT.values, 4) if is_lazy else HEAT.values
    windows = dtd.windows(source, size, stride=stride, dilation=dilation, stop=stop, edge="pad")
    with dtd.DaskDataset(windows, persist=False) as dataset:
        assert_array_equal(dataset[:][0], expected)
        assert len(set(dtd.DaskDistributedSampler(dataset, shuffle="block"))) == len(expected)
    flat = expected.reshape(len(expected), -1)
    assert_allclose(windows.mean(source), np.nanmean(flat, axis=1), rtol=1e-6)
    assert_allclose(windows.mean(source % 2 == 0), (flat % 2 == 0).mean(axis=1))
    covered = np.where(np.isin(HEAT, expected), HEAT, np.nan)
    assert_array_equal(windows.stitch(np.nan_to_num(expected, nan=-1), blend="hann"), covered)


def test_what_padding_holds():
    scene = WEATHER[["heat", "sun"]].assign(label=WEATHER.sun.astype("uint8"))
    for fill, expected in (None, [np.nan, 0, 0]), (7, [7] * 3), ({"label": 255}, [np.nan, 0, 255]):
        windows = dtd.windows(scene, {"time": 8, "lat": 6}, edge="pad", fill=fill)
        assert_array_equal([one.flat[-1] for one in dtd.DaskDataset(windows)[0].values()], expected)
    coords = windows.coords(0)
    assert_array_equal(coords["lat"], [*HEAT.lat.values, np.nan])
    assert np.isnat(coords["time"]).tolist() == [False] * 6 + [True] * 2
    bands = xr.DataArray([1], {"band": ["red"]})
    assert dtd.windows(bands, 2, edge="pad").coords(0)["band"].tolist() == ["red", None]

    table = pd.DataFrame({"n": [1, 2, 3], "word": list("abc")})
    rows = read(dtd.windows(table, 2, stride=2, edge="pad", fill={"n": -1}))
    assert rows["n"].tolist() == [[1, 2], [3, -1]] and rows["word"][1].tolist() == ["c", None]
    assert read(dtd.windows(np.ones((50, 2)), 40, stride=40, edge="pad", fill=0)).sum() == 100
    for fill in (-1, np.nan, 0.5, [1, 2]):
        with pytest.raises(ValueError, match="fill must be one value"):
            read(dtd.windows(scene.label, 8, edge="pad", fill=fill))
    with pytest.raises(ValueError, match=r"fill may name only \['heat', 'sun', 'label'\]"):
        dtd.DaskDataset(dtd.windows(scene, {"time": 8}, edge="pad", fill={"lable": 255}))
    with pytest.raises(ValueError, match="only to edge='pad'"):
        dtd.windows(HEAT, 2, fill=0)


@settings(max_examples=25)
@given(options(HEAT.sizes), st.sampled_from(["heat", "wind"]))
def test_means_are_what_isel_gives(options, name):
    values = WEATHER[name].where(WEATHER[name] % 97 > 0)
    expected = [values.isel(cut).values.mean() for cut in slices(HEAT.sizes, **options)[0]]
    found = dtd.windows(HEAT, **options).mean(values.chunk(lat=2, time=4))
    assert_allclose(found.compute(scheduler="sync"), expected, rtol=1e-6)


def test_choosing_labelled_tiles_reads_a_static_mask_once():
    loads, is_labelled = [], WEATHER.height % 7 < 3
    lazy = is_labelled.chunk(2).data
    lazy = lazy.map_blocks(lambda chunk: loads.append(0) or chunk, meta=is_labelled.values)
    tiles = dtd.windows(WEATHER.assign(mask=is_labelled), {"time": 1, "lat": 3, "lon": 3})
    dataset, shares = dtd.DaskDataset(tiles), tiles.mean(is_labelled.copy(data=lazy))
    assert not loads
    chosen = dataset.subset(shares >= 0.3)
    assert len(loads) == lazy.npartitions
    expected = dataset[:]["mask"].mean(axis=(1, 2)) >= 0.3
    assert 0 < len(chosen) < len(dataset)
    assert_array_equal(chosen[:]["heat"], dataset[expected]["heat"])
    assert_array_equal(tiles.mean(is_labelled.values[None]), shares)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (HEAT.isel(lat=slice(None, None, -1)), "'lat' differs"),
        (HEAT.rename(lat="y", lon="x"), "Rename them"),
        (HEAT.values, r"slide over, \(5, 7\)"),
        (WEATHER, "is a Dataset"),
    ],
)
def test_a_mask_of_another_grid_is_refused(values, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dtd.windows(HEAT, {"lat": 2, "lon": 2}).mean(values)


GAPPY = HEAT.drop_isel(time=2)


@pytest.mark.parametrize(
    ("source", "size", "keywords"),
    [
        (GAPPY, 2, {}),
        (GAPPY.to_dataset(), {"lat": 2, "time": 2}, {}),
        (GAPPY, 1, {"start": 1}),
        (weather("360_day").heat.drop_isel(time=2), 2, {}),
        (HEAT[[0, 2, 1, 3]], 2, {}),
        (HEAT[[0, 0]], 2, {}),
        (GAPPY[:, 0, 0].to_series(), 2, {}),
        (pd.concat([WEATHER.sun.to_dataframe()] * 2), 2, {}),
        (dd.from_pandas(GAPPY[:, 0, 0].to_series(), chunksize=2), 2, {}),
    ],
)
def test_windows_over_uneven_times_are_refused(source, size, keywords):
    with pytest.raises(ValueError, match=r"evenly spaced.* forecast.* gaps='ignore'"):
        dtd.DaskDataset(dtd.windows(source, size, **keywords))
    assert len(dtd.DaskDataset(dtd.windows(source, size, gaps="ignore", **keywords)))


def test_gaps_that_no_window_meets_are_accepted():
    for size, start in (1, 0), ((None, 2), 0), ({"lat": 2}, 0), (2, 2):
        assert len(dtd.DaskDataset(dtd.windows(GAPPY, size, start=start)))
    assert len(dtd.DaskDataset(dtd.windows(GAPPY, 2, stride=2))) == 2


def test_gaps_under_a_name_are_refused(client):
    dtd.publish({"field": GAPPY, "table": GAPPY[:, 0, 0].to_series().to_frame(), "even": HEAT})
    for name in ("field", "table"):
        with pytest.raises(ValueError, match=f"'time' of '{name}' has 1 gap"):
            dtd.DaskDataset(dtd.windows(name, 2))
    assert len(dtd.DaskDataset(dtd.windows("even", 2))) == 5


def test_stitch_keeps_names_and_attributes():
    size = {"time": 1, "lat": 3, "lon": 4}
    windows = dtd.windows(WEATHER, size)
    batch = dtd.DaskDataset(windows)[:]
    xr.testing.assert_identical(dtd.windows(HEAT, size).stitch(batch["heat"]), HEAT)
    both = {name: batch[name] for name in ("heat", "wind")}
    xr.testing.assert_identical(windows.stitch(both), WEATHER[list(both)])
    assert not windows.stitch({"other": batch["heat"]}).other.attrs
    assert_array_equal(dtd.windows(HEAT.data, (1, 3, 4)).stitch({"a": batch["heat"]})["a"], HEAT)


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("size", [(4,), (8,), (4, 4, 4)])
def test_padding_on_a_cluster_leaves_the_data_as_it_was(client, size, cache):
    dtd.publish("heat", da.from_array(HEAT.values, (2, 5, 7)))
    padded, expected = (
        dtd.windows(source, size, stride=4, edge="pad", fill=-1) for source in ("heat", HEAT.values)
    )
    with dtd.DaskDataset(padded, cache=cache) as dataset:
        for _ in range(3):
            [(batch,)] = dtd.DaskDataLoader(dataset, 100)
            assert_array_equal(batch, read(expected))
    assert_array_equal(read("heat"), HEAT)
