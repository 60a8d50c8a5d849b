"""xarray inputs that cannot be a pair are refused, and the call in the message repairs them."""

import re

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dask_torch_data as dtd

FIELD = xr.DataArray(
    np.arange(64.0).reshape(4, 4, 4),
    {"time": pd.date_range("2020", periods=4), "lat": np.arange(4.0), "lon": np.arange(4.0)},
)
HEIGHT = FIELD.isel(time=0, drop=True)
FINE = FIELD.reindex(lat=np.arange(8) / 2, lon=np.arange(8) / 2, method="ffill")
BACKWARDS = slice(None, None, -1)


def refusal(*sources):
    with pytest.raises(ValueError) as raised:
        dtd.DaskDataset(*sources)
    return str(raised.value)


def follow(message, data):
    """Make the first call that the message advises."""
    return eval("data." + re.search(r"[Cc]all (\w+\(.*?\)) on ", message)[1])


def tiles(data, size=2):
    return dtd.windows(data, (1, size, size), stride=(1, size, size))


@pytest.mark.parametrize("view", [lambda data: data, tiles])
@pytest.mark.parametrize(
    "other",
    [
        FIELD.transpose("time", "lon", "lat"),
        FIELD.transpose("lat", "time", "lon"),
        FIELD.isel(lat=BACKWARDS),
        FIELD.isel(lon=BACKWARDS).chunk(time=2),
        FIELD.isel(time=BACKWARDS),
    ],
)
def test_one_grid_in_another_order_or_direction(other, view):
    repaired = follow(refusal(view(FIELD), view(other)), other)
    assert np.array_equal(*dtd.DaskDataset(view(FIELD), view(repaired))[:])
    assert len(dtd.DaskDataset(view(FIELD), view(other.data))) in (4, 16)


@pytest.mark.parametrize("other", [FINE.isel(lat=BACKWARDS), FINE.transpose("time", "lon", "lat")])
def test_another_resolution_must_agree_only_where_windows_cut_it(other):
    assert np.array_equal(dtd.DaskDataset(FIELD, other)[:][1], other)
    repaired = follow(refusal(tiles(FIELD), tiles(other, 4)), other)
    coarse, fine = dtd.DaskDataset(tiles(FIELD), tiles(repaired, 4))[:]
    assert np.array_equal(coarse, fine[:, :, ::2, ::2])


def test_shifted_times_that_run_backwards():
    later = FIELD[1:][::-1]
    now, then = dtd.DaskDataset(FIELD[:-1], follow(refusal(FIELD[:-1], later), later))[:]
    assert np.array_equal(now + 16, then)


@pytest.mark.parametrize("names", [("rain", "height"), ("height", "rain")])
@pytest.mark.parametrize(
    "static", [HEIGHT, HEIGHT[:, 0], HEIGHT[0, 0], xr.DataArray([1.0], dims="z")]
)
def test_a_static_variable_is_to_be_repeated(static, names):
    static = static.reset_coords(drop=True)
    weather = xr.Dataset({name: FIELD if name == "rain" else static for name in names})
    message = refusal(weather)
    assert "'height'" in message and "transpose" not in message and "reshape" not in message
    rows = dtd.DaskDataset(weather.assign(height=follow(message, weather.height)))[:]
    assert np.array_equal(rows["rain"], FIELD) and np.array_equal(rows["height"], [static] * 4)


def test_both_remedies_are_given_where_either_dimension_may_be_the_rows():
    message = refusal(HEIGHT, HEIGHT[0])
    assert "expand_dims({'lat': 4}) on source 1" in message
    assert "transpose('lon', ...) on source 0" in message


def test_unrelated_dimensions_are_refused():
    weather = xr.Dataset({"rain": ("time", [1.0, 2, 3]), "height": ("station", [10.0, 20, 30])})
    assert "drop_vars('height')" in refusal(weather)
    assert dtd.DaskDataset(weather.drop_vars("height"))[1] == {"rain": 2}
    renamed = weather.assign(height=weather.height.rename(station="time"))
    assert dtd.DaskDataset(renamed)[1] == {"rain": 2, "height": 20}
    repaired = follow(refusal(weather.rain, weather.height), weather.height)
    assert dtd.DaskDataset(weather.rain, repaired)[1] == (2, 20)


def test_labels_in_another_order():
    mixed = FIELD[[2, 0, 3, 1]]
    message = refusal(FIELD, mixed)
    assert "same 'time' labels in different orders" in message
    assert np.array_equal(*dtd.DaskDataset(FIELD, follow(message, mixed))[:])
    assert "same 'lat' labels" in refusal(FIELD, FIELD[:, [2, 0, 3, 1]])


@pytest.mark.parametrize(
    "pair",
    [
        (FIELD[:-1], FIELD[1:]),
        (FIELD[:2], FIELD[2:]),
        (FIELD[::-1], FIELD[::-1]),
        (FIELD, FINE),
        (FIELD, FIELD.mean("lat")),
        (FIELD, FIELD.expand_dims(level=2, axis=1)),
        (FIELD, FIELD.drop_vars(["time", "lat"])),
        (FIELD, FIELD.assign_coords(time=[3, 2, 1, 0])),
        (FIELD, FIELD.assign_coords(lat=list("dcba"))),
        (FIELD, FIELD.rename(time="sample")),
        (FIELD[:-1], FIELD[1:].rename(time="valid")),
        (FIELD, xr.DataArray(np.arange(4))),
        (FIELD[:, :1], FIELD[:, :1].transpose("time", "lon", "lat")),
        (FIELD[:0], FIELD[:0]),
        (FIELD.stack(cell=["lat", "lon"]).T, FIELD.stack(cell=["lat", "lon"]).T * 2),
    ],
)
def test_ordinary_pairs_are_read_as_they_are(pair):
    for given, read in zip(pair, dtd.DaskDataset(*pair)[:], strict=True):
        assert np.array_equal(given, read)


def test_a_dataset_may_hold_shifted_times_under_two_names():
    pairs = xr.Dataset({"now": FIELD[:-1], "then": FIELD[1:].rename(time="valid")})
    rows = dtd.DaskDataset(pairs)[:]
    assert np.array_equal(rows["now"] + 16, rows["then"])
